"""Measure the wall-clock time and peak memory of a subprocess."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PEER_PYTHON = Path(__file__).with_name("data") / "peers/bin/python"


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def measure_peer_process(*arguments: object) -> ResourceUsage:
    """Call `measure_process` in the Python 3.14 environment of the `external-peers` group."""
    if not PEER_PYTHON.exists():
        raise SystemExit(f"{PEER_PYTHON} does not exist. docs/benchmarks.md says how to create it.")
    return measure_process(*arguments, python=PEER_PYTHON)


def measure_process(
    *arguments: object, python: str | Path = sys.executable, **environment: str
) -> ResourceUsage:
    """Run Python with `arguments`, and return its wall-clock time and peak RSS.

    A child inherits its parent's peak RSS, so the caller must keep its own memory use low.
    """
    command = list(map(str, [python, *arguments]))
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # Enable the bytecode cache for every tool.
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read().decode()[-2000:]}")
    return ResourceUsage(
        seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    )


def measure_training(
    data: Path, output_directory: Path, *settings: str, **environment: str
) -> tuple[ResourceUsage, dict]:
    """Run `codetok train` on `data` with no hold-out, and return its usage and its manifest."""
    overrides = ["dataset.holdout=0", f"output.output_dir={output_directory}", *settings]
    flags = [argument for override in overrides for argument in ("--set", override)]
    usage = measure_process(
        "-m", "codetok", "train", "--offline", "--data", data, *flags, **environment
    )
    return usage, json.loads((output_directory / "manifest.json").read_text())


def describe_machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def check_target(target: str, measurement: str, is_met: bool) -> bool:
    print(f"- {'met' if is_met else 'MISSED'}: {target}: {measurement}")
    return is_met
