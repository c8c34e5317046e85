"""The keys of one checkpoint, and the protocol by which it changes.

Its head alone says what exists. A save names itself there before it writes any data, and ends with a write that is
conditional on that one. So data that is listed, and that the head does not name afterwards, can never be committed.

A load puts a lease on its save, and then looks at the head again. A sweep spares data that has a lease.
"""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar

from .. import _calls
from .._address import SCHEME, split_location
from .._arguments import Read, Write
from .._client import Client
from .._errors import ConflictError, Error, InvalidError, NotFoundError, OutcomeUnknownError

T = TypeVar("T")
Location = str | os.PathLike[str]

FORMAT, _OLDER_FORMATS = 2, (1,)
HEAD, DATA, LEASES = ".checkpoint", ".saves/", ".loads/"
_TRIES = 5


@dataclass(frozen=True)
class Save:
    id: str
    began_ns: int
    """By the coordinator's clock, but later than that of any checkpoint beside it."""


@dataclass(frozen=True)
class Head:
    saved: Save | None = None
    pending: Save | None = None
    generation: bytes | None = None

    @classmethod
    def decode(cls, key: str, value: bytes, generation: bytes | None) -> Self:
        try:
            fields = json.loads(value)
            if fields["format"] not in (FORMAT, *_OLDER_FORMATS):
                raise Error(f"{key!r:.200} is of format {fields['format']!r:.20}; upgrade remotedram to open it")
            saved, pending = (
                fields[name] and Save(str(fields[name]["id"]), int(fields[name]["began_ns"])) for name in ("saved", "pending")
            )
        except (ValueError, LookupError, TypeError):
            raise Error(f"{key!r:.200} is not the head of a checkpoint") from None
        return cls(saved, pending, generation)


def repeat(write: Callable[[], T]) -> T:
    """For writes that do no harm if they are applied twice, or late. So a save outlasts a failover."""
    for _ in range(_TRIES - 1):
        try:
            return write()
        except OutcomeUnknownError:
            pass
    return write()


def is_url(location: Location) -> bool:
    return os.fsdecode(location).startswith(SCHEME)


class Place:
    def __init__(self, client: Client, folder: str, *, lasting: bool = False) -> None:
        self.client, self.folder, self.lasting = client, folder, lasting

    @classmethod
    def at(cls, location: Location, options: dict[str, Any], *, lasting: bool = False) -> Self:
        if not is_url(location):
            raise InvalidError(f"{location!r:.200} is not a URL such as rdram://node1:7400/run7/step-100")
        address, folder = split_location(os.fspath(location), "")
        return cls(Client(address, **options), folder, lasting=lasting)

    @property
    def url(self) -> str:
        return f"rdram://{self.client.address}/{self.folder.removesuffix('/')}"

    def data_of(self, save: Save) -> str:
        return f"{self.folder}{DATA}{save.id}/"

    def lease_of(self, save: Save, load: str) -> str:
        return f"{self.folder}{LEASES}{save.id}/load-{load}"

    def read_head(self) -> Head:
        try:
            value, info = self.client._block_on(_calls.get(self.folder + HEAD, Read(lasting=self.lasting)))
        except NotFoundError:
            return Head()
        return Head.decode(self.folder + HEAD, value, info.generation)

    def replace_head(self, old: Head, saved: Save | None, pending: Save | None) -> Head:
        """Raises ConflictError unless the head is still old."""
        try:
            return Head(saved, pending, repeat(lambda: self._write_head(old, saved, pending)))
        except ConflictError:
            # A try whose answer was lost may be what has changed it.
            now = self.read_head()
            if (now.saved, now.pending) != (saved, pending):
                raise
            return now

    def _write_head(self, old: Head, saved: Save | None, pending: Save | None) -> bytes | None:
        if not saved and not pending:
            self.client.delete(self.folder + HEAD, if_generation=old.generation)
            return None
        value = json.dumps({"format": FORMAT, "saved": saved and asdict(saved), "pending": pending and asdict(pending)}).encode()
        write = Write(old.generation, old.generation is None, lasting=self.lasting)
        return self.client._block_on(_calls.put(self.folder + HEAD, value, write))

    def _saves_in(self, folder: str) -> set[str]:
        entries = self.client.list(self.folder + folder, delimiter="/")
        return {entry.key.split("/")[-2] for entry in entries if entry.info is None}

    def sweep(self, *, flush: bool = True) -> int:
        """Deletes the data of saves that the head does not name and that nobody is loading. Returns how many those were."""
        dead = self._saves_in(DATA)
        head = self.read_head()
        dead -= {save.id for save in (head.saved, head.pending) if save}
        if dead:
            dead -= self._saves_in(LEASES)
        if dead and flush:
            self.client.flush()  # or a crash could bring the old head back, without its data
        for save in dead:
            repeat(functools.partial(self.client.delete_prefix, f"{self.folder}{DATA}{save}/"))
        return len(dead)
