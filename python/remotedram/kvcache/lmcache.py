"""A native plugin for the second level of LMCache's multiprocess server. docs/llm-servers.md shows how to turn it on.

LMCache submits batches from its store and prefetch threads, which must not block. A third thread polls a descriptor and collects
the completions. LMCache checks only the names of the methods, so this module imports nothing from it.
"""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from .._errors import InvalidError
from ._batches import Run, group_keys, look_up, move_runs
from ._history import History
from ._options import Options
from ._workers import Kind, Workers, result_of

__all__ = ["RemoteDramConnector"]

# A key is model@rank@group@hash, and may end in @salt.
_KEY = re.compile(r"([^@]*@[0-9a-f]+@[0-9a-f]+@)([0-9a-f]+)(@.*)?")


class _Completion(NamedTuple):
    batch_id: int
    ok: bool
    error: str
    results: list[bool]


class RemoteDramConnector:
    """Keeps LMCache's chunks in a remotedram cluster."""

    def __init__(self, **options: Any) -> None:
        parsed = Options.parse(options)
        if not parsed.namespace:
            raise InvalidError(
                'remotedram needs a "namespace" in adapter_params, such as "bf16-tp2-chunk256": '
                "LMCache does not tell a plugin the dtype, the layout or the parallel sizes"
            )
        self._timeout = parsed.timeout
        self._cache = parsed.open_cache("lmcache", {})
        self._history = History()
        self._workers = Workers()

        # The lock guards the fields below it. The descriptor is readable exactly while there are completions.
        self._lock = threading.Lock()
        self._batch_ids = itertools.count(1)
        self._completions: list[_Completion] = []
        self._descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._closed = False

    def event_fd(self) -> int:
        return self._descriptor

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        keys = list(keys)
        return self._submit("lookup", keys, partial(self._look_up, keys, time.monotonic() + self._timeout))

    def submit_batch_get(self, keys: Sequence[str], views: Sequence[memoryview]) -> int:
        keys = list(keys)
        return self._submit("load", keys, partial(self._move_chunks, self._cache.load, keys, list(views)))

    def submit_batch_set(self, keys: Sequence[str], views: Sequence[memoryview]) -> int:
        keys = list(keys)
        return self._submit("store", keys, partial(self._move_chunks, self._cache.store, keys, list(views)))

    def drain_completions(self) -> list[_Completion]:
        """Returns the batches that have finished since the last call. Nothing touches their buffers any more."""
        with self._lock:
            completions = self._completions
            self._completions = []
            if completions and not self._closed:
                os.eventfd_read(self._descriptor)
        return completions

    def close(self) -> None:
        """Fails the batches that have not started, and waits for the others."""
        self._workers.close()
        self._cache.close()
        with self._lock:
            if not self._closed:
                self._closed = True
                os.close(self._descriptor)

    def _submit(self, kind: Kind, keys: list[str], job: Callable[[], set[str]]) -> int:
        with self._lock:
            batch_id = next(self._batch_ids)
        future = self._workers.submit(kind, job)
        future.add_done_callback(partial(self._complete, batch_id, kind, keys))
        return batch_id

    def _complete(self, batch_id: int, kind: Kind, keys: list[str], future: Future[set[str] | None]) -> None:
        succeeded = result_of(future) or set()
        results = [key in succeeded for key in keys]
        # LMCache reads a lookup's results only if it is ok. For a load, older versions read nothing but ok.
        ok = kind == "lookup" or all(results)
        error = "" if ok else f"remotedram could not {kind} {results.count(False)} of {len(keys)} chunks"
        with self._lock:
            self._completions.append(_Completion(batch_id, ok, error, results))
            if not self._closed:
                os.eventfd_write(self._descriptor, 1)

    def _look_up(self, keys: list[str], deadline: float) -> set[str]:
        """Returns the keys that are present. A sliding-window group needs only its last chunks, so a miss ends nothing."""
        for chain in group_keys(keys, _chain_of):
            self._history.record(_parse(key).chunk for key in chain)
        return look_up(self._cache, keys, deadline)

    def _move_chunks(self, move: Callable[..., int], keys: list[str], views: list[memoryview]) -> set[str]:
        buffers = dict(zip(keys, views, strict=True))
        if len(buffers) < len(keys) and move == self._cache.load:
            raise InvalidError("a load names a key twice")
        return move_runs(move, self._runs_of(list(buffers)), buffers, self._timeout)

    def _runs_of(self, keys: list[str]) -> Iterator[Run[str]]:
        """Splits a batch, which may mix prompts, ranks and groups, by the order that earlier lookups showed."""
        for chain in group_keys(keys, _chain_of):
            parts = [_parse(key) for key in chain]
            breaks = [i for i in range(1, len(chain)) if not self._history.may_follow(parts[i].chunk, parts[i - 1].chunk)]
            for start, end in itertools.pairwise([0, *breaks, len(chain)]):
                head, first_chunk, tail = parts[start]
                after = [head + chunk + tail for chunk in self._history.before(first_chunk)]
                yield Run(after, chain[start:end])


class _KeyParts(NamedTuple):
    head: str
    chunk: str
    tail: str


def _parse(key: str) -> _KeyParts:
    """Splits a key around its chunk's hash. A key of another form is a chain of its own, which is slower but still correct."""
    match = _KEY.fullmatch(key)
    if match is None:
        return _KeyParts(key, "", "")
    return _KeyParts(*match.groups(""))


def _chain_of(key: str) -> tuple[str, str]:
    head, _, tail = _parse(key)
    return head, tail
