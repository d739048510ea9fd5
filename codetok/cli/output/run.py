"""Terminal summary of a run: its sources, its output and the next step."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from codetok.artefact.manifest import DROP_LOG_FILE, CleaningStats, Manifest, SourceRecord
from codetok.common.text import format_bytes, format_count
from codetok.engine.filter_summary import format_filter_summary

_MAX_LISTED_EXTENSIONS = 8
_MAX_LISTED_GROUPS = 8


def format_run_summary(manifest: Manifest) -> Iterator[str]:
    for source in [] if manifest.learned_by else manifest.sources:
        first, *details = _format_source_summary(source, in_mixture=len(manifest.sources) > 1)
        yield first
        yield from [] if manifest.demonstration else details  # The manifest records them.
    superwords = (
        f", {format_count(manifest.superwords, 'superword')}" if manifest.superwords else ""
    )
    seconds = sum(manifest.timings.values())
    yield (
        f"Created {format_count(manifest.vocab_size, 'token')} "
        f"({manifest.splitter} pre-tokenizer{superwords}) in {seconds:.1f} s."
    )


def _format_source_summary(source: SourceRecord, in_mixture: bool) -> Iterator[str]:
    size = format_bytes(source.bytes_read + source.bytes_reused)
    reused = (
        f", {format_bytes(source.bytes_reused)} from saved counts" if source.bytes_reused else ""
    )
    yield f"Read {format_count(source.rows_read, 'document')} of {source.name} ({size}{reused})."
    if source.by_extension:
        listed_extensions = list(source.by_extension.items())[:_MAX_LISTED_EXTENSIONS]
        parts = [
            f"{name} {n['files']:,} ({format_bytes(n['bytes'])})" for name, n in listed_extensions
        ]
        unlisted_count = len(source.by_extension) - len(listed_extensions)
        suffix = f", and {unlisted_count} more" if unlisted_count else ""
        yield f"  By extension: {', '.join(parts)}{suffix}"
    if source.skipped:
        yield f"  Skipped: {', '.join(f'{reason} {n:,}' for reason, n in source.skipped.items())}"
    yield from format_cleaning_details(source.cleaning)
    if source.rows_held_out:
        documents = format_count(source.rows_held_out, "document")
        size = format_bytes(source.bytes_held_out)
        yield f"  Held out: {documents} ({size}){format_holdout_groups(source.groups_held_out)}"
    if in_mixture:
        requested = f" ({source.weight:.1%} requested)" if source.weight else ""
        yield f"  Fraction of the mixture: {source.share:.1%}{requested}"


def format_cleaning_details(cleaning: CleaningStats | None) -> Iterator[str]:
    if cleaning:
        yield from (f"  {line}" for line in format_filter_summary(cleaning))
        if cleaning.left_out or cleaning.redactions:
            yield f"  {DROP_LOG_FILE} lists each one."


def format_holdout_groups(groups: list[str]) -> str:
    suffix = " and more" if len(groups) > _MAX_LISTED_GROUPS else ""
    return f", from {', '.join(groups[:_MAX_LISTED_GROUPS])}{suffix}" if groups else ""


def format_saved_files(directory: Path) -> str:
    names = sorted(
        path.name for path in directory.iterdir() if path.is_file() and path.name[0] != "."
    )
    return f"Saved in {directory}: {', '.join(names)}"


def format_next_steps(directory: Path, manifest: Manifest) -> Iterator[str]:
    yield format_saved_files(directory)
    yield manifest.note or f"Next: codetok eval {shlex.quote(str(directory))}"
