"""Format cleaning statistics for the terminal."""

from collections.abc import Iterator

from codetok.artefact.manifest import CleaningStats
from codetok.common.text import format_bytes, format_count
from codetok.filters.registry import find_filter

_DROP_WARNING_FRACTION = 0.8


def format_filter_summary(cleaning: CleaningStats) -> Iterator[str]:
    kept = format_bytes(cleaning.kept.bytes)
    if not cleaning.left_out:
        yield f"Cleaning kept all {kept}."
    else:
        dropped = f"{format_bytes(cleaning.dropped_bytes)} ({cleaning.dropped_fraction:.0%})"
        reasons = (
            f"{reason} {totals.documents:,} ({format_bytes(totals.bytes)})"
            for reason, totals in cleaning.left_out.items()
        )
        yield f"Cleaning kept {kept} and dropped {dropped}: {', '.join(reasons)}."
    if cleaning.folders:
        directories = (f"{name} {format_bytes(size)}" for name, size in cleaning.folders.items())
        yield f"Directories with the most dropped bytes: {', '.join(directories)}."
    if cleaning.redactions:
        documents = format_count(cleaning.redacted_documents, "document")
        yield f"Redacted {format_count(cleaning.redactions, 'secret')} in {documents}."


def format_drop_warning(name: str, cleaning: CleaningStats | None) -> str | None:
    """Return a warning if cleaning dropped nearly all of the source `name`, or None."""
    if not cleaning or cleaning.dropped_fraction < _DROP_WARNING_FRACTION:
        return None
    reason, totals = next(iter(cleaning.left_out.items()))
    document_filter = find_filter(reason)
    assert document_filter, f"{reason} is missing from its filter's drop_reasons."
    other_rules = ", ".join(rule for rule in cleaning.rules if rule != document_filter.name)
    fix = (
        f"`--set 'dataset.clean=[{other_rules}]'`" if other_rules else "`--set dataset.clean=false`"
    )
    if not document_filter.is_ordered:
        fix += ", or list the files in dataset.include"
    return (
        f"Cleaning dropped {cleaning.dropped_fraction:.0%} of {name}. The main reason is "
        f"'{reason}', with {format_bytes(totals.bytes)}. To keep those documents, pass {fix}."
    )
