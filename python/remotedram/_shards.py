"""Keeps zarr-python from reading a shard's index and its chunks from different writes.

zarr-python reads the index, and then the chunks at the offsets that it found there. If the shard is rewritten in
between, those offsets lead to other chunks. Its stores have no way to say so, or to have the read start again. So
this module wraps the sharding codec's partial read. Our stores report the generation of each range, and the wrapper
repeats a read that met two. Reads through any other store report nothing, and run as before.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# After so many reads by ranges, the shard is fetched whole, so a writer cannot starve a reader.
_TRIES = 3


class _ShardChangedError(Exception):
    pass


class _ShardRead:
    """One try at reading a part of a shard."""

    def __init__(self) -> None:
        self.generations: dict[Hashable, bytes | None] = {}
        self.changed = False


# Tasks and threads that zarr-python starts for the read inherit this.
_current: ContextVar[_ShardRead | None] = ContextVar("remotedram shard read", default=None)


def note_range(value: Hashable, generation: bytes | None) -> None:
    """Reports that a range of a value has been read, or with None that the value is missing."""
    read = _current.get()
    if read is not None and read.generations.setdefault(value, generation) != generation:
        read.changed = True
        raise _ShardChangedError


@contextmanager
def _one_try() -> Iterator[None]:
    """Swallows the failure of a try that met two generations, however the codec has wrapped that."""
    read = _ShardRead()
    token = _current.set(read)
    try:
        yield
    except Exception:
        if not read.changed:
            raise
    finally:
        _current.reset(token)


class _WholeShard:
    """A ByteGetter over a shard that has been fetched."""

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def get_sync(self, prototype: Any = None, byte_range: Any = None) -> Any:
        if self._shard is None or byte_range is None:
            return self._shard
        if hasattr(byte_range, "suffix"):
            return self._shard[max(len(self._shard) - byte_range.suffix, 0) :]
        return self._shard[byte_range.start : byte_range.end]

    async def get(self, prototype: Any, byte_range: Any = None) -> Any:
        return self.get_sync(prototype, byte_range)


def _repeating(decode: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(decode)
    async def repeat(codec: Any, byte_getter: Any, selection: Any, shard_spec: Any) -> Any:
        for _ in range(_TRIES):
            with _one_try():
                return await decode(codec, byte_getter, selection, shard_spec)
        shard = await byte_getter.get(prototype=shard_spec.prototype)
        return await decode(codec, _WholeShard(shard), selection, shard_spec)

    return repeat


def _repeating_sync(decode: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(decode)
    def repeat(codec: Any, byte_getter: Any, selection: Any, shard_spec: Any) -> Any:
        for _ in range(_TRIES):
            with _one_try():
                return decode(codec, byte_getter, selection, shard_spec)
        shard = byte_getter.get_sync(prototype=shard_spec.prototype)
        return decode(codec, _WholeShard(shard), selection, shard_spec)

    return repeat


_guarded = threading.Event()


def guard_if_imported() -> None:
    """Wraps the codec, once zarr-python 3 has been imported. Two threads that both wrap it do no harm."""
    if _guarded.is_set():
        return
    codec = getattr(sys.modules.get("zarr.codecs.sharding"), "ShardingCodec", None)
    if codec is None:
        return
    codec._decode_partial_single = _repeating(codec._decode_partial_single)
    if hasattr(codec, "_decode_partial_sync"):  # which zarr-python 3.1 lacks
        codec._decode_partial_sync = _repeating_sync(codec._decode_partial_sync)
    _guarded.set()
