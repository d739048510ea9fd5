"""`codetok prune`."""

from typing import Annotated

from typer import Option

from codetok.cli import options
from codetok.cli.console import open_progress_display
from codetok.cli.derived import print_derived_result, split_overrides
from codetok.hub import Hub
lazy from codetok.config import load_config
lazy from codetok.jobs.prune import ID_MAP_FILE, prune_tokenizer


def run_command(
    to: Annotated[int, Option("--to", metavar="N", help="Target vocabulary size.")],
    tokenizer: options.Tokenizer = None,
    config: options.ConfigFile = None,
    data: options.Data = None,
    out: options.OutputDirectoryOption = None,
    overrides: options.Overrides = None,
    hub_token: options.HubToken = None,
    offline: options.Offline = False,
    json: options.Json = False,
) -> None:
    """Shrink a vocabulary by removing the tokens that are least useful for a corpus."""
    overrides, _ = split_overrides("prune", overrides)
    settings = load_config(config, overrides, data=data or None)
    hub = Hub(offline, hub_token)
    base = tokenizer or settings.output.directory
    with open_progress_display() as progress:
        result = prune_tokenizer(base, to, settings, out=out, hub=hub, progress=progress)
    id_note = (
        f"Ids have changed, as {ID_MAP_FILE} lists. `codetok adapt` remaps a model's embeddings."
    )
    print_derived_result(result, json, id_note)
