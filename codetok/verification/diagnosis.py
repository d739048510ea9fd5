"""Diagnose problems that affect a model even when all runtimes produce the same ids."""

from collections.abc import Iterator

from codetok.chat.diagnostics import diagnose_template
from codetok.diagnostics import Diagnostic, create_diagnostic
from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.diagnostics import (
    diagnose_config_only_tokens,
    diagnose_saved_settings,
    diagnose_vocabulary,
)
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.probes import build_general_probes, flatten_probes
from codetok.verification.fidelity import NO_LLAMA_CPP_NAME_MESSAGE
from codetok.verification.shrink import find_and_shrink, make_mismatch_predicate


def diagnose_tokenizer(tokenizer: LoadedTokenizer, llama_cpp_name: str | None) -> list[Diagnostic]:
    checks = (
        diagnose_vocabulary,
        diagnose_config_only_tokens,
        _check_normalizer,
        diagnose_saved_settings,
        diagnose_template,
    )
    diagnostics = [diagnostic for check in checks for diagnostic in check(tokenizer)]
    if tokenizer.alphabet is BYTES and llama_cpp_name is None:
        diagnostics.append(
            create_diagnostic("no-llama-cpp-name", f"For llama.cpp: {NO_LLAMA_CPP_NAME_MESSAGE}.")
        )
    return diagnostics


def _check_normalizer(tokenizer: LoadedTokenizer) -> Iterator[Diagnostic]:
    normalizer = tokenizer.backend.normalizer
    if not tokenizer.has_lossy_normalizer:
        return
    is_changed = make_mismatch_predicate(
        list, lambda texts: [normalizer.normalize_str(text) for text in texts]
    )
    text = find_and_shrink(flatten_probes(build_general_probes()), is_changed)
    if text is not None:
        yield create_diagnostic(
            "lossy-normaliser",
            f"The normaliser ({type(normalizer).__name__}) is lossy: {text!a} becomes "
            f"{normalizer.normalize_str(text)!a}. tiktoken and llama.cpp don't apply it.",
        )
