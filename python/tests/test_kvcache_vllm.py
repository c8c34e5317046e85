"""Drives the vLLM tier as vLLM's offloading scheduler and tiering manager do: from one thread, in steps."""

import enum
import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from llm_servers import PATIENT, Gate, break_calls, chain, content, evict, import_plugin, kill, record_calls, until

import remotedram

ROWS, ROW_SIZE = 64, 4096
LookupResult = enum.Enum("LookupResult", "MISS HIT HIT_PENDING RETRY")
OffloadPolicy = enum.Enum("OffloadPolicy", "CHUNK_LEVEL REQUEST_LEVEL")


@dataclass
class JobResult:
    job_id: int
    success: bool
    successful_keys: object = None


class SecondaryTierManager:
    def __init__(self, offloading_spec, primary_kv_view, tier_type, backpressure_detector=None):
        self.bp_detector = backpressure_detector


class FileMapper:
    @staticmethod
    def from_offloading_spec(root_dir, offloading_spec, blocks_per_file=1):
        fields = {"tp_size": offloading_spec.config.parallel.tp_size, "blocks_per_file": blocks_per_file}
        return SimpleNamespace(get_run_config=lambda: fields)


def group_of(key):
    return int.from_bytes(key[-4:])


plugin = import_plugin(
    "vllm",
    {
        "vllm.v1.kv_offload.base": {
            "LookupResult": LookupResult,
            "OffloadPolicy": OffloadPolicy,
            "RequestOffloadingContext": SimpleNamespace,
            "get_offload_group_idx": group_of,
        },
        "vllm.v1.kv_offload.file_mapper": {"FileMapper": FileMapper},
        "vllm.v1.kv_offload.tiering.base": {"JobResult": JobResult, "SecondaryTierManager": SecondaryTierManager},
    },
)


def keys_of(text, group=0):
    return [block_hash + group.to_bytes(4) for block_hash in chain(text)]


def spec_of(model="org/model", dtype="bfloat16", tokens_per_hash=16, blocks_per_chunk=1, tp_size=1, kv_cache_layout="NHD"):
    config = SimpleNamespace(
        model=SimpleNamespace(name=model, dtype=dtype),
        cache=SimpleNamespace(tokens_per_hash=tokens_per_hash, blocks_per_chunk=blocks_per_chunk),
        parallel=SimpleNamespace(tp_size=tp_size),
        kv_cache_layout=kv_cache_layout,
    )
    return SimpleNamespace(config=config)


