"""Results go to standard output; progress and warnings go to standard error."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
lazy import json

lazy import msgspec
lazy from rich.console import Console
lazy from tqdm import tqdm

from codetok.common.progress import ProgressCallback, ProgressUpdate
from codetok.common.text import escape_unprintable, format_bytes

_PROGRESS_LOG_INTERVAL_SECONDS = 15


class _SafeStderr:
    """A standard error wrapper that discards output after a write fails, as on a broken pipe."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


_SAFE_STDERR: Any = _SafeStderr()


def redirect_closed_streams() -> None:
    """Open os.devnull for each closed standard stream.

    Otherwise the next file opened would reuse the stream's descriptor and receive its output.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, errors="backslashreplace"))  # noqa: SIM115


def print_message(message: str) -> None:
    """Write a line to standard error, above any progress bar."""
    with _defer_interrupt():
        tqdm.write(escape_unprintable(message), file=_SAFE_STDERR)


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Deliver Ctrl-C after the block. Inside tqdm, it would corrupt a lock or a progress bar."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs signal handlers in the main thread only.
        return
    received: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def print_result(*renderables: Any) -> None:
    """Write strings (without markup or wrapping) and `rich` objects to standard output."""
    for renderable in renderables:
        if isinstance(renderable, str):
            print(escape_unprintable(renderable))
        else:
            width = None if sys.stdout.isatty() else 120
            Console(markup=False, emoji=False, highlight=False, width=width).print(renderable)


def print_json(result: object) -> None:
    # ASCII only, so that no control character in user text reaches a terminal.
    print(json.dumps(msgspec.to_builtins(result, enc_hook=str), indent=2))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(
            ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        )


def log_to_stderr(logger: logging.Logger) -> None:
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)


def open_progress_display() -> AbstractContextManager[ProgressCallback]:
    """Open a progress callback that draws bars on a terminal, and otherwise logs plain lines."""
    return _open_progress_bars() if sys.stderr.isatty() else _open_progress_log()


@contextmanager
def _open_progress_log() -> Iterator[ProgressCallback]:
    pending_updates: list[ProgressUpdate] = []
    last_log_time = time.monotonic()

    def format_amount(count: int, unit: str) -> str:
        return format_bytes(count) if unit == "B" else f"{count:,} {unit}"

    def flush_updates() -> None:
        nonlocal last_log_time
        last_log_time = time.monotonic()
        while pending_updates:
            stage, done, total, unit = pending_updates.pop()
            of_total = f" of {format_amount(total, unit)}" if total and total > done else ""
            print_message(f"{stage}: {format_amount(done, unit)}{of_total}")

    def record_update(update: ProgressUpdate) -> None:
        if pending_updates and pending_updates[0].stage != update.stage:
            flush_updates()
        pending_updates[:] = [update]
        if time.monotonic() - last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS:
            flush_updates()

    yield record_update
    flush_updates()


@contextmanager
def _open_progress_bars() -> Iterator[ProgressCallback]:
    bars: dict[str, Any] = {}

    @_defer_interrupt()
    def close_bars() -> None:
        while bars:
            bars.popitem()[1].close()

    @_defer_interrupt()
    def update_bar(update: ProgressUpdate) -> None:
        if update.stage not in bars:
            close_bars()
            bars[update.stage] = tqdm(
                desc=escape_unprintable(update.stage),
                file=_SAFE_STDERR,
                initial=update.done,
                total=update.total,
                unit=update.unit if update.unit == "B" else f" {update.unit}",
                unit_scale=update.unit == "B",
                dynamic_ncols=True,
                mininterval=0.2,
                maxinterval=60,
            )
        bar = bars[update.stage]
        bar.total = update.total
        bar.update(update.done - bar.n)

    try:
        yield update_bar
    finally:
        close_bars()
