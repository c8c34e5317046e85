"""How the ranks that publish one version find each other. They need no process group, since they meet at keys beside the name.

Rank 0 begins the transaction, and puts an invitation with its id and the step. Each other rank waits for the invitation of its
own step, joins, stores its tensors, and puts its part under that id. Rank 0 merges the parts, commits, and deletes the
invitation, or puts its failure there. The others then look for the transaction's version.

A job that has crashed may have left an invitation. A rank that follows that one finds the transaction ended, or sees the
invitation replaced, and starts over. Its part is under the old id, so it is never merged into another transaction.
"""

import json
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from .. import _errors, versions
from .._arguments import encode_key, milliseconds
from .._client import Client
from .._errors import ConflictError, DeadlineError, Error, InvalidError, NotFoundError
from .._types import Key, Seconds

# The keys of a meeting outlast its timeout by so many seconds, and then expire.
_SPARE_SECONDS = 60
# After a failure, rank 0 waits so long for the ranks that have yet to come.
_LATE_SECONDS = 30
_LENGTH = struct.Struct("<Q")


class Part(NamedTuple):
    """What one rank hands to rank 0."""

    changes: bytes
    tensors: bytes
    """Their index."""


class _Invitation(NamedTuple):
    transaction: str
    step: str
    ranks: int
    failure: list[str] | None = None


def _describe(rank: int, error: BaseException) -> list[str]:
    return [type(error).__name__, f"rank {rank} has failed to publish: {error or type(error).__name__}"[:800]]


def _error_of(failure: list[str]) -> Error:
    """Returns another rank's error, with its own type if that is one of ours."""
    kind = getattr(_errors, failure[0], None)
    return kind(failure[1]) if isinstance(kind, type) and issubclass(kind, Error) else Error(failure[1])


class Meeting:
    def __init__(self, client: Client, name: Key, ranks: int, step: str, timeout: Seconds) -> None:
        self._client, self._name, self._ranks, self._step = client, name, ranks, step
        self._key = encode_key(name) + b"/.publishing"
        self._seconds = milliseconds(timeout, "timeout") / 1000
        self._transaction = ""

    def _put(self, key: bytes, value: bytes, meta: bytes = b"", *, if_absent: bool = False) -> bytes:
        return self._client.put(key, value, meta=meta, if_absent=if_absent, ttl=self._seconds + _SPARE_SECONDS, pinned=True)

    def _part_key(self, transaction: str, rank: int) -> bytes:
        return self._key + f"/{transaction}/{rank}".encode()

    def _wait(self, key: bytes, seen: bytes | None, deadline: float, whom: str) -> None:
        try:
            self._client.wait(key, unless_generation=seen, timeout=max(deadline - time.monotonic(), 0))
        except DeadlineError:
            raise DeadlineError(f"{whom} has not published step {self._step!r:.100} within {self._seconds:g} s") from None

    # Rank 0

    @contextmanager
    def convene(self, transaction: versions.Transaction) -> Iterator[None]:
        """Invites the other ranks for a block that commits, and tells them how that has ended."""
        if self._ranks == 1:
            yield
            return
        self._transaction = transaction.id.hex()
        invitation = _Invitation(self._transaction, self._step, self._ranks)
        generation = self._put(self._key, json.dumps(invitation).encode())
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, DeadlineError):
                self._await_late_ranks()
            # The transaction ends first, so that a rank of the next try does not take this failure for its own.
            transaction.abort()
            with suppress(Error):
                self._put(self._key, json.dumps(invitation._replace(failure=_describe(0, error))).encode())
            raise
        else:
            with suppress(Error):
                self._client.delete(self._key, if_generation=generation)
        finally:
            with suppress(Error):
                self._client.delete_many(self._part_key(self._transaction, rank) for rank in range(1, self._ranks))

    def _await_late_ranks(self) -> None:
        """Only a rank that has joined learns of a failure. Any other would wait for its whole timeout."""
        deadline = time.monotonic() + min(self._seconds, _LATE_SECONDS)
        with suppress(Error):
            for rank in range(1, self._ranks):
                self._wait(self._part_key(self._transaction, rank), None, deadline, f"rank {rank}")

    def parts(self) -> Iterator[Part]:
        """Yields the part of each other rank, or raises its failure."""
        deadline = time.monotonic() + self._seconds
        for rank in range(1, self._ranks):
            key = self._part_key(self._transaction, rank)
            self._wait(key, None, deadline, f"rank {rank}")
            value, info = self._client.get_with_info(key)
            if info.meta:
                raise _error_of(json.loads(value))
            end = _LENGTH.size + _LENGTH.unpack_from(value)[0]
            yield Part(value[_LENGTH.size : end], value[end:])

    # The other ranks

    def attend(self, rank: int, stage: Callable[[versions.Transaction], bytes]) -> int:
        """Has stage store this rank's tensors and return their index. Returns the version's number."""
        deadline, tried = time.monotonic() + self._seconds, ""
        while True:
            invitation, generation = self._read_invitation()
            if tried and (invitation is None or invitation.transaction != tried or invitation.failure):
                if number := self._number_of(tried):
                    return number
                if invitation and invitation.transaction == tried and invitation.failure:
                    raise _error_of(invitation.failure)
                if invitation is None or invitation.step != self._step:
                    raise ConflictError(f"rank 0 has given step {self._step!r:.100} up")
            if (
                invitation
                and invitation.step == self._step
                and invitation.transaction != tried
                and self._contribute(invitation, rank, stage)
            ):
                deadline, tried = time.monotonic() + self._seconds, invitation.transaction
            try:
                self._wait(self._key, generation, deadline, "rank 0")
            except DeadlineError:
                # Rank 0 may have died just after its commit.
                if number := self._number_of(tried):
                    return number
                raise

    def _read_invitation(self) -> tuple[_Invitation | None, bytes | None]:
        try:
            value, info = self._client.get_with_info(self._key)
        except NotFoundError:
            return None, None
        return _Invitation(*json.loads(value)), info.generation

    def _number_of(self, transaction: str) -> int | None:
        return next((one.number for one in versions.history(self._client, self._name) if one.transaction.hex() == transaction), None)

    def _contribute(self, invitation: _Invitation, rank: int, stage: Callable[[versions.Transaction], bytes]) -> bool:
        """Reports whether the invitation's transaction was still open."""
        key = self._part_key(invitation.transaction, rank)
        try:
            transaction = versions.join(self._client, self._name, bytes.fromhex(invitation.transaction))
        except ConflictError:
            return False
        try:
            with transaction:
                if invitation.ranks != self._ranks:
                    raise InvalidError(f"rank 0 publishes with {invitation.ranks} ranks, and rank {rank} with {self._ranks}")
                index = stage(transaction)
                changes = transaction.hand_over()
            try:
                self._put(key, _LENGTH.pack(len(changes)) + changes + index, if_absent=True)
            except ConflictError:
                raise InvalidError(f"two processes are publishing step {self._step!r:.100} as rank {rank}") from None
        except BaseException as error:
            with suppress(Error):
                self._put(key, json.dumps(_describe(rank, error)).encode(), meta=b"failure")
            raise
        return True
