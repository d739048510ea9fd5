"""Every diagnostic that codetok reports for a tokenizer or model, with its impact and fix.

A diagnostic is a failure if it breaks ordinary use, and otherwise a warning.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from codetok.common.text import parse_name_list
from codetok.errors import InputError, format_suggestion

# Only evaluations use "defect" and "note": see `Diagnostic.to_report_form`.
ReportLevel = Literal["failure", "warning", "allowed", "defect", "note"]


class DiagnosticSpec(NamedTuple):
    impact: str
    fix: str


_ADAPT = (
    "Resize its embeddings with `codetok adapt MODEL TOKENIZER --out DIR`, where MODEL still has "
    "the tokenizer that it was trained with."
)
_CONVERT_AGAIN = "Convert the model again from the directory with the correct tokenizer."
_REPLACE_TEMPLATE = "`codetok extend TOKENIZER --chat-template chatml` replaces it."
_INSTALL = "Install the `verify` extra, and llama.cpp."
_ACCEPT = "A trained model depends on this behaviour. Avoid such text where it matters."
_TRY_A_TEMPLATE = "`codetok scan` shows the affected rows; set another `template` in the suite."
EXTEND = "`codetok extend TOKENIZER --add 1000 --data CODE`"
HOLD_OUT_MORE = "Train with a larger `dataset.holdout`"
MEASURE_YOURS = "`codetok eval TOKENIZER --data OTHER_CODE` evaluates on code from another source."

# Both tables are ordered by severity, most severe first.
FAILURES = {
    "damaged-file": DiagnosticSpec("a file can't be read", "Download or write it again."),
    "sizes-disagree": DiagnosticSpec("the model doesn't load", "Make them equal."),
    "runtime-fails": DiagnosticSpec(
        "a runtime can't use the tokenizer", "Export it again with `codetok export`."
    ),
    "too-few-rows": DiagnosticSpec("the model crashes on some ids", _ADAPT),
    "missing-head": DiagnosticSpec(
        "the model generates random tokens",
        "Save it with its output layer, or set tie_word_embeddings.",
    ),
    "old-rows": DiagnosticSpec("ids index other tokens' embedding rows", _ADAPT),
    "does-not-stop": DiagnosticSpec("generation never stops", "Add that id to eos_token_id."),
    "end-is-no-token": DiagnosticSpec("generation never stops", _REPLACE_TEMPLATE),
    "wrong-role-id": DiagnosticSpec("the BOS, EOS or pad id is wrong", "Set it to the correct id."),
    "no-generation-prompt": DiagnosticSpec(
        "the prompt doesn't start an assistant turn",
        "Make the template render that under `{% if add_generation_prompt %}`.",
    ),
    "broken-template": DiagnosticSpec("no chat can be rendered", _REPLACE_TEMPLATE),
    "gguf-differs": DiagnosticSpec("llama.cpp tokenizes text differently", _CONVERT_AGAIN),
    "wrong-splitter": DiagnosticSpec(
        "text is pre-tokenized differently than in training",
        "Restore its pre_tokenizer, or in a GGUF file tokenizer.ggml.pre.",
    ),
    "other-ids": DiagnosticSpec(
        "ordinary text gets different ids", "Don't use that runtime with these files."
    ),
    "ids-differ": DiagnosticSpec(
        "the two tokenizers aren't interchangeable", "Use one of them throughout."
    ),
    "made-up-id": DiagnosticSpec(
        "a token's id depends on the runtime", "Use a token that is in the vocabulary."
    ),
    "lossy": DiagnosticSpec(
        "ordinary text doesn't round-trip", "`codetok train` creates a lossless tokenizer."
    ),
    "required-runtime": DiagnosticSpec("a required runtime didn't run", _INSTALL),
    "not-verified": DiagnosticSpec("parity between runtimes is unchecked", _INSTALL),
    # Only `eval` checks the remaining codes, which measure suitability for a code model.
    "threshold": DiagnosticSpec(
        "a threshold is missed", "Change it under `thresholds` in the suite."
    ),
    "missing-fim-token": DiagnosticSpec(
        "a model can't fill in the middle", "Add them with `codetok extend`."
    ),
    "split-fim-token": DiagnosticSpec(
        "a model can't fill in the middle",
        "`codetok extend TOKENIZER --fim` makes the FIM tokens special.",
    ),
    "no-whitespace-merges": DiagnosticSpec(
        "indents waste tokens", f"{EXTEND} learns tokens for indents."
    ),
}
WARNINGS = {
    "secret-like-tokens": DiagnosticSpec(
        "the vocabulary may leak a secret",
        "Inspect those tokens before you publish. If one is a real secret, set `dataset.clean` or "
        "exclude its files, and train again.",
    ),
    "saved-truncation": DiagnosticSpec("long texts are truncated", "Set `truncation` to null."),
    "saved-dropout": DiagnosticSpec("encoding is non-deterministic", "Set `dropout` to null."),
    "saved-padding": DiagnosticSpec("texts are padded by default", "Set `padding` to null."),
    "not-checked": DiagnosticSpec("a check couldn't run", _INSTALL),
    "turn-end-is-no-stop": DiagnosticSpec(
        "after chat fine-tuning, generation doesn't stop", "Add it to eos_token_id."
    ),
    "pad-is-eos": DiagnosticSpec(
        "fine-tuning may exclude EOS from the loss", "Set a separate pad token."
    ),
    "double-bos": DiagnosticSpec(
        "a chat may get two BOS tokens", "Encode rendered chats with add_special_tokens=False."
    ),
    "adapter-resizes": DiagnosticSpec(
        "the adapter loads only on a resized base",
        "Load it with PEFT's AutoPeftModel, or merge it into the base.",
    ),
    "too-few-output-rows": DiagnosticSpec("the model can't generate some tokens", _ADAPT),
    "template-refuses": DiagnosticSpec("plain chats can't be rendered", _REPLACE_TEMPLATE),
    "marker-is-no-token": DiagnosticSpec(
        "a marker costs several tokens", "Add it as a special token."
    ),
    "config-only-tokens": DiagnosticSpec(
        "some runtimes split a token", "`codetok export --format hf` writes them into it."
    ),
    "gguf-lacks-template": DiagnosticSpec(
        "llama.cpp guesses the chat template", "Convert it again."
    ),
    "gguf-role": DiagnosticSpec("llama.cpp lacks a special token id", "Set that key."),
    "bos-differs": DiagnosticSpec(
        "two files specify different tokens", "Set the same token in both."
    ),
    "pad-differs": DiagnosticSpec(
        "two files specify different tokens", "Set the same token in both."
    ),
    "stale-weights": DiagnosticSpec(
        "another loader may read stale weights", "Move them to another directory."
    ),
    "lossy-normaliser": DiagnosticSpec(
        "some text doesn't round-trip", "A trained model depends on it."
    ),
    "lossy-encoder": DiagnosticSpec(
        "different texts get the same ids", "This model generates no text, so that may be intended."
    ),
    "missing-bytes": DiagnosticSpec("some bytes are lost", "Add them with `codetok extend`."),
    "promoted-tokens": DiagnosticSpec("llama.cpp may stop at ordinary text", _ACCEPT),
    "mask-has-no-row": DiagnosticSpec(
        "text with the literal mask token crashes the model", _ACCEPT
    ),
    "rare-other-ids": DiagnosticSpec("rare text gets different ids", _ACCEPT),
    "rare-loss": DiagnosticSpec("rare text doesn't round-trip", _ACCEPT),
    "decoding-cleans-spaces": DiagnosticSpec("decoded code may lose spaces", "Set it to false."),
    "needs-transformers-5": DiagnosticSpec(
        "transformers 4 can't load it", "Set tokenizer_class to PreTrainedTokenizerFast."
    ),
    "no-llama-cpp-name": DiagnosticSpec(
        "it can't be exported as GGUF", "Train with a built-in pre-tokenizer (`training.splitter`)."
    ),
    "unreachable-tokens": DiagnosticSpec(
        "some tokens are never trained", "`codetok prune` drops unused tokens."
    ),
    "split-tokens": DiagnosticSpec(
        "some tokens are never trained", "`codetok prune` drops unused tokens."
    ),
    "spare-rows": DiagnosticSpec(
        "the model may generate ids that have no text", "Ignore this if it is padded."
    ),
    # These come from `eval`'s metrics and datasets.
    "training-data": DiagnosticSpec(
        "the metrics are inflated by overlap with the training data", MEASURE_YOURS
    ),
    "only-bundled": DiagnosticSpec("the metrics are inconclusive", MEASURE_YOURS),
    "small-holdout": DiagnosticSpec(
        "the metrics are inconclusive", f"{HOLD_OUT_MORE}, or evaluate on other code with `--data`."
    ),
    "small-data": DiagnosticSpec(
        "the metrics are inconclusive", "Evaluate on more data, with `--data` and no sample limit."
    ),
    "rare-tokens": DiagnosticSpec(
        "many tokens are under-trained",
        "Use more data, or lower `training.vocab_size`: `codetok sweep` compares sizes.",
    ),
    "split-keywords": DiagnosticSpec(
        "keywords waste tokens", f"If the model is to read Python, {EXTEND} learns them."
    ),
    "superwords": DiagnosticSpec(
        "a model may generate worse code",
        "For equal sizes, train with `--set training.superwords=0` and pass the result as "
        "`--baseline`.",
    ),
    "refused-rows": DiagnosticSpec("some rows can't be trained on", _TRY_A_TEMPLATE),
    "dropped-text": DiagnosticSpec("a model never sees some text", _TRY_A_TEMPLATE),
    "identical-pairs": DiagnosticSpec(
        "some pairs have no training signal", "`codetok prepare` skips them."
    ),
    "pairs-cut": DiagnosticSpec(
        "some pairs have no training signal",
        "Test your trainer's limits with `codetok scan --max-length N`.",
    ),
}
SPECS = FAILURES | WARNINGS
_RANKS = {code: rank for rank, code in enumerate(SPECS)}


@dataclass(frozen=True)
class Diagnostic:
    """A problem or a note. Its fields are keys of `--json` output and of eval.json."""

    level: ReportLevel
    code: str  # stable, for scripts
    message: str  # the description, followed by the fix
    fix: str = ""
    harm: str = ""  # the impact; empty for a note, unless it is an allowed failure or warning

    @property
    def description(self) -> str:
        return self.message.removesuffix(self.fix).rstrip()

    @property
    def tag(self) -> str:
        """Return the code in brackets, as commands print it, or "" for a plain note."""
        return f"[{self.code.replace('_', '-')}]" if self.harm else ""

    def to_note(self) -> Diagnostic:
        """Return a copy at level `note`, for a problem with no impact on the evaluated data."""
        return replace(self, level="note", harm="")

    def to_report_form(self) -> Diagnostic:
        """Return a copy in eval.json's form: underscores in `code`, `defect` for `failure`."""
        level = "defect" if self.level == "failure" else self.level
        return replace(self, level=level, code=self.code.replace("-", "_"))


