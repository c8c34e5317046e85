"""rdram.h, for ctypes, which lets go of the GIL for each call."""

import ctypes
import enum
import os
import weakref
from ctypes import POINTER, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from ._errors import error_of

PREFIX = Path(__file__).parent / "_prefix"
MAX_META_SIZE = 1024
GENERATION_SIZE = 16
NO_TIMEOUT = -1
FOREVER = 2**63 - 1

OK, NOT_FOUND, CONFLICT, SHORT_BUFFER, OUTCOME_UNKNOWN, FORKED = 0, 1, 2, 4, 11, 15
RANGE, FROM, SUFFIX, CLAMP, IF_NONE_MATCH, IF_MATCH, IF_ABSENT, PIN, LASTING = (1 << bit for bit in range(9))
MEMORY_TYPES = {"auto": 0, "host": 1, "cuda": 2, "rocm": 3, "gaudi": 4}
HOST = MEMORY_TYPES["host"]


class Verb(enum.IntEnum):
    GET = 1
    STAT = 2
    PUT = 3
    DELETE = 4
    DELETE_RANGE = 5
    LIST = 6
    VIEW = 7
    OPEN_WRITER = 10
    APPEND = 11
    COMMIT = 15
    FLUSH = 16
    WAIT = 17


Generation = ctypes.c_uint8 * GENERATION_SIZE


class Bytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))

    def copy(self) -> bytes:
        return ctypes.string_at(self.data, self.size)


class Part(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("offset", c_int64), ("count", c_size_t))


class Query(ctypes.Structure):
    _fields_ = (("prefix", Bytes), ("start", Bytes), ("end", Bytes), ("delimiter", Bytes), ("limit", c_uint64))


class Entry(ctypes.Structure):
    _fields_ = (
        ("key", Bytes),
        ("meta", Bytes),
        ("value_size", c_uint64),
        ("generation", Generation),
        ("is_prefix", c_uint64),
        ("expires_ms", c_int64),
        ("pinned", c_uint64),
    )


class Page(ctypes.Structure):
    _fields_ = (("entries", POINTER(Entry)), ("count", c_size_t), ("next", Bytes))


class Result(ctypes.Structure):
    _fields_ = (
        ("status", c_int32),
        ("meta_size", c_uint32),
        ("value_size", c_uint64),
        ("generation", Generation),
        ("count", c_uint64),
        ("handle", c_uint64),
        ("data", c_void_p),
        ("expires_ms", c_int64),
        ("pinned", c_uint64),
        ("reserved", c_uint64 * 2),
    )


class Op(ctypes.Structure):
    _fields_ = (
        ("verb", c_uint32),
        ("flags", c_uint32),
        ("key", c_char_p),
        ("key_size", c_size_t),
        ("data", c_void_p),
        ("size", c_size_t),
        ("parts", POINTER(Part)),
        ("part_count", c_size_t),
        ("offset", c_int64),
        ("length", c_int64),
        ("if_match", Generation),
        ("if_none_match", Generation),
        ("meta", c_void_p),
        ("meta_size", c_size_t),
        ("query", POINTER(Query)),
        ("handle", c_uint64),
        ("ttl_ms", c_int64),
        ("hold_ms", c_int64),
        ("memory", c_uint64),
        ("reserved", c_uint64 * 3),
        ("result", Result),
    )


class Completion(ctypes.Structure):
    _fields_ = (("tag", c_uint64), ("status", c_int32), ("message", c_char * 512))


_Handle = c_uint64
_ARGUMENTS: dict[str, list[type]] = {
    "status_text": [c_int32],
    "last_error": [],
    "release": [_Handle],
    "connect": [c_char_p, POINTER(c_char_p), c_int64, POINTER(_Handle)],
    "path": [_Handle, c_char_p, c_size_t],
    "alloc": [_Handle, c_size_t, POINTER(c_void_p), POINTER(_Handle)],
    "register": [_Handle, c_void_p, c_size_t, POINTER(_Handle)],
    "run": [_Handle, POINTER(Op), c_size_t, c_int64],
    "queue_open": [POINTER(_Handle), POINTER(c_int)],
    "submit": [_Handle, _Handle, POINTER(Op), c_size_t, c_int64, c_uint64],
    "cancel": [_Handle, c_uint64],
    "collect": [_Handle, POINTER(Completion), c_size_t, POINTER(c_size_t)],
    "private_group_join": [_Handle, c_void_p, c_void_p],
    "private_group_call": [_Handle, c_void_p, c_void_p],
    "private_task_await": [c_void_p],
}

_library: ctypes.CDLL | None = None
_load_began = False
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = _load_began


os.register_at_fork(after_in_child=_after_fork)


def is_forked() -> bool:
    return _forked


def refuse_if_forked() -> None:
    """Call this before taking a lock, whose holder a fork may have left behind."""
    if _forked:
        raise error_of(FORKED, "")


def library() -> ctypes.CDLL:
    """Loads the library at its first use, so that a process may import this package and then fork."""
    global _library, _load_began
    if _library is None:
        refuse_if_forked()
        _load_began = True
        # UCX would patch libc's memory calls, which is slow and serves only a cache that is off.
        # putenv leaves os.environ alone, so the variable is known to be ours to remove.
        ours = "UCX_MEM_EVENTS" not in os.environ
        if ours:
            os.putenv("UCX_MEM_EVENTS", "n")
        try:
            loaded = ctypes.CDLL(str(PREFIX / "lib" / "librdram.so"))
        finally:
            if ours:
                os.unsetenv("UCX_MEM_EVENTS")
        for name, arguments in _ARGUMENTS.items():
            getattr(loaded, "rdram_" + name).argtypes = arguments
        loaded.rdram_status_text.restype = loaded.rdram_last_error.restype = c_char_p
        _library = loaded
    return _library


def decode(message: bytes) -> str:
    return message.decode(errors="replace")


def check(status: int) -> None:
    if status != OK:
        raise error_of(status, decode(library().rdram_last_error()))


def release(handle: int, *_kept_until_now: object) -> None:
    """Ignores the result, since a forked child has nothing to release."""
    library().rdram_release(handle)


def release_with(owner: object, handle: int, *kept_until_then: object) -> None:
    """Releases a handle once its owner is garbage, but not at exit, when other threads may still use it."""
    weakref.finalize(owner, release, handle, *kept_until_then).atexit = False  # type: ignore[misc]
