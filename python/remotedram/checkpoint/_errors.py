"""Errors that are remotedram's, and also of the type that PyTorch's own writer or reader raises."""

from .._errors import DataLostError, Error, NotFoundError


class NoCheckpointError(NotFoundError, FileNotFoundError):
    pass


class PartGoneError(DataLostError, FileNotFoundError):
    pass


class CheckpointExistsError(Error, FileExistsError, RuntimeError):
    pass


class ShapeError(Error, AssertionError):
    pass
