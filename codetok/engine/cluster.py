"""The Dask executor. Dask reruns the tasks of a worker that dies."""

import ipaddress
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tokenizers
from xxhash import xxh3_64_hexdigest
lazy from distributed import stealing

from codetok.common.retry import NonRetryableError
from codetok.common.text import strip_credentials
from codetok.common.version import VERSION
from codetok.config import Training
from codetok.corpus.blocks import Block, map_block_files
from codetok.corpus.storage.datafile import DataFile
from codetok.engine.executor import Executor, TaskFunction, TaskHandle, TaskKind, ThreadExecutor
from codetok.errors import CodetokError, InputError, UnavailableError, summarize_error
from codetok.hub import Hub

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 20
POLL_SECONDS = 5
_THREAD_COUNT_TTL_SECONDS = 1
_TASK_KEY_PREFIXES: dict[TaskKind, str] = {
    "read": "read",
    "read on": "codetok_read_on",
    "compute": "compute",
}
# Processing has priority over starting new reads, which limits the text buffered in memory.
_PRIORITIES: dict[TaskKind, int] = {"read": 0, "compute": 1, "read on": 2}
_RESULT_PRIORITY = 3


@contextmanager
def open_executor(training: Training) -> Iterator[Executor]:
    """Open the Dask executor for `training.scheduler`, or a thread executor if it is unset."""
    with (
        _connect(training.scheduler)
        if training.scheduler
        else ThreadExecutor(training.workers) as executor
    ):
        yield executor


@cache
def get_software_fingerprint() -> str:
    """Return the versions and a hash of the code, since two checkouts can share a version."""
    package_directory = Path(__file__).parents[1]
    files = sorted([*package_directory.rglob("*.py"), *package_directory.rglob("*.txt")])
    code_hash = xxh3_64_hexdigest("".join(file.read_text("utf-8") for file in files).encode())
    return f"codetok {VERSION} ({code_hash[:8]}) and tokenizers {tokenizers.__version__}"


@dataclass(frozen=True, repr=False)  # Dask logs the arguments of a task that fails.
class _TaskCall:
    task: TaskFunction
    arguments: tuple[Any, ...]  # None at each of `payload_indices`
    payload_indices: tuple[int, ...]
    software_fingerprint: str


@dataclass(frozen=True, repr=False)
class _TaskOutput:
    result: Any
    payload: Any

    def __sizeof__(self) -> int:
        """Return the payload size, which Dask uses for data locality and spilling."""
        return int(getattr(self.payload, "nbytes", 0))


def _execute_task(call: _TaskCall, *dependencies: _TaskOutput) -> _TaskOutput:
    """Run `call`. The per-task version check also covers workers that join during a run."""
    if call.software_fingerprint != get_software_fingerprint():
        raise InputError(
            f"A Dask worker has {get_software_fingerprint()}, but the driver has "
            f"{call.software_fingerprint}. Results could differ: install the same versions on "
            "every worker."
        )
    arguments = list(call.arguments)
    for index, output in zip(call.payload_indices, dependencies, strict=True):
        arguments[index] = output.payload
    return _TaskOutput(*call.task(*arguments))


def _extract_result(output: _TaskOutput) -> Any:
    return output.result


@dataclass(frozen=True)
class _DaskTaskHandle:
    client: Any
    output_future: Any
    result_future: Any

    def get_result(self) -> Any:
        return self._wait_for_future(self.result_future)

    def get_payload(self) -> Any:
        return self._wait_for_future(self.output_future).payload

    def _wait_for_future(self, future: Any) -> Any:
        has_warned = False
        while True:
            try:
                return future.result(POLL_SECONDS)
            except TimeoutError:
                if future.done():  # The task itself timed out, or it has just finished.
                    return future.result()
            if not has_warned and not self.client.nthreads():
                has_warned = True
                logger.warning(
                    "The Dask scheduler has no workers. Waiting; start one with `dask worker %s`.",
                    self.client.scheduler.address,
                )


