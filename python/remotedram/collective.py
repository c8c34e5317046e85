"""Barrier, broadcast, gather and reduce on NumPy arrays, among processes that share a store."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core
from ._arguments import int64, milliseconds
from ._client import Client
from ._errors import DeadlineError, Error, InvalidError, error_of
from ._types import Key, Seconds

__all__ = ["Group", "MismatchError", "RankError"]

_Array = TypeVar("_Array", bound=NDArray[Any])
_Reduction = Literal["sum", "product", "min", "max"]


class MismatchError(Error):
    """The ranks disagree on the group's size, or on a call's operation, length, type or root."""


class RankError(Error):
    """Ranks are missing or dead, or have left or given up. At your own timeout it is also a DeadlineError."""

    ranks: tuple[int, ...] = ()


class _LateRankError(RankError, DeadlineError):
    pass


# These follow private.h.


class _Operation(enum.IntEnum):
    BARRIER, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = range(5)


_TYPES = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
_REDUCTIONS = ["sum", "product", "min", "max"]


def _error_of(status: int, message: str, mismatch: bool, ranks: tuple[int, ...]) -> Error:
    error = error_of(status, message)
    if mismatch:
        return MismatchError(*error.args)
    if not ranks:
        return error
    blame = (_LateRankError if isinstance(error, DeadlineError) else RankError)(*error.args)
    blame.ranks = ranks
    return blame


def _memory_of(array: NDArray[Any]) -> tuple[int, int]:
    return array.__array_interface__["data"][0], array.nbytes


def _check_output(array: NDArray[Any], like: NDArray[Any], *, writable: bool = True) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array, not {type(array).__name__}")
    if not (array.flags.c_contiguous and array.flags.aligned and (array.flags.writeable or not writable)) or array.dtype != like.dtype:
        raise InvalidError("the array to fill must be writable, aligned, C-contiguous and of the input's type")


class Group:
    """One rank of a group. All ranks make the same calls in the same order, one at a time, and get the same bits.

    Arrays are of integers, float16, float32, float64, or the bfloat16 of ml_dtypes. After any error the
    output is unspecified, and the group is over for all its ranks. So it is after Ctrl-C.
    """

    def __init__(
        self,
        client: Client,
        name: Key,
        size: int,
        rank: int,
        *,
        timeout: Seconds | None = None,
        scratch: int = 5 << 20,
        liveness: Seconds = 10,
    ) -> None:
        """Returns once all ranks have joined.

        timeout, by default the client's, bounds that and each call that has none of its own. Without one, joining takes up
        to ten minutes, and a call waits while all ranks live. A rank that is silent for liveness seconds counts as dead.
        scratch is the bytes that each keeps in the store. Rank 0's values of those two hold for all.
        """
        self._client, self._size, self._rank, self._timeout_ms = client, size, rank, client._limit(timeout)
        numbers = int64(size, "size"), int64(rank, "rank"), int64(scratch, "scratch"), milliseconds(liveness, "liveness")
        joined = _core.join_group(client._connect(), name, *numbers, self._timeout_ms)
        if isinstance(joined, tuple):
            raise _error_of(*joined)
        self._handle = joined

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Group belongs to its process; have each process join with its own rank")

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def share(self, length: int) -> slice:
        """Returns this rank's part of so many elements, as numpy.array_split would cut them."""
        each, more = divmod(length, self._size)
        return slice(*(rank * each + min(rank, more) for rank in (self._rank, self._rank + 1)))

    def close(self) -> None:
        """Leaves the group. The other ranks' calls so far still complete, and later ones fail."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """A rank that skipped a call would have its next one taken for it."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _run(
        self, operation: _Operation, dst: NDArray[Any], src: NDArray[Any], timeout: Seconds | None, op: str = "sum", root: int = 0
    ) -> None:
        with self._checking():
            if src.dtype.name not in _TYPES or not src.dtype.isnative:
                raise InvalidError(f"the type {src.dtype} is not one of {', '.join(_TYPES)}; to move its bytes, view it as uint8")
            if op not in _REDUCTIONS:
                raise InvalidError(f"op {op!r:.100} is not one of {', '.join(_REDUCTIONS)}")
            timeout_ms = self._timeout_ms if timeout is None else self._client._limit(timeout)
            numbers = _TYPES.index(src.dtype.name), _REDUCTIONS.index(op) + 1, int64(root, "root"), timeout_ms
        failure = _core.call_group(self._handle, operation, *numbers, _memory_of(dst), _memory_of(src))
        if failure:
            raise _error_of(*failure)

    def barrier(self, *, timeout: Seconds | None = None) -> None:
        nothing = np.empty(0, "uint8")
        self._run(_Operation.BARRIER, nothing, nothing, timeout)

    def broadcast(self, array: _Array, root: int = 0, *, timeout: Seconds | None = None) -> _Array:
        """Sets every rank's array to root's, in place, and returns it."""
        with self._checking():
            _check_output(array, array, writable=root != self._rank)
        self._run(_Operation.BROADCAST, array, array, timeout, root=root)
        return array

    def all_gather(self, array: ArrayLike, *, out: NDArray[Any] | None = None, timeout: Seconds | None = None) -> NDArray[Any]:
        """Returns every rank's array, stacked along a new first axis."""
        with self._checking():
            src = np.require(array, requirements=("C", "A"))
            _check_output(out := np.empty((self._size, *src.shape), src.dtype) if out is None else out, src)
        self._run(_Operation.ALL_GATHER, out, src, timeout)
        return out

    def reduce_scatter(
        self, array: ArrayLike, op: _Reduction = "sum", *, out: NDArray[Any] | None = None, timeout: Seconds | None = None
    ) -> NDArray[Any]:
        """Combines every rank's array, element by element, and returns this rank's share of the flattened result."""
        with self._checking():
            src = np.require(array, requirements=("C", "A"))
            own = self.share(src.size)
            _check_output(out := np.empty(own.stop - own.start, src.dtype) if out is None else out, src)
        self._run(_Operation.REDUCE_SCATTER, out, src, timeout, op)
        return out

    def all_reduce(self, array: _Array, op: _Reduction = "sum", *, timeout: Seconds | None = None) -> _Array:
        """Combines every rank's array, element by element, in place, and returns it."""
        with self._checking():
            _check_output(array, array)
        self._run(_Operation.ALL_REDUCE, array, array, timeout, op)
        return array
