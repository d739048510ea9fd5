"""The packing task: convert documents to sequences, identically on any thread or worker.

A task's documents and its seed are independent of the worker count.
"""

from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
import numpy as np

from codetok.chat.encoder import ChatEncoder
from codetok.chat.reader import ARROW_FORMATS
from codetok.common.files import compute_xxh3, replace_atomically
from codetok.corpus.rows import RowChunk
from codetok.corpus.stats import SkipStats
from codetok.encoding.ids import FlatIds
from codetok.engine.plan import ReadPosition
from codetok.engine.runner import TaskDocuments
from codetok.engine.streams import SourceRow
from codetok.kernels.arrays import compute_offsets
from codetok.kernels.texts import TextBatch
from codetok.messages.schemas.detection import SchemaReader
from codetok.messages.schemas.examples import Chat, Example
from codetok.messages.schemas.turns import InvalidRowError
from codetok.packing.chunking import SequenceBuilder
from codetok.packing.directory import check_directory_is_shared
from codetok.packing.headers import FileHeader, build_file_headers
from codetok.packing.index import PackSettings, PackTotals
from codetok.packing.records import IdMatrix
from codetok.packing.tokenizer_info import PackedTokenizer
from codetok.tokenizer.loaded import LoadedTokenizer


class PartTotals(msgspec.Struct):
    train: PackTotals = msgspec.field(default_factory=PackTotals)
    validation: PackTotals = msgspec.field(default_factory=PackTotals)
    # conversations that could not be rendered
    not_rendered: SkipStats = msgspec.field(default_factory=SkipStats)
    # content dropped from rendered conversations
    dropped: SkipStats = msgspec.field(default_factory=SkipStats)
    warnings: list[str] = []


class PartResult(NamedTuple):
    totals: PartTotals
    # The (train, validation) records, if the task could not write them itself.
    unsaved_records: tuple[IdMatrix, IdMatrix] | None
    checksum: str = ""  # of the part file, if the task wrote it


class PackTaskOptions(NamedTuple):
    """The options that all packing tasks of a source share."""

    # Contains no credentials, unlike the source's path, so it is safe to send to workers.
    source_label: str
    is_chat: bool
    roots: list[Path]  # the source's local files and directories
    has_headers: bool
    seed: str
    directory: Path | None  # the part directory; None if workers cannot write to it


def get_part_path(directory: Path, start: ReadPosition) -> Path:
    return directory / f"{start.block}-{start.row}.rows"


def save_part(path: Path, split_records: tuple[IdMatrix, IdMatrix]) -> str:
    """Write a part and return its checksum. The driver syncs it, so that no worker blocks."""
    with replace_atomically(path, sync=False) as temp_path, temp_path.open("wb") as file:
        for records in split_records:
            records.tofile(file)
    return compute_xxh3(path)


def make_packer(
    tokenizer: LoadedTokenizer, tokenizer_info: PackedTokenizer, settings: PackSettings
) -> tuple[None, Packer]:
    return None, Packer(tokenizer, tokenizer_info, settings)


class Packer:
    """Runs packing tasks. Threads share one instance, and each cluster worker has its own."""

    def __init__(
        self, tokenizer: LoadedTokenizer, tokenizer_info: PackedTokenizer, settings: PackSettings
    ) -> None:
        self._builder = SequenceBuilder(tokenizer, tokenizer_info, settings)
        self._settings = settings
        self._eos_id = tokenizer_info.eos_id

    def run(self, options: PackTaskOptions, documents: TaskDocuments) -> tuple[PartResult, None]:
        start = documents.start
        random = Random(f"{options.seed} {start.block} {start.row}")
        totals = PartTotals()
        if options.is_chat:
            train, totals.train = self._pack_conversations(documents.training, random, totals)
            held_out, totals.validation = self._pack_conversations(
                documents.held_out, random, totals
            )
        else:
            pack_texts = self._builder.pack_texts
            texts, headers = self._sort_by_header(documents.training, options)
            train, totals.train = pack_texts(texts, random, self._settings.fim_rate, headers)
            # Validation has no FIM or headers, so that bits per byte is comparable across
            # tokenizers and settings.
            held_out_texts = TextBatch.concatenate([rows.values for rows in documents.held_out])
            held_out, totals.validation = pack_texts(held_out_texts, random, 0, ())
        if options.directory is None:
            return PartResult(totals, (train, held_out)), None
        check_directory_is_shared(options.directory.parent)
        checksum = save_part(get_part_path(options.directory, start), (train, held_out))
        return PartResult(totals, None, checksum), None

    def _sort_by_header(
        self, chunks: list[RowChunk], options: PackTaskOptions
    ) -> tuple[TextBatch, list[FileHeader | None]]:
        texts = TextBatch.concatenate([rows.values for rows in chunks])
        if not options.has_headers:
            return texts, []
        roots = options.roots
        headers = [
            header
            for rows in chunks
            for header in build_file_headers(rows, roots, options.source_label)
        ]
        order = sorted(range(len(texts)), key=lambda index: headers[index] or ())
        return texts.take(order), [headers[index] for index in order]

    def _pack_conversations(
        self, chunks: list[RowChunk], random: Random, part_totals: PartTotals
    ) -> tuple[IdMatrix, PackTotals]:
        schema_reader = SchemaReader()
        encoder = ChatEncoder(self._builder.encoder, None)
        sizes = {}

        def iter_examples() -> Iterator[tuple[SourceRow, Example]]:
            for rows in chunks:
                for text, location in zip(rows.values, rows.locations, strict=True):
                    sizes[location] = len(text)
                    value = rows.records[location.number]
                    try:
                        example = schema_reader.read(
                            value, is_padded=location.file.format in ARROW_FORMATS
                        )
                    except InvalidRowError as error:
                        part_totals.not_rendered.record(location, str(error))
                    else:
                        yield SourceRow(location, value), _to_chat(example)

        conversations = []
        text_bytes = 0
        for chunk in encoder.encode_in_chunks(iter_examples(), part_totals.not_rendered):
            for index, row in enumerate(chunk.rows):
                if row.content_loss_error:
                    part_totals.not_rendered.record(row.location, row.content_loss_error)
                    continue
                ids = chunk.tokens[index]
                # `pack_ids` appends the EOS.
                conversations.append(ids[:-1] if len(ids) and ids[-1] == self._eos_id else ids)
                text_bytes += sizes[row.location]
                part_totals.dropped.record(row.location, *row.dropped)
        flat_ids = np.concatenate([np.empty(0, np.int32), *conversations])
        records, totals = self._builder.pack_ids(
            FlatIds(flat_ids, compute_offsets(conversations)), random
        )
        totals.bytes = text_bytes
        part_totals.warnings += encoder.warnings
        return records, totals


def _to_chat(example: Example) -> Chat:
    """Convert `example` to a chat. A preference becomes its prompt and its chosen response."""
    if isinstance(example, Chat):
        return example
    response = example.responses.get("chosen") or next(iter(example.responses.values()))
    return Chat(
        example.prompt + response, tools=example.tools, template_kwargs=example.template_kwargs
    )
