"""Finds out why a file is being closed.

Wrappers call close in the same way whether their work is done, has failed, or was dropped. Only the
exception that is being handled, and the calls under way, tell those apart.
"""

import sys
from collections.abc import Iterator
from types import FrameType


def failures_being_handled() -> list[BaseException]:
    """Returns the current exception and those that led to it, without the ends of iterations."""
    chain: list[BaseException] = []
    error = sys.exception()
    while error is not None and not any(error is earlier for earlier in chain):
        chain.append(error)
        error = error.__context__
    return [error for error in chain if not isinstance(error, StopIteration | StopAsyncIteration)]


def _callers(name: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == name:
            yield frame
        frame = frame.f_back


def is_in_finalizer() -> bool:
    """Whether an object that is garbage has made this call, as pyarrow's ParquetWriter does."""
    return any(_callers("__del__"))


def failure_of_with_block() -> BaseException | None:
    """Returns the exception with which a ``with`` block on one of fsspec's own files is ending, if that has made this call."""
    failure = sys.exception()
    for frame in _callers("__exit__") if failure else ():
        arguments = [*frame.f_locals.values(), *frame.f_locals.get("args", ())]
        if frame.f_globals["__name__"].startswith("fsspec.") and any(argument is failure for argument in arguments):
            return failure
    return None
