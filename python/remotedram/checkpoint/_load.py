"""One rank's load of a checkpoint in our format."""

import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed._shard._utils import narrow_tensor_by_index
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from .. import _boxes, _calls
from .._errors import DataLostError, NotFoundError
from .._saves.place import Head, Place
from .._tensor_batches import is_full, registered
from .._tensors import DeviceBuffer, has_plain_memory, is_plain, locate
from ._errors import PartGoneError, ShapeError
from ._items import StoredItem, stored_items
from ._sources import Range, Source, open_source

# A load that has not read for so long no longer keeps a cache from evicting the items that it has checked.
_HOLD_SECONDS = 600
# Shorter runs of bytes cost less if they are read together with what lies between them.
SHORTEST_RUN = 64 << 10

_Step = tuple[list[Range], Callable[[], object]]
"""What to read for an item, and what to do afterwards."""


class Load:
    def __init__(self, place: Place, head: Head) -> None:
        assert head.saved
        self._place, self._head, self.save_id = place, head, head.saved.id
        self._opened: Source | None = None
        self._checked: set[MetadataIndex] = set()
        try:
            with self._explaining_loss():
                self.metadata: Metadata = pickle.loads(self._source.keys.get(self._source.key_of("metadata")))
        finally:
            self.end()  # A caller may want only the metadata, and keep the reader for long.
        self.metadata.storage_data = stored_items(self.metadata)
        self.use(self.metadata)

    def use(self, metadata: Metadata) -> None:
        """Takes the items from metadata that a subclass of the reader may have changed, as to rename them."""
        self._items: dict[MetadataIndex, StoredItem] = metadata.storage_data

    def _gone(self) -> PartGoneError:
        return PartGoneError(f"a part of {self._place.url!r:.200} is gone: it was replaced, deleted or evicted")

    @contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except (NotFoundError, DataLostError) as error:
            raise self._gone() from error

    @property
    def _source(self) -> Source:
        """Opens the save, which the nodes then keep until the load ends or is dropped."""
        if self._opened is None:
            with self._explaining_loss():
                self._opened = open_source(self._place, self._head)
        return self._opened

    def end(self) -> None:
        if self._opened:
            self._opened.close()
            self._opened = None

    def check(self, items: Iterable[ReadItem]) -> None:
        """Raises what reading these items would, as far as that can be known without touching the model."""
        unchecked = {item.storage_index: item for item in items if item.storage_index not in self._checked}
        sizes: dict[str, int] = {}
        for index in unchecked:
            stored = self._items[index]
            if stored.dtype is not None and stored.length != math.prod(stored.shape) * stored.dtype.itemsize:
                raise ShapeError(f"{index.fqn!r:.200} does not have the shape or type that the checkpoint states")
            sizes.update(self._source.sizes(stored.relative_path, stored.length))
        with self._explaining_loss():
            found = self._source.keys.stat_many(sizes, hold=_HOLD_SECONDS)
        if [info and info.size for info in found] != list(sizes.values()):
            raise self._gone()
        for index, item in unchecked.items():
            # A tensor's class may be unknown here, or not among PyTorch's safe globals.
            if item.type == LoadItemType.TENSOR and self._items[index].dtype is None:
                self.read_tensor(index)
        self._checked.update(unchecked)

    def read(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        self.check(plan.items)
        if type(planner).load_bytes is DefaultLoadPlanner.load_bytes:
            self._try_objects(plan.items)
        # Another planner may return the same memory for each item, or expect a commit before the next resolve.
        in_batches = type(planner) is DefaultLoadPlanner
        batch: list[Range] = []
        endings, size = [], 0
        for number, item in enumerate(plan.items, 1):
            needed, ending = self._step(item, planner)
            batch += needed
            endings.append(ending)
            size += self._items[item.storage_index].length
            if not in_batches or is_full(len(batch), size) or number == len(plan.items):
                self._get(batch)
                for ending in endings:
                    ending()
                batch, endings, size = [], [], 0

    def _try_objects(self, items: list[ReadItem]) -> None:
        """Unpickles the objects as PyTorch's planner will, since one may name a class that this program lacks."""
        rooms = [self._room_for_bytes(item.storage_index) for item in items if item.type == LoadItemType.BYTE_IO]
        self._get([one for needed, _ in rooms for one in needed])
        for _, room in rooms:
            torch.load(_stream_of(room), weights_only=False)

    def _get(self, batch: list[Range]) -> None:
        with self._explaining_loss(), registered(self._place.client, (one.memory for one in batch)):
            self._source.keys._block_on(_calls.get_ranges(batch))

    def _room_for_bytes(self, index: MetadataIndex) -> tuple[list[Range], torch.Tensor]:
        stored = self._items[index]
        room = torch.empty(stored.length, dtype=torch.uint8, device="cpu")
        return list(self._source.ranges(stored.relative_path, 0, _memory_of(room))), room

    def read_bytes(self, index: MetadataIndex) -> io.BytesIO:
        needed, room = self._room_for_bytes(index)
        self._get(needed)
        return _stream_of(room)

    def read_tensor(self, index: MetadataIndex) -> torch.Tensor:
        """Returns an item whole, as it was saved."""
        stored = self._items[index]
        if stored.dtype is None:
            tensor: torch.Tensor = torch.load(self.read_bytes(index), map_location="cpu", weights_only=True)
            return tensor
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self._get(list(self._source.ranges(stored.relative_path, 0, _memory_of(tensor))))
        return tensor

    def _step(self, item: ReadItem, planner: LoadPlanner) -> _Step:
        if item.type == LoadItemType.BYTE_IO:
            needed, room = self._room_for_bytes(item.storage_index)
            return needed, lambda: planner.load_bytes(item, _stream_of(room))
        stored = self._items[item.storage_index]
        if _has_box(stored, item):
            return self._box(item, stored, planner)
        return [], lambda: self._copy_from_whole(item, planner)

    def _copy_from_whole(self, item: ReadItem, planner: LoadPlanner) -> None:
        """Does just what PyTorch's own reader does, for a subclass or a tensor that a planner has reshaped."""
        source = narrow_tensor_by_index(self.read_tensor(item.storage_index), item.storage_offsets, item.lengths)
        target = _target_of(item, planner, source.size())
        target.copy_(source)
        planner.commit_tensor(item, target)

    def _box(self, item: ReadItem, stored: StoredItem, planner: LoadPlanner) -> _Step:
        dtype, shape, target = stored.dtype, stored.shape, _target_of(item, planner, item.lengths)
        assert dtype is not None
        offsets, lengths = _boxes.widen(shape, item.storage_offsets, item.lengths, dtype.itemsize, SHORTEST_RUN)
        in_place = lengths == list(item.lengths) and target.dtype == dtype and _can_fill(target)
        room = target if in_place else torch.empty(lengths, dtype=dtype, device="cpu")
        memory, run = _memory_of(room), _boxes.run_length(shape, lengths) * dtype.itemsize
        needed = [
            one
            for number, start in enumerate(_boxes.run_starts(shape, offsets, lengths))
            for one in self._source.ranges(stored.relative_path, start * dtype.itemsize, memory._part(number * run, run))
        ]

        def ending() -> None:
            if in_place:
                torch.autograd.graph.increment_version(target)  # as copy_ would, so that autograd knows of the change
            else:
                box = zip(item.storage_offsets, offsets, item.lengths, strict=True)
                target.copy_(room[tuple(slice(wanted - read, wanted - read + length) for wanted, read, length in box)])
            planner.commit_tensor(item, target)

        return needed, ending


def _has_box(stored: StoredItem, item: ReadItem) -> bool:
    """Whether the item is stored as its elements, and the box that is asked for lies within them."""
    if stored.dtype is None or not len(stored.shape) == len(item.lengths) == len(item.storage_offsets):
        return False
    return all(offset + length <= size for offset, length, size in zip(item.storage_offsets, item.lengths, stored.shape, strict=True))


def _target_of(item: ReadItem, planner: LoadPlanner, size: Any) -> torch.Tensor:
    target = planner.resolve_tensor(item).detach()
    if target.size() != size:
        raise ShapeError(f"{item.storage_index.fqn!r:.200} has the shape {list(size)} in the checkpoint, and {list(target.size())} here")
    return target


def _can_fill(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and has_plain_memory(tensor) and is_plain(tensor)


def _memory_of(tensor: torch.Tensor) -> DeviceBuffer:
    memory = locate(tensor, writable=True)
    assert memory is not None
    return memory


def _stream_of(room: torch.Tensor) -> io.BytesIO:
    return io.BytesIO(room.numpy().data)
