"""A secondary tier for vLLM's KV offloading. docs/llm-servers.md shows how to turn it on.

vLLM's scheduler calls the tier, and must not be blocked. So a lookup answers RETRY at first, and the keys that a request asked
for in one step are looked up together in the background. Loads and stores run in the background too, on the rows of vLLM's CPU
tier. Only the scheduler's calls change the tier's state: a background job gets copies of what it needs, and returns a result.
"""

import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm.v1.kv_offload.base import LookupResult, OffloadPolicy, RequestOffloadingContext, get_offload_group_idx
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from ._batches import Run, find_runs, group_keys, look_up, move_runs
from ._cache import BlockCache
from ._options import Options
from ._workers import Kind, Workers, result_of

__all__ = ["RemoteDramTier"]


@dataclass
class _Request:
    # Whether each key is in the cache, as far as this request knows.
    answers: dict[bytes, bool] = field(default_factory=dict)
    # The keys that were asked for in this step and have no answer, in the order of asking.
    waiting: dict[bytes, None] = field(default_factory=dict)
    # The keys that touch was given, in the order of the prompt.
    touched: dict[bytes, None] = field(default_factory=dict)


@dataclass
class _Lookup:
    keys: list[bytes]
    future: Future[set[bytes] | None]


@dataclass
class _Transfer:
    kind: Kind
    request_id: str
    keys: list[bytes]
    future: Future[set[bytes] | None]


