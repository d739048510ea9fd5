"""Learn the merges that a training config specifies from word counts."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from codetok.common.progress import ProgressCallback
from codetok.config import Training
from codetok.counts.counting import CountedCorpus
from codetok.counts.rules import WordRules
from codetok.counts.words import WordCounts
from codetok.encoding.bpe import Bpe
from codetok.tokenizer.build import Merge
from codetok.tokenizer.special_tokens import PROMOTED_LITERALS
from codetok.train.editor import build_indent_merges
from codetok.train.merges import continue_merges, learn_merges
from codetok.train.superwords import count_segments, has_operator_and_operand, is_multiline

logger = logging.getLogger(__name__)

RejectPredicate = Callable[[bytes], bool]


class TokenFilter:
    """A merge predicate that records the special token literals that it blocks."""

    def __init__(
        self,
        max_length: int | None,
        special_tokens: Iterable[str],
        should_reject: RejectPredicate | None = None,
    ) -> None:
        self.max_length = max_length or float("inf")
        self.should_reject = should_reject
        self.special_literals = {token.encode() for token in (*PROMOTED_LITERALS, *special_tokens)}
        self.blocked: dict[str, int] = {}  # literal -> number of merges allowed before it
        self._allowed_count = 0

    def __call__(self, left: bytes, right: bytes) -> bool:
        token = left + right
        if token in self.special_literals and token.decode() not in self.blocked:
            self.blocked[token.decode()] = self._allowed_count
            logger.warning(
                "Excluded %s from the vocabulary: llama.cpp would treat it as a special token.",
                token.decode(),
            )
        if len(token) > self.max_length or token in self.special_literals:
            return False
        if self.should_reject and self.should_reject(token):
            return False
        self._allowed_count += 1
        return True


@dataclass
class LearnedMerges:
    merges: list[Merge]
    superword_count: int = 0  # the number of trailing merges that may span words
    blocked: list[str] = field(default_factory=list)


def learn_merges_for_sizes(
    counted: CountedCorpus, training: Training, sizes: Sequence[int], progress: ProgressCallback
) -> Iterator[LearnedMerges]:
    """Yield the merges for each vocabulary size in `sizes`.

    Apart from superwords, a smaller size's merges are a prefix of a larger size's.
    """
    special_tokens = training.all_special_tokens
    segments = (
        count_segments(counted.sample, WordRules.from_training(training))
        if training.superwords
        else None
    )
    merge_counts = [size - len(special_tokens) - 256 - training.superwords for size in sizes]
    # The saved pre-tokenizer does not split at line ends. A token such as "\n  ", learned from a
    # whitespace-only line, would then join every line to the indentation of the next.
    token_filter = TokenFilter(
        training.max_token_length, special_tokens, is_multiline if segments else None
    )
    words = counted.selection.words
    if training.uses_editor_pretokenizer:
        merges = [merge for merge in build_indent_merges() if token_filter(*merge)]
        merge_count = max(merge_counts) - len(merges)
        merges += continue_merges(
            Bpe.from_merges(merges), words, merge_count, training, token_filter, progress
        )
    else:
        merges = learn_merges(
            words, max(merge_counts), training.min_frequency, token_filter, progress
        )
    for merge_count in merge_counts:
        blocked = [
            token
            for token, merge_index in token_filter.blocked.items()
            if merge_index < merge_count
        ]
        learned_merges = LearnedMerges(merges[:merge_count], blocked=blocked)
        yield (
            _learn_superwords(learned_merges, segments, training, progress)
            if segments
            else learned_merges
        )


def get_superword_filter(mode: str) -> RejectPredicate | None:
    return has_operator_and_operand if mode == "conservative" else None


def _learn_superwords(
    subwords: LearnedMerges, segments: WordCounts, training: Training, progress: ProgressCallback
) -> LearnedMerges:
    should_reject = get_superword_filter(training.superword_mode)
    token_filter = TokenFilter(
        training.max_token_length, training.all_special_tokens, should_reject
    )
    token_filter.blocked = dict.fromkeys(subwords.blocked, 0)
    bpe = Bpe.from_merges(subwords.merges)
    merge_count = training.superwords
    superword_merges = continue_merges(
        bpe,
        segments,
        merge_count,
        training,
        token_filter,
        lambda update: progress(update._replace(stage="Superwords")),
    )
    if len(superword_merges) < training.superwords:
        logger.warning(
            "The sample produced only %s superwords of the %s requested. Use a larger corpus or "
            "increase training.superword_sample_bytes.",
            f"{len(superword_merges):,}",
            f"{training.superwords:,}",
        )
    return LearnedMerges(
        subwords.merges + superword_merges, len(superword_merges), list(token_filter.blocked)
    )
