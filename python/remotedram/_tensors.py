"""Where the bytes of tensors are, on the host or on an accelerator."""

import operator
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from . import _core
from ._constants import MEMORY_TYPES
from ._errors import InvalidError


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


def locate_plain(value: Any) -> tuple[int, int, int, Any] | None:
    """Is a shortcut of locate for an ordinary, contiguous PyTorch tensor. It returns the address, size, type and owner, or else None.

    A KV cache has thousands of small tensors in one call, and locate would take longer than their copies.
    """
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or not (value.is_cpu or value.is_cuda):
        return None
    if value.layout is not torch.strided or value.is_quantized or value.is_nested or not is_plain(value):
        return None
    size = value.nbytes
    if value.storage_offset() * value.itemsize + size > value.untyped_storage().nbytes():
        return None
    if value.is_cpu:
        return value.data_ptr(), size, MEMORY_TYPES["host"], value
    torch.cuda.current_stream(value.device).synchronize()
    return value.data_ptr(), size, MEMORY_TYPES["rocm" if torch.version.hip else "cuda"], value


def is_on_device(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and _DLPACK_TYPES.get(value.__dlpack_device__()[0]) != "host"


def _of_torch(torch: Any, tensor: Any, writable: bool) -> DeviceBuffer:
    """PyTorch's DLPack refuses parameters, and any device but the current one."""
    if not has_plain_memory(tensor):
        raise InvalidError(f"a {type(tensor).__name__} on {tensor.device} has no plain memory; pass a dense, local tensor")
    memory = {"cpu": "host", "cuda": "rocm" if torch.version.hip else "cuda", "hpu": "gaudi"}[tensor.device.type]
    if not has_its_storage(tensor):
        raise InvalidError("the tensor's storage has been freed or shrunk")
    if not is_plain(tensor):
        if writable:
            raise InvalidError("the tensor must be contiguous, and no conjugate view")
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if memory != "host":
        # UCX copies on a stream of its own, and a NIC on none.
        torch.get_device_module(tensor.device).current_stream(tensor.device).synchronize()
    return DeviceBuffer(tensor.data_ptr(), tensor.nbytes, memory, tensor)


def has_plain_memory(tensor: Any) -> bool:
    """Reports whether a PyTorch tensor keeps its elements as they are, in memory that the library can reach."""
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return bool(is_dense and not is_wrapper and tensor.device.type in ("cpu", "cuda", "hpu"))


def has_its_storage(tensor: Any) -> bool:
    """Reports whether a PyTorch tensor's storage still reaches to its last element."""
    last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(not tensor.numel() or (last + 1) * tensor.itemsize <= tensor.untyped_storage().nbytes())


def is_plain(tensor: Any) -> bool:
    """Reports whether a PyTorch tensor's memory is its elements, in order."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


_READ_ONLY, _IS_COPY = 1, 2
# DLPack has no type for Gaudi, so the one for other devices is taken to mean it.
_DLPACK_TYPES = {1: "host", 2: "cuda", 3: "host", 10: "rocm", 11: "host", 12: "gaudi", 13: "cuda"}


def _of_dlpack(value: Any, writable: bool) -> DeviceBuffer:
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__()
    described = _core.read_dlpack(capsule)
    if described is None:
        raise InvalidError(f"a {type(value).__name__} gave an unknown kind of DLPack")
    address, count, bits, device_type, flags, is_contiguous = described
    memory = _DLPACK_TYPES.get(device_type)
    if memory is None or bits % 8:
        raise InvalidError(f"DLPack's device type {device_type} with elements of {bits} bits is not supported")
    if writable and (flags & (_READ_ONLY | _IS_COPY) or hasattr(value, "block_until_ready")):
        raise InvalidError(f"the {type(value).__name__} cannot be written to")
    if not is_contiguous:
        raise InvalidError("the tensor must be C-contiguous")
    # DLPack can only have one stream wait for another. These are JAX's and CuPy's ways to wait on the host.
    if wait := getattr(value, "block_until_ready", None) or getattr(getattr(value, "device", None), "synchronize", None):
        wait()
    return DeviceBuffer(address, count * bits // 8, memory, capsule)