class RemoteDramTier(SecondaryTierManager):  # type: ignore[misc]
    """Keeps the chunks of vLLM's CPU tier in a remotedram cluster."""

    def __init__(self, offloading_spec: Any, primary_kv_view: memoryview, tier_type: str, **options: Any) -> None:
        # vLLM mixes its own arguments with the user's options, and which ones it passes depends on its version.
        base_parameters = inspect.signature(SecondaryTierManager.__init__).parameters
        base_arguments = {name: options.pop(name) for name in base_parameters if name in options}
        super().__init__(offloading_spec, primary_kv_view, tier_type, **base_arguments)
        parsed = Options.parse(options)

        assert primary_kv_view.strides is not None
        self._timeout = parsed.timeout
        self._row_size = primary_kv_view.strides[0]
        self._cache = _open_cache(parsed, offloading_spec, self._row_size)
        self._memory = primary_kv_view.cast("B")
        self._cache.register(self._memory)
        self._workers = Workers()

        self._requests: defaultdict[str, _Request] = defaultdict(_Request)
        self._lookups: dict[str, _Lookup] = {}  # by request ID
        self._transfers: dict[int, _Transfer] = {}  # by job ID

    def on_new_request(self, req_context: Any) -> Any:
        # vLLM then also offers the chunks that it had itself. That marks them as used, and restores any that the cluster has lost.
        return RequestOffloadingContext(policy=OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        self._forget(req_context.req_id)
        self._requests.pop(req_context.req_id, None)

    def touch(self, keys: Collection[bytes], req_context: Any) -> None:
        """Notes the order of a request's keys. Its loads and stores mark them as used."""
        self._requests[req_context.req_id].touched.update(dict.fromkeys(keys))

    def lookup(self, key: bytes, req_context: Any) -> Any:
        request = self._requests[req_context.req_id]
        if key in request.answers:
            return LookupResult.HIT if request.answers[key] else LookupResult.MISS
        if req_context.req_id not in self._lookups:
            request.waiting[key] = None
        return LookupResult.RETRY

    def on_schedule_end(self, context: Any) -> None:
        # A preempted request is looked up again. By then, the cache may have the chunks that it missed at first.
        for request_id in context.preempted_req_ids:
            self._forget(request_id)
        for request_id, request in self._requests.items():
            if request.waiting:
                self._start_lookup(request_id, request)

    def submit_load(self, job_metadata: Any) -> None:
        self._start_transfer("load", self._cache.load, job_metadata)

    def submit_store(self, job_metadata: Any) -> None:
        self._start_transfer("store", self._cache.store, job_metadata)

    def get_finished_jobs(self) -> list[Any]:
        # vLLM calls this before a step's first lookup. Taking the answers here keeps them the same throughout a scan.
        self._collect_lookups()
        finished = [job_id for job_id, transfer in self._transfers.items() if transfer.future.done()]
        return [self._finish_transfer(job_id) for job_id in finished]

    def has_pending_work(self) -> bool:
        return bool(self._transfers or self._lookups)

    def drain_jobs(self) -> None:
        """Fails the transfers that have not started, and waits for the others."""
        for transfer in self._transfers.values():
            transfer.future.cancel()
        for transfer in self._transfers.values():
            result_of(transfer.future)

    def shutdown(self) -> None:
        self._workers.close()
        self._cache.close()
        # vLLM unmaps the memory next, which Python refuses while a view of it exists.
        self._memory.release()

    def _forget(self, request_id: str) -> None:
        """Drops the answers of a request, and any that are on their way."""
        lookup = self._lookups.pop(request_id, None)
        if lookup is not None:
            lookup.future.cancel()
        if request_id in self._requests:
            self._requests[request_id] = _Request(touched=self._requests[request_id].touched)

    def _start_lookup(self, request_id: str, request: _Request) -> None:
        keys = list(request.waiting)
        request.waiting.clear()
        job = partial(look_up, self._cache, keys, time.monotonic() + self._timeout)
        self._lookups[request_id] = _Lookup(keys, self._workers.submit("lookup", job))

    def _collect_lookups(self) -> None:
        finished = [request_id for request_id, lookup in self._lookups.items() if lookup.future.done()]
        for request_id in finished:
            lookup = self._lookups.pop(request_id)
            present = result_of(lookup.future) or set()
            self._requests[request_id].answers.update({key: key in present for key in lookup.keys})

    def _start_transfer(self, kind: Kind, move: Callable[..., int], job: Any) -> None:
        # Older versions of vLLM call a chunk a block.
        row_numbers = job.chunk_ids if hasattr(job, "chunk_ids") else job.block_ids
        rows = {key: int(row) for key, row in zip(job.keys, row_numbers, strict=True)}
        prompt = self._keys_in_order(job.req_context)
        future = self._workers.submit(kind, partial(self._move_rows, move, rows, prompt))
        self._transfers[job.job_id] = _Transfer(kind, job.req_context.req_id, list(rows), future)

    def _keys_in_order(self, req_context: Any) -> list[bytes]:
        """Returns the keys of a request from its first token on, as far as vLLM has shown them."""
        # Newer versions of vLLM record positions instead of calling touch. They have no public way to list the keys.
        positions = getattr(req_context, "_offload_key_positions", None)
        if positions:
            return sorted(positions, key=positions.get)
        request = self._requests.get(req_context.req_id)
        return list(request.touched) if request else []

    def _move_rows(self, move: Callable[..., int], rows: dict[bytes, int], prompt: list[bytes]) -> set[bytes]:
        size = self._row_size
        buffers = {key: self._memory[row * size : (row + 1) * size] for key, row in rows.items()}
        try:
            return move_runs(move, _runs_of(rows, prompt), buffers, self._timeout)
        finally:
            # A logged traceback would keep these views alive, and vLLM could then not unmap its memory.
            for buffer in buffers.values():
                buffer.release()

    def _finish_transfer(self, job_id: int) -> Any:
        transfer = self._transfers.pop(job_id)
        moved = result_of(transfer.future) or set()
        failed = [key for key in transfer.keys if key not in moved]
        if not failed or transfer.kind == "store":
            return JobResult(job_id=job_id, success=not failed)

        # If lookup still answered HIT for these keys, vLLM would try to load them forever.
        if transfer.request_id in self._requests:
            self._requests[transfer.request_id].answers.update(dict.fromkeys(failed, False))
        result = JobResult(job_id=job_id, success=False)
        result.successful_keys = moved  # Older versions have no such field, and discard the whole load.
        return result


def _open_cache(options: Options, spec: Any, row_size: int) -> BlockCache:
    config = spec.config
    # vLLM's file tier has to tell the same caches apart, so its description is reused. The other fields are missing from it.
    mapper = FileMapper.from_offloading_spec("", spec, config.cache.blocks_per_chunk)
    layout = {
        "files": mapper.get_run_config(),
        "kv_cache_layout": getattr(config, "kv_cache_layout", None),
        "replicated_layout": getattr(spec, "replicated_layout", False),
        "row_size": row_size,
    }
    # A row holds the data of every rank, so the namespace has no rank.
    return options.open_cache("vllm", layout, model=config.model.name, dtype=config.model.dtype, block_size=config.cache.tokens_per_hash)


def _runs_of(keys: Collection[bytes], prompt: list[bytes]) -> Iterator[Run[bytes]]:
    """Splits a job's keys, which come in any order, into runs. Each layer group is a chain of its own."""
    for chain in group_keys(prompt, get_offload_group_idx):
        yield from find_runs(chain, keys)
    known = set(prompt)
    unknown = [key for key in keys if key not in known]
    for group in group_keys(unknown, get_offload_group_idx):
        yield Run([], group)
