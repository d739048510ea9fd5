"""Build the tokenizer record, the source records and the warnings of index.json."""

from collections.abc import Iterator

from codetok.chat.encoder import format_dropped_warnings
from codetok.common.text import escape_non_utf8, format_count
from codetok.corpus.stats import SkipStats
from codetok.engine.budget import TOO_LARGE, SampleBudget
from codetok.engine.filter_summary import format_drop_warning
from codetok.fim.transform import BoundaryIds
from codetok.kernels.arrays import Int32s
from codetok.packing.index import PackedSource, compute_tokenizer_fingerprint
from codetok.packing.parts import SourceParts
from codetok.packing.tokenizer_info import PackedTokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_end_of_turn_token, find_eos_token, get_padding_id

_PASS_WARNING_THRESHOLD = 4


def describe_tokenizer(tokenizer: LoadedTokenizer) -> PackedTokenizer:
    boundary_ids = BoundaryIds.from_tokenizer(tokenizer)
    pad_id = get_padding_id(tokenizer)
    has_distinct_pad = pad_id != tokenizer.vocab.get(find_eos_token(tokenizer) or "")
    stop_tokens = filter(None, [find_end_of_turn_token(tokenizer), find_eos_token(tokenizer)])
    stop_token_ids = [tokenizer.vocab[token] for token in stop_tokens]
    return PackedTokenizer(
        name=escape_non_utf8(tokenizer.name),
        sha256=tokenizer.sha256,
        fingerprint=compute_tokenizer_fingerprint(tokenizer),
        vocab_size=tokenizer.vocab_size,
        eos_id=boundary_ids.end,
        pad_id=pad_id if has_distinct_pad else boundary_ids.end,
        start_ids=boundary_ids.start,
        stop_ids=list(
            dict.fromkeys([boundary_ids.end, boundary_ids.end_of_middle, *stop_token_ids])
        ),
    )


def compute_token_text_bytes(tokenizer: LoadedTokenizer) -> Int32s:
    """Return the UTF-8 length of each token by id, with 0 for control tokens."""
    sizes = tokenizer.token_sizes.astype("<i4")
    sizes[list(tokenizer.control_tokens.values())] = 0
    return sizes


def describe_source(parts: SourceParts, passes: float, total_bytes: float) -> PackedSource:
    source = parts.corpus.source
    skipped = SkipStats()
    for skip_stats in (
        parts.split_stats.stats,
        parts.corpus.listing.skip_stats,
        parts.not_rendered,
    ):
        skipped.merge_skips(skip_stats)
    budget = SampleBudget.from_source(source, parts.split_stats.stats)
    limit_key = None
    if budget.remaining_rows <= 0:
        limit_key = "max_samples"
    elif source.max_bytes and (
        budget.remaining_bytes <= budget.slack_bytes or TOO_LARGE in skipped.skipped
    ):
        limit_key = "max_bytes"
    return PackedSource(
        name=source.label,
        train=parts.totals["train"],
        validation=parts.totals["validation"],
        passes=passes,
        share=passes * parts.totals["train"].bytes / total_bytes,
        skipped=skipped.skipped,
        skipped_places=skipped.locations,
        cut_short_by=limit_key,
        cleaning=parts.cleaning,
        groups_held_out=parts.split_stats.groups_held_out,
    )


def iter_source_warnings(parts: SourceParts, record: PackedSource) -> Iterator[str]:
    name = record.name
    limit_key = record.cut_short_by
    if limit_key:
        yield (
            f"Only a sample of {name} is packed: it stops at dataset.{limit_key}, "
            f"{getattr(parts.corpus.source, limit_key):,}. Set it to null to pack everything."
        )
    yield from filter(None, [format_drop_warning(name, record.cleaning)])
    if record.passes > _PASS_WARNING_THRESHOLD:
        yield (
            f"{name} is repeated {record.passes:,.1f} times to reach its weight, so a model may "
            "memorise it. Lower its weight, or add more data."
        )
    changed_count = record.train.documents_changed + record.validation.documents_changed
    if changed_count:
        yield (
            f"Encoding is lossy for {format_count(changed_count, 'document')} of {name}, because "
            "of a normaliser or bytes that have no token. Run `codetok verify` to see the cause."
        )
    unnamed_count = record.train.documents_unnamed
    if unnamed_count:
        yield (
            f"{name}: packed {format_count(unnamed_count, 'document')} without headers, because "
            "the repository name or the path is missing."
        )
    if parts.split_stats.stats.malformed_rows:
        yield f"{name}: skipped {parts.split_stats.stats.describe_skips()}."
    if parts.not_rendered.total:
        yield f"{name}: skipped {parts.not_rendered.describe()}."
    yield from (
        f"{name}: {text}"
        for text in (*sorted(parts.warnings), *format_dropped_warnings(parts.dropped))
    )


def format_fallback_warning(reason: str) -> str:
    return f"This is a fallback run, packed from the installed Python source. {reason}"
