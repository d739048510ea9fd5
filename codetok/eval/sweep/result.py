"""The schema of sweep.json, and the cost model for a vocabulary size."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

FORMAT_VERSION = 1
SWEEP_JSON = "sweep.json"
SWEEP_HTML = "sweep.html"

COST_TOLERANCE = 0.01
COST_MODEL_NOTES = (
    "Embedding parameters = vocabulary × width (twice that if the output layer is untied).",
    "FLOPs per byte = 2 × (12 × depth × width² + vocabulary × width) ÷ bytes per token: one "
    "forward pass, without attention over the context.",
    "The recommendation considers cost and rare tokens, not model quality. Among pre-tokenizers "
    f"whose costs are within {COST_TOLERANCE:.0%} of each other, it selects the first one listed.",
)


class ModelShape(msgspec.Struct, frozen=True):
    width: int
    depth: int

    def compute_flops_per_token(self, vocab_size: int) -> int:
        return 2 * (12 * self.depth * self.width**2 + vocab_size * self.width)


class SweepPoint(msgspec.Struct, kw_only=True):
    """One tokenizer of a sweep, measured on the held-out text of all sources together."""

    vocab_size: int
    folder: Path
    bytes_per_token: float
    bytes_per_token_by_source: dict[str, float]
    bits_per_byte: float | None  # None for a single held-out document
    rare_share: float
    rare_below: int  # A token with fewer occurrences in the training corpus is rare.
    embedding_parameters: int | None = None
    flops_per_byte: float | None = None
    cursors: dict[str, float] = {}  # the `cursor_` fields of eval.json; empty without code


class SweepSeries(msgspec.Struct, kw_only=True):
    """The points for one pre-tokenizer and one mixture, in ascending vocabulary size."""

    label: str
    splitter: str
    weights: list[float] | None
    points: list[SweepPoint]
    recommended_size: int | None = None  # the best size in this series
    sizes_not_reached: list[int] = []  # The corpus ran out of merges at the last point.

    @property
    def recommended(self) -> SweepPoint | None:
        return next((p for p in self.points if p.vocab_size == self.recommended_size), None)


class Sweep(msgspec.Struct, kw_only=True):
    """The result of `sweep_tokenizers`, as saved in sweep.json."""

    format_version: int = FORMAT_VERSION
    folder: Path
    series: list[SweepSeries] = []
    model: ModelShape | None = None
    corpus: str = ""
    held_out_bytes: int = 0
    held_out_documents: int = 0
    superwords: int = 0
    note: str | None = None  # set for a fallback run
    timings: dict[str, float] = {}
    recommended_folder: Path | None = None  # directory of the recommended tokenizer

    @property
    def recommended(self) -> tuple[SweepSeries, SweepPoint] | None:
        """The recommended series and point, or None if `model` is not set."""
        pairs = ((series, point) for series in self.series for point in series.points)
        return next((pair for pair in pairs if pair[1].folder == self.recommended_folder), None)


def add_costs(points: Sequence[SweepPoint], model: ModelShape) -> None:
    """Set `embedding_parameters` and `flops_per_byte` on each point for `model`."""
    for point in points:
        point.embedding_parameters = point.vocab_size * model.width
        point.flops_per_byte = (
            model.compute_flops_per_token(point.vocab_size) / point.bytes_per_token
        )
