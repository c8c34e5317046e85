"""Checks of arguments, and the options of reads and writes."""

import math
import numbers
import operator
from datetime import timedelta
from typing import NamedTuple

from . import _constants as c
from ._errors import InvalidError
from ._types import Key, Seconds


def encode_key(key: Key) -> bytes:
    if isinstance(key, str):
        return key.encode(errors="surrogateescape")
    if isinstance(key, bytes):
        return key
    raise TypeError(f"a key must be str or bytes, not {type(key).__name__}")


def int64(number: int, name: str) -> int:
    number = operator.index(number)
    if not -(2**63) < number < 2**63:
        raise InvalidError(f"{name} {number} does not fit in 64 bits")
    return number


def milliseconds(duration: Seconds, name: str) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, numbers.Real) or not seconds >= 0:
        raise InvalidError(f"{name} {duration!r:.100} is not a timedelta, or a number of seconds from 0 up")
    return c.FOREVER if seconds > c.FOREVER // 2000 else math.ceil(seconds * 1000)


def _flag_of(generation: bytes | None, flag: int) -> int:
    if generation is None:
        return 0
    if not isinstance(generation, bytes) or len(generation) != c.GENERATION_SIZE:
        raise InvalidError(f"{generation!r:.100} is not a generation, which is {c.GENERATION_SIZE} bytes")
    return flag


class Options(NamedTuple):
    """The fields of an rdram_op that are no memory."""

    flags: int = 0
    offset: int = 0
    length: int = 0
    if_match: bytes | None = None
    if_none_match: bytes | None = None
    ttl_ms: int = 0
    hold_ms: int = 0


class Read(NamedTuple):
    offset: int = 0
    length: int | None = None
    clamp: bool = False
    if_generation: bytes | None = None
    unless_generation: bytes | None = None
    lasting: bool = False
    may_copy: bool = False
    """Lets a view of a striped value be a copy."""

    def options(self) -> Options:
        flags, offset, length = self._extent()
        flags |= _flag_of(self.if_generation, c.IF_MATCH) | _flag_of(self.unless_generation, c.IF_NONE_MATCH)
        flags |= (c.CLAMP if self.clamp else 0) | (c.LASTING if self.lasting else 0) | (c.MAY_COPY if self.may_copy else 0)
        return Options(flags, offset, length, self.if_generation, self.unless_generation)

    def _extent(self) -> tuple[int, int, int]:
        offset = int64(self.offset, "offset")
        if self.length is not None:
            if offset < 0:
                raise InvalidError("a negative offset reads the value's last bytes, and takes no length")
            return c.RANGE, offset, int64(self.length, "length")
        if offset < 0:
            return c.SUFFIX, 0, -offset
        return c.FROM if offset else 0, offset, 0


class Write(NamedTuple):
    if_generation: bytes | None = None
    if_absent: bool = False
    meta: bytes = b""
    ttl: Seconds | None = None
    pinned: bool = False
    whole: bool = False
    lasting: bool = False

    def options(self) -> Options:
        if self.if_generation is not None and self.if_absent:
            raise InvalidError("if_generation and if_absent exclude each other")
        flags = _flag_of(self.if_generation, c.IF_MATCH) | (c.IF_ABSENT if self.if_absent else 0)
        flags |= (c.PIN if self.pinned else 0) | (c.WHOLE if self.whole else 0) | (c.LASTING if self.lasting else 0)
        ttl_ms = 0 if self.ttl is None else milliseconds(self.ttl, "ttl")
        if self.ttl is not None and not ttl_ms:
            raise InvalidError("ttl must be above 0; math.inf never expires")
        return Options(flags, if_match=self.if_generation, ttl_ms=ttl_ms)
