"""Measure compression on a dataset, overall and by language."""

from collections.abc import Iterator

from codetok.encoding.ids import FlatIds
from codetok.eval.datasets.data import EvalDataset
from codetok.eval.metrics.statistics import compute_gini, compute_ratio
from codetok.eval.result import Compression, LanguageCompression, Parity
from codetok.tokenizer.loaded import LoadedTokenizer


def measure_compression(
    tokenizer: LoadedTokenizer, data: EvalDataset, encoded: FlatIds
) -> Compression:
    token_count = len(encoded.ids)
    return Compression(
        tokenizer=tokenizer.name,
        dataset=data.name,
        documents=data.info.documents,
        bytes=data.info.bytes,
        characters=data.character_count,
        words=data.word_count,
        tokens=token_count,
        bytes_per_token=compute_ratio(data.info.bytes, token_count),
        characters_per_token=compute_ratio(data.character_count, token_count),
        fertility=compute_ratio(token_count, data.word_count),
    )


def measure_languages(
    tokenizer: LoadedTokenizer, data: EvalDataset, encoded: FlatIds
) -> Iterator[LanguageCompression]:
    lengths = encoded.lengths
    for language, indices in data.indices_by_language.items():
        byte_count = int(data.sizes[indices].sum())
        token_count = int(lengths[indices].sum())
        yield LanguageCompression(
            tokenizer.name,
            data.name,
            language,
            len(indices),
            byte_count,
            token_count,
            compute_ratio(byte_count, token_count),
        )


def measure_parity(tokenizer: LoadedTokenizer, data: EvalDataset, encoded: FlatIds) -> Parity:
    """Return each language's token count relative to the first, which is the reference."""
    token_counts = dict(zip(data.parallel_languages, encoded.lengths.tolist(), strict=True))
    reference = data.parallel_languages[0]
    ratios = {
        language: compute_ratio(count, token_counts[reference])
        for language, count in token_counts.items()
    }
    return Parity(
        tokenizer.name, data.name, reference, token_counts, ratios, compute_gini(encoded.lengths)
    )
