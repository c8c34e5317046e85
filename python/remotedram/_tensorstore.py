"""The spec by which stock TensorStore reaches a cluster."""

import importlib.metadata
import re
import socket
from contextlib import suppress

from ._address import split_location, with_ports
from ._errors import InvalidError, UnavailableError

# Earlier versions spell generations differently.
_OLDEST = (0, 1, 74)


def tensorstore_spec(address: str | None = None, path: str = "") -> dict[str, str]:
    """Returns the "kvstore" of a TensorStore spec, for the folder path in a cluster.

    Given several addresses, TensorStore moves on to the next when its node dies. gRPC takes such a list only as
    IP addresses, so their names are looked up now. If the TensorStore that is installed is too old, this raises InvalidError.
    """
    _check_version()
    address, prefix = split_location(address, path)
    nodes = with_ports(address).split(",")
    return {"driver": "tsgrpc_kvstore", "address": nodes[0] if len(nodes) == 1 else _grpc_list(nodes), "path": prefix}


def _check_version() -> None:
    # The spec may be for another process.
    with suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("tensorstore")
        numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
        # A build from source that knows no version says 0.0.0.
        if (0, 0, 0) < numbers < _OLDEST:
            raise InvalidError(f"TensorStore {version} is too old for remotedram; upgrade it to {'.'.join(map(str, _OLDEST))} or later")


def _grpc_list(nodes: list[str]) -> str:
    """A name that cannot be looked up is left out, as its node may be the one that is down."""
    found = [resolved for node in nodes if (resolved := _look_up(node))]
    if not found:
        raise UnavailableError(f"none of the names in {','.join(nodes)!r:.200} could be looked up")
    if not any(":" in host for host, _ in found):
        return "ipv4:" + ",".join(f"{host}:{port}" for host, port in found)
    return "ipv6:" + ",".join(f"[{host if ':' in host else '::ffff:' + host}]:{port}" for host, port in found)


def _look_up(node: str) -> tuple[str, str] | None:
    """Returns the IP address and port. A name that has both kinds gives IPv4's, as it does to `rdram serve`."""
    host, _, port = node.rpartition(":")
    try:
        answers = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return None
    best = min(answers, key=lambda answer: answer[0] != socket.AF_INET)
    return str(best[4][0]), port
