"""Helpers for a folder of checkpoints, such as rdram://node1:7400/run7. Call them on one rank."""

import math
import operator
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import versions
from .._arguments import milliseconds
from .._errors import ConflictError, Error, InvalidError
from .._info import Entry
from .._saves.place import HEAD, Location, Place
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
    root = Place.at(folder, options)
    found, being_saved = survey(root), {one.name for one in versions.transactions(root.client, root.folder)}
    deleted = []
    for old in _in_order(found)[:-count]:
        if old.place.name in being_saved:
            continue
        with suppress(ConflictError):
            if old.head.info and old.head.saved:
                old.place.client.delete(old.place.name, if_generation=old.head.info.generation)
                old.place.remove_plain_data()
            if old.files_saved_ns is not None:
                _files.remove(old)
            deleted.append(old.place.url)
    return deleted


def clear_unfinished(folder: Location, *, older_than: Seconds = 0, **options: Any) -> list[str]:
    """Deletes what unfinished saves have left in a folder or a checkpoint, and returns the URLs at which it found any.

    A save that is still running, and began more than older_than seconds ago, then fails.
    """
    age_ns, root = milliseconds(older_than, "older_than") * 10**6, Place.at(folder, options)
    cutoff_ns = time.time_ns() - age_ns if age_ns else math.inf
    cleared = {
        *_abort_saves(root, cutoff_ns),
        *(found.place.url for found in [*examine([root]), *survey(root)] if _clear(found, cutoff_ns)),
    }
    return sorted(cleared)


def _abort_saves(root: Place, cutoff_ns: float) -> Iterator[str]:
    """Ends the transactions that began before the cutoff, and yields their URLs. The nodes would end those of a killed job too."""
    for one in versions.transactions(root.client, root.folder):
        place = Place(root.client, one.name.removesuffix(HEAD))
        is_in_root = re.fullmatch(r"([^/]*/)?", place.folder[len(root.folder) :])
        if place.name == one.name and is_in_root and one.began * 1e9 < cutoff_ns:
            versions.abort(root.client, one.name, one.id)
            yield place.url


def _clear(found: Found, cutoff_ns: float) -> bool:
    """Deletes the keys of unfinished saves that are in PyTorch's format, or in format 1 or 2. Reports whether there were any."""
    place, head, cleared = found.place, found.head, False
    if head.info and not head.saved:
        with suppress(ConflictError):
            place.client.delete(place.name, if_generation=head.info.generation)
            cleared = True
    # Data files with no metadata of any kind are from a save by checkpoint_id that has not finished.
    files = data_files(place)
    if files and not _has_metadata(found) and all(_was_saved_before(entry, cutoff_ns) for entry in files):
        _files.remove_unchanged(place, files)
        cleared = True
    return place.remove_plain_data() or cleared


def _has_metadata(found: Found) -> bool:
    """Whether the folder has the metadata of all ranks, or that of any one."""
    if found.metadata:
        return True
    entries = found.place.client.list(found.place.folder + "__", delimiter="/")
    return any(entry.key.endswith(METADATA) for entry in entries)


def _was_saved_before(file: Entry, cutoff_ns: float) -> bool:
    """A file with no stamp was not written by a save."""
    return bool(file.info and file.info.meta and (file.info.modified or 0) * 1e9 < cutoff_ns)
