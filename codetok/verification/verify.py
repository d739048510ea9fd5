"""Verify that every runtime produces the same ids, and diagnose the tokenizer and its model."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from codetok.artefact.manifest import is_trained_by_codetok
from codetok.common.optional_imports import NotInstalledError
from codetok.common.text import format_count, parse_name_list
from codetok.config import Source
from codetok.diagnostics import Diagnostic, Policy, create_diagnostic, select_failures
from codetok.errors import InputError, format_suggestion, translate_panics
from codetok.hub import Hub
from codetok.models.settings import is_encoder_only, read_stop_ids
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import find_llama_cpp_name
from codetok.tokenizer.probes import ProbeGroups, sanitize_probe
from codetok.verification import adapters
from codetok.verification.adapters import RuntimeFailure
from codetok.verification.compare import Comparison, compare_tokenizers
from codetok.verification.diagnosis import diagnose_tokenizer
from codetok.verification.fidelity import UnsupportedError
from codetok.verification.gguf_files import check_metadata, check_standalone_gguf, check_tensors
from codetok.verification.inspection import Inspection
from codetok.verification.model import check_model
from codetok.verification.parity import (
    ROUND_TRIP,
    ReferenceEncoding,
    RuntimeCheck,
    check_round_trip,
    check_runtime,
    make_aborted_check,
    to_diagnostic,
)
from codetok.verification.probes import build_parity_probes
from codetok.verification.scope import VerificationScope, resolve_scope
from codetok.verification.shards import check_shards, is_shard_directory
lazy from codetok.corpus.discovery.locate import create_source
lazy from codetok.corpus.stats import ReadStats
lazy from codetok.engine.streams import read_documents

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RUNTIMES = ("tokenizers", "transformers", "tiktoken", "llama.cpp")
DEFAULT_SAMPLE_BYTES = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. Its fields are the keys of `codetok verify --json`."""

    format_version: int = FORMAT_VERSION
    tokenizer: str
    verdict: Literal["OK", "FAILED", "NOT VERIFIED"]
    passed: bool
    faults: list[Diagnostic]  # all diagnostics, most severe first
    failures: list[str]  # one line for each reason that `passed` is false
    probes: dict[str, int]  # text count by group, for the probes that can fail a check
    runtimes: list[RuntimeCheck]
    llama_cpp_name: str | None
    warnings: list[Diagnostic]
    against: Comparison | None = None
    gguf_files: list[RuntimeCheck]  # llama.cpp's result on each existing GGUF file
    conclusive: bool  # False if no runtime but `tokenizers` ran
    compared: list[str]
    not_compared: list[str]


@translate_panics()
def verify(
    tokenizer: TokenizerLike,
    *,
    against: TokenizerLike | None = None,
    data: Sequence[Source | str | Path] = (),
    require: Iterable[str] = (),
    strict: bool = False,
    allow: Iterable[str] = (),
    llama_tokenize: str | Path | None = None,
    long_runs: bool = True,
    hub: Hub | None = None,
) -> Verification:
    """Check that each installed runtime produces the same ids, and diagnose the tokenizer.

    Weights, configs and GGUF files stored beside the tokenizer are also checked against it.

    Args:
        tokenizer: The tokenizer to verify, or a shard directory to check against its checksums.
        against: A second tokenizer to compare with. For shards, the tokenizer that they must match.
        data: Sources to sample texts from, in addition to the built-in probes.
        require: The runtimes that must run, or ["all"].
        strict: Treat warnings as failures.
        allow: Diagnostic codes that never fail verification.
        llama_tokenize: The path of llama.cpp's `llama-tokenize`. By default, PATH is searched.
        long_runs: Also test each runtime's limits on very long runs of characters.
        hub: The Hub client.

    Returns:
        The status, the diagnostics and each runtime's result. A failed verification sets `passed`
            to False and does not raise.

    Raises:
        InputError: An argument is invalid, or a source in `data` has no documents.
    """
    hub = hub or Hub()
    policy = Policy.from_options(strict, allow)
    if is_shard_directory(tokenizer):
        if data or require:
            raise InputError(f"{tokenizer} is a shard directory. Remove --data and --require.")
        other = None if against is None else load_tokenizer(against, hub=hub)
        directory = Path(str(tokenizer)).expanduser()
        return _build_verification(str(directory), check_shards(directory, other), policy)
    required = _parse_required_runtimes(require)
    inspection = Inspection()
    program = adapters.find_llama_tokenize(llama_tokenize)
    with tempfile.TemporaryDirectory() as temp_directory:
        scope = resolve_scope(tokenizer, against, hub, Path(temp_directory), inspection)
        loaded = scope.tokenizer
        locations = [data] if isinstance(data, Source | str | Path) else data
        texts = [text for location in locations for text in _read_sample_texts(location, hub)]
        probes = build_parity_probes(loaded) | ({"your data": texts} if texts else {})
        reference: ReferenceEncoding | None
        if scope.can_encode:
            is_zero_tolerance = is_trained_by_codetok(loaded.directory)
            reference = ReferenceEncoding(loaded, probes, long_runs, is_zero_tolerance)
            checks = _check_runtimes(reference, Path(temp_directory), program)
        else:
            reference, checks = _check_with_llama_cpp_only(scope, probes, program)
        check_model(loaded, scope.files, inspection)
        gguf_checks = _check_gguf_files(scope, reference, program, inspection)
    llama_cpp_name = (
        find_llama_cpp_name(loaded) if scope.can_encode else scope.gguf_files[0].vocabulary.pre
    )
    _record_runtimes(checks, gguf_checks, required, inspection)
    if is_encoder_only(scope.files):
        inspection.diagnostics = list(map(_downgrade_for_encoder_model, inspection.diagnostics))
    inspection.diagnostics += diagnose_tokenizer(loaded, llama_cpp_name)
    comparison = _record_comparison(loaded, scope.other, texts, inspection) if scope.other else None
    return replace(
        _build_verification(loaded.name, inspection, policy),
        probes={group: len(texts) for group, texts in probes.items()},
        runtimes=checks,
        llama_cpp_name=llama_cpp_name,
        against=comparison,
        gguf_files=gguf_checks,
    )


