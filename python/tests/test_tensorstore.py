import importlib.metadata
import multiprocessing
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorstore as ts
import zarr

import remotedram

FORMATS = ["zarr2", "zarr3", "sharded", "ocdbt"]


def open_array(address, kind, shape, chunk, **options):
    kvstore = remotedram.tensorstore_spec(address, kind)
    spec = {
        "driver": "zarr" if kind == "zarr2" else "zarr3",
        "kvstore": {"driver": "ocdbt", "base": kvstore} if kind == "ocdbt" else kvstore,
    }
    inner = [length // 2 for length in chunk] if kind == "sharded" else chunk
    layout = ts.ChunkLayout(write_chunk_shape=chunk, read_chunk_shape=inner)
    return ts.open(spec, dtype=ts.int64, shape=shape, chunk_layout=layout, **options).result()


@pytest.mark.parametrize("kind", FORMATS)
def test_chunks_larger_than_a_message(address, kind, seed):
    shape, chunk = [1100, 1000], [1024, 768]
    want = np.random.default_rng(seed).integers(-(2**63), 2**63, shape)
    array = open_array(address, kind, shape, chunk, create=True)
    array.write(want).result()
    want[1000:1050, 700:800] = array[1000:1050, 700:800] = 7
    assert np.array_equal(open_array(address, kind, shape, chunk).read().result(), want)
    assert not open_array(address, kind, shape, chunk, create=True, delete_existing=True).read().result().any()


def test_a_value_is_striped_through_any_node(cluster, rdram, seed):
    value = np.random.default_rng(seed).bytes(70 << 20)  # more than a node's memory
    first, _, last = (ts.KvStore.open({"driver": "tsgrpc_kvstore", "address": one}).result() for one in cluster.address.split(","))
    stamp = first.write("k", value).result()
    assert last.read("k").result().value == value and last.list().result() == [b"k"]
    assert last.read("k", byte_range=slice(5 << 20, 9 << 20)).result().value == value[5 << 20 : 9 << 20]
    assert last.read("k", if_not_equal=stamp.generation).result().state == "unspecified"


WRITERS, UPDATES = 8, 25


def race(address, kind, writer, start):
    array = open_array(address, kind, [WRITERS * UPDATES], [WRITERS * UPDATES])
    start.wait(120)
    for i in range(writer, WRITERS * UPDATES, WRITERS):
        array[i] = i + 1


@pytest.fixture(scope="module")
def racers():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(WRITERS, context) as pool:
        yield pool, manager.Barrier(WRITERS)


@pytest.mark.parametrize("kind", FORMATS)
def test_eight_racing_processes_lose_no_update(address, kind, racers):
    pool, start = racers
    array = open_array(address, kind, [WRITERS * UPDATES], [WRITERS * UPDATES], create=True)
    for done in [pool.submit(race, address, kind, writer, start) for writer in range(WRITERS)]:
        done.result(600)
    assert array.read().result().tolist() == list(range(1, WRITERS * UPDATES + 1))


def test_a_cached_chunk_is_never_stale(address):
    cached = open_array(address, "zarr3", [2], [2], create=True, context=ts.Context({"cache_pool": {"total_bytes_limit": 1 << 20}}))
    other = open_array(address, "zarr3", [2], [2])
    for i in range(50):
        other[0] = i
        assert cached[0].read().result() == i


def test_keys_and_generations_are_shared_with_other_clients(address):
    store = ts.KvStore.open(remotedram.tensorstore_spec(address, "p")).result()
    with remotedram.Client(address) as client:
        stale = store.write("k", b"").result().generation
        assert client.get("p/k") == b"" and store.read("k").result().state == "value"
        client.put(b"p/k", b"newer")
        client.put(b"p/\xff", b"odd")
        assert store.write("k", b"lost", if_equal=stale).result().generation == b""
        assert store["k"] == b"newer" and store.list().result() == [b"k", b"\xff"]


def test_an_array_is_copied_out_and_in(address, rdram, tmp_path):
    want = np.arange(10_000).reshape(100, 100)
    open_array(address, "sharded", [100, 100], [20, 20], create=True).write(want).result()
    subprocess.run([rdram, "cp", "-r", f"rdram://{address}/sharded", tmp_path], check=True)
    zarr.open_array(tmp_path)[0] = want[0] = -1
    subprocess.run([rdram, "cp", "-r", tmp_path, f"rdram://{address}/sharded"], check=True)
    assert np.array_equal(open_array(address, "sharded", [100, 100], [20, 20]).read().result(), want)


@pytest.mark.parametrize(
    ("typed", "address", "path"),
    [
        ("node1", "node1:7400", "a/"),
        (" 7500 ", "127.0.0.1:7500", "a/"),
        ("localhost:1, 127.0.0.2", "ipv4:127.0.0.1:1,127.0.0.2:7400", "a/"),
        ("[::1]:1,127.0.0.2:2", "ipv6:[::1]:1,[::ffff:127.0.0.2]:2", "a/"),
        ("::1", "[::1]:7400", "a/"),
        ("rdram://[::1]:9/base", "[::1]:9", "base/a/"),
    ],
)
def test_specs_take_addresses_as_typed(typed, address, path):
    assert remotedram.tensorstore_spec(typed, "/a") == {"driver": "tsgrpc_kvstore", "address": address, "path": path}


@pytest.mark.parametrize("typed", ["n:99999", "http://n", "n!", ","])
def test_specs_refuse_what_is_no_address(typed):
    with pytest.raises(ValueError, match="not an address"):
        remotedram.tensorstore_spec(typed)


def test_a_version_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.1.73")
    with pytest.raises(remotedram.InvalidError, match=r"0\.1\.73 is too old"):
        remotedram.tensorstore_spec("node1")


def test_reads_go_on_when_the_first_node_dies(cluster):
    want = np.arange(1, 4097)
    array = open_array(cluster.address, "zarr3", [4096], [256], create=True)
    array.write(want).result()
    cluster.nodes[0].kill()
    cluster.nodes[0].wait()
    # TensorStore repeats no call, so one that it has already sent to the dead node fails.
    for _ in range(100):
        try:
            assert np.array_equal(array.read().result(), want)
            return
        except ValueError as error:
            assert "UNAVAILABLE" in str(error)
            time.sleep(0.1)
    pytest.fail("no read succeeded")
