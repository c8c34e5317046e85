"""A block cache's way to the library, which comes and goes with outages and forks."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import TypeAlias

from .. import _core
from .._connection import Connection
from .._errors import ClosedError, Error, InvalidError
from .._types import Buffer

# The prefix, model, dtype, layout, block size, rank, whether to keep near copies, and the timeout in milliseconds.
Settings: TypeAlias = tuple[bytes, bytes, bytes, bytes, int, int, bool, int]

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


def _reset_in_child() -> None:
    for link in list(_links):
        link._reset()


os.register_at_fork(after_in_child=_reset_in_child)


class Link:
    """Opens the library's cache once the client is connected. Only the first call waits for that, and only for the timeout."""

    def __init__(self, client: Connection | str | None, settings: Settings, timeout: float, warn: Callable[[str], None]) -> None:
        if not isinstance(client, Connection | str | None):
            raise TypeError(f"client must be a Client or an address, not {type(client).__name__}")
        self._owns_client = not isinstance(client, Connection)
        self._client = client if isinstance(client, Connection) else Connection(client)
        self._settings, self._timeout, self._warn = settings, timeout, warn
        self._pools: list[Buffer] = []
        self._closed = False
        self._reset()
        _links.add(self)
        # This finds a wrong address or setting now, and spares the first call the wait.
        self.handle()

    def _reset(self) -> None:
        # The lock guards the fields below, and _pools and _closed.
        self._lock = threading.Lock()
        self._cache: _core.Handle | None = None
        self._registrations: list[_core.Handle] = []
        self._attempt: futures.Future[_core.Handle] | None = None
        self._has_waited = False

    def handle(self) -> _core.Handle | None:
        """Returns the library's cache, or None while there is no connection."""
        cache = self._cache
        if cache is not None and not cache.is_inherited:
            return cache
        if cache is not None:
            self._reset()  # A fork that C code makes runs none of Python's hooks.
        with self._lock:
            if self._closed:
                raise ClosedError("the cache is closed")
            if self._cache is None and (client := self._connected()):
                self._cache = _core.open_cache(client, self._settings)
                for pool in self._pools:
                    self._register(client, pool)
            return self._cache

    def _connected(self) -> _core.Handle | None:
        """Returns the client's handle if it has one. If its last try at connecting has failed, the next call starts another."""
        if handle := self._client._own_handle():
            return handle
        attempt = self._attempt = self._attempt or self._client._attempt()
        is_first, self._has_waited = not self._has_waited, True
        futures.wait([attempt], self._timeout if is_first else 0)
        if not attempt.done():
            self._warn(f"{self._client.address} has not answered yet")
            return None
        self._attempt = None
        try:
            return attempt.result()
        except Error as error:
            if is_first and isinstance(error, InvalidError):
                raise
            self._warn(f"cannot connect to {self._client.address}: {error}")
            return None

    def register(self, pool: Buffer) -> None:
        _core.check_writable(pool)
        self.handle()
        with self._lock:
            self._pools.append(pool)
            if self._cache is not None and (client := self._client._own_handle()):
                self._register(client, pool)

    def _register(self, client: _core.Handle, pool: Buffer) -> None:
        try:
            self._registrations.append(_core.register(client, pool))
        except Error as error:
            self._warn(f"cannot register a buffer, so RDMA copies its blocks: {error}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            cache, self._cache = self._cache, None
            self._pools = []
        if cache is not None:
            cache.close()
        for registration in self._registrations:
            registration.close()
        if self._owns_client:
            self._client.close()
