"""Each script forks in a fresh interpreter, so that no child carries pytest along."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import remotedram

IN_CHILD = """
import os, sys, traceback, remotedram

def start(work):
    if (pid := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)
    return pid

def finish(pid):
    assert os.waitpid(pid, 0)[1] == 0

def connect():
    return remotedram.Client(sys.argv[1], transport=sys.argv[2], devices="none")
"""


@pytest.fixture(params=["shm", "ucx", "tcp", "grpc"])
def transport(request):
    """Adds UCX to the usual paths, since a child needs its own copy of that library."""
    return request.param


@pytest.fixture
def forking(run, address, transport):
    return lambda script: run(IN_CHILD + textwrap.dedent(script), address, transport)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_kind_of_client_works_in_children_and_theirs(forking):
    forking(
        """
        import asyncio, fsspec, zarr
        from remotedram.zarr import ZarrStore

        client, later = connect(), remotedram.AsyncClient(sys.argv[1], transport=sys.argv[2], devices="none")
        large = os.urandom(3 << 20)
        array = zarr.create_array(ZarrStore(sys.argv[1], "a"), shape=(8,), dtype="i4")
        client.put("file", large)
        file = fsspec.open(f"rdram://{sys.argv[1]}/file").open()
        assert asyncio.run(later.exists("file"))

        def work(depth):
            for one in (client, connect()):
                one.put("k", large)
                assert one.view("k") == one.get("k") == large and one.path().startswith(sys.argv[2])
            assert asyncio.run(later.get("k")) == large and file.read(1 << 19) == large[depth << 19 :][: 1 << 19]
            array[depth] = depth + 1
            if depth < 3:
                finish(start(lambda: work(depth + 1)))

        finish(start(lambda: work(0)))
        assert array[:4].tolist() == [1, 2, 3, 4] and client.get("k") == large
        """
    )


def test_children_of_one_parent_write_at_once_as_separate_clients(run, address):
    """Go seeds its random numbers from the bytes at AT_RANDOM, which a fork copies, and leaves some of those numbers there."""
    script = """
        import ctypes

        AT_RANDOM, getauxval = 25, ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_void_p

        def work(child):
            with connect() as client:
                for i in range(200):
                    client.put(f"{child}/{i}", ctypes.string_at(getauxval(AT_RANDOM), 16))

        for pid in [start(lambda: work(child)) for child in range(4)]:
            finish(pid)
        client = connect()
        assert len(list(client.list())) == 800 and len({client.get(f"{child}/0") for child in range(4)}) == 4
        """
    run(IN_CHILD + textwrap.dedent(script), address, "tcp")


def test_forks_while_other_threads_connect_and_call(forking):
    forking(
        """
        import threading

        # This loads the library, but not UCX's modules. The first forks fall within that.
        client, done = remotedram.Client(sys.argv[1], transport="grpc"), threading.Event()
        client.put("k", b"value")

        def keep_busy():
            while not done.is_set():
                with connect() as other:
                    assert other.get("k") == client.get("k") == b"value"

        def work():
            files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            assert "memfd:remotedram" not in "".join([*files, open("/proc/self/maps").read()])
            assert connect().get("k") == client.get("k") == b"value"

        busy = threading.Thread(target=keep_busy)
        busy.start()
        try:
            for child in [start(work) for _ in range(10)]:
                finish(child)
        finally:
            done.set()
        busy.join()
        """
    )


def test_a_fork_waits_while_ucx_loads_its_modules(run, address, tmp_path, monkeypatch):
    """glibc marks each dependency of a library while it loads that library, and later loads skip whatever is marked.

    A child that was forked at that moment would keep the marks, so its copy of UCX could not link to libucm.
    To hold the loader there, a named pipe takes the place of the driver that UCX's CUDA module depends on.
    """
    driver = tmp_path / "libcuda.so.1"
    os.mkfifo(driver)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    script = """
        import threading

        driver, loading, forked = sys.argv[3], threading.Event(), threading.Event()

        def hold_the_loader():
            # This returns once the loader has opened the pipe, which it then reads until this end closes.
            with open(driver, "wb"):
                os.unlink(driver)
                loading.set()
                forked.wait(1)  # A fork that waits as it should lets this time out.

        def work():
            with connect() as client:
                client.put("k", b"value")

        threading.Thread(target=hold_the_loader, daemon=True).start()
        connecting = threading.Thread(target=work)
        connecting.start()
        assert loading.wait(60), "UCX did not look for the CUDA driver"
        child = start(work)
        forked.set()
        finish(child)
        connecting.join()
        """
    run(IN_CHILD + textwrap.dedent(script), address, "ucx", driver)


def test_a_child_has_none_of_its_parents_sockets_or_mappings(forking):
    forking(
        """
        import socket, subprocess

        def sockets():
            links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
            return {os.readlink(link) for link in links if os.path.lexists(link) and os.readlink(link).startswith("socket:")}

        connect().close()
        own = socket.socketpair()  # which take descriptors that the library had
        client, users = connect(), {os.readlink(f"/proc/self/fd/{one.fileno()}") for one in own}
        client.put("k", bytes(1 << 20))
        assert sockets() > users

        def work():
            assert sockets() == users, sockets()
            assert "memfd:remotedram" not in open("/proc/self/maps").read()

        finish(start(work))
        assert b"socket:" not in subprocess.check_output("ls -l /proc/self/fd", shell=True, close_fds=False, stdin=subprocess.DEVNULL)
        """
    )


def test_an_inherited_view_outlasts_its_parents(forking):
    forking(
        """
        client, sizes = connect(), [1, 300, 5000, 3 << 20]
        client.put_many({str(size): b"a" * size for size in sizes})
        views, buffer = [client.view(str(size)) for size in sizes], client.alloc(10)
        twin = client.view(str(sizes[-1]))
        finish(start(lambda: None))
        del twin  # which shares the copy that the fork has made
        reader, writer = os.pipe()

        def work():
            os.read(reader, 1)
            assert [bytes(view) for view in views] == [b"a" * size for size in sizes] and buffer == bytes(10)
            views.clear()

        child = start(work)
        views.clear()
        client.delete_prefix("")
        client.put_many({str(size): b"b" * size for size in sizes})
        os.write(writer, b"1")
        finish(child)
        """
    )


def test_a_child_neither_uses_nor_ends_its_parents_files_and_groups(run, address):
    script = """
        import fsspec, pytest
        from remotedram.collective import Group

        fs = fsspec.filesystem("rdram", address=sys.argv[1])
        small, large, group = fs.open("/small", "wb"), fs.open("/large", "wb"), Group(connect(), "g", 1, 0)
        large.write(bytes(9 << 20))
        if (pid := os.fork()) == 0:
            for call in (small.close, lambda: large.write(bytes(9 << 20)), group.barrier):
                with pytest.raises(remotedram.ForkError, match="before a fork"):
                    call()
            sys.exit()
        finish(pid)
        assert not fs.exists("/small")
        large.close(), small.close(), group.barrier()
        assert fs.size("/large") == 9 << 20
        """
    run(IN_CHILD + textwrap.dedent(script), address, "shm")


def test_a_killed_writers_memory_returns_while_its_child_lives(processes, address, node_status):
    script = """
        import fsspec, time

        node = remotedram.LocalNode("4MiB")
        file = fsspec.filesystem("rdram", address=sys.argv[1]).open("/f", "wb")
        file.write(bytes(16 << 20))
        connect().put("k", bytes(1 << 20))
        view = connect().view("k")
        print(node.address, start(lambda: os.read(0, 1)), flush=True)
        time.sleep(300)
        """
    writer = processes(sys.executable, "-c", IN_CHILD + textwrap.dedent(script), address, "shm", stdin=subprocess.PIPE)
    own_node, child = writer.stdout.readline().split()

    def is_held():
        pool = node_status(address)["pool"]
        return int(pool.get("held_bytes", 0)) + int(pool.get("quarantined_bytes", 0)) > 0

    def own_node_answers():
        try:
            remotedram.Client(own_node).close()
        except remotedram.UnavailableError:
            return False
        return True

    assert is_held() and own_node_answers()
    writer.kill()
    until(lambda: not is_held() and not own_node_answers())
    os.kill(int(child), signal.SIGKILL)  # which fails unless the child was still there


def test_workers_forked_before_connecting_work(run, address):
    script = """
        import multiprocessing, sys, zarr
        from remotedram.zarr import ZarrStore

        store = ZarrStore(sys.argv[1])
        def work(i):
            zarr.create_array(store, name=str(i), shape=(1,), dtype="i4")[0] = i
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(4))
        assert [zarr.open_array(store, path=str(i))[0] for i in range(4)] == [0, 1, 2, 3]
        """
    run(script, address)


def test_a_default_data_loader_before_and_after_a_checkpoint(run, address):
    script = """
        import sys, warnings, remotedram, torch, torch.distributed.checkpoint as dcp
        from remotedram.checkpoint import CheckpointReader, CheckpointWriter

        warnings.simplefilter("ignore")
        client, url = remotedram.Client(sys.argv[1]), f"rdram://{sys.argv[1]}/run"
        client.put_many({str(i): bytes([i]) * 100_000 for i in range(16)})

        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, i):
                view = client.view(str(i))
                # A view is the node's own memory, with no copy.
                address = torch.frombuffer(view, dtype=torch.uint8).data_ptr()
                spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if "memfd:remotedram" in line]
                assert any(int(start, 16) <= address < int(end, 16) for start, end in spans)
                return view[-1]

        loader = torch.utils.data.DataLoader(Samples(), num_workers=4, batch_size=2)
        for epoch in range(2):
            saving = dcp.async_save({"epoch": torch.tensor(epoch)}, storage_writer=CheckpointWriter(url))
            assert torch.cat(list(loader)).tolist() == list(range(16))
            saving.result()
        dcp.load(state := {"epoch": torch.tensor(0)}, storage_reader=CheckpointReader(url))
        assert state["epoch"] == 1
        """
    run(script, address)
