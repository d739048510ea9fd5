"""Measure sequence lengths and message compression on chat and preference datasets.

Templates differ between tokenizers, so compression is measured on the message text only.
"""

from itertools import batched, chain

import numpy as np

from codetok.chat.encoder import ChatEncoder
from codetok.chat.reader import ExampleReader
from codetok.chat.scanner.lengths import add_headroom, compute_length_stats, measure_common_contexts
from codetok.chat.scanner.totals import ScanAccumulator
from codetok.chat.truncation import LengthLimits
from codetok.common.text import format_count
from codetok.encoding.ids import FlatIds
from codetok.errors import InputError
from codetok.eval.datasets.data import EvalDataset, get_short_name
from codetok.eval.encoded_dataset import EvalProgress, EvaluatedTokenizer, encode_with_round_trip
from codetok.eval.metrics.fim import inspect_fim_tokens
from codetok.eval.result import Evaluation, RoundTrip, SequenceLengths, SkippedMetric
from codetok.kernels.arrays import compute_offsets
from codetok.tokenizer.loaded import LoadedTokenizer

_BATCH_ROWS = 1_000


def encode_conversations(
    result: Evaluation,
    evaluated: EvaluatedTokenizer,
    data: EvalDataset,
    progress_tracker: EvalProgress,
) -> tuple[FlatIds, RoundTrip]:
    """Encode each row's messages, concatenated, and add the sequence lengths to `result`."""
    tokenizer = evaluated.tokenizer
    try:
        result.lengths.append(_measure_sequence_lengths(evaluated, data))
    except InputError as error:
        metric_name = f"sequence lengths of {data.name} with {get_short_name(tokenizer.name)}"
        result.not_measured.append(SkippedMetric(metric_name, str(error)))
    round_trip = RoundTrip(tokenizer.name, data.name)
    parts = []
    rows = iter(data.messages)
    for batch in batched(rows, _BATCH_ROWS, strict=False):
        texts = list(chain.from_iterable(batch))
        encoded = encode_with_round_trip(evaluated.encoder, texts, round_trip)
        parts.append(FlatIds(encoded.ids, encoded.offsets[compute_offsets(batch)]))
        joined_text = "\0".join(texts)
        evaluated.chat_ids |= {
            id_ for name, id_ in tokenizer.added_tokens.items() if name in joined_text
        }
        progress_tracker.advance(sum(len(text.encode()) for text in texts))
    return FlatIds.concatenate(parts), round_trip


def _measure_sequence_lengths(evaluated: EvaluatedTokenizer, data: EvalDataset) -> SequenceLengths:
    tokenizer = evaluated.tokenizer
    encoder = ChatEncoder(evaluated.encoder, data.template)
    totals = ScanAccumulator(evaluated.encoder, LengthLimits())
    reader = ExampleReader(data.name, data.create_schema_reader())
    for chunk in encoder.encode_records(data.records, reader):
        totals.add(chunk)
        evaluated.chat_ids.update(np.unique(chunk.tokens.ids).tolist())
    length_stats = compute_length_stats(totals.lengths)
    drop_warnings = [
        f"The template drops {entry.reason} in {format_count(entry.rows, 'row')}."
        for entry in totals.dropped.list_by_frequency()
    ]
    return SequenceLengths(
        tokenizer=tokenizer.name,
        dataset=data.name,
        template=encoder.template_name,
        rows=length_stats.count,
        max=length_stats.max,
        mean=length_stats.mean,
        p50=length_stats.p50,
        p95=length_stats.p95,
        p99=length_stats.p99,
        recommended_max_seq_length=None if data.sampled_from else add_headroom(length_stats.max),
        warnings=[*encoder.warnings, *drop_warnings],
        refused=reader.skipped.skipped,
        dropped=totals.dropped.skipped,
        notes=totals.notes.skipped,
        unused_columns=reader.unused_columns,
        tokens_by_role=dict(totals.tokens_by_role.most_common()),
        template_tokens=length_stats.total - totals.tokens_by_role.total(),
        contexts=measure_common_contexts(totals.lengths),
        boundary_merges=totals.boundary_merges,
        rows_spelling_special_tokens=totals.literal_row_count,
        preference=None if totals.is_chat else totals.pairs.compute_stats(),
        is_sample=data.sampled_from is not None,
    )


def find_chat_only_special_tokens(tokenizer: LoadedTokenizer, chat_ids: set[int]) -> list[str]:
    """Return the added tokens in `chat_ids`, except those used in pre-training on code."""
    pretraining_tokens = {token.token for token in inspect_fim_tokens(tokenizer)}
    chat_tokens = (name for name, id_ in tokenizer.added_tokens.items() if id_ in chat_ids)
    return [name for name in chat_tokens if name not in pretraining_tokens and not name.isspace()]
