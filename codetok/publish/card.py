"""Build the model card from metrics and public names only, never local paths or corpus text."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
lazy from huggingface_hub import try_to_load_from_cache

from codetok.artefact.manifest import Manifest
from codetok.common.text import escape_unprintable, format_bytes
from codetok.common.version import VERSION
from codetok.diagnostics import FAILURES
from codetok.eval.conclusion import HOLDOUT_BIAS_CAVEAT
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.result import EVAL_JSON, FORMAT_VERSION, Compression, DatasetInfo, TokenizerInfo
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.verification.verify import Verification

logger = logging.getLogger(__name__)

_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MAX_SPECIAL_TOKENS_SHOWN = 30
_CHECKSUM_COMMENT_PREFIX = "\n<!-- codetok replaces this card only while it is unedited: "
_DERIVATION_NOTES = {
    "extend": "Every id of the base tokenizer is unchanged. Only the new tokens were trained "
    "on the sources below, and a model needs new embeddings for them.",
    "prune": "**The ids differ from the base tokenizer's.** The sources below only determined "
    "which tokens were kept.",
}


class _PublishedMetrics(msgspec.Struct):
    """The part of eval.json that may be published."""

    format_version: int
    tokenizers: list[TokenizerInfo]
    datasets: list[DatasetInfo]
    compression: list[Compression]


def build_model_card(
    repo_id: str, tokenizer: LoadedTokenizer, manifest: Manifest | None, verification: Verification
) -> str:
    digest = tokenizer.sha256
    sources = manifest.sources if manifest else []
    metadata = {
        "library_name": "transformers",
        "tags": ["tokenizer", "code", "codetok"],
        "datasets": [source.hf_path for source in sources if _is_hub_id(source.hf_path)],
    }
    header = "\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value)
    kind = f"{tokenizer.alphabet.name} tokenizer" if tokenizer.alphabet else "tokenizer"
    blocks = [
        f"---\n{header}\n---",
        f"# {_format_inline_code(repo_id)}",
        f"A {kind} of {tokenizer.vocab_size:,} tokens, published with codetok {VERSION}.",
        "```python\nfrom transformers import AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({json.dumps(repo_id)})\n```",
        *(_iter_training_section(manifest, digest) if manifest else ()),
        *_iter_special_tokens_section(tokenizer),
        *_iter_evaluation_section(_read_metrics(tokenizer.directory, digest)),
        *_iter_runtimes_section(verification),
        f"SHA-256 of `tokenizer.json`: `{digest}`",
    ]
    text = "\n\n".join(blocks) + "\n"
    return text + _format_checksum_comment(text)


def is_unedited_card(card: str) -> bool:
    """Return whether codetok wrote `card` and its checksum still matches."""
    text, separator, _ = card.rpartition(_CHECKSUM_COMMENT_PREFIX)
    return bool(separator) and card == text + _format_checksum_comment(text)


def _format_checksum_comment(text: str) -> str:
    return f"{_CHECKSUM_COMMENT_PREFIX}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _format_inline_code(text: str) -> str:
    """Format `text` as Markdown inline code that is safe in a table cell."""
    text = escape_unprintable(text).replace("\n", "\\n").replace("|", "\\|")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " if "`" in text else ""
    return f"{fence}{space}{text}{space}{fence}"


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _is_hub_id(name: str | None) -> bool:
    return bool(name and _HUB_ID_PATTERN.fullmatch(name))


def _format_public_name(name: str, fallback: str) -> str:
    """Format `name` if it is a tiktoken encoding or a cached Hub id, or else return `fallback`.

    A relative path can look like a Hub id, so only names in the Hub cache count as public.
    """
    cached = _is_hub_id(name) and isinstance(try_to_load_from_cache(name, "tokenizer.json"), str)
    return (
        _format_inline_code(name) if cached or re.fullmatch(r"tiktoken:[\w.-]+", name) else fallback
    )


def _iter_training_section(manifest: Manifest, digest: str) -> Iterator[str]:
    yield "## Training"
    if manifest.files.get("tokenizer.json", digest) != digest:
        yield "`tokenizer.json` was edited after the run that is described here."
    if manifest.demonstration:
        yield "**Trained on the fallback corpus:** the source files of a Python installation."
    normaliser = "lossy" if manifest.lossy else "none"
    settings = [
        ["Pre-tokenizer", _format_inline_code(manifest.splitter or "unknown")],
        ["Normaliser", normaliser],
    ]
    if manifest.superwords:
        settings.append(["Superword merges", f"{manifest.superwords:,}"])
    if manifest.base:
        base = _format_public_name(manifest.base, "a local tokenizer")
        settings.append([f"Made by {_format_inline_code(manifest.made_by)} from", base])
    yield _format_table(["Setting", "Value"], settings)
    if manifest.superwords:
        yield SUPERWORDS_CAVEAT
    if manifest.origin in _DERIVATION_NOTES:
        yield _DERIVATION_NOTES[manifest.origin]
    rows = []
    for source in manifest.sources:
        name = (
            _format_inline_code(source.hf_path or "")
            if _is_hub_id(source.hf_path)
            else "private files"
        )
        if _is_hub_id(source.hf_path) and source.revision:
            name += f" at {_format_inline_code(source.revision[:12])}"
        size = format_bytes(source.bytes_trained)
        rows.append([name, f"{source.rows_read:,}", size, f"{source.share:.0%}"])
    if rows:
        yield _format_table(["Source", "Documents read", "Text used", "Fraction"], rows)


def _iter_special_tokens_section(tokenizer: LoadedTokenizer) -> Iterator[str]:
    tokens = list(tokenizer.special_tokens.items())
    if not tokens:
        return
    named_tokens = tokenizer.named_tokens.items()
    rows = [
        [
            str(id_),
            _format_inline_code(token),
            ", ".join(role[:-6] for role, role_token in named_tokens if role_token == token),
        ]
        for token, id_ in tokens[:_MAX_SPECIAL_TOKENS_SHOWN]
    ]
    yield "## Special tokens"
    yield _format_table(["Id", "Token", "Role"], rows)
    if len(tokens) > len(rows):
        yield f"`tokenizer.json` has {len(tokens) - len(rows):,} more."


def _read_metrics(directory: Path | None, digest: str) -> _PublishedMetrics | None:
    if directory is None or not (path := directory / EVAL_JSON).is_file():
        return None
    try:
        metrics = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_PublishedMetrics)
    except (msgspec.DecodeError, OSError, UnicodeDecodeError, RecursionError) as error:
        logger.warning("The model card omits %s, which can't be read: %s.", path, error)
        return None
    evaluated_digests = [info.sha256 for info in metrics.tokenizers[:1]]
    if metrics.format_version > FORMAT_VERSION or evaluated_digests != [digest]:
        logger.warning(
            "The model card omits %s: it is for a different tokenizer or format version.", path
        )
        return None
    return metrics


def _iter_evaluation_section(metrics: _PublishedMetrics | None) -> Iterator[str]:
    if metrics is None or not metrics.compression:
        return
    labels = {"ours": "This tokenizer", "without superwords": "Without superwords"}
    header = [
        f"{labels.get(info.role) or _format_public_name(info.name, f'Baseline {number}')} "
        f"({info.vocab_size:,})"
        for number, info in enumerate(metrics.tokenizers)
    ]
    cells = {(r.tokenizer, r.dataset): f"{r.bytes_per_token:.2f}" for r in metrics.compression}
    rows = []
    for number, dataset in enumerate(metrics.datasets, 1):
        anonymous_name = (
            f"{'Held-out' if dataset.origin == 'held-out' else 'Private'} {dataset.kind} ({number})"
        )
        name = (
            _format_inline_code(dataset.name)
            if dataset.origin in ("hub", "bundled")
            else anonymous_name
        )
        values = [cells.get((info.name, dataset.name), "") for info in metrics.tokenizers]
        rows.append([name, format_bytes(dataset.bytes), *values])
    yield "## Evaluation"
    yield "Bytes per token: higher is better. Vocabulary sizes are in parentheses."
    yield _format_table(["Data", "Size", *header], rows)
    if len(header) > 1 and any(dataset.origin == "held-out" for dataset in metrics.datasets):
        yield HOLDOUT_BIAS_CAVEAT


def _iter_runtimes_section(verification: Verification) -> Iterator[str]:
    probe_count = sum(verification.probes.values())
    yield "## Runtimes"
    if verification.conclusive:
        yield f"The ids were compared with those of `tokenizer.json` on {probe_count:,} texts."
    else:
        yield (
            "**Not verified:** only the round trip in `tokenizers` was checked, on "
            f"{probe_count:,} "
            "texts. No other runtime's ids were compared."
        )
    # A diagnostic's message may contain a local path, so only its impact is published.
    failures = (f for f in verification.faults if f.code in FAILURES and f.code != "not-verified")
    impacts = dict.fromkeys(failure.harm for failure in failures)
    if impacts:
        impact_list = "; ".join(impacts)
        yield f"**This tokenizer was published although it failed verification:** {impact_list}."
    # A check's reason may contain a local path, so it is omitted.
    rows = [
        [c.runtime, c.detail and _format_inline_code(c.detail), c.status]
        for c in verification.runtimes
    ]
    yield _format_table(["Runtime", "Checked with", "Result"], rows)
    if verification.llama_cpp_name:
        yield f"For llama.cpp, `tokenizer.ggml.pre` is `{verification.llama_cpp_name}`."