class Engine:
    """A CPU tier and the part of the scheduler that uses a secondary tier. An older engine calls touch, and has block_ids."""

    def __init__(self, spec=None, *, older=False, **options):
        self.older = older
        self.memory = mmap.mmap(-1, ROWS * ROW_SIZE)
        self.view = memoryview(self.memory).cast("B", (ROWS, ROW_SIZE))
        options = {"timeout": PATIENT, **options}
        self.tier = plugin.RemoteDramTier(offloading_spec=spec or spec_of(), primary_kv_view=self.view, tier_type="Tier", **options)
        self.ids = itertools.count()
        self.free_rows = list(range(ROWS))
        self.rows = {}  # of the chunks that are ready or being loaded
        self.ready = set()
        self.promotions = []
        self.jobs = {}
        self.results = []

    def request(self, *groups):
        context = SimpleNamespace(req_id=f"request-{next(self.ids)}")
        assert self.tier.on_new_request(context).policy is OffloadPolicy.REQUEST_LEVEL
        if self.older:
            for keys in groups:
                self.tier.touch(keys, context)
        else:
            context._offload_key_positions = {key: 16 * (i + 1) for keys in groups for i, key in enumerate(keys)}
        return context

    def submit(self, keys, context, *, load):
        job = SimpleNamespace(job_id=next(self.ids), keys=keys, is_promotion=load, req_context=context)
        setattr(job, "block_ids" if self.older else "chunk_ids", np.array([self.rows[key] for key in keys], np.int32))
        self.jobs[job.job_id] = job
        (self.tier.submit_load if load else self.tier.submit_store)(job)

    def poll(self):
        for result in self.tier.get_finished_jobs():
            job = self.jobs.pop(result.job_id)  # fails if a job is reported twice
            self.results.append(result)
            if not job.is_promotion:
                continue
            loaded = job.keys if result.success else result.successful_keys or ()
            for key in job.keys:
                if key in loaded:
                    assert self.memory[self.span(key)] == content(key, ROW_SIZE)
                    self.ready.add(key)
                else:
                    self.free_rows.append(self.rows.pop(key))

    def span(self, key):
        return slice(self.rows[key] * ROW_SIZE, (self.rows[key] + 1) * ROW_SIZE)

    def end_step(self, context, preempted=()):
        if self.promotions:
            self.submit(self.promotions, context, load=True)
            self.promotions = []
        self.tier.on_schedule_end(SimpleNamespace(new_req_ids=(), preempted_req_ids=preempted))

    def lookup(self, key, context):
        if key in self.rows:
            return LookupResult.HIT if key in self.ready else LookupResult.HIT_PENDING
        result = self.tier.lookup(key, context)
        if result is not LookupResult.HIT:
            return result
        self.rows[key] = self.free_rows.pop()
        self.promotions.append(key)
        return LookupResult.HIT_PENDING

    def scan_forwards(self, keys, context):
        results = list(itertools.takewhile(lambda result: result is not LookupResult.MISS, (self.lookup(key, context) for key in keys)))
        return len(results) if set(results) <= {LookupResult.HIT} else None

    def scan_backwards(self, keys, context, window):
        streak = 0
        settled = True
        for index in reversed(range(len(keys))):
            result = self.lookup(keys[index], context)
            streak = streak + 1 if result in (LookupResult.HIT, LookupResult.HIT_PENDING) else 0
            settled &= result in (LookupResult.HIT, LookupResult.MISS)
            if streak == window:
                return index + window if settled else None
        return streak if settled else None

    def hits(self, keys, context=None, *, window=None, before_load=lambda: None):
        """Steps until a request can be scheduled, and returns where its hit ends."""
        context = context or self.request(keys)

        def step():
            self.poll()
            count = self.scan_backwards(keys, context, window) if window else self.scan_forwards(keys, context)
            if self.promotions:
                before_load()
            self.end_step(context)
            return None if count is None else [count]

        return until(step)[0]

    def compute(self, keys, context=None):
        for key in keys:
            self.rows[key] = self.free_rows.pop()
            self.memory[self.span(key)] = content(key, ROW_SIZE)
            self.ready.add(key)
        self.submit(keys, context or self.request(keys), load=False)

    def settle(self):
        """Waits for the jobs, and returns whether the last one succeeded."""
        until(lambda: self.poll() or not self.jobs)
        return self.results[-1].success

    def store(self, keys, context=None):
        self.compute(keys, context)
        return self.settle()

    def drop_cpu_tier(self):
        self.rows.clear()
        self.ready.clear()

    def close(self):
        self.tier.shutdown()
        self.view.release()
        self.memory.close()  # fails if the tier still has a view


@pytest.fixture
def start(address):
    engines = []

    def start(*args, **options):
        engines.append(Engine(*args, **{"address": address, **options}))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("older", [False, True])
def test_a_second_instance_hits(start, older):
    first, second = start(older=older), start(older=older)
    assert first.hits(keys_of("abcde")) == 0
    assert first.store(keys_of("abcde"))
    assert second.hits(keys_of("abcxy")) == 3
    assert second.hits(keys_of("abcdefg")) == 5


def test_a_prefix_that_vllm_had_itself_is_restored(start):
    engine = start()
    context = engine.request(keys_of("abc"))
    assert engine.store(keys_of("abc")[2:], context)
    assert start().hits(keys_of("abc")) == 0
    assert engine.store(keys_of("abc"), context)
    assert start().hits(keys_of("abc")) == 3


@pytest.mark.parametrize(
    "difference",
    [{"model": "other"}, {"dtype": "fp8"}, {"tokens_per_hash": 32}, {"blocks_per_chunk": 2}, {"tp_size": 2}, {"kv_cache_layout": "HND"}],
)
def test_configurations_do_not_mix(start, difference):
    assert start().store(keys_of("abc"))
    assert start(spec_of(**difference)).hits(keys_of("abc")) == 0


def test_namespaces_do_not_mix(start):
    assert start(namespace="step-1").store(keys_of("abc"))
    assert start(namespace="step-2").hits(keys_of("abc")) == 0
    assert start(namespace="step-1", prefix="other/").hits(keys_of("abc")) == 0
    assert start(namespace="step-1").hits(keys_of("abc")) == 3


def test_a_prompt_takes_one_lookup(start, monkeypatch):
    assert start().store(keys_of("abc"))
    lookups = record_calls(monkeypatch, "contains")
    assert start().hits(keys_of("abcdefgh")) == 3
    assert lookups == [([], keys_of("abcdefgh"))]


