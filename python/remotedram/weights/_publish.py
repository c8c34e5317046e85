import operator
from collections.abc import Mapping, Sequence
from typing import Any

from .. import versions
from .._client import Client
from .._errors import InvalidError
from .._tensor_batches import is_full, registered
from .._tensors import DeviceBuffer
from .._types import Key, Seconds
from . import _index
from ._index import Index
from ._ranks import Meeting, Part
from ._tensors import local_of, memory_of


def publish(
    client: Client,
    name: Key,
    tensors: Mapping[str, Any],
    *,
    keep: int | None = None,
    tags: str | Sequence[str] = (),
    metadata: Mapping[str, str] | None = None,
    rank: int = 0,
    ranks: int = 1,
    step: int | str | None = None,
    timeout: Seconds = 600,
) -> int:
    """Makes these tensors the next version of a name, and returns its number. They appear together, or not at all.

    A tensor is a NumPy array, a PyTorch tensor or DTensor, or a Shard. It must not change during the call. keep and tags are
    as in a transaction's commit, and metadata is text to keep with the tensors. It raises ConflictError if another version is
    published meanwhile.

    With several ranks, each calls this with its own tensors or shards, its rank, and the same ranks and step. The step keeps
    the calls of different versions apart. If ranks of an earlier attempt may still be running, make it name the attempt too.
    Each call returns once the version is there, or raises if any rank fails, or is still missing
    after timeout. keep, tags and metadata are those of rank 0.
    """
    if not isinstance(client, Client):
        raise TypeError(f"client must be a blocking Client, not {type(client).__name__}")
    rank, ranks = operator.index(rank), operator.index(ranks)
    if not 0 <= rank < ranks:
        raise InvalidError(f"rank {rank} is not one of {ranks} ranks")
    if ranks > 1 and step is None:
        raise InvalidError("several ranks need a step, so that no version mixes the calls of two")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping, such as a state dict, not {type(tensors).__name__}")
    meeting = Meeting(client, name, ranks, step if isinstance(step, str) else str(operator.index(step or 0)), timeout)
    if rank > 0:
        return meeting.attend(rank, lambda transaction: _stage(transaction, tensors, rank).encode())

    with versions.begin(client, name) as transaction, meeting.convene(transaction):
        transaction.delete_prefix("")
        index = _stage(transaction, tensors, 0)
        index.metadata = _checked(metadata or {})
        for part in meeting.parts():
            _merge(transaction, index, part)
        index.check_whole()
        transaction.put(_index.KEY, index.encode())
        return transaction.commit(keep=keep, tags=tags)


def _checked(metadata: Mapping[str, str]) -> dict[str, str]:
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("metadata must map str to str")
    return dict(metadata)


def _stage(transaction: versions.Transaction, tensors: Mapping[str, Any], rank: int) -> Index:
    """Stores one rank's elements, a batch at a time, and returns their index."""
    index, size = Index(), 0
    batch: dict[str, DeviceBuffer] = {}
    for number, (name, value) in enumerate(tensors.items()):
        local = local_of(name, value)
        key = f"boxes/{rank}/{number}" if local.box.volume and not local.is_copy else None
        index.add(name, local, key)
        if key:
            batch[key] = memory_of(local.tensor)
            size += batch[key].size
        if is_full(len(batch), size):
            _put(transaction, batch)
            batch, size = {}, 0
    _put(transaction, batch)
    return index


def _put(transaction: versions.Transaction, batch: dict[str, DeviceBuffer]) -> None:
    with registered(transaction, batch.values()):
        transaction.put_many(batch)


def _merge(transaction: versions.Transaction, index: Index, part: Part) -> None:
    transaction.merge(part.changes)
    transaction.delete_many(index.merge(Index.decode(part.tensors)))
