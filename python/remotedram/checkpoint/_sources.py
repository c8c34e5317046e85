"""Where the bytes of a stored checkpoint's items are, in each format."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import versions
from .._client import Client
from .._errors import NotFoundError
from .._saves.place import Head, Place, Save
from .._tensors import DeviceBuffer

# Formats 1 and 2 cut each item into values of this size.
_PLAIN_VALUE_BYTES = 16 << 20


class Range(NamedTuple):
    """Memory to fill from an offset of a key."""

    key: str
    offset: int
    memory: DeviceBuffer


class VersionSource:
    """A checkpoint of format 3, in which an item is one key of the head's version. That is kept for as long as this is open."""

    def __init__(self, place: Place, save: Save) -> None:
        self.keys: Client = versions.open(place.client, place.name)
        # A save's id is never used again. So if the head still names it, that is what has been opened.
        if place.read_head().saved != save:
            self.close()
            raise NotFoundError("another save has replaced it")

    def key_of(self, stem: str) -> str:
        return stem

    def sizes(self, stem: str, length: int) -> dict[str, int]:
        """Returns the key and the size of each value of an item."""
        return {stem: length}

    def ranges(self, stem: str, offset: int, memory: DeviceBuffer) -> Iterator[Range]:
        """Pairs memory with an item's bytes from offset on."""
        yield Range(stem, offset, memory)

    def close(self) -> None:
        self.keys.close()


class PlainSource:
    """A checkpoint of format 1 or 2, with the methods of a VersionSource. Nothing keeps its keys from being deleted."""

    def __init__(self, place: Place, save: Save) -> None:
        self.keys, self._folder = place.client, place.plain_data_of(save)

    def key_of(self, stem: str) -> str:
        return self._folder + stem

    def sizes(self, stem: str, length: int) -> dict[str, int]:
        starts = range(0, length, _PLAIN_VALUE_BYTES)
        return {f"{self._folder}{stem}.{number}": min(_PLAIN_VALUE_BYTES, length - start) for number, start in enumerate(starts)}

    def ranges(self, stem: str, offset: int, memory: DeviceBuffer) -> Iterator[Range]:
        done = 0
        while done < memory.size:
            number, within = divmod(offset + done, _PLAIN_VALUE_BYTES)
            size = min(memory.size - done, _PLAIN_VALUE_BYTES - within)
            yield Range(f"{self._folder}{stem}.{number}", within, memory._part(done, size))
            done += size

    def close(self) -> None:
        pass


Source = VersionSource | PlainSource


def open_source(place: Place, head: Head) -> Source:
    """Opens the save that a head names, or raises NotFoundError if that has been replaced."""
    assert head.saved
    return (PlainSource if head.is_plain else VersionSource)(place, head.saved)
