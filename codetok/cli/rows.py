"""`codetok viz --rows`: the sequences and loss masks of packed shards or a chat file."""

import sys
from pathlib import Path
from typing import NamedTuple

from codetok.cli import options
from codetok.cli.console import print_json, print_message, print_result
from codetok.errors import InputError
from codetok.hub import Hub
lazy from codetok.cli.output.rows import render_row
lazy from codetok.common.files import write_atomically
lazy from codetok.packing.index import read_index
lazy from codetok.tokenizer.load import load_tokenizer
lazy from codetok.tokenizer.loaded import LoadedTokenizer
lazy from codetok.viz.rows import (
    DisplayRow,
    find_shard_directory,
    load_chat_rows,
    load_packed_rows,
    render_rows_page,
)
lazy from codetok.viz.view import check_page_path

_MAX_TERMINAL_ROWS, _MAX_HTML_ROWS = 3, 20


class RowsRequest(NamedTuple):
    path: str
    row: int | None
    template: str | None
    tokenizer: str | None
    config: Path | None
    hub: Hub


def show_rows(
    request: RowsRequest, html_path: Path | None, *, high_contrast: bool, as_json: bool, quiet: bool
) -> None:
    html_path = html_path and check_page_path(html_path, [Path(request.path).expanduser()])
    row_indices = range(_MAX_HTML_ROWS if html_path else _MAX_TERMINAL_ROWS)
    if request.row is not None:
        row_indices = range(request.row - 1, request.row)
    rows, tokenizer = _load_rows(request, row_indices)
    if as_json:
        print_json({"tokenizer": tokenizer.name, "rows": rows})
    elif not quiet:
        for row in rows[:_MAX_TERMINAL_ROWS]:
            print_result(*render_row(row, tokenizer, coloured=sys.stdout.isatty()))
        if request.row is None:
            print_result("For another row, add --row N.")
    if html_path:
        title = f"Loss mask of {Path(request.path).name}"
        write_atomically(
            html_path, render_rows_page(rows, tokenizer, title, high_contrast=high_contrast)
        )
        print_message(f"Wrote {html_path}")


def _load_rows(
    request: RowsRequest, row_indices: range
) -> tuple[list[DisplayRow], LoadedTokenizer]:
    path = Path(request.path).expanduser()
    shard_directory = find_shard_directory(path)
    name = request.tokenizer
    if shard_directory and request.template:
        raise InputError(
            f"--template applies only to chat files, but {path} contains shards. Remove the flag."
        )
    if shard_directory and not (name or request.config):
        name = read_index(shard_directory).tokenizer.name
        try:
            tokenizer = load_tokenizer(name, hub=request.hub)
        except InputError:
            raise InputError(
                f"{shard_directory} was packed with {name}, which can't be loaded. Pass it with "
                "--tokenizer."
            ) from None
    else:
        tokenizer = load_tokenizer(
            options.resolve_tokenizer_argument(name, request.config), hub=request.hub
        )
    if shard_directory:
        return load_packed_rows(path, tokenizer, row_indices), tokenizer
    return load_chat_rows(
        request.path, tokenizer, row_indices, request.template, request.hub
    ), tokenizer
