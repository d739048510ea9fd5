"""Measure vocabulary utilisation, and find unreachable and secret-like tokens."""

import heapq
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from codetok.encoding.bpe import Bpe
from codetok.encoding.encoder import Encoder, uses_kernels
from codetok.eval.metrics.statistics import compute_ratio, compute_renyi_efficiency
from codetok.eval.result import TokenExamples, VocabularyMetrics
from codetok.filters.secrets.tokens import format_masked_token, is_secret_like
from codetok.kernels.arrays import Int64s
from codetok.tokenizer.audit import audit_tokens, get_mergeable_tokens
from codetok.tokenizer.loaded import LoadedTokenizer

MAX_EXAMPLES = 40
LONGEST_TOKEN_COUNT = 10


def build_token_examples(tokenizer: LoadedTokenizer, ids: Sequence[int]) -> TokenExamples:
    return TokenExamples(
        len(ids),
        [format_masked_token(tokenizer.token_bytes[id_], id_) for id_ in ids[:MAX_EXAMPLES]],
    )


def audit_vocabulary(tokenizer: LoadedTokenizer, *, with_kernels: bool) -> VocabularyMetrics:
    """Return the cached vocabulary metrics that do not depend on evaluation text."""

    def compute_metrics() -> VocabularyMetrics:
        ordinary_ids = tokenizer.ordinary_tokens.values()
        token_bytes = tokenizer.token_bytes
        mergeable_ids = get_mergeable_tokens(tokenizer).values()
        audit = audit_tokens(
            tokenizer,
            Bpe.from_tokenizer(tokenizer).find_unreachable(mergeable_ids) if with_kernels else None,
        )
        # Exclude whitespace runs, which are always the longest tokens and are uninformative.
        non_whitespace_ids = (id_ for id_ in ordinary_ids if token_bytes[id_].strip())
        longest = heapq.nlargest(
            LONGEST_TOKEN_COUNT, non_whitespace_ids, key=lambda id_: len(token_bytes[id_])
        )
        secret_like = [id_ for id_ in ordinary_ids if is_secret_like(token_bytes[id_])]
        is_auditable = tokenizer.alphabet is not None
        return VocabularyMetrics(
            tokenizer="",
            bytes=0,
            used=0,
            coverage=[],
            utilisation=0,
            renyi_efficiency=0,
            unreachable=build_token_examples(tokenizer, audit.unreachable)
            if is_auditable
            else None,
            partial_utf8=build_token_examples(tokenizer, audit.partial_utf8)
            if is_auditable
            else None,
            missing_bytes=len(audit.missing_bytes) if is_auditable else None,
            longest=build_token_examples(tokenizer, longest).examples,
            longest_bytes=max((len(token_bytes[id_]) for id_ in ordinary_ids), default=0),
            secret_like=build_token_examples(tokenizer, secret_like),
        )

    return tokenizer.load_or_compute("audit", VocabularyMetrics, compute_metrics)


def measure_vocabulary(
    encoder: Encoder, token_counts: Int64s, byte_count: int
) -> VocabularyMetrics:
    """Measure the vocabulary from `token_counts`, the id counts in `byte_count` bytes of text."""
    tokenizer = encoder.tokenizer
    used_count = int(np.count_nonzero(token_counts))
    return replace(
        audit_vocabulary(tokenizer, with_kernels=uses_kernels(encoder)),
        tokenizer=tokenizer.name,
        bytes=byte_count,
        used=used_count,
        coverage=_compute_coverage(token_counts),
        utilisation=compute_ratio(used_count, tokenizer.vocab_size),
        renyi_efficiency=compute_renyi_efficiency(token_counts, tokenizer.vocab_size),
    )


def _compute_coverage(token_counts: Int64s) -> list[tuple[int, float]]:
    cumulative_counts = np.cumsum(np.sort(token_counts)[::-1])
    sizes = sorted(
        {2**power for power in range(len(token_counts).bit_length())} | {len(token_counts)}
    )
    return [
        (size, compute_ratio(int(cumulative_counts[size - 1]), int(cumulative_counts[-1])))
        for size in sizes
    ]
