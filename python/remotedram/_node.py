import os
import select
import subprocess
import tempfile
import weakref
from typing import Self

from ._errors import Error
from ._library import PREFIX

# A node takes its memory before it serves, and a lot of memory takes a while.
_START_SECONDS = 600


class LocalNode:
    """A node in a child process, for notebooks and tests.

    It stops at close, when it is garbage, or when this process ends. Without a data folder, its values are then lost.
    """

    def __init__(
        self,
        memory: int | str = "1GiB",
        *,
        listen: str = "127.0.0.1:0",
        mode: str | None = None,
        data_dir: str | os.PathLike[str] | None = None,
        disk: int | str | None = None,
        durability: str | None = None,
        secrets: str | os.PathLike[str] | None = None,
    ) -> None:
        """Returns once the node serves. The arguments are the flags of `rdram serve`; a size is bytes, or such as "4GiB"."""
        command = [str(PREFIX / "bin" / "rdram"), "serve", f"--memory={memory}", f"--listen={listen}", "--until-input-ends"]
        flags = {"mode": mode, "data-dir": data_dir if data_dir is None else os.fsdecode(data_dir), "disk": disk, "durability": durability}
        flags["secrets"] = secrets if secrets is None else os.fsdecode(secrets)
        command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
        # The user's settings are for another cluster, which this node must not join.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RDRAM_")}
        with tempfile.TemporaryFile() as log:
            # In a session of its own, the node survives the Ctrl-C that interrupts a notebook's cell.
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
            )
            self._stop = weakref.finalize(self, _stop, self._process, os.getpid(), data_dir is not None)
            _nodes.add(self)
            try:
                self._address = _await_address(self._process)
            except BaseException:
                self.close()
                raise
            if not self._address:
                self.close()
                log.seek(0)
                reason = log.read().decode(errors="replace").partition("\nRun '")[0].strip()
                raise Error(f"the node did not start: {reason or 'it gave no reason'}")

    @property
    def address(self) -> str:
        return self._address

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalNode at {self._address}>"


_nodes: weakref.WeakSet[LocalNode] = weakref.WeakSet()


def _disown_in_child() -> None:
    """A node ends when its input does, so a forked child must not keep that open."""
    for node in _nodes:
        for pipe in (node._process.stdin, node._process.stdout):
            if pipe is not None:
                pipe.close()


os.register_at_fork(after_in_child=_disown_in_child)


def _await_address(process: "subprocess.Popen[bytes]") -> str:
    assert process.stdout is not None
    output = select.poll()
    output.register(process.stdout, select.POLLIN)
    return process.stdout.readline().decode().removeprefix("ready ").strip() if output.poll(_START_SECONDS * 1000) else ""


def _stop(process: "subprocess.Popen[bytes]", owner: int, saves: bool) -> None:
    # A forked worker that exits must not take its parent's node with it.
    if os.getpid() == owner:
        with process:
            if saves:
                process.terminate()
            else:
                process.kill()
