"""The hold-out split. It is hash-based, so order, sampling and worker count don't affect it."""

from collections.abc import Iterable, Set
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from codetok.common.text import escape_non_utf8
from codetok.config import Source
from codetok.corpus.rows import RowChunk
from codetok.corpus.stats import ReadStats
from codetok.kernels.texts import TextBatch

MAX_GROUP_NAMES = 100


def is_key_held_out(key: str, fraction: float) -> bool:
    return xxh3_64_intdigest(key.encode(errors="surrogatepass")) < _to_threshold(fraction)


def _to_threshold(fraction: float) -> int:
    return int(fraction * 2**64)


def _compute_holdout_mask(rows: RowChunk, fraction: float) -> NDArray[np.bool_]:
    """Return whether the hash of each row's group, or else of its text, falls within `fraction`."""
    if not fraction:
        return np.zeros(len(rows.values), bool)
    keys: Iterable[Any] = (
        rows.values.iter_views() if isinstance(rows.values, TextBatch) else rows.values
    )
    if any(group is not None for group in rows.groups):
        keys = (str(group).encode(errors="surrogatepass") for group in rows.groups)
    return np.fromiter(map(xxh3_64_intdigest, keys), np.uint64) < np.uint64(_to_threshold(fraction))


def _compute_per_file_holdout_mask(
    rows: RowChunk, default_fraction: float, held_out_hashes: Set[int]
) -> NDArray[np.bool_]:
    """Return the hold-out mask, using each file's `holdout_fraction` or else `default_fraction`.

    A file of a source tree is also held out if the hash of its text is in `held_out_hashes`.
    """
    if not rows.is_file_per_row:  # A chunk of records comes from one file.
        fraction = rows.locations[0].file.holdout_fraction if rows.locations else None
        return _compute_holdout_mask(rows, default_fraction if fraction is None else fraction)
    file_fractions = (location.file.holdout_fraction for location in rows.locations)
    fractions = np.array(
        [default_fraction if fraction is None else fraction for fraction in file_fractions]
    )
    is_held_out: NDArray[np.bool_] = fractions == 1
    for fraction in set(fractions.tolist()) - {0, 1}:
        is_held_out |= (fractions == fraction) & _compute_holdout_mask(rows, fraction)
    if held_out_hashes:
        is_held_out |= [xxh3_64_intdigest(text) in held_out_hashes for text in rows.values]
    return is_held_out


class Reservoir(msgspec.Struct):
    """A bottom-k sample: the documents with the smallest hashes, up to `max_bytes` in total."""

    max_bytes: int
    seed: int = 0
    texts_by_hash: dict[int, bytes] = msgspec.field(default_factory=dict, name="by_hash")
    bytes_since_trim: int = msgspec.field(default=0, name="offered_since_trim")
    languages: dict[int, str] = {}  # by hash, for documents with a known language
    # Once the reservoir has been full, a document with a larger hash is rejected.
    max_hash: int = msgspec.field(default=2**64 - 1, name="largest_hash")

    def add_text(self, text: bytes, language: str = "") -> None:
        key = xxh3_64_intdigest(text, self.seed)
        if len(text) <= self.max_bytes and key <= self.max_hash:
            self.texts_by_hash[key] = text
            # Duplicates can differ in language. The minimum is independent of their order.
            if language:
                self.languages[key] = min(language, self.languages.get(key, language))
            self.bytes_since_trim += len(text)
            if self.bytes_since_trim > self.max_bytes:
                self.trim()

    def trim(self) -> None:
        # Keep the first document that exceeds `max_bytes`. It prevents larger hashes from being
        # added later, which would make the sample depend on the input order.
        kept_texts = {}
        total_bytes = 0
        for key in sorted(self.texts_by_hash):
            if total_bytes > self.max_bytes:
                break
            kept_texts[key] = self.texts_by_hash[key]
            total_bytes += len(kept_texts[key])
        if total_bytes > self.max_bytes:
            self.max_hash = max(kept_texts)
        self.texts_by_hash = kept_texts
        self.bytes_since_trim = 0
        self.languages = {
            key: language for key, language in self.languages.items() if key in kept_texts
        }

    def create_empty_copy(self) -> Reservoir:
        """Return an empty reservoir with the same `max_hash`, so that a task returns less text."""
        return Reservoir(self.max_bytes, self.seed, max_hash=self.max_hash)

    def get_texts(self) -> list[bytes]:
        self.trim()
        texts = list(self.texts_by_hash.values())
        return texts if sum(map(len, texts)) <= self.max_bytes else texts[:-1]

    def get_languages_by_text(self) -> dict[bytes, str]:
        """Map each text of `get_texts` to its language, or to "" if that is unknown."""
        texts = self.get_texts()
        pairs = zip(self.texts_by_hash, texts, strict=False)
        return {text: self.languages.get(key, "") for key, text in pairs}


