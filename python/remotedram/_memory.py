"""Finds the memory of values that the extension cannot take as they are."""

from typing import Any

from . import _core, _tensors
from ._constants import MEMORY_TYPES
from ._errors import InvalidError


def locate(value: Any, writable: bool) -> Any:
    """Returns a C-contiguous buffer, or the address, size, type and owner of a tensor's memory."""
    if located := _tensors.locate_plain(value):
        return located
    if getattr(getattr(value, "dtype", None), "hasobject", False) or getattr(value, "format", None) == "O":
        raise TypeError("an array of Python objects holds only their addresses; encode them first")
    try:
        _core.check_buffer(value, writable)
    except (BufferError, TypeError, ValueError) as error:
        is_buffer = not isinstance(error, TypeError)
        tensor = None if is_buffer and not _tensors.is_on_device(value) else _tensors.locate(value, writable=writable)
        if tensor is not None:
            return tensor.address, tensor.size, MEMORY_TYPES[tensor.memory], tensor
        if not is_buffer:
            raise
        if writable:
            raise InvalidError(f"the buffer must be writable and C-contiguous: {error}") from None
        return _gather(value)
    return value


def _gather(buffer: Any) -> bytes:
    # NumPy's own method also takes dates, for which a memoryview has no format.
    tobytes = getattr(buffer, "tobytes", None) or memoryview(buffer).tobytes
    return bytes(tobytes())
