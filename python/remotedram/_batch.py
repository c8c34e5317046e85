"""Operations on their way to the library, and their results."""

import ctypes
import math
import numbers
import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from . import _native
from ._errors import InvalidError, error_of
from ._memory import Borrowed, address_of, blank_bytes
from ._native import Op, Verb
from ._types import Buffer, Info, Key, Seconds


def encode_key(key: Key) -> bytes:
    if isinstance(key, str):
        return key.encode(errors="surrogateescape")
    if isinstance(key, bytes):
        return key
    raise TypeError(f"a key must be str or bytes, not {type(key).__name__}")


def int64(number: int, name: str) -> int:
    """Checks what ctypes would wrap around in silence."""
    number = operator.index(number)
    if not -(2**63) < number < 2**63:
        raise InvalidError(f"{name} {number} does not fit in 64 bits")
    return number


def milliseconds(duration: Seconds, name: str) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, numbers.Real) or not seconds >= 0:
        raise InvalidError(f"{name} {duration!r:.100} is not a timedelta, or a number of seconds from 0 up")
    return _native.FOREVER if seconds > _native.FOREVER // 2000 else math.ceil(seconds * 1000)


def generation_of(generation: bytes) -> "ctypes.Array[ctypes.c_uint8]":
    if not isinstance(generation, bytes) or len(generation) != _native.GENERATION_SIZE:
        raise InvalidError(f"{generation!r:.100} is not a generation, which is {_native.GENERATION_SIZE} bytes")
    return _native.Generation.from_buffer_copy(generation)


class Batch:
    """The ops of one call of the library, and all that they point to.

    Leaving its ``with`` block gives back the caller's buffers, and any handle that was not taken.
    """

    def __init__(self, verb: Verb, keys: Sequence[Key]) -> None:
        self.ops = (Op * len(keys))()
        self.message = ""
        """Why the first op that failed did."""
        self.in_flight = False
        self._keys = keys
        self._has_handles = verb in (Verb.LIST, Verb.VIEW)
        self._borrowed: list[Borrowed] = []
        self._kept: list[object] = []
        # Python knows where its buffers are, so the library need not start a driver to ask.
        memory = _native.HOST if verb in (Verb.GET, Verb.PUT, Verb.OPEN_WRITER) else 0
        for op, key in zip(self.ops, keys, strict=True):
            op.verb, op.key, op.memory = verb, (encoded := encode_key(key)), memory
            op.key_size = len(encoded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.in_flight:
            return  # its coroutine was destroyed, and its queue will finish this
        for borrowed in self._borrowed:
            borrowed.release()
        for op in self.ops if self._has_handles else ():
            _native.release(op.result.handle)

    def borrow(self, buffer: Buffer, op: Op | None = None, *, writable: bool) -> tuple[int, int]:
        """Only with the op whose value it is may the buffer be a device's."""
        self._borrowed.append(borrowed := Borrowed(buffer, writable=writable))
        if borrowed.memory != _native.HOST:
            if op is None:
                raise InvalidError("this argument must be in the host's memory")
            op.memory = borrowed.memory if op.memory == _native.HOST else max(op.memory, borrowed.memory)
        return borrowed.address, borrowed.size

    def keep(self, data: bytes) -> tuple[int, int]:
        self._kept.append(data)
        return address_of(data), len(data)

    def want_meta(self) -> Self:
        room, _ = self.keep(blank_bytes(len(self.ops) * _native.MAX_META_SIZE))
        for i, op in enumerate(self.ops):
            op.meta, op.meta_size = room + i * _native.MAX_META_SIZE, _native.MAX_META_SIZE
        return self

    def info(self, i: int) -> Info:
        op = self.ops[i]
        result = op.result
        meta = ctypes.string_at(op.meta, min(result.meta_size, op.meta_size)) if result.meta_size else b""
        return Info(result.value_size, bytes(result.generation), meta, result.expires_ms / 1000 or None, bool(result.pinned))

    def check(self, i: int, allowed: int = _native.OK) -> bool:
        """Reports whether an op succeeded, and raises if it failed in another way than allowed."""
        op = self.ops[i]
        status: int = op.result.status
        if status in (_native.OK, allowed):
            return status == _native.OK
        # No other error may hide that a write could still be applied.
        i = next((n for n, other in enumerate(self.ops) if other.result.status == _native.OUTCOME_UNKNOWN), i)
        op, reason = self.ops[i], self.message
        status = op.result.status
        if any(earlier.result.status for earlier in self.ops[:i]):
            reason = _native.decode(_native.library().rdram_status_text(status))
        about = "" if op.query or op.verb == Verb.FLUSH else f" {self._keys[i]!r:.200}"
        error = error_of(status, f"{Verb(op.verb).name.lower()}{about}: {reason}")
        if any(op.result.generation):
            error.info = self.info(i)
        raise error
