"""Drives the LMCache plugin as LMCache's native adapter does: two threads submit under a lock, and a third collects."""

import ctypes
import os
import select
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from llm_servers import PATIENT, Gate, break_calls, chain, content, evict, kill, record_calls, until

import remotedram
from remotedram.kvcache import _workers
from remotedram.kvcache._history import History
from remotedram.kvcache.lmcache import RemoteDramConnector

CHUNK_SIZE = 4096


def keys_of(text, *, model="org/model", ranks=(0,), group=0, salt=""):
    """Returns keys in the order of a lookup: every rank's key for one chunk, then for the next."""
    tail = f"@{salt}" if salt else ""
    return [f"{model}@{rank:08x}@{group:x}@{chunk.hex()}{tail}" for chunk in chain(text) for rank in ranks]


def view_of(data):
    return memoryview((ctypes.c_ubyte * len(data)).from_buffer_copy(data))


class Adapter:
    def __init__(self, **options):
        self.connector = RemoteDramConnector(**options)
        self.lock = threading.Lock()
        self.pending = {}
        self.threads = {name: ThreadPoolExecutor(1) for name in ("prefetch", "store", "collect")}
        self.stopped = threading.Event()
        self.collecting = self.threads["collect"].submit(self.collect)

    def collect(self):
        poller = select.poll()
        poller.register(self.connector.event_fd(), select.POLLIN)
        while not self.stopped.is_set():
            if not poller.poll(10):
                continue
            completions = self.connector.drain_completions()
            assert completions, "the descriptor was readable for nothing"
            with self.lock:
                for batch_id, ok, error, results in completions:
                    assert bool(error) != ok
                    self.pending.pop(batch_id).set_result((ok, results))  # fails if a batch is reported twice

    def submit(self, thread, method, *arguments):
        completion = Future()

        def submit():
            with self.lock:
                self.pending[method(*arguments)] = completion

        self.threads[thread].submit(submit).result()
        return completion

    def submit_store(self, keys):
        return self.submit("store", self.connector.submit_batch_set, keys, [view_of(content(key, CHUNK_SIZE)) for key in keys])

    def store(self, keys):
        ok, _ = self.submit_store(keys).result(2 * PATIENT)
        return ok

    def lookup(self, keys):
        ok, results = self.submit("prefetch", self.connector.submit_batch_exists, keys).result(2 * PATIENT)
        assert ok
        return [key for key, found in zip(keys, results, strict=True) if found]

    def load(self, keys, size=CHUNK_SIZE):
        views = [view_of(bytes(size)) for _ in keys]
        ok, results = self.submit("prefetch", self.connector.submit_batch_get, keys, views).result(2 * PATIENT)
        assert ok == all(results)
        loaded = {key: bytes(view) for key, view, result in zip(keys, views, results, strict=True) if result}
        assert loaded == {key: content(key, CHUNK_SIZE) for key in loaded}
        return list(loaded)

    def prefetch(self, keys):
        return self.load(self.lookup(keys))

    def stop_collecting(self):
        self.stopped.set()
        self.collecting.result()

    def close(self):
        self.stop_collecting()
        self.connector.close()
        for thread in self.threads.values():
            thread.shutdown()


@pytest.fixture
def start(address):
    adapters = []

    def start(**options):
        adapters.append(Adapter(**{"address": address, "namespace": "bf16-tp2", "timeout": PATIENT, **options}))
        return adapters[-1]

    yield start
    for adapter in adapters:
        adapter.close()


def test_a_second_instance_hits(start):
    first, second = start(), start()
    assert first.prefetch(keys_of("abcde", ranks=(0, 1))) == []
    assert first.store(keys_of("abcde", ranks=[1]))
    assert first.store(keys_of("abcde", ranks=[0]))
    assert second.prefetch(keys_of("abcxy", ranks=(0, 1))) == keys_of("abc", ranks=(0, 1))
    assert second.store(keys_of("abcxy"))


def test_caches_do_not_mix(start):
    first = start()
    assert first.store(keys_of("abc"))
    assert start(namespace="fp8-tp2").lookup(keys_of("abc")) == []
    for difference in [{"model": "other"}, {"ranks": [1]}, {"group": 1}, {"salt": "tenant"}]:
        assert first.lookup(keys_of("abc", **difference)) == []


def test_a_prompt_takes_one_lookup_for_all_ranks(start, monkeypatch):
    adapter = start()
    assert adapter.store(keys_of("abc", ranks=(0, 1)))
    lookups = record_calls(monkeypatch, "contains")
    assert len(adapter.lookup(keys_of("abcdefgh", ranks=(0, 1)))) == 6
    assert [hashes for _, hashes in lookups] == [keys_of("abcdefgh", ranks=(0, 1))]


