"""The interface of a document filter."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

lazy import numpy as np

lazy from codetok.kernels import filters as kernels
lazy from codetok.kernels.arrays import Int64s, UInt64s
lazy from codetok.kernels.texts import TextBatch

HEAD_BYTES = 3000
_INITIAL_MATCH_CAPACITY = 4096


class Redaction(NamedTuple):
    kind: str
    line: int


type Redactions = dict[int, list[Redaction]]  # by document index


class DocumentBatch:
    """The documents of one chunk. Statistics that several filters use are computed once.

    Attributes:
        texts: The documents as UTF-8. Those in `texts.skips` are already dropped.
        get_language: Returns the language of the document at an index, or "" if it is unknown.
        are_files: Whether each document is a file of a source tree, and not a record.
        records: The chat record of each document, by index, if the job keeps records.
    """

    def __init__(
        self,
        texts: TextBatch,
        get_language: Callable[[int], str],
        *,
        are_files: bool = False,
        records: Mapping[int, dict[str, Any]] | None = None,
    ) -> None:
        self.texts = texts
        self.get_language = get_language
        self.are_files = are_files
        self.records = records or {}

    @cached_property
    def spans(self) -> Int64s:
        """The start and end of each document in `texts.data`. A dropped one has an empty span."""
        spans = np.column_stack([self.texts.starts, self.texts.ends])
        spans[list(self.texts.skips)] = 0
        return spans

    @cached_property
    def sizes(self) -> Int64s:
        return self.spans[:, 1] - self.spans[:, 0]

    @cached_property
    def byte_counts(self) -> Int64s:
        """For each document, the number of bytes in each class of `kernels.METRICS`."""
        counts = np.empty((len(self.texts), len(kernels.METRICS)), np.int64)
        kernels.measure_documents(self.texts.data, self.spans, counts)
        return counts

    def find_keywords(self, keywords: kernels.KeywordTable, spans: Int64s | None = None) -> Int64s:
        """Return rows of (document index, offset in `texts.data`, keyword index), by document."""
        spans = self.spans if spans is None else spans
        matches = np.empty((_INITIAL_MATCH_CAPACITY, 3), np.int64)
        count = kernels.find_keywords(self.texts.data, spans, keywords, matches)
        if count > len(matches):
            matches = np.empty((count, 3), np.int64)
            kernels.find_keywords(self.texts.data, spans, keywords, matches)
        return matches[:count]

    def iter_heads(self, keywords: kernels.KeywordTable) -> Iterator[tuple[int, bytes]]:
        """Yield the index and first HEAD_BYTES of each document whose head contains a keyword."""
        starts, ends = self.spans.T
        heads = np.column_stack([starts, np.minimum(ends, starts + HEAD_BYTES)])
        for index in dict.fromkeys(self.find_keywords(keywords, heads)[:, 0].tolist()):
            yield index, self.texts.data[heads[index, 0] : heads[index, 1]].tobytes()


class OrderedState(Protocol):
    """The documents kept so far, numbered from 0, for a filter whose result depends on order."""

    count: int

    def find_matches(self, keys: UInt64s) -> dict[int, tuple[int, float]]:
        """For each row of `keys` that matches a kept document, return its number and similarity.

        Every other row is added immediately, so that a later row can match it.
        """

    def add(self, keys: UInt64s) -> None:
        """Add documents that an earlier call or run has already checked."""

    def truncate(self, count: int) -> None:
        """Remove all but the first `count` documents."""


class DocumentFilter:
    """One entry of `dataset.clean`. A subclass overrides only the checks that it needs.

    Every method but `create_ordered_state` can run on any thread or Dask worker, so an instance
    must be picklable and stateless. Each check returns one of `drop_reasons`, or "" to keep.

    Attributes:
        name: Its entry in `dataset.clean`.
        drop_reasons: The reasons that it records in left_out.jsonl.
        version: Increment it when the rules change, to invalidate saved counts and shards.
        is_default_for_data_files: Whether `clean: auto` applies it to records, as well as to trees.
        is_ordered: Whether it has `compute_keys` and `create_ordered_state`. A run can have one.
        git_attributes: The drop reason for each attribute that .gitattributes can set on a file.
        is_overridable: Whether a file that unsets such an attribute is exempt from `check_path`.
    """

    name: ClassVar[str]
    drop_reasons: ClassVar[tuple[str, ...]] = ()
    version: ClassVar[int] = 1
    is_default_for_data_files: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = False
    git_attributes: ClassVar[Mapping[str, str]] = {}
    is_overridable: ClassVar[bool] = True

    @classmethod
    def from_source(cls, source: Any) -> Self:
        """Create the filter with its settings from `source`, a `config.Source`."""
        return cls()

    @property
    def fingerprint(self) -> str:
        """Everything that affects its results: its version, and its settings."""
        return repr([self.name, self.version, sorted(vars(self).items())])

    def check_path(self, path: str, size: float) -> str:
        """Check a file of a tree without reading it. `path` is in lower case."""
        return ""

    def check_document(self, text: bytes, language: str) -> str:
        return ""

    def check_batch(self, batch: DocumentBatch) -> dict[int, str]:
        """Return the drop reasons by document index. Override it to vectorize `check_document`."""
        if type(self).check_document is DocumentFilter.check_document:
            return {}
        indices = (index for index in range(len(batch.texts)) if index not in batch.texts.skips)
        reasons = {i: self.check_document(batch.texts[i], batch.get_language(i)) for i in indices}
        return {index: reason for index, reason in reasons.items() if reason}

    def redact_batch(self, batch: DocumentBatch) -> tuple[dict[int, bytes], Redactions]:
        """Return the changed texts and redactions by index, and edit `batch.records` in place."""
        return {}, {}

    def compute_keys(self, batch: DocumentBatch) -> UInt64s:
        """Return a fixed-width row for each document, which is all that the ordered state sees."""
        raise NotImplementedError

    def create_ordered_state(self) -> OrderedState:
        """Return the state that all the sources of a run share. It stays in the driver process."""
        raise NotImplementedError
