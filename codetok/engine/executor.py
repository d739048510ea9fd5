"""The executor interface, and its thread pool implementation.

A task returns a result and a payload. The result is small and is sent to the driver. The payload,
such as a batch's text or a count table, stays on the worker until another task consumes it.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from codetok.common.concurrency import get_cpu_count, run_in_background
from codetok.corpus.blocks import Block

TaskFunction = Callable[..., tuple[Any, Any]]
# A "read on" task reuses its predecessor's open file, so it must run in the same process.
TaskKind = Literal["read", "read on", "compute"]


class TaskHandle(Protocol):
    """A submitted task. Passed as an argument of another task, it resolves to its payload."""

    def get_result(self) -> Any: ...

    def get_payload(self) -> Any: ...


class Executor(Protocol):
    @property
    def is_local(self) -> bool: ...

    @property
    def thread_count(self) -> int:
        """Return the number of tasks that can run concurrently."""

    def submit(
        self,
        task: TaskFunction,
        *arguments: Any,
        kind: TaskKind = "compute",
        downloads: bool = False,
    ) -> TaskHandle: ...

    def discard_tasks(self, tasks: Iterable[TaskHandle]) -> None:
        """Release prefetched `tasks` whose results are not needed."""

    def prepare_block(self, block: Block) -> Block:
        """Return `block` in a form that is safe to send to a task."""

    def can_write_to_parent(self, path: Path) -> bool:
        """Return whether every worker can see the file `path` and write to its directory."""


@dataclass(frozen=True)
class _ThreadTaskHandle:
    future: Future[tuple[Any, Any]]

    def get_result(self) -> Any:
        return self.future.result()[0]

    def get_payload(self) -> Any:
        return self.future.result()[1]


class ThreadExecutor:
    """A thread pool executor. The kernels release the GIL, so threads use every core."""

    is_local = True

    def __init__(self, workers: int | None = None) -> None:
        self.thread_count = workers or get_cpu_count()
        self._pool = ThreadPoolExecutor(self.thread_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def submit(
        self,
        task: TaskFunction,
        *arguments: Any,
        kind: TaskKind = "compute",
        downloads: bool = False,
    ) -> TaskHandle:
        values = [
            value.get_payload() if isinstance(value, _ThreadTaskHandle) else value
            for value in arguments
        ]
        # A download can block for minutes. It gets a dedicated thread, so that it neither occupies
        # a pool thread nor delays Ctrl-C.
        submit_function = run_in_background if downloads else self._pool.submit
        return _ThreadTaskHandle(submit_function(task, *values))

    def discard_tasks(self, tasks: Iterable[TaskHandle]) -> None:
        """Wait for `tasks`: a thread that is inside Arrow at exit would abort the process."""
        wait([task.future for task in tasks if isinstance(task, _ThreadTaskHandle)])

    def prepare_block(self, block: Block) -> Block:
        return block

    def can_write_to_parent(self, path: Path) -> bool:
        return True
