"""The compiled extension, whose source is in python/extension. Calls that may wait let go of the GIL."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias, final

from ._info import Info

_Key: TypeAlias = str | bytes
_Options: TypeAlias = tuple[int, int, int, bytes | None, bytes | None, int, int]
_GroupFailure: TypeAlias = tuple[int, str, bool, tuple[int, ...]]

def load(path: str | os.PathLike[str], flags: int, /) -> None:
    """Loads librdram with dlopen, for all later calls. A forked child starts without one."""

def load_dependency(path: str, flags: int, initializer: str | None, /) -> None:
    """Loads another library, and calls a function of it if that is named."""

def is_loaded() -> bool: ...
def pause_for_fork() -> None: ...
def resume_after_fork() -> None: ...
def is_global(symbol: str, /) -> bool:
    """Reports whether a library that was loaded globally has the symbol."""

def memory_file(name: str, /) -> int:
    """Returns the descriptor of a new, empty file in memory."""

@final
class Handle:
    """A handle of rdram.h. One for a view or for allocated memory is a buffer. In a fork its use raises ForkError."""

    @property
    def is_inherited(self) -> bool: ...
    def close(self) -> None: ...
    def set_timeout(self, milliseconds: int, /) -> None:
        """Sets that of the calls that a Shortcut runs on the handle."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def connect(addresses: str, options: tuple[bytes, ...], timeout_ms: int, /) -> Handle: ...
def path(client: Handle, /) -> str: ...
def alloc(client: Handle, size: int, /) -> Handle: ...
def register(client: Handle, buffer: Any, /) -> Handle: ...

@final
class Shortcut:
    """Runs a call of the method get, get_into or put that has no options, on the client's _handle. It passes any other to the method."""

    def __init__(self, name: str, method: Callable[..., Any], method_type: type, /) -> None: ...
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

class Ops:
    """An op of one verb for each key. The methods without an index are about the first."""

    def __init__(self, verb: int, keys: tuple[_Key, ...], /) -> None: ...
    def set_options(self, index: int, options: _Options, /) -> None:
        """Sets flags, offset, length, if_match, if_none_match, ttl_ms and hold_ms."""

    def set_meta(self, index: int, buffer: Any, /) -> None: ...
    def set_data(self, index: int, buffer: Any, /) -> int:
        """Returns the buffer's size."""

    def set_room(self, index: int, size: int, /) -> None:
        """Has a get read into new bytes, which value returns."""

    def set_parts(self, offsets_and_buffers: tuple[tuple[int, Any], ...], /) -> None: ...
    def set_query(self, prefix: _Key, start: _Key, end: _Key, delimiter: _Key, /) -> None: ...
    def set_stream(self, stream: Handle, /) -> None: ...
    def run(self, client: Handle, timeout_ms: int, /) -> None: ...
    @property
    def in_flight(self) -> bool: ...
    def status(self, index: int, /) -> int: ...
    def reason(self, index: int, /) -> str: ...
    def count(self, index: int, /) -> int: ...
    def info(self, index: int, /) -> Info | None: ...
    def generation(self, index: int, /) -> bytes: ...
    def value(self, index: int, /) -> bytes: ...
    def page(self) -> tuple[list[tuple[str, Info | None]], bytes]: ...
    def take_handle(self) -> Handle: ...
    def close(self) -> None:
        """Gives back the buffers, and any handle that was not taken."""

@final
class Queue:
    """Runs ops in the background. Closing its handle cancels them, and waits."""

    @property
    def handle(self) -> Handle: ...
    def fileno(self) -> int: ...
    def submit(self, client: Handle, ops: Ops, timeout_ms: int, /) -> None: ...
    def cancel(self, ops: Ops, /) -> None: ...
    def collect(self, finished: list[Ops], /) -> None:
        """Appends some of the ops that have finished, without waiting."""

def join_group(
    client: Handle, name: _Key, size: int, rank: int, scratch: int, liveness_ms: int, timeout_ms: int, /
) -> Handle | _GroupFailure:
    """A failure is the status, the message, whether the ranks disagree, and those that are to blame."""

def call_group(
    group: Handle, operation: int, element: int, reduction: int, root: int, timeout_ms: int, dst: tuple[int, int], src: tuple[int, int], /
) -> _GroupFailure | None:
    """dst and src are each an address and a size."""

def open_cache(client: Handle, settings: tuple[bytes, bytes, bytes, bytes, int, int, bool, int], /) -> Handle:
    """The settings are the prefix, model, dtype, layout, block size, rank, near and timeout_ms."""

def call_cache(
    cache: Handle | None, operation: int, hashes: tuple[_Key, ...], blocks: tuple[tuple[Any, ...], ...], /
) -> tuple[int, bytes, int, str]:
    """Returns count, present, the status and its message. With no cache it only checks the arguments, and finds nothing."""

def check_writable(buffer: Any, /) -> None:
    """Raises unless a buffer or tensor can be read into."""

def set_locator(locate: Callable[[Any, bool], Any], /) -> None: ...
def check_buffer(buffer: Any, writable: bool, /) -> None:
    """Raises unless the object exports C-contiguous memory, of whatever format."""

def address_of(data: bytes, /) -> int: ...
def read_dlpack(capsule: object, /) -> tuple[int, int, int, int, int, bool] | None:
    """Returns the address, elements, bits of each, device type, flags and whether it is C-contiguous; or None for an unknown version."""
