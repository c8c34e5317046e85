"""The calls that are about versions. They are generators, as those of _calls are."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import _core
from ._arguments import Options, Write, encode_key, int64
from ._batch import Batch
from ._calls import Call
from ._constants import ALLOW_LOSS, FLUSH_FIRST, REPLACE_VALUE, Verb
from ._errors import InvalidError
from ._types import Key


@dataclass(frozen=True, slots=True)
class Version:
    """Describes one commit."""

    number: int
    time: float
    """That of the commit, as time.time() said to its writer."""
    keys: int
    size: int
    """The total length of the values, including those that other versions share."""
    transaction: bytes
    """The id of the transaction that made it."""
    tags: tuple[str, ...]
    meta: bytes


class OpenTransaction(NamedTuple):
    """A transaction that has not ended. Its process may have died in the last half minute."""

    name: str
    id: bytes

    @property
    def began(self) -> float:
        """When it began, as time.time() said to its writer."""
        return int.from_bytes(self.id[:8], "big") / 1e9


class Opened(NamedTuple):
    """A snapshot, with its version's number and transaction; or a transaction, with its base's number and its own id."""

    handle: _core.Handle
    number: int
    id: bytes


def _number(version: int) -> int:
    if int64(version, "version") < 1:
        raise InvalidError(f"version {version} is no version's number, which starts at 1")
    return version


def _count(keep: int) -> int:
    if int64(keep, "keep") < 1:
        raise InvalidError(f"keep {keep} would keep no version")
    return keep


def _tag(tag: str) -> bytes:
    """The library would take an empty one for none, and one with a space for two."""
    if not isinstance(tag, str) or tag.split() != [tag]:
        raise InvalidError(f"{tag!r:.100} is no tag")
    return encode_key(tag)


def _with_id(transaction: bytes) -> Options:
    if not isinstance(transaction, bytes) or len(transaction) != 16:
        raise InvalidError(f"{transaction!r:.100} is not the id of a transaction")
    return Write(if_generation=transaction).options()


def _opened(verb: Verb, name: Key, options: Options, data: bytes = b"", meta: bytes = b"") -> Call[Opened]:
    with Batch(verb, [name]) as batch:
        batch.set_options(0, options)
        batch.set_data(0, data)
        batch.set_meta(0, meta)
        yield batch
        batch.check(0)
        return Opened(batch.take_handle(), batch.count(0), batch.generation(0))


def _counted(verb: Verb, name: Key, options: Options, data: bytes = b"", meta: bytes = b"") -> Call[int]:
    with Batch(verb, [name]) as batch:
        batch.set_options(0, options)
        batch.set_data(0, data)
        batch.set_meta(0, meta)
        yield batch
        batch.check(0)
        return batch.count(0)


def _bytes_of(verb: Verb, name: Key) -> Call[bytes]:
    with Batch(verb, [name]) as batch:
        yield batch
        batch.check(0)
        return bytes(memoryview(batch.take_handle()))


def open_version(name: Key, version: int | str | None) -> Call[Opened]:
    if isinstance(version, str):
        return _opened(Verb.OPEN_VERSION, name, Options(), _tag(version))
    return _opened(Verb.OPEN_VERSION, name, Options(offset=0 if version is None else _number(version)))


def ticket() -> Call[bytes]:
    return _bytes_of(Verb.TICKET, b"")


def reopen(name: Key, of_snapshot: bytes) -> Call[Opened]:
    return _opened(Verb.OPEN_VERSION, name, Options(), meta=of_snapshot)


def begin(name: Key, *, allow_loss: bool, replace_value: bool) -> Call[Opened]:
    return _opened(Verb.BEGIN, name, Options((ALLOW_LOSS if allow_loss else 0) | (REPLACE_VALUE if replace_value else 0)))


def join(name: Key, transaction: bytes) -> Call[Opened]:
    return _opened(Verb.BEGIN, name, _with_id(transaction))


def hand_over() -> Call[bytes]:
    return _bytes_of(Verb.HAND_OVER, b"")


def merge(changes: bytes) -> Call[int]:
    return _counted(Verb.MERGE, b"", Options(), changes)


def commit(keep: int | None, tags: str | Sequence[str], meta: bytes, *, flush_first: bool) -> Call[int]:
    joined = b" ".join(map(_tag, [tags] if isinstance(tags, str) else tags))
    options = Options(FLUSH_FIRST if flush_first else 0, length=0 if keep is None else _count(keep))
    return _counted(Verb.COMMIT_VERSION, b"", options, joined, meta)


# An rdram_version.
_VERSION = struct.Struct("=QqQQ16s512sQ1024s")


def history(name: Key) -> Call[list[Version]]:
    packed = yield from _bytes_of(Verb.LIST_VERSIONS, name)
    return [
        Version(number, time_ns / 1e9, keys, size, transaction, tuple(tags.rstrip(b"\0").decode().split()), meta[:meta_size])
        for number, time_ns, keys, size, transaction, tags, meta_size, meta in _VERSION.iter_unpack(packed)
    ]


def wait(name: Key, after: int) -> Call[int]:
    return _counted(Verb.WAIT_VERSION, name, Options(offset=int64(after, "after")))


def tag(name: Key, label: str, version: int | None) -> Call[int]:
    return _counted(Verb.TAG, name, Options(offset=0 if version is None else _number(version)), _tag(label))


def untag(name: Key, label: str) -> Call[int]:
    return _counted(Verb.UNTAG, name, Options(), _tag(label))


def keep(name: Key, count: int) -> Call[int]:
    return _counted(Verb.KEEP, name, Options(length=_count(count)))


def transactions(prefix: Key) -> Call[list[OpenTransaction]]:
    with Batch(Verb.LIST_TRANSACTIONS, [prefix]) as batch:
        yield batch
        batch.check(0)
        entries, _ = batch.page()
        return [OpenTransaction(name, info.generation) for name, info in entries if info]


def abort(name: Key, transaction: bytes) -> Call[int]:
    return _counted(Verb.ABORT, name, _with_id(transaction))
