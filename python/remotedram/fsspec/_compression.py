"""Has a compressor close our file when it is itself closed.

fsspec's compressors leave their file open, and count on it to store itself once it is garbage. Ours never does that.
"""

import io
from collections.abc import Callable
from typing import Any

from fsspec.compression import compr

from ._writing import WriteFile


class _CompressedFile(io.BufferedIOBase):
    def __init__(self, compressor: Any, file: WriteFile) -> None:
        self._compressor, self._file = compressor, file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._compressor.write(data)
        return memoryview(data).nbytes

    def tell(self) -> int:
        return int(self._compressor.tell())

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        try:
            if not self._file.closed:
                self._compressor.close()
        except BaseException:
            self._file.discard()
            raise
        self._file.close()

    def _dealloc_warn(self, wrapper: object = None) -> None:
        self._file._dealloc_warn(wrapper)

    def __del__(self) -> None:
        self._dealloc_warn()
        self.close()


class _Closing:
    """One of fsspec's compressors, which is as it was for any other file."""

    def __init__(self, compress: Callable[..., Any]) -> None:
        self._compress = compress

    def __call__(self, file: Any, *arguments: Any, **options: Any) -> Any:
        compressor = self._compress(file, *arguments, **options)
        return _CompressedFile(compressor, file) if isinstance(file, WriteFile) else compressor


def have_compressors_close_files() -> None:
    """fsspec looks a compressor up after it has opened the file, so this also reaches one that was registered late."""
    for name, compress in list(compr.items()):
        if name is not None and not isinstance(compress, _Closing):
            compr[name] = _Closing(compress)
