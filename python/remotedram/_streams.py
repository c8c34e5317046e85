"""A value of unknown length, on its way to the node."""

from . import _native
from ._batch import Batch
from ._calls import Call, Write
from ._connection import Connection
from ._native import Verb
from ._types import Buffer


class Writer:
    """Stores nothing unless it is committed, and cannot be once an append has failed."""

    def __init__(self, client: Connection, key: str, write: Write) -> None:
        self._client, self._key = client, key
        self._handle = client._block_on(self._open(write))
        _native.release_with(self, self._handle)

    def _open(self, write: Write) -> Call[int]:
        with Batch(Verb.OPEN_WRITER, [self._key]) as batch:
            write.apply(batch, batch.ops[0])
            yield batch
            batch.check(0)
            return int(batch.ops[0].result.handle)

    def _run(self, verb: Verb, piece: Buffer) -> Call[None]:
        with Batch(verb, [self._key]) as batch:
            op = batch.ops[0]
            op.key_size, op.handle = 0, self._handle
            op.data, op.size = batch.borrow(piece, writable=False)
            yield batch
            batch.check(0)

    def append(self, *pieces: Buffer) -> None:
        """Takes only the host's buffers."""
        try:
            for piece in pieces:
                self._client._block_on(self._run(Verb.APPEND, piece))
        except BaseException:
            self.close()
            raise

    def commit(self) -> None:
        try:
            self._client._block_on(self._run(Verb.COMMIT, b""))
        finally:
            self.close()

    def close(self) -> None:
        _native.release(self._handle)
