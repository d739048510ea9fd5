"""Measure the token cost of code constructs, and token alignment with lexer boundaries."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from codetok.encoding.ids import FlatIds
from codetok.encoding.offsets import compute_token_spans
from codetok.eval.metrics.lexer import CONSTRUCTS, INDENTATION, LEXICAL, lex, select_lexer
from codetok.eval.metrics.statistics import compute_ratio
from codetok.eval.result import CodeMetrics, TokenCost
from codetok.kernels.arrays import Int64s
from codetok.tokenizer.loaded import LoadedTokenizer

# Limit per dataset. `CodeMetrics.bytes` reports the amount lexed.
MAX_LEXED_BYTES = 20_000_000


@dataclass(frozen=True)
class LexedDocuments:
    """Lexer output. Spans are (start, end) byte offsets into the concatenation of `texts`."""

    spans: dict[str, Int64s]
    after_space: Int64s  # 1 for each lexical token that follows a space
    texts: dict[int, str]  # lexed documents by dataset index
    byte_count: int


def lex_documents(texts: Sequence[str], languages: Sequence[str] = ()) -> LexedDocuments:
    """Lex the documents in supported languages, up to `MAX_LEXED_BYTES`, once for all tokenizers.

    `languages` contains each text's recorded language, or "" if unknown.
    """
    spans_by_name = defaultdict(list)
    lexed = {}
    after_space = [np.zeros(0, np.int64)]
    offset = 0
    for index, text in enumerate(texts):
        fits = offset + len(text) <= MAX_LEXED_BYTES
        language = select_lexer(text, languages[index] if languages else "") if fits else None
        if language:
            source = text.encode()
            spans = lex(source, language)
            for name, rows in spans.items():
                spans_by_name[name].append(rows + offset)
            previous_bytes = np.frombuffer(b"\n" + source, np.uint8)[spans[LEXICAL][:, 0]]
            after_space.append(previous_bytes == ord(" "))
            lexed[index] = text
            offset = offset + len(source)
    joined = {name: np.concatenate(parts) for name, parts in spans_by_name.items()}
    return LexedDocuments(joined, np.concatenate(after_space), lexed, offset)


@dataclass
class CodeTotals:
    """One tokenizer's code statistics, accumulated across datasets."""

    document_count: int = 0
    byte_count: int = 0
    lexical_token_count: int = 0
    aligned_token_count: int = 0
    # Occurrences, bytes and tokens, by name.
    costs: dict[str, Int64s] = field(default_factory=dict)

    def add(self, lexed: LexedDocuments, tokenizer: LoadedTokenizer, encoded: FlatIds) -> None:
        """Accumulate `lexed`. `encoded` covers the entire dataset, including unlexed documents."""
        if not lexed.texts:
            return
        ids = [encoded[index] for index in lexed.texts]
        starts, ends = compute_token_spans(tokenizer, list(lexed.texts.values()), ids)
        self.document_count += len(lexed.texts)
        self.byte_count += lexed.byte_count
        self.lexical_token_count += len(lexed.after_space)
        self.aligned_token_count += _count_aligned_tokens(lexed, starts, ends)
        for name in lexed.spans.keys() - {LEXICAL}:
            spans = lexed.spans[name]
            tokens = (
                _count_contained_tokens if name in INDENTATION else _count_overlapping_tokens
            )(spans, starts, ends)
            sums = np.array([len(spans), np.diff(spans).sum(), tokens.sum()])
            self.costs[name] = self.costs.get(name, 0) + sums

    def to_metrics(self, tokenizer: str, datasets: list[str]) -> CodeMetrics:
        costs = {
            name: TokenCost(int(count), int(size), int(tokens), float(tokens / count))
            for name, (count, size, tokens) in self.costs.items()
        }
        return CodeMetrics(
            tokenizer=tokenizer,
            datasets=datasets,
            documents=self.document_count,
            bytes=self.byte_count,
            lexical_tokens=self.lexical_token_count,
            lexer_alignment=compute_ratio(self.aligned_token_count, self.lexical_token_count),
            indentation={name: costs[name] for name in INDENTATION if name in costs},
            constructs={name: costs[name] for name in CONSTRUCTS if name in costs},
        )


def _count_overlapping_tokens(spans: Int64s, starts: Int64s, ends: Int64s) -> Int64s:
    """Return the number of tokens that overlap each span."""
    return np.searchsorted(starts, spans[:, 1]) - np.searchsorted(ends, spans[:, 0], "right")


def _count_contained_tokens(spans: Int64s, starts: Int64s, ends: Int64s) -> Int64s:
    """Return the number of tokens that lie entirely within each span."""
    count = np.searchsorted(ends, spans[:, 1], "right") - np.searchsorted(starts, spans[:, 0])
    return count.clip(min=0)


def _count_aligned_tokens(lexed: LexedDocuments, starts: Int64s, ends: Int64s) -> int:
    lexical_starts, lexical_ends = lexed.spans[LEXICAL].T
    is_boundary = np.zeros(max(ends.max(initial=0), lexical_ends.max(initial=0)) + 1, np.bool_)
    is_boundary[starts] = is_boundary[ends] = True
    is_start_aligned = is_boundary[lexical_starts] | is_boundary[lexical_starts - lexed.after_space]
    return int(np.count_nonzero(is_start_aligned & is_boundary[lexical_ends]))
