"""The index of a version of weights: each tensor's type and shape, and the keys that have its boxes."""

import itertools
import json
import math
from dataclasses import dataclass, field
from typing import Any, Self

from .._errors import Error, InvalidError
from ._tensors import NUMPY, TORCH, Box, Local

KEY, FORMAT = "index", 1


@dataclass
class Entry:
    """One tensor."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    boxes: dict[Box, str] = field(default_factory=dict)
    """The key of each box's elements, in C order."""

    def describe(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@dataclass
class Index:
    tensors: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, local: Local, key: str | None) -> None:
        """Adds a tensor, with the box that this rank has stored under a key."""
        self.tensors[name] = Entry(local.kind, local.dtype, local.shape, {local.box: key} if key else {})

    def merge(self, other: "Index") -> list[str]:
        """Adds another rank's tensors. Returns its keys that are not needed, since an earlier rank has stored the same box."""
        spare = []
        for name, theirs in other.tensors.items():
            ours = self.tensors.setdefault(name, Entry(theirs.kind, theirs.dtype, theirs.shape))
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                raise InvalidError(f"{name!r:.200} is {ours.describe()} on one rank, and {theirs.describe()} on another")
            spare += [key for box, key in theirs.boxes.items() if ours.boxes.setdefault(box, key) != key]
        return spare

    def check_whole(self) -> None:
        """Raises unless each element of each tensor is in exactly one box."""
        if not self.tensors:
            raise InvalidError("there are no tensors to publish")
        for name, entry in self.tensors.items():
            if _any_overlap(sorted(entry.boxes)):
                raise InvalidError(f"shards of {name!r:.200} overlap")
            count, needed = sum(box.volume for box in entry.boxes), math.prod(entry.shape)
            if count != needed:
                raise InvalidError(f"the shards of {name!r:.200} have only {count} of its {needed} elements")

    def encode(self) -> bytes:
        tensors = {
            name: {"kind": e.kind, "dtype": e.dtype, "shape": e.shape, "boxes": [[*box, key] for box, key in e.boxes.items()]}
            for name, e in self.tensors.items()
        }
        return json.dumps({"format": FORMAT, "metadata": self.metadata, "tensors": tensors}).encode()

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        try:
            fields = json.loads(encoded)
            if fields["format"] != FORMAT:
                raise Error(f"the weights are of format {fields['format']!r:.20}; upgrade remotedram to open them")
            return cls({name: _entry_of(one) for name, one in fields["tensors"].items()}, dict(fields["metadata"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InvalidError("the version's index is not that of weights") from None


def _entry_of(fields: dict[str, Any]) -> Entry:
    # The kind names a module to import, so it must be one of the two.
    if fields["kind"] not in (NUMPY, TORCH):
        raise ValueError(fields["kind"])
    boxes = {Box(tuple(offsets), tuple(lengths)): key for offsets, lengths, key in fields["boxes"]}
    return Entry(fields["kind"], fields["dtype"], tuple(fields["shape"]), boxes)


def _any_overlap(boxes: list[Box]) -> bool:
    """The boxes are in order, so only those that start within one's rows can overlap it."""
    for number, box in enumerate(boxes):
        for later in itertools.islice(boxes, number + 1, None):
            if later.offsets[0] >= box.offsets[0] + box.lengths[0]:
                break
            if box.overlap(later).volume:
                return True
    return False
