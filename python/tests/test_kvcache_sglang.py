"""Drives the SGLang backend as SGLang's cache controller does: in batches, with a thread each for lookups, loads and stores."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from llm_servers import PATIENT, break_calls, chain, content, evict, import_plugin, kill, record_calls, until

import remotedram

BATCH_SIZE, PAGES, LAYERS, TOKEN_SIZE = 128, 700, 3, 16


class HiCacheStorage:
    def register_mem_pool_host(self, mem_pool_host):
        self.mem_pool_host = mem_pool_host


plugin = import_plugin("sglang", {"sglang.srt.mem_cache.hicache_storage": {"HiCacheStorage": HiCacheStorage}})


class Pool:
    """A host pool. A page has a piece for K and a piece for V, for each layer if the layout is layer_first."""

    def __init__(self, layout="page_first", page_size=4, device_dtype=torch.bfloat16, start_layer=0, **attributes):
        self.layout = layout
        self.page_size = page_size
        self.dtype = torch.bfloat16
        self.device_pool = SimpleNamespace(dtype=device_dtype)
        self.start_layer = start_layer
        self.end_layer = start_layer + LAYERS
        pieces, layers_in_piece = (2 * LAYERS, 1) if layout == "layer_first" else (2, LAYERS)
        self.kv_buffer = torch.zeros(pieces, PAGES, page_size * layers_in_piece * TOKEN_SIZE, dtype=self.dtype)
        vars(self).update(attributes)

    def get_page_buffer_meta(self, indices):
        pages = [index // self.page_size for index in indices.tolist()[:: self.page_size]]
        pieces = [piece for page in pages for piece in self.kv_buffer[:, page]]
        return [piece.data_ptr() for piece in pieces], [piece.nbytes for piece in pieces]

    def indices(self, pages):
        return torch.tensor([page * self.page_size + token for page in pages for token in range(self.page_size)])

    def page(self, number):
        return self.kv_buffer.view(torch.uint8)[:, number]


def keys_of(text):
    return [page_hash.hex() for page_hash in chain(text)]


class Rank:
    """The cache controller of one rank."""

    def __init__(self, settings, pool=None, **config):
        defaults = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
        defaults |= {"is_mla_model": False, "model_name": "org/model", "extra_config": settings}
        self.config = SimpleNamespace(**defaults | config)
        self.pool = pool or Pool()
        self.backend = plugin.RemoteDramStorage(self.config, {})
        try:
            self.backend.register_mem_pool_host(self.pool)
        except Exception:
            self.backend.close()
            raise
        self.free_pages = list(range(PAGES))
        self.threads = {name: ThreadPoolExecutor(1) for name in ("lookup", "load", "store")}

    def content(self, key):
        shard = 0 if self.config.is_mla_model else self.config.tp_rank
        return content((key, shard), self.pool.page(0).numel())

    def in_batches(self, thread, call, keys, prefix_keys):
        """Calls call with each batch's range until one falls short, and returns the number of pages that succeeded."""

        def run():
            for start in range(0, len(keys), BATCH_SIZE):
                batch = slice(start, start + BATCH_SIZE)
                count = call(batch, SimpleNamespace(prefix_keys=prefix_keys))
                if count < len(keys[batch]):
                    return start + count
                # SGLang extends the list in place, but only if it is not empty.
                if prefix_keys:
                    prefix_keys.extend(keys[batch])
            return len(keys)

        return self.threads[thread].submit(run).result()

    def transfer(self, thread, method, keys, pages, prefix_keys):
        def call(batch, extra_info):
            results = method(keys[batch], self.pool.indices(pages[batch]), extra_info)
            assert len(results) == len(keys[batch])
            return [*results, False].index(False)

        return self.in_batches(thread, call, keys, prefix_keys)

    def query(self, keys):
        return self.in_batches("lookup", lambda batch, extra_info: self.backend.batch_exists(keys[batch], extra_info), keys, None)

    def load(self, keys, prefix_keys=None):
        pages = [self.free_pages.pop(0) for _ in keys]
        count = self.transfer("load", self.backend.batch_get_v1, keys, pages, prefix_keys)
        for key, page in zip(keys[:count], pages, strict=False):
            assert self.pool.page(page).numpy().tobytes() == self.content(key)
        return count

    def prefetch(self, keys):
        return self.load(keys[: self.query(keys)])

    def backup(self, keys, prefix_keys=None):
        pages = [self.free_pages.pop() for _ in keys]
        for key, page in zip(keys, pages, strict=True):
            target = self.pool.page(page)
            target.copy_(torch.tensor(list(self.content(key)), dtype=torch.uint8).view(target.shape))
        return self.transfer("store", self.backend.batch_set_v1, keys, pages, prefix_keys)

    def close(self):
        for thread in self.threads.values():
            thread.shutdown()
        self.backend.close()


@pytest.fixture
def start(address):
    ranks = []

    def start(pool=None, options=None, **config):
        settings = {"backend_name": "remotedram", "module_path": plugin.__name__, "class_name": "RemoteDramStorage", "interface_v1": 1}
        settings |= {"address": address, "timeout": PATIENT, **(options or {})}
        ranks.append(Rank(settings, pool, **config))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.close()


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
def test_a_second_instance_hits(start, layout):
    first, second = start(Pool(layout)), start(Pool(layout))
    assert first.prefetch(keys_of(range(300))) == 0
    assert first.backup(keys_of(range(300))) == 300
    assert second.prefetch(keys_of([*range(200), "other"])) == 200
    assert second.backend.exists(keys_of([0])[0])
    # A page that is already there counts as stored, or SGLang would end the backup.
    assert second.backup(keys_of(range(310))) == 310


