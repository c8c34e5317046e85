"""Runs batches in the library's background, and wakes asyncio's loop when they are done."""

import asyncio
import os
import select
import weakref

from . import _core
from ._batch import Batch
from ._calls import Call, T
from ._constants import Verb
from ._errors import FullError

# Below the library's limit, so that more calls wait instead of failing.
_MAX_IN_FLIGHT = 4096
# Waits count apart, and never queue: what would end them may be queued behind them.
_MAX_WAITS = 32768


class _LoopQueue:
    """One loop's queue, which lives as long as the loop polls it.

    A signal handler may raise between any two lines here, so no step may be the only record of a completion.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = weakref.ref(loop)
        self._queue = _core.Queue()
        self._room, self._room_for_waits = asyncio.Semaphore(_MAX_IN_FLIGHT), asyncio.Semaphore(_MAX_WAITS)
        self._waiters: dict[_core.Ops, asyncio.Future[None]] = {}
        self._finished: list[_core.Ops] = []
        loop.add_reader(self._queue.fileno(), self._collect)

    def _collect(self) -> None:
        self._deliver()
        # A loop that a child has inherited may still report its parent's queue.
        if not self._queue.handle.is_inherited:
            self._queue.collect(self._finished)
            self._deliver()

    def _deliver(self) -> None:
        for batch in self._finished:
            waiter = self._waiters.get(batch)
            if waiter and not waiter.done():
                waiter.set_result(None)
            self._waiters.pop(batch, None)
        self._finished.clear()

    async def run(self, client: _core.Handle, batch: Batch, timeout_ms: int) -> None:
        waits = batch.verb == Verb.WAIT
        if waits and self._room_for_waits.locked():
            raise FullError(f"an event loop may have {_MAX_WAITS} waits at once")
        async with self._room_for_waits if waits else self._room:
            self._queue.submit(client, batch, timeout_ms)
            cancelled = None
            # A cancelled task still waits, so that nothing touches its buffers once it has ended.
            while batch.in_flight:
                self._waiters[batch] = asyncio.get_running_loop().create_future()
                try:
                    await self._waiters[batch]
                except asyncio.CancelledError as error:
                    cancelled = error
                    self._queue.cancel(batch)
                    self._deliver()
            if cancelled is not None:
                raise cancelled


_queues: weakref.WeakValueDictionary[int, _LoopQueue] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_queues.clear)


async def run(client: _core.Handle, batch: Batch, timeout_ms: int) -> None:
    loop = asyncio.get_running_loop()
    queue = _queues.get(id(loop))
    if queue is None or queue.loop() is not loop:
        queue = _queues[id(loop)] = _LoopQueue(loop)
    await queue.run(client, batch, timeout_ms)


def run_interruptibly(client: _core.Handle, call: Call[T], timeout_ms: int) -> T:
    """Blocks in Python, where signal handlers run, instead of in the library."""
    queue = _core.Queue()
    try:
        ready = select.poll()
        ready.register(queue.fileno(), select.POLLIN)
        while True:
            batch = next(call)
            queue.submit(client, batch, timeout_ms)
            while batch.in_flight:
                ready.poll()
                queue.collect([])
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        queue.handle.close()  # which cancels the batch, and waits for it
        call.close()
