"""`codetok eval`: metrics against baselines, and diagnostics."""

import re
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from codetok.cli import chat_options, options
from codetok.cli.console import open_progress_display, print_json, print_message, print_result
from codetok.errors import InputError
from codetok.hub import Hub
lazy from codetok.artefact.manifest import read_manifest
lazy from codetok.cli.output.evaluation import render_evaluation_summary
lazy from codetok.common.files import DEFAULTS_DIRECTORY
lazy from codetok.config import load_config
lazy from codetok.eval.suite import load_suite
lazy from codetok.jobs.evaluate import evaluate
lazy from codetok.reports.evaluation import (
    check_report_directory,
    contains_different_evaluation,
    save_evaluation,
)
lazy from codetok.tokenizer.load import load_tokenizer
lazy from codetok.tokenizer.loaded import LoadedTokenizer

_SUITE_HELP = "Evaluation suite: a YAML file, or default, code, chat or preference."
_DATA_HELP = (
    "File, directory, glob, URL or Hub dataset to use instead of the suite's datasets. Repeatable."
)
_BASELINE_HELP = (
    "Tokenizer to compare with instead of the suite's baselines, or `none`. Repeatable."
)
_OUT_HELP = (
    "Directory for eval.json and report.html. Default: the tokenizer's directory if codetok "
    "created it, else eval/NAME in the output directory."
)
_KIND_HELP = "Kind of --data: code, text, chat, preference or parallel. Default: detected."
_TEXT_FIELD_HELP = "Field of --data that contains the text. Repeat it to concatenate fields."


def run_command(
    tokenizer: options.Tokenizer = None,
    suite: Annotated[str | None, Option("--suite", metavar="FILE", help=_SUITE_HELP)] = None,
    data: Annotated[list[str] | None, Option("--data", metavar="PATH", help=_DATA_HELP)] = None,
    baseline: Annotated[
        list[str] | None, Option("--baseline", metavar="TOKENIZER", help=_BASELINE_HELP)
    ] = None,
    out: Annotated[Path | None, Option("--out", metavar="DIR", help=_OUT_HELP)] = None,
    kind: Annotated[str | None, Option("--kind", metavar="KIND", help=_KIND_HELP)] = None,
    text_field: Annotated[
        list[str] | None, Option("--text-field", metavar="NAME", help=_TEXT_FIELD_HELP)
    ] = None,
    subset: Annotated[
        str | None, Option(metavar="NAME", help="Config name of a Hub dataset.")
    ] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Split of a Hub dataset.")] = None,
    max_samples: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Maximum documents or rows to sample per dataset."),
    ] = None,
    max_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="Maximum sample size per dataset, as in 20MB.")
    ] = None,
    column: chat_options.Column = None,
    role: chat_options.Role = None,
    response: chat_options.Response = None,
    strict: Annotated[bool, Option("--strict", help="Fail on any defect or warning.")] = False,
    allow: options.Allow = None,
    config: options.ConfigFile = None,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
    json: options.Json = False,
) -> None:
    """Evaluate a tokenizer against baselines, diagnose defects and write a report."""
    if not data and (kind or text_field or subset or split):
        raise InputError("--kind, --text-field, --subset and --split require --data. Add it.")
    mappings = chat_options.parse_mappings(column, role, response)
    if mappings and not data:
        raise InputError("--column, --role and --response require --data. Add it.")
    # A named tokenizer needs no config, and ./config.yaml may be another project's.
    settings = load_config(
        DEFAULTS_DIRECTORY / "config.yaml" if tokenizer and not config else config
    )
    hub = Hub(offline=offline, token=hub_token)
    loaded_suite = load_suite(
        suite or settings.eval.suite,
        data=data or (),
        baselines=[name for name in baseline if name.lower() != "none"] if baseline else None,
        kind=kind,
        text_field=text_field or None,
        subset=subset,
        split=split,
        max_samples=max_samples,
        max_bytes=max_bytes,
        **mappings,
    )
    loaded = load_tokenizer(tokenizer or settings.output.directory, hub=hub)
    report_directory = (
        out.expanduser()
        if out
        else _get_default_report_directory(loaded, settings.output.directory)
    )
    inputs = [Path(dataset.path).expanduser() for dataset in loaded_suite.datasets if dataset.path]
    check_report_directory(report_directory, inputs)
    with open_progress_display() as progress:
        evaluation = evaluate(
            loaded, loaded_suite, strict=strict, allow=allow or (), hub=hub, progress=progress
        )
    is_ad_hoc = bool(data or suite or baseline) and not out
    if is_ad_hoc and contains_different_evaluation(report_directory, evaluation):
        # The model card quotes the existing report, so an ad hoc run must not overwrite it.
        report_directory = (
            report_directory
            / "eval"
            / _to_directory_name("-".join(s.name for s in evaluation.datasets))
        )
    files = save_evaluation(evaluation, report_directory)
    print_message("Saved {} and {}".format(*files))
    if json:
        print_json(evaluation)
    else:
        print_result(*render_evaluation_summary(evaluation))
    if not evaluation.passed:
        raise Exit(1)


def _get_default_report_directory(tokenizer: LoadedTokenizer, output_directory: Path) -> Path:
    """Return a directory in which the report won't overwrite that of another tokenizer."""
    if tokenizer.directory and read_manifest(tokenizer.directory):
        return tokenizer.directory
    return output_directory / "eval" / _to_directory_name(tokenizer.name)


def _to_directory_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[-100:] or "here"
