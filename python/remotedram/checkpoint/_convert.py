"""Copies checkpoints between the store and PyTorch's folders, an item at a time, with no model and no process group."""

import dataclasses
import io
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter

from .._errors import InvalidError
from .._saves.place import Location, is_url
from .._saves.stamps import METADATA
from .._saves.survey import examine
from ._errors import CheckpointExistsError
from ._load import Load
from ._reader import CheckpointReader
from ._writer import CheckpointWriter

# PyTorch's writer keeps a file's tensors in memory until that is complete.
_FILE_BYTES = 1 << 30


def export_checkpoint(url: Location, folder: Location, **options: Any) -> None:
    """Writes a checkpoint to a local folder that has none, for PyTorch's own FileSystemReader."""
    if os.path.exists(os.path.join(_local(folder), METADATA)):
        raise CheckpointExistsError(f"there is a checkpoint in {os.fspath(folder)!r:.200} already")
    reader = CheckpointReader(url, **options)
    (found,) = examine([reader._place])
    if found.is_files and not found.metadata:
        raise InvalidError(f"{found.place.url!r:.200} was saved without collectives, as files; copy those with `rdram cp -r`")
    _copy(reader, FileSystemWriter(folder, overwrite=False))


def import_checkpoint(folder: Location, url: Location, **options: Any) -> None:
    """Stores a checkpoint that PyTorch's own FileSystemWriter has written. options are CheckpointWriter's."""
    _copy(FileSystemReader(_local(folder)), CheckpointWriter(url, **options))


def _local(folder: Location) -> Location:
    if is_url(folder):
        raise InvalidError(f"{os.fspath(folder)!r:.200} is a URL, where a local folder belongs")
    return folder


def _copy(reader: StorageReader, writer: StorageWriter) -> None:
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, True)
    source = _Source(reader)
    reader.prepare_local_plan(LoadPlan([]))
    try:
        writer.set_up_storage_writer(True)
        # Each file is planned as if a rank of its own wrote it.
        plans = writer.prepare_global_plan([writer.prepare_local_plan(SavePlan(items)) for items in _files_of(metadata)])
        results = [writer.write_data(plan, source).wait() for plan in plans]
        writer.finish(dataclasses.replace(metadata), results)
    finally:
        reader.read_data(LoadPlan([]), DefaultLoadPlanner())  # which ends the load


def _files_of(metadata: Metadata) -> Iterator[list[WriteItem]]:
    items: list[WriteItem] = []
    size = 0
    for item in _items_of(metadata):
        items.append(item)
        if item.tensor_data:
            size += math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
        if size >= _FILE_BYTES:
            yield items
            items, size = [], 0
    yield items


def _items_of(metadata: Metadata) -> Iterator[WriteItem]:
    for name, about in metadata.state_dict_metadata.items():
        if not isinstance(about, TensorStorageMetadata):
            yield WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
            continue
        for number, chunk in enumerate(about.chunks):
            data = TensorWriteData(chunk, about.properties, about.size)
            yield WriteItem(MetadataIndex(name, chunk.offsets, number), WriteItemType.SHARD, tensor_data=data)


class _Source(DefaultSavePlanner):
    """Resolves each item by reading it, with the type and class that it was saved with."""

    def __init__(self, reader: StorageReader) -> None:
        super().__init__()
        self._reader = reader

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        index, is_bytes = write_item.index, write_item.type == WriteItemType.BYTE_IO
        source = self._reader._source if isinstance(self._reader, CheckpointReader) else self._reader
        if isinstance(source, Load):
            return source.read_bytes(index) if is_bytes else source.read_tensor(index)
        # With no lengths, PyTorch's reader cuts nothing off.
        whole, kind = torch.Size(), LoadItemType.BYTE_IO if is_bytes else LoadItemType.TENSOR
        catcher = _Catcher()
        source.read_data(LoadPlan([ReadItem(kind, index, whole, index, whole, whole)]), catcher).wait()
        return catcher.item


class _AnySize:
    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = object.__hash__


class _Catcher(DefaultLoadPlanner):
    """Stands in for the tensor that PyTorch's reader copies into, and keeps what it is given."""

    item: torch.Tensor | io.BytesIO

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.item = value

    def resolve_tensor(self, read_item: ReadItem) -> Any:
        return self

    def detach(self) -> "_Catcher":
        return self

    def size(self) -> _AnySize:
        return _AnySize()

    def copy_(self, tensor: torch.Tensor) -> None:
        self.item = tensor
