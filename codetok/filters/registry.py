"""The filters that `dataset.clean` can name, and a selection of them for one source."""

from collections.abc import Iterator
from dataclasses import dataclass

from codetok.filters.base import DocumentFilter
from codetok.filters.data import DataFilter
from codetok.filters.duplicates import DuplicateFilter
from codetok.filters.generated import GeneratedFilter
from codetok.filters.secrets.filter import SecretFilter

# When several filters drop a document, the first one gives the reason.
FILTERS: dict[str, type[DocumentFilter]] = {
    filter_type.name: filter_type
    for filter_type in (SecretFilter, GeneratedFilter, DataFilter, DuplicateFilter)
}


def find_filter(drop_reason: str) -> type[DocumentFilter] | None:
    return next(
        (
            filter_type
            for filter_type in FILTERS.values()
            if drop_reason in filter_type.drop_reasons
        ),
        None,
    )


@dataclass(frozen=True)
class FilterChain:
    """The filters of one source, in registry order. It is falsy if there are none."""

    filters: tuple[DocumentFilter, ...] = ()

    def __iter__(self) -> Iterator[DocumentFilter]:
        return iter(self.filters)

    def __bool__(self) -> bool:
        return bool(self.filters)

    @property
    def names(self) -> list[str]:
        return sorted(document_filter.name for document_filter in self.filters)

    @property
    def ordered_filter(self) -> DocumentFilter | None:
        ordered = [
            document_filter for document_filter in self.filters if document_filter.is_ordered
        ]
        assert len(ordered) <= 1, "The journal stores the keys of one ordered filter."
        return ordered[0] if ordered else None

    @property
    def git_attributes(self) -> dict[str, str]:
        return {
            name: reason
            for document_filter in self
            for name, reason in document_filter.git_attributes.items()
        }

    def check_path(self, path: str, size: float) -> str:
        """Return the first reason to drop a file of this path and size, or "" to keep it."""
        path = path.lower()
        for document_filter in self.filters:
            if reason := document_filter.check_path(path, size):
                return reason
        return ""
