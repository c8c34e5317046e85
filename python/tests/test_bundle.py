"""The wheel's UCX keeps to its own files and settings. host_libraries_on_rdma.py tests the same with RDMA devices."""

import shutil
from pathlib import Path

import pytest

import remotedram
from remotedram._library import PREFIX

pytestmark = pytest.mark.skipif(not (PREFIX / "lib/remotedram").is_dir(), reason="this wheel uses the host's UCX")


def test_a_process_and_its_forks_read_the_bundled_settings(run, address, tmp_path, monkeypatch):
    package = shutil.copytree(Path(remotedram.__file__).parent, tmp_path / "remotedram", ignore=shutil.ignore_patterns("rdram"))
    settings = package / "_prefix/lib/remotedram/etc/ucx/ucx.conf"
    settings.write_text(f"UCX_LOG_LEVEL=info\nUCX_LOG_FILE={tmp_path}/%p.log\n" + settings.read_text())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pids = run(
        """
        import os, sys, remotedram

        for generation in range(3):
            remotedram.Client(sys.argv[1], transport="ucx", devices="none").put("k", b"value")
            print(os.getpid(), flush=True)
            if generation < 2 and os.fork() != 0:
                os.wait()
                break
        os._exit(0)
        """,
        address,
    ).split()
    assert len(pids) == 3
    assert {log.stem for log in tmp_path.glob("*.log")} == set(pids)


def test_the_c_library_leaves_libc_for_another_ucx_to_hook(run, monkeypatch):
    monkeypatch.setenv("UCX_MEM_EVENTS", "y")
    run(
        """
        import ctypes, sys

        munmap = ctypes.cast(ctypes.CDLL("libc.so.6").munmap, ctypes.c_void_p)
        code = ctypes.string_at(munmap, 16)
        ctypes.CDLL(sys.argv[1])
        assert ctypes.string_at(munmap, 16) == code
        """,
        PREFIX / "lib/librdram.so",
    )