def _downgrade_for_encoder_model(diagnostic: Diagnostic) -> Diagnostic:
    """Downgrade a lossy round trip, because an encoder-only model's ids are never decoded."""
    return (
        create_diagnostic("lossy-encoder", diagnostic.description)
        if diagnostic.code == "lossy"
        else diagnostic
    )


def _build_verification(name: str, inspection: Inspection, policy: Policy) -> Verification:
    diagnostics = policy.apply(inspection.diagnostics)
    failures = select_failures(diagnostics)
    conclusive = all(diagnostic.code != "not-verified" for diagnostic in diagnostics)
    has_failed = any(diagnostic.code != "not-verified" for diagnostic in failures)
    return Verification(
        tokenizer=name,
        verdict="FAILED" if has_failed else "OK" if conclusive else "NOT VERIFIED",
        passed=not failures,
        faults=diagnostics,
        failures=[diagnostic.message for diagnostic in failures],
        probes={},
        runtimes=[],
        llama_cpp_name=None,
        warnings=[diagnostic for diagnostic in diagnostics if diagnostic.level == "warning"],
        gguf_files=[],
        conclusive=conclusive,
        compared=inspection.compared,
        not_compared=inspection.not_compared,
    )


def _record_comparison(
    tokenizer: LoadedTokenizer, other: LoadedTokenizer, texts: list[str], inspection: Inspection
) -> Comparison:
    comparison = compare_tokenizers(tokenizer, other, texts)
    inspection.compared.append(other.name)
    if comparison.changes_ids:
        parts = dict.fromkeys(d.part for d in comparison.differences if d.changes_ids)
        inspection.add_diagnostic(
            "ids-differ", f"ids differ from those of {other.name}: {', '.join(parts)}."
        )
    return comparison


def _record_runtimes(
    checks: list[RuntimeCheck],
    gguf_checks: list[RuntimeCheck],
    required: set[str],
    inspection: Inspection,
) -> None:
    inspection.diagnostics += filter(None, map(to_diagnostic, (*checks, *gguf_checks)))
    other_checks = [check for check in (*checks, *gguf_checks) if check.runtime != "tokenizers"]
    checked_runtimes = [
        check.runtime for check in other_checks if check.status in ("passed", "failed")
    ]
    inspection.compared[:0] = [f"ids in {name}" for name in checked_runtimes]
    if any(check.status == "passed" for check in gguf_checks):
        required = required - {"llama.cpp"}
    for check in other_checks:
        if check.runtime in checked_runtimes:
            continue
        check_name = f"ids in {check.runtime}"
        if check.status == "not checked":
            inspection.record_skipped_check(check_name, "it isn't installed", check.reason or "")
        else:
            inspection.not_compared.append(check_name)
        if check.runtime in required:
            description = f"{check.runtime} is required, but wasn't checked:"
            inspection.add_diagnostic("required-runtime", description, check.reason)
    if not checked_runtimes:
        inspection.add_diagnostic(
            "not-verified", "No runtime but `tokenizers` ran, so no ids were compared."
        )


