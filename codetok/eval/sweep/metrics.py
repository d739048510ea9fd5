"""Measure a sweep's tokenizers with the evaluation metrics."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from codetok.artefact.directory import SavedTokenizer
from codetok.encoding.bpe import Bpe, expand_to_base_tokens
from codetok.encoding.encoder import Encoder, encode_flat
from codetok.encoding.ids import FlatIds
from codetok.eval.datasets.data import detect_dataset_kind
from codetok.eval.metrics.bigram import compute_bits_per_byte
from codetok.eval.metrics.fim import measure_cursors, sample_excerpts
from codetok.eval.metrics.rare import (
    count_token_occurrences,
    measure_rare_tokens,
    read_training_counts,
)
from codetok.eval.result import RareTokenMetrics
from codetok.eval.sweep.result import SweepPoint
from codetok.kernels.arrays import Int64s
from codetok.tokenizer.load import load_tokenizer

_SEED = 0


@dataclass
class HeldOutDataset:
    by_source: Mapping[str, Mapping[bytes, str]]  # source name -> text -> language
    chat_sources: Container[str]

    def __post_init__(self) -> None:
        self.texts: list[str] = []
        self.sources: list[str] = []
        sizes: list[int] = []
        code_texts: list[str] = []
        for name, languages in self.by_source.items():
            documents = list(filter(None, languages))
            texts = [document.decode() for document in documents]
            self.texts += texts
            self.sources += [name] * len(texts)
            sizes += map(len, documents)
            text_languages = [languages[document] for document in documents]
            if (
                name not in self.chat_sources
                and detect_dataset_kind(texts, text_languages) == "code"
            ):
                code_texts += texts
        self.sizes = np.array(sizes, np.int64)
        self.excerpts = sample_excerpts(code_texts, _SEED)

    def compute_bytes_per_token(self, lengths: Int64s) -> dict[str, float]:
        """Return bytes per token by source, where `lengths` is each text's token count."""
        masks = {n: np.array(self.sources, object) == n for n in dict.fromkeys(self.sources)}
        return {n: float(self.sizes[m].sum() / max(1, lengths[m].sum())) for n, m in masks.items()}


def measure_runs(runs: Sequence[SavedTokenizer], held_out: HeldOutDataset) -> Iterator[SweepPoint]:
    """Yield a point for each of `runs`, the sizes of one merge run in descending order.

    Only the largest tokenizer encodes the hold-out: undoing its last merges yields the ids of each
    smaller one. With superwords, each size learns its own and must encode separately.
    """
    for group in [[run] for run in runs] if any(r.manifest.superwords for r in runs) else [runs]:
        largest = load_tokenizer(group[0].folder)
        bpe = Bpe.from_tokenizer(largest)
        encoded = encode_flat(Encoder(largest), held_out.texts)
        token_counts = count_token_occurrences(
            largest, read_training_counts(group[0].folder, group[0].manifest)
        )
        for run in group:
            vocab_size = run.manifest.vocab_size
            pairs = [
                pair
                for *pair, merged_id in bpe.merges
                if vocab_size <= merged_id < len(token_counts)
            ]
            if pairs:
                encoded, token_counts = _undo_merges(vocab_size, pairs, encoded, token_counts)
            excluded_merge_count = largest.vocab_size - vocab_size + run.manifest.superwords
            yield _measure_point(
                run,
                held_out,
                encoded,
                measure_rare_tokens(largest, token_counts, excluded_merge_count),
            )


def _undo_merges(
    vocab_size: int, pairs: list[list[int]], encoded: FlatIds, token_counts: Int64s
) -> tuple[FlatIds, Int64s]:
    """Return the ids and token counts after expanding every id >= `vocab_size` into its parts."""
    table = FlatIds.from_lists(
        [*([id_] for id_ in range(vocab_size)), *expand_to_base_tokens(vocab_size, pairs)]
    )
    return encoded.expand_ids(table), table.count_occurrences(token_counts, vocab_size)


def _measure_point(
    run: SavedTokenizer, held_out: HeldOutDataset, encoded: FlatIds, rare: RareTokenMetrics
) -> SweepPoint:
    vocab_size = run.manifest.vocab_size
    return SweepPoint(
        vocab_size=vocab_size,
        folder=run.folder,
        bytes_per_token=int(held_out.sizes.sum()) / max(1, len(encoded.ids)),
        bytes_per_token_by_source=held_out.compute_bytes_per_token(encoded.lengths),
        bits_per_byte=compute_bits_per_byte(encoded, held_out.sizes, vocab_size, _SEED),
        rare_share=rare.share,
        rare_below=rare.below,
        cursors=measure_cursors(Encoder(run.folder), held_out.excerpts),
    )
