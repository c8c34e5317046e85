import signal
import threading

import dask.array
import distributed
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import HealthCheck, Phase, settings
from hypothesis import seed as seeded
from hypothesis.stateful import run_state_machine_as_test
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import cpu
from zarr.storage import LocalStore
from zarr.testing.stateful import ZarrHierarchyStateMachine, ZarrStoreStateMachine
from zarr.testing.store import StoreTests

import remotedram
from remotedram import _shards
from remotedram.zarr import ZarrStore


class TestZarrsOwnSuite(StoreTests):
    store_cls = ZarrStore
    buffer_cls = cpu.Buffer

    @pytest.fixture
    def store_kwargs(self, address):
        with remotedram.Client(address) as self.bypass:
            self.bypass.put("folder-beside", b"no test may see or delete this")
            yield {"address": address, "path": "folder"}
            assert self.bypass.exists("folder-beside")

    async def get(self, store, key):
        return self.buffer_cls.from_bytes(self.bypass.get("folder/" + key))

    async def set(self, store, key, value):
        self.bypass.put("folder/" + key, value.to_bytes())

    def test_store_repr(self, store):
        assert repr(store) == f"ZarrStore('{self.bypass.address}', 'folder/')"

    def test_store_supports_writes(self, store):
        assert store.supports_writes

    def test_store_supports_listing(self, store):
        assert store.supports_listing


async def test_ranges_are_clamped(address):
    store = ZarrStore(address)
    await store.set("k", cpu.Buffer.from_bytes(b"0123"))
    for request, want in [
        (RangeByteRequest(2, 2**70), b"23"),
        (RangeByteRequest(3, 1), b""),
        (OffsetByteRequest(9), b""),
        (SuffixByteRequest(9), b"0123"),
        (SuffixByteRequest(0), b""),
    ]:
        assert (await store.get("k", byte_range=request)).to_bytes() == want