class _DaskExecutor:
    is_local = False

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._thread_count = 1
        self._counted_at = -float("inf")
        self.is_secure = _is_secure_address(address) and _is_secure_address(
            client.scheduler_info()["address"]
        )
        self.withheld_token = False
        self.withheld_url_credentials = False
        client.run_on_scheduler(_disable_work_stealing, _TASK_KEY_PREFIXES["read on"])

    @property
    def thread_count(self) -> int:
        """Return the cluster's thread count, cached with a TTL because workers join and leave."""
        if time.monotonic() - self._counted_at > _THREAD_COUNT_TTL_SECONDS:
            self._thread_count = max(sum(self._client.nthreads().values()), 1)
            self._counted_at = time.monotonic()
        return self._thread_count

    def submit(
        self,
        task: TaskFunction,
        *arguments: Any,
        kind: TaskKind = "compute",
        downloads: bool = False,
    ) -> TaskHandle:
        dependencies = {
            index: value
            for index, value in enumerate(arguments)
            if isinstance(value, _DaskTaskHandle)
        }
        literal_arguments = tuple(
            None if index in dependencies else value for index, value in enumerate(arguments)
        )
        output = self._client.submit(
            _execute_task,
            _TaskCall(task, literal_arguments, tuple(dependencies), get_software_fingerprint()),
            *(value.output_future for value in dependencies.values()),
            key=f"{_TASK_KEY_PREFIXES[kind]}-{uuid.uuid4().hex}",
            priority=_PRIORITIES[kind],
        )
        result_future = self._client.submit(
            _extract_result, output, pure=False, priority=_RESULT_PRIORITY
        )
        return _DaskTaskHandle(self._client, output, result_future)

    def discard_tasks(self, tasks: Iterable[TaskHandle]) -> None:
        """Do nothing: Dask cancels a task when its last reference is dropped."""

    def prepare_block(self, block: Block) -> Block:
        return map_block_files(block, self._prepare_file)

    def _prepare_file(self, file: DataFile) -> DataFile:
        if not self.is_secure:
            location, origin = map(strip_credentials, (file.location, file.downloaded_from))
            if (location, origin) != (file.location, file.downloaded_from):
                self.withheld_url_credentials = True
                file = replace(file, location=location, downloaded_from=origin)
        if not (file.hub or file.head):
            return file
        return replace(file, head=b"", hub=file.hub and self._prepare_hub(file.hub))

    def _prepare_hub(self, hub: Hub) -> Hub:
        """Return the `Hub` to send to workers. Without a token, a worker uses its own login."""
        token = hub.effective_token
        self.withheld_token = token is not None and not self.is_secure
        return Hub(hub.offline, token if self.is_secure else None)

    def can_write_to_parent(self, path: Path) -> bool:
        responses = self._client.run(_can_write_to_parent, path, on_error="return")
        return bool(responses) and all(response is True for response in responses.values())


def _can_write_to_parent(path: Path) -> bool:
    return path.is_file() and os.access(path.parent, os.W_OK)


def _disable_work_stealing(task_name: str) -> None:
    """Pin `task_name` tasks to their worker: a stolen stream is decompressed from its start."""
    stealing.fast_tasks.add(task_name)


def _is_secure_address(address: str) -> bool:
    """Return whether a connection to `address` is encrypted or local to this machine."""
    parts = urlsplit(address if "://" in address else f"tcp://{address}")
    if parts.scheme in ("tls", "wss", "inproc") or parts.hostname == "localhost":
        return True
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def _create_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError(
            "training.scheduler needs Dask. In the codetok checkout, run: pip install '.[dask]'"
        ) from error
    try:
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except TypeError as error:  # Dask raises this when it has no SSL context.
        raise InputError(
            f"training.scheduler is {address}, but Dask has no TLS settings. Set ca-file, "
            "client.cert and client.key under distributed.comm.tls in Dask's configuration."
        ) from error
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"Can't reach the Dask scheduler: {summarize_error(error)}. Check training.scheduler."
        ) from error


@contextmanager
def _connect(address: str) -> Iterator[Executor]:
    with _create_client(address) as client:
        cluster = None
        try:
            cluster = _DaskExecutor(client, address)
            yield cluster
        except CodetokError as error:
            is_denied = isinstance(error, NonRetryableError) and error.status in (401, 403)
            if cluster and cluster.withheld_token and is_denied:
                raise UnavailableError(
                    f"{error} Your Hub token is not sent to workers over an unencrypted "
                    "connection: log in on each worker, or use a tls:// scheduler."
                ) from error
            if cluster and cluster.withheld_url_credentials and isinstance(error, UnavailableError):
                raise UnavailableError(
                    f"{error} The credentials in the source URL are not sent to workers over an "
                    "unencrypted connection: use a tls:// scheduler."
                ) from error
            raise
        except Exception as error:  # Dask's own errors share no base class.
            raise CodetokError(
                f"The cluster failed: {summarize_error(error)}. Check that the scheduler and all "
                "workers have this version of codetok and that the workers can read the source, "
                "then rerun the same command to resume."
            ) from error
