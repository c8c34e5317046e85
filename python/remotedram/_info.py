"""What reads and listings say about values."""

from dataclasses import dataclass

# A generation of the first release has a small counter where later ones have the time.
_EARLIEST_WRITE_NS = 10**18


@dataclass(frozen=True, slots=True)
class Info:
    """Describes one stored value."""

    # python/extension/results.c sets these fields by name.
    size: int
    """The length of the whole value, whatever range was read."""
    generation: bytes
    """Names the write that stored it: 16 opaque bytes that are never used again."""
    meta: bytes
    expires: float | None = None
    """When its TTL ends, as time.time() on its node would say. None if it never does."""
    pinned: bool = False

    @property
    def modified(self) -> float | None:
        """When it was written, as time.time() on its node said. None if a release that kept no times wrote it."""
        nanoseconds = int.from_bytes(self.generation[8:], "big")
        return nanoseconds / 1e9 if nanoseconds >= _EARLIEST_WRITE_NS else None


@dataclass(frozen=True, slots=True)
class Entry:
    """One result of a listing."""

    key: str
    """Bytes that are not UTF-8 come as surrogates, as in file names, and may be passed back."""
    info: Info | None
    """None if key is no key, but the start of some, through the delimiter."""
