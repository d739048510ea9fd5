"""Load and render training rows with their loss masks, for `codetok viz --rows`."""

from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from pathlib import Path

import msgspec

from codetok.chat.batches.encode import TrainingExample, encode_examples
from codetok.chat.data import open_datasets
from codetok.chat.reader import NoUsableRowError
from codetok.common.constants import IGNORE_INDEX
from codetok.common.text import format_count
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.packing.dataset import check_shard, check_tokenizer
from codetok.packing.formats.base import ShardFormat
from codetok.packing.index import INDEX_FILE, read_index
from codetok.packing.reader import ShardReader
from codetok.packing.records import PackedSequences
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.rendering import render_page
from codetok.viz.tokens import classify_tokens, decode_with_surrogates
from codetok.viz.visible import escape_invisible

_UNESCAPED_WHITESPACE = " \t\n"


class DisplaySequence(msgspec.Struct):
    """One example of a packed row, one conversation, or a prompt with one of its responses."""

    name: str
    ids: list[int]
    learned: list[bool]  # the loss mask: True if the token is in the loss

    @property
    def summary(self) -> str:
        return f"{format_count(len(self.ids), 'token')}, {sum(self.learned):,} learned"

    def iter_loss_mask_runs(self) -> Iterator[tuple[bool, list[int]]]:
        for is_in_loss, run in groupby(
            zip(self.learned, self.ids, strict=True), lambda pair: pair[0]
        ):
            yield is_in_loss, [id_ for _, id_ in run]


class DisplayRow(msgspec.Struct):
    number: int  # 1-based, like the row numbers in error messages
    place: str  # the shard's file name, or the record's location
    sequences: list[DisplaySequence] = []
    padding: int = 0
    left_out: str = ""  # the drop reason, if the row is unusable for training


def find_shard_directory(path: Path) -> Path | None:
    """Return the `pack` output directory that is `path` or contains the shard `path`, or None."""
    if path.is_dir():
        return path if (path / INDEX_FILE).is_file() else None
    is_shard = path.name.startswith(("train-", "validation-")) and path.is_file()
    directories = path.absolute().parents[:2] if is_shard else ()
    return next(
        (directory for directory in directories if (directory / INDEX_FILE).is_file()), None
    )


def load_packed_rows(
    path: Path, tokenizer: LoadedTokenizer, row_indices: range
) -> list[DisplayRow]:
    """Load the 0-based `row_indices` from a directory's train split, or from a single shard."""
    directory = find_shard_directory(path)
    assert directory
    index = read_index(directory)
    check_tokenizer(directory, index, tokenizer)
    shards = [shard for shard in index.shards if shard.split == "train"]
    if path.is_file():
        shards = [s for s in index.shards if any(Path(n).name == path.name for n in s.files)]
    rows = []
    row_offset = 0
    for shard in shards:
        selected_indices = range(
            max(row_indices.start, row_offset), min(row_indices.stop, row_offset + shard.rows)
        )
        if selected_indices:
            check_shard(directory, shard)
            reader = ShardReader(directory, index, shard)
            name = next(iter(shard.files))
            shard_format = index.settings.shard_format
            rows += [
                _convert_packed_row(
                    row_index + 1, name, reader.read_sequence(row_index - row_offset), shard_format
                )
                for row_index in selected_indices
            ]
        row_offset += shard.rows
    if not rows:
        raise _build_row_range_error(path, row_indices.start + 1, row_offset)
    return rows


def _convert_packed_row(
    number: int, location: str, row: PackedSequences, shard_format: ShardFormat
) -> DisplayRow:
    ids = row.ids[0].tolist()
    loss_mask = shard_format.compute_loss_mask(row)[0].tolist()
    ends = row.ends.tolist()
    sequences = [
        DisplaySequence(
            f"example {example_number} of {len(ends)}", ids[start:stop], loss_mask[start:stop]
        )
        for example_number, (start, stop) in enumerate(pairwise([0, *ends]), 1)
    ]
    return DisplayRow(number, location, sequences, len(ids) - ends[-1])


def load_chat_rows(
    path: str, tokenizer: LoadedTokenizer, row_indices: range, template: str | None, hub: Hub
) -> list[DisplayRow]:
    [dataset] = open_datasets(path, hub)
    rows = []
    row_count = 0
    for row_count, record in enumerate(islice(dataset.records, row_indices.stop), 1):
        if row_count <= row_indices.start:
            continue
        row = DisplayRow(row_count, str(record.location))
        try:
            [example] = encode_examples(
                [dataset._replace(records=iter([record]))],
                tokenizer,
                template=template,
                max_length=None,
            )
        except NoUsableRowError as error:
            row.left_out = error.reason
        else:
            row.sequences = list(_iter_sequences(example))
        rows.append(row)
    if not rows:
        raise _build_row_range_error(path, row_indices.start + 1, row_count)
    return rows


def _iter_sequences(example: TrainingExample) -> Iterator[DisplaySequence]:
    for key, labels in example.items():
        if key.endswith("labels"):
            prefix = key.removesuffix("labels")
            name = prefix.rstrip("_") or "conversation"
            name += {True: ", desirable", False: ", undesirable"}.get(example.get("label", ""), "")
            yield DisplaySequence(
                name, example[f"{prefix}input_ids"].tolist(), (labels != IGNORE_INDEX).tolist()
            )


def _build_row_range_error(path: object, row_number: int, row_count: int) -> InputError:
    hint = f"Pass a --row from 1 to {row_count:,}." if row_count else "Pass a non-empty dataset."
    return InputError(
        f"{path} has {format_count(row_count, 'row')}, so there is no row {row_number:,}. {hint}"
    )


def render_rows_page(
    rows: list[DisplayRow], tokenizer: LoadedTokenizer, title: str, *, high_contrast: bool
) -> str:
    def format_token(id_: int) -> str:
        text = decode_with_surrogates(tokenizer.token_bytes[id_])
        escaped = (
            character if character in _UNESCAPED_WHITESPACE else escape_invisible(character)
            for character in text
        )
        return "".join(escaped).replace("\n", "↵\n")

    return render_page(
        "rows.html",
        title=title,
        styles=["rows.css"],
        high_contrast=high_contrast,
        rows=rows,
        tokenizer=tokenizer.name,
        format_token=format_token,
        kinds=classify_tokens(tokenizer),
    )
