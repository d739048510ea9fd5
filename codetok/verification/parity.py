"""Compare one runtime's ids with those of `tokenizers` on every probe."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

import tokenizers

from codetok.common.optional_imports import NotInstalledError
from codetok.diagnostics import Diagnostic, create_diagnostic
from codetok.errors import CodetokError
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    WordSegmenter,
    find_llama_cpp_approximation,
    find_split_counterexample,
)
from codetok.tokenizer.probes import ProbeGroups, flatten_probes
from codetok.verification.adapters import Runtime, RuntimeFailure
from codetok.verification.fidelity import UnsupportedError, uses_nfc
from codetok.verification.probes import (
    ID_MISMATCH_TOLERANCES,
    KNOWN_LIMITATION_PROBES,
    LONG_RUNS,
    NON_NFC_PROBES,
    ROUND_TRIP_TOLERANCES,
)
from codetok.verification.shrink import (
    BatchEncodeFunction,
    Mismatch,
    Tokenization,
    build_tokenization,
    make_mismatch_predicate,
    shrink_text,
)

CheckStatus = Literal["passed", "failed", "not checked", "unsupported"]
ROUND_TRIP = "round trip"
_TRANSFORMERS_MISMATCH_FIX = (
    "Load it with PreTrainedTokenizerFast.from_pretrained, or use `codetok export --format hf`."
)


@dataclass
class RuntimeCheck:
    runtime: str
    status: CheckStatus
    detail: str = ""  # the version, class or pre-tokenizer that ran
    reason: str | None = None  # set unless "passed", and for mismatches on rare text
    mismatches: dict[str, int] = field(default_factory=dict)  # text count by probe group
    example: Mismatch | None = None
    # known limitations, which never fail a check
    limits: list[str] = field(default_factory=list)


@dataclass
class ReferenceEncoding:
    """The reference ids from tokenizer.json, computed once for all runtimes."""

    tokenizer: LoadedTokenizer
    probes: ProbeGroups
    with_long_runs: bool = False
    # Rare text must match too, as is required of a tokenizer that codetok trained.
    is_zero_tolerance: bool = False
    # Overrides `tokenizer` for encoding, if only llama.cpp implements its pre-tokenizer.
    encoder: BatchEncodeFunction | None = None

    def __post_init__(self) -> None:
        # tiktoken and llama.cpp apply no normaliser. Nearly all real text is already NFC, so the
        # probes are normalised first, and non-NFC text is reported as a limitation.
        if uses_nfc(self.tokenizer):
            normalize = self.tokenizer.backend.normalizer.normalize_str
            self.probes = {name: list(map(normalize, texts)) for name, texts in self.probes.items()}

    @property
    def limitation_probes(self) -> ProbeGroups:
        return KNOWN_LIMITATION_PROBES | (NON_NFC_PROBES if uses_nfc(self.tokenizer) else {})

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return (self.encoder or partial(self.tokenizer.encode_batch, parse_special=True))(texts)

    @cached_property
    def ids(self) -> dict[str, list[int]]:
        texts = flatten_probes(self.probes | self.limitation_probes)
        return dict(zip(texts, self.encode(texts), strict=True))

    @cached_property
    def long_run_ids(self) -> dict[str, list[int] | None]:
        """The ids of each long run, or None if `tokenizers` itself fails on it."""
        runs: dict[str, list[int] | None] = dict.fromkeys(LONG_RUNS if self.with_long_runs else ())
        for name in runs:
            try:
                runs[name] = self.encode([LONG_RUNS[name]])[0]
            except BaseException as error:
                if type(error).__name__ not in ("PanicException", "InputError"):
                    raise
        return runs

    def count_mismatches(self, mismatched: set[str]) -> dict[str, int]:
        return {
            name: sum(text in mismatched for text in texts) for name, texts in self.probes.items()
        }

    def select_mismatch(
        self, mismatched: set[str], tolerances: dict[str, float]
    ) -> tuple[str | None, bool]:
        """Return the shortest mismatched text to report, if any, and whether the check fails."""
        counts = self.count_mismatches(mismatched)
        failing = {
            name: texts
            for name, texts in self.probes.items()
            if counts[name]
            > (0 if self.is_zero_tolerance else tolerances.get(name, 0)) * len(texts)
        }
        candidates = filter(mismatched.__contains__, flatten_probes(failing or self.probes))
        return min(candidates, key=len, default=None), bool(failing)


def check_round_trip(reference: ReferenceEncoding) -> RuntimeCheck:
    tokenizer = reference.tokenizer

    def round_trip(texts: Sequence[str]) -> list[str]:
        return [tokenizer.decode(ids) for ids in reference.encode(texts)]

    changed = {text for text, ids in reference.ids.items() if tokenizer.decode(ids) != text}
    strip_whitespace = _make_whitespace_stripper(tokenizer)
    mismatched = {
        text
        for text in changed
        if strip_whitespace(tokenizer.decode(reference.ids[text])) != strip_whitespace(text)
    }
    check = RuntimeCheck("tokenizers", "passed", f"{tokenizers.__version__}, {ROUND_TRIP}")
    check.mismatches = reference.count_mismatches(mismatched)
    check.limits = [
        f"{name}: encoding fails" for name, ids in reference.long_run_ids.items() if ids is None
    ]
    check.limits += [
        f"{name}: changed by the round trip"
        for name in NON_NFC_PROBES
        if name in reference.limitation_probes
    ]
    if changed - mismatched:
        check.limits.append(
            "whitespace beside a special token: it is added or dropped, as in training"
        )
    text, has_failed = reference.select_mismatch(mismatched, ROUND_TRIP_TOLERANCES)
    if text is not None:
        text = shrink_text(text, make_mismatch_predicate(list, round_trip))
        decoded = round_trip([text])[0]
        check.status = "failed" if has_failed else "passed"
        check.reason = f"the round trip is lossy: {text!a} decodes as {decoded!a}"
        encoded = build_tokenization("encoded", reference.encode([text])[0], tokenizer)
        check.example = Mismatch(text, encoded, Tokenization("decoded", [decoded]))
    return check


def _make_whitespace_stripper(tokenizer: LoadedTokenizer) -> Callable[[str], str]:
    """Return a function that strips the whitespace that added tokens change by design.

    SentencePiece inserts a prefix space after each added token, and Phi's special tokens consume
    adjacent whitespace.
    """
    added = tokenizer.summary.added.values()
    tokens_by_pattern = {
        r"\s+({})": [token for token in added if token.lstrip],
        r"({})\s+": [token for token in added if token.rstrip],
        r"({}) +": list(added) if tokenizer.alphabet is CHARACTERS else [],
    }
    patterns = [
        re.compile(template.format("|".join(re.escape(token.content) for token in tokens)))
        for template, tokens in tokens_by_pattern.items()
        if tokens
    ]

    def strip_whitespace(text: str) -> str:
        for pattern in patterns:
            text = pattern.sub(r"\1", text)
        return text

    return strip_whitespace


def check_runtime(
    name: str, opener: Callable[[], Runtime], reference: ReferenceEncoding
) -> RuntimeCheck:
    try:
        return _compare_runtime(name, opener(), reference)
    except (NotInstalledError, UnsupportedError, RuntimeFailure) as error:
        return make_aborted_check(name, error)


def make_aborted_check(name: str, error: CodetokError) -> RuntimeCheck:
    if isinstance(error, RuntimeFailure):
        return RuntimeCheck(name, "failed", reason=str(error))
    status: CheckStatus = "not checked" if isinstance(error, NotInstalledError) else "unsupported"
    return RuntimeCheck(name, status, reason=str(error))


def _compare_runtime(name: str, runtime: Runtime, reference: ReferenceEncoding) -> RuntimeCheck:
    texts = list(reference.ids)
    actual_ids = dict(zip(texts, runtime.encode(texts), strict=True))
    mismatched = {text for text in texts if actual_ids[text] != reference.ids[text]}
    approximated, shortest = _find_approximation_mismatches(
        reference.tokenizer, runtime.pre, mismatched
    )
    mismatched -= approximated
    check = RuntimeCheck(
        name, "passed", runtime.detail, mismatches=reference.count_mismatches(mismatched)
    )
    text, has_failed = reference.select_mismatch(mismatched, ID_MISMATCH_TOLERANCES)
    if text is not None:
        check.status = "failed" if has_failed else "passed"
        check.example = _build_minimal_mismatch(name, text, actual_ids[text], runtime, reference)
        check.reason = (
            runtime.find_incompatibility()
            or runtime.find_edge_case()
            or "it produces different ids"
        )
    # transformers may rewrite a component without changing ids. In any other runtime, an
    # incompatibility means that some text gets different ids, even if no probe did.
    elif name != "transformers" and (cause := runtime.find_incompatibility()):
        check.status = "unsupported"
        check.reason = cause
    if check.status == "passed":
        limited_groups = [
            kind
            for kind, group in reference.limitation_probes.items()
            if mismatched.intersection(group)
        ]
        check.limits = [f"{kind}: different ids" for kind in limited_groups]
        if approximated:
            check.limits.append(
                f"its regex is an approximation, for example on {shortest!a}: different ids"
            )
        runs = {name: ids for name, ids in reference.long_run_ids.items() if ids is not None}
        check.limits += _find_long_run_limits(runtime, runs)
    return check


def _find_approximation_mismatches(
    tokenizer: LoadedTokenizer, pre_name: str | None, texts: set[str]
) -> tuple[set[str], str | None]:
    """Return the `texts` that llama.cpp's approximate regex for `pre_name` splits differently.

    Also return a shortest counterexample, which need not be in `texts`.
    """
    approximation = find_llama_cpp_approximation(tokenizer, pre_name) if texts else None
    if not approximation:
        return set(), None
    exact = tokenizer.backend.pre_tokenizer
    approximate = approximation.to_hf_pretokenizer()
    approximated = {
        text
        for text in texts
        if WordSegmenter(exact).split_text(text) != WordSegmenter(approximate).split_text(text)
    }
    return approximated, find_split_counterexample(exact, approximate)


def _build_minimal_mismatch(
    name: str, text: str, ids: list[int], runtime: Runtime, reference: ReferenceEncoding
) -> Mismatch:
    ids_by_text = {text: ids}

    def encode(texts: Sequence[str]) -> list[list[int]]:
        ids_by_text.update(zip(texts, runtime.encode(texts), strict=True))
        return [ids_by_text[text] for text in texts]

    with suppress(RuntimeFailure):  # Report the mismatch even if shrinking fails.
        text = shrink_text(text, make_mismatch_predicate(reference.encode, encode))
    expected = build_tokenization("tokenizers", reference.encode([text])[0], reference.tokenizer)
    return Mismatch(
        text, expected, build_tokenization(name, ids_by_text[text], reference.tokenizer)
    )


def _find_long_run_limits(runtime: Runtime, runs: dict[str, list[int]]) -> list[str]:
    """Try all the runs in one call. If that fails, try each alone to find the cause."""
    try:
        actual_ids = runtime.encode([LONG_RUNS[name] for name in runs]) if runs else []
    except RuntimeFailure as error:
        if len(runs) == 1:
            return [f"{name}: {error}" for name in runs]
        return [
            limit for name in runs for limit in _find_long_run_limits(runtime, {name: runs[name]})
        ]
    return [
        f"{name}: different ids"
        for name, ids in zip(runs, actual_ids, strict=True)
        if ids != runs[name]
    ]


def to_diagnostic(check: RuntimeCheck) -> Diagnostic | None:
    """Convert `check` to a diagnostic, or None if it didn't run or passed without mismatches."""
    if check.status not in ("passed", "failed") or not check.reason:
        return None
    description = f"{check.runtime}: {check.reason.rstrip('.')}"
    has_failed = check.status == "failed"
    if check.example is None:
        return create_diagnostic("runtime-fails", f"{description}.")
    if check.detail.endswith(ROUND_TRIP):
        return create_diagnostic("lossy" if has_failed else "rare-loss", f"{description}.")
    code = "other-ids" if has_failed else "rare-other-ids"
    fix = _TRANSFORMERS_MISMATCH_FIX if check.runtime == "transformers" else None
    return create_diagnostic(code, f"{description} (see {check.example.text!a:.80}).", fix)
