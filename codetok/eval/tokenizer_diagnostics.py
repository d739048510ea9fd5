"""Diagnose tokenizer problems and suggest fixes.

Suggested commands use the placeholder TOKENIZER instead of a path, because reports are shared.
"""

import unicodedata
from collections.abc import Iterator, Sequence

from codetok.artefact.manifest import is_trained_by_codetok
from codetok.chat.diagnostics import diagnose_template
from codetok.common.text import find_common_prefix, format_count, join_with_and
from codetok.diagnostics import EXTEND, Diagnostic, create_diagnostic, create_note
from codetok.eval.metrics.fim import LINE_CURSORS, REQUIRED_ROLES, find_unusable_fim_tokens
from codetok.eval.metrics.probes import EDGE_CASE_DATASET
from codetok.eval.metrics.rare import MAX_RARE_FRACTION
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.result import Evaluation, SuperwordMetrics, ThresholdCheck
from codetok.tokenizer import diagnostics
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.special_tokens import Marker, get_marker_literals

_ADAPT_HINT = (
    "`codetok adapt MODEL NEW_TOKENIZER --out DIR` then adapts a model to the new tokenizer."
)


def diagnose_tokenizer(evaluation: Evaluation, tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    yield from map(_diagnose_missed_threshold, evaluation.missed_thresholds)
    yield from _diagnose_round_trip(evaluation, tokenizer)
    checks = [
        diagnostics.diagnose_config_only_tokens,
        diagnostics.diagnose_saved_settings,
        diagnose_template,
    ]
    # These checks are slow, and cannot fail for a tokenizer that codetok trained.
    if not is_trained_by_codetok(tokenizer.directory):
        checks += [diagnostics.diagnose_split_tokens, diagnostics.diagnose_promoted_tokens]
    for check in checks:
        yield from check(tokenizer)
    yield from _diagnose_fim_tokens(evaluation)
    yield from _diagnose_vocabulary(evaluation, tokenizer)
    yield from _diagnose_code_probes(evaluation)
    if evaluation.superwords:
        yield _diagnose_superwords(evaluation.superwords)


def _diagnose_missed_threshold(check: ThresholdCheck) -> Diagnostic:
    scope = f" on {check.dataset}" if check.dataset else ""
    message = f"Threshold missed: {check.key} is {check.limit:,g}{scope}, and "
    if check.value is None:
        message += f"couldn't be measured. {check.why_not_measured}"
        fix = f"Make the metric measurable, or remove {check.key} from `thresholds` in the suite."
    else:
        message += f"the value is {check.value:,.5g}."
        fix = f"Fix the other diagnostics, or change {check.key} under `thresholds` in the suite."
    return create_diagnostic("threshold", message, fix)


def _diagnose_round_trip(
    evaluation: Evaluation, tokenizer: LoadedTokenizer
) -> Iterator[Diagnostic]:
    rows = [row for row in evaluation.round_trip if row.tokenizer == tokenizer.name]
    example = next((row.example for row in rows if row.example), None)
    if not example:
        return
    changed_count = sum(row.changed for row in rows)
    text_count = sum(row.documents for row in rows)
    message = (
        f"Lossy: {changed_count:,} of {format_count(text_count, 'text')} changed in a round trip. "
        f"For example, {example[0]!r} became {example[1]!r}{_describe_changed_character(*example)}."
    )
    normalizers = tokenizer.structure.normalizers
    if tokenizer.has_lossy_normalizer:
        message += f" Its normaliser is {', '.join(normalizers)}, and code needs none."
        fix = "Train with `--set training.normalizer=null`; a trained model must keep its own."
    elif evaluation.vocabulary[0].missing_bytes:
        fix = f"{EXTEND} adds the missing byte tokens."
    else:
        fix = "`codetok train --data CODE` trains a lossless byte-level tokenizer."
    # As in `verify`, a loss on edge cases alone is a defect only if codetok trained the tokenizer.
    is_edge_case_only = all(row.dataset == EDGE_CASE_DATASET for row in rows if row.changed)
    is_warning = is_edge_case_only and not is_trained_by_codetok(tokenizer.directory)
    yield create_diagnostic("rare-loss" if is_warning else "lossy", message, fix)


def _describe_changed_character(original: str, decoded: str) -> str:
    """Name the first differing code point, because the two strings may look identical."""
    index = len(find_common_prefix([original, decoded]))
    old, new = (
        f"U+{ord(text[index]):04X} {unicodedata.name(text[index], '')}".strip()
        if text[index:]
        else "nothing"
        for text in (original, decoded)
    )
    return f" ({new} instead of {old})"


def _diagnose_fim_tokens(evaluation: Evaluation) -> Iterator[Diagnostic]:
    fim = evaluation.fim[0]
    unusable_tokens = find_unusable_fim_tokens(fim)
    missing_roles = [token.role for token in unusable_tokens if not token.token]
    if missing_roles:
        command = "codetok extend TOKENIZER --fim"
        if Marker.END.value in missing_roles:
            command += f" --special '{get_marker_literals(Marker.END)[0]}'"
        yield create_diagnostic(
            "missing-fim-token",
            f"FIM tokens are missing: {', '.join(missing_roles)}. A model can't be trained to "
            "fill in the middle without them.",
            f"`{command}` adds the FIM tokens, and {_ADAPT_HINT}",
        )
    split_tokens = [token.token for token in fim.tokens if token.token and not token.atomic]
    if split_tokens:
        yield create_diagnostic(
            "split-fim-token", f"FIM tokens encode to more than one id: {', '.join(split_tokens)}."
        )
    optional_roles = [t.role for t in fim.tokens if t.role not in REQUIRED_ROLES and not t.token]
    if optional_roles and not missing_roles:
        yield create_note(
            "optional-fim-token",
            f"Optional FIM tokens are missing: {', '.join(optional_roles)}. If your layout needs "
            "them, add each with `codetok extend TOKENIZER --special TOKEN`.",
        )


def _diagnose_vocabulary(
    evaluation: Evaluation, tokenizer: LoadedTokenizer
) -> Iterator[Diagnostic]:
    vocabulary = evaluation.vocabulary[0]
    if vocabulary.unreachable:
        examples = _format_token_examples(vocabulary.unreachable.examples)
        yield from diagnostics.diagnose_unreachable_tokens(vocabulary.unreachable.count, examples)
    yield from diagnostics.diagnose_missing_bytes(tokenizer)
    if vocabulary.secret_like.count:
        yield create_diagnostic(
            "secret-like-tokens",
            f"Found {format_count(vocabulary.secret_like.count, 'token')} resembling a key, "
            "hash or e-mail address, "
            f"such as {_format_token_examples(vocabulary.secret_like.examples)}.",
        )
    rare = vocabulary.rare
    if rare and rare.share > MAX_RARE_FRACTION:
        yield create_diagnostic(
            "rare-tokens",
            f"{rare.share:.0%} of learned tokens occur fewer than {rare.below:,} times in the "
            "training corpus, and would be under-trained.",
        )
    if vocabulary.chat_only_special:
        yield create_note(
            "chat-only-tokens",
            f"Only chat data uses {_format_token_examples(vocabulary.chat_only_special, 6)}: "
            "pre-training on code leaves their embeddings untrained. "
            "Train the embeddings too when you fine-tune.",
        )


def _diagnose_code_probes(evaluation: Evaluation) -> Iterator[Diagnostic]:
    probes = evaluation.probes[0]
    if not probes.whitespace_merges:
        yield create_diagnostic(
            "no-whitespace-merges",
            "No whitespace merges: each space of indentation costs a token of its own.",
        )
    split_keywords = probes.split_keywords_after_space
    if len(split_keywords) > probes.keywords // 4:
        diagnostic = create_diagnostic(
            "split-keywords",
            f"{len(split_keywords)} of Python's {probes.keywords} keywords take several tokens "
            f"after a space, such as {_format_token_examples(split_keywords)}.",
        )
        # The lexer classifies keywords only in Python, and other languages are unaffected.
        has_impact = any("keywords" in code.constructs for code in evaluation.code)
        yield diagnostic if has_impact else diagnostic.to_note()


def _diagnose_superwords(superwords: SuperwordMetrics) -> Diagnostic:
    cursors = (
        (
            f"the fraction of cursors {position} that change earlier tokens",
            getattr(superwords, key),
            ".0%",
        )
        for key, position in LINE_CURSORS.items()
    )
    costs = [
        f"{name} goes from {pair[1]:{format_spec}} to {pair[0]:{format_spec}}"
        for name, pair, format_spec in (
            ("lexer alignment", superwords.lexer_alignment, ".0%"),
            *cursors,
            ("bigram bits per byte", superwords.bits_per_byte, ".3f"),
        )
        if pair and format(pair[0], format_spec) != format(pair[1], format_spec)
    ]
    savings = [
        f"{fraction:.1%} of tokens on {name}" for name, fraction in superwords.savings.items()
    ]
    saving = f"Superwords save {join_with_and(savings)}"
    sizes = superwords.vocab_sizes
    if sizes:
        saving += f", with a vocabulary of {sizes[0]:,} against {sizes[1]:,} without them"
    return create_diagnostic(
        "superwords",
        f"{'; '.join([saving, *costs])}. {SUPERWORDS_CAVEAT} "
        "Part of the saving is due to the larger vocabulary.",
    )


def _format_token_examples(tokens: Sequence[str], max_count: int = 3) -> str:
    suffix = (
        f" and {len(tokens) - max_count} more" if max_count > 3 and len(tokens) > max_count else ""
    )
    return ", ".join(repr(token[:40]) for token in tokens[:max_count]) + suffix
