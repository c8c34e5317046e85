"""The names of files, and the errors about them.

A name has one of three forms: "node1:7400/a/b", "/a/b" or "a/b". Each is the key "a/b". A URL becomes the first, so
that "rdram://" and its name lead back to the same cluster. Listings answer in the form in which they were asked,
because callers cut the folder that they passed off each result.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fsspec.utils import stringify_path

from .._address import SCHEME, with_ports
from .._errors import ConflictError, NotFoundError

_HOST = r"(?:\[[\w:.%]+\]|[\w.-]+):\d{1,5}"
_HOSTS = re.compile(rf"{_HOST}(?:,{_HOST})*", re.ASCII)


class Name(NamedTuple):
    address: str
    """Empty if the name has none."""
    is_rooted: bool
    key: str

    @classmethod
    def parse(cls, path: Any) -> "Name":
        """Nothing is unquoted, and "?" and "#" are parts of a name."""
        text = stringify_path(path)
        first, _, rest = text.removeprefix(SCHEME).partition("/")
        if text.startswith(SCHEME):
            return cls(first and with_ports(first), True, rest.strip("/"))
        if _HOSTS.fullmatch(first):
            return cls(first, True, rest.strip("/"))
        return cls("", text.startswith("/"), text.strip("/"))

    @property
    def folder(self) -> str:
        """The prefix of the keys in it."""
        return self.key and self.key + "/"

    def with_key(self, key: str) -> "Name":
        return Name(self.address, self.is_rooted, key)

    def __str__(self) -> str:
        if self.address:
            return f"{self.address}/{self.key}" if self.key else self.address
        # A key that begins like a host needs the slash, or its name would be read as that.
        return f"/{self.key}" if self.is_rooted or _HOSTS.fullmatch(self.key.partition("/")[0]) else self.key


def os_error(number: int, name: object) -> OSError:
    return OSError(number, os.strerror(number), str(name))


@contextmanager
def as_file(name: object, *, conflict: int) -> Iterator[None]:
    """Turns the errors about a key into those about a file."""
    try:
        yield
    except NotFoundError:
        raise os_error(errno.ENOENT, name) from None
    except ConflictError:
        raise os_error(conflict, name) from None
