"""Changes many keys at once, and reads them as of one moment.

A name has versions, numbered from 1, and each version has keys of its own. A name keeps its last three versions unless it
is told otherwise, and all that have a tag. It is itself one key of the store, and deleting that deletes them all.
"""

import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn, Self

from . import _core, _queue, _version_calls
from ._client import Client
from ._errors import ClosedError, Error, ForkError, InvalidError, OutcomeUnknownError, TooLargeError
from ._types import Buffer, Key, Seconds
from ._version_calls import Opened, OpenTransaction, Version

__all__ = [
    "OpenTransaction",
    "Snapshot",
    "Transaction",
    "Version",
    "abort",
    "begin",
    "history",
    "join",
    "keep",
    "open",
    "tag",
    "transactions",
    "untag",
    "wait",
]


class _OfVersion(Client):
    """A client whose keys are those of one version."""

    def __init__(self, client: Client, name: Key, identity: bytes) -> None:
        self.client, self.name, self._id = client, name, identity
        self._address, self._timeout_ms = client.address, client._timeout_ms
        self._reset()

    def _adopt(self, handle: _core.Handle) -> None:
        handle.set_timeout(self._timeout_ms)
        self._handle = handle
        # This also runs as the interpreter exits, so that the nodes need not wait for a lease to expire.
        weakref.finalize(self, _close_in, os.getpid(), handle)

    def path(self) -> str:
        return self.client.path()

    def alloc(self, size: int) -> memoryview:
        return self.client.alloc(size)

    def register(self, buffer: Buffer) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.client.register(buffer)


def _close_in(process: int, handle: _core.Handle) -> None:
    if os.getpid() == process:
        handle.close()


class Snapshot(_OfVersion):
    """Has Client's calls that read, on the keys of one version. The nodes keep that version until the snapshot is closed.

    A copy that is pickled, or that a forked child uses, opens the same version for itself at its first call. That succeeds
    while this snapshot is open, and afterwards while the name keeps the version.
    """

    def __init__(self, client: Client, name: Key, version: int, identity: bytes, ticket: bytes) -> None:
        super().__init__(client, name, identity)
        self._ticket = ticket
        self.version = version
        """The version's number."""

    def __repr__(self) -> str:
        return f"Snapshot({self._address!r}, {self.name!r}, version={self.version})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.client, self.name, self.version, self._id, self._ticket)

    def _connect(self) -> _core.Handle:
        if handle := self._own_handle():
            return handle
        with self._lock:
            if self._closed:
                raise ClosedError("the snapshot is closed")
            if self._handle is None:
                self._adopt(self.client._block_on(_version_calls.reopen(self.name, self._ticket)).handle)
            assert self._handle
            return self._handle


class Transaction(_OfVersion):
    """Has Client's calls that read and write, on the latest version with this transaction's changes laid over it.

    Nobody else sees the changes before the commit. A ``with`` block commits them if it ends without an exception, and
    drops them otherwise. Once a write has raised anything but ConflictError, the transaction can no longer commit.
    """

    def __init__(self, client: Client, name: Key, opened: Opened, *, has_joined: bool) -> None:
        super().__init__(client, name, opened.id)
        self._adopt(opened.handle)
        self._has_joined = has_joined
        self.base = opened.number
        """The number of the version that it began on, or 0."""

    def __repr__(self) -> str:
        return f"Transaction({self._address!r}, {self.name!r}, base={self.base})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a transaction cannot be pickled, since a copy's writes would be lost; pass its id to versions.join")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            if failure[0] is None and not self._closed:
                if self._has_joined:
                    raise InvalidError("the changes were not handed over, and have been dropped")
                self.commit()
        finally:
            self.close()

    @property
    def id(self) -> bytes:
        """What other processes pass to join."""
        return self._id

    def _connect(self) -> _core.Handle:
        if handle := self._own_handle():
            return handle
        if self._closed:
            raise ClosedError("the transaction has ended")
        raise ForkError("a transaction belongs to the process that opened it; pass its id to versions.join")

    def commit(self, *, keep: int | None = None, tags: str | Sequence[str] = (), meta: bytes = b"", flush_first: bool = False) -> int:
        """Makes all changes appear at once, and returns the new version's number.

        It raises ConflictError if another version has been committed meanwhile. keep and tags are as for the functions keep
        and tag, and meta is up to 1 KiB to keep with the version. The transaction is then over, unless those were refused.

        With flush_first, the values are flushed just before the version appears, so that no crash can leave it without them.
        """
        try:
            number = self._block_on(_version_calls.commit(keep, tags, meta, flush_first=flush_first))
        except (InvalidError, TooLargeError, TypeError):
            raise
        except OutcomeUnknownError:
            self.close()  # after which the commit can no longer arrive
            with suppress(Error):
                for version in history(self.client, self.name):
                    if version.transaction == self._id:
                        return version.number
            raise
        except BaseException:
            self.close()
            raise
        self.close()
        return number

    def abort(self) -> None:
        """Drops the changes. After a commit it does nothing."""
        self.close()

    def hand_over(self) -> bytes:
        """Ends a transaction from join, and returns its changes, for the merge of the process that began it."""
        changes = self._block_on(_version_calls.hand_over())
        self.close()
        return changes

    def merge(self, changes: bytes) -> None:
        """Adds what hand_over has returned. It raises ConflictError if two writers that have joined have changed one key."""
        self._block_on(_version_calls.merge(changes))


