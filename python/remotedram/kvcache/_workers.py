"""The threads that call the cache for a server whose own threads must not block."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

_Result = TypeVar("_Result")
Kind = Literal["lookup", "load", "store"]

# Each kind has its own threads, so that a request never waits behind stores. Stores have one thread because their order
# matters: a block must be in the cache before the blocks that follow it can mark it as used.
_THREADS: dict[Kind, int] = {"lookup": 4, "load": 4, "store": 1}

# A job that has waited this long fails without running. The server gets its buffers back, even if the cluster cannot keep up.
_MAX_WAIT_SECONDS = 30

_logger = logging.getLogger("remotedram.kvcache")


class Workers:
    """Runs jobs in the background. A job's future never holds an exception; read it with result_of."""

    def __init__(self) -> None:
        self._pools = {kind: ThreadPoolExecutor(count, f"remotedram-{kind}") for kind, count in _THREADS.items()}

    def submit(self, kind: Kind, job: Callable[[], _Result]) -> Future[_Result | None]:
        try:
            return self._pools[kind].submit(_run, kind, job, time.monotonic() + _MAX_WAIT_SECONDS)
        except RuntimeError:  # The workers have been closed, or the interpreter is exiting.
            refused: Future[_Result | None] = Future()
            refused.set_result(None)
            return refused

    def close(self) -> None:
        """Cancels the jobs that have not started, and waits for the others."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools.values():
            pool.shutdown()


def result_of(future: Future[_Result | None]) -> _Result | None:
    """Waits for a job, and returns None if it failed or was cancelled."""
    return None if future.cancelled() else future.result()


def _run(kind: Kind, job: Callable[[], _Result], deadline: float) -> _Result | None:
    if time.monotonic() > deadline:
        _logger.warning("dropped a %s that had waited for %d seconds", kind, _MAX_WAIT_SECONDS)
        return None
    try:
        return job()
    except Exception:
        _logger.exception("a %s failed", kind)
        return None
