"""Document filters, which drop or redact documents before training.

To add one, subclass `DocumentFilter` in a new file, and list it in `registry.FILTERS`.
"""

from codetok.filters.base import DocumentBatch, DocumentFilter

__all__ = ["DocumentBatch", "DocumentFilter"]
