"""Operations on their way to the library, and their results."""

from collections.abc import Iterable
from typing import Self

from . import _core, _memory
from ._arguments import Options, Write
from ._constants import OK, OUTCOME_UNKNOWN, Verb
from ._errors import error_of_op
from ._info import Info
from ._types import Key

_core.set_locator(_memory.locate)


class Batch(_core.Ops):
    """The ops of one call of the library. Leaving its ``with`` block closes it."""

    __slots__ = ("keys", "verb")

    def __init__(self, verb: Verb, keys: Iterable[Key]) -> None:
        self.verb, self.keys = verb, tuple(keys)
        super().__init__(verb, self.keys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def indexes(self) -> range:
        return range(len(self.keys))

    def set_all_options(self, options: Options) -> None:
        if any(options):
            for i in self.indexes:
                self.set_options(i, options)

    def set_write(self, write: Write) -> None:
        self.set_all_options(write.options())
        if write.meta:
            for i in self.indexes:
                self.set_meta(i, write.meta)

    def found(self, i: int) -> Info:
        """Describes the value that a read has found."""
        info = self.info(i)
        assert info is not None
        return info

    def check(self, i: int, allowed: int = OK) -> bool:
        """Reports whether an op succeeded, and raises if it failed in another way than allowed."""
        status = self.status(i)
        if status in (OK, allowed):
            return status == OK
        # No other error may hide that a write could still be applied.
        i = next((other for other in self.indexes if self.status(other) == OUTCOME_UNKNOWN), i)
        raise error_of_op(self.verb, self.keys[i], self.status(i), self.reason(i), self.info(i))

    def check_all(self) -> None:
        for i in self.indexes:
            self.check(i)
