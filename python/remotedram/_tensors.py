"""Where the bytes of tensors are, on the host or on an accelerator."""

import ctypes
import operator
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from dataclasses import dataclass, field
from typing import Any, Self

from ._errors import InvalidError
from ._native import MEMORY_TYPES


@dataclass(frozen=True, slots=True)
class DeviceBuffer:
    """Memory by its address, to pass as a value or a destination. Tensors need none: they are taken as they are.

    memory is "cuda", "rocm", "gaudi" or "host", or "auto" to have UCX say. owner is kept alive with it.
    The device's work on it must have finished before a call.
    """

    address: int
    size: int
    memory: str = "auto"
    owner: object = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.memory not in MEMORY_TYPES:
            raise InvalidError(f"memory {self.memory!r:.100} is not one of {', '.join(MEMORY_TYPES)}")
        if not 0 <= operator.index(self.address) <= self.address + operator.index(self.size) < 2**64:
            raise InvalidError(f"{self.size} bytes at address {self.address} are no memory")

    def _part(self, offset: int, size: int) -> Self:
        return type(self)(self.address + offset, size, self.memory, self.owner)


def locate(value: Any, *, writable: bool) -> DeviceBuffer | None:
    """Returns the memory of a tensor once its device has finished with it, or None if value is no tensor."""
    if isinstance(value, DeviceBuffer):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _of_torch(torch, value, writable)
    return _of_dlpack(value, writable) if hasattr(value, "__dlpack__") else None


def is_on_device(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and _DLPACK_TYPES.get(value.__dlpack_device__()[0]) != "host"


def _of_torch(torch: Any, tensor: Any, writable: bool) -> DeviceBuffer:
    """PyTorch's DLPack refuses parameters, and any device but the current one."""
    memory = {"cpu": "host", "cuda": "rocm" if torch.version.hip else "cuda", "hpu": "gaudi"}.get(tensor.device.type)
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if memory is None or is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InvalidError(f"a {type(tensor).__name__} on {tensor.device} has no plain memory; pass a dense, local tensor")
    last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise InvalidError("the tensor's storage has been freed or shrunk")
    if not is_plain(tensor):
        if writable:
            raise InvalidError("the tensor must be contiguous, and no conjugate view")
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if memory != "host":
        # UCX copies on a stream of its own, and a NIC on none.
        torch.get_device_module(tensor.device).current_stream(tensor.device).synchronize()
    return DeviceBuffer(tensor.data_ptr(), tensor.nbytes, memory, tensor)


def is_plain(tensor: Any) -> bool:
    """Reports whether a PyTorch tensor's memory is its elements, in order."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p * 2), ("flags", c_uint64), ("tensor", _Tensor))


_READ_ONLY, _IS_COPY = 1, 2
# DLPack has no type for Gaudi, so the one for other devices is taken to mean it.
_DLPACK_TYPES = {1: "host", 2: "cuda", 3: "host", 10: "rocm", 11: "host", 12: "gaudi", 13: "cuda"}
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _of_dlpack(value: Any, writable: bool) -> DeviceBuffer:
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__()
    # The capsule is not marked as used, so it frees the tensor when it is itself freed.
    name = _capsule_name(capsule)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    elif name == b"dltensor_versioned" and (versioned := _Versioned.from_address(_capsule_pointer(capsule, name))).major == 1:
        tensor, flags = versioned.tensor, versioned.flags
    else:
        raise InvalidError(f"a {type(value).__name__} gave an unknown kind of DLPack")
    memory = _DLPACK_TYPES.get(tensor.device_type)
    if memory is None or tensor.bits * tensor.lanes % 8:
        raise InvalidError(f"DLPack's device type {tensor.device_type} with elements of {tensor.bits * tensor.lanes} bits is not supported")
    if writable and (flags & (_READ_ONLY | _IS_COPY) or hasattr(value, "block_until_ready")):
        raise InvalidError(f"the {type(value).__name__} cannot be written to")
    size = _count_in_order(tensor) * tensor.bits * tensor.lanes // 8
    # DLPack can only have one stream wait for another. These are JAX's and CuPy's ways to wait on the host.
    if wait := getattr(value, "block_until_ready", None) or getattr(getattr(value, "device", None), "synchronize", None):
        wait()
    return DeviceBuffer((tensor.data or 0) + tensor.byte_offset, size, memory, capsule)


def _count_in_order(tensor: _Tensor) -> int:
    count, in_order = 1, True
    for axis in reversed(range(tensor.ndim)):
        in_order &= not tensor.strides or tensor.shape[axis] == 1 or tensor.strides[axis] == count
        count *= tensor.shape[axis]
    if count and not in_order:
        raise InvalidError("the tensor must be C-contiguous")
    return count
