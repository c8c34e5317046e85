"""What each call does, apart from how it waits.

A call is a generator. It yields a batch, is resumed once that has run, and returns its result.
So the blocking client and the asynchronous one share everything else.
"""

import ctypes
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from . import _native
from ._batch import Batch, encode_key, generation_of, int64, milliseconds
from ._errors import InvalidError
from ._memory import blank_bytes, lend
from ._native import Op, Verb
from ._types import Buffer, Entry, Info, Key, Seconds

T = TypeVar("T")
Call: TypeAlias = Generator[Batch, None, T]
Items: TypeAlias = Mapping[str, Buffer] | Mapping[bytes, Buffer] | Iterable[tuple[Key, Buffer]]


class Read(NamedTuple):
    offset: int = 0
    length: int | None = None
    clamp: bool = False
    if_generation: bytes | None = None
    unless_generation: bytes | None = None
    lasting: bool = False

    def apply(self, op: Op) -> None:
        offset, flags = int64(self.offset, "offset"), _native.CLAMP if self.clamp else 0
        if self.length is not None:
            if offset < 0:
                raise InvalidError("a negative offset reads the value's last bytes, and takes no length")
            flags, op.offset, op.length = flags | _native.RANGE, offset, int64(self.length, "length")
        elif offset < 0:
            flags, op.length = flags | _native.SUFFIX, -offset
        elif offset > 0:
            flags, op.offset = flags | _native.FROM, offset
        if self.if_generation is not None:
            flags, op.if_match = flags | _native.IF_MATCH, generation_of(self.if_generation)
        if self.unless_generation is not None:
            flags, op.if_none_match = flags | _native.IF_NONE_MATCH, generation_of(self.unless_generation)
        op.flags = flags | (_native.LASTING if self.lasting else 0)


class Write(NamedTuple):
    if_generation: bytes | None = None
    if_absent: bool = False
    meta: bytes = b""
    ttl: Seconds | None = None
    pinned: bool = False
    lasting: bool = False

    def apply(self, batch: Batch, op: Op) -> None:
        if self.if_generation is not None:
            if self.if_absent:
                raise InvalidError("if_generation and if_absent exclude each other")
            op.flags, op.if_match = _native.IF_MATCH, generation_of(self.if_generation)
        elif self.if_absent:
            op.flags = _native.IF_ABSENT
        op.flags |= (_native.PIN if self.pinned else 0) | (_native.LASTING if self.lasting else 0)
        if self.ttl is not None:
            op.ttl_ms = milliseconds(self.ttl, "ttl")
            if not op.ttl_ms:
                raise InvalidError("ttl must be above 0; math.inf never expires")
        if self.meta:
            op.meta, op.meta_size = batch.borrow(self.meta, writable=False)


def key_list(keys: Iterable[Key]) -> list[Key]:
    if isinstance(keys, str | bytes):
        raise TypeError("expected several keys, not one; put it in a list")
    return list(keys)


def _pairs(items: Items) -> list[tuple[Key, Buffer]]:
    return list(items.items() if isinstance(items, Mapping) else items)


# A get of unknown length first tries this much room, which also tells it the length.
_FIRST_GUESS = 4096
# A longer range gets its room only once the value is known to have it.
_MAX_TRUSTED_LENGTH = 1 << 20
# How often a value may outgrow its room before it is pinned instead.
_SIZED_TRIES = 3


def get(key: Key, read: Read) -> Call[tuple[bytes, Info]]:
    (found,) = yield from get_many([(key, read)], _native.OK)
    assert found is not None
    return found


