"""Helpers for a folder of checkpoints, such as rdram://node1:7400/run7. Call them on one rank."""

import operator
import time
from contextlib import suppress
from typing import Any

from .._batch import milliseconds
from .._errors import ConflictError, InvalidError
from .._types import Seconds
from ._place import Head, Location, Place


def _in_order(folder: Place) -> list[tuple[Place, Head]]:
    saved = {(head.saved.began_ns, place.folder): (place, head) for place, head in folder.children() if head.saved}
    return [saved[order] for order in sorted(saved)]


def list_checkpoints(folder: Location, **options: Any) -> list[str]:
    """Returns the URLs of the complete checkpoints in a folder, in the order in which their saves began."""
    return [place.url for place, _ in _in_order(Place.at(folder, options))]


def latest(folder: Location, **options: Any) -> str | None:
    """Returns the URL of the last complete checkpoint, or None."""
    return next(reversed(list_checkpoints(folder, **options)), None)


def keep_last(folder: Location, count: int, **options: Any) -> list[str]:
    """Deletes all complete checkpoints but the last count, and returns their URLs. It spares one that is being saved again."""
    if operator.index(count) < 1:
        raise InvalidError(f"count {count} would keep no checkpoint")
    deleted = []
    for place, head in _in_order(Place.at(folder, options))[:-count]:
        with suppress(ConflictError):
            if not head.pending:
                place.replace_head(head, None, None)
                place.sweep()
                deleted.append(place.url)
    return deleted


def clear_unfinished(folder: Location, *, older_than: Seconds = 0, **options: Any) -> list[str]:
    """Deletes what unfinished saves have left in a folder or a checkpoint, and returns the URLs at which it found any.

    A save that is still running, and began more than older_than seconds ago, then fails with ConflictError.
    """
    age_ns, root = milliseconds(older_than, "older_than") * 10**6, Place.at(folder, options)
    cleared = []
    for place, head in [(root, root.read_head()), *root.children()]:
        ended = False
        if head.pending and (not age_ns or head.pending.began_ns + age_ns < time.time_ns()):
            with suppress(ConflictError):
                place.replace_head(head, head.saved, None)
                ended = True
        if place.sweep() or ended:
            cleared.append(place.url)
    return cleared
