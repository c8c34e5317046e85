import contextlib
import errno
import gzip
import io
import os
import pickle
import random
import subprocess
import sys
import time
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
import xarray
import zarr
from fsspec.tests import abstract

import remotedram
from remotedram.fsspec import _writing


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


class FixturesWithHost(Fixtures):
    @pytest.fixture
    def fs_path(self, address):
        return f"{address}/base"


class TestCopyWithHost(abstract.AbstractCopyTests, FixturesWithHost):
    pass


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
    parts = [random.bytes(size) for size in random.choice([0, 1, 60_000, 70_000, 3 << 20], 40)]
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


# The ways to open a file for writing, each with a piece to write.
OPENERS = {
    "bytes": lambda fs, url: (fs.open(url, "wb"), b"new"),
    "streamed": lambda fs, url: (fs.open(url, "wb"), b"new" * (3 << 20)),
    "text": lambda fs, url: (fs.open(url, "w"), "new"),
    "gzip": lambda fs, url: (fs.open(url, "wb", compression="gzip"), b"new"),
    "gzip text": lambda fs, url: (fs.open(url, "w", compression="gzip"), "new"),
    "fsspec.open": lambda fs, url: (fsspec.open(url, "wb"), b"new"),
    "fsspec.open gzip, opened": lambda fs, url: (fsspec.open(url, "wb", compression="gzip").open(), b"new"),
    "fsspec.open gzip text": lambda fs, url: (fsspec.open(url, "wt", compression="gzip"), "new"),
}


@pytest.mark.parametrize("way", OPENERS)
def test_a_file_replaces_the_old_one_only_if_it_is_closed_well(fs, address, way):
    url = f"rdram://{address}/f"
    fs.pipe(url, b"old")
    for failure in (RuntimeError, KeyboardInterrupt):
        opened, piece = OPENERS[way](fs, url)
        with pytest.raises(failure), opened as file:
            file.write(piece)
            raise failure
        assert fs.cat(url) == b"old"

    opened, piece = OPENERS[way](fs, url)
    opened.__enter__().write(piece)
    with pytest.warns(RuntimeWarning, match="never closed"):
        del opened
    assert fs.cat(url) == b"old"

    # An emergency save begins and ends while an exception is being handled.
    try:
        raise RuntimeError
    except RuntimeError:
        opened, piece = OPENERS[way](fs, url)
        with opened as file:
            file.write(piece)
    assert (gzip.decompress(fs.cat(url)) if "gzip" in way else fs.cat(url)).startswith(b"new")


def test_a_file_that_is_closed_in_a_handler_is_not_lost_in_silence(fs):
    file = fs.open("/f", "wb")
    with pytest.raises(KeyError, match="has not stored '/f'"):
        try:
            raise KeyError
        except KeyError:
            file.close()
    assert not fs.exists("/f")


def test_the_end_of_an_iteration_is_no_failure(fs):
    file = fs.open("/f", "wb")
    try:
        next(iter([]))
    except StopIteration:
        file.close()
    assert fs.exists("/f")


def test_other_ways_to_leave_a_file_keep_the_old_one_and_say_so(fs, address):
    class Owner:
        def __init__(self):
            self.file = fs.open("/f", "wb")

        def __del__(self):
            self.file.close()

    def sink():
        with fs.open("/f", "w") as file:
            yield file.write("half")

    fs.pipe("/f", b"old")
    for leave in (Owner, lambda: next(sink())):
        with pytest.warns(RuntimeWarning, match="not stored"):
            leave()
    with pytest.raises(ValueError, match="not closed before its commit"), fs.transaction:
        (unclosed := fs.open("/f", "wb")).write(b"half")
    with pytest.raises(KeyboardInterrupt), fsspec.open(f"simplecache::rdram://{address}/f", "wb") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert fs.cat("/f") == b"old" and unclosed.closed
    with fsspec.open(f"simplecache::rdram://{address}/f", "wb") as file:
        file.write(b"new")
    assert fs.cat("/f") == b"new"


def test_a_file_that_lacks_a_piece_is_not_stored():
    with remotedram.LocalNode("16MiB") as node:
        fs = fsspec.filesystem("rdram", address=node.address)
        with fs.open("/f", "wb") as file, contextlib.suppress(remotedram.TooLargeError):
            file.write(bytes(32 << 20))
        assert not fs.exists("/f")


@pytest.mark.parametrize("mode", ["wb", "ab", "w+b", "r+b", "a+b"])
def test_writes_and_seeks_agree_with_a_local_file(address, transport, tmp_path, monkeypatch, seed, mode):
    fs, chance = fsspec.filesystem("rdram", address=address, transport=transport, devices="none"), random.Random(seed)
    monkeypatch.setattr(_writing, "_STREAM_FROM", 1000)
    monkeypatch.setattr(_writing, "_GATHER", 100)
    for _ in range(20):
        fs.pipe("/f", b"old bytes")
        (tmp_path / "f").write_bytes(b"old bytes")
        with fs.open("/f", mode) as ours, open(tmp_path / "f", mode, buffering=0) as local:
            for _ in range(chance.randrange(12)):
                calls = [("write", chance.randbytes(chance.choice([1, 70, 600, 300_000])))] * 6
                calls += [("seek", chance.randrange(2000)), ("seek", 0, io.SEEK_END), ("truncate", chance.randrange(2000))]
                name, *arguments = chance.choice(calls + [("read", 50)] * ("+" in mode))
                assert getattr(ours, name)(*arguments) == getattr(local, name)(*arguments)
                assert ours.tell() == local.tell()
        assert fs.cat("/f") == (tmp_path / "f").read_bytes()