def get_many(reads: Sequence[tuple[Key, Read]], allowed: int = _native.NOT_FOUND) -> Call[list[tuple[bytes, Info] | None]]:
    found: list[tuple[bytes, Info] | None] = [None] * len(reads)
    rooms = {i: _first_room(read) for i, (_, read) in enumerate(reads)}
    for _ in range(_SIZED_TRIES):
        if not rooms:
            return found
        values, rooms = [(i, blank_bytes(room)) for i, room in rooms.items()], {}
        with Batch(Verb.GET, [reads[i][0] for i, _ in values]).want_meta() as batch:
            for op, (i, value) in zip(batch.ops, values, strict=True):
                reads[i][1].apply(op)
                op.data, op.size = batch.keep(value)
            yield batch
            for n, (i, value) in enumerate(values):
                result = batch.ops[n].result
                if result.status == _native.SHORT_BUFFER:
                    rooms[i] = _room_for(reads[i][1], result.value_size)
                elif batch.check(n, allowed):
                    found[i] = value[: result.count], batch.info(n)
    for i in rooms:
        if viewed := (yield from _view(*reads[i], allowed)):
            found[i] = bytes(viewed[0]), viewed[1]
    return found


def _first_room(read: Read) -> int:
    length = -read.offset if read.offset < 0 else read.length
    return length if length is not None and 0 <= length <= _MAX_TRUSTED_LENGTH else _FIRST_GUESS


def _room_for(read: Read, size: int) -> int:
    if read.offset < 0:
        return min(-read.offset, size)
    return min(size - read.offset, size if read.length is None else read.length)


def get_values(keys: Iterable[Key]) -> Call[list[bytes | None]]:
    found = yield from get_many([(key, Read()) for key in key_list(keys)])
    return [None if one is None else one[0] for one in found]


def get_into(key: Key, buffer: Buffer, read: Read) -> Call[tuple[int, Info]]:
    with Batch(Verb.GET, [key]).want_meta() as batch:
        op = batch.ops[0]
        read.apply(op)
        op.data, op.size = batch.borrow(buffer, op, writable=True)
        yield batch
        batch.check(0)
        return op.result.count, batch.info(0)


def get_many_into(items: Items) -> Call[list[Info | None]]:
    pairs = _pairs(items)
    with Batch(Verb.GET, [key for key, _ in pairs]).want_meta() as batch:
        for op, (_, buffer) in zip(batch.ops, pairs, strict=True):
            op.data, op.size = batch.borrow(buffer, op, writable=True)
        yield batch
        return [batch.info(i) if batch.check(i, _native.NOT_FOUND) else None for i in range(len(pairs))]


def get_ranges(reads: Sequence[tuple[Key, int, Buffer]]) -> Call[None]:
    """Fills each buffer from an offset of its key."""
    with Batch(Verb.GET, [key for key, _, _ in reads]) as batch:
        for op, (_, offset, buffer) in zip(batch.ops, reads, strict=True):
            op.data, op.size = batch.borrow(buffer, op, writable=True)
            op.flags, op.offset, op.length = _native.RANGE, offset, op.size
        yield batch
        for i in range(len(reads)):
            batch.check(i)


def _set_parts(batch: Batch, parts: Iterable[tuple[int, Buffer]], *, writable: bool) -> None:
    filled = [_native.Part(*batch.borrow(buffer, batch.ops[0], writable=writable), int64(offset, "offset")) for offset, buffer in parts]
    batch.ops[0].parts, batch.ops[0].part_count = (_native.Part * max(len(filled), 1))(*filled), len(filled)


def get_parts(key: Key, parts: Iterable[tuple[int, Buffer]], read: Read) -> Call[Info]:
    with Batch(Verb.GET, [key]).want_meta() as batch:
        read.apply(batch.ops[0])
        _set_parts(batch, parts, writable=True)
        yield batch
        batch.check(0)
        return batch.info(0)


def _view(key: Key, read: Read, allowed: int) -> Call[tuple[memoryview, Info] | None]:
    with Batch(Verb.VIEW, [key]).want_meta() as batch:
        read.apply(batch.ops[0])
        yield batch
        if not batch.check(0, allowed):
            return None
        result = batch.ops[0].result
        handle, result.handle = result.handle, 0
        return lend(result.data, result.count, handle).toreadonly(), batch.info(0)


def view(key: Key, read: Read) -> Call[memoryview]:
    viewed = yield from _view(key, read, _native.OK)
    assert viewed is not None
    return viewed[0]


