"""Convert documents to training examples, and pack those into sequences.

A document is split into chunks only if it is longer than a sequence. Each chunk becomes either a
fill-in-the-middle (FIM) example or a plain example.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

import numpy as np

from codetok.encoding.encoder import Encoder, encode_flat
from codetok.encoding.ids import FlatIds
from codetok.errors import InputError
from codetok.fim.transform import FIM_MARKERS, FimTransform
from codetok.kernels.arrays import Int32s
from codetok.kernels.sequences import sum_token_sizes
from codetok.kernels.texts import TextBatch
from codetok.packing.bin_packing import IdSpan, PackingExample, count_span_ids, pack_best_fit
from codetok.packing.headers import FileHeader
from codetok.packing.index import PackSettings, PackTotals, get_record_layout
from codetok.packing.records import IdMatrix
from codetok.packing.tokenizer_info import PackedTokenizer
from codetok.tokenizer.audit import try_decode_utf8
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.special_tokens import Marker

_FIM_MARKER_COUNT = 4  # prefix, suffix, middle and end markers
# Encoding the three FIM segments separately takes a few more tokens than encoding them together.
_FIM_SLACK_TOKENS = 8
# A chunk stays plain if its FIM example is too long for this many sampled split points.
_MAX_FIM_ATTEMPTS = 4
_MAX_BACKTRACK_TOKENS = 16  # how far to search backwards for a character boundary
_CONTROL_ARRAY, _DOCUMENT_ARRAY = range(2)  # the first two array indices of an `IdSpan`


@dataclass(slots=True)
class _DocumentChunk:
    document_index: int
    start: int  # offset in the concatenated ids of all documents
    stop: int
    is_last: bool
    is_fim: bool
    fim_spans: Sequence[IdSpan] = ()  # the FIM example with its markers; empty for a plain chunk


class SequenceBuilder:
    """Builds packed sequences from documents. It is thread-safe."""

    def __init__(
        self, tokenizer: LoadedTokenizer, tokenizer_info: PackedTokenizer, settings: PackSettings
    ) -> None:
        self.encoder = Encoder(tokenizer, workers=1)
        self._fim = FimTransform(self.encoder, settings.spm_rate, settings.spm_layout)
        self._segment_encoder = self._fim.segment_encoder
        self._adds_prefix_space = self._segment_encoder is not self.encoder
        self._layout = get_record_layout(settings, tokenizer_info)
        self._pad_id = tokenizer_info.pad_id
        self._control_ids: list[int] = []
        boundary_ids = self._fim.boundary_ids
        self._bos_spans = [self._add_control_id(id_) for id_ in boundary_ids.start]
        self._eos_span = self._add_control_id(boundary_ids.end)
        self._marker_spans = {Marker.END: self._add_control_id(boundary_ids.end_of_middle)}
        if settings.fim_rate:
            self._require_markers(*FIM_MARKERS, alternative="pass --fim-rate 0")
            if not tokenizer.alphabet:
                raise InputError(
                    f"{tokenizer.name} is neither byte-level BPE nor BPE with byte fallback, so "
                    "splitting a text for FIM can change its whitespace. Pass --fim-rate 0."
                )
        if settings.repository:
            self._require_markers(Marker.REPOSITORY, Marker.FILE, alternative="omit --repository")
        self._is_character_start = [
            not token or (token[0] & 0xC0) != 0x80 for token in tokenizer.token_bytes
        ]

    def _add_control_id(self, id_: int) -> IdSpan:
        self._control_ids.append(id_)
        return _CONTROL_ARRAY, len(self._control_ids) - 1, len(self._control_ids)

    def _require_markers(self, *markers: Marker, alternative: str) -> None:
        fix = f"Add it with `codetok extend`, or {alternative}."
        for marker in markers:
            self._marker_spans[marker] = self._add_control_id(self._fim.get_marker_id(marker, fix))

    def pack_texts(
        self,
        texts: TextBatch,
        random: Random,
        fim_rate: float,
        headers: Sequence[FileHeader | None],
    ) -> tuple[IdMatrix, PackTotals]:
        """Pack `texts` into sequence records. `headers` is empty without `--repository`."""
        encoded = encode_flat(self._segment_encoder if headers else self.encoder, texts)
        arrays = [np.array(self._control_ids, np.int32), encoded.ids]
        header_spans = self._encode_headers(headers, arrays)
        reserved_lengths = [
            count_span_ids([*self._bos_spans, *repository_spans, *path_spans])
            for repository_spans, path_spans in header_spans
        ]
        reserved_lengths = reserved_lengths or [len(self._bos_spans)] * len(texts)
        chunks = list(self._iter_chunks(encoded, reserved_lengths, random, fim_rate))
        changed_count = 0
        if self.encoder.tokenizer.alphabet:
            may_have_prefix_space = self._adds_prefix_space and not headers
            fim_texts, changed_count = self._extract_fim_texts(
                chunks, encoded.ids, texts, may_have_prefix_space
            )
            self._apply_fim(fim_texts, reserved_lengths, arrays, random)
        examples = (
            self._build_repository_examples(chunks, headers, header_spans)
            if headers
            else [self._build_example(chunk, self._bos_spans) for chunk in chunks]
        )
        records, totals = self._pack_examples(examples, arrays, chunks, random)
        totals.documents = len(texts)
        totals.bytes = int((texts.ends - texts.starts).sum())
        totals.documents_changed = changed_count
        totals.documents_unnamed = sum(header is None for header in headers)
        return records, totals

    def pack_ids(self, encoded: FlatIds, random: Random) -> tuple[IdMatrix, PackTotals]:
        """Pack encoded conversations, with no FIM. The chat template has already added any BOS."""
        chunks = list(self._iter_chunks(encoded, [0] * len(encoded.lengths), random, 0))
        arrays = [np.array(self._control_ids, np.int32), encoded.ids]
        examples = [self._build_example(chunk, []) for chunk in chunks]
        records, totals = self._pack_examples(examples, arrays, chunks, random)
        totals.documents = len(encoded.lengths)
        return records, totals

    def _encode_spans(self, segments: list[str], arrays: list[Int32s]) -> Iterator[IdSpan]:
        """Encode segments that follow markers, append the ids to `arrays`, and return the spans."""
        contents = TextBatch.from_sequence([segment.encode() for segment in segments])
        ids, offsets = self._segment_encoder.encode_batch(contents)
        arrays.append(ids)
        return iter([(len(arrays) - 1, *span) for span in pairwise(offsets.tolist())])

    def _encode_headers(
        self, headers: Sequence[FileHeader | None], arrays: list[Int32s]
    ) -> list[tuple[list[IdSpan], list[IdSpan]]]:
        """Return each document's (repository header spans, file header spans)."""
        lines = [
            line
            for header in filter(None, headers)
            for line in (
                self._fim.format.format_repository_header(header.repository),
                self._fim.format.format_file_header(header.path),
            )
        ]
        spans = self._encode_spans([text for _, text in lines], arrays)
        encoded = ([self._marker_spans[marker], next(spans)] for marker, _ in lines)
        header_spans = [
            (next(encoded), next(encoded)) if header else ([], []) for header in headers
        ]
        for header, (repository_spans, path_spans) in zip(headers, header_spans, strict=True):
            if header and 2 * count_span_ids(repository_spans + path_spans) > self._layout.width:
                raise InputError(
                    f"The header of {header.repository}/{header.path} takes over half of a "
                    "sequence. Increase --seq-len, or omit --repository."
                )
        return header_spans

    def _iter_chunks(
        self, encoded: FlatIds, reserved_lengths: Sequence[int], random: Random, fim_rate: float
    ) -> Iterator[_DocumentChunk]:
        """Split each document into chunks that fit in a sequence.

        `reserved_lengths[i]` is the number of ids that document i needs in each sequence for BOS
        and its headers.
        """
        width = self._layout.width
        get_id = encoded.ids.item
        is_character_start = self._is_character_start
        fim_overhead = _FIM_MARKER_COUNT + min(_FIM_SLACK_TOKENS, width // 8)
        for document_index, (start, end) in enumerate(pairwise(encoded.offsets.tolist())):
            while start < end:
                is_fim = random.random() < fim_rate
                capacity = (
                    width - reserved_lengths[document_index] - (fim_overhead if is_fim else 0)
                )
                stop = end
                if end - start + (not is_fim) > capacity:
                    # Leave at least one token for the next chunk, so that EOS is never alone.
                    stop = min(start + capacity, end - 1)
                    if fim_rate and not is_character_start[get_id(stop)]:
                        candidates = range(stop, max(start, stop - _MAX_BACKTRACK_TOKENS), -1)
                        stop = next(
                            (index for index in candidates if is_character_start[get_id(index)]),
                            stop,
                        )
                is_fim = (
                    is_fim
                    and is_character_start[get_id(start)]
                    and (stop == end or is_character_start[get_id(stop)])
                )
                yield _DocumentChunk(document_index, start, stop, stop == end, is_fim)
                start = stop

    def _extract_fim_texts(
        self,
        chunks: list[_DocumentChunk],
        ids: Int32s,
        texts: TextBatch,
        may_have_prefix_space: bool,
    ) -> tuple[list[tuple[_DocumentChunk, str]], int]:
        """Return each FIM chunk's text, and the count of documents whose decoded size differs."""
        tokenizer = self.encoder.tokenizer
        chunk_offsets = np.array([0, *(chunk.stop for chunk in chunks)])
        sizes = np.empty(len(chunks), np.int64)
        sum_token_sizes.select_implementation(len(ids))(
            ids, tokenizer.token_sizes, chunk_offsets, sizes
        )
        document_indices = np.array([chunk.document_index for chunk in chunks], np.int64)
        decoded_sizes = np.bincount(document_indices, sizes, len(texts)).astype(np.int64)
        extra_bytes = decoded_sizes - (texts.ends - texts.starts)
        # The tokenizer added a prefix space to these documents.
        has_prefix_space = (extra_bytes > 0) & may_have_prefix_space
        is_changed = extra_bytes != has_prefix_space
        # Each chunk's end offset in `texts.data`, valid if its document decodes losslessly.
        stops = np.cumsum(sizes) + (texts.ends - np.cumsum(decoded_sizes))[document_indices]
        starts = np.maximum(stops - sizes, texts.starts[document_indices])
        fim_texts = []
        for index, chunk in enumerate(chunks):
            if not chunk.is_fim:
                continue
            content = texts.data[starts[index] : stops[index]].tobytes()
            if is_changed[chunk.document_index]:
                content = b"".join(tokenizer.token_bytes[i] for i in ids[chunk.start : chunk.stop])
                is_first = not (index and document_indices[index - 1] == chunk.document_index)
                if (
                    may_have_prefix_space
                    and is_first
                    and not texts[chunk.document_index].startswith(b" ")
                ):
                    content = content.removeprefix(b" ")
            text = try_decode_utf8(content)
            if text:
                fim_texts.append((chunk, text))
        return fim_texts, int(is_changed.sum())

    def _apply_fim(
        self,
        pending: list[tuple[_DocumentChunk, str]],
        reserved_lengths: Sequence[int],
        arrays: list[Int32s],
        random: Random,
    ) -> None:
        """Set each chunk's `fim_spans`, resampling the split points if the example is too long."""
        fim = self._fim
        markers = self._marker_spans
        for _ in range(_MAX_FIM_ATTEMPTS):
            if not pending:
                return
            arrangements = [
                fim.format.arrange(fim.sampler.sample(text, random), fim.sample_layout(random))
                for _, text in pending
            ]
            segments = [
                segment
                for arrangement in arrangements
                for segment in arrangement
                if isinstance(segment, str)
            ]
            encoded_spans = self._encode_spans(segments, arrays)
            for (chunk, _), arrangement in zip(pending, arrangements, strict=True):
                spans = [
                    next(encoded_spans) if isinstance(segment, str) else markers[segment]
                    for segment in arrangement
                ]
                if (
                    count_span_ids(spans) + reserved_lengths[chunk.document_index]
                    <= self._layout.width
                ):
                    chunk.fim_spans = spans
            pending = [(chunk, text) for chunk, text in pending if not chunk.fim_spans]

    def _build_example(self, chunk: _DocumentChunk, prefix_spans: list[IdSpan]) -> PackingExample:
        """Build an example. A non-final, non-FIM chunk gets no EOS, so it fills its sequence."""
        if chunk.fim_spans:
            spans = [*prefix_spans, *chunk.fim_spans]
        elif chunk.is_last:
            spans = [*prefix_spans, (_DOCUMENT_ARRAY, chunk.start, chunk.stop), self._eos_span]
        else:
            return PackingExample(
                self._layout.width, [*prefix_spans, (_DOCUMENT_ARRAY, chunk.start, chunk.stop)]
            )
        return PackingExample(count_span_ids(spans), spans)

    def _build_repository_examples(
        self,
        chunks: list[_DocumentChunk],
        headers: Sequence[FileHeader | None],
        header_spans: list[tuple[list[IdSpan], list[IdSpan]]],
    ) -> list[PackingExample]:
        """Concatenate a repository's adjacent files while they fit. A FIM chunk ends an example."""
        examples: list[PackingExample] = []
        open_repository = (
            None  # the last example's repository, if another file can be appended to it
        )
        for chunk in chunks:
            header = headers[chunk.document_index]
            repository = header and header.repository
            repository_spans, path_spans = header_spans[chunk.document_index]
            file_example = self._build_example(chunk, path_spans)
            merged_size = (
                examples[-1].size - 1 + file_example.size
                if repository and repository == open_repository
                else None
            )
            if merged_size and merged_size <= self._layout.width:
                # Remove the EOS between the two files.
                examples[-1] = PackingExample(
                    merged_size, examples[-1].spans[:-1] + file_example.spans
                )
            else:
                examples.append(
                    self._build_example(chunk, [*self._bos_spans, *repository_spans, *path_spans])
                )
            open_repository = repository if chunk.is_last and not chunk.fim_spans else None
        return examples

    def _pack_examples(
        self,
        examples: list[PackingExample],
        arrays: list[Int32s],
        chunks: list[_DocumentChunk],
        random: Random,
    ) -> tuple[IdMatrix, PackTotals]:
        records, token_count = pack_best_fit(examples, arrays, self._layout, self._pad_id, random)
        return records, PackTotals(
            rows=len(records),
            tokens=token_count,
            padding=len(records) * self._layout.width - token_count,
            documents_cut=len({chunk.document_index for chunk in chunks if not chunk.is_last}),
            fim_examples=sum(bool(chunk.fim_spans) for chunk in chunks),
        )
