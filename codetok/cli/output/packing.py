"""Terminal summary of `codetok pack`."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from codetok.cli.output.run import format_cleaning_details, format_holdout_groups
from codetok.common.text import format_bytes, format_count
from codetok.packing.index import SPLITS, Packed, PackedSource


def format_packing_summary(packed: Packed, directory: Path) -> Iterator[str]:
    for source in packed.sources:
        yield from _format_source_lines(source, in_mixture=len(packed.sources) > 1)
    settings = packed.settings
    storage_format = f"{settings.format}, {packed.dtype}"
    yield f"Saved in {directory}, as rows of {settings.width:,} ids ({storage_format}):"
    for split in SPLITS:
        shards = [shard for shard in packed.shards if shard.split == split]
        rows = sum(shard.rows for shard in shards)
        size = f"{format_count(rows, 'row')} ({format_count(rows * settings.width, 'id')})"
        if shards:
            yield f"  {split}: {size} in {format_count(len(shards), 'shard')}"
        else:
            yield f"  {split}: none, as no document was held out. Increase dataset.holdout."
    yield f"To view the sequences and loss masks: codetok viz --rows {shlex.quote(str(directory))}"
    yield ""
    yield from format_trainer_settings(packed, directory)


def format_trainer_settings(packed: Packed, directory: Path) -> list[str]:
    """Return the special ids, a header, and then the indented lines to copy into the trainer."""
    tokenizer, settings = packed.tokenizer, packed.settings
    header, *lines = settings.shard_format.format_trainer_settings(
        directory, tokenizer, settings.seq_len
    )
    ids = f"Examples end with id {tokenizer.eos_id}, and padding is id {tokenizer.pad_id}."
    if tokenizer.start_ids:
        ids += f" Each starts with id {', '.join(map(str, tokenizer.start_ids))}."
    ids += f" Set the model's eos_token_id={tokenizer.stop_ids or tokenizer.eos_id}."
    return [ids, header, *(f"  {line}" for line in lines)]


def _format_source_lines(source: PackedSource, in_mixture: bool) -> Iterator[str]:
    train = source.train
    held_out = source.validation
    yield (
        f"Packed {format_count(train.documents, 'document')} of {source.name} "
        f"({format_bytes(train.bytes)}) as {format_count(train.tokens, 'token')}."
    )
    padding = train.padding / max(train.padding + train.tokens, 1)
    yield (
        f"  Split into chunks: {format_count(train.documents_cut, 'document')}. "
        f"FIM examples: {train.fim_examples:,}. Padding: {padding:.1%}."
    )
    if held_out.documents:
        size = format_bytes(held_out.bytes)
        groups = format_holdout_groups(source.groups_held_out)
        documents = format_count(held_out.documents, "document")
        yield f"  Held out for validation: {documents} ({size}){groups}"
    yield from format_cleaning_details(source.cleaning)
    if source.skipped:
        yield f"  Skipped: {', '.join(f'{reason} {n:,}' for reason, n in source.skipped.items())}"
    if in_mixture:
        yield f"  Passes: {source.passes:,.2f}, for {source.share:.1%} of the mixture"
