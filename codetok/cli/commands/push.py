"""`codetok push`."""

from typing import Annotated

from typer import Option

from codetok.cli import options
from codetok.cli.console import print_json, print_result
from codetok.common.text import format_bytes
from codetok.hub import Hub
lazy from codetok.config import load_config
lazy from codetok.jobs.push import push


def run_command(
    tokenizer: options.Tokenizer = None,
    repo: Annotated[
        str | None,
        Option("--repo", metavar="OWNER/NAME", help="Hub repository. Default: output.hub_repo_id."),
    ] = None,
    private: Annotated[
        bool | None,
        Option(
            "--private/--public",
            help="Visibility of a new repository. Default: output.hub_private.",
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Verify and show the files and model card without uploading."),
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Push despite a fallback run or a failed verification.")
    ] = False,
    strict: options.Strict = False,
    allow: options.Allow = None,
    llama_tokenize: options.LlamaTokenize = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
    offline: options.Offline = False,
    hub_token: options.HubToken = None,
) -> None:
    """Verify a tokenizer, then publish it on the Hugging Face Hub with a model card."""
    output = load_config(config, overrides or ()).output
    result = push(
        tokenizer or output.directory,
        repo or output.hub_repo_id,
        private=output.hub_private if private is None else private,
        force=force,
        dry_run=dry_run,
        strict=strict,
        allow=allow or (),
        llama_tokenize=llama_tokenize,
        hub=Hub(offline, hub_token),
    )
    if json:
        print_json(result)
        return
    files = [f"  {name}  {format_bytes(size)}" for name, size in result.files.items()]
    if result.commit_url:
        print_result(f"Pushed to {result.repo_id}:", *files, result.commit_url)
    else:
        destination = f"{result.repo_id} ({'private' if result.private else 'public'})"
        print_result(
            result.card,
            f"Dry run: nothing was uploaded. A push to {destination} would upload:",
            *files,
        )
