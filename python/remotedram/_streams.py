"""A value of unknown length, on its way to the node."""

from . import _core
from ._arguments import Write
from ._batch import Batch
from ._calls import Call
from ._connection import Connection
from ._constants import Verb
from ._types import Buffer


class Writer:
    """Stores nothing unless it is committed, and cannot be once an append has failed."""

    def __init__(self, client: Connection, key: str, write: Write) -> None:
        self._client, self._key = client, key
        self._handle = client._block_on(self._open(write))

    def _open(self, write: Write) -> Call[_core.Handle]:
        with Batch(Verb.OPEN_WRITER, [self._key]) as batch:
            batch.set_write(write)
            yield batch
            batch.check(0)
            return batch.take_handle()

    def _run(self, verb: Verb, piece: Buffer) -> Call[None]:
        with Batch(verb, [self._key]) as batch:
            batch.set_stream(self._handle)
            batch.set_data(0, piece)
            yield batch
            batch.check(0)

    def append(self, piece: Buffer) -> None:
        """Takes only the host's buffers."""
        try:
            self._client._block_on(self._run(Verb.APPEND, piece))
        except BaseException:
            self.close()
            raise

    def read_back(self, buffer: Buffer) -> None:
        """Fills a buffer with the first bytes that were appended."""
        self._client._block_on(self._run(Verb.READ, buffer))

    def commit(self) -> None:
        try:
            self._client._block_on(self._run(Verb.COMMIT, b""))
        finally:
            self.close()

    def close(self) -> None:
        self._handle.close()
