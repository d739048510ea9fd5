"""Terminal view of training rows. Each line has a loss-mask label, so colour is optional."""

from collections.abc import Iterator

from rich.text import Text

from codetok.common.text import escape_line_breaks, format_count
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.rows import DisplayRow
from codetok.viz.tokens import decode_with_surrogates
from codetok.viz.visible import escape_invisible_lines


def render_row(
    row: DisplayRow, tokenizer: LoadedTokenizer, *, coloured: bool
) -> Iterator[Text | str]:
    yield f"Row {row.number:,}: {escape_line_breaks(row.place)}"
    if row.left_out:
        yield f"  Dropped: {row.left_out}"
    for sequence in row.sequences:
        yield f"── {escape_line_breaks(sequence.name)}: {sequence.summary}"
        for is_in_loss, ids in sequence.iter_loss_mask_runs():
            text = decode_with_surrogates(b"".join(tokenizer.token_bytes[id_] for id_ in ids))
            margin = "learned │ " if is_in_loss else " masked ┊ "
            lines = escape_invisible_lines(text).removesuffix("\n").split("\n")
            block = "\n".join(margin + line for line in lines)
            yield Text(block, "green" if is_in_loss else "dim") if coloured else block
    if row.padding:
        yield f"── padding: {format_count(row.padding, 'token')}, masked"
    yield ""
