import errno
import os
import pickle
import subprocess
import sys

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
import xarray
from fsspec.tests import abstract

import remotedram


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, address):
        return fsspec.filesystem("rdram", address=address)

    @pytest.fixture
    def fs_path(self):
        return "/base"

    @pytest.fixture
    def supports_empty_directories(self):
        return False


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


@pytest.fixture
def fs(address):
    return fsspec.filesystem("rdram", address=address)


def test_a_url_needs_no_import(address):
    script = f"import pandas; pandas.DataFrame({{'a': [1, 2]}}).to_csv('rdram://{address}/t/a?b#c.csv', index=False)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert remotedram.Client(address).get("t/a?b#c.csv") == b"a\n1\n2\n"


def test_pandas_xarray_and_torch(address):
    url = f"rdram://{address}/results"
    frame = pd.DataFrame({"a": range(100_000)})
    frame.to_csv(f"{url}/a.csv.gz", index=False)
    assert pd.read_csv(f"{url}/a.csv.gz").equals(frame)

    dataset = xarray.Dataset({"t": ("x", np.arange(100.0))})
    dataset.chunk(x=10).to_zarr(f"{url}/t.zarr", consolidated=False)
    assert xarray.open_zarr(f"{url}/t.zarr", consolidated=False).equals(dataset)

    weights = torch.rand(1000, 1000)
    with fsspec.open(f"{url}/w.pt", "wb") as file:
        torch.save({"w": weights}, file)
    with fsspec.open(f"{url}/w.pt") as file:
        assert torch.equal(torch.load(file)["w"], weights)


def test_ranges_are_slices(fs):
    fs.pipe("/f", value := bytes(range(10)))
    bounds = [None, -12, -3, 0, 2, 10, 12]
    for start in bounds:
        for end in bounds:
            assert fs.cat_file("/f", start, end) == value[start:end]


def test_writes_of_all_sizes_keep_their_order(address, transport, seed):
    fs, random = fsspec.filesystem("rdram", address=address, transport=transport, devices="none"), np.random.default_rng(seed)
    parts = [random.bytes(size) for size in random.choice([0, 1, 60_000, 70_000, 3 << 20], 30)]
    with fs.open("/f", "wb", block_size=100_000) as file:
        assert [file.write(part) for part in parts] == [len(part) for part in parts]
        assert not fs.exists("/f")
    with fs.open("/f", "ab") as file:
        file.write(b"end")
        assert file.tell() == sum(map(len, parts)) + 3
    with pickle.loads(pickle.dumps(fs)).open("/f") as file:
        for part in parts:
            assert file.readinto(room := bytearray(len(part))) == len(part) and room == part
        assert file.read() == b"end"


def test_a_failed_write_or_transaction_leaves_the_old_file(fs):
    fs.pipe("/f", b"old")
    with pytest.raises(ZeroDivisionError), fs.open("/f", "wb") as file:
        file.write(bytes(1 << 20))
        file.write(1 // 0)
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.pipe("/f", b"new")
        fs.pipe("/g", 1 // 0)
    assert fs.cat("/f") == b"old"
    with fs.transaction:
        fs.pipe("/f", b"new")
        assert fs.cat("/f") == b"old"
    assert fs.cat("/f") == b"new"


def test_racing_users_get_errors(fs):
    fs.pipe("/f", bytes(1 << 20))
    reader, appender, creator = fs.open("/f"), fs.open("/f", "ab"), fs.open("/g", "xb")
    reader.read(1)
    fs.pipe({"/f": b"1" * (1 << 20), "/g": b"first"})
    for late, number in [(reader.read, errno.ESTALE), (appender.close, errno.ESTALE), (creator.close, errno.EEXIST)]:
        with pytest.raises(OSError) as raised:
            late()
        assert raised.value.errno == number
    assert fs.cat("/g") == b"first" and fs.size("/f") == 1 << 20


def test_moves_and_removals_lose_nothing(fs):
    fs.pipe(files := {"/a/f": b"1", "/a/d/f": b"2", "/a/a/f": b"3"})
    for source, target in [
        ("/a/f", "a/f"),
        ("/a/f", "/a"),
        ("/a", "/"),
        ("/a/", "/"),
        (["/a"], ["/b"]),
        (["/a/f", "/a/d/f"], "/b/"),
        (["/a/f", "/a/d/f"], ["/b"]),
        (["/a/f", "/a/d/f"], ["/b", "/a/f"]),
    ]:
        with pytest.raises(OSError):
            fs.mv(source, target, recursive=True)
    with pytest.raises(remotedram.InvalidError, match="transaction"), fs.transaction:
        fs.mv("/a/f", "/b")
    for call in (fs.rm, fs.open, lambda url: fs.mv("/a/d/f", url)):
        with pytest.raises(remotedram.InvalidError, match="not on this file system"):
            call("rdram://127.0.0.1:1/a/f")
    for call, path, error in [(fs.rm, "/a", IsADirectoryError), (fs.rm, "/b", FileNotFoundError), (fs.rmdir, "/a", OSError)]:
        with pytest.raises(error):
            call(path)
    fs.mv("/a", "/b", recursive=True)
    assert fs.cat(fs.find("/")) == {"/b" + name[2:]: value for name, value in files.items()}
    fs.rm("/b", recursive=True)
    assert fs.ls("/") == []


def test_an_outage_is_no_missing_file(address, frozen):
    fs = fsspec.filesystem("rdram", address=address, transport="grpc", timeout=0.2)
    with frozen():
        for call in (fs.exists, fs.isdir, fs.isfile, fs.find):
            with pytest.raises((remotedram.DeadlineError, remotedram.UnavailableError)):
                call("/a")


def test_a_cache_is_refused_unless_asked_for():
    with remotedram.LocalNode("16MiB", mode="cache") as node:
        url = f"rdram://{node.address}/t.zarr"
        for call in (lambda: xarray.open_zarr(url), lambda: fsspec.open(url, "wb").open()):
            with pytest.raises(PermissionError):
                call()
        with fsspec.open(url, "wb", allow_loss=True) as file:
            file.write(value := os.urandom(10))
        assert remotedram.Client(node.address).get("t.zarr") == value
