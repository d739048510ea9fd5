"""Read a word frequency table as a source: codetok's counts.parquet or a user's file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from codetok.corpus.blocks import translate_read_errors
from codetok.corpus.rows import RecordLocation, Skip, get_field
from codetok.corpus.stats import FileListing
from codetok.corpus.storage.datafile import DataFile, SeekableFile
from codetok.counts.checkpoint import CountJob
from codetok.counts.file import check_counts_metadata, read_counts
from codetok.engine.streams import read_rows
from codetok.errors import InputError
lazy from codetok.corpus.readers.arrow import read_parquet_footer

_WORD_COLUMNS = ("word", "token", "text")
_COUNT_COLUMNS = ("count", "frequency", "freq")


def add_word_lists(job: CountJob) -> None:
    stats = job.checkpoint.split_stats.stats
    for file in job.corpus.listing.files:
        if _is_saved_table(file, job):
            for words in read_counts(SeekableFile(file)):
                job.checkpoint.accumulator.add(words)
                stats.rows += words.distinct_count
                stats.text_bytes += round(words.text_bytes)
        else:
            _add_user_table(file, job)
    if stats.text_bytes >= 2**63:
        raise InputError(
            f"{job.corpus.source.label}: the counts overflow 64 bits. Scale them down."
        )


def _is_saved_table(file: DataFile, job: CountJob) -> bool:
    with translate_read_errors(file):
        return file.format == "parquet" and check_counts_metadata(
            read_parquet_footer(file), job.rules, file.name
        )


def _add_user_table(file: DataFile, job: CountJob) -> None:
    """Add a user's table, pre-tokenizing each word: no token can span a word boundary."""
    stats = job.checkpoint.split_stats.stats
    accumulator = job.checkpoint.accumulator
    running_total = 0
    for rows in read_rows(replace(job.corpus, listing=FileListing([file]))):
        words = []
        counts = []
        for record, location in zip(rows.values, rows.locations, strict=True):
            for word, count in _iter_entries(record, location):
                if word.lower() == b"total" and count == running_total and stats.rows > 1:
                    raise InputError(
                        f"{location} is the sum of the rows above it. Remove that row."
                    )
                running_total += count
                if word and count:
                    words.append(word)
                    counts.append(count)
                    stats.rows += 1
                    stats.text_bytes += len(word) * count
                else:
                    stats.record_skip(
                        Skip("empty word or zero count", is_malformed=False), location
                    )
        accumulator.table.count_words(words, job.rules, counts)
        accumulator.spill_if_full()


def _iter_entries(
    record: dict[str, Any] | Skip, location: RecordLocation
) -> Iterator[tuple[bytes, int]]:
    # A single row can represent most of a corpus, so a malformed row is never skipped.
    if isinstance(record, Skip):
        raise InputError(f"{location}: {record.reason}. Fix that row.")
    word = _get_first_field(record, _WORD_COLUMNS)
    count = _get_first_field(record, _COUNT_COLUMNS)
    if isinstance(word, str | bytes) and count is not None:
        yield _to_utf8(word, location), _parse_count(count, location)
    elif word is not None and count is not None and len(record) == 2:
        raise InputError(f"{location}: the word {word!r:.40} is not a string. Put it in quotes.")
    elif location.file.format in ("json", "jsonl") and all(
        type(value) is int for value in record.values()
    ):
        yield from (
            (_to_utf8(word, location), _parse_count(count, location))
            for word, count in record.items()
        )
    else:
        raise InputError(
            f"{location}: expected a `word` and a `count`, or one JSON object of words and their "
            f"counts. Found the fields: {', '.join(list(record)[:10])}."
        )


def _get_first_field(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((value for name in names if (value := get_field(record, name)) is not None), None)


def _to_utf8(word: str | bytes, location: RecordLocation) -> bytes:
    try:
        return (word if isinstance(word, str) else word.decode()).encode()
    except UnicodeError:
        raise InputError(f"{location}: the word isn't valid UTF-8. Fix that row.") from None


def _parse_count(value: object, location: RecordLocation) -> int:
    # Reject "1,234" and "1.000": their values depend on the locale.
    match = re.fullmatch(r"(\d{1,19})(\.0{1,2})?", str(value).strip())
    if not match or int(match[1]) >= 2**63:
        raise InputError(
            f"{location}: the count {value!r:.40} is not an integer from 0 to 2^63 - 1. "
            "Write it without separators."
        )
    return int(match[1])
