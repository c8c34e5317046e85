import dataclasses
import io
import itertools
import math
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .. import _calls
from .._errors import ConflictError, DataLostError, Error, NotFoundError
from .._tensors import DeviceBuffer, is_plain, locate
from ._pieces import Piece, is_full, pieces, registered
from ._place import Location, Place, is_url

# Shorter runs of bytes cost less if they are read together with what lies between them.
_SHORTEST_RUN = 64 << 10

_Step = tuple[list[Piece], Callable[[], object]]
"""What to read for an item, and what to do afterwards."""


class CheckpointReader(StorageReader):
    """For load, under any number of ranks. Each reads the byte ranges that it needs.

    PyTorch's metadata and plain objects are pickles, so load only checkpoints whose writers you trust.
    """

    def __init__(self, url: Location, **options: Any) -> None:
        self._options, self._place = options, Place.at(url, options)

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id:
            self._place = Place.at(checkpoint_id, self._options)

    @property
    def checkpoint_id(self) -> str:
        return self._place.url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return is_url(checkpoint_id)

    def read_metadata(self, *_: Any, **_options: Any) -> Metadata:
        try:
            return self._read_metadata()
        except Error as error:
            # load hides any other kind of error behind "metadata is None".
            raise CheckpointException(str(error), {0: (error, traceback.extract_tb(error.__traceback__))}) from error

    def _read_metadata(self) -> Metadata:
        save = self._place.read_head().saved
        if save is None:
            raise NotFoundError(f"there is no complete checkpoint at {self._place.url!r:.200}")
        self._folder = self._place.data_of(save)
        try:
            metadata: Metadata = pickle.loads(self._place.client.get(self._folder + "metadata"))
        except NotFoundError:
            raise self._gone() from None
        return metadata

    def _gone(self) -> DataLostError:
        return DataLostError(f"a part of {self._place.url!r:.200} is gone: it was replaced, deleted or evicted")

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._metadata = metadata
        self._shapes = {
            MetadataIndex(name, chunk.offsets): chunk.sizes
            for name, about in metadata.state_dict_metadata.items()
            if isinstance(about, TensorStorageMetadata)
            for chunk in about.chunks
        }

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._folder)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans} - {None}) > 1:
            raise ConflictError(f"the ranks have found different saves at {self._place.url!r:.200}; load it again")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        batch: list[Piece] = []
        endings, size = [], 0
        for number, item in enumerate(plan.items, 1):
            needed, ending = (self._bytes if item.type == LoadItemType.BYTE_IO else self._tensor)(item, planner)
            batch += needed
            endings.append(ending)
            if is_full(batch, size := size + sum(piece.memory.size for piece in needed)) or number == len(plan.items):
                self._get(batch)
                for ending in endings:
                    ending()
                batch, endings, size = [], [], 0
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _get(self, batch: list[Piece]) -> None:
        try:
            with registered(self._place.client, batch):
                self._place.client._block_on(_calls.get_ranges(batch))
        except NotFoundError:
            raise self._gone() from None

    def _bytes(self, item: ReadItem, planner: LoadPlanner) -> _Step:
        stem, size = self._metadata.storage_data[item.storage_index]
        room = torch.empty(size, dtype=torch.uint8, device="cpu")
        return list(pieces(self._folder + stem, 0, _memory_of(room))), lambda: planner.load_bytes(item, io.BytesIO(room.numpy().data))

    def _tensor(self, item: ReadItem, planner: LoadPlanner) -> _Step:
        stem, size = self._metadata.storage_data[item.storage_index]
        about, shape = self._metadata.state_dict_metadata[item.storage_index.fqn], self._shapes[item.storage_index]
        assert isinstance(about, TensorStorageMetadata)
        dtype, target = about.properties.dtype, planner.resolve_tensor(item).detach()
        if target.size() != item.lengths or size != math.prod(shape) * dtype.itemsize:
            raise Error(f"{item.storage_index.fqn!r:.200} does not have the shape or type that the checkpoint states")
        offsets, lengths = _widen(shape, item.storage_offsets, item.lengths, dtype.itemsize)
        in_place = lengths == list(item.lengths) and target.dtype == dtype and _can_fill(target)
        room = target if in_place else torch.empty(lengths, dtype=dtype, device="cpu")
        memory, run = _memory_of(room), _run_length(shape, lengths) * dtype.itemsize
        needed = [
            piece
            for number, start in enumerate(_run_starts(shape, offsets, lengths))
            for piece in pieces(self._folder + stem, start * dtype.itemsize, memory._part(number * run, run))
        ]

        def ending() -> None:
            if not in_place:
                box = zip(item.storage_offsets, offsets, item.lengths, strict=True)
                target.copy_(room[tuple(slice(wanted - read, wanted - read + length) for wanted, read, length in box)])
            planner.commit_tensor(item, target)

        return needed, ending


def _can_fill(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.device.type in ("cpu", "cuda", "hpu") and is_plain(tensor)


def _memory_of(tensor: torch.Tensor) -> DeviceBuffer:
    memory = locate(tensor, writable=True)
    assert memory is not None
    return memory


def _run_axis(shape: Sequence[int], lengths: Sequence[int]) -> int:
    """Returns the first axis from which on a box's elements follow each other."""
    return max((axis for axis in range(len(shape)) if lengths[axis] != shape[axis]), default=0)


def _run_length(shape: Sequence[int], lengths: Sequence[int]) -> int:
    return math.prod(lengths[_run_axis(shape, lengths) :])


def _run_starts(shape: Sequence[int], offsets: Sequence[int], lengths: Sequence[int]) -> Iterator[int]:
    axis = _run_axis(shape, lengths)
    strides = [math.prod(shape[after:]) for after in range(1, len(shape) + 1)]
    first = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    for index in itertools.product(*map(range, lengths[:axis])):
        yield first + sum(step * stride for step, stride in zip(index, strides, strict=False))


def _widen(shape: Sequence[int], offsets: Sequence[int], lengths: Sequence[int], itemsize: int) -> tuple[list[int], list[int]]:
    """Returns a box around the given one whose runs are long, or are one."""
    offsets, lengths = list(offsets), list(lengths)
    while math.prod(lengths[: (axis := _run_axis(shape, lengths))]) > 1 and _run_length(shape, lengths) * itemsize < _SHORTEST_RUN:
        offsets[axis], lengths[axis] = 0, shape[axis]
    return offsets, lengths
