"""The `data` filter: data files, and documents that are mostly base64 or hexadecimal."""

lazy import numpy as np

from codetok.common.languages import is_programming_language
from codetok.common.paths import get_inner_suffix
from codetok.filters.base import DocumentBatch, DocumentFilter

DATA_FILE, ENCODED_DATA = "data file", "encoded data"

# Small files of these formats are often hand-written. Above these sizes, they count as data.
_MAX_BYTES_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".jsonl", ".ndjson", ".log", ".geojson", ".arff"), 10_000),
    **dict.fromkeys((".svg", ".dat", ".har"), 10_000),
    ".json": 50_000,
    **dict.fromkeys((".xml", ".yaml", ".yml", ".toml", ".sql"), 250_000),
}
_MAX_LINES = 100_000
_MIN_LARGE_BYTES = 10_000


class DataFilter(DocumentFilter):
    name = "data"
    drop_reasons = (DATA_FILE, ENCODED_DATA)

    def check_path(self, path: str, size: float) -> str:
        return DATA_FILE if size > _MAX_BYTES_BY_SUFFIX.get(get_inner_suffix(path), size) else ""

    def check_batch(self, batch: DocumentBatch) -> dict[int, str]:
        digits, spaces, line_feeds, _, encoded, _ = batch.byte_counts.T
        digit_fraction = digits / np.maximum(batch.sizes - spaces, 1)
        # Only complete runs of 32 bytes are counted, which is about half of wrapped base64.
        encoded_fraction = encoded / np.maximum(batch.sizes, 1)
        is_large = batch.sizes >= _MIN_LARGE_BYTES
        reasons: dict[int, str] = {}
        # Code often contains hand-written tables and test vectors, so it has higher thresholds.
        for reason, is_match, applies_to_code in (
            (ENCODED_DATA, (encoded >= 512) & (encoded_fraction >= 1 / 3), False),
            (ENCODED_DATA, is_large & (encoded_fraction >= 0.6), True),
            (DATA_FILE, is_large & (digit_fraction >= 0.4), False),
            (DATA_FILE, is_large & (digit_fraction >= 0.6), True),
            (DATA_FILE, line_feeds > _MAX_LINES, True),
        ):
            for index in np.flatnonzero(is_match).tolist():
                if applies_to_code or not is_programming_language(batch.get_language(index)):
                    reasons.setdefault(index, reason)
        return reasons
