import os
import pickle
import subprocess
import threading

import fsspec
import numpy as np
import pytest
import xarray
import zarr

import remotedram
from remotedram import versions
from remotedram.zarr import VersionStore


@pytest.fixture
def plain(address):
    with remotedram.Client(address) as client:
        yield client


def commit(client, values, **options):
    with versions.begin(client, "name") as transaction:
        transaction.put_many(values)
        return transaction.commit(**options)


def test_a_transaction_appears_at_once_and_a_snapshot_stays(client):
    large = np.arange(3 << 20, dtype="uint32")
    assert commit(client, {"a": b"1", "dir/large": large}, tags="first", meta=b"note") == 1
    with versions.open(client, "name") as first, versions.begin(client, "name") as transaction:
        transaction.put("a", b"2", meta=b"m")
        transaction.delete_prefix("dir/")
        assert (transaction.base, transaction.get("a"), transaction.exists("dir/large")) == (1, b"2", False)
        assert versions.open(client, "name").get("a") == b"1"
        assert transaction.commit(keep=1) == 2
        versions.untag(client, "name", "first")
        assert [entry.key for entry in first.list(delimiter="/")] == ["a", "dir/"]
        first.get_into("dir/large", copy := np.empty_like(large))
        assert np.array_equal(copy, large) and first.get("dir/large", offset=4, length=4) == large[1].tobytes()
        with pytest.raises(remotedram.DeniedError):
            first.put("a", b"")
    with pytest.raises(remotedram.ClosedError):
        first.get("a")
    (version,) = versions.history(client, "name")
    assert (version.number, version.keys, version.size, version.tags, version.transaction) == (2, 1, 1, (), transaction.id)


def test_a_block_commits_unless_it_raises_or_a_write_has_failed(plain):
    with versions.begin(plain, "name") as transaction:
        transaction.put("k", b"kept")
    with pytest.raises(ZeroDivisionError), versions.begin(plain, "name") as transaction:
        transaction.put("k", b"dropped")
        raise ZeroDivisionError
    with pytest.raises(remotedram.Error, match="cannot be committed"), versions.begin(plain, "name") as transaction:
        with pytest.raises(remotedram.TooLargeError):
            transaction.put("k" * 4097, b"")
        transaction.put("k", b"dropped")
    with pytest.raises(remotedram.ConflictError), versions.begin(plain, "name") as transaction:
        transaction.put("k", b"dropped")
        commit(plain, {"other": b""})
    assert versions.open(plain, "name").get("k") == b"kept" and versions.transactions(plain, "name") == []


def test_mistakes_are_named(plain):
    commit(plain, {"k": b""}, tags=["a", "b.1"])
    assert versions.history(plain, "name")[0].tags == ("a", "b.1") and versions.history(plain, "none") == []
    transaction = versions.begin(plain, "name")
    for call in (
        lambda: versions.open(plain, "name", 0),
        lambda: versions.open(plain, "name", ""),
        lambda: versions.keep(plain, "name", 0),
        lambda: versions.tag(plain, "name", "7"),
        lambda: transaction.commit(tags="two words"),
        lambda: transaction.commit(tags="a"),
        lambda: plain.get("name"),
    ):
        with pytest.raises(remotedram.InvalidError):
            call()
    with pytest.raises(remotedram.TooLargeError):
        transaction.commit(meta=bytes(1025))
    with pytest.raises(TypeError, match="join"):
        pickle.dumps(transaction)
    with pytest.raises(remotedram.NotFoundError, match="the latest is 1"):
        versions.open(plain, "name", 5)
    with pytest.raises(remotedram.DeadlineError):
        versions.wait(plain, "name", 1, timeout=0.05)
    assert transaction.commit() == versions.wait(plain, "name", 1) == 2


