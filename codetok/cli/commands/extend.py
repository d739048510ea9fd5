"""`codetok extend`."""

from typing import Annotated

from typer import Option

from codetok.cli import options
from codetok.cli.console import open_progress_display
from codetok.cli.derived import print_derived_result, split_overrides
from codetok.errors import InputError
from codetok.hub import Hub
lazy from codetok.config import load_config
lazy from codetok.jobs.extend import extend_tokenizer

_ADD_HELP = "Total number of tokens to add. Default: only the requested control tokens."
_SPECIAL_HELP = "Add this special token. Repeatable."
_PAD_TOKEN_HELP = "Padding token, which is added if the vocabulary lacks it."
_TEMPLATE_HELP = (
    "Chat template to set, adding its control tokens: chatml, tekken, llama3, hh or a Jinja file."
)


def run_command(
    tokenizer: options.Tokenizer = None,
    add: Annotated[int | None, Option("--add", metavar="N", help=_ADD_HELP)] = None,
    fim: Annotated[bool, Option("--fim", help="Add any missing FIM tokens.")] = False,
    special: Annotated[list[str] | None, Option(metavar="TOKEN", help=_SPECIAL_HELP)] = None,
    pad_token: Annotated[str | None, Option(metavar="TOKEN", help=_PAD_TOKEN_HELP)] = None,
    chat_template: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help=_TEMPLATE_HELP)
    ] = None,
    config: options.ConfigFile = None,
    data: options.Data = None,
    out: options.OutputDirectoryOption = None,
    overrides: options.Overrides = None,
    hub_token: options.HubToken = None,
    offline: options.Offline = False,
    json: options.Json = False,
) -> None:
    """Add learned tokens or control tokens to a tokenizer, preserving existing ids."""
    overrides, command_values = split_overrides(
        "extend", overrides, ("special_tokens", "pad_token", "chat_template")
    )
    if add is None and data:
        raise InputError("--data is only used to learn tokens. Pass --add, or remove --data.")
    special_tokens = command_values.get("special_tokens", [])
    settings = load_config(config, overrides, data=data or None)
    hub = Hub(offline, hub_token)
    base = tokenizer or settings.output.directory
    with open_progress_display() as progress:
        result = extend_tokenizer(
            base,
            add,
            settings,
            fim=fim,
            special=[
                *(special or ()),
                *map(str, special_tokens if isinstance(special_tokens, list) else [special_tokens]),
            ],
            pad_token=pad_token or command_values.get("pad_token"),
            chat_template=chat_template or command_values.get("chat_template"),
            out=out,
            hub=hub,
            progress=progress,
        )
    print_derived_result(
        result,
        json,
        "Its ids are preserved. `codetok adapt` adds the new embedding rows to a model.",
    )