def test_a_zip_file_with_a_large_member(fs):
    with fs.open("/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("large", large := os.urandom(9 << 20))
        archive.writestr("small", b"small")
    with fs.open("/a.zip") as file, zipfile.ZipFile(file) as archive:
        assert (archive.read("large"), archive.read("small")) == (large, b"small")


def test_names_lead_back_to_their_cluster(address):
    with remotedram.LocalNode("16MiB") as other:
        for host in (address, other.address):
            remotedram.Client(host).put("data/a.csv", host.encode())
        for host in (address, other.address):
            fs, path = fsspec.url_to_fs(f"rdram://{host}/data/a.csv")
            assert fs.glob(f"rdram://{host}/data/*.csv") == fs.find(host) == [path] == [f"{host}/data/a.csv"]
            for url in ("rdram://" + path, fs.unstrip_protocol(path), fs.unstrip_protocol("data/a.csv")):
                with fsspec.open(url) as file:
                    assert file.read() == host.encode()
        assert (fs.ls("data", detail=False), fs.ls("/data", detail=False)) == (["data/a.csv"], ["/data/a.csv"])
        with pytest.raises(remotedram.InvalidError, match="not on this file system"):
            fsspec.open_files([f"rdram://{host}/data/a.csv" for host in (address, other.address)]).__enter__()
    fs = fsspec.filesystem("rdram", address=address)
    fs.pipe({"/node1:7400/a": b"1", "at=12:30/a": b"2"})
    assert fs.cat(fs.find("")) == {"/node1:7400/a": b"1", "at=12:30/a": b"2", "data/a.csv": address.encode()}


def test_a_rewritten_file_has_a_new_time_and_etag(fs):
    fs.pipe("/f", b"first")
    first, reader = fs.info("/f"), pickle.dumps(fs.open("/f"))
    fs.pipe("/f", b"other")
    second = fs.info("/f")
    assert first["ETag"] != second["ETag"] and first["mtime"] < second["mtime"] <= time.time()
    assert fs.modified("/f").timestamp() == pytest.approx(second["mtime"], abs=1e-3, rel=0)
    with pytest.raises(OSError, match="Stale"):
        pickle.loads(reader).read()


@pytest.mark.parametrize("odd", ["run[1]", "run?", "r*1"])
def test_a_name_that_exists_is_no_pattern(fs, tmp_path, odd):
    fs.pipe({f"/{odd}/x": b"odd", f"/{odd}/y": b"odd", "/run1/x": b"plain", "/run1/z": b"plain", "/to/kept": b""})
    assert fs.cat(f"/{odd}/x") == b"odd" and fs.glob(f"/{odd}") == [f"/{odd}"]
    assert fs.glob(f"/{odd}/*") == [f"/{odd}/x", f"/{odd}/y"]
    fs.copy(f"/{odd}", "/to", recursive=True)
    fs.copy(f"/{odd}/x", "/to/file")
    fs.get(f"/{odd}", str(tmp_path), recursive=True)
    (tmp_path / "run1").mkdir()
    (tmp_path / "run1/x").write_bytes(b"plain")
    fs.put(str(tmp_path / odd), "/to/put", recursive=True)
    fs.put(f"{tmp_path / odd}/x*", "/to/some/")
    fs.mv(f"/{odd}/y", "/to/moved")
    copies = ["file", "moved", "put/x", "put/y", "some/x", f"{odd}/x", f"{odd}/y"]
    assert fs.cat(fs.find("/to")) == {"/to/kept": b""} | {f"/to/{name}": b"odd" for name in copies}
    with pytest.raises(FileNotFoundError):
        fs.rm(f"/{odd}/z")
    fs.rm(f"/{odd}", recursive=True)
    assert not fs.exists(f"/{odd}") and fs.find("/run1") == ["/run1/x", "/run1/z"]


def test_a_new_array_with_brackets_leaves_its_neighbour_alone(fs, address):
    for name in ("scan1", "scan[1]"):
        zarr.create_array(f"rdram://{address}/{name}", shape=8, chunks=2, dtype="i4", fill_value=0, overwrite=True)[:4] = 7
    zarr.open_array(f"rdram://{address}/scan[1]", mode="r+")[:] = 0
    assert zarr.open_array(f"rdram://{address}/scan1")[:].tolist() == [7] * 4 + [0] * 4
    for call in (lambda: fs.mv("/scan[0-9]", "/moved", recursive=True), lambda: fs.rm("/scan[0-9]/*", recursive=True)):
        with pytest.raises(FileNotFoundError):
            call()
    fs.rm("/scan*", recursive=True)
    assert fs.ls("/") == []


def test_no_key_is_fetched_to_outside_the_target(fs, tmp_path):
    fs.pipe({"/up/fine": b"", "/up/../escaped": b""})
    with pytest.raises(ValueError, match="outside the target"):
        fs.get("/up", str(tmp_path / "in"), recursive=True)
    assert list(tmp_path.iterdir()) == []
