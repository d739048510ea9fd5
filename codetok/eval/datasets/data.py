"""An in-memory dataset, which guarantees that every tokenizer receives identical text."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from codetok.artefact.manifest import Manifest
from codetok.common.languages import is_code
from codetok.common.text import format_bytes, redact_url
from codetok.corpus.size_estimate import SizeEstimate
from codetok.engine.streams import SourceRow
from codetok.errors import InputError
from codetok.eval.metrics.lexer import detect_lexer_language
from codetok.eval.result import DatasetInfo, DatasetKind, DatasetOrigin
from codetok.kernels.arrays import Int64s
from codetok.messages.schemas.detection import SchemaReader

MAX_DATASET_BYTES = 500_000_000
OTHER_LANGUAGES = "other"
_MAX_LANGUAGES = 40
_DETECTION_SAMPLE_DOCUMENTS = 200
_MAX_DOCUMENT_WEIGHT = 20_000  # characters


@dataclass(eq=False)
class EvalDataset:
    name: str
    kind: DatasetKind
    origin: DatasetOrigin
    texts: list[str]
    fields: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    fallback_for: list[str] = field(default_factory=list)
    held_out_from: str | None = None  # a training source's name
    # One language per parallel text, with the reference language first.
    parallel_languages: list[str] = field(default_factory=list)
    # Each text's language, or "" if unknown.
    document_languages: list[str] = field(default_factory=list)
    records: list[SourceRow] = field(default_factory=list)  # of a chat or preference dataset
    # For each text, the messages that were concatenated to form it.
    messages: list[list[str]] = field(default_factory=list)
    sampled_from: SizeEstimate | None = None
    was_trained_on: bool = False
    template: str | None = None
    # Creates a reader with the dataset's column, role and response mappings.
    create_schema_reader: Callable[[], SchemaReader] = SchemaReader

    @cached_property
    def sizes(self) -> Int64s:
        return np.array([len(text.encode()) for text in self.texts], np.int64)

    @cached_property
    def character_count(self) -> int:
        return sum(map(len, self.texts))

    @cached_property
    def word_count(self) -> int:
        texts = chain.from_iterable(self.messages) if self.messages else self.texts
        return sum(len(text.split()) for text in texts)

    @cached_property
    def indices_by_language(self) -> dict[str, list[int]]:
        """Text indices by language, in descending order of bytes. Empty for a single language."""
        groups = defaultdict(list)
        for index, language in enumerate(self.document_languages):
            groups[language or OTHER_LANGUAGES].append(index)
        if len(groups) < 2:
            return {}
        other_indices = groups.pop(OTHER_LANGUAGES, [])
        names = sorted(groups, key=lambda name: (-self.sizes[groups[name]].sum(), name))
        other_indices += chain.from_iterable(groups[name] for name in names[_MAX_LANGUAGES:])
        largest = {name: groups[name] for name in names[:_MAX_LANGUAGES]}
        return largest | ({OTHER_LANGUAGES: other_indices} if other_indices else {})

    @cached_property
    def info(self) -> DatasetInfo:
        return DatasetInfo(
            name=self.name,
            kind=self.kind,
            origin=self.origin,
            documents=len(self.texts),
            bytes=int(self.sizes.sum()),
            fields=self.fields,
            skipped=self.skipped,
            stands_in_for=self.fallback_for,
            is_sample=self.sampled_from is not None,
            total_documents=self.sampled_from.documents if self.sampled_from else None,
            total_is_exact=self.sampled_from.is_exact if self.sampled_from else True,
            was_trained_on=self.was_trained_on,
        )


def detect_dataset_kind(texts: list[str], languages: list[str]) -> DatasetKind:
    """Return "code" if at least a third of the sampled text is code, and "text" otherwise.

    A text is code by its recorded language or by heuristic detection. The threshold is low because
    a repository also contains prose and data.
    """
    code_weight = 0
    total_weight = 0
    for index in range(0, len(texts), len(texts) // _DETECTION_SAMPLE_DOCUMENTS + 1):
        weight = min(len(texts[index]), _MAX_DOCUMENT_WEIGHT)
        total_weight += weight
        if is_code(languages[index]) or detect_lexer_language(texts[index]):
            code_weight += weight
    return "code" if 3 * code_weight >= total_weight else "text"


def check_dataset_size(name: str, byte_count: int) -> None:
    if byte_count > MAX_DATASET_BYTES:
        raise InputError(
            f"{name} exceeds the limit of {format_bytes(MAX_DATASET_BYTES)} of text per dataset. "
            "Sample it with --max-bytes 50MB, or max_bytes in the suite."
        )


def get_short_name(location: str) -> str:
    """Return the last component of a path, URL or Hub id, so reports omit parent directories."""
    path = Path(redact_url(location))
    if path.name == "tokenizer.json":
        path = path.parent
    if "*" in path.name:
        return f"{path.parent.name}/{path.name}".lstrip("/")
    return path.name if path.name not in ("", "..") else path.resolve().name or location


def get_source_name(label: str) -> str:
    """Return a source's short name. The `label` of a multi-path source is comma-separated."""
    is_single_path = os.path.exists(label)  # noqa: PTH110  `Path.exists` raises for a long name.
    return (
        get_short_name(label)
        if is_single_path
        else ", ".join(map(get_short_name, label.split(", ")))
    )


def list_source_names(manifest: Manifest) -> list[str]:
    return list(make_names_unique(get_source_name(source.name) for source in manifest.sources))


def describe_corpus(manifest: Manifest) -> str:
    """Return the names of the training sources and their total size."""
    names = ", ".join(list_source_names(manifest))
    size = sum(source.bytes_trained for source in manifest.sources)
    return f"{names} ({format_bytes(size)})" if size else names


def make_names_unique(names: Iterable[str]) -> Iterator[str]:
    """Yield `names`, appending a number to each duplicate."""
    name_counts: Counter[str] = Counter()
    for name in names:
        candidate = name
        while name_counts[candidate]:
            name_counts[name] += 1
            candidate = f"{name} ({name_counts[name]})"
        name_counts[candidate] += 1
        yield candidate
