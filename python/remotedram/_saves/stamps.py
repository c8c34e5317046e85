"""Stamps on the files of a checkpoint that PyTorch has written through fsspec.

PyTorch's files say neither when they were saved, nor whether a later save has replaced some of them. A value's own
time does not help, since a copy or a restore changes it. So each data file gets a random name in its meta. The
metadata file gets the time, and a digest of the data files as they were then. Backups and copies keep the meta.
"""

import hashlib
import re
import uuid
from collections.abc import Iterable
from typing import NamedTuple

from .._info import Entry

METADATA = ".metadata"
FIRST_RANKS_METADATA = "__0.metadata"
DATA_FILE = re.compile(r"__\d+_\d+\.distcp")
_STAMP = re.compile(rb"saved_ns=(\d+) files=(\w+)")


def name_of(key: str) -> str:
    return key.rpartition("/")[2]


def data_stamp(key: str) -> bytes:
    """Returns the meta for a new file, which is empty unless it is one of PyTorch's data files."""
    return b"write=" + uuid.uuid4().hex.encode() if DATA_FILE.fullmatch(name_of(key)) else b""


def digest_of(data_files: Iterable[Entry]) -> str:
    described = [(name_of(entry.key), entry.info.size, entry.info.meta.hex()) for entry in data_files if entry.info]
    return hashlib.sha256("".join(f"{name} {size} {meta}\n" for name, size, meta in described).encode()).hexdigest()[:32]


class Stamp(NamedTuple):
    """That of a metadata file."""

    saved_ns: int
    digest: str

    @classmethod
    def parse(cls, meta: bytes) -> "Stamp | None":
        found = _STAMP.fullmatch(meta)
        return cls(int(found[1]), found[2].decode()) if found else None

    def encode(self) -> bytes:
        return f"saved_ns={self.saved_ns} files={self.digest}".encode()
