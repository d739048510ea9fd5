"""Terminal summary of `codetok adapt`."""

import shlex
from collections.abc import Iterator

from codetok.cli.output.verification import format_status_lines
from codetok.common.text import format_count
from codetok.jobs.adapt import Adapted
from codetok.tokenizer.formatting import format_quoted_list


def format_adaptation_summary(result: Adapted) -> Iterator[str]:
    yield f"{', '.join(result.tensors)}: {result.rows_before:,} rows before, {result.rows:,} after."
    padding = f", {result.padding_rows:,} of padding" if result.padding_rows else ""
    yield (
        f"  {result.rows_kept:,} kept, {result.rows_made:,} initialised, "
        f"{result.rows_dropped:,} dropped{padding}."
    )
    yield from (
        f"  {new_token} reuses the embedding row of {old_token}."
        for new_token, old_token in result.matched_by_role.items()
    )
    yield from result.config_changes
    if result.files_left_out:
        yield f"Not copied: {format_quoted_list(result.files_left_out)}."
    yield f"Saved in {result.folder}."
    if result.rows_made:
        undecomposable_count = result.rows_without_parts
        yield (
            "Train the model before you use it: it has "
            f"{format_count(result.rows_made, 'new row')}, "
            "each initialised to the mean of its sub-token embeddings"
            + (
                f", or of all rows for the {undecomposable_count:,} with no sub-tokens."
                if undecomposable_count
                else "."
            )
        )
    if result.verification.verdict == "FAILED":
        yield f"For the full diagnostics, run: codetok verify {shlex.quote(str(result.folder))}"
    yield ""
    yield from format_status_lines(result.verification)
