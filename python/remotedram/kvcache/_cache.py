"""The blocks of one KV cache. Go's package kvcache does the work, and this turns its failures into misses."""

import enum
import logging
import math
import time
from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias
from urllib.parse import quote_plus

from .. import _core
from .._arguments import encode_key, int64, milliseconds
from .._connection import Connection
from .._constants import OK
from .._errors import ClosedError, InvalidError, error_of
from .._types import Buffer, Key, Seconds
from ._link import Link

Hash: TypeAlias = bytes | str
Block: TypeAlias = Buffer | Sequence[Buffer]

_log = logging.getLogger("remotedram.kvcache")
# An outage fails every call, so a cache logs one failure in so many seconds.
_LOG_INTERVAL = 10.0
# The most bytes of the prefix and of the namespace's texts, once those are escaped.
_MAX_NAMES = 1800


class _Operation(enum.IntEnum):
    """As in private.h."""

    MATCH = 0
    LOAD = 1
    STORE = 2
    CONTAINS = 3


class BlockCache:
    """The blocks of prompts, for one model and rank. It is safe to share between threads, and works in a forked child.

    A hash names a block's tokens and all before them. A block is one buffer or tensor, or a list of them such as one for each
    layer, on the host or on an accelerator.

    match, load and store return a number of leading blocks. A node that has failed, a full cluster or a denial only makes that number
    smaller, and is logged as a warning of the logger ``remotedram.kvcache``. Only a wrong argument, or a closed cache or client, raises.
    """

    def __init__(
        self,
        client: Connection | str | None,
        prefix: Key,
        *,
        model: str = "",
        dtype: object = "",
        block_size: int = 0,
        rank: int = 0,
        layout: str = "",
        near: bool = False,
        timeout: Seconds = 1.0,
    ) -> None:
        """client is a Client, or an address (by default RDRAM_ADDR's) to which the cache connects by itself, once it answers.

        Two caches share blocks only if they have the same prefix, model, dtype, block_size, rank and layout. layout is for whatever
        else changes a block's bytes. near keeps hot blocks on this host's own node. timeout is how long a node may take to answer,
        beside the time for moving blocks.
        """
        if not isinstance(model, str) or not isinstance(layout, str):
            raise TypeError("model and layout must be str")
        names = encode_key(model), encode_key(str(dtype)), encode_key(layout)
        if len(encode_key(prefix)) + sum(len(quote_plus(name)) for name in names) > _MAX_NAMES:
            raise InvalidError(f"the prefix, model, dtype and layout take over {_MAX_NAMES} bytes of each key")
        if int64(block_size, "block_size") < 0 or int64(rank, "rank") < 0:
            raise InvalidError(f"block_size {block_size} and rank {rank} must not be negative")
        timeout_ms = milliseconds(timeout, "timeout")
        if not 0 < timeout_ms <= 3_600_000:
            raise InvalidError(f"timeout {timeout} is not above 0 and at most an hour")
        self._logged_at = -math.inf
        self._link = Link(client, (encode_key(prefix), *names, block_size, rank, near, timeout_ms), timeout_ms / 1000, self._warn)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def match(self, hashes: Iterable[Hash]) -> int:
        """Returns how many of a prompt's leading blocks are there. It marks none as used."""
        return self._call(_Operation.MATCH, _hash_tuple(hashes), ())[0]

    def contains(self, hashes: Iterable[Hash]) -> list[bool]:
        """Returns whether each block is there, for a server that can use blocks after a gap. It marks none as used."""
        return list(map(bool, self._call(_Operation.CONTAINS, _hash_tuple(hashes), ())[1]))

    def load(self, hashes: Iterable[Hash], buffers: Iterable[Block], *, after: Iterable[Hash] = ()) -> int:
        """Fills the buffers of a prompt's leading blocks, marks those as used, and returns how many they are.

        A block of another size than its buffers is a miss. The contents of the buffers past the count are unspecified.

        If hashes is only a later part of the prompt, after has all hashes before it. Those blocks are marked as used too, so that
        they outlive the ones that follow them.
        """
        return self._move(_Operation.LOAD, after, hashes, buffers)

    def store(self, hashes: Iterable[Hash], buffers: Iterable[Block], *, after: Iterable[Hash] = ()) -> int:
        """Sends the blocks that are not there, marks all as used, and returns how many leading ones are there afterwards.

        after is as for load.
        """
        return self._move(_Operation.STORE, after, hashes, buffers)

    def register(self, buffer: Buffer) -> None:
        """Has RDMA use any part of a writable buffer or tensor in place, until the cache is closed."""
        self._link.register(buffer)

    def close(self) -> None:
        """Ends the cache, and its connection unless it was given a client. The blocks stay."""
        self._link.close()

    def _move(self, operation: _Operation, after: Iterable[Hash], hashes: Iterable[Hash], buffers: Iterable[Block]) -> int:
        own = _hash_tuple(hashes)
        blocks = tuple(tuple(block) if isinstance(block, list | tuple) else (block,) for block in buffers)
        if len(blocks) != len(own):
            raise InvalidError(f"there are {len(own)} hashes and {len(blocks)} blocks of buffers")
        return self._call(operation, _hash_tuple(after) + own, blocks)[0]

    def _call(self, operation: _Operation, hashes: tuple[Hash, ...], blocks: tuple[tuple[Buffer, ...], ...]) -> tuple[int, bytes]:
        count, present, status, message = _core.call_cache(self._link.handle(), operation, hashes, blocks)
        if status != OK:
            error = error_of(status, message)
            if isinstance(error, InvalidError | ClosedError):
                raise error
            self._warn(f"{operation.name.lower()} left out some blocks: {error}")
        return count, present

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._logged_at >= _LOG_INTERVAL:
            self._logged_at = now
            _log.warning("%s", message)


def _hash_tuple(hashes: Iterable[Hash]) -> tuple[Hash, ...]:
    if isinstance(hashes, str | bytes):
        raise TypeError("expected the hashes of several blocks, not one; put it in a list")
    return tuple(hashes)
