"""Opening a source: listing its files, checking its fields and planning its blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from codetok.artefact.lineage import Lineage, SourceLineage
from codetok.common.progress import ProgressUpdate
from codetok.config import Source
from codetok.corpus.blocks import Block, LineRange, translate_read_errors
from codetok.corpus.discovery.hub_dataset import StreamedSplit
from codetok.corpus.discovery.locate import detect_json_layouts, list_files
from codetok.corpus.lineage.files import select_evaluation_files, select_training_files
from codetok.corpus.lineage.matching import LineageMatcher
from codetok.corpus.lineage.settings import inherit_settings
from codetok.corpus.readers import csv
from codetok.corpus.readers.json import TAIL_BYTES
from codetok.corpus.rows import FieldSelection, RowChunk, SizeLimit, match_field_name
from codetok.corpus.sampling import can_seek, compute_block_bytes, is_sampled, plan_blocks
from codetok.corpus.stats import FileListing, ReadStats
from codetok.corpus.storage.datafile import HEAD_BYTES, DataFile
from codetok.errors import InputError, format_suggestion
from codetok.hub import Hub
lazy from codetok.corpus.readers.arrow import read_column_names

_FIELD_DETECTION_ROWS = 200


@dataclass
class Corpus:
    """A source with its file listing and the fields to read."""

    source: Source
    listing: FileListing
    fields: FieldSelection
    lineage_record: SourceLineage | None = None  # None unless it is read for training

    @property
    def is_tree(self) -> bool:
        return self.listing.files[0].format == "tree"

    @cached_property
    def files(self) -> list[DataFile]:
        return detect_json_layouts(self.listing.files)

    @cached_property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self.listing.files)

    @property
    def drops_duplicates(self) -> bool:
        return self.fields.filters.ordered_filter is not None

    @property
    def is_remote(self) -> bool:
        return self.listing.files[0].is_remote

    @cached_property
    def can_seek(self) -> bool:
        """Whether every block is small and can be read without the blocks before it."""
        return self.is_tree or all(map(can_seek, self.files))

    @property
    def is_read_in_order(self) -> bool:
        """Whether blocks are consumed in order.

        The end of a sample depends on all preceding rows. Without a limit, streamed files are read
        concurrently.
        """
        return self.can_seek or self.source.is_limited

    @property
    def needs_presampling(self) -> bool:
        """Whether the sample needs a pre-pass.

        Small blocks can be sampled directly without bias, and `datasets` shuffles its own streams.
        """
        return is_sampled(self.source) and not self.can_seek and self.files[0].format != "datasets"

    def iter_blocks(self) -> Iterator[Block]:
        if self.files[0].format == "datasets":
            return iter([StreamedSplit(self.files[0], self.source)])
        return plan_blocks(self.files, self.source)

    def estimate_progress(self, stage: str, stats: ReadStats) -> ProgressUpdate:
        """Return the text bytes read, and a total extrapolated from the nearest limit."""
        fraction = max(
            stats.stored_bytes / (self.stored_bytes or float("inf")),
            stats.rows / (self.source.max_samples or float("inf")),
            stats.text_bytes / (self.source.max_bytes or float("inf")),
        )
        total = round(stats.text_bytes / min(fraction, 1)) if fraction else None
        return ProgressUpdate(stage, stats.text_bytes, total)

    def _load_first_file(self) -> DataFile:
        """Return the first non-empty file. Fetch and cache its head if it is a remote data file."""
        files = self.listing.files
        index = next((index for index, file in enumerate(files) if file.size), 0)
        if files[index].is_remote and not self.is_tree:
            files[index] = files[index].with_head()
        return files[index]

    def _read_head_rows(self, fields: FieldSelection) -> RowChunk | None:
        """Parse the cached head of a remote JSONL file. Return None for any other file."""
        [file] = detect_json_layouts([self._load_first_file()])
        if not (file.is_remote and can_seek(file)):
            return None
        return next(LineRange(file, 0, min(file.size, HEAD_BYTES - TAIL_BYTES)).read(fields))

    def read_field_names(self) -> list[str]:
        """Return the field names of the first rows."""
        file = self._load_first_file()
        if file.format == "parquet":
            with translate_read_errors(file):
                return read_column_names(file)
        if file.format == "tree":
            return []
        if file.format == "csv":
            with translate_read_errors(file):
                return csv.read_column_names(file, self.fields)
        head_rows = self._read_head_rows(FieldSelection())
        if head_rows:
            names = _collect_field_names([head_rows])
            if names and all(match_field_name(name, names) for name in self.fields.columns or ()):
                return names
        head_source = self.source.model_copy(
            update={"shuffle": False, "max_samples": None, "max_bytes": 1 << 24}
        )
        blocks = replace(
            self, source=head_source, listing=FileListing([file]), fields=FieldSelection()
        ).iter_blocks()
        return _collect_field_names(
            rows for block in islice(blocks, 4) for rows in block.read(FieldSelection())
        )

    def estimate_download_bytes(self) -> int | None:
        """Estimate the bytes to download, or return None if the first rows give no estimate."""
        source = self.source
        remote_bytes = sum(file.size for file in self.listing.files if file.is_remote)
        if not source.is_limited:
            return remote_bytes or None
        stats = ReadStats()
        stats.count_rows(self._read_head_rows(replace(self.fields, use_kernel=False)) or RowChunk())
        if not stats.rows:
            return None
        head = self._load_first_file().head
        row_bytes = (head.rfind(b"\n") + 1 or len(head)) / max(head.count(b"\n"), 1)
        row_count = min(
            source.max_samples or float("inf"),
            (source.max_bytes or float("inf")) * stats.rows / stats.text_bytes,
        )
        # Each range is read slightly past its end, and some prefetched ranges are never used.
        block_bytes = compute_block_bytes(self.files, source)
        block_count = min(
            row_count * row_bytes / block_bytes + source.connections, remote_bytes / block_bytes
        )
        return round(min(block_count * (block_bytes + min(TAIL_BYTES, block_bytes)), remote_bytes))

    def check_fields(self) -> None:
        """Raise `InputError` if the source lacks a configured field, so that a job fails early."""
        source = self.source
        self._load_first_file()  # This fails if the source can be listed but not downloaded.
        names = self.read_field_names() if self.fields.columns else []
        config_keys_by_field = dict.fromkeys(source.text_fields, "text_field") | {
            source.holdout_by: "holdout_by"
        }
        is_chat = not {"messages", "conversations"}.isdisjoint(names)
        chat_hint = ", or set dataset.kind to chat" if is_chat else ""
        for name, key in config_keys_by_field.items():
            if name and names and not match_field_name(name, names):
                raise InputError(
                    f"{source.label} has no field '{name}'.{format_suggestion(name, names)} "
                    f"Its fields are: {', '.join(names[:50])}. "
                    f"Set dataset.{key} to one of them{chat_hint}."
                )


def _collect_field_names(chunks: Iterable[RowChunk]) -> list[str]:
    values = islice((value for rows in chunks for value in rows.values), _FIELD_DETECTION_ROWS)
    return list(
        dict.fromkeys(name for value in values if isinstance(value, dict) for name in value)
    )


def find_corpus(
    source: Source,
    hub: Hub | None = None,
    *,
    as_records: bool = False,
    use_kernel: bool = False,
    size_limit: SizeLimit | None = None,
    for_training: bool = False,
    lineage: Lineage | None = None,
) -> Corpus:
    """List the files of `source`, without reading their rows.

    With `for_training`, the source is filtered and split, and `lineage` supplies settings,
    exclusions and the hold-out. Otherwise only the exclusions of `lineage` apply.
    """
    matcher = LineageMatcher(lineage or Lineage(), source) if for_training else None
    source = (
        inherit_settings(source, matcher) if matcher else source.model_copy(update={"clean": False})
    )
    hub = hub or Hub()
    is_chat = source.kind == "chat"
    listing = list_files(source, hub, needs_records=as_records or is_chat)
    text_fields = None if is_chat else source.text_fields
    notebook_cells = source.notebooks == "cells"
    fields = FieldSelection(
        text_fields, source.holdout_by, is_chat, use_kernel, notebook_cells, size_limit
    )
    fields = replace(
        fields, filters=source.create_filters(is_tree=listing.files[0].format == "tree")
    )
    corpus = Corpus(source, listing, FieldSelection() if as_records else fields)
    if corpus.is_tree and (as_records or is_chat):
        raise InputError(
            f"{source.label} contains no records: expected .jsonl, .json, .parquet, .arrow or "
            ".csv files. Rename them, or set the source's `format`."
        )
    if corpus.is_tree and source.holdout_by not in (None, "folder"):
        raise InputError(f"{source.label} is a source tree, so holdout_by can only be `folder`.")
    if matcher:
        select_training_files(listing, source, matcher)
        corpus.lineage_record = matcher.current
        if corpus.is_tree and source.holdout:
            hashes = frozenset(matcher.lineage.held_out_hashes)
            corpus.fields = replace(corpus.fields, held_out_hashes=hashes)
    elif lineage:
        select_evaluation_files(listing, source, lineage)
    return corpus


def read_field_names(source: Source, hub: Hub | None = None) -> list[str]:
    """Return the field names of the first rows of `source`, or [] for a tree or plain text."""
    hub = hub or Hub()
    listing = list_files(source, hub, needs_records=False)
    return Corpus(source, listing, FieldSelection(source.text_fields)).read_field_names()
