"""What both clients are apart from their calls: settings, a handle, and registered memory."""

import ctypes
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from . import _native
from ._address import split_location
from ._batch import int64, milliseconds
from ._calls import Call, T
from ._credentials import Credentials, options_of
from ._errors import ClosedError, Error, InvalidError
from ._memory import Borrowed, lend
from ._types import Buffer, Seconds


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
        self._timeout_ms = _native.NO_TIMEOUT if timeout is None else math.ceil(min(timeout * 1000, 2**62))
        self._reset()

    def _reset(self) -> None:
        self._handle = 0
        self._closed = False
        self._connecting: Future[int] | None = None
        self._lock = threading.Lock()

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

    def _connect(self) -> int:
        return self._handle or self._attempt().result()

    def _attempt(self) -> Future[int]:
        """Returns the try at connecting that all waiting calls share, and starts one if none is under way."""
        _native.refuse_if_forked()
        _native.library()
        with self._lock:
            if self._closed:
                raise ClosedError("the client is closed")
            if self._connecting is None or (self._connecting.done() and not self._handle):
                attempt: Future[int] = Future()
                attempt.set_running_or_notify_cancel()  # so that no one waiter can cancel it
                threading.Thread(target=self._try, args=(attempt,), daemon=True).start()
                self._connecting = attempt
            return self._connecting

    def _try(self, attempt: Future[int]) -> None:
        try:
            texts = [*(option.encode() for option in self._options), *self._credentials]
            options = (ctypes.c_char_p * (len(texts) + 1))(*texts)
            handle = ctypes.c_uint64()
            _native.check(_native.library().rdram_connect(self._address.encode(), options, self._timeout_ms, handle))
        except (Error, UnicodeError) as error:
            attempt.set_exception(error)
            return
        _native.release_with(self, handle.value)
        with self._lock:
            self._handle = handle.value
        if self._closed:
            self.close()
        attempt.set_result(handle.value)

    def _limit(self, timeout: Seconds | None) -> int:
        return self._timeout_ms if timeout is None else milliseconds(timeout, "timeout")

    def _block_on(self, call: Call[T]) -> T:
        handle, library = self._connect(), _native.library()
        try:
            while True:
                batch = next(call)
                if library.rdram_run(handle, batch.ops, len(batch.ops), self._timeout_ms):
                    batch.message = _native.decode(library.rdram_last_error())
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            call.close()

    def close(self) -> None:
        """Ends the connection. Views and buffers stay valid."""
        self._closed = True
        if _native.is_forked():
            return
        with self._lock:
            handle, self._handle = self._handle, 0
        if handle:
            _native.release(handle)

    def path(self) -> str:
        """Says how the node is really reached, such as "ucx (one-sided, rc_verbs/mlx5_0:1)"."""
        text = ctypes.create_string_buffer(1024)
        _native.check(_native.library().rdram_path(self._connect(), text, len(text)))
        return _native.decode(text.value)

    def alloc(self, size: int) -> memoryview:
        """Returns zeroed, registered memory, which RDMA uses in place. It is freed like any object."""
        if int64(size, "size") < 0:
            raise InvalidError(f"size {size} is negative")
        address, handle = ctypes.c_void_p(), ctypes.c_uint64()
        _native.check(_native.library().rdram_alloc(self._connect(), size, address, handle))
        return lend(address.value, size, handle.value)

    @contextmanager
    def register(self, buffer: Buffer) -> Iterator[None]:
        """Registers a writable buffer or tensor for a ``with`` block, so that RDMA uses any part of it in place."""
        borrowed, handle = Borrowed(buffer, writable=True), ctypes.c_uint64()
        try:
            _native.check(_native.library().rdram_register(self._connect(), borrowed.address, borrowed.size, handle))
            yield
        finally:
            _native.release(handle.value)
            borrowed.release()
