"""Parsing a dataset's records into examples, and counting the skipped rows."""

from collections.abc import Iterable, Iterator

from codetok.common.text import escape_line_breaks
from codetok.corpus.rows import Skip
from codetok.corpus.stats import SkipStats
from codetok.engine.streams import SourceRow
from codetok.errors import InputError, format_suggestion
from codetok.messages.schemas.detection import SchemaReader
from codetok.messages.schemas.examples import Chat, Example
from codetok.messages.schemas.turns import InvalidRowError

ARROW_FORMATS = ("parquet", "arrow", "datasets")
_MAX_COLUMNS = 1000
# Validate after this many rows, so that a dataset with no usable row fails early.
_EARLY_CHECK_ROW_COUNT = 10_000


class NoUsableRowError(InputError):
    def __init__(self, label: str, skipped: SkipStats) -> None:
        super().__init__(f"{label} has no usable row: {skipped.describe()}.")
        self.reason = skipped.list_by_frequency()[0].reason


class DatasetKindValidator:
    """Check that datasets read together are all chat data or all preference data."""

    def __init__(self) -> None:
        self.is_chat: bool | None = None

    def check(self, example: Example, label: str) -> None:
        if self.is_chat is None:
            self.is_chat = isinstance(example, Chat)
        elif self.is_chat != isinstance(example, Chat):
            actual_kind, expected_kind = (
                ("preference", "chat") if self.is_chat else ("chat", "preference")
            )
            raise InputError(
                f"{label} is {actual_kind} data, but the preceding datasets are {expected_kind} "
                "data. Use a separate iterator, scan or output file for each kind."
            )


class ExampleReader:
    """Read one dataset. Its first example determines whether it is chat or preference data."""

    def __init__(self, label: str, schema_reader: SchemaReader) -> None:
        self.label = label
        self.skipped = SkipStats()
        self._schema_reader = schema_reader
        self._row_count = 0
        self.columns: dict[str, None] = {}

    def read(self, records: Iterable[SourceRow]) -> Iterator[tuple[SourceRow, Example]]:
        kind = None
        for record in records:
            location, value = record
            if self._row_count == _EARLY_CHECK_ROW_COUNT:
                self.check()
            self._row_count += 1
            try:
                if isinstance(value, Skip):
                    raise InvalidRowError(value.reason)
                if value.keys() != self.columns.keys() and len(self.columns) < _MAX_COLUMNS:
                    self.columns |= dict.fromkeys(value)
                example = self._schema_reader.read(
                    value, is_padded=location.file.format in ARROW_FORMATS
                )
                kind = kind or type(example)
                if not isinstance(example, kind):
                    names = ("preference", "chat") if kind is Chat else ("chat", "preference")
                    raise InvalidRowError("a {} row among {} rows".format(*names))
            except InvalidRowError as error:
                self.skipped.record(location, str(error))
            except RecursionError:
                self.skipped.record(location, "nested too deeply")
            else:
                yield record, example

    def check(self) -> None:
        """Raise `InputError` if the dataset lacks a required column or has no usable row."""
        if not self._row_count:
            raise InputError(
                f"{self.label} is empty: it has no rows. Check the path and the split."
            )
        columns = escape_line_breaks(", ".join(list(self.columns)[:50]))
        normalized_columns = {column.strip().lower() for column in self.columns}
        for name in self._schema_reader.required_columns:
            if self.columns and name not in normalized_columns:
                raise InputError(
                    f"{self.label} has no column '{name}'.{format_suggestion(name, self.columns)} "
                    f"Its columns are: {columns}."
                )
        if self.skipped.total < self._row_count:
            return
        if self.columns and not self._schema_reader.used_columns:
            raise InputError(
                f"{self.label} has no supported chat or preference schema. Its keys are: "
                f"{columns}. Map them with --column messages=NAME, or --column prompt=NAME "
                "--column completion=NAME (chosen and rejected for pairs)."
            )
        raise NoUsableRowError(self.label, self.skipped)

    @property
    def unused_columns(self) -> list[str]:
        return [
            name
            for name in self.columns
            if name.strip().lower() not in self._schema_reader.used_columns
        ]
