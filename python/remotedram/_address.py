"""Addresses, as people type them."""

import ipaddress
import os
import re

from ._errors import InvalidError

_DEFAULT_PORT = "7400"
SCHEME = "rdram://"


def split_location(address: str | None, path: str) -> tuple[str, str]:
    """Returns an address, by default RDRAM_ADDR's, and a key prefix that is empty or ends in a slash.

    The address may be a URL, whose path then comes before the other.
    """
    if not isinstance(address, str | None):
        raise TypeError(f"an address must be a str such as 'node1:7400', not {type(address).__name__}")
    address, _, base = (address or "").strip().removeprefix(SCHEME).partition("/")
    folders = [folder for part in (base, path) if (folder := part.strip("/"))]
    return address or os.environ.get("RDRAM_ADDR") or _DEFAULT_PORT, "".join(folder + "/" for folder in folders)


def _host_and_port(address: str) -> str:
    text = address.removeprefix(SCHEME).removesuffix("/")
    if text.isdecimal():
        text = ":" + text
    try:
        return f"[{ipaddress.IPv6Address(text)}]:{_DEFAULT_PORT}"
    except ValueError:
        match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]*)(?::(\d{1,5}))?", text, re.ASCII)
    if not text or match is None or int(match[2] or 0) > 65535:
        raise InvalidError(f"{address!r:.200} is not an address such as node1:7400 or [::1]:7400")
    return f"{match[1] or '127.0.0.1'}:{match[2] or _DEFAULT_PORT}"


def with_ports(addresses: str) -> str:
    """Returns a list of addresses as it was typed, in the form HOST:PORT,HOST:PORT."""
    return ",".join(map(_host_and_port, re.findall(r"[^,\s]+", addresses) or [addresses]))


def hosts_of(addresses: str) -> set[str]:
    return set(with_ports(addresses).split(","))
