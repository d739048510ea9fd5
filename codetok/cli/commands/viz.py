"""`codetok viz`: token tables and the HTML token map."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from codetok.cli import chat_options, options
from codetok.cli.console import print_json, print_message, print_result
from codetok.cli.rows import RowsRequest, show_rows
from codetok.common.text import format_count
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.viz import inputs
lazy from codetok.cli.output import tokens as terminal
lazy from codetok.cli.output.tokens import MAX_SEARCH_ROWS, format_vocabulary_table
lazy from codetok.common.files import write_atomically
lazy from codetok.tokenizer.load import load_tokenizer
lazy from codetok.tokenizer.loaded import LoadedTokenizer
lazy from codetok.viz.facts import serialize_tokenization, serialize_tokens
lazy from codetok.viz.view import View, check_page_path, visualise
lazy from codetok.viz.vocabulary import decode_ids, explain_no_match, parse_ids, search_vocabulary

_MAX_COLOURED_TOKENS = 5_000  # More would scroll out of any terminal.


def _create_option(flag: str, metavar: str, help_text: str) -> Any:
    return Option(flag, metavar=metavar, help=help_text)


def run_command(
    text: Annotated[str | None, _create_option("--text", "TEXT", "The text to tokenize.")] = None,
    file: Annotated[
        Path | None,
        _create_option("--file", "FILE", "UTF-8 file to tokenize. Default: standard input."),
    ] = None,
    escapes: Annotated[
        bool, Option("--escapes", help=r"Interpret \n, \t, \r and \\ in --text and --search.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        _create_option(
            "--tokenizer", "TOKENIZER", f"{options.TOKENIZER_HELP} Default: the output directory."
        ),
    ] = None,
    config: options.ConfigFile = None,
    compare: Annotated[
        list[str] | None,
        _create_option("--compare", "TOKENIZER", "Tokenizer to compare with. Repeatable."),
    ] = None,
    show_splits: Annotated[
        bool, Option("--show-pre-tokenizer", help="Show the pre-tokenizer's splits before merging.")
    ] = False,
    no_table: Annotated[bool, Option("--no-table", help="Omit the token table.")] = False,
    html_out: Annotated[
        Path | None, _create_option("--html-out", "PATH", "Write an interactive HTML page.")
    ] = None,
    high_contrast: Annotated[
        bool, Option("--high-contrast", help="Use two alternating high-contrast colours.")
    ] = False,
    decode: Annotated[
        str | None, _create_option("--decode", '"ID ID ..."', "Decode token ids to text.")
    ] = None,
    search: Annotated[
        str | None,
        _create_option("--search", "TEXT", "List tokens that contain this text or have this id."),
    ] = None,
    rows: Annotated[
        str | None,
        _create_option(
            "--rows", "PATH", "Show the sequences and loss masks of shards or a chat file."
        ),
    ] = None,
    row: Annotated[
        int | None,
        Option("--row", metavar="N", min=1, help="With --rows, show only row N (1-based)."),
    ] = None,
    template: chat_options.Template = None,
    offline: options.Offline = False,
    as_json: options.Json = False,
) -> None:
    """Show how a text is tokenized, in the terminal or as one offline HTML page."""
    if rows is not None:
        text_flags: dict[str, Any] = {"--text": text, "--file": file, "--escapes": escapes}
        text_flags |= {"--compare": compare, "--show-pre-tokenizer": show_splits}
        text_flags |= {"--decode": decode, "--search": search}
        _reject_flags(text_flags, "can't be combined with --rows. Pass only one.")
        request = RowsRequest(rows, row, template, tokenizer, config, Hub(offline=offline))
        show_rows(request, html_out, high_contrast=high_contrast, as_json=as_json, quiet=no_table)
        return
    _reject_flags({"--row": row is not None, "--template": template}, "requires --rows. Add it.")
    if html_out:
        check_page_path(html_out, [file.expanduser()] if file else [])
    has_query = decode is not None or search is not None
    input_text = _read_input_text(
        text, file, escapes, optional=has_query, blank_page=html_out is not None
    )
    search = inputs.decode_escapes(search) if search and escapes else search
    hub = Hub(offline=offline)
    loaded = load_tokenizer(options.resolve_tokenizer_argument(tokenizer, config), hub=hub)
    result = _query_vocabulary(loaded, decode, search)
    view = visualise(
        input_text or result.get("decoded", ""), loaded, compare=compare or (), hub=hub
    )
    if html_out:
        page = view.html(
            title=file.name if file else "Token map",
            high_contrast=high_contrast,
            show_splits=show_splits,
            decode=decode or "",
            search=search or "",
        )
        write_atomically(html_out.expanduser(), page)
        result["html"] = str(html_out)

    if as_json:
        result["tokenizers"] = [
            serialize_tokenization(tokenization, tokens=not no_table, splits=show_splits)
            for tokenization in (view.tokenizations if input_text else [])
        ]
        print_json(result)
    else:
        if input_text:
            _print_view(view, not no_table, show_splits, high_contrast)
        _print_query_results(loaded, result, search or "", after_view=bool(input_text))
    if html_out:
        print_message(f"Wrote {html_out}")


def _reject_flags(flags: dict[str, Any], reason: str) -> None:
    for flag, value in flags.items():
        if value:
            raise InputError(f"{flag} {reason}")


def _read_input_text(
    text: str | None, file: Path | None, escapes: bool, *, optional: bool, blank_page: bool
) -> str:
    """Return the input text, or "" if none was passed and the command can run without one."""
    if text is not None and file:
        raise InputError("Pass --text or --file, not both.")
    if text == "":
        raise InputError("There is nothing to tokenize: --text is empty. Pass a non-empty text.")
    if text:
        if not escapes and inputs.has_literal_escapes(text):
            print_message(
                r"hint: \n and \t were read as two characters each. Add --escapes for whitespace."
            )
        return inputs.decode_escapes(text) if escapes else text
    if file and str(file) != "-":
        return inputs.read_file(file)
    if not file and (optional or (blank_page and sys.stdin.isatty())):
        return ""
    if not file and sys.stdin.isatty():
        raise InputError("There is nothing to tokenize. Pass --text or --file, or pipe text in.")
    return inputs.read_stream(sys.stdin.buffer, "standard input")


def _query_vocabulary(
    tokenizer: LoadedTokenizer, decode: str | None, search: str | None
) -> dict[str, Any]:
    result: dict[str, Any] = {}
    if decode is not None:
        result["decoded"] = decode_ids(tokenizer, parse_ids(decode))
    if search is not None:
        result["matches"] = serialize_tokens(tokenizer, search_vocabulary(tokenizer, search))
    return result


def _print_view(view: View, table: bool, splits: bool, high_contrast: bool) -> None:
    for tokenization in view.tokenizations:
        name = tokenization.tokenizer.name
        if splits:
            print_result(
                f"Pre-tokenizer splits: {name}", terminal.format_splits_table(tokenization), ""
            )
        if table:
            print_result(f"Tokens: {name}", terminal.format_token_table(tokenization), "")
        if table and sys.stdout.isatty() and len(tokenization.tokens) <= _MAX_COLOURED_TOKENS:
            print_result(terminal.render_token_map(tokenization, high_contrast=high_contrast), "")
    print_result(terminal.format_summary_table(view.tokenizations))


def _print_query_results(
    tokenizer: LoadedTokenizer, result: dict[str, Any], search: str, after_view: bool
) -> None:
    if "decoded" in result:
        print_result(*(["", "Decoded:"] if after_view else []), result["decoded"])
    if "matches" in result:
        ids = [match["id"] for match in result["matches"]]
        if after_view or "decoded" in result:
            print_result("")
        print_result(f"{format_count(len(ids), 'token')} found in {tokenizer.name}")
        if ids:
            print_result(format_vocabulary_table(tokenizer, ids[:MAX_SEARCH_ROWS]))
        else:
            print_result(explain_no_match(tokenizer, search))
        if len(ids) > MAX_SEARCH_ROWS:
            print_result(f"... and {len(ids) - MAX_SEARCH_ROWS:,} more, which --json lists.")
