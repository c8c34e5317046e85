"""Each script runs in a fresh interpreter, which has not loaded the library."""

import subprocess
import sys
import textwrap
import time

import pytest

import remotedram


def run(script, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *arguments], capture_output=True, text=True, timeout=120, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_workers_forked_after_connecting_are_told_the_fix(transport):
    output = run(
        """
        import asyncio, os, sys, threading, remotedram, zarr
        from remotedram.zarr import ZarrStore

        node = remotedram.LocalNode("16MiB")
        client = remotedram.Client(node.address, transport=sys.argv[1], devices="none")
        array = zarr.create_array(ZarrStore(node.address), shape=(4,), dtype="i4")
        client.put("k", b"value")
        view, buffer = client.view("k"), client.alloc(100)
        threading.Thread(target=lambda: [client.get("k") for _ in range(5000)], daemon=True).start()
        for call in [
            lambda: client.get("k"),
            lambda: remotedram.Client(node.address),
            lambda: asyncio.run(remotedram.AsyncClient(node.address).get("k")),
            lambda: array[:],
        ]:
            if (pid := os.fork()) == 0:
                try:
                    call()
                except remotedram.ForkError as error:
                    print(error)
                client.close()
                del view, buffer
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
        assert client.get("k") == view == b"value"
        """,
        transport,
    )
    assert output.count('multiprocessing_context="spawn"') == 4


def test_workers_forked_before_connecting_work(address):
    run(
        """
        import multiprocessing, sys, zarr
        from remotedram.zarr import ZarrStore

        store = ZarrStore(sys.argv[1])
        def work(i):
            zarr.create_array(store, name=str(i), shape=(1,), dtype="i4")[0] = i
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range(4))
        assert [zarr.open_array(store, path=str(i))[0] for i in range(4)] == [0, 1, 2, 3]
        """,
        address,
    )


def test_loading_leaves_signals_and_the_environment_alone(address):
    run(
        """
        import os, signal, subprocess, sys, remotedram

        hangups = []
        signal.signal(signal.SIGHUP, lambda *_: hangups.append(1))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        before = subprocess.check_output("env")
        remotedram.Client(sys.argv[1], transport="ucx", devices="none").put("k", b"")
        assert subprocess.check_output("env") == before
        signal.raise_signal(signal.SIGHUP)
        assert hangups
        try:
            signal.raise_signal(signal.SIGINT)
            sys.exit("not interrupted")
        except KeyboardInterrupt:
            pass
        """,
        address,
    )


def test_a_local_node_ends_with_its_owner():
    address = run("import os, remotedram; node = remotedram.LocalNode('4MiB'); print(node.address, flush=True); os._exit(0)")
    with pytest.raises(remotedram.UnavailableError):
        for _ in range(1000):
            remotedram.Client(address).close()
            time.sleep(0.05)


def test_an_exit_handler_can_still_make_calls(address):
    run(
        """
        import asyncio, atexit, sys

        loop = asyncio.new_event_loop()
        atexit.register(lambda: loop.run_until_complete(client.put("k", b"last")))
        import remotedram
        client = remotedram.AsyncClient(sys.argv[1])
        loop.run_until_complete(client.put("k", b"first"))
        """,
        address,
    )
    assert remotedram.Client(address).get("k") == b"last"
