"""Copies weights from and to files, with the package safetensors."""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from .._client import Client
from .._errors import InvalidError
from .._types import Key
from ._load import load
from ._publish import publish
from ._tensors import TORCH, kind_of

_Path = str | os.PathLike[str]


class _FileTensors(Mapping[str, Any]):
    """The tensors of some open files. Each is read when it is asked for, so that they need not all fit in memory."""

    def __init__(self) -> None:
        self._files: dict[str, Any] = {}

    def add(self, file: Any) -> None:
        for name in file.offset_keys():
            if self._files.setdefault(name, file) is not file:
                raise InvalidError(f"two files have a tensor {name!r:.200}")

    def __getitem__(self, name: str) -> Any:
        return self._files[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def import_safetensors(
    client: Client,
    name: Key,
    path: _Path,
    *,
    framework: Literal["pt", "numpy"] = "pt",
    keep: int | None = None,
    tags: str | Sequence[str] = (),
) -> int:
    """Publishes the tensors and the metadata of a file, or of all the .safetensors files in a folder. Returns the version's number.

    framework says whether a load is to return PyTorch's tensors or NumPy's arrays. keep and tags are as for publish.
    """
    safetensors, path = importlib.import_module("safetensors"), Path(path).expanduser()
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not paths:
        raise InvalidError(f"{str(path)!r:.200} has no .safetensors file")
    tensors = _FileTensors()
    metadata: dict[str, str] = {}
    with ExitStack() as files:
        for one in paths:
            try:
                file = files.enter_context(safetensors.safe_open(one, framework))
            except safetensors.SafetensorError as error:
                raise InvalidError(f"{str(one)!r:.200} is no safetensors file: {error}") from None
            tensors.add(file)
            metadata |= file.metadata() or {}
        return publish(client, name, tensors, keep=keep, tags=tags, metadata=metadata)


def export_safetensors(client: Client, name: Key, path: _Path, version: int | str | None = None) -> int:
    """Writes a version's tensors and metadata to a file, which is replaced only once it is complete. Returns the version's number.

    All tensors are in this process's memory meanwhile.
    """
    path = Path(path).expanduser().resolve()
    weights = load(client, name, version=version)
    kinds = set(map(kind_of, weights.values()))
    if len(kinds) > 1:
        from_numpy = importlib.import_module(TORCH).as_tensor
        weights.update({key: from_numpy(tensor) for key, tensor in weights.items()})
    library = importlib.import_module("safetensors.torch" if TORCH in kinds else "safetensors.numpy")
    temporary = path.with_name(f".rdram-{os.urandom(8).hex()}")
    try:
        library.save_file(dict(weights), temporary, weights.metadata or None)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return weights.version
