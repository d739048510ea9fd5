"""Thread helpers and the fork lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import RLock, Thread
from typing import Any

# A fork waits for this lock. Importing and loading the kernels acquire other locks, on which a
# child process that was forked at that moment would deadlock.
FORK_LOCK = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=FORK_LOCK.acquire,
        after_in_parent=FORK_LOCK.release,
        after_in_child=FORK_LOCK.release,
    )


def run_in_background[T](function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Call `function` in a daemon thread, which doesn't block exit after Ctrl-C or an error."""
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=resolve_future, daemon=True).start()
    return future


def get_cpu_count() -> int:
    """Return the number of logical CPUs that this process may use."""
    return os.process_cpu_count() or 1


def map_in_threads[A, T](
    function: Callable[[A], T], items: Iterable[A], workers: int
) -> Iterator[T]:
    """Yield `function(item)` in input order, with at most `2 * workers` results buffered."""
    if workers <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(function, items, buffersize=2 * workers)
