"""What both clients are apart from their calls: settings, a handle, and registered memory."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from . import _core, _library
from ._address import split_location
from ._arguments import int64, milliseconds
from ._calls import Call, T
from ._constants import NO_TIMEOUT
from ._credentials import Credentials, options_of
from ._errors import ClosedError, InvalidError
from ._types import Buffer, Seconds

_connections: "weakref.WeakValueDictionary[int, Connection]" = weakref.WeakValueDictionary()


def _disconnect_in_child() -> None:
    """Each client of a forked child connects by itself, at its first call."""
    for connection in list(_connections.values()):
        connection._reset(closed=connection._closed)


os.register_at_fork(after_in_child=_disconnect_in_child)


def _joined(names: str | Sequence[str]) -> str:
    return names if isinstance(names, str) else ",".join(names)


class Connection:
    def __init__(
        self,
        address: str | None = None,
        *,
        transport: str | None = None,
        devices: str | Sequence[str] = (),
        timeout: float | None = None,
        credentials: Credentials | None = None,
        ucx_transports: str | Sequence[str] = (),
        ucx_workers: int = 1,
        gaudi_order: bool = True,
    ) -> None:
        self._address, path = split_location(address, "")
        if path:
            raise InvalidError(f"address {address!r:.200} has a path; a client takes whole keys")
        if timeout is not None and not timeout > 0:
            raise InvalidError(f"timeout {timeout} is not a positive number of seconds")
        self._options = [
            f"transport={transport or os.environ.get('RDRAM_TRANSPORT', 'auto')}",
            f"devices={_joined(devices)}",
            f"ucx_transports={_joined(ucx_transports)}",
            f"ucx_workers={ucx_workers}",
            f"gaudi_order={int(gaudi_order)}",
        ]
        if "\0" in "".join([self._address, *self._options]):
            raise InvalidError("an address, transport or device has a zero byte")
        self._credentials = options_of(credentials)
        self._timeout_ms = NO_TIMEOUT if timeout is None else math.ceil(min(timeout * 1000, 2**62))
        self._reset()

    def _reset(self, *, closed: bool = False) -> None:
        self._handle: _core.Handle | None = None
        self._closed = closed
        self._connecting: Future[_core.Handle] | None = None
        self._lock = threading.Lock()
        _connections[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings, and connects at its first call."""
        return {name: value for name, value in vars(self).items() if name not in ("_handle", "_closed", "_connecting", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._address!r})"

    @property
    def address(self) -> str:
        return self._address

    def _own_handle(self) -> _core.Handle | None:
        """A fork that C code makes runs none of Python's hooks."""
        if self._handle and self._handle.is_inherited:
            self._reset()
        return self._handle

    def _connect(self) -> _core.Handle:
        return self._own_handle() or self._attempt().result()

    def _attempt(self) -> Future[_core.Handle]:
        """Returns the try at connecting that all waiting calls share, and starts one if none is under way."""
        _library.load()
        with self._lock:
            if self._closed:
                raise ClosedError("the client is closed")
            if self._connecting is None or (self._connecting.done() and not self._handle):
                attempt: Future[_core.Handle] = Future()
                attempt.set_running_or_notify_cancel()  # so that no one waiter can cancel it
                threading.Thread(target=self._try, args=(attempt,), daemon=True).start()
                self._connecting = attempt
            return self._connecting

    def _try(self, attempt: Future[_core.Handle]) -> None:
        try:
            options = (*(option.encode() for option in self._options), *self._credentials)
            handle = _core.connect(self._address, options, self._timeout_ms)
        except Exception as error:  # noqa: BLE001 (the waiting calls raise it)
            attempt.set_exception(error)
            return
        with self._lock:
            self._handle = handle
        if self._closed:
            self.close()
        attempt.set_result(handle)

    def _limit(self, timeout: Seconds | None) -> int:
        return self._timeout_ms if timeout is None else milliseconds(timeout, "timeout")

    def _block_on(self, call: Call[T]) -> T:
        handle = self._connect()
        try:
            while True:
                next(call).run(handle, self._timeout_ms)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            call.close()

    def close(self) -> None:
        """Ends the connection. Views and buffers stay valid."""
        with self._lock:
            self._closed = True
            handle, self._handle = self._handle, None
        if handle:
            handle.close()

    def path(self) -> str:
        """Says how the node is really reached, such as "ucx (one-sided, rc_verbs/mlx5_0:1)"."""
        return _core.path(self._connect())

    def alloc(self, size: int) -> memoryview:
        """Returns zeroed, registered memory, which RDMA uses in place. It is freed like any object."""
        if int64(size, "size") < 0:
            raise InvalidError(f"size {size} is negative")
        return memoryview(_core.alloc(self._connect(), size))

    @contextmanager
    def register(self, buffer: Buffer) -> Iterator[None]:
        """Registers a writable buffer or tensor for a ``with`` block, so that RDMA uses any part of it in place."""
        registration = _core.register(self._connect(), buffer)
        try:
            yield
        finally:
            registration.close()
