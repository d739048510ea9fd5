"""The command line: the only code that prints or exits.

Each command's module imports its job with `lazy import`, so that `--help` is quick.
"""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from codetok.cli.console import log_to_stderr, print_message, redirect_closed_streams
from codetok.common.version import VERSION
from codetok.errors import CodetokError, translate_panics

COMMANDS = {
    "Create a tokenizer": ("train", "sweep", "extend", "prune", "init"),
    "Evaluate and verify": ("eval", "viz", "verify"),
    "Prepare training data": ("pack", "scan", "prepare"),
    "Adapt, export and publish": ("adapt", "export", "push"),
}


class _CategorizedCommandGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for category, names in COMMANDS.items():
            with formatter.section(category):
                rows = [(n.ljust(7), self.commands[n].get_short_help_str(200)) for n in names]
                formatter.write_dl(rows)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"codetok {VERSION}")
        raise typer.Exit


def _define_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Train, evaluate and publish BPE tokenizers for code, and prepare data for model training."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_CategorizedCommandGroup,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # They can print local variables, such as a Hub token.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_define_global_options)
    for name in chain.from_iterable(COMMANDS.values()):
        app.command(name)(import_module(f"codetok.cli.commands.{name}").run_command)
    return app


def _configure_process() -> None:
    """Apply process-wide settings, which the Python API must not impose on its callers."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # The counter is on another host.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle OpenBLAS threads use CPU time.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's pool retains memory.
    # Collecting garbage while libraries are imported, and again at exit, costs 0.3 s.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the CLI. Exit with 0 on success, 1 on failure, 2 for invalid input and 130 on Ctrl-C."""
    _configure_process()
    redirect_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Some consoles aren't UTF-8.
    log_to_stderr(logging.getLogger("codetok"))
    try:
        with translate_panics():
            build_app()(arguments, prog_name="codetok")
    except (CodetokError, OSError) as error:
        print_message(f"error: {error}")
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:  # Typer handles it only once a command is running.
        sys.exit(130)
    except MemoryError:
        print_message(
            "error: Out of memory. Sample the corpus, or lower training.max_words and memory_limit."
        )
        sys.exit(1)
    sys.exit(0)
