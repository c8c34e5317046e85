"""A key-value store in remote DRAM.

The modules ``zarr``, ``checkpoint``, ``fsspec`` and ``collective`` are apart, so that only their users need zarr, PyTorch, fsspec and NumPy.
``kvcache``, ``versions`` and ``weights`` come with the package, and import none of those until they are used.
"""

from . import kvcache, versions, weights
from ._async_client import AsyncClient
from ._client import Client
from ._credentials import Credentials
from ._errors import (
    ClosedError,
    ConflictError,
    DataLostError,
    DeadlineError,
    DeniedError,
    Error,
    ForkError,
    FullError,
    InvalidError,
    NotFoundError,
    OutcomeUnknownError,
    OutOfRangeError,
    ShortBufferError,
    TooLargeError,
    UnavailableError,
)
from ._info import Entry, Info
from ._node import LocalNode
from ._tensors import DeviceBuffer
from ._tensorstore import tensorstore_spec

__all__ = [
    "AsyncClient",
    "Client",
    "ClosedError",
    "ConflictError",
    "Credentials",
    "DataLostError",
    "DeadlineError",
    "DeniedError",
    "DeviceBuffer",
    "Entry",
    "Error",
    "ForkError",
    "FullError",
    "Info",
    "InvalidError",
    "LocalNode",
    "NotFoundError",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "ShortBufferError",
    "TooLargeError",
    "UnavailableError",
    "kvcache",
    "tensorstore_spec",
    "versions",
    "weights",
]
