"""Opening the DATA argument, a location or in-memory rows, as datasets of records."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

from codetok.common.progress import ProgressCallback, ProgressUpdate, ignore_progress
from codetok.config import Source
from codetok.corpus.discovery.locate import create_source
from codetok.corpus.rows import RecordLocation, Skip
from codetok.corpus.stats import SkipStats
from codetok.corpus.storage.datafile import DataFile
from codetok.engine.streams import SourceRow, read_records
from codetok.errors import InputError
from codetok.filters.secrets.filter import SecretFilter, redact_records
from codetok.hub import Hub

logger = logging.getLogger(__name__)

_ROWS_PER_UPDATE = 1000
_RECORDS_PER_REDACTION = 256


class RecordDataset(NamedTuple):
    label: str
    records: Iterator[SourceRow]  # Lazy: no data is read before iteration.
    source: Source | None = None  # None for in-memory rows.


DatasetLike = str | Path | Source | RecordDataset | Iterable[Mapping[str, Any]]
DataInput = DatasetLike | Iterable[DatasetLike]


def open_datasets(
    data: DataInput, hub: Hub, progress: ProgressCallback = ignore_progress
) -> list[RecordDataset]:
    """Open one dataset or several: locations, `datasets` objects or iterables of dicts.

    Secrets are redacted in data read from a location, subject to its `clean` setting.
    """
    items = list(_iter_datasets(data))
    datasets = []
    for number, item in enumerate(items, 1):
        label = "the data"
        dataset_progress = progress
        if len(items) > 1:
            label = f"dataset {number}"
            dataset_progress = partial(
                _report_dataset_progress, progress, f"{number} of {len(items)}"
            )
        if isinstance(item, RecordDataset):
            datasets.append(item)
        elif isinstance(item, Source):
            records = read_records(item, hub, progress=dataset_progress)
            if SecretFilter.name in item.create_filters(is_tree=False).names:
                records = _redact(records, item.label)
            datasets.append(RecordDataset(item.label, records, item))
        else:
            datasets.append(_wrap_in_memory_rows(label, item, dataset_progress))
    return datasets


def _redact(records: Iterator[SourceRow], label: str) -> Iterator[SourceRow]:
    redacted = SkipStats()
    for batch in batched(records, _RECORDS_PER_REDACTION, strict=False):
        values = {
            index: record.value
            for index, record in enumerate(batch)
            if not isinstance(record.value, Skip)
        }
        for index in sorted(redact_records(values, {})):
            redacted.record(batch[index].location, "secrets")
        yield from batch
    if redacted.total:
        logger.warning(
            "%s: redacted %s. For the raw text, pass --no-clean, or Source(clean=False).",
            label,
            redacted.describe(),
        )


def _report_dataset_progress(
    progress: ProgressCallback, position: str, update: ProgressUpdate
) -> None:
    progress(update._replace(stage=f"{update.stage} {position}"))


def _iter_datasets(data: Any) -> Iterator[Any]:
    if isinstance(data, Source | RecordDataset):
        yield data
    elif isinstance(data, str | os.PathLike):
        yield create_source(data)  # type: ignore[arg-type]
    elif isinstance(data, Mapping):
        raise InputError(
            f"data is a {type(data).__name__} with the keys {', '.join(map(str, data))[:200]}. "
            "Pass one of its splits, as in data['train'], or put a single row in a list."
        )
    elif hasattr(data, "features"):
        yield data
    elif hasattr(data, "columns") or not isinstance(data, Iterable) or isinstance(data, bytes):
        raise InputError(
            f"Cannot read data of type {type(data).__name__}. Pass a path, a datasets.Dataset or "
            "dicts, such as a DataFrame's to_dict('records')."
        )
    else:
        items = iter(data)
        first = next(items, None)
        if first is not None and not isinstance(first, Mapping):
            for item in chain([first], items):
                yield from _iter_datasets(item)
        else:
            yield data if items is not data else chain([] if first is None else [first], items)


def _wrap_in_memory_rows(label: str, rows: Any, progress: ProgressCallback) -> RecordDataset:
    file = DataFile(label, "", 0, "", "memory")
    features = getattr(rows, "features", None)
    if features is not None and getattr(rows, "format", {}).get("type") != "custom":
        rows = rows.with_format(None)  # Reset any format that was set for training.

    def iter_records() -> Iterator[SourceRow]:
        total = len(rows) if isinstance(rows, Sized) else None
        for row_number, row in enumerate(rows, 1):
            if row_number % _ROWS_PER_UPDATE == 0 or row_number == total:
                progress(ProgressUpdate("Reading", row_number, total, "rows"))
            yield SourceRow(
                RecordLocation(file, "row", row_number), _convert_row(row, features or {})
            )

    return RecordDataset(label, iter_records())


def _convert_row(row: object, features: Mapping[str, Any]) -> dict[str, Any] | Skip:
    if not isinstance(row, Mapping):
        return Skip("not an object with fields")
    try:
        return {str(key): _to_builtins(value, features.get(key)) for key, value in row.items()}
    except RecursionError:
        return Skip("nested too deeply")


def _to_builtins(value: Any, feature: Any) -> Any:
    """Convert `value` to built-in types, dropping nulls where `feature` is an Arrow struct."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None  # pandas fills a missing cell with NaN.
    if isinstance(value, Mapping):
        if isinstance(feature, Mapping):
            return {k: _to_builtins(v, feature.get(k)) for k, v in value.items() if v is not None}
        return {key: _to_builtins(item, None) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        item_feature = (
            feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        )
        return [_to_builtins(item, item_feature) for item in value]
    return value