@pytest.mark.parametrize("older", [False, True])
def test_transfers_name_the_earlier_chunks(start, monkeypatch, older):
    full, other = keys_of("abcdef"), keys_of("abcdef", group=1)
    stores, loads = record_calls(monkeypatch, "store"), record_calls(monkeypatch, "load")
    first = start(older=older)
    assert first.store([full[5], other[3], full[2], other[2], full[3]], first.request(full, other))
    assert stores == [(full[:2], full[2:4]), (full[:5], full[5:]), (other[:2], other[2:4])]

    # The second instance has the first two chunks on its GPU.
    second = start(older=older)
    assert second.hits(full[2:], second.request(full, other)) == 2
    assert loads == [(full[:2], full[2:4])]


def test_keys_of_unknown_position_are_stored(start):
    first = start()
    assert first.store({*keys_of("abc"), *keys_of("abc", group=1)}, first.request())
    assert start().hits(keys_of("abc")) == 3
    assert start().hits(keys_of("abc", group=1)) == 3


def test_a_sliding_window_is_found_between_misses(start):
    keys = keys_of(range(40), group=1)
    first = start()
    assert first.store([*keys[10:14], keys[20], *keys[30:33]], first.request(keys))
    assert start().hits(keys, window=4) == 14


def test_eviction_between_lookup_and_load(start, address):
    keys = keys_of("abcde")
    assert start().store(keys)
    second = start()
    assert second.hits(keys, before_load=lambda: evict(address, content(keys[2], ROW_SIZE))) == 2
    assert [(result.success, result.successful_keys) for result in second.results] == [(False, set(keys[:2]))]


def test_a_preempted_request_finds_what_it_stored(start):
    keys = keys_of("abc")
    engine = start()
    context = engine.request(keys)
    assert engine.hits(keys, context) == 0
    assert engine.store(keys, context)
    engine.drop_cpu_tier()
    engine.end_step(context, preempted=[context.req_id])
    assert engine.hits(keys, context) == 3


def test_a_request_may_finish_during_its_load(start, monkeypatch):
    keys = keys_of("abc")
    gate = Gate(monkeypatch, "load")
    engine = start()
    context = engine.request(keys)
    engine.rows = {key: row for row, key in enumerate(keys)}
    engine.submit(keys, context, load=True)
    engine.tier.lookup(keys_of("x")[0], context)
    engine.end_step(context)
    engine.tier.on_request_finished(context)
    gate.opened.set()
    assert not engine.settle()
    assert not engine.tier.has_pending_work()
    assert not engine.tier._requests


def test_a_killed_node_is_a_miss(start, monkeypatch):
    monkeypatch.setenv("RDRAM_TRANSPORT", "tcp")
    keys = keys_of("abc")
    with remotedram.LocalNode("64MiB") as node:
        assert start(address=node.address).store(keys)
        second = start(address=node.address, timeout=1)
        # A slow lookup is a miss too, so the request is repeated until one gets as far as the load.
        until(lambda: second.hits(keys, before_load=lambda: kill(node)) or second.results)
        assert not second.ready
        assert second.hits(keys) == 0
        assert not second.store(keys)
        assert start(address=node.address, timeout=1).hits(keys) == 0


def test_an_exception_does_not_reach_the_scheduler(start, monkeypatch):
    assert start().store(keys_of("abc"))
    engine = start()
    break_calls(monkeypatch, "load", "store")
    assert engine.hits(keys_of("abc")) == 0
    assert not engine.store(keys_of("xyz"))
    break_calls(monkeypatch, "contains")
    assert engine.hits(keys_of("abc")) == 0


@pytest.mark.parametrize("call", ["drain_jobs", "shutdown"])
def test_stopping_waits_for_a_running_job_and_fails_a_queued_one(start, monkeypatch, call):
    gate = Gate(monkeypatch, "store")
    engine = start()
    engine.compute(keys_of("abc"))
    engine.compute(keys_of("xyz"))
    assert gate.reached.wait(PATIENT)
    assert engine.tier.get_finished_jobs() == []
    _, queued = engine.tier._transfers.values()
    with ThreadPoolExecutor(1) as scheduler:
        stopping = scheduler.submit(getattr(engine.tier, call))
        until(queued.future.cancelled)
        assert not stopping.done()
        gate.opened.set()
        stopping.result()
    engine.poll()
    assert [result.success for result in engine.results] == [True, False]
    assert not engine.tier.has_pending_work()


def test_vllm_may_pass_its_own_arguments(start):
    assert start(backpressure_detector="detector").tier.bp_detector == "detector"


@pytest.mark.parametrize(
    "option", [{"adress": "x"}, {"address": 7400}, {"prefix": None}, {"namespace": 1}, {"near": "no"}, {"timeout": 0}, {"timeout": "1"}]
)
def test_bad_options_are_refused(start, option):
    with pytest.raises(remotedram.InvalidError, match=repr(*option)):
        start(**option)