def open(client: Client, name: Key, version: int | str | None = None) -> Snapshot:
    """Opens the version with a number or a tag, or else the latest. It raises NotFoundError if the name does not keep it."""
    opened = client._block_on(_version_calls.open_version(name, version))
    snapshot = Snapshot(client, name, opened.number, opened.id, b"")
    snapshot._adopt(opened.handle)
    snapshot._ticket = snapshot._block_on(_version_calls.ticket())
    return snapshot


def begin(client: Client, name: Key, *, allow_loss: bool = False, replace_value: bool = False) -> Transaction:
    """Starts a transaction on a name, which need not exist.

    With allow_loss, the name's policy may evict and expire its versions. A value that is gone then raises DataLostError.
    With replace_value, the commit may replace a plain value that the name's key has.
    """
    opened = client._block_on(_version_calls.begin(name, allow_loss=allow_loss, replace_value=replace_value))
    return Transaction(client, name, opened, has_joined=False)


def join(client: Client, name: Key, transaction: bytes) -> Transaction:
    """Lets this process write a part of another's transaction, by its id. The result ends with hand_over, and cannot commit."""
    return Transaction(client, name, client._block_on(_version_calls.join(name, transaction)), has_joined=True)


def history(client: Client, name: Key) -> list[Version]:
    """Returns the versions that a name keeps, from the oldest to the latest."""
    return client._block_on(_version_calls.history(name))


def wait(client: Client, name: Key, after: int | None = None, *, timeout: Seconds | None = None) -> int:
    """Blocks, with no polling, until a name has a version newer than after, and returns the number of the latest.

    With no after, any version will do. After timeout, by default the client's, it raises DeadlineError. Ctrl-C interrupts it.
    """
    return _queue.run_interruptibly(client._connect(), _version_calls.wait(name, after or 0), client._limit(timeout))


def tag(client: Client, name: Key, label: str, version: int | None = None) -> None:
    """Gives a version, by default the latest, a tag that no other has. The version is kept for as long as it has one."""
    client._block_on(_version_calls.tag(name, label, version))


def untag(client: Client, name: Key, label: str) -> None:
    """Removes a tag, and drops its version if nothing else keeps that."""
    client._block_on(_version_calls.untag(name, label))


def keep(client: Client, name: Key, count: int) -> None:
    """Sets how many of its last versions a name keeps, and drops the older ones that have no tag."""
    client._block_on(_version_calls.keep(name, count))


def transactions(client: Client, prefix: Key = "") -> list[OpenTransaction]:
    """Returns the open transactions whose names have a prefix. Those of one name come in the order of their starts."""
    return client._block_on(_version_calls.transactions(prefix))


def abort(client: Client, name: Key, transaction: bytes) -> None:
    """Ends a transaction of any process, by its id, and frees what it has staged. Its commit then raises ConflictError."""
    client._block_on(_version_calls.abort(name, transaction))