def _check_gguf_files(
    scope: VerificationScope,
    reference: ReferenceEncoding | None,
    program: str | None,
    inspection: Inspection,
) -> list[RuntimeCheck]:
    tokenizer = scope.tokenizer
    checks = []
    # Long-run limits depend on llama.cpp, not on the file, so don't retest them per file.
    reference = reference and replace(reference, with_long_runs=False)
    for gguf in scope.gguf_files:
        check_tensors(gguf, inspection)
        is_reference = scope.is_from_gguf and gguf is scope.gguf_files[0]
        if not is_reference:
            check_metadata(tokenizer, gguf, read_stop_ids(scope.files), inspection)
        else:
            check_standalone_gguf(tokenizer, gguf, inspection)
        name = f"llama.cpp with {gguf.name}"
        if reference is None:
            checks.append(RuntimeCheck(name, "not checked", reason="Install llama.cpp."))
        elif scope.can_encode or not is_reference:
            checks.append(check_runtime(name, partial(gguf.open_runtime, program), reference))
    if scope.is_from_gguf and len(scope.gguf_files) == 1:
        inspection.not_compared.append(
            "the model's own tokenizer (pass its directory with --against)"
        )
    return checks


def _check_with_llama_cpp_only(
    scope: VerificationScope, probes: ProbeGroups, program: str | None
) -> tuple[ReferenceEncoding | None, list[RuntimeCheck]]:
    """Use llama.cpp's ids as the reference, because only it implements this pre-tokenizer."""
    gguf = scope.gguf_files[0]
    reason = f"codetok doesn't know the pattern of '{gguf.vocabulary.pre}'"
    checks = [RuntimeCheck(name, "unsupported", reason=reason) for name in RUNTIMES[:-1]]
    try:
        reference = ReferenceEncoding(
            scope.tokenizer, probes, encoder=gguf.open_runtime(program).encode
        )
        round_trip = replace(check_round_trip(reference), runtime="llama.cpp", detail=ROUND_TRIP)
    except (NotInstalledError, UnsupportedError, RuntimeFailure) as error:
        return None, [*checks, make_aborted_check("llama.cpp", error)]
    return reference, [*checks, round_trip]


def _check_runtimes(
    reference: ReferenceEncoding, temp_directory: Path, program: str | None
) -> list[RuntimeCheck]:
    tokenizer = reference.tokenizer
    round_trip = check_round_trip(reference)

    def run_check(
        name: str, opener: Callable[..., adapters.Runtime], *arguments: object
    ) -> RuntimeCheck:
        return check_runtime(name, partial(opener, tokenizer, *arguments), reference)

    with ThreadPoolExecutor(1) as pool:
        # llama.cpp is a subprocess, so it can run while transformers is imported.
        llama_cpp = pool.submit(
            run_check, "llama.cpp", adapters.open_llama_cpp, temp_directory, program
        )
        return [
            round_trip,
            run_check("transformers", adapters.open_transformers, temp_directory),
            run_check("tiktoken", adapters.open_tiktoken),
            llama_cpp.result(),
        ]


def _parse_required_runtimes(names: Iterable[str]) -> set[str]:
    required = parse_name_list(names)
    for name in sorted(required - {"all", *RUNTIMES}):
        raise InputError(
            f"--require: unknown runtime '{name}'.{format_suggestion(name, RUNTIMES)} "
            f"Choose from all, {', '.join(RUNTIMES)}."
        )
    return set(RUNTIMES) if "all" in required else required


def _read_sample_texts(location: Source | str | Path, hub: Hub) -> list[str]:
    source = location if isinstance(location, Source) else create_source(location)
    stats = ReadStats()
    sample = source.model_copy(update={"max_bytes": source.max_bytes or DEFAULT_SAMPLE_BYTES})
    documents = [document.text for document in read_documents(sample, hub, stats=stats)]
    skips = stats.describe_skips()
    if skips:
        logger.warning("Skipped in %s: %s.", source.label, skips)
    if not documents:
        raise InputError(
            f"{source.label} contains no documents. Check the path and the text field."
        )
    if stats.text_bytes >= (sample.max_bytes or 0) * 0.9:
        logger.info("Checking a sample of %s; --max-bytes sets its size.", source.label)
    texts = [sanitize_probe(document) for document in documents]
    changed_count = sum(text != document for text, document in zip(texts, documents, strict=True))
    if changed_count:
        logger.warning(
            "Found characters newer than Unicode 14, 'ſ or very long runs in %s of %s. Runtimes "
            "have known limitations on these, so they were replaced or split before the "
            "comparison.",
            format_count(changed_count, "document"),
            source.label,
        )
    return texts
