"""Checkpoints in the store that are in PyTorch's own format, as files.

PyTorch writes those through fsspec when a save has only a checkpoint_id. CheckpointWriter has it do so for a save
without collectives, in which each rank has metadata of its own.
"""

from contextlib import suppress
from typing import Any

from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.planner import LoadPlan

from .._errors import ConflictError
from .._info import Entry
from .._saves.place import Place
from .._saves.stamps import METADATA
from .._saves.survey import Found
from ._errors import PartGoneError


def writer_of(place: Place, options: dict[str, Any], *, overwrite: bool) -> FsspecWriter:
    # Its way to sync a file that has no descriptor is to sync all of this host's disks.
    return FsspecWriter(place.url, sync_files=False, overwrite=overwrite, allow_loss=not place.lasting, **options)


def reader_of(place: Place, options: dict[str, Any]) -> FsspecReader:
    # A missing file is an error to this reader, so it needs no guard.
    return FsspecReader(place.url, allow_loss=True, **options)


def check_files(place: Place, reader: FsspecReader, plan: LoadPlan) -> None:
    """Raises if a file that the plan needs is gone or short."""
    ends: dict[str, int] = {}
    for item in plan.items:
        stored = reader.storage_data[item.storage_index]
        ends[stored.relative_path] = max(ends.get(stored.relative_path, 0), stored.offset + stored.length)
    for (name, end), info in zip(ends.items(), place.client.stat_many(place.folder + name for name in ends), strict=True):
        if info is None or info.size < end:
            raise PartGoneError(f"the file {name!r:.200} of {place.url!r:.200} is gone, or is being replaced")


def remove(found: Found) -> None:
    """Deletes the metadata first, so that what is left is never taken for a checkpoint."""
    if found.metadata:
        remove_unchanged(found.place, [Entry(found.place.folder + METADATA, found.metadata), *found.data_files])


def remove_unchanged(place: Place, files: list[Entry]) -> None:
    """Spares a file that a new save has written since it was listed."""
    for file in files:
        assert file.info is not None
        with suppress(ConflictError):
            place.client.delete(file.key, if_generation=file.info.generation)
