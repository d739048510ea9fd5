"""`codetok export`."""

from typing import Annotated

from typer import Option

from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.hub import Hub
lazy from codetok.jobs.export import export

_WITH_WEIGHTS_HELP = "With --format gguf, include the model's weights so that llama.cpp can run it."


def run_command(
    format: Annotated[
        str, Option("--format", metavar="FORMAT", help="Export format: tiktoken, gguf or hf.")
    ],
    out: Annotated[str, Option(metavar="PATH", help="Output file or directory.")],
    tokenizer: options.Tokenizer = None,
    with_weights: Annotated[bool, Option("--with-weights", help=_WITH_WEIGHTS_HELP)] = False,
    strict: options.Strict = False,
    allow: options.Allow = None,
    llama_tokenize: options.LlamaTokenize = None,
    config: options.ConfigFile = None,
    json: options.Json = False,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
) -> None:
    """Export a tokenizer for tiktoken, llama.cpp or transformers, if its ids are preserved."""
    source = options.resolve_tokenizer_argument(tokenizer, config)
    hub = Hub(offline, hub_token)
    with open_progress_display() as progress:
        paths = export(
            source,
            format,
            out,
            with_weights=with_weights,
            strict=strict,
            allow=allow or (),
            llama_tokenize=llama_tokenize,
            hub=hub,
            progress=progress,
        )
    if json:
        print_json({"files": paths})
    else:
        print_result(*map(str, paths))
