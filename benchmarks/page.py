"""Time the visualiser page's loading, scrolling and typing, and the rejection of bad input.

    python -m benchmarks.page [--megabytes 1] [--tokenizer TOKENIZER]

The baseline is the conventional token map: a static page with one element per token.
"""

import argparse
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.static_map import render_token_map
from codetok import load_config, load_tokenizer
from codetok.common.text import format_bytes
from codetok.viz.inputs import MAX_TEXT_BYTES
from codetok.viz.rendering import render_page
from codetok.viz.view import visualise
from tests.support.browser import launch_chromium, open_page

MAX_OPEN_SECONDS_PER_MEGABYTE = 3
WAIT_FOR_PAINT_JS = "() => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))"
SECONDS_SINCE_NAVIGATION_JS = "performance.now() / 1000"
# Scrolls through the map in 20 jumps. Each is timed until a row is painted at the top of the view.
TIME_SCROLL_JUMPS_JS = f"""async (map) => {{
    const waitForPaint = {WAIT_FOR_PAINT_JS};
    const seconds = [];
    for (let step = 1; step <= 20; step++) {{
        const start = performance.now();
        map.scrollTop = map.scrollHeight * step / 20;
        const box = map.getBoundingClientRect();
        const isDrawn = () => document.elementFromPoint(box.x + 20, box.y + 40)?.closest(".row");
        do await waitForPaint(); while (!isDrawn() && performance.now() - start < 10000);
        seconds.push((performance.now() - start) / 1000);
    }}
    return seconds;
}}"""


def read_stdlib_source(size):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = b"".join(file.read_bytes() for file in files)
    return (code * (size // len(code) + 1))[:size].decode(errors="ignore")


def time_page_load(page):
    page.evaluate(WAIT_FOR_PAINT_JS)
    return page.evaluate(SECONDS_SINCE_NAVIGATION_JS)


def time_keystroke(page):
    initial_size_text = page.inner_text("#text-size")
    page.focus("#text")
    page.evaluate(WAIT_FOR_PAINT_JS)
    start = time.perf_counter()
    page.keyboard.type("x")
    page.wait_for_function(
        "old => document.getElementById('text-size').textContent !== old", arg=initial_size_text
    )
    return time.perf_counter() - start


def measure_page(tokenizer, text, directory, run_count):
    start = time.perf_counter()
    view = visualise(text, tokenizer)
    view.save(path := directory / "page.html")
    seconds, size = time.perf_counter() - start, format_bytes(path.stat().st_size)
    print(f"{format_bytes(len(text.encode()))} of code, {len(view.tokenizations[0].ids):,} tokens")
    print(f"write the page     {seconds:6.2f} s, {size}")
    base_html = render_page("base.html", title="Static")
    static_path = directory / "static.html"
    static_path.write_text(
        base_html.replace("<main>", f"<main>{render_token_map(tokenizer, text)}"), "utf-8"
    )

    with launch_chromium() as browser:
        load_times = []
        for _ in range(run_count):
            with open_page(browser, path) as page:
                load_times.append(time_page_load(page))
                jump_times = page.locator("#map").evaluate(TIME_SCROLL_JUMPS_JS)
                keystroke_seconds = time_keystroke(page) if page.is_editable("#text") else None
        load_seconds = statistics.median(load_times)
        print(f"open               {load_seconds:6.2f} s, median of {run_count}")
        print(
            f"scroll jump        {statistics.median(jump_times):6.2f} s, "
            f"maximum {max(jump_times):.2f} s"
        )
        if keystroke_seconds:
            print(f"keystroke latency  {keystroke_seconds:6.2f} s")
        with browser.new_page() as page:
            page.goto(static_path.as_uri(), timeout=0)
            baseline_seconds = time_page_load(page)
    ratio = baseline_seconds / load_seconds
    print(f"open a static map  {baseline_seconds:6.2f} s, {ratio:.1f}× as long")
    return load_seconds


def measure_rejections(tokenizer, directory):
    """Time `codetok viz` on each bad input, and return whether every run exited with status 2."""
    cases = {
        "over size limit": (b"x" * (4 * MAX_TEXT_BYTES), ["--tokenizer", tokenizer, "--file"]),
        "empty": (b"", ["--tokenizer", tokenizer, "--file"]),
        "binary": (b"\x89PNG\r\n\x1a\n\0", ["--tokenizer", tokenizer, "--file"]),
        "corrupt tokenizer": (b'{"model": {"ty', ["--text", "x", "--tokenizer"]),
    }
    statuses = []
    for name, (content, flags) in cases.items():
        (directory / "input").write_bytes(content)
        command = [sys.executable, "-m", "codetok", "viz", "--offline", *flags, directory / "input"]
        start = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        message = result.stderr.strip().replace(str(directory / "input"), "FILE")
        print(f"{name:18} {time.perf_counter() - start:6.2f} s, {message}")
        statuses.append(result.returncode)
    return set(statuses) == {2}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--tokenizer", help="tokenizer to visualise (default: the output directory)"
    )
    arguments = parser.parse_args()
    name = arguments.tokenizer or load_config().output.directory
    text = read_stdlib_source(int(arguments.megabytes * 1e6))
    with tempfile.TemporaryDirectory() as temp_directory:
        seconds = measure_page(load_tokenizer(name), text, Path(temp_directory), arguments.runs)
        all_rejected = measure_rejections(name, Path(temp_directory))
    if seconds > MAX_OPEN_SECONDS_PER_MEGABYTE * max(1, arguments.megabytes) or not all_rejected:
        sys.exit("The page opened too slowly, or bad input was not rejected.")


if __name__ == "__main__":
    main()
