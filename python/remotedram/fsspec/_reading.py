import errno
from typing import Any

from fsspec.spec import AbstractBufferedFile

from .. import _calls
from .._arguments import Read
from .._client import Client
from ._names import as_file, os_error


class ReadFile(AbstractBufferedFile):  # type: ignore[misc]
    """Gives the bytes of one write, or OSError with ESTALE once the file has been replaced. So does a pickled copy."""

    # A read costs little, so reading far ahead gains nothing.
    DEFAULT_BLOCK_SIZE = 256 << 10
    loc: int

    def __init__(self, fs: Any, path: str, client: Client, key: str, *, lasting: bool, **options: Any) -> None:
        details = fs.info(path)
        if details["type"] != "file":
            raise os_error(errno.EISDIR, path)
        # fsspec opens a pickled copy with the same options.
        generation = options.setdefault("generation", details["generation"])
        self._details, self._client, self._key = details, client, key
        self._options = Read(clamp=True, if_generation=bytes.fromhex(generation), lasting=lasting)
        super().__init__(fs, path, "rb", **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        read = self._options._replace(offset=start, length=max(end - start, 0))
        with as_file(self.path, conflict=errno.ESTALE):
            return self._client._block_on(_calls.get(self._key, read))[0]

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")
        if len(room) < self.blocksize or self.closed:
            return int(super().readinto(room))
        read = self._options._replace(offset=self.loc, length=len(room))
        with as_file(self.path, conflict=errno.ESTALE):
            count, _ = self._client._block_on(_calls.get_into(self._key, room, read))
        self.loc += count
        return count

    def readline(self, size: int | None = -1) -> bytes:
        """fsspec's own takes no limit, which pickle and gzip pass."""
        line: bytes = super().readline()
        if size is None or not 0 <= size < len(line):
            return line
        self.loc -= len(line) - size
        return line[:size]
