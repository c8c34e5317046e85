"""Remembers the order of blocks, for a server that shows the order only in its lookups."""

import threading
from collections import OrderedDict
from collections.abc import Iterable


class History:
    """Maps recently seen hashes to the hash before each. It is safe for many threads.

    The order only guides eviction. If it is forgotten or wrong, no lookup or load gives a wrong answer.
    """

    def __init__(self, capacity: int = 200_000) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        # The least recently used hash is first. A hash that began its lookup maps to None.
        self._previous: OrderedDict[str, str | None] = OrderedDict()

    def record(self, chain: Iterable[str]) -> None:
        """Keeps the links that it already has, because a later lookup may skip the blocks that the server holds by then."""
        previous = None
        with self._lock:
            for block in chain:
                if self._previous.get(block) is None:
                    self._previous[block] = previous
                self._previous.move_to_end(block)
                previous = block
            while len(self._previous) > self._capacity:
                self._previous.popitem(last=False)

    def may_follow(self, block: str, previous: str) -> bool:
        """Returns whether block comes directly after previous, or is unknown."""
        with self._lock:
            return self._previous.get(block, previous) == previous

    def before(self, block: str) -> list[str]:
        """Returns the known hashes that come before block, in their order."""
        # Hashes that are not chained can form a cycle, so the walk ends at a hash that it has already seen.
        seen: dict[str, None] = {}
        current: str | None = block
        with self._lock:
            while current is not None and current not in seen:
                seen[current] = None
                if current in self._previous:
                    self._previous.move_to_end(current)
                current = self._previous.get(current)
        return list(reversed(seen))[:-1]
