"""The addresses of Python's buffers, and Python's view of the library's memory."""

import ctypes
from ctypes import c_int, c_ssize_t, c_void_p, py_object

from . import _native, _tensors
from ._errors import InvalidError
from ._types import Buffer


class _PyBuffer(ctypes.Structure):
    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("pointers", c_void_p * 5),
    )


# Prototypes of our own, since those of ctypes.pythonapi are shared with other packages.
_get_buffer = ctypes.PYFUNCTYPE(c_int, py_object, ctypes.POINTER(_PyBuffer), c_int)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_PyBuffer))(("PyBuffer_Release", ctypes.pythonapi))
_new_bytes = ctypes.PYFUNCTYPE(py_object, c_void_p, c_ssize_t)(("PyBytes_FromStringAndSize", ctypes.pythonapi))
_WRITABLE, _C_CONTIGUOUS = 0x01, 0x38


class Borrowed:
    """A buffer that can be neither freed nor resized until release."""

    __slots__ = ("_tensor", "_view", "address", "memory", "size")
    address: int
    size: int
    memory: int

    def __init__(self, buffer: Buffer, *, writable: bool) -> None:
        self._view = _PyBuffer()
        _refuse_objects(buffer)
        try:
            _get_buffer(buffer, self._view, _C_CONTIGUOUS | writable * _WRITABLE)
        except (BufferError, TypeError, ValueError) as error:
            no_buffer = isinstance(error, TypeError)
            if (no_buffer or _tensors.is_on_device(buffer)) and (tensor := _tensors.locate(buffer, writable=writable)):
                self._tensor, self.address, self.size, self.memory = (
                    tensor,
                    tensor.address,
                    tensor.size,
                    _native.MEMORY_TYPES[tensor.memory],
                )
                return
            if no_buffer:
                raise
            if writable:
                raise InvalidError(f"the buffer must be writable and C-contiguous: {error}") from None
            _get_buffer(_gather(buffer), self._view, _C_CONTIGUOUS)
        self.address, self.size, self.memory = self._view.buf or 0, self._view.len, _native.HOST

    def release(self) -> None:
        if self._view.obj:
            _release_buffer(self._view)

    __del__ = release


def _refuse_objects(buffer: Buffer) -> None:
    if getattr(getattr(buffer, "dtype", None), "hasobject", False) or getattr(buffer, "format", None) == "O":
        raise TypeError("an array of Python objects holds only their addresses; encode them first")


def _gather(buffer: Buffer) -> bytes:
    # NumPy's own method also takes dates, for which a memoryview has no format.
    tobytes = getattr(buffer, "tobytes", None) or memoryview(buffer).tobytes  # type: ignore[arg-type]
    return bytes(tobytes())


def blank_bytes(size: int) -> bytes:
    """Returns bytes that are not yet set. Nobody may see them until they are."""
    blank: bytes = _new_bytes(None, size)
    return blank


def address_of(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), c_void_p).value or 0


def lend(address: int | None, size: int, handle: int) -> memoryview:
    """Returns the library's memory, and releases its handle once nothing refers to that memory."""
    owner = (ctypes.c_char * size).from_address(address) if address else (ctypes.c_char * 0)()
    _native.release_with(owner, handle)
    return memoryview(owner).cast("B")