def test_other_processes_join_a_transaction_and_copy_a_snapshot(plain, run, address):
    commit(plain, {"k": b"old"})
    script = """
        import os, pickle, sys
        from remotedram import ForkError, versions

        snapshot = pickle.loads(bytes.fromhex(sys.argv[1]))
        joined = versions.join(snapshot.client, "name", bytes.fromhex(sys.argv[2]))
        joined.put("k", snapshot.get("k") * 100)
        if not os.fork():
            try:
                joined.put("k", b"")
            except ForkError:
                os._exit(snapshot.get("k") != b"old")
            os._exit(1)
        assert os.wait()[1] == 0
        print(joined.hand_over().hex())
        """
    snapshot = versions.open(plain, "name")
    with versions.begin(plain, "name") as transaction:
        transaction.merge(bytes.fromhex(run(script, pickle.dumps(snapshot).hex(), transaction.id.hex())))
    assert versions.open(plain, "name").get("k") == b"old" * 100
    plain.delete("name")
    commit(plain, {"k": b"another name's"})
    pickled = pickle.dumps(snapshot)
    assert pickle.loads(pickled).get("k") == b"old"
    snapshot.close()
    with pytest.raises(remotedram.NotFoundError, match="has dropped version 1"):
        pickle.loads(pickled).get("k")


def test_a_process_that_exits_gives_up_what_it_has_open(plain, run, address, await_empty):
    commit(plain, {"k": bytes(1000)})
    script = """
        import sys, remotedram

        client = remotedram.Client(sys.argv[1])
        snapshot, transaction = remotedram.versions.open(client, "name"), remotedram.versions.begin(client, "name")
        transaction.put("k", bytes(1000))
        """
    run(script, address)
    plain.delete("name")
    await_empty(address)


def test_a_reader_never_sees_an_array_that_is_being_replaced(plain):
    def write(value):
        with versions.begin(plain, "arrays") as transaction:
            array = zarr.open_array(VersionStore(transaction, "x"), mode="w", shape=(40, 40), chunks=(20, 20), dtype="int32")
            array[:] = value

    write(1)
    writer = threading.Thread(target=lambda: [write(value) for value in range(2, 12)])
    writer.start()
    seen = 0
    while seen < 11:
        versions.wait(plain, "arrays", seen, timeout=120)
        with versions.open(plain, "arrays") as snapshot:
            seen = snapshot.version
            assert (zarr.open_array(VersionStore(snapshot, "x"), mode="r")[:] == seen).all()
    writer.join()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_and_dask_write_and_read_versions(plain):
    first = xarray.Dataset({"t": (("time", "x"), np.arange(24.0).reshape(4, 6))}).chunk(time=2)
    with versions.begin(plain, "climate") as transaction:
        first.to_zarr(VersionStore(transaction), mode="w")
    old = VersionStore(versions.open(plain, "climate"))
    with versions.begin(plain, "climate") as transaction:
        (first + 100).to_zarr(VersionStore(transaction), append_dim="time")
    xarray.testing.assert_identical(xarray.open_zarr(pickle.loads(pickle.dumps(old))), first)
    both = xarray.open_zarr(VersionStore(versions.open(plain, "climate")))
    xarray.testing.assert_identical(both, xarray.concat([first, first + 100], "time"))
    with pytest.raises(ValueError, match=r"read-only|cannot be written"):
        zarr.open_array(old, path="t", mode="r+")[:] = 0


def test_a_long_value_is_striped(cluster, rdram):
    value = os.urandom(40 << 20)
    client, files = remotedram.Client(cluster.address), fsspec.filesystem("rdram", address=cluster.address)
    client.put("put", value)
    assert client.get("put") == value and client.get("put", offset=-5) == value[-5:]
    with pytest.raises(remotedram.InvalidError, match="whole=True"):
        client.view("put")
    client.delete("put")
    client.put("put", value[: 33 << 20], whole=True)
    assert client.view("put") == value[: 33 << 20]
    client.delete("put")
    with files.open("/file", "wb") as file:
        file.write(value[: 20 << 20])
    assert b"striped" in subprocess.check_output([rdram, "stat", "file", "--addr", cluster.address])
    files.mv("/file", "/moved")
    assert [(entry.key, entry.info.size) for entry in client.list()] == [("moved", 20 << 20)]
    with files.open("/file", "wb") as file:
        file.write(value[: 10 << 20])
    with files.transaction:
        files.cp("/file", "/copy")
    assert files.size("/copy") == 10 << 20 and files.cat("/moved") == value[: 20 << 20]
