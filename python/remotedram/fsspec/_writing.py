"""Files that are open for writing. One replaces the old value only if it is closed, and nothing has failed."""

import errno
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from .. import _calls
from .._arguments import Write
from .._client import Client
from .._errors import ForkError
from .._streams import Writer
from ._names import as_file
from ._unwinding import failures_being_handled, is_in_finalizer

# A file stays in this process's memory up to this size. From there on it goes to the node as it is written.
_STREAM_FROM = 8 << 20
# Writes to a stream are gathered up to this size.
_GATHER = 1 << 20


class WriteFile(io.BufferedIOBase):
    """A file that can also be read, and in which one can seek. Nobody else sees any of it before the commit.

    The bytes are in a stream on the node, followed by those in a local buffer. Anything but a write at the
    end first brings them all into that buffer, where they then stay.
    """

    def __init__(self, fs: Any, path: str, mode: str, client: Client, key: str, write: Write, *, old: bytes, autocommit: bool) -> None:
        self.fs, self.path, self.mode, self.autocommit = fs, path, mode, autocommit
        self._client, self._key, self._write = client, key, write
        self._conflict = errno.EEXIST if mode.startswith("x") else errno.ESTALE
        self._stream: Writer | None = None
        self._streamed = 0
        self._buffer = io.BytesIO(old)
        self._may_stream = "+" not in mode
        self._is_over = False
        self._process = os.getpid()
        self._earlier_failures = failures_being_handled()
        self._opened_in_finalizer = is_in_finalizer()
        if mode.startswith("a"):
            self._buffer.seek(0, io.SEEK_END)

    def __repr__(self) -> str:
        return f"<remotedram file {self.path!r}, mode {self.mode!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a file that is open for writing cannot be pickled")

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    def readable(self) -> bool:
        return "+" in self.mode

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")

    @contextmanager
    def _whole_or_nothing(self) -> Iterator[None]:
        """A file that lacks a piece must not be stored, even if its writer goes on."""
        try:
            with as_file(self.path, conflict=self._conflict):
                yield
        except BaseException:
            self.discard()
            raise

    def write(self, data: Any) -> int:
        self._check_open()
        piece = memoryview(data)
        if self.mode.startswith("a"):
            self._buffer.seek(0, io.SEEK_END)
        if not self._may_stream or self._buffer.tell() + piece.nbytes < (_GATHER if self._stream else _STREAM_FROM):
            return self._buffer.write(data)
        with self._whole_or_nothing():
            self._send_buffer()
            self._send(piece)
        return piece.nbytes

    def _send(self, piece: memoryview) -> None:
        self._stream = self._stream or Writer(self._client, self._key, self._write)
        self._stream.append(piece)
        self._streamed += piece.nbytes

    def _send_buffer(self) -> None:
        with self._buffer.getbuffer() as gathered:
            self._send(gathered)
        self._buffer = io.BytesIO()

    def _local(self) -> io.BytesIO:
        """Returns the buffer, once it has the whole file."""
        self._check_open()
        self._may_stream = False
        if self._stream:
            with self._whole_or_nothing():
                whole = io.BytesIO()
                whole.seek(self._streamed - 1)
                whole.write(b"\0")
                with whole.getbuffer() as start:
                    self._stream.read_back(start)
                whole.write(self._buffer.getvalue())
                self._stream.close()
                self._stream, self._streamed, self._buffer = None, 0, whole
        return self._buffer

    def tell(self) -> int:
        self._check_open()
        return self._streamed + self._buffer.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        # While it may stream, the position is at the end.
        stays = offset == self.tell() if whence == io.SEEK_SET else offset == 0
        if self._may_stream and stays:
            return self.tell()
        return self._local().seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        buffer, position = self._local(), self.tell()
        size = position if size is None else size
        # Unlike a file, a BytesIO does not grow.
        if size > buffer.seek(0, io.SEEK_END):
            buffer.seek(size - 1)
            buffer.write(b"\0")
        buffer.seek(position)
        return buffer.truncate(size)

    # HDF5 reads from a file that was opened only for writing, so these do not ask for "+".

    def read(self, size: int | None = -1) -> bytes:
        return self._local().read(size)

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def close(self) -> None:
        """Stores the file, unless an exception has been raised since it was opened, and is still being handled.

        It cannot tell an exception that is on its way up from one that an ``except`` block has caught. It therefore
        raises it again, so that no file is lost in silence.
        """
        if not self._opened_in_finalizer and not self.closed and is_in_finalizer():
            self._dealloc_warn()
        if self.closed or self._is_over:
            super().close()
            return
        for failure in failures_being_handled():
            if not any(failure is earlier for earlier in self._earlier_failures):
                self._give_up(failure)
                raise failure
        self._close_well()

    def __exit__(self, _kind: object, failure: BaseException | None, _traceback: object) -> None:
        if failure is None:
            self._close_well()
        elif not self.closed:
            self._give_up(failure)

    def _close_well(self) -> None:
        if self.closed:
            return
        super().close()
        self._earlier_failures.clear()
        if self.autocommit:
            self.commit()

    def _give_up(self, failure: BaseException) -> None:
        self.discard()
        message = f"remotedram has not stored {self.path!r:.200}, which was closed during a {type(failure).__name__}"
        failure.add_note(message)
        # Nobody will see these two.
        if isinstance(failure, GeneratorExit | SystemExit) and os.getpid() == self._process:
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def commit(self) -> None:
        if self._is_over:
            return
        if not self.closed:
            # A wrapper may still have some of its bytes.
            self.discard()
            raise ValueError(f"{self.path!r:.200} was not closed before its commit, so it has not been stored")
        with self._whole_or_nothing():
            if os.getpid() != self._process:
                raise ForkError(f"{self.path!r:.200} was opened before a fork, and only the parent can store it")
            if self._stream:
                self._send_buffer()
                self._stream.commit()
            else:
                with self._buffer.getbuffer() as value:
                    self._client._block_on(_calls.put(self._key, value, self._write))
        self.discard()

    def discard(self) -> None:
        """Ends the file, and stores nothing more."""
        self._is_over = True
        self._buffer, self._earlier_failures = io.BytesIO(), []
        if self._stream:
            self._stream.close()
        super().close()

    def _dealloc_warn(self, _wrapper: object = None) -> None:
        """The wrappers of the io module call this when they are garbage. They then flush and close the file, to no effect."""
        if self.closed or self._is_over:
            return
        self._is_over, self._may_stream = True, False
        if os.getpid() == self._process:
            warnings.warn(f"{self.path!r:.200} was never closed, so remotedram has not stored it", RuntimeWarning, stacklevel=2)

    def __del__(self) -> None:
        self._dealloc_warn()
        self.discard()
