"""What weights need to know of NumPy's arrays and PyTorch's tensors. Neither library is imported before it is needed."""

import importlib
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _tensors
from .._errors import InvalidError
from .._tensors import DeviceBuffer

NUMPY, TORCH = "numpy", "torch"


@dataclass(frozen=True)
class Shard:
    """A box of a larger tensor: `local` has the elements from `offsets` on, of a tensor of this whole `shape`."""

    local: Any
    offsets: Sequence[int]
    shape: Sequence[int]


class Box(NamedTuple):
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.lengths)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, map(operator.add, *self), map(operator.add, *other))
        return Box(starts, tuple(max(end - start, 0) for start, end in zip(starts, ends, strict=True)))

    def within(self, outer: "Box") -> "Box":
        """Returns this box with offsets that count from another's corner."""
        return Box(tuple(map(operator.sub, self.offsets, outer.offsets)), self.lengths)

    def of(self, tensor: Any) -> Any:
        """Returns a view of these elements. The ellipsis keeps that of a scalar an array."""
        return tensor[(*(slice(start, start + length) for start, length in zip(*self, strict=True)), ...)]


class Local(NamedTuple):
    """The elements that this process has of a tensor."""

    tensor: Any
    box: Box
    shape: tuple[int, ...]
    is_copy: bool = False
    """Whether another rank of a DTensor has the same elements, and publishes them."""

    @property
    def kind(self) -> str:
        return kind_of(self.tensor)

    @property
    def dtype(self) -> str:
        """The name that both libraries use, such as bfloat16."""
        return str(self.tensor.dtype).removeprefix("torch.") if self.kind == TORCH else str(self.tensor.dtype.name)


def kind_of(tensor: Any) -> str:
    torch = sys.modules.get(TORCH)
    return TORCH if torch and isinstance(tensor, torch.Tensor) else NUMPY


def local_of(name: str, value: Any) -> Local:
    """Checks a tensor, a DTensor or a Shard."""
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {type(name).__name__}")
    if hasattr(value, "placements") and kind_of(value) == TORCH:
        return _of_dtensor(name, value)
    if not isinstance(value, Shard):
        tensor = _plain(name, value)
        return Local(tensor, Box((0,) * tensor.ndim, tuple(tensor.shape)), tuple(tensor.shape))
    tensor = _plain(name, value.local)
    box, shape = Box(tuple(map(operator.index, value.offsets)), tuple(tensor.shape)), tuple(map(operator.index, value.shape))
    if not len(box.offsets) == len(box.lengths) == len(shape) or not all(
        0 <= at <= size - n for at, n, size in zip(*box, shape, strict=True)
    ):
        raise InvalidError(f"{name!r:.200}: a shard of shape {box.lengths} at {box.offsets} is not within a tensor of shape {shape}")
    return Local(tensor, box, shape)


def _of_dtensor(name: str, value: Any) -> Local:
    if any(one.is_partial() or hasattr(one, "split_factor") for one in value.placements):
        raise InvalidError(f"{name!r:.200} is a DTensor whose part on a rank is no box of it: {value.placements}; redistribute it")
    tensor = _plain(name, value.detach().to_local())
    (chunk,) = value.__create_chunk_list__()
    coordinates = value.device_mesh.get_coordinate() or []
    is_copy = any(one.is_replicate() and at > 0 for one, at in zip(value.placements, coordinates, strict=False))
    return Local(tensor, Box(tuple(chunk.offsets), tuple(tensor.shape)), tuple(value.shape), is_copy or not coordinates)


def _plain(name: str, value: Any) -> Any:
    """Refuses anything whose bytes are not just its elements."""
    if kind_of(value) == TORCH:
        if not _tensors.has_plain_memory(value) or not _tensors.has_its_storage(value):
            raise InvalidError(f"{name!r:.200} is a {type(value).__name__} on {value.device} that has no plain memory")
        return value.detach()
    numpy = sys.modules.get(NUMPY)
    if not numpy or not isinstance(value, numpy.ndarray | numpy.generic) or isinstance(value, numpy.ma.MaskedArray):
        raise TypeError(f"{name!r:.200} is a {type(value).__name__}, and no NumPy array or PyTorch tensor")
    # The types of ml_dtypes, such as bfloat16, count as user-defined.
    if (value.dtype.kind not in "biufc" and value.dtype.isbuiltin != 2) or not value.dtype.isnative:
        raise InvalidError(f"{name!r:.200} has the type {value.dtype}, which is no number in this machine's byte order")
    array = numpy.asarray(value)
    if isinstance(value, numpy.generic):
        array.flags.writeable = False  # It is a copy, so a load into it would leave the scalar as it is.
    return array


def is_writable(tensor: Any) -> bool:
    """An expanded tensor is not, since its elements share their memory."""
    if kind_of(tensor) == TORCH:
        return all(stride or length <= 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)) or not tensor.numel()
    return bool(tensor.flags.writeable)


def is_contiguous(tensor: Any) -> bool:
    return _tensors.is_plain(tensor) if kind_of(tensor) == TORCH else bool(tensor.flags.c_contiguous)


def memory_of(tensor: Any) -> DeviceBuffer:
    """Returns the elements in C order. They are a copy unless the tensor is contiguous."""
    if kind_of(tensor) == TORCH:
        memory = _tensors.locate(tensor, writable=False)
        assert memory is not None
        return memory
    array = tensor if tensor.flags.c_contiguous else tensor.copy()
    return DeviceBuffer(array.ctypes.data, array.nbytes, "host", array)


def bytes_of(tensor: Any) -> memoryview | None:
    """Returns the memory of a contiguous tensor as something that is quick to slice, or None if it is an accelerator's."""
    if kind_of(tensor) == NUMPY:
        return memoryview(tensor.reshape(-1).view("uint8"))
    return memoryview(tensor.reshape(-1).view(sys.modules[TORCH].uint8).numpy()) if tensor.device.type == "cpu" else None


def empty(kind: str, dtype: str, shape: Sequence[int]) -> Any:
    """Returns a tensor in the host's memory."""
    library = importlib.import_module(kind)
    if kind == TORCH:
        return library.empty(shape, dtype=getattr(library, dtype), device="cpu")
    if dtype not in library.sctypeDict:
        importlib.import_module("ml_dtypes")  # which teaches NumPy bfloat16 and the 8-bit floats
    return library.empty(shape, dtype)


def assign(target: Any, source: Any) -> None:
    if kind_of(target) == TORCH:
        with sys.modules[TORCH].inference_mode(target.is_inference()):
            target.copy_(source)
    else:
        target[...] = source


def note_change(tensor: Any) -> None:
    """Tells autograd of a write that went past it."""
    if kind_of(tensor) == TORCH and not tensor.is_inference():
        sys.modules[TORCH].autograd.graph.increment_version(tensor)
