import dask.array
import distributed
import numpy as np
import pytest
import xarray
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import cpu
from zarr.testing.store import StoreTests

import remotedram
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
