"""`codetok sweep`."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated

from typer import Option

from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.errors import InputError
from codetok.hub import Hub
lazy from codetok.cli.output.sweep import render_sweep_summary
lazy from codetok.config import load_config
lazy from codetok.jobs.sweep import DEFAULT_SIZES, sweep_tokenizers

Sizes = Annotated[
    list[str] | None,
    Option(
        "--sizes",
        metavar="N,N,...",
        help="Vocabulary sizes to train. Default: 8192,16384,32768,49152,65536.",
    ),
]
PretokenizerNames = Annotated[
    list[str] | None,
    Option(
        "--splitters",
        metavar="NAME,...",
        help="Pre-tokenizers to compare. Default: training.splitter.",
    ),
]
Mixtures = Annotated[
    list[str] | None,
    Option(
        "--mixture",
        metavar="W,W,...",
        help="Mixture weights, one per source. Repeat it to compare mixtures.",
    ),
]
Width = Annotated[
    int | None, Option("--width", metavar="N", help="Hidden size of the target model.")
]
Depth = Annotated[
    int | None, Option("--depth", metavar="N", help="Layer count of the target model.")
]


def run_command(
    sizes: Sizes = None,
    splitters: PretokenizerNames = None,
    mixtures: Mixtures = None,
    width: Width = None,
    depth: Depth = None,
    config: options.ConfigFile = None,
    data: options.Data = None,
    out: options.OutputDirectoryOption = None,
    overrides: options.Overrides = None,
    hub_token: options.HubToken = None,
    offline: options.Offline = False,
    json: options.Json = False,
) -> None:
    """Train several vocabulary sizes at once, and compare them."""
    with open_progress_display() as progress:
        sweep = sweep_tokenizers(
            load_config(config, overrides or (), data=data or None, out=out),
            _parse_list(sizes, int, "--sizes 8192,32768") if sizes else DEFAULT_SIZES,
            splitters=_parse_list(splitters or (), str, "--splitters qwen2,starcoder"),
            mixtures=[_parse_list([text], float, "--mixture 0.8,0.2") for text in mixtures or ()],
            width=width,
            depth=depth,
            hub=Hub(offline, hub_token),
            progress=progress,
        )
    if json:
        print_json(sweep)
    else:
        print_result(*render_sweep_summary(sweep))


def _parse_list[T](texts: Iterable[str], convert: Callable[[str], T], example: str) -> list[T]:
    text = ",".join(texts)
    try:
        return [convert(part) for part in re.findall(r"[^\s,:;]+", text)]
    except ValueError:
        raise InputError(f"Can't parse '{text}' as numbers. Example: {example}.") from None
