"""One event loop on a thread of its own, which blocking code can call and interrupt.

On the main thread a loop would freeze between calls, and could not be used from inside an async test.
"""

import asyncio
import threading
import time
from collections.abc import Collection, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

#: How long cancelled work has to stop its sandboxes. The sweep takes what is left.
STOP_TIMEOUT_SEC = 60
#: Rollouts spend their threads on waiting, so there can be far more than cores.
MAX_THREADS = 256
#: A signal that lands on another thread is noticed only when the main one wakes.
_WAKE_SEC = 0.25

T = TypeVar("T")


class LoopThread:
    """An event loop that runs on its own thread from the start. Its methods are for other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS, "benchflow-io"))
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}
        self._thread = threading.Thread(target=self._loop.run_forever, name="benchflow-loop", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the loop, and return the future of its result.

        Unlike `run_coroutine_threadsafe`'s, this future ends only when the work has cleaned up.
        """
        future: Future[T] = Future()

        async def run_work() -> None:
            # `pytest.fail` in a user's callback and `sys.exit` must reach the caller, not end the loop.
            try:
                future.set_result(await work)
            except BaseException as error:
                future.set_exception(error)

        def on_task_done(_: object) -> None:
            # A task that is cancelled before its first step has never awaited `work`.
            work.close()
            if not future.done():
                future.set_exception(asyncio.CancelledError())
            del self._tasks[future]

        def create_task() -> None:
            self._tasks[future] = self._loop.create_task(run_work())
            self._tasks[future].add_done_callback(on_task_done)

        self._loop.call_soon_threadsafe(create_task)
        return future

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and wait for its result."""
        if threading.current_thread() is self._thread:
            work.close()
            raise RuntimeError(
                "A blocking call was made from a rollout's callback. Await the async one there."
            )
        return self.result(self.start(work))

    def result(self, future: Future[T]) -> T:
        """Wait for a future from `start`, as `wait_for_any` does, and return its result."""
        self.wait_for_any([future])
        return future.result()

    def wait_for_any(self, futures: Collection[Future[T]]) -> set[Future[T]]:
        """Wait until one of the futures has ended, and return those that have.

        An exception during the wait, such as an interrupt or pytest-timeout's, cancels them all and waits for
        their cleanup.
        """
        try:
            while True:
                done = wait(futures, _WAKE_SEC, FIRST_COMPLETED).done
                if done:
                    return done
        except BaseException:
            self.cancel(futures)
            raise

    def unfinished(self) -> set[Future[Any]]:
        """Return the futures of all work that was started and has not ended."""

        async def list_others() -> set[Future[Any]]:
            return {future for future, task in self._tasks.items() if task is not asyncio.current_task()}

        return self.call(list_others())

    def cancel(self, futures: Collection[Future[Any]]) -> None:
        """Cancel the futures' work, and wait up to `STOP_TIMEOUT_SEC` until it has stopped."""
        to_cancel = list(futures)

        def cancel_tasks() -> None:
            for future in to_cancel:
                if (task := self._tasks.get(future)) and not task.cancelling():
                    task.cancel()

        self._loop.call_soon_threadsafe(cancel_tasks)
        deadline = time.monotonic() + STOP_TIMEOUT_SEC
        while wait(to_cancel, _WAKE_SEC).not_done and time.monotonic() < deadline:
            pass

    def close(self) -> None:
        """Cancel whatever still runs on the loop, and end its thread."""
        self.call(self._cancel_remaining_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(STOP_TIMEOUT_SEC)
        if not self._thread.is_alive():
            self._loop.close()

    async def _cancel_remaining_tasks(self) -> None:
        remaining = asyncio.all_tasks() - {asyncio.current_task()}
        for task in remaining:
            task.cancel()
        if remaining:
            await asyncio.wait(remaining, timeout=1)
        await self._loop.shutdown_asyncgens()
