"""Writing prepared rows as JSONL or Parquet.

Loaders require the same columns in every row, but the columns are known only after the last row, so
the rows are first spooled to a temporary file.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from codetok.chat.preparation.rows import TEMPLATE_KWARGS_COLUMN, TOOLS_COLUMN, TrainerRow
from codetok.common.files import replace_atomically
from codetok.errors import InputError

_ROW_GROUP_BYTES = 16_000_000
_INT64 = range(-(2**63), 2**63)

ColumnTypes = dict[str, set[type]]  # The types of each column's non-null values.


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".parquet"):
        raise InputError(
            f"Cannot infer the output format of {path}. Use the extension .jsonl or .parquet."
        )
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass the path of an output file.")


def write_rows(rows: Iterable[TrainerRow], path: Path) -> list[str]:
    """Write the rows atomically, and return the column names."""
    with (
        replace_atomically(path) as temporary,
        tempfile.TemporaryFile(dir=temporary.parent) as spool,
    ):
        columns: ColumnTypes = defaultdict(set)
        for row in rows:
            spool.write(msgspec.json.encode(row) + b"\n")
            for name, value in row.items():
                columns[name] |= set() if value is None else {_get_json_type(value)}
        spool.seek(0)
        if path.suffix.lower() == ".parquet":
            _write_parquet(_iter_batches(spool, columns), columns, temporary)
        else:
            _write_jsonl(_iter_batches(spool, columns), temporary)
    return list(columns)


def _get_json_type(value: object) -> type:
    """Return the type of `value` after a JSON round trip, in which a date becomes a string."""
    if isinstance(value, list | dict):
        return type(value)
    if isinstance(value, int) and value not in _INT64:
        return object
    return type(msgspec.to_builtins(value))


def _iter_batches(spool: IO[bytes], columns: ColumnTypes) -> Iterator[list[TrainerRow]]:
    # TRL unpacks chat_template_kwargs, so a row without any needs an empty object. Its tools must
    # be null, since Llama 3.1's template writes its tool instructions for an empty list too.
    defaults: TrainerRow = {
        name: {} if name == TEMPLATE_KWARGS_COLUMN else None for name in columns
    }
    while lines := spool.readlines(_ROW_GROUP_BYTES):
        yield [defaults | msgspec.json.decode(line) for line in lines]


def _write_jsonl(batches: Iterable[list[TrainerRow]], path: Path) -> None:
    with path.open("wb") as file:
        for batch in batches:
            rows = ({k: v for k, v in row.items() if v or k != TOOLS_COLUMN} for row in batch)
            file.write(msgspec.json.Encoder().encode_lines(rows))


def _write_parquet(batches: Iterable[list[TrainerRow]], columns: ColumnTypes, path: Path) -> None:
    """Write objects as Parquet's JSON type, since structs are padded with each other's keys."""

    def to_json(value: object) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def build_column(values: list[Any], types: set[type]) -> Any:
        if types == {list}:
            items = [None if value is None else [*map(to_json, value)] for value in values]
            return pa.array(items, pa.list_(pa.string())).cast(pa.list_(pa.json_()))
        if types == {int, float}:  # JSON writers can serialise a score of 1.0 as 1.
            return pa.array([None if v is None else float(v) for v in values], pa.float64())
        for python_type, arrow_type in scalar_types.items():
            if types <= {python_type}:
                return pa.array(values, arrow_type)
        return pa.array([*map(to_json, values)], pa.json_())

    scalar_types = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    schema = pa.schema({name: build_column([], types).type for name, types in columns.items()})
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        for batch in batches:
            arrays = [build_column([row[name] for row in batch], columns[name]) for name in columns]
            writer.write_table(pa.table(arrays, schema=schema))
