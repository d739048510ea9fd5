"""Progress callbacks and stage timing, so that library code never prints."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from codetok.errors import InputError


class ProgressUpdate(NamedTuple):
    """`done` of `total` units of a stage. The unit "B" means bytes."""

    stage: str
    done: int
    total: int | None = None
    unit: str = "B"


ProgressCallback = Callable[[ProgressUpdate], None]
ProgressOption = ProgressCallback | Literal[False] | None


def ignore_progress(update: ProgressUpdate) -> None:
    """Discard `update`. This is the default callback."""


def to_progress_callback(progress: ProgressOption) -> ProgressCallback:
    """Return `progress`, or a no-op callback if it is False or None."""
    if progress and not callable(progress):
        raise InputError(
            f"progress is {progress!r:.40}. Pass False, or a callable that takes one update, "
            "such as print."
        )
    return progress or ignore_progress


class StageTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = round(time.perf_counter() - start, 3)
