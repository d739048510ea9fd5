"""`codetok prepare`: convert chat or preference data to the schema that trainers expect."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from codetok.cli import chat_options as chat
from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.hub import Hub
lazy from codetok.chat.preparation.prepare import prepare
lazy from codetok.cli.output.scan import format_preparation_summary

_OUT_HELP = "Output file, ending in .jsonl or .parquet."
_KEEP_HELP = "Copy this column, such as an id, to the output. Repeatable."
_ARGUMENTS_HELP = (
    "Write tool-call arguments as objects (TRL) or as JSON text (OpenAI). Default: unchanged, "
    "unless the chat template of --tokenizer requires the other format."
)
_TOKENIZER_HELP = (
    "Skip rows that this tokenizer's chat template rejects or that exceed --max-length."
)
_MAX_LENGTH_HELP = "Skip rows longer than N tokens. Requires --tokenizer."


def run_command(
    data: chat.Data,
    out: Annotated[Path, Option("--out", metavar="FILE", help=_OUT_HELP)],
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help=_KEEP_HELP)] = None,
    arguments: Annotated[str | None, Option(metavar="objects|text", help=_ARGUMENTS_HELP)] = None,
    tokenizer: Annotated[
        str | None, Option("--tokenizer", metavar="TOKENIZER", help=_TOKENIZER_HELP)
    ] = None,
    max_length: Annotated[int | None, Option(metavar="N", min=2, help=_MAX_LENGTH_HELP)] = None,
    template: chat.Template = None,
    template_kwarg: chat.TemplateKwarg = None,
    subset: chat.Subset = None,
    split: chat.Split = None,
    data_dir: chat.DataDir = None,
    revision: chat.Revision = None,
    max_samples: chat.MaxSamples = None,
    file_format: chat.FileFormat = None,
    column: chat.Column = None,
    role: chat.Role = None,
    response: chat.Response = None,
    no_clean: chat.NoClean = False,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
    json: options.Json = False,
) -> None:
    """Convert chat or preference data to the format of TRL and other trainers."""
    hub_keys = {"subset": subset, "split": split, "data_dir": data_dir, "revision": revision}
    argument_format: Any = arguments and arguments.lower()  # `prepare` validates it.
    with open_progress_display() as progress:
        result = prepare(
            chat.build_sources(data, max_samples, file_format, hub_keys, no_clean),
            out,
            keep=keep or (),
            arguments=argument_format,
            tokenizer=tokenizer,
            max_length=max_length,
            template=template,
            template_kwargs=chat.parse_template_kwargs(template_kwarg),
            hub=Hub(offline=offline, token=hub_token),
            progress=progress,
            **chat.parse_mappings(column, role, response),
        )
    if json:
        print_json(result)
    else:
        print_result(*format_preparation_summary(result))
