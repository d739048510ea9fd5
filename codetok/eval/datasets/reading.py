"""Read one dataset of a suite, detecting its kind and text fields if they are not set."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from codetok.artefact.lineage import Lineage
from codetok.corpus.read import find_corpus, read_field_names
from codetok.corpus.rows import SizeLimit, Skip, get_field, match_field_name
from codetok.corpus.size_estimate import estimate_population_size
from codetok.corpus.stats import ReadStats
from codetok.engine.budget import TOO_LARGE
from codetok.engine.streams import iter_documents, read_documents, read_records
from codetok.errors import InputError, format_suggestion
from codetok.eval.datasets.conversations import contains_conversations, read_conversations
from codetok.eval.datasets.data import (
    EvalDataset,
    check_dataset_size,
    detect_dataset_kind,
    get_short_name,
)
from codetok.eval.result import DatasetOrigin
from codetok.eval.suite import DatasetConfig
from codetok.hub import Hub

logger = logging.getLogger(__name__)

# (fields that identify a well-known dataset, number of leading fields that contain its code)
_KNOWN_SCHEMAS = (
    (("prompt", "canonical_solution", "suffix"), 3),  # HumanEval's infilling sets
    (("prompt", "canonical_solution"), 2),  # HumanEval
    (("code", "test_list"), 1),  # MBPP, whose `text` is the task in English
    (("improved_code",), 1),  # swallow-code-v2
)
_TEXT_FIELDS = ("text", "content", "code", "source_code", "whole_func_string", "document", "body")
# Measuring a document takes about ten bytes of memory for each of its bytes.
_DOCUMENT_SIZE_LIMIT = SizeLimit(100_000_000, "for one document in an evaluation")
_ENGLISH = re.compile(r"(^|[^a-z])(en|eng|english)($|[^a-z])", re.IGNORECASE)


def get_dataset_name(dataset: DatasetConfig) -> str:
    return dataset.name or dataset.hf_path or get_short_name(dataset.path or "")


def resolve_text_fields(dataset: DatasetConfig, hub: Hub) -> DatasetConfig:
    """Return `dataset` with `text_field` resolved, or with `kind` set if it is chat data."""
    if dataset.has_mappings and dataset.kind == "auto":
        return dataset.model_copy(update={"kind": "chat"})
    if dataset.kind in ("chat", "preference") or (dataset.text_field and dataset.hf_path):
        return dataset  # Another Hub lookup would take seconds.
    source = dataset.to_source(seed=0)
    names = read_field_names(source, hub)
    if not names:
        return dataset.model_copy(update={"text_field": ()})
    for name in dataset.text_field:
        if not match_field_name(name, names):
            raise _build_field_error(
                dataset, names, f"has no field '{name}'.{format_suggestion(name, names)}"
            )
    fields = dataset.text_field or _match_known_schema(names)
    if not fields and dataset.kind == "auto" and contains_conversations(source, hub):
        return dataset.model_copy(update={"kind": "chat"})
    if not fields and dataset.kind == "parallel":
        fields = tuple(name for name in names if name.lower() != "id")
    return dataset.model_copy(update={"text_field": fields or _detect_text_field(dataset, names)})


def _match_known_schema(names: list[str]) -> tuple[str, ...]:
    for required_fields, text_field_count in _KNOWN_SCHEMAS:
        if all(match_field_name(field, names) for field in required_fields):
            return required_fields[:text_field_count]
    return ()


def _detect_text_field(dataset: DatasetConfig, names: list[str]) -> tuple[str]:
    candidates = [name for name in names if name.strip().lower() in _TEXT_FIELDS] or names
    if len(candidates) > 1:
        raise _build_field_error(dataset, names, "has more than one candidate text field.")
    return (candidates[0],)


def _build_field_error(dataset: DatasetConfig, names: list[str], problem: str) -> InputError:
    return InputError(
        f"{dataset.to_source(0).label} {problem} Its fields are: {', '.join(names[:50])}. "
        "Select one with --text-field, or text_field in the suite."
    )


def read_dataset(
    dataset: DatasetConfig,
    origin: DatasetOrigin,
    seed: int,
    hub: Hub,
    lineage: Lineage | None = None,
) -> EvalDataset:
    dataset = resolve_text_fields(dataset, hub)
    stats = ReadStats()
    data = EvalDataset(get_dataset_name(dataset), "text", origin, [], list(dataset.text_field))
    if dataset.kind in ("chat", "preference"):
        data.template = dataset.template
        data.create_schema_reader = dataset.create_schema_reader
        read_conversations(data, dataset.to_source(seed), hub, stats, lineage)
    elif dataset.kind == "parallel":
        _read_parallel(data, dataset, seed, hub, stats)
    else:
        corpus = find_corpus(
            dataset.to_source(seed), hub, size_limit=_DOCUMENT_SIZE_LIMIT, lineage=lineage
        )
        for document in iter_documents(corpus, stats):
            check_dataset_size(data.name, stats.text_bytes)
            data.texts.append(document.text)
            data.document_languages.append(document.language)
        read_count = len(data.texts) + stats.total - corpus.listing.skip_stats.total
        data.sampled_from = estimate_population_size(
            corpus, read_count - stats.skipped.get(TOO_LARGE, 0)
        )
        if dataset.kind == "auto":
            data.kind = detect_dataset_kind(data.texts, data.document_languages)
        else:
            data.kind = dataset.kind
    if not data.texts:
        reason = stats.describe_skips() or "it is empty, or max_bytes is below its first document"
        raise InputError(f"{dataset.to_source(seed).label} has no text to measure: {reason}.")
    if stats.malformed_rows:
        logger.warning("Skipped in %s: %s", data.name, stats.describe_skips())
    data.skipped = stats.skipped
    return data


def _read_parallel(
    data: EvalDataset, dataset: DatasetConfig, seed: int, hub: Hub, stats: ReadStats
) -> None:
    """Read parallel text, where each language is either a field of every row or a file."""
    if dataset.text_field:
        texts = _read_language_fields(dataset, seed, hub, stats)
    else:
        unlimited_source = dataset.model_copy(
            update={"max_samples": None, "max_bytes": None}
        ).to_source(seed)
        texts = {}
        for document in read_documents(
            unlimited_source, hub, stats=stats, size_limit=_DOCUMENT_SIZE_LIMIT
        ):
            check_dataset_size(data.name, stats.text_bytes)
            path = Path(str(document.location))
            texts[f"{path.parent.name}/{path.name}" if path.stem in texts else path.stem] = (
                document.text
            )
    if len(texts) < 2:
        raise InputError(
            f"{data.name}: parallel text needs at least two languages, as one text file each or "
            "as fields of every row."
        )
    reference = _select_reference_language(data.name, dataset.reference, texts)
    data.kind = "parallel"
    data.fields = []
    data.parallel_languages = list(dict.fromkeys([reference, *texts]))
    data.texts = [texts[language] for language in data.parallel_languages]


def _read_language_fields(
    dataset: DatasetConfig, seed: int, hub: Hub, stats: ReadStats
) -> dict[str, str]:
    rows = []
    for location, value in read_records(dataset.to_source(seed), hub):
        if isinstance(value, Skip):
            stats.record_skip(value, location)
            continue
        row = [get_field(value, language) for language in dataset.text_field]
        if all(isinstance(text, str) and text for text in row):
            rows.append(row)
            stats.text_bytes += sum(map(len, row))
            check_dataset_size(get_dataset_name(dataset), stats.text_bytes)
        else:
            stats.record_skip(Skip("a language has no text"), location)
    if not rows:
        raise InputError(
            f"{get_dataset_name(dataset)} has no row with text in each of "
            f"{', '.join(dataset.text_field)}. "
            "Select the language fields with --text-field, or text_field in the suite."
        )
    return {
        name: "\n".join(row[index] for row in rows) for index, name in enumerate(dataset.text_field)
    }


def _select_reference_language(name: str, requested: str | None, languages: Iterable[str]) -> str:
    available = list(languages)
    if not requested:
        return next(filter(_ENGLISH.search, available), available[0])
    match = match_field_name(requested, available)
    if match:
        return match
    raise InputError(
        f"{name} has no language '{requested}'. Set reference to: {', '.join(available)}."
    )
