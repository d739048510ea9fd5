"""Flags of the commands that read chat and preference data."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from codetok.errors import InputError
lazy from codetok.config import Source
lazy from codetok.corpus.discovery.locate import create_source

_DATA_HELP = "Input files, directories, globs, URLs or Hub datasets."
_TEMPLATE_HELP = (
    "Chat template: chatml, tekken, tekken-spaced, llama3, hh or a Jinja file. Default: the "
    "tokenizer's."
)
_TEMPLATE_KWARG_HELP = (
    "Variable to pass to the chat template, as in enable_thinking=false. Repeatable."
)
_COLUMN_HELP = "Map a field to a dataset column, as in prompt=question or role=speaker. Repeatable."
_ROLE_HELP = "Map a dataset's role name to a standard role, as in customer=user. Repeatable."
_RESPONSE_HELP = "Additional response column in preference data. Repeatable."
_MAX_SAMPLES_HELP = "Number of rows to sample from each DATA, with a fixed seed. Default: all."
_NO_CLEAN_HELP = "Keep secrets such as access tokens in the text, instead of redacting them."
_SUBSET_HELP = "Config name of a Hub dataset."
_SPLIT_HELP = "Split of a Hub dataset. Default: train."
_DATA_DIR_HELP = "Subdirectory of a Hub dataset to read."
_REVISION_HELP = "Commit, branch or tag of a Hub dataset."
_FORMAT_HELP = "File format of DATA: jsonl, json, parquet, arrow or csv. Default: by file name."

Data = Annotated[list[str], Argument(metavar="DATA...", help=_DATA_HELP)]
Template = Annotated[str | None, Option("--template", metavar="NAME_OR_FILE", help=_TEMPLATE_HELP)]
TemplateKwarg = Annotated[
    list[str] | None, Option("--template-kwarg", metavar="KEY=VALUE", help=_TEMPLATE_KWARG_HELP)
]
Column = Annotated[list[str] | None, Option("--column", metavar="FIELD=COLUMN", help=_COLUMN_HELP)]
Role = Annotated[list[str] | None, Option("--role", metavar="NAME=ROLE", help=_ROLE_HELP)]
Response = Annotated[list[str] | None, Option("--response", metavar="COLUMN", help=_RESPONSE_HELP)]
Subset = Annotated[str | None, Option("--subset", metavar="NAME", help=_SUBSET_HELP)]
Split = Annotated[str | None, Option("--split", metavar="NAME", help=_SPLIT_HELP)]
DataDir = Annotated[str | None, Option("--data-dir", metavar="DIR", help=_DATA_DIR_HELP)]
Revision = Annotated[str | None, Option("--revision", metavar="REV", help=_REVISION_HELP)]
MaxSamples = Annotated[
    int | None, Option("--max-samples", metavar="N", min=1, help=_MAX_SAMPLES_HELP)
]
NoClean = Annotated[bool, Option("--no-clean", help=_NO_CLEAN_HELP)]
FileFormat = Annotated[str | None, Option("--format", metavar="NAME", help=_FORMAT_HELP)]


def parse_mappings(
    column: list[str] | None, role: list[str] | None, response: list[str] | None
) -> dict[str, Any]:
    """Return the keyword arguments `columns`, `roles` and `responses` for the flags passed."""
    mappings = {
        "columns": _parse_pairs("--column takes FIELD=COLUMN", column),
        "roles": _parse_pairs("--role takes NAME=ROLE", role),
        "responses": response,
    }
    return {key: value for key, value in mappings.items() if value}


def parse_template_kwargs(pairs: list[str] | None) -> dict[str, Any]:
    texts = _parse_pairs("--template-kwarg takes KEY=VALUE", pairs)
    return {key: _parse_value(text) for key, text in texts.items()}


def _parse_value(text: str) -> Any:
    """Parse `text` as JSON, or else return it as a string.

    Python's True, False and None are also accepted, because the string "False" would be truthy.
    """
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError, RecursionError:
        return None if text == "None" else text


def build_sources(
    data: list[str],
    max_samples: int | None,
    file_format: str | None,
    hub_keys: dict[str, str | None],
    no_clean: bool,
) -> list[Source]:
    clean = False if no_clean else None
    sources = [
        create_source(
            location, max_samples=max_samples, format=file_format, clean=clean, **hub_keys
        )
        for location in data
    ]
    for source in sources:
        if source.path and (passed_keys := [key for key, value in hub_keys.items() if value]):
            raise InputError(
                f"--{passed_keys[0].replace('_', '-')} applies only to Hub datasets, but "
                f"{source.label} is a path. Remove the flag and pass the files directly."
            )
    return sources


def _parse_pairs(usage: str, pairs: list[str] | None) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs or ():
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise InputError(f"{usage}, not '{pair}'.")
        if mapping.setdefault(key, value) != value:
            raise InputError(f"{usage}, and '{key}' is given twice. Keep one.")
    return mapping
