"""The types of arguments."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

Key: TypeAlias = str | bytes
Seconds: TypeAlias = float | timedelta

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Exporter

    from ._tensors import DeviceBuffer

    class _Tensor(Protocol):
        def __dlpack_device__(self) -> Any: ...

    class _Array(Protocol):
        """NumPy's arrays, which are typed as buffers only from Python 3.12."""

        @property
        def __array_interface__(self) -> Any: ...

    Buffer: TypeAlias = _Exporter | _Array | _Tensor | DeviceBuffer
else:
    Buffer = Any
