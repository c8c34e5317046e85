"""Helpers for a folder of checkpoints, such as rdram://node1:7400/run7. Call them on one rank."""

import math
import operator
import time
from contextlib import suppress
from typing import Any

from .._arguments import milliseconds
from .._errors import ConflictError, Error, InvalidError
from .._info import Entry
from .._saves.place import Location, Place
from .._saves.stamps import METADATA
from .._saves.survey import Found, data_files, examine, survey
from .._types import Seconds
from . import _files


def _in_order(found: list[Found]) -> list[Found]:
    return sorted((one for one in found if one.saved_ns is not None), key=lambda one: (one.saved_ns or 0, one.place.folder))


def list_checkpoints(folder: Location, **options: Any) -> list[str]:
    """Returns the URLs of the complete checkpoints in a folder, from the oldest to the newest."""
    return [one.place.url for one in _in_order(survey(Place.at(folder, options)))]


def latest(folder: Location, **options: Any) -> str | None:
    """Returns the URL of the newest complete checkpoint, or None. It raises Error if another may be newer."""
    found = survey(Place.at(folder, options))
    newest = next(reversed(_in_order(found)), None)
    for other in found:
        if other is not newest and other.may_be_newer_than(newest):
            raise Error(
                f"{other.place.url!r:.200} may be the newest checkpoint, but is not known to be complete: it was uploaded, "
                "or saved without collectives or by an earlier release; load a checkpoint by its URL"
            )
    return newest.place.url if newest else None


def keep_last(folder: Location, count: int, **options: Any) -> list[str]:
    """Deletes all complete checkpoints but the last count, and returns their URLs.

    It spares one that is being saved again. If CheckpointWriter has saved one that is being loaded, its data goes after that load.
    """
    if operator.index(count) < 1:
        raise InvalidError(f"count {count} would keep no checkpoint")
    found = survey(Place.at(folder, options))
    deleted = []
    for old in _in_order(found)[:-count]:
        if old.head.pending:
            continue
        with suppress(ConflictError):
            if old.head.saved:
                old.place.replace_head(old.head, None, None)
                old.place.sweep()
            if old.files_saved_ns is not None:
                _files.remove(old)
            deleted.append(old.place.url)
    # A load that was killed has left the data of a deleted checkpoint.
    for other in found:
        if other.head.generation is None:
            other.place.sweep()
    return deleted


def clear_unfinished(folder: Location, *, older_than: Seconds = 0, **options: Any) -> list[str]:
    """Deletes what unfinished saves have left in a folder or a checkpoint, and returns the URLs at which it found any.

    A save that is still running, and began more than older_than seconds ago, then fails.
    """
    age_ns, root = milliseconds(older_than, "older_than") * 10**6, Place.at(folder, options)
    cutoff_ns = time.time_ns() - age_ns if age_ns else math.inf
    return [found.place.url for found in [*examine([root]), *survey(root)] if _clear(found, cutoff_ns)]


def _clear(found: Found, cutoff_ns: float) -> bool:
    """Ends a save that began before the cutoff, and reports whether anything was left of one."""
    place, head, cleared = found.place, found.head, False
    if head.pending and head.pending.began_ns < cutoff_ns:
        with suppress(ConflictError):
            place.replace_head(head, head.saved, None)
            cleared = True
    # Data files with no metadata of any kind are from a save by checkpoint_id that has not finished.
    files = data_files(place)
    if files and not _has_metadata(found) and all(_was_saved_before(entry, cutoff_ns) for entry in files):
        _files.remove_unchanged(place, files)
        cleared = True
    return bool(place.sweep()) or cleared


def _has_metadata(found: Found) -> bool:
    """Whether the folder has the metadata of all ranks, or that of any one."""
    if found.metadata:
        return True
    entries = found.place.client.list(found.place.folder + "__", delimiter="/")
    return any(entry.key.endswith(METADATA) for entry in entries)


def _was_saved_before(file: Entry, cutoff_ns: float) -> bool:
    """A file with no stamp was not written by a save."""
    return bool(file.info and file.info.meta and (file.info.modified or 0) * 1e9 < cutoff_ns)
