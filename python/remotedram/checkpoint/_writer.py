import copy
import dataclasses
import os
import pickle
import uuid
import weakref
from contextlib import suppress
from typing import Any

from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .. import _calls
from .._arguments import Write
from .._errors import ConflictError, DataLostError, Error, InvalidError
from .._saves.place import Head, Location, Place, Save, is_url, repeat
from .._saves.survey import examine, next_time
from . import _files
from ._errors import CheckpointExistsError
from ._items import StoredItem, encode, memory_of
from ._pieces import Piece, is_full, pieces, registered


class CheckpointWriter(StorageWriter, BlockingAsyncStager):
    """For save and async_save. The checkpoint appears whole, once every rank has written, or not at all."""

    def __init__(
        self,
        url: Location,
        *,
        overwrite: bool = True,
        allow_loss: bool = False,
        flush: bool = True,
        cache_staged_state_dict: bool = False,
        **options: Any,
    ) -> None:
        """With overwrite, an earlier checkpoint at the URL stays until the new one takes its place.

        A URL whose policy evicts or expires raises DeniedError, unless allow_loss is set. With flush the save
        waits for the nodes' data folders, if they have any, so that it is also whole after they crash.
        cache_staged_state_dict is as in PyTorch's FileSystemWriter.
        """
        BlockingAsyncStager.__init__(self, cache_staged_state_dict=cache_staged_state_dict)
        self.overwrite, self._flush, self._options = overwrite, flush, options
        self._place = Place.at(url, options, lasting=not allow_loss)
        self._claim = Head()
        # PyTorch's own writer, during a save without collectives.
        self._files: FsspecWriter | None = None
        self._abandon_when_dropped: weakref.finalize[Any, Any] | None = None
        self.save_id = str(uuid.uuid4())

    def __getstate__(self) -> dict[str, Any]:
        """async_save may send the writer to another process."""
        return vars(self) | {"_abandon_when_dropped": None, "state_dict_cache": None}

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id:
            self._place = Place.at(checkpoint_id, self._options, lasting=self._place.lasting)
        self.save_id = str(uuid.uuid4())

    @property
    def checkpoint_id(self) -> str:
        return self._place.url

    path = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return is_url(checkpoint_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        staged: dict[str, Any] = _keeping_types(super().stage(state_dict), state_dict)
        return staged

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self.save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._files, self._claim = None, Head()
        if kwargs.get("use_collectives", True):
            return
        # No rank will know when the others have finished, so the old checkpoint could never be replaced at once.
        if _has_checkpoint(self._place):
            raise InvalidError(f"a save with use_collectives=False cannot replace {self._place.url!r:.200}; use another URL")
        self._files = _files.writer_of(self._place, self._options, overwrite=self.overwrite)
        self._files.set_up_storage_writer(is_coordinator, *args, **kwargs)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return self._files.prepare_local_plan(plan) if self._files else plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self._files:
            return self._files.prepare_global_plan(plans)
        place, save = self._place, Save(uuid.uuid4().hex, next_time(self._place))
        if not self.overwrite and _has_checkpoint(place):
            raise CheckpointExistsError(f"there is a checkpoint at {place.url!r:.200}, and overwrite is off")
        head = place.read_head()
        if head.saved and not self.overwrite:
            raise self._superseded()
        self._claim, self.save_id = place.replace_head(head, head.saved, save), save.id
        # PyTorch does not tell a writer of a failure elsewhere, such as a rank's death.
        self._abandon_when_dropped = weakref.finalize(self, _abandon_in, os.getpid(), place, save)
        place.sweep(flush=self._flush)
        return [dataclasses.replace(plan, storage_data=save.id) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        if self._files:
            return self._files.write_data(plan, planner)
        save, is_ours = self._pending_save(plan, planner)
        stem = uuid.uuid4().hex[:16]
        try:
            results = self._write_items(plan, planner, save, stem)
            self._sync()
        except BaseException:
            if is_ours:
                _abandon(self._place, save, may_be_committed=False)
                self._settle(save)
            else:
                with suppress(Error):
                    self._place.client.delete_prefix(self._place.data_of(save) + stem)
            raise
        # A rank that failed meanwhile has swept before all of these pieces were there.
        if self._place.read_head().pending != save:
            self._place.sweep(flush=self._flush)
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def _pending_save(self, plan: SavePlan, planner: SavePlanner) -> tuple[Save, bool]:
        """Returns the save to write into, and whether it is known to be this one's. If it is not, finish will notice.

        The plan names the save, but a planner that caches hands over the plan of an earlier one.
        """
        pending = self._place.read_head().pending
        plan_is_fresh = type(planner) is DefaultSavePlanner and not planner._enable_plan_caching
        own_id = self._claim.pending.id if self._claim.pending else plan.storage_data
        if pending is None or (pending.id != own_id and (self._claim.pending or plan_is_fresh)):
            raise self._superseded()
        return pending, pending.id == own_id

    def _write_items(self, plan: SavePlan, planner: SavePlanner, save: Save, stem: str) -> list[WriteResult]:
        # Another planner may resolve each item into the same memory.
        in_batches = type(planner) is DefaultSavePlanner
        results, size = [], 0
        batch: list[Piece] = []
        for number, item in enumerate(plan.items, 1):
            record, memory = encode(planner.resolve_data(item), f"{stem}-{number}")
            results.append(WriteResult(item.index, record.length, (save.id, record)))
            batch += pieces(self._place.data_of(save) + record.stem, 0, memory)
            size += record.length
            if not in_batches or is_full(batch, size) or number == len(plan.items):
                self._put(batch)
                batch, size = [], 0
        return results

    def _put(self, batch: list[Piece]) -> None:
        client, values = self._place.client, [(piece.key, piece.memory) for piece in batch]
        with registered(client, batch):
            repeat(lambda: client._block_on(_calls.put_many(values, Write(lasting=self._place.lasting))))

    def _sync(self) -> None:
        if self._flush:
            self._place.client.flush()

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._files:
            self._files.finish(metadata, results)
            self._sync()
            return
        place, claim = self._place, self._claim
        save = claim.pending
        written = [result for of_rank in results for result in of_rank]
        # The claim is a later save's if that has shared this writer.
        if save is None or any(result.storage_data[0] != save.id for result in written):
            raise self._superseded()
        records = {result.index: result.storage_data[1] for result in written}
        metadata.storage_data = {index: StoredItem.of(record) for index, record in records.items()}
        metadata.storage_meta, metadata.version = StorageMeta(place.url, save.id), CURRENT_DCP_VERSION
        stored = dataclasses.replace(metadata, storage_data={index: tuple(record) for index, record in records.items()})
        try:
            self._store_metadata(stored, save)
            self._commit(claim, save)
        finally:
            self._settle(save)
        # The checkpoint stands, and clear_unfinished takes what this leaves.
        with suppress(Error):
            place.sweep(flush=self._flush)
            _files.remove(examine([place])[0])

    def _settle(self, save: Save) -> None:
        """Notes that a save has been committed or freed."""
        if self._abandon_when_dropped and save == self._claim.pending:
            self._abandon_when_dropped.detach()

    def _store_metadata(self, metadata: Metadata, save: Save) -> None:
        try:
            self._put([Piece(self._place.data_of(save) + "metadata", 0, memory_of(pickle.dumps(metadata, protocol=5)))])
            self._sync()
        except BaseException:
            _abandon(self._place, save, may_be_committed=False)
            raise

    def _commit(self, claim: Head, save: Save) -> None:
        place = self._place
        try:
            place.replace_head(claim, save, None)
        except BaseException as error:
            _abandon(place, save, may_be_committed=True)
            if isinstance(error, ConflictError):
                raise self._superseded() from None
            raise
        try:
            self._sync()
        except DataLostError:
            if place.read_head().saved != save:
                raise

    def _superseded(self) -> ConflictError:
        return ConflictError(f"the save to {self._place.url!r:.200} was cleared, or another has taken its place")


def _has_checkpoint(place: Place) -> bool:
    (found,) = examine([place])
    return bool(found.head.saved or found.metadata)


def _abandon(place: Place, save: Save, *, may_be_committed: bool) -> None:
    """Frees a save's data, unless it has been committed. It raises nothing, and leaves the rest to clear_unfinished."""
    with suppress(Error):
        head = place.read_head()
        if head.pending == save:
            # A full store needs that room for the head. But while a commit may yet arrive, only the head can shut it out.
            if not may_be_committed:
                place.client.delete_prefix(place.data_of(save))
            with suppress(ConflictError):
                place.replace_head(head, head.saved, None)
        place.sweep()


def _keeping_types(staged: Any, original: Any) -> Any:
    """PyTorch's stager turns a named tuple or a torch.Size into a plain tuple, which would be saved as that."""
    if isinstance(original, tuple):
        return copy.deepcopy(original)
    if isinstance(original, dict) and isinstance(staged, dict):
        return {key: _keeping_types(value, original[key]) for key, value in staged.items()}
    if isinstance(original, list) and isinstance(staged, list):
        return [_keeping_types(*pair) for pair in zip(staged, original, strict=True)]
    return staged


def _abandon_in(process: int, place: Place, save: Save) -> None:
    """A forked worker that drops its copy of the writer must not end its parent's save."""
    if os.getpid() == process:
        _abandon(place, save, may_be_committed=True)
