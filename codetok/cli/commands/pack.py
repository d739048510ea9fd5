"""`codetok pack`."""

from pathlib import Path
from typing import Annotated

from typer import Option
lazy from pydantic import TypeAdapter, ValidationError

from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.packing.formats.registry import FORMATS
lazy from codetok.cli.output.packing import format_packing_summary
lazy from codetok.common.overrides import parse_override
lazy from codetok.common.schema import ByteSize
lazy from codetok.config import load_config
lazy from codetok.jobs.pack import pack

_OUT_HELP = "Output directory for the shards, new or empty."
_FIM_RATE_HELP = "Fraction of document chunks that become fill-in-the-middle (FIM) examples."
_SPM_RATE_HELP = "Fraction of FIM examples in suffix-prefix-middle (SPM) order."
_REPOSITORY_HELP = (
    "Prefix each document with its repository and path, as llama-server's /infill does."
)
_FORMAT_HELP = f"Shard format: {', '.join(FORMATS)}."
_SEED_HELP = "Random seed for FIM spans and shuffling. Default: dataset.seed."
_TRAINING_KEYS = ("workers", "scheduler")


def run_command(
    out: Annotated[Path, Option("--out", metavar="DIR", help=_OUT_HELP)],
    tokenizer: options.Tokenizer = None,
    seq_len: Annotated[int, Option(metavar="N", help="Training sequence length in tokens.")] = 2048,
    fim_rate: Annotated[float, Option(metavar="R", help=_FIM_RATE_HELP)] = 0.5,
    spm_rate: Annotated[float, Option(metavar="R", help=_SPM_RATE_HELP)] = 0.5,
    spm_layout: Annotated[
        str, Option(metavar="NAME", help="Token layout of SPM examples: spm-joined or spm.")
    ] = "spm-joined",
    repository: Annotated[bool, Option("--repository", help=_REPOSITORY_HELP)] = False,
    format: Annotated[str, Option(metavar="NAME", help=_FORMAT_HELP)] = "npy",
    shard_bytes: Annotated[str, Option(metavar="SIZE", help="Maximum shard size.")] = "64MB",
    seed: Annotated[int | None, Option(metavar="N", help=_SEED_HELP)] = None,
    config: options.ConfigFile = None,
    data: options.Data = None,
    overrides: options.Overrides = None,
    hub_token: options.HubToken = None,
    offline: options.Offline = False,
    json: options.Json = False,
) -> None:
    """Tokenize a corpus and pack it into shuffled pretraining sequences, with FIM examples."""
    for (section, *key), _ in map(parse_override, overrides or ()):
        if section == "training" and key and key[0] not in _TRAINING_KEYS:
            raise InputError(f"`codetok pack` can't apply training.{key[0]}. Remove the override.")
    try:
        size = TypeAdapter(ByteSize).validate_python(shard_bytes)
    except ValidationError:
        raise InputError(f"--shard-bytes is '{shard_bytes}'. Pass a size such as 64MB.") from None
    with open_progress_display() as progress:
        packed = pack(
            tokenizer,
            out,
            load_config(config, overrides or (), data=data or None),
            seq_len=seq_len,
            fim_rate=fim_rate,
            spm_rate=spm_rate,
            spm_layout=spm_layout,
            repository=repository,
            format=format,
            shard_bytes=size,
            seed=seed,
            hub=Hub(offline, hub_token),
            progress=progress,
        )
    if json:
        print_json(packed)
    else:
        print_result(*format_packing_summary(packed, out))
