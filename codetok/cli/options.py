"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

lazy from codetok.config import load_config

TOKENIZER_HELP = (
    "Tokenizer directory, Hub id, tiktoken:NAME, or file (.json, .model, .gguf, .tiktoken)."
)

Tokenizer = Annotated[
    str | None,
    Argument(metavar="[TOKENIZER]", help=f"{TOKENIZER_HELP} Default: the output directory."),
]
OutputDirectoryOption = Annotated[
    Path | None,
    Option("--out", metavar="DIR", help="Output directory. Default: output.output_dir."),
]
ConfigFile = Annotated[
    Path | None,
    Option(
        "--config",
        metavar="FILE",
        help="Config file. Default: ./config.yaml, else the packaged one.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable."),
]
Data = Annotated[
    list[str] | None,
    Option("--data", metavar="PATH", help="Corpus file, directory, glob or URL. Repeatable."),
]
LlamaTokenize = Annotated[
    Path | None,
    Option(
        "--llama-tokenize",
        metavar="PROGRAM",
        help="Path of llama.cpp's llama-tokenize. Default: found on PATH.",
    ),
]
Strict = Annotated[bool, Option("--strict", help="Treat warnings as failures.")]
Allow = Annotated[
    list[str] | None,
    Option(
        "--allow", metavar="CODE", help="Don't fail on the diagnostic with this code. Repeatable."
    ),
]
Offline = Annotated[bool, Option("--offline", help="Disable network access and use cached files.")]
HubToken = Annotated[
    str | None,
    Option(
        "--hub-token",
        metavar="TOKEN",
        help="Hugging Face access token. Default: HF_TOKEN, or your cached login.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def resolve_tokenizer_argument(
    tokenizer: str | None, config: Path | None, overrides: list[str] | None = None
) -> str | Path:
    """Return the TOKENIZER argument, or else the configured output directory."""
    return tokenizer or load_config(config, overrides or ()).output.directory
