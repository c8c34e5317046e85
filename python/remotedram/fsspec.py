"""A file system for fsspec, which finds it by itself for a URL such as rdram://node1:7400/results/a.csv."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import stringify_path

from . import _calls
from ._address import hosts_of
from ._calls import Read, Write
from ._client import Client
from ._errors import ConflictError, InvalidError, NotFoundError
from ._streams import Writer
from ._types import Buffer, Info

__all__ = ["RdramFileSystem"]

_Details = dict[str, Any]
_URL = re.compile(r"(?:rdram://([^/]*))?(.*)", re.DOTALL)


def _split(path: Any) -> tuple[str, str]:
    """Nothing is unquoted, and "?" and "#" are parts of a name."""
    address, key = _URL.findall(stringify_path(path))[0]
    return address, key.strip("/")


def _os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _details(name: str, info: Info | None) -> _Details:
    if info is None:
        return {"name": name, "size": 0, "type": "directory"}
    return {"name": name, "size": info.size, "type": "file", "generation": info.generation.hex()}


@contextmanager
def _as_file(path: str, *, conflict: int) -> Iterator[None]:
    try:
        yield
    except NotFoundError:
        raise _os_error(errno.ENOENT, path) from None
    except ConflictError:
        raise _os_error(conflict, path) from None


class RdramFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The file /a/b is the key "a/b". A folder exists while it has a file.

    A file appears whole when it is closed. A reader gets the bytes of one write, or OSError if the file is replaced under it.
    """

    protocol = "rdram"
    root_marker = "/"

    def __init__(self, address: str | None = None, *, allow_loss: bool = False, **options: Any) -> None:
        """options are Client's.

        Zarr reads a missing file as the fill value. So a path whose policy evicts or expires raises
        DeniedError, unless allow_loss is set.
        """
        common = {name: options.pop(name) for name in ("use_listings_cache", "listings_expiry_time", "max_paths") if name in options}
        super().__init__(**common)
        for for_others in ("asynchronous", "auto_mkdir"):
            options.pop(for_others, None)
        self._client, self._lasting = Client(address, **options), not allow_loss
        # fsspec calls this both on the class and on instances, and only an instance can notice another cluster's URL.
        self.__dict__["_strip_protocol"] = self._own_path

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return [cls._strip_protocol(one) for one in path] if isinstance(path, list) else "/" + _split(path)[1]

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        return {"address": address} if (address := _split(path)[0]) else {}

    def unstrip_protocol(self, name: str) -> str:
        return name if name.startswith("rdram://") else f"rdram://{self._client.address}{self._strip_protocol(name)}"

    def _key(self, path: Any) -> str:
        address, key = _split(path)
        if address and address != self._client.address and hosts_of(address).isdisjoint(hosts_of(self._client.address)):
            raise InvalidError(f"{path!r:.200} is not on this file system, which is at {self._client.address}")
        return key

    def _own_path(self, path: Any) -> Any:
        return [self._own_path(one) for one in path] if isinstance(path, list) else "/" + self._key(path)

    def _folder(self, path: Any) -> str:
        return (key := self._key(path)) and key + "/"

    def info(self, path: Any, **_: Any) -> _Details:
        name, key = self._strip_protocol(path), self._key(path)
        if key and (info := self._client._block_on(_calls.stat_many([key], lasting=self._lasting))[0]):
            return _details(name, info)
        if not key or next(self._client.list(key + "/", delimiter="/"), None):
            return _details(name, None)
        raise _os_error(errno.ENOENT, name)

    # fsspec's own versions of these three take an outage for a missing file.

    def _type(self, path: Any) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def exists(self, path: Any, **_: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: Any) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: Any) -> bool:
        return self._type(path) == "directory"

    def walk(self, path: Any, maxdepth: int | None = None, topdown: bool = True, on_error: Any = None, **options: Any) -> Any:
        def unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        if on_error is None or on_error == "omit":
            on_error = unless_missing
        return super().walk(path, maxdepth, topdown, on_error, **options)

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[_Details] | list[str]:
        folder = self._folder(path)
        entries = list(self._client.list(folder, delimiter="/"))
        # A key that ends in a slash, or has two in a row, has no name as a file.
        found = [_details("/" + e.key.removesuffix("/"), e.info) for e in entries if e.key[len(folder) :].strip("/")]
        if folder and not entries:
            found = [self.info(path)]
        return found if detail else [one["name"] for one in found]

    def _read(self, path: Any, start: int, end: int | None, generation: bytes | None = None) -> bytes:
        read = Read(start, None if end is None else max(end - start, 0), True, generation, lasting=self._lasting)
        with _as_file(self._strip_protocol(path), conflict=errno.ESTALE):
            return self._client._block_on(_calls.get(self._key(path), read))[0]

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        start = start or 0
        if end is None or min(start, end) >= 0:
            return self._read(path, start, end)
        with self.open(path, "rb", cache_type="none") as file:
            start, end, _step = slice(start, end).indices(file.size)
            return self._read(path, start, end, file.generation)

    def _new_key(self, path: Any) -> str:
        if not (key := self._key(path)):
            raise _os_error(errno.EISDIR, "/")
        return key

    def pipe_file(self, path: Any, value: Buffer, mode: str = "overwrite", **_: Any) -> None:
        if mode not in ("overwrite", "create"):
            raise InvalidError(f"mode {mode!r:.100} is neither 'overwrite' nor 'create'")
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
            return
        with _as_file(self._strip_protocol(path), conflict=errno.EEXIST):
            self._client._block_on(_calls.put(self._new_key(path), value, Write(if_absent=mode == "create", lasting=self._lasting)))

    def cp_file(self, path1: Any, path2: Any, *, _planned: list[tuple[str, str]] | None = None, **_: Any) -> None:
        if self._key(path1) == self._key(path2):
            raise shutil.SameFileError(f"{path1!r:.200} and {path2!r:.200} are the same file")
        if self.isdir(path1):
            return
        if _planned is None:
            self._copy(path1, path2)
        else:
            _planned.append((self._key(path1), self._key(path2)))

    def _copy(self, source: Any, target: Any) -> bytes:
        with _as_file(self._strip_protocol(source), conflict=errno.ESTALE):
            generation = self._client.stat(self._key(source)).generation
            value = self._client.view(self._key(source), if_generation=generation)
        self.pipe_file(target, value)
        return generation

    def mv(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        """Removes only the very values that it has copied."""
        if path1 == path2:
            return
        if self._intrans:
            raise InvalidError("a transaction cannot hold a move")
        in_pairs = isinstance(path1, list) and isinstance(path2, list)
        if in_pairs or not recursive:
            self._refuse_folders(self._strip_protocol(path1) if in_pairs else self.expand_path(path1))
        moves: list[tuple[str, str]] = []
        self.copy(path1, path2, recursive=recursive, maxdepth=maxdepth, on_error="raise", _planned=moves, **options)
        if len({key for move in moves for key in move}) < 2 * len(moves) or (in_pairs and len(path1) != len(path2)):
            raise OSError(errno.EINVAL, "each file needs a target of its own, which is no source")
        for source, target in moves:
            generation = self._copy(source, target)
            with _as_file("/" + source, conflict=errno.ESTALE):
                self._client.delete(source, if_generation=generation)

    def _refuse_folders(self, paths: list[str]) -> None:
        for path, info in zip(paths, self._client.stat_many(map(self._key, paths)), strict=True):
            if info is None:
                raise _os_error(errno.EISDIR if self.isdir(path) else errno.ENOENT, path)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        paths = self.expand_path(path, recursive=recursive, maxdepth=maxdepth)
        if not recursive:
            self._refuse_folders(paths)
        self._client.delete_many(map(self._key, paths))

    def rm_file(self, path: Any) -> None:
        self._refuse_folders([self._strip_protocol(path)])
        self._client.delete(self._key(path))

    def rmdir(self, path: Any) -> None:
        if kind := self._type(path):
            raise _os_error(errno.ENOTDIR if kind == "file" else errno.ENOTEMPTY, self._strip_protocol(path))

    def _open(self, path: str, mode: str = "rb", **options: Any) -> AbstractBufferedFile:
        return (_ReadFile if mode == "rb" else _WriteFile)(self, path, mode, **options)


class _ReadFile(AbstractBufferedFile):  # type: ignore[misc]
    # A read costs little, so reading far ahead gains nothing.
    DEFAULT_BLOCK_SIZE = 256 << 10
    loc: int

    def __init__(self, fs: RdramFileSystem, path: str, mode: str, **options: Any) -> None:
        details = fs.info(path)
        if details["type"] != "file":
            raise _os_error(errno.EISDIR, path)
        self._details, self.generation = details, bytes.fromhex(details["generation"])
        super().__init__(fs, path, mode, **options)

    def _fetch_range(self, start: int, end: int) -> Any:
        return self.fs._read(self.path, start, end, self.generation)

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")
        if len(room) < self.blocksize or self.closed:
            return int(super().readinto(room))
        with _as_file(self.path, conflict=errno.ESTALE):
            count: int = self.fs._client.get_into(
                self.fs._key(self.path), room, offset=self.loc, length=len(room), clamp=True, if_generation=self.generation
            )[0]
        self.loc += count
        return count


class _WriteFile(AbstractBufferedFile):  # type: ignore[misc]
    """Its bytes go to the node as they come, and nobody sees them before the commit."""

    loc: int

    def __init__(self, fs: RdramFileSystem, path: str, mode: str, **options: Any) -> None:
        if mode not in ("wb", "xb", "ab"):
            raise InvalidError(f"mode {mode!r:.100} is not one of rb, wb, xb and ab")
        key, before, write = fs._new_key(path), b"", Write(if_absent=mode != "wb", lasting=fs._lasting)
        # This also has a policy refuse now, and not when the file is closed.
        (found,) = fs._client._block_on(_calls.stat_many([key], lasting=fs._lasting))
        if found and mode == "xb":
            raise _os_error(errno.EEXIST, path)
        if found and mode == "ab":
            before, write = fs._read(path, 0, None, found.generation), write._replace(if_absent=False, if_generation=found.generation)
        self._stream, self._conflict = Writer(fs._client, key, write), errno.ESTALE if mode == "ab" else errno.EEXIST
        super().__init__(fs, path, mode, **options)
        self.write(before)

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        if size < 64 << 10 or self.closed:
            return int(super().write(data))
        self._send(self.buffer.getvalue(), data)
        self.buffer.truncate(self.buffer.seek(0))
        self.loc += size
        return size

    def _send(self, *pieces: Buffer) -> None:
        with _as_file(self.path, conflict=self._conflict):
            self._stream.append(*pieces)

    def _upload_chunk(self, final: bool = False) -> None:
        self._send(self.buffer.getvalue())
        if final and self.autocommit:
            self.commit()

    def commit(self) -> None:
        with _as_file(self.path, conflict=self._conflict):
            self._stream.commit()

    def discard(self) -> None:
        self._stream.close()
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Half a file must not replace a whole one."""
        if failure:
            self.discard()
        self.close()
