"""`codetok train`, which is also `python main.py`."""

from typing import Annotated

from typer import Exit, Option

from codetok.cli import options
from codetok.cli.console import open_progress_display, print_json, print_result
from codetok.hub import Hub
lazy from codetok.cli.output.evaluation import render_evaluation_summary
lazy from codetok.cli.output.run import format_next_steps, format_run_summary, format_saved_files
lazy from codetok.config import load_config
lazy from codetok.jobs.train import train_tokenizer


def run_command(
    config: options.ConfigFile = None,
    data: options.Data = None,
    out: options.OutputDirectoryOption = None,
    overrides: options.Overrides = None,
    run_eval: Annotated[
        bool, Option("--run-eval", help="Evaluate the tokenizer and write a report.")
    ] = False,
    push: Annotated[
        bool, Option("--push", help="Verify the tokenizer and push it to the Hub.")
    ] = False,
    hub_token: options.HubToken = None,
    offline: options.Offline = False,
    json: options.Json = False,
) -> None:
    """Train a tokenizer and save it."""
    overrides = list(overrides or ())
    if push:
        overrides.append("output.push_to_hf_hub=true")
    settings = load_config(config, overrides, data=data or None, out=out)
    hub = Hub(offline, hub_token)
    with open_progress_display() as progress:
        run = train_tokenizer(settings, run_eval=run_eval, hub=hub, progress=progress)
    if json:
        print_json(run)
    else:
        print_result(*format_run_summary(run.manifest), "")
        if run.pushed:
            print_result(f"Pushed: {run.pushed.commit_url}")
        if run.evaluation:
            saved_file_lines = [
                format_saved_files(run.folder),
                f"The full report: {run.folder / 'report.html'}",
            ]
            print_result(*render_evaluation_summary(run.evaluation, saved_file_lines))
        else:
            print_result(*format_next_steps(run.folder, run.manifest))
    if run.evaluation and run.evaluation.missed_thresholds:
        raise Exit(1)
