"""`codetok init`: write the default config, recipes and suites."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from codetok.cli import options
from codetok.cli.console import print_result
lazy from codetok.common.files import write_defaults


def run_command(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="Directory to write the files to.")
    ] = Path(),
    offline: options.Offline = False,
) -> None:
    """Write the default config.yaml, train/ and eval/, without overwriting existing files."""
    for path, is_new in write_defaults(folder).items():
        print_result(f"{'wrote' if is_new else 'kept '} {path}")
    print_result("Next: edit config.yaml, then run `codetok train --run-eval` in its directory.")
