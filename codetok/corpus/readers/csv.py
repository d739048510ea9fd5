"""A reader for CSV and TSV. It detects the delimiter, and skips title rows above the header."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from csv import Error as SniffingError
from csv import Sniffer
from itertools import chain, islice
from operator import itemgetter
from typing import IO, NamedTuple

from codetok.common.optional_imports import import_isolated_module
from codetok.common.paths import get_inner_suffix
from codetok.corpus.readers.json import CHUNK_BYTES
from codetok.corpus.rows import (
    MAX_ROW_BYTES,
    NOT_UTF8,
    FieldSelection,
    RecordLocation,
    RowChunk,
    RowChunkBuilder,
    Skip,
    match_field_name,
)
from codetok.corpus.storage.datafile import HEAD_BYTES, DataFile, SeekableFile
from codetok.errors import InputError

# `field_size_limit` is global state, so it is raised in an isolated copy of the module.
csv = import_isolated_module("_csv")
csv.field_size_limit(MAX_ROW_BYTES)

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_SNIFF_LENGTH = 2000


class _CsvHeader(NamedTuple):
    names: list[str]
    line_index: int = 0
    delimiter: str = ","
    skip_initial_space: bool = False  # Each delimiter is followed by a space, which is skipped.


class _CsvRowReader:
    """Yields rows of cells. In TSV, quotes become literal at the first CSV quoting error.

    Spreadsheets quote TSV like CSV, and most other programs don't quote it. A multi-line cell shows
    that the file is quoted, so a later quoting error is reported as malformed input.
    """

    def __init__(self, lines: Iterable[str], header: _CsvHeader, has_literal_quotes: bool) -> None:
        self.lines = islice(lines, header.line_index, None)
        self.delimiter = header.delimiter
        self.skip_initial_space = header.skip_initial_space
        self.has_literal_quotes = has_literal_quotes  # Quotes are ordinary characters.
        self.line_number = header.line_index + 1  # the first line of the current row

    def __iter__(self) -> Iterator[list[str]]:
        row_lines: list[str] = []
        if self.delimiter == "\t" and not self.has_literal_quotes:
            try:
                for cells in self._parse_rows(self._record_lines(row_lines), strict=True):
                    yield cells
                    if len(row_lines) > 1:
                        self.line_number += len(row_lines)
                        break
                    row_lines.clear()
                row_lines.clear()
            except csv.Error:
                self.has_literal_quotes = True
        quoting = csv.QUOTE_NONE if self.has_literal_quotes else csv.QUOTE_MINIMAL
        yield from self._parse_rows(chain(row_lines, self.lines), strict=True, quoting=quoting)

    def _record_lines(self, row_lines: list[str]) -> Iterator[str]:
        for line in self.lines:
            row_lines.append(line)
            yield line

    def _parse_rows(self, lines: Iterable[str], **dialect: object) -> Iterator[list[str]]:
        reader = csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.skip_initial_space, **dialect
        )
        first_line = self.line_number
        for cells in reader:
            yield cells
            self.line_number = first_line + reader.line_num


def _to_text_stream(stream: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")


def _read_head(file: DataFile) -> str:
    head = _to_text_stream(SeekableFile(file).open_decompressed(HEAD_BYTES)).read(HEAD_BYTES)
    if "\0" in head.partition("\n")[0]:
        raise InputError(f"{file.name} isn't UTF-8 text. Save it as CSV UTF-8.")
    return head


def read_column_names(file: DataFile, fields: FieldSelection) -> list[str]:
    return [name for name in _find_header(file, _read_head(file), fields).names if name]


def _find_header(file: DataFile, head: str, fields: FieldSelection) -> _CsvHeader:
    """Return the first row that has the text field, or else one as wide as the rows below it.

    The search stops at an unambiguous header, so a data cell is never mistaken for a column name.
    """
    lines = list(io.StringIO(head, newline=""))
    candidates = []
    has_single_name = False  # A one-cell row is the header of one column, or a title above several.
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        delimiter, skip_initial_space = _detect_delimiter(line, file)
        reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=skip_initial_space)
        row, *next_rows = islice(reader, _HEADER_SEARCH_LINES)
        names = [cell.strip() for cell in row]
        if not any(names) or (has_single_name and len(row) == 1):
            continue
        header = _CsvHeader(names, index, delimiter, skip_initial_space)
        widths = [len(next_row) for next_row in next_rows if any(next_row)][:3]
        matches_width = 2 * widths.count(len(row)) >= len(widths)
        is_unambiguous = matches_width and _is_unambiguous_header(row, next_rows[:1])
        if (fields.text and match_field_name(fields.text[0], names)) or (
            is_unambiguous and len(row) > 1
        ):
            return header
        has_single_name |= is_unambiguous
        candidates.append((matches_width and sum(map(bool, names)) > 1, header))
    return max(candidates, key=itemgetter(0))[1] if candidates else _CsvHeader([])


def _detect_delimiter(line: str, file: DataFile) -> tuple[str, bool]:
    """Return the delimiter of `line`, and whether a space follows it."""
    delimiters = "\t" if get_inner_suffix(file.name) == ".tsv" else _DELIMITERS
    try:
        dialect = Sniffer().sniff(line[:_SNIFF_LENGTH], delimiters)
    except SniffingError:  # There is one column.
        return delimiters[0], False
    return dialect.delimiter, bool(dialect.skipinitialspace)


def _is_unambiguous_header(row: list[str], next_rows: list[list[str]]) -> bool:
    """Return whether `row` names every column but an index, and has data directly below it.

    The name of a single column must be one word.
    """
    names = [cell.strip() for cell in (row if row[0].strip() else row[1:])]
    if len(row) == 1:
        return all(map(any, next_rows)) and re.fullmatch(r"[^\W\d]\w*", names[0]) is not None
    is_named = all(re.search(r"[^\W\d]", name) and not name.endswith(":") for name in names)
    return is_named and len(names) > 1 and all(map(any, next_rows))


def _has_literal_quotes(head: str, header: _CsvHeader) -> bool:
    lines = io.StringIO(head, newline="")
    row_reader = _CsvRowReader(lines, header, has_literal_quotes=False)
    with suppress(csv.Error):
        for _ in row_reader:
            if row_reader.has_literal_quotes:
                # An error in a quoted cell that is truncated at the end of `head` doesn't count.
                return len(head) < HEAD_BYTES or lines.tell() < len(head)
    return False


def read_csv(file: DataFile, stream: IO[bytes], fields: FieldSelection) -> Iterator[RowChunk]:
    head = _read_head(file)
    header = _find_header(file, head, fields)
    names = header.names
    duplicates = [name for name in fields.columns or names if name and names.count(name) > 1]
    if duplicates:
        raise InputError(f"{file.name}: two columns are named '{duplicates[0]}'. Rename one.")
    has_literal_quotes = header.delimiter == "\t" and _has_literal_quotes(head, header)
    row_reader = _CsvRowReader(_to_text_stream(stream), header, has_literal_quotes)
    rows = RowChunkBuilder()
    size = 0
    try:
        for cells in islice(row_reader, 1, None):
            if any(cells) and (len(cells) > 1 or len(names) == 1 or cells[0].strip()):
                location = RecordLocation(file, "line", row_reader.line_number)
                rows.add_record(location, _build_record(names, cells, fields), fields)
            size += sum(map(len, cells))
            if size >= CHUNK_BYTES:
                yield rows
                rows = RowChunkBuilder()
                size = 0
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {row_reader.line_number}: invalid CSV ({error}). "
            "Quote cells that contain quotes or line breaks, and double the quotes inside."
        ) from None
    yield rows


def _build_record(
    header: list[str], cells: list[str], fields: FieldSelection
) -> dict[str, str] | Skip:
    if any(cells[len(header) :]):
        return Skip("more cells than the header has", sum(map(len, cells)))
    if fields.text is None:
        try:
            "".join(cells).encode()
        except UnicodeError:
            return Skip(NOT_UTF8)
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