def test_transfers_name_the_earlier_chunks(start, monkeypatch):
    one, two = keys_of("abcdef", salt="s"), keys_of("abxyz", salt="s")
    other_rank = keys_of("abcdef", ranks=[1], salt="s")
    stores, loads = record_calls(monkeypatch, "store"), record_calls(monkeypatch, "load")
    adapter = start()
    adapter.lookup(one[:5])  # The last chunk is generated, so no lookup shows it.
    adapter.lookup(two)
    assert adapter.store([*one[3:], other_rank[2], *two[2:]])
    assert stores == [(one[:3], one[3:]), (two[:2], two[2:]), (other_rank[:2], other_rank[2:3])]

    # LMCache leaves out of a lookup the chunks that its own memory has.
    assert adapter.prefetch(one[3:]) == one[3:]
    assert loads == [(one[:3], one[3:])]


def test_a_sliding_window_is_found_past_a_miss(start):
    full, window = keys_of(range(20)), keys_of(range(20), group=1)
    stored = [*full[:12], window[3], *window[9:12]]
    assert start().store(stored)
    assert start().prefetch(full + window) == stored


def test_keys_of_another_form_work(start):
    keys = [f"org/model@00000000@{chunk.hex()}" for chunk in chain("abcd")]
    assert start().store([keys[3], keys[1]])
    assert start().prefetch(keys) == [keys[1], keys[3]]


def test_eviction_between_lookup_and_load(start, address):
    keys = keys_of("abc", ranks=(0, 1))
    assert start().store(keys)
    second = start()
    assert second.lookup(keys) == keys
    evict(address, content(keys[2], CHUNK_SIZE))
    assert second.load(keys) == [keys[0], keys[1], keys[3], keys[5]]


def test_a_chunk_of_another_size_is_a_miss(start):
    adapter = start()
    assert adapter.store(keys_of("abc"))
    assert adapter.load(keys_of("abc"), size=2 * CHUNK_SIZE) == []


def test_a_killed_node_is_a_miss(start, monkeypatch):
    monkeypatch.setenv("RDRAM_TRANSPORT", "tcp")
    keys = keys_of("abc", ranks=(0, 1))
    with remotedram.LocalNode("64MiB") as node:
        assert start(address=node.address).store(keys)
        second = start(address=node.address, timeout=1)
        until(lambda: second.lookup(keys) == keys)
        kill(node)
        assert (second.load(keys), second.lookup(keys), second.store(keys)) == ([], [], False)
        assert start(address=node.address, timeout=1).lookup(keys) == []


def test_an_exception_does_not_reach_lmcache(start, monkeypatch):
    keys = keys_of("abc")
    adapter = start()
    break_calls(monkeypatch, "contains", "load", "store")
    assert (adapter.lookup(keys), adapter.load(keys), adapter.store(keys)) == ([], [], False)


def test_a_job_that_waited_too_long_is_dropped(start, monkeypatch):
    adapter = start()
    with monkeypatch.context() as patch:
        patch.setattr(_workers, "_MAX_WAIT_SECONDS", -1)
        assert not adapter.store(keys_of("abc"))
    assert adapter.lookup(keys_of("abc")) == []


def test_a_prefetch_does_not_wait_for_stores(start, monkeypatch):
    adapter = start()
    assert adapter.store(keys_of("abc"))
    gate = Gate(monkeypatch, "store")
    stores = [adapter.submit_store(keys_of([number])) for number in range(20)]
    assert adapter.prefetch(keys_of("abc")) == keys_of("abc")
    assert not any(store.done() for store in stores)
    gate.opened.set()
    assert all(store.result(PATIENT)[0] for store in stores)


def test_close_waits_for_a_running_batch_and_fails_a_queued_one(start, monkeypatch):
    gate = Gate(monkeypatch, "store")
    adapter = start()
    connector = adapter.connector
    adapter.submit_store(keys_of("abc"))
    adapter.submit_store(keys_of("xyz"))
    running, queued = adapter.pending
    assert gate.reached.wait(PATIENT)
    adapter.stop_collecting()
    closing = adapter.threads["store"].submit(connector.close)
    assert [completion[:2] for completion in until(connector.drain_completions)] == [(queued, False)]
    assert not closing.done()
    os.fstat(connector.event_fd())
    gate.opened.set()
    closing.result()
    late = connector.submit_batch_set(keys_of("a"), [view_of(b"late")])
    assert [completion[:2] for completion in connector.drain_completions()] == [(running, True), (late, False)]


@pytest.mark.parametrize("option", [{"namespace": ""}, {"host": "node1"}, {"near": 1}])
def test_bad_options_are_refused(start, option):
    with pytest.raises(remotedram.InvalidError, match=next(iter(option))):
        start(**option)


def test_the_history_is_bounded_and_survives_a_cycle():
    history = History(capacity=4)
    history.record("abc")
    history.record("ac")
    assert history.before("c") == ["a", "b"]
    history.record("wxyz")
    assert history.before("c") == []
    history.record("zw")
    assert history.before("z") == ["w", "x", "y"]
