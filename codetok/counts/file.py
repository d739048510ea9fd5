"""counts.parquet: the exact count of every word, and the pre-tokenizer that produced the words."""

import json
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from codetok.artefact.manifest import verify_manifest_checksum
from codetok.common.files import check_format_version, replace_atomically
from codetok.corpus.storage.datafile import SeekableFile
from codetok.counts.rules import WordRules
from codetok.counts.spill import PartitionGroup, iter_partition_batches, open_arrow_file
from codetok.counts.words import WordCounts
from codetok.errors import InputError, summarize_error

FORMAT_VERSION = 1
# Merging takes about 30 bytes of memory for each byte of the distinct words.
MAX_WORD_BYTES = 256_000_000
_METADATA_KEY = b"codetok"
_PARTITIONS_PER_ROW_GROUP = 8
_BATCH_ROWS = 1 << 16


class WordSelection(NamedTuple):
    """The words that merges are learned from."""

    words: WordCounts
    distinct_count: int  # before the limits were applied
    dropped_fraction: float = 0.0  # fraction of all word occurrences


def write_counts(path: Path, partition_groups: Iterable[PartitionGroup], rules: WordRules) -> None:
    """Write counts sorted by partition and then by word, so that the file is deterministic."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "splitter": rules.pretokenizer.name,
        "pattern": rules.pretokenizer.identity,
        "normalizer": rules.normalizer,
    }
    schema = (
        WordCounts.from_mapping({})
        .to_arrow()
        .schema.with_metadata({_METADATA_KEY: json.dumps(metadata)})
    )
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with (
        replace_atomically(path) as temp_path,
        open_arrow_file(temp_path, "w") as sink,
        pq.ParquetWriter(sink, schema, **options) as writer,
    ):
        partitions = (
            batch.sort_by("word")
            for partition_group in partition_groups
            for batch in iter_partition_batches(partition_group)
        )
        for row_group in batched(partitions, _PARTITIONS_PER_ROW_GROUP, strict=False):
            writer.write_table(pa.Table.from_batches(row_group))


def read_counts(file: Path | SeekableFile) -> Iterator[WordCounts]:
    if isinstance(file, Path):
        verify_manifest_checksum(file)
    try:
        with open_arrow_file(file) if isinstance(file, Path) else file as source:
            parquet = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
            for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                yield WordCounts.from_arrow(pa.Table.from_batches([batch]))
    except (pa.ArrowException, OSError, KeyError) as error:
        name = file if isinstance(file, Path) else file.file.name
        raise InputError(
            f"{name} is corrupt: {summarize_error(error)}. Restore it, or recount the corpus."
        ) from error


def check_counts_metadata(footer: Any, rules: WordRules, name: str) -> bool:
    """Return whether codetok wrote the table. Raise InputError if its rules differ from `rules`."""
    if _METADATA_KEY not in (footer.metadata or {}):
        return False
    metadata = json.loads(footer.metadata[_METADATA_KEY])
    check_format_version(name, metadata["format_version"], FORMAT_VERSION)
    if (metadata["pattern"], metadata["normalizer"]) != (
        rules.pretokenizer.identity,
        rules.normalizer,
    ):
        raise InputError(
            f"{name} was counted with the {metadata['splitter']} pre-tokenizer and normalizer "
            f"{metadata['normalizer']}, but this run uses {rules.pretokenizer.name} and "
            f"{rules.normalizer}. Set training.splitter and training.normalizer to match, or "
            "recount the corpus."
        )
    return True


def is_within_limits(words: WordCounts, max_words: int) -> bool:
    return words.distinct_count <= max_words and bool(words.offsets[-1] <= MAX_WORD_BYTES)


def select_most_frequent(batches: Iterable[WordCounts], max_words: int) -> WordSelection:
    """Select the `max_words` most frequent words within MAX_WORD_BYTES, ties in byte order."""
    candidates = [WordCounts.from_mapping({}).to_arrow()]
    cutoff = None
    distinct_count = 0
    occurrence_count = 0.0
    row_count = 0
    word_bytes = 0
    for words in batches:
        distinct_count += words.distinct_count
        occurrence_count += words.counts.sum(dtype=np.float64)
        candidates.append(
            words.to_arrow() if cutoff is None else _filter_above_cutoff(cutoff, words.to_arrow())
        )
        row_count = row_count + candidates[-1].num_rows
        word_bytes = word_bytes + _sum_word_bytes(candidates[-1])
        if row_count > 2 * max_words or word_bytes > 2 * MAX_WORD_BYTES:
            top_rows, cutoff = _select_top_rows(candidates, max_words)
            candidates = top_rows.to_batches()
            row_count = top_rows.num_rows
            word_bytes = _sum_word_bytes(top_rows)
    words = WordCounts.from_arrow(_select_top_rows(candidates, max_words)[0])
    if words.distinct_count == distinct_count:
        return WordSelection(words, distinct_count)
    return WordSelection(
        words, distinct_count, float(1 - words.counts.sum(dtype=np.float64) / occurrence_count)
    )


def _sum_word_bytes(rows: Any) -> int:
    return int(pc.sum(pc.binary_length(rows["word"]), min_count=0).as_py())


def _filter_above_cutoff(cutoff: tuple[Any, Any], rows: Any) -> Any:
    word, count = cutoff
    wins_tie = pc.and_(pc.equal(rows["count"], count), pc.less(rows["word"], word))
    return rows.filter(pc.or_(pc.greater(rows["count"], count), wins_tie))


def _select_top_rows(batches: list[Any], max_words: int) -> tuple[Any, tuple[Any, Any] | None]:
    """Return the rows within the limits, and the top excluded (word, count) as a cutoff."""
    table = pa.Table.from_batches(batches, WordCounts.from_mapping({}).to_arrow().schema)
    if table.num_rows <= max_words and _sum_word_bytes(table) <= MAX_WORD_BYTES:
        return table, None
    table = table.sort_by([("count", "descending"), ("word", "ascending")])
    offsets = WordCounts.from_arrow(table.slice(0, max_words)).offsets
    row_count = int(np.searchsorted(offsets, MAX_WORD_BYTES, "right")) - 1
    return table.slice(0, row_count), (table["word"][row_count], table["count"][row_count])
