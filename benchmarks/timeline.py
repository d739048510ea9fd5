"""Print the active functions and the CPU utilisation of a codetok command for every 0.1 s.

python -m benchmarks.timeline train --data benchmarks/data/corpus.jsonl --out DIRECTORY
"""

import resource
import sys
import threading
import time
from collections import Counter

STEP_SECONDS = 0.1
SAMPLES_PER_STEP = 10
BLOCKING_FILES = ("threading.py", "queue.py", "thread.py")


def get_active_function(frame) -> str | None:
    """Return the innermost codetok function on a thread's stack, or None if it is blocked."""
    if frame.f_code.co_filename.endswith(BLOCKING_FILES):
        return None
    while frame:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("codetok.") and module_name != "codetok.kernels.jit":
            function_name = frame.f_code.co_name
            return f"{module_name[8:]}:{'import' if function_name == '<module>' else function_name}"
        frame = frame.f_back
    return None


def sample_threads(lines: list[str]) -> None:
    start = step_start = time.perf_counter()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    while True:
        sample_counts = Counter()
        while time.perf_counter() < step_start + STEP_SECONDS:
            time.sleep(STEP_SECONDS / SAMPLES_PER_STEP)
            sample_counts.update(
                filter(None, map(get_active_function, sys._current_frames().values()))
            )
        now = time.perf_counter()
        previous_usage, usage = usage, resource.getrusage(resource.RUSAGE_SELF)
        user_cores = (usage.ru_utime - previous_usage.ru_utime) / (now - step_start)
        system_cores = (usage.ru_stime - previous_usage.ru_stime) / (now - step_start)
        top_functions = ", ".join(f"{name} {count}" for name, count in sample_counts.most_common(3))
        lines.append(
            f"{now - start:5.2f} s  {user_cores:.1f} + {system_cores:.1f} cores  {top_functions}"
        )
        step_start = now


def main() -> None:
    lines = ["Cores are shown as user + system CPU time per second."]
    threading.Thread(target=sample_threads, args=(lines,), daemon=True).start()
    try:
        from codetok.cli import main as run_cli

        run_cli(sys.argv[1:])
    finally:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
