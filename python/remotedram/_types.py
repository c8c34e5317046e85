from dataclasses import dataclass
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


@dataclass(frozen=True, slots=True)
class Info:
    """Describes one stored value."""

    size: int
    """The length of the whole value, whatever range was read."""
    generation: bytes
    """Names the write that stored it: 16 opaque bytes that are never used again."""
    meta: bytes
    expires: float | None = None
    """When its TTL ends, as time.time() on its node would say. None if it never does."""
    pinned: bool = False


@dataclass(frozen=True, slots=True)
class Entry:
    """One result of a listing."""

    key: str
    """Bytes that are not UTF-8 come as surrogates, as in file names, and may be passed back."""
    info: Info | None
    """None if key is no key, but the start of some, through the delimiter."""
