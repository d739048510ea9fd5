"""`codetok scan`: the sequence lengths of a chat or preference dataset."""

from typing import Annotated

from typer import Option

from codetok.cli import chat_options as chat
from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.hub import Hub
lazy from codetok.chat.scanner.scan import scan
lazy from codetok.cli.output.scan import render_scan_summary

_TOKENIZER_HELP = f"{options.TOKENIZER_HELP} Default: the output directory."
_BUDGET_HELP = "Warn above this sequence length. The default suits LoRA on an 8 GB GPU."


def run_command(
    data: chat.Data,
    tokenizer: Annotated[
        str | None, Option("--tokenizer", metavar="TOKENIZER", help=_TOKENIZER_HELP)
    ] = None,
    template: chat.Template = None,
    template_kwarg: chat.TemplateKwarg = None,
    budget: Annotated[int, Option(metavar="N", min=1, help=_BUDGET_HELP)] = 2048,
    max_length: Annotated[
        int, Option(metavar="N", min=2, help="Token limit to simulate for preference pairs.")
    ] = 512,
    max_prompt_length: Annotated[
        int,
        Option(metavar="N", min=1, help="Prompt token limit for pairs that exceed --max-length."),
    ] = 128,
    subset: chat.Subset = None,
    split: chat.Split = None,
    data_dir: chat.DataDir = None,
    revision: chat.Revision = None,
    max_samples: chat.MaxSamples = None,
    file_format: chat.FileFormat = None,
    column: chat.Column = None,
    role: chat.Role = None,
    response: chat.Response = None,
    config: options.ConfigFile = None,
    no_clean: chat.NoClean = False,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
    json: options.Json = False,
) -> None:
    """Measure the sequence lengths of a chat or preference dataset."""
    hub_keys = {"subset": subset, "split": split, "data_dir": data_dir, "revision": revision}
    with open_progress_display() as progress:
        result = scan(
            chat.build_sources(data, max_samples, file_format, hub_keys, no_clean),
            options.resolve_tokenizer_argument(tokenizer, config),
            template=template,
            template_kwargs=chat.parse_template_kwargs(template_kwarg),
            budget=budget,
            max_length=max_length,
            max_prompt_length=max_prompt_length,
            hub=Hub(offline=offline, token=hub_token),
            progress=progress,
            **chat.parse_mappings(column, role, response),
        )
    if json:
        print_json(result)
    else:
        print_result(*render_scan_summary(result))
