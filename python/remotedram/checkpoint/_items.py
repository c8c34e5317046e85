"""How one item of a checkpoint is stored: a tensor, a shard of one, or an object's bytes."""

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from .._core import address_of
from .._tensors import DeviceBuffer, has_plain_memory, locate


class Record(NamedTuple):
    """What the metadata keeps of an item. It is pickled as a plain tuple, so it names no class of ours."""

    stem: str
    length: int
    dtype: torch.dtype | None
    """That of the elements. None if the item is a planner's bytes, or a tensor as torch.save writes it."""
    shape: tuple[int, ...]


@dataclass
class StoredItem(_StorageInfo):
    """A Record, with the attributes that callers know from PyTorch's own reader."""

    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, record: Record) -> "StoredItem":
        return cls(record.stem, 0, record.length, dtype=record.dtype, shape=record.shape)


def encode(data: io.BytesIO | torch.Tensor, stem: str) -> tuple[Record, DeviceBuffer]:
    """Describes what a planner has resolved, which need not have the type or shape of its plan."""
    if isinstance(data, torch.Tensor):
        tensor = data.detach()
        if _is_its_elements(tensor):
            memory = locate(tensor, writable=False)
            assert memory is not None
            return Record(stem, memory.size, tensor.dtype, tuple(tensor.shape)), memory
        data = io.BytesIO()
        torch.save(_compact(tensor.cpu()), data)
    memory = _memory_of(data.getvalue())
    return Record(stem, memory.size, None, ()), memory


def _memory_of(value: bytes) -> DeviceBuffer:
    return DeviceBuffer(address_of(value), len(value), "host", value)


def _is_its_elements(tensor: torch.Tensor) -> bool:
    """A subclass that changes how PyTorch's functions treat it may keep more than its elements."""
    functions: Any = type(tensor).__torch_function__
    return has_plain_memory(tensor) and getattr(functions, "__func__", None) is torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save writes all of a view's storage. A sparse tensor has none, and raises here as in PyTorch's writer: no load could fill it."""
    return tensor.clone() if tensor.untyped_storage().size() != tensor.nbytes else tensor


def stored_items(metadata: Metadata) -> dict[MetadataIndex, StoredItem]:
    """Reads the records of any format. In version 1 a tensor has the type and shape of its plan."""
    plans = {
        MetadataIndex(name, chunk.offsets): (about.properties.dtype, tuple(chunk.sizes))
        for name, about in metadata.state_dict_metadata.items()
        if isinstance(about, TensorStorageMetadata)
        for chunk in about.chunks
    }
    items = {}
    for index, fields in metadata.storage_data.items():
        stem, length, *type_and_shape = fields
        items[index] = StoredItem.of(Record(stem, length, *(type_and_shape or plans.get(index, (None, ())))))
    return items