async def test_a_prefix_is_a_folder(address):
    store = ZarrStore(f"rdram://{address}/a", "/b/")
    assert store == ZarrStore(address, "a/b") != ZarrStore(address, "a")
    for key in ["x", "x-y/1", "x/1", "x/2/3"]:
        await store.set(key, cpu.Buffer.from_bytes(b"12"))
    assert [name async for name in store.list_dir("")] == ["x", "x-y"]
    assert await store.getsize_prefix("x") == 4
    assert [key async for key in store.list_prefix("x")] == ["x/1", "x/2/3"]
    await store.delete_dir("x")
    assert [key async for key in store.list()] == ["x", "x-y/1"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_through_dask_worker_processes(address, seed):
    values = np.random.default_rng(seed).normal(size=(40, 30))
    dataset = xarray.Dataset({"t": (("x", "y"), dask.array.from_array(values, chunks=(7, 16)))}, coords={"x": np.arange(40)})
    store = ZarrStore(address, "weather")
    options = {"n_workers": 2, "threads_per_worker": 2, "processes": True, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        distributed.Client(cluster) as workers,
    ):
        dataset.to_zarr(store)
        xarray.testing.assert_identical(xarray.open_zarr(store).compute(), dataset.compute())
        assert list(workers.run(lambda: "librdram" in open("/proc/self/maps").read()).values()) == [True, True]  # noqa: SIM115


def test_values_of_changing_sizes_come_back_whole(address):
    store = ZarrStore(address, "sizes")
    sizes = [0, 100_000, 100_001, 60_000, 7, 300_000, 0, 1]
    for size in sizes:
        store.set_sync(str(size), cpu.Buffer.from_bytes(bytes([size % 251]) * size))
    values = [store.get_sync(str(size)) for size in sizes]
    assert [value.to_bytes() for value in values] == [bytes([size % 251]) * size for size in sizes]
    assert store.get_sync("missing") is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("machine", [ZarrStoreStateMachine, ZarrHierarchyStateMachine])
@pytest.mark.parametrize("kind", ["LocalStore", "ZarrStore"])
def test_zarrs_state_machines(address, tmp_path, machine, kind):
    def make():
        return machine(LocalStore(tmp_path) if kind == "LocalStore" else ZarrStore(address, "folder"))

    # The seed is fixed, since other seeds find faults of zarr-python's own now and then.
    few = settings(
        max_examples=5,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seeded(1)(make), settings=few)


def test_an_array_counts_only_its_own_chunks(address):
    group = zarr.create_group(ZarrStore(address))
    sparse, full = (group.create_array(name, shape=8, chunks=2, dtype="i4", fill_value=0) for name in ("a", "a2"))
    sparse[:2], full[:] = 1, 1
    assert (sparse.nchunks_initialized, full.nchunks_initialized) == (1, 4) and sparse.nbytes_stored() < full.nbytes_stored()


# Only newer versions have the second, which reads with blocking calls.
PIPELINES = [name for name in ("BatchedCodecPipeline", "FusedCodecPipeline") if hasattr(zarr.core.codec_pipeline, name)]


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("index", ["start", "end"])
@pytest.mark.parametrize("way", ["store", "fsspec"])
@pytest.mark.parametrize("rewrites", [1, 100])
def test_a_shard_that_is_rewritten_after_its_index_is_read(address, monkeypatch, pipeline, index, way, rewrites):
    old = np.repeat(np.arange(1, 9, dtype="i4"), 64)
    new = np.where(old == 1, 0, old + 100)  # a chunk of only the fill value takes no room, so the others move
    shards = {"shape": (512,), "index_location": index}
    written = zarr.create_array(ZarrStore(address, "a"), shape=512, shards=shards, chunks=(64,), dtype="i4", fill_value=0, compressors=None)
    client, versions = remotedram.Client(address), []
    for values in (new, old):
        written[:] = values
        versions.append(client.get("a/c/0"))
    note_range, notes = _shards.note_range, []

    def rewrite(value, generation):
        if value[1] == "a/c/0" and len(notes) < rewrites:
            client.put("a/c/0", versions[len(notes) % 2])
            notes.append(generation)
        note_range(value, generation)

    monkeypatch.setattr(_shards, "note_range", rewrite)
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"}):
        read = zarr.open_array(ZarrStore(address, "a") if way == "store" else f"rdram://{address}/a", mode="r")[192:320]
    assert notes and read.tolist() in (old[192:320].tolist(), new[192:320].tolist())


async def test_ranges_of_one_value_come_from_one_write(address):
    store, client = ZarrStore(address), remotedram.Client(address)
    values = [bytes([i]) * 20_000 for i in range(2)]
    client.put("k", values[0])
    writer = threading.Thread(target=lambda: [client.put("k", values[i % 2]) for i in range(20_000)])
    writer.start()
    while writer.is_alive():
        parts = await store.get_partial_values(None, [("k", RangeByteRequest(0, 10)), ("k", OffsetByteRequest(10))])
        assert b"".join(part.to_bytes() for part in parts) in values


def test_a_chunk_takes_no_ttl_of_its_own(address):
    zarr.create_array(ZarrStore(address, "a"), data=np.arange(4), chunks=(2,))
    client = remotedram.Client(address)
    with pytest.raises(remotedram.DeniedError, match="takes no TTL"):
        client.put("a/c/0", client.get("a/c/0"), ttl=1)
    client.put_many({"b" + entry.key[1:]: client.get(entry.key) for entry in client.list("a/")}, ttl=600)
    for store in (ZarrStore(address, "b"), f"rdram://{address}/b"):
        with pytest.raises(remotedram.DeniedError, match="allow_loss"):
            zarr.open_array(store)
    assert zarr.open_array(ZarrStore(address, "b", allow_loss=True))[:].tolist() == [0, 1, 2, 3]


def test_an_array_is_written_through_a_failover(cluster):
    values = np.arange(128 * 128, dtype="i4").reshape(128, 128)
    array = zarr.create_array(ZarrStore(cluster.address, "field"), data=values, chunks=(16, 16), compressors=None)
    cluster.nodes[1].send_signal(signal.SIGSTOP)  # so that writes are under way at the kill
    killer = threading.Timer(0.3, cluster.nodes[1].kill)
    killer.start()
    array[:] = values + 1
    killer.join()
    assert np.array_equal(array[:], values + 1)
