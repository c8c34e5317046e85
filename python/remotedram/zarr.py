"""A store for zarr-python 3, and so for xarray and Dask."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

from . import _calls, _core, _shards
from ._address import split_location
from ._arguments import Read, Write
from ._async_client import AsyncClient
from ._credentials import Credentials
from ._errors import ConflictError, NotFoundError, ShortBufferError
from ._ranges import read_ranges
from .versions import Snapshot, Transaction

__all__ = ["VersionStore", "ZarrStore"]

_MAX_OFFSET = 2**63 - 1
_MAX_GUESS = 64 << 20
_Values = list[Buffer | None]
_Numbered = list[tuple[int, Buffer | None]]

_shards.guard_if_imported()


class ZarrStore(Store):
    """The keys under one folder of a node. It connects at its first use, and pickles.

    A read of a shard gets its chunks from one write, whoever rewrites it meanwhile.
    """

    supports_writes = True
    supports_deletes = True
    supports_listing = True
    _last_size = 4096

    def __init__(
        self,
        address: str | None = None,
        path: str = "",
        *,
        read_only: bool = False,
        allow_loss: bool = False,
        transport: str | None = None,
        devices: str | Sequence[str] = (),
        timeout: float | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        """address may also be rdram://HOST:PORT/PATH. The last four arguments are Client's.

        A chunk that was evicted, or has expired, reads as the fill value. So a path whose policy
        allows either raises DeniedError, unless allow_loss is set.
        """
        super().__init__(read_only=read_only)
        self._lasting = not allow_loss
        address, self._prefix = split_location(address, path)
        self._client = AsyncClient(address, transport=transport, devices=devices, timeout=timeout, credentials=credentials)

    def __repr__(self) -> str:
        return f"ZarrStore({self._client.address!r}, {self._prefix!r})"

    def _identity(self) -> tuple[object, ...]:
        return self._client.address, self._prefix

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZarrStore) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def with_read_only(self, read_only: bool = False) -> Self:
        other = copy.copy(self)
        other._read_only, other._is_open = read_only, False
        return other

    def close(self) -> None:
        # Callers go on using a closed store, and its twins share the client, which closes once it is garbage.
        super().close()
        self._client = copy.copy(self._client)

    def _get(self, prototype: BufferPrototype | None, key_ranges: Iterable[tuple[str, ByteRequest | None]]) -> _calls.Call[_Values]:
        reads = [(self._prefix + key, _read_of(request)._replace(lasting=self._lasting)) for key, request in key_ranges]
        values = yield from read_ranges(self._client.address, reads)
        return [None if value is None else (prototype or default_buffer_prototype()).buffer.from_bytes(value) for value in values]

    def _get_ranges(self, key: str, requests: Sequence[ByteRequest | None], prototype: BufferPrototype) -> _calls.Call[_Numbered]:
        values = yield from self._get(prototype, [(key, request) for request in requests])
        if any(value is None for value in values):
            raise BaseExceptionGroup("chunk read failed", [FileNotFoundError(key)])
        return list(enumerate(values))

    def _get_one(self, key: str, prototype: BufferPrototype | None, byte_range: ByteRequest | None) -> _calls.Call[Buffer | None]:
        """Chunks are much alike, so room for a little more than the last saves asking for the length."""
        if byte_range is not None:
            return (yield from self._get(prototype, [(key, byte_range)]))[0]
        room, value = np.empty(self._last_size + self._last_size // 8, "B"), None
        try:
            size, _ = yield from _calls.get_into(self._prefix + key, room, Read(lasting=self._lasting))
            filled = room[:size].data if 2 * size > len(room) else room[:size].tobytes()
            value = (prototype or default_buffer_prototype()).buffer.from_bytes(filled)
        except NotFoundError:
            pass
        except ShortBufferError:
            (value,) = yield from self._get(prototype, [(key, None)])
        if value is not None:
            self._last_size = min(len(value), _MAX_GUESS)
        return value

    async def get(self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None) -> Buffer | None:
        await self._ensure_open()
        return await self._client._run(self._get_one(key, prototype, byte_range))

    def get_sync(self, key: str, *, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None) -> Buffer | None:
        return self._client._block_on(self._get_one(key, prototype, byte_range))

    async def get_partial_values(self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]) -> _Values:
        return await self._client._run(self._get(prototype, key_ranges))

    # Newer versions read a shard's chunks by these two. The ranges share a round trip, so none are joined.

    async def get_ranges(
        self, key: str, byte_ranges: Sequence[ByteRequest | None], *, prototype: BufferPrototype, **_: Any
    ) -> AsyncIterator[_Numbered]:
        if byte_ranges:
            yield await self._client._run(self._get_ranges(key, byte_ranges, prototype))

    def get_ranges_sync(self, key: str, byte_ranges: Sequence[ByteRequest | None], *, prototype: BufferPrototype, **_: Any) -> _Numbered:
        return self._client._block_on(self._get_ranges(key, byte_ranges, prototype))

    async def exists(self, key: str) -> bool:
        return (await self._client._run(_calls.stat_many([self._prefix + key], lasting=self._lasting)))[0] is not None

    async def getsize(self, key: str) -> int:
        try:
            return (await self._client.stat(self._prefix + key)).size
        except NotFoundError:
            raise FileNotFoundError(key) from None

    async def getsize_prefix(self, prefix: str) -> int:
        return sum([entry.info.size async for entry in self._client.list(self._folder(prefix)) if entry.info])

    def _put(self, key: str, value: Buffer, *, if_absent: bool = False) -> _calls.Call[bytes]:
        self._check_writable()
        if not isinstance(value, Buffer):
            raise TypeError(f"a value must be a zarr Buffer, not {type(value).__name__}")
        return _calls.put(self._prefix + key, value.as_numpy_array(), Write(if_absent=if_absent, lasting=self._lasting))

    async def set(self, key: str, value: Buffer) -> None:
        await self._ensure_open()
        await self._client._run(self._put(key, value))

    def set_sync(self, key: str, value: Buffer) -> None:
        self._client._block_on(self._put(key, value))

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        with suppress(ConflictError):
            await self._client._run(self._put(key, value, if_absent=True))

    async def delete(self, key: str) -> None:
        self._check_writable()
        await self._client.delete(self._prefix + key)

    def delete_sync(self, key: str) -> None:
        self._check_writable()
        self._client._block_on(_calls.delete_many([self._prefix + key], Write()))

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()
        await self._client.delete_prefix(self._folder(prefix))

    def _folder(self, prefix: str) -> str:
        return self._prefix + (prefix.rstrip("/") + "/" if prefix.strip("/") else "")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        """The prefix is a folder, as in LocalStore: "a" does not reach "a2/zarr.json"."""
        async for entry in self._client.list(self._folder(prefix)):
            yield entry.key[len(self._prefix) :]

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder, seen = self._folder(prefix), {""}
        async for entry in self._client.list(folder, delimiter="/"):
            # One name may be both a key and a folder.
            if (name := entry.key[len(folder) :].removesuffix("/")) not in seen:
                seen.add(name)
                yield name


class VersionStore(ZarrStore):
    """The keys under one folder of a version. That of a snapshot is read-only, and pickles.

    That of a transaction shows nobody its writes before the commit, so ``mode="w"`` replaces an array at once.
    """

    def __init__(self, version: Snapshot | Transaction, path: str = "") -> None:
        Store.__init__(self, read_only=isinstance(version, Snapshot))
        # A version knows its keys, so a chunk that is gone raises, and is never taken for the fill value.
        self._lasting = False
        _, self._prefix = split_location(version.address, path)
        self._version, self._client = version, _AsyncVersion(version)

    def __repr__(self) -> str:
        return f"VersionStore({self._version!r}, {self._prefix!r})"

    def _identity(self) -> tuple[object, ...]:
        return type(self._version), self._version._id, self._prefix

    def with_read_only(self, read_only: bool = False) -> Self:
        if not read_only and isinstance(self._version, Snapshot):
            raise ValueError("a snapshot cannot be written; begin a transaction")
        return super().with_read_only(read_only)

    def close(self) -> None:
        """Leaves the snapshot or the transaction open."""
        Store.close(self)


class _AsyncVersion(AsyncClient):
    """Runs its calls on a snapshot or a transaction."""

    def __init__(self, version: Snapshot | Transaction) -> None:
        self._version, self._address, self._timeout_ms = version, version.address, version._timeout_ms

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._version,)

    def _connect(self) -> _core.Handle:
        return self._version._connect()

    async def _connected(self) -> _core.Handle:
        handle = self._version._own_handle()
        return await asyncio.to_thread(self._connect) if handle is None else handle


def _read_of(request: ByteRequest | None) -> Read:
    match request:
        case None:
            return Read()
        case RangeByteRequest(start=start, end=end) if start >= 0:
            return Read(min(start, _MAX_OFFSET), min(max(end - start, 0), _MAX_OFFSET), clamp=True)
        case OffsetByteRequest(offset=offset) if offset >= 0:
            return Read(min(offset, _MAX_OFFSET), clamp=True)
        case SuffixByteRequest(suffix=suffix) if suffix >= 0:
            return Read(-min(suffix, _MAX_OFFSET), None if suffix else 0, clamp=True)
    raise ValueError(f"Unexpected byte_range, got {request!r}")
