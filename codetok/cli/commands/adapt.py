"""`codetok adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.hub import Hub
lazy from codetok.cli.output.adaptation import format_adaptation_summary
lazy from codetok.jobs.adapt import adapt_model

_MODEL_HELP = "Model directory or Hub id, with safetensors weights and their original tokenizer."
_PAD_HELP = "Pad the embedding row count to a multiple of N, such as 64."


def run_command(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)],
    tokenizer: Annotated[str, Argument(metavar="TOKENIZER", help=options.TOKENIZER_HELP)],
    out: Annotated[Path, Option("--out", metavar="DIR", help="Output directory, new or empty.")],
    pad_to_multiple_of: Annotated[int, Option(metavar="N", help=_PAD_HELP)] = 1,
    strict: options.Strict = False,
    allow: options.Allow = None,
    llama_tokenize: options.LlamaTokenize = None,
    json: options.Json = False,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
) -> None:
    """Copy a model, resizing and remapping its embeddings for another tokenizer."""
    with open_progress_display() as progress:
        result = adapt_model(
            model,
            tokenizer,
            out,
            pad_to_multiple_of=pad_to_multiple_of,
            strict=strict,
            allow=allow or (),
            llama_tokenize=llama_tokenize,
            hub=Hub(offline, hub_token),
            progress=progress,
        )
    if json:
        print_json(result)
    else:
        print_result(*format_adaptation_summary(result))
    if result.verification.verdict == "FAILED":
        raise Exit(1)
