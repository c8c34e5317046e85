"""Bounds the batches in which tensors move, and registers their memory meanwhile."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ._client import Client
from ._errors import Error
from ._tensors import DeviceBuffer

# These bound a batch of tensors, and so the copies that it keeps of those that are not contiguous.
BATCH_BYTES, BATCH_VALUES = 256 << 20, 1024
_REGISTER_FROM = 1 << 20


def is_full(count: int, size: int) -> bool:
    """Reports whether a batch with so many values and bytes should be sent."""
    return size >= BATCH_BYTES or count >= BATCH_VALUES


@contextmanager
def registered(client: Client, buffers: Iterable[DeviceBuffer]) -> Iterator[None]:
    """Has RDMA use the host's memory in place, as far as the process may pin it."""
    with ExitStack() as stack:
        with suppress(Error):
            for buffer in buffers:
                if buffer.memory == "host" and buffer.size >= _REGISTER_FROM:
                    stack.enter_context(client.register(buffer))
        yield