def stat_many(
    keys: Iterable[Key], allowed: int = _native.NOT_FOUND, hold: Seconds = 0, *, lasting: bool = False
) -> Call[list[Info | None]]:
    hold_ms = milliseconds(hold, "hold")
    with Batch(Verb.STAT, key_list(keys)).want_meta() as batch:
        for op in batch.ops if hold_ms or lasting else ():
            op.hold_ms, op.flags = hold_ms, _native.LASTING if lasting else 0
        yield batch
        return [batch.info(i) if batch.check(i, allowed) else None for i in range(len(batch.ops))]


def stat(key: Key) -> Call[Info]:
    (info,) = yield from stat_many([key], _native.OK)
    assert info is not None
    return info


def wait(key: Key, unless_generation: bytes | None) -> Call[Info | None]:
    with Batch(Verb.WAIT, [key]).want_meta() as batch:
        Read(unless_generation=unless_generation).apply(batch.ops[0])
        yield batch
        return batch.info(0) if batch.check(0, _native.NOT_FOUND) else None


def put_many(items: Items, write: Write, allowed: int = _native.CONFLICT) -> Call[list[bytes | None]]:
    pairs = _pairs(items)
    with Batch(Verb.PUT, [key for key, _ in pairs]) as batch:
        for op, (_, value) in zip(batch.ops, pairs, strict=True):
            write.apply(batch, op)
            op.data, op.size = batch.borrow(value, op, writable=False)
        yield batch
        return [bytes(op.result.generation) if batch.check(i, allowed) else None for i, op in enumerate(batch.ops)]


def put(key: Key, value: Buffer, write: Write) -> Call[bytes]:
    (generation,) = yield from put_many([(key, value)], write, _native.OK)
    assert generation is not None
    return generation


def put_parts(key: Key, parts: Iterable[Buffer], write: Write) -> Call[bytes]:
    with Batch(Verb.PUT, [key]) as batch:
        write.apply(batch, batch.ops[0])
        _set_parts(batch, ((0, part) for part in parts), writable=False)
        yield batch
        batch.check(0)
        return bytes(batch.ops[0].result.generation)


def delete_many(keys: Iterable[Key], write: Write) -> Call[None]:
    with Batch(Verb.DELETE, key_list(keys)) as batch:
        for op in batch.ops:
            write.apply(batch, op)
        yield batch
        for i in range(len(batch.ops)):
            batch.check(i)


def flush() -> Call[None]:
    with Batch(Verb.FLUSH, [b""]) as batch:
        yield batch
        batch.check(0)


def _query(verb: Verb, **fields: Key) -> Batch:
    batch = Batch(verb, [b""])
    query = _native.Query(**{name: _native.Bytes(*batch.keep(encode_key(text))) for name, text in fields.items()})
    batch.ops[0].query = ctypes.pointer(query)
    return batch


def delete_range(start: Key, end: Key) -> Call[None]:
    with _query(Verb.DELETE_RANGE, start=start, end=end) as batch:
        yield batch
        batch.check(0)


def delete_prefix(prefix: Key) -> Call[None]:
    start = encode_key(prefix)
    stem = start.rstrip(b"\xff")
    return delete_range(start, stem and stem[:-1] + bytes([stem[-1] + 1]))


def list_page(prefix: Key, start: Key, end: Key, delimiter: Key) -> Call[tuple[list[Entry], bytes]]:
    """Returns entries, and the start of the next page, which is empty after the last."""
    with _query(Verb.LIST, prefix=prefix, start=start, end=end, delimiter=delimiter) as batch:
        yield batch
        batch.check(0)
        page = _native.Page.from_address(batch.ops[0].result.data)
        return [_entry(page.entries[i]) for i in range(page.count)], page.next.copy()


def _entry(raw: _native.Entry) -> Entry:
    info = (
        None
        if raw.is_prefix
        else Info(raw.value_size, bytes(raw.generation), raw.meta.copy(), raw.expires_ms / 1000 or None, bool(raw.pinned))
    )
    return Entry(raw.key.copy().decode(errors="surrogateescape"), info)