def create_diagnostic(code: str, description: str, fix: str | None = None) -> Diagnostic:
    """Create a failure or warning. `fix` replaces the default with one that names the values."""
    spec = SPECS[code]
    fix = fix or spec.fix
    level: ReportLevel = "failure" if code in FAILURES else "warning"
    return Diagnostic(level, code, f"{description} {fix}", fix, spec.impact)


def create_note(code: str, description: str, fix: str = "") -> Diagnostic:
    return Diagnostic("note", code, f"{description} {fix}".rstrip(), fix)


def select_failures(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [diagnostic for diagnostic in diagnostics if diagnostic.level == "failure"]


@dataclass(frozen=True)
class Policy:
    """The `--strict` and `--allow` options."""

    strict: bool = False
    allowed: frozenset[str] = frozenset()

    @classmethod
    def from_options(cls, strict: bool, allow: Iterable[str]) -> Policy:
        codes = frozenset(name.replace("_", "-") for name in parse_name_list(allow))
        for code in sorted(codes - SPECS.keys()):
            raise InputError(
                f"--allow: unknown diagnostic code '{code}'.{format_suggestion(code, SPECS)} "
                "Each diagnostic's code is printed in brackets."
            )
        return cls(strict, codes)

    def apply(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        """Return the diagnostics with `strict` and `allowed` applied, most severe first."""
        ordered = sorted(diagnostics, key=lambda diagnostic: _RANKS[diagnostic.code])
        return [replace(diagnostic, level=self._get_level(diagnostic)) for diagnostic in ordered]

    def _get_level(self, diagnostic: Diagnostic) -> ReportLevel:
        if diagnostic.code in self.allowed:
            return "allowed"
        return "failure" if self.strict else diagnostic.level
