"""The errors of the package, and those that the library's statuses stand for."""

from ._constants import Verb
from ._info import Info


class Error(Exception):
    """The base of remotedram's errors. That of a batch is about one key; the others may have been written."""

    info: Info | None = None
    """Describes the value that a failed read found, if it found one."""


class NotFoundError(Error, KeyError):
    """The key has no value."""

    def __str__(self) -> str:
        return Error.__str__(self)  # KeyError's would quote the message


class ConflictError(Error):
    """A condition did not hold. The key was not changed."""


class OutOfRangeError(Error, IndexError):
    """A byte range does not fit the value."""


class ShortBufferError(Error, ValueError):
    """The bytes asked for do not fit the buffer."""


class TooLargeError(Error, ValueError):
    """A key, meta or value is past a fixed limit."""


class FullError(Error):
    """The node has no room now. The key was not changed."""


class DeniedError(Error, PermissionError):
    """The caller may not do this."""


class ClosedError(Error, ValueError):
    """The client is closed."""


class DataLostError(Error):
    """The key may have had a value that is now lost."""


class UnavailableError(Error, ConnectionError):
    """No node could be reached. The key was not changed, so the call is safe to repeat."""


class OutcomeUnknownError(Error):
    """A write's timeout, or the cluster, ended before the answer came. It may have been applied, or may yet be."""


class DeadlineError(Error, TimeoutError):
    """The client's timeout passed. The key was not changed."""


class InvalidError(Error, ValueError):
    """An argument is wrong."""


class ForkError(Error, RuntimeError):
    """A forked child has used a group, a transaction or a file open for writing that belongs to its parent; or cannot load the library."""


# By their statuses in rdram.h.
_KINDS: dict[int, type[Error]] = {
    1: NotFoundError,
    2: ConflictError,
    3: OutOfRangeError,
    4: ShortBufferError,
    5: TooLargeError,
    6: FullError,
    7: DeniedError,
    8: ClosedError,
    9: DataLostError,
    10: UnavailableError,
    11: OutcomeUnknownError,
    12: DeadlineError,
    14: InvalidError,
    15: ForkError,
}

_WITHOUT_KEY = (Verb.LIST, Verb.DELETE_RANGE, Verb.FLUSH, Verb.HAND_OVER, Verb.MERGE, Verb.COMMIT_VERSION)
_FORK_ADVICE = "this was opened before a fork, and belongs to the parent; open another in the child"


def error_of(status: int, message: str) -> Error:
    kind = _KINDS.get(status, Error)
    return kind(_FORK_ADVICE if kind is ForkError else message)


def error_of_op(verb: int, key: str | bytes, status: int, reason: str, info: Info | None) -> Error:
    about = "" if verb in _WITHOUT_KEY else f" {key!r:.200}"
    error = error_of(status, f"{Verb(verb).name.lower()}{about}: {reason}")
    error.info = info
    return error
