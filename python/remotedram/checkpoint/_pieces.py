"""How an item's bytes are cut into values, and moved in batches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from .._client import Client
from .._errors import Error
from .._tensors import DeviceBuffer

# Pieces spread a large tensor over the nodes. The format fixes their size.
PIECE_BYTES = 16 << 20
# These bound a batch, and so the copies that it keeps of tensors that are not contiguous.
BATCH_BYTES, BATCH_VALUES = 256 << 20, 1024
_REGISTER_FROM = 1 << 20


class Piece(NamedTuple):
    key: str
    offset: int
    """In the value."""
    memory: DeviceBuffer


def pieces(stem: str, offset: int, memory: DeviceBuffer) -> Iterator[Piece]:
    """Pairs memory with an item's bytes from offset on."""
    done = 0
    while done < memory.size:
        number, within = divmod(offset + done, PIECE_BYTES)
        size = min(memory.size - done, PIECE_BYTES - within)
        yield Piece(f"{stem}.{number}", within, memory._part(done, size))
        done += size


def piece_sizes(stem: str, length: int) -> dict[str, int]:
    """Returns the key and size of each piece of an item."""
    return {f"{stem}.{number}": min(PIECE_BYTES, length - start) for number, start in enumerate(range(0, length, PIECE_BYTES))}


def is_full(batch: list[Piece], size: int) -> bool:
    return size >= BATCH_BYTES or len(batch) >= BATCH_VALUES


@contextmanager
def registered(client: Client, batch: list[Piece]) -> Iterator[None]:
    """Has RDMA use the host's memory in place, as far as the process may pin it."""
    with ExitStack() as stack:
        with suppress(Error):
            for piece in batch:
                if piece.memory.memory == "host" and piece.memory.size >= _REGISTER_FROM:
                    stack.enter_context(client.register(piece.memory))
        yield
