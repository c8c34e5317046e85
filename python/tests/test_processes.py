"""Each script runs in a fresh interpreter, which has not loaded the library."""

import time

import pytest

import remotedram


def test_loading_leaves_signals_and_the_environment_alone(run, address):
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


def test_a_local_node_ends_with_its_owner(run):
    address = run("import os, remotedram; node = remotedram.LocalNode('4MiB'); print(node.address, flush=True); os._exit(0)")
    with pytest.raises(remotedram.UnavailableError):
        for _ in range(1000):
            remotedram.Client(address).close()
            time.sleep(0.05)


def test_an_exit_handler_can_still_make_calls(run, address):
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
