"""Finds the runs of bytes that make up a box of a tensor in C order."""

import itertools
import math
from collections.abc import Iterator, Sequence


def _run_axis(shape: Sequence[int], lengths: Sequence[int]) -> int:
    """Returns the first axis from which on a box's elements follow each other."""
    return max((axis for axis in range(len(shape)) if lengths[axis] != shape[axis]), default=0)


def run_length(shape: Sequence[int], lengths: Sequence[int]) -> int:
    return math.prod(lengths[_run_axis(shape, lengths) :])


def run_starts(shape: Sequence[int], offsets: Sequence[int], lengths: Sequence[int]) -> Iterator[int]:
    axis = _run_axis(shape, lengths)
    strides = [math.prod(shape[after:]) for after in range(1, len(shape) + 1)]
    first = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    for index in itertools.product(*map(range, lengths[:axis])):
        yield first + sum(step * stride for step, stride in zip(index, strides, strict=False))


def widen(
    shape: Sequence[int], offsets: Sequence[int], lengths: Sequence[int], itemsize: int, shortest: int
) -> tuple[list[int], list[int]]:
    """Returns a box around the given one whose runs have at least `shortest` bytes, or are one."""
    offsets, lengths = list(offsets), list(lengths)
    while math.prod(lengths[: (axis := _run_axis(shape, lengths))]) > 1 and run_length(shape, lengths) * itemsize < shortest:
        offsets[axis], lengths[axis] = 0, shape[axis]
    return offsets, lengths
