"""Looks up and moves a server's batch of blocks when the batch is not one chain.

BlockCache works on consecutive blocks of one prompt. A server's batch may mix prompts, ranks and layer groups, and may have gaps.
"""

import logging
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import compress, groupby
from typing import Any, Generic, NamedTuple, TypeVar

from ._cache import BlockCache

Key = TypeVar("Key", bytes, str)

_logger = logging.getLogger("remotedram.kvcache")


class Run(NamedTuple, Generic[Key]):
    """Consecutive blocks of one prompt, and the blocks that are known to come before them."""

    after: Sequence[Key]
    keys: Sequence[Key]


def group_keys(keys: Iterable[Key], chain_of: Callable[[Key], object]) -> list[list[Key]]:
    """Separates keys by their chain, and keeps their order within each chain."""
    chains: dict[object, list[Key]] = {}
    for key in keys:
        chains.setdefault(chain_of(key), []).append(key)
    return list(chains.values())


def find_runs(chain: Sequence[Key], wanted: Container[Key]) -> Iterator[Run[Key]]:
    """Yields the runs that the wanted keys form in a prompt's chain."""
    start = 0
    for is_wanted, group in groupby(chain, wanted.__contains__):
        keys = list(group)
        if is_wanted:
            yield Run(chain[:start], keys)
        start += len(keys)


def look_up(cache: BlockCache, keys: Sequence[Key], deadline: float) -> set[Key]:
    """Returns the keys that are present, or none once the monotonic clock has passed deadline. So a backlog of lookups ends soon."""
    if time.monotonic() > deadline:
        _logger.warning("dropped a lookup that had waited for longer than the timeout")
        return set()
    return set(compress(keys, cache.contains(keys)))


def move_runs(move: Callable[..., int], runs: Iterable[Run[Key]], buffers: Mapping[Key, Any], timeout: float) -> set[Key]:
    """Calls move, which is a cache's load or store, on each run, and returns the keys that succeeded.

    A run that fails does not stop the others, until failed runs have taken timeout seconds in all.
    """
    moved: set[Key] = set()
    wasted = 0.0
    for run in runs:
        started = time.monotonic()
        count = move(run.keys, [buffers[key] for key in run.keys], after=run.after)
        moved.update(run.keys[:count])
        if count < len(run.keys):
            wasted += time.monotonic() - started
        if wasted > timeout:
            break
    return moved