class SplitStats(msgspec.Struct):
    """The read statistics, hold-out and superword sample of a source. Checkpoints store it."""

    holdout_fraction: float = msgspec.field(name="holdout_share")
    held_out: Reservoir
    sample: Reservoir  # a sample of the training text, which superwords are learned from
    stats: ReadStats = msgspec.field(default_factory=ReadStats)
    rows_held_out: int = 0
    bytes_held_out: int = 0
    groups_held_out: list[str] = []  # with `holdout_by`: the first MAX_GROUP_NAMES, sorted
    uses_file_fractions: bool = False  # False in a checkpoint of 0.3.0 or earlier

    @classmethod
    def from_source(cls, source: Source, sample_bytes: int = 0) -> SplitStats:
        sample = Reservoir(sample_bytes, (source.seed + 1) % 2**64)
        return cls(
            source.holdout, Reservoir(source.holdout_max_bytes), sample, uses_file_fractions=True
        )

    @classmethod
    def create_counts_only(cls, source: Source | None = None) -> SplitStats:
        """Create statistics that store no text. If `source` is None, nothing is held out."""
        fraction = source.holdout if source else 0
        return cls(fraction, Reservoir(0), Reservoir(0), uses_file_fractions=source is not None)

    def create_empty_copy(self) -> SplitStats:
        return SplitStats(
            self.holdout_fraction,
            self.held_out.create_empty_copy(),
            self.sample.create_empty_copy(),
            uses_file_fractions=self.uses_file_fractions,
        )

    @property
    def bytes_trained(self) -> int:
        return self.stats.text_bytes - self.bytes_held_out

    def split_rows(
        self, rows: RowChunk, held_out_hashes: Set[int] = frozenset()
    ) -> tuple[RowChunk, RowChunk]:
        """Add `rows` to the statistics, and return their training and held-out documents."""
        self.stats.count_rows(rows)
        rows = rows.usable
        if self.uses_file_fractions:
            is_held_out = _compute_per_file_holdout_mask(
                rows, self.holdout_fraction, held_out_hashes
            )
        else:
            is_held_out = _compute_holdout_mask(rows, self.holdout_fraction)
        training, held_out = rows, RowChunk()
        if is_held_out.any():
            training = rows.take(np.flatnonzero(~is_held_out))
            held_out = rows.take(np.flatnonzero(is_held_out))
        self.rows_held_out += len(held_out.values)
        self.bytes_held_out += held_out.text_bytes
        self._record_groups(group for group in held_out.groups if group is not None)
        if self.held_out.max_bytes:
            for text, location in zip(held_out.values, held_out.locations, strict=True):
                self.held_out.add_text(text, held_out.get_language(location))
        if self.sample.max_bytes:
            for text in training.values:
                self.sample.add_text(text)
        return training, held_out

    def _record_groups(self, groups: Iterable[str]) -> None:
        group_names = {*self.groups_held_out, *map(escape_non_utf8, set(groups))}
        self.groups_held_out = sorted(group_names)[:MAX_GROUP_NAMES]

    def merge(self, other: SplitStats, *, in_order: bool = True) -> None:
        self.stats.merge(other.stats, in_order=in_order)
        self.rows_held_out += other.rows_held_out
        self.bytes_held_out += other.bytes_held_out
        self._record_groups(other.groups_held_out)
        for reservoir, other_reservoir in (
            (self.held_out, other.held_out),
            (self.sample, other.sample),
        ):
            for key, text in other_reservoir.texts_by_hash.items():
                reservoir.add_text(text, other_reservoir.languages.get(key, ""))
