from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _boxes, _calls, versions
from .._client import Client
from .._errors import InvalidError, NotFoundError
from .._tensor_batches import is_full, registered
from .._tensors import DeviceBuffer
from .._types import Buffer, Key
from . import _index, _tensors
from ._index import Entry, Index
from ._tensors import Box, Local

# A run of bytes that is shorter than this costs less if it is read together with its neighbours.
_SHORTEST_RUN = 256


class Weights(dict[str, Any]):
    """The tensors of one version, by their names."""

    version: int
    metadata: dict[str, str]


def load(client: Client, name: Key, into: Mapping[str, Any] | None = None, version: int | str | None = None) -> Weights:
    """Returns the tensors of the version with a number or a tag, or else of the latest. Later versions do not disturb the call.

    Without into, each is whole and new, in the host's memory, and of the library that it was published from.

    Otherwise it fills the tensors of into in place, and returns those. They may be only some of the version's. For a Shard or a
    DTensor it fetches just those elements, however the tensor was sharded when it was published. A name, type or shape that
    differs from the version's raises InvalidError before any tensor has changed.
    """
    with versions.open(client, name, version) as snapshot:
        index = read_index(snapshot)
        if into is None:
            into = {key: _tensors.empty(entry.kind, entry.dtype, entry.shape) for key, entry in index.tensors.items()}
        elif not isinstance(into, Mapping):
            raise TypeError(f"into must be a mapping, such as a state dict, not {type(into).__name__}")
        weights = Weights(into)
        weights.version, weights.metadata = snapshot.version, index.metadata
        fill(snapshot, index, weights)
        return weights


def read_index(snapshot: versions.Snapshot) -> Index:
    try:
        return Index.decode(snapshot.get(_index.KEY))
    except NotFoundError:
        raise InvalidError(f"version {snapshot.version} of {snapshot.name!r:.200} has no weights") from None


class _Copy(NamedTuple):
    """The elements that one stored box has of a target."""

    key: str
    stored: Box
    wanted: Box
    """Its offsets count from the stored box's corner."""
    target: Any
    """A view of just those elements."""
    dtype: str


def fill(snapshot: versions.Snapshot, index: Index, targets: Mapping[str, Any]) -> None:
    locals_ = {name: _tensors.local_of(name, target) for name, target in targets.items()}
    copies = [copy for name, local in locals_.items() for copy in _copies_for(local, _matching(name, local, index, snapshot.version))]
    _check_stored(snapshot, copies)
    batch, size = _Batch(snapshot), 0
    for copy in copies:
        size += batch.add(copy)
        if is_full(batch.count, size):
            batch.run()
            batch, size = _Batch(snapshot), 0
    batch.run()
    for local in locals_.values():
        _tensors.note_change(local.tensor)


def _matching(name: str, local: Local, index: Index, version: int) -> Entry:
    entry = index.tensors.get(name)
    if entry is None:
        raise InvalidError(f"version {version} has no tensor {name!r:.200}")
    if (local.dtype, local.shape) != (entry.dtype, entry.shape):
        raise InvalidError(f"{name!r:.200} is {entry.describe()} in version {version}, and {local.dtype} of shape {local.shape} here")
    if not _tensors.is_writable(local.tensor):
        raise InvalidError(f"{name!r:.200} cannot be written to")
    return entry


def _copies_for(local: Local, entry: Entry) -> list[_Copy]:
    if not local.box.volume:
        return []
    overlaps = ((key, stored, stored.overlap(local.box)) for stored, key in entry.boxes.items())
    return [
        _Copy(key, stored, common.within(stored), common.within(local.box).of(local.tensor), entry.dtype)
        for key, stored, common in overlaps
        if common.volume
    ]


def _check_stored(snapshot: versions.Snapshot, copies: list[_Copy]) -> None:
    """A stat with a hold raises if a value has lost a piece. So a load that cannot succeed changes nothing."""
    for copy, info in zip(copies, snapshot.stat_many((copy.key for copy in copies), hold=0.001), strict=True):
        if info is None or info.size != copy.stored.volume * copy.target.itemsize:
            raise InvalidError(f"the key {copy.key!r:.200} of version {snapshot.version} is not as the index of its weights says")


class _Batch:
    """Copies that share their round trips."""

    def __init__(self, snapshot: versions.Snapshot) -> None:
        self._snapshot = snapshot
        self.count = 0
        self._ranges: list[tuple[str, int, DeviceBuffer]] = []
        self._assignments: list[tuple[Any, Any]] = []

    def add(self, copy: _Copy) -> int:
        """Returns the bytes that the copy takes. One that has several runs is read at once, since it fills a round trip."""
        shape, itemsize = copy.stored.lengths, copy.target.itemsize
        read = Box(*map(tuple, _boxes.widen(shape, *copy.wanted, itemsize, _SHORTEST_RUN)))
        room = copy.target
        if read != copy.wanted or not _tensors.is_contiguous(room):
            room = _tensors.empty(_tensors.kind_of(room), copy.dtype, read.lengths)
            self._assignments.append((copy.target, copy.wanted.within(read).of(room)))
        memory, run = _tensors.memory_of(room), _boxes.run_length(shape, read.lengths) * itemsize
        starts = _boxes.run_starts(shape, *read)
        if run == memory.size:
            self._ranges.append((copy.key, next(starts) * itemsize, memory))
        else:
            host = _tensors.bytes_of(room)
            cuts = range(0, memory.size, run)
            runs: list[Buffer] = [memory._part(at, run) for at in cuts] if host is None else [host[at : at + run] for at in cuts]
            with registered(self._snapshot, [memory]):
                self._snapshot.get_parts(copy.key, zip((start * itemsize for start in starts), runs, strict=True))
        self.count += 1
        return memory.size

    def run(self) -> None:
        with registered(self._snapshot, (memory for _, _, memory in self._ranges)):
            self._snapshot._block_on(_calls.get_ranges(self._ranges))
        for target, source in self._assignments:
            _tensors.assign(target, source)
