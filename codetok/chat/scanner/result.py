"""The result of a scan, which `codetok scan --json` prints."""

from typing import Literal

import msgspec

from codetok.chat.scanner.lengths import ContextTruncation, HistogramBin, LengthStats
from codetok.chat.scanner.pairs import PreferenceStats
from codetok.corpus.stats import ReasonCount


class LongestRow(msgspec.Struct):
    place: str
    tokens: int
    characters: int
    preview: str


class BoundaryMergeStats(msgspec.Struct):
    """The number of replies, and of those whose first token merges with the end of the prompt."""

    replies: int = 0
    merged: int = 0
    rate: float = 0.0


class Scan(msgspec.Struct, kw_only=True):
    """Sequence length statistics of a chat or preference dataset.

    The length of a preference row is that of its prompt plus its longest response.
    """

    format_version: int = 1
    dataset: str
    tokenizer: str
    template: str
    kind: Literal["chat", "preference"]
    rows: int
    skipped: int
    skipped_by_reason: list[ReasonCount]
    max_characters: int  # Of the row with the most tokens.
    tokens: LengthStats
    histogram: list[HistogramBin]
    tokens_by_role: dict[str, int]
    template_tokens: int  # This plus the sum of tokens_by_role equals tokens.total.
    budget: int
    recommended_max_seq_length: int | None  # None for a sample, which may miss the longest row.
    p99_alternative: ContextTruncation | None  # Set if the longest row exceeds the budget.
    contexts: list[ContextTruncation]
    longest: LongestRow
    boundary_merges: BoundaryMergeStats
    rows_spelling_special_tokens: int
    preference: PreferenceStats | None
    unused_columns: list[str]
    notes: list[ReasonCount]  # Caveats about rows that were measured.
    warnings: list[str]
    is_sample: bool
    total_rows: int | None  # In the full dataset, including skipped rows. None if unknown.
    total_is_exact: bool