def test_a_model_without_a_name_needs_a_namespace(start):
    with pytest.raises(remotedram.InvalidError, match="namespace"):
        start(model_name=None)
    start(model_name=None, options={"namespace": "unnamed"})


@pytest.mark.parametrize(
    "difference",
    [
        {"model_name": "other"},
        {"tp_rank": 1},
        {"tp_size": 4},
        {"pp_rank": 1},
        {"pp_size": 2},
        {"attn_cp_rank": 1},
        {"attn_cp_size": 2},
        {"options": {"namespace": "step-2"}},
    ],
)
def test_configurations_do_not_mix(start, difference):
    assert start(tp_size=2).backup(keys_of("abc")) == 3
    assert start(**{"tp_size": 2, **difference}).query(keys_of("abc")) == 0


@pytest.mark.parametrize(
    "difference",
    [{"layout": "page_head"}, {"page_size": 8}, {"device_dtype": torch.float16}, {"start_layer": 3}, {"storage_format_tag": "packed"}],
)
def test_pools_do_not_mix(start, difference):
    assert start().backup(keys_of("abc")) == 3
    assert start(Pool(**difference)).query(keys_of("abc")) == 0


def test_every_mla_rank_loads_what_rank_0_stored(start):
    assert start(is_mla_model=True, tp_size=2).backup(keys_of("abc")) == 3
    assert start(is_mla_model=True, tp_rank=3, tp_size=4).prefetch(keys_of("abc")) == 3


@pytest.mark.parametrize("first_page", [0, 10])
def test_each_batch_names_the_earlier_pages(start, monkeypatch, first_page):
    keys = keys_of(range(300))
    expected = [(keys[:page], keys[page : page + BATCH_SIZE]) for page in range(first_page, 300, BATCH_SIZE)]
    stores, loads = record_calls(monkeypatch, "store"), record_calls(monkeypatch, "load")
    assert start().backup(keys[first_page:], keys[:first_page]) == 300 - first_page
    assert start().load(keys[first_page:], keys[:first_page]) == 300 - first_page
    assert stores == loads == expected


def test_a_new_prompt_does_not_continue_a_full_batch(start, monkeypatch):
    stores = record_calls(monkeypatch, "store")
    rank = start()
    assert rank.backup(keys_of(range(BATCH_SIZE)), []) == BATCH_SIZE
    assert rank.backup(keys_of("abc"), []) == 3
    assert stores[-1] == ([], keys_of("abc"))


def test_batches_are_joined_without_prefix_keys(start, monkeypatch):
    keys = keys_of(range(200))
    stores = record_calls(monkeypatch, "store")
    rank = start()
    assert rank.backup(keys) == 200
    assert rank.backup(keys_of("abc")) == 3
    assert [after for after, _ in stores] == [[], keys[:BATCH_SIZE], []]


def test_the_three_threads_run_at_once(start):
    old, new = keys_of(range(300)), keys_of(range(1, 301))
    assert start().backup(old) == 300
    rank = start()
    with ThreadPoolExecutor(3) as scheduler:
        operations = [scheduler.submit(rank.query, old), scheduler.submit(rank.load, old), scheduler.submit(rank.backup, new)]
    assert [operation.result() for operation in operations] == [300, 300, 300]


def test_eviction_between_lookup_and_load(start, address):
    keys = keys_of("abcde")
    assert start().backup(keys) == 5
    second = start()
    assert second.query(keys) == 5
    evict(address, second.content(keys[2]))
    assert second.load(keys) == 2


def test_a_killed_node_is_a_miss(start, monkeypatch):
    monkeypatch.setenv("RDRAM_TRANSPORT", "tcp")
    keys = keys_of("abc")
    with remotedram.LocalNode("64MiB") as node:
        assert start(options={"address": node.address}).backup(keys) == 3
        impatient = {"address": node.address, "timeout": 1}
        second = start(options=impatient)
        until(lambda: second.query(keys) == 3)
        kill(node)
        assert (second.load(keys), second.query(keys), second.backup(keys)) == (0, 0, 0)
        assert start(options=impatient).query(keys) == 0


def test_an_exception_does_not_end_a_thread(start, monkeypatch):
    keys = keys_of("abc")
    rank = start()
    assert rank.backend.batch_set_v1(keys, rank.pool.indices(range(6))) == [False] * 3
    break_calls(monkeypatch, "match", "load", "store")
    assert (rank.query(keys), rank.load(keys), rank.backup(keys)) == (0, 0, 0)


def test_a_detached_backend_misses_and_leaves_the_cache(start):
    keys = keys_of("abc")
    rank = start()
    assert rank.backup(keys) == 3
    rank.backend.clear()
    rank.backend.close()
    assert (rank.query(keys), rank.load(keys)) == (0, 0)
    assert start().prefetch(keys) == 3


def test_sglang_may_leave_its_own_settings(start):
    start(options={"prefetch_threshold": 64, "hicache_storage_pass_prefix_keys": True, "tp_lcm_size": 8})


@pytest.mark.parametrize("option", [{"interface_v1": 0}, {"namespaces": "x"}, {"timeout": -1}])
def test_bad_options_are_refused(start, option):
    with pytest.raises(remotedram.InvalidError, match=next(iter(option))):
        start(options=option)


def test_unsupported_models_are_refused(start):
    rank = start()
    rank.backend.register_mem_host_pool_v2(rank.pool, "kv")
    with pytest.raises(remotedram.InvalidError, match="mamba"):
        rank.backend.register_mem_host_pool_v2(Pool(), "mamba")
    with pytest.raises(remotedram.InvalidError, match="no addresses"):
        start(Pool(get_page_buffer_meta=lambda indices: None))
    with pytest.raises(remotedram.InvalidError, match="context parallelism"):
        start(Pool(dcp_size=2))
