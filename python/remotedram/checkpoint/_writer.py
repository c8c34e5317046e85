import dataclasses
import io
import pickle
import time
import uuid
from contextlib import suppress
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .. import _calls
from .._errors import ConflictError, DataLostError, DeniedError, Error, InvalidError
from .._memory import address_of
from .._tensors import DeviceBuffer, locate
from ._pieces import Piece, is_full, pieces, registered
from ._place import Head, Location, Place, Save, is_url, repeat

# In a folder with more entries than this, only clocks order the checkpoints.
_MAX_SIBLINGS = 10_000


class CheckpointWriter(StorageWriter):
    """For save and async_save. The checkpoint appears whole, once every rank has written, or not at all."""

    def __init__(self, url: Location, *, overwrite: bool = True, allow_loss: bool = False, flush: bool = True, **options: Any) -> None:
        """With overwrite, an earlier checkpoint at the URL stays until the new one takes its place.

        A URL whose policy evicts or expires raises DeniedError, unless allow_loss is set. With flush the save
        waits for the nodes' data folders, if they have any, so that it is also whole after they crash.
        """
        self._overwrite, self._lasting, self._flush, self._options = overwrite, not allow_loss, flush, options
        self._claim = Head()
        self._open(url)

    def _open(self, url: Location) -> None:
        self._place = Place.at(url, self._options, lasting=self._lasting)

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id:
            self._open(checkpoint_id)

    @property
    def checkpoint_id(self) -> str:
        return self._place.url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return is_url(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidError("with use_collectives=False no rank knows when the checkpoint is whole")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        head = self._place.read_head()
        if head.saved and not self._overwrite:
            raise FileExistsError(f"there is a checkpoint at {self._place.url!r:.200}, and overwrite is off")
        self._claim = self._place.replace_head(head, head.saved, Save(uuid.uuid4().hex, self._next_time()))
        self._place.sweep(flush=self._flush)
        return plans

    def _next_time(self) -> int:
        """Keeps a job that resumes on a host with a slower clock from saving into the past."""
        parent, slash, _ = self._place.folder.removesuffix("/").rpartition("/")
        times = [time.time_ns()]
        with suppress(DeniedError):
            siblings = Place(self._place.client, parent + slash).children(_MAX_SIBLINGS, strict=False)
            times += [save.began_ns + 1 for _, head in siblings for save in (head.saved, head.pending) if save]
        return max(times)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # The save's name cannot come with the plan, since a planner that caches would hand over an earlier one's.
        save = self._place.read_head().pending
        if save is None:
            raise self._superseded()
        folder, own = self._place.data_of(save), uuid.uuid4().hex[:16]
        results, size = [], 0
        batch: list[Piece] = []
        for number, item in enumerate(plan.items):
            memory, stem = _memory_of(planner.resolve_data(item)), f"{own}-{number}"
            results.append(WriteResult(item.index, memory.size, (folder, stem, memory.size)))
            batch += pieces(folder + stem, 0, memory)
            if is_full(batch, size := size + memory.size):
                self._put(batch)
                batch, size = [], 0
        self._put(batch)
        self._sync()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def _put(self, batch: list[Piece]) -> None:
        client, values = self._place.client, [(piece.key, piece.memory) for piece in batch]
        with registered(client, batch):
            repeat(lambda: client._block_on(_calls.put_many(values, _calls.Write(lasting=self._lasting))))

    def _sync(self) -> None:
        if self._flush:
            self._place.client.flush()

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        place, claim = self._place, self._claim
        save = claim.pending
        written = [result for of_rank in results for result in of_rank]
        # The claim is a later save's if that has shared this writer.
        if save is None or any(result.storage_data[0] != place.data_of(save) for result in written):
            raise self._superseded()
        stored = {result.index: result.storage_data[1:] for result in written}
        metadata = dataclasses.replace(metadata, storage_data=stored, storage_meta=StorageMeta(place.url, save.id))
        self._put([Piece(place.data_of(save) + "metadata", 0, _memory_of(io.BytesIO(pickle.dumps(metadata, protocol=5))))])
        self._sync()
        try:
            place.replace_head(claim, save, None)
        except ConflictError:
            place.sweep(flush=self._flush)
            raise self._superseded() from None
        try:
            self._sync()
        except DataLostError:
            if place.read_head().saved != save:
                raise
        # The checkpoint stands, and clear_unfinished takes what this leaves.
        with suppress(Error):
            place.sweep(flush=self._flush)

    def _superseded(self) -> ConflictError:
        return ConflictError(f"the save to {self._place.url!r:.200} was cleared, or another has taken its place")


def _memory_of(data: Any) -> DeviceBuffer:
    if isinstance(data, io.BytesIO):
        value = data.getvalue()
        return DeviceBuffer(address_of(value), len(value), "host", value)
    memory = locate(data, writable=False)
    assert memory is not None
    return memory
