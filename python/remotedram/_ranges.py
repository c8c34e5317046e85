"""Reads many ranges of many values, so that all those of one value come from one write."""

from collections import defaultdict
from collections.abc import Sequence

from . import _calls, _shards
from ._arguments import Read
from ._errors import NotFoundError


def read_ranges(address: str, reads: Sequence[tuple[str, Read]]) -> _calls.Call[list[bytes | None]]:
    """Returns None for a key with no value. The reads must clamp, and have no conditions."""
    found = yield from _calls.get_many(reads)
    values = [None if one is None else one[0] for one in found]
    indexes_by_key: dict[str, list[int]] = defaultdict(list)
    for i, (key, _) in enumerate(reads):
        indexes_by_key[key].append(i)
    for key, indexes in indexes_by_key.items():
        generations = {one and one[1].generation for one in (found[i] for i in indexes)}
        if len(generations) > 1:
            whole, generation = yield from _view_whole(key, lasting=reads[indexes[0]][1].lasting)
            for i in indexes:
                values[i] = None if whole is None else bytes(_cut(whole, reads[i][1]))
        else:
            (generation,) = generations
        _shards.note_range((address, key), generation)
    return values


def _view_whole(key: str, *, lasting: bool) -> _calls.Call[tuple[memoryview | None, bytes | None]]:
    try:
        whole, info = yield from _calls.view(key, Read(lasting=lasting, may_copy=True))
    except NotFoundError:
        return None, None
    return whole, info.generation


def _cut(whole: memoryview, read: Read) -> memoryview:
    return whole[read.offset :][: read.length]
