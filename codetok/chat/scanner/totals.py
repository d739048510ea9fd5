"""Accumulating statistics over encoded chunks. Token ids are not retained."""

from array import array
from collections import Counter

import numpy as np

from codetok.chat.encoder import EncodedChunk, RenderedRow
from codetok.chat.scanner.pairs import PairAccumulator
from codetok.chat.scanner.result import BoundaryMergeStats, LongestRow
from codetok.chat.truncation import LengthLimits
from codetok.corpus.stats import SkipStats
from codetok.encoding.encoder import Encoder
from codetok.messages.schemas.examples import Chat
from codetok.messages.templates.sentinels import RenderedText

_PREVIEW_HEAD_LENGTH, _PREVIEW_TAIL_LENGTH = 500, 100


class ScanAccumulator:
    def __init__(self, encoder: Encoder, limits: LengthLimits) -> None:
        self.pairs = PairAccumulator(encoder, limits)
        self.lengths = array("i")
        self.tokens_by_role: Counter[str] = Counter()
        self.notes = SkipStats()
        self.dropped = SkipStats()
        self.boundary_merges = BoundaryMergeStats()
        self.literal_row_count = 0
        self.is_chat = True
        self._longest: tuple[int, RenderedRow, list[RenderedText]] | None = None

    def add(self, chunk: EncodedChunk) -> None:
        lengths = chunk.tokens.lengths.tolist()
        first_part = 0
        # The parts that count towards the rows' lengths, with their character offsets.
        counted_parts: list[tuple[int, RenderedText]] = []
        for row in chunk.rows:
            indices = [first_part]
            if not isinstance(row.example, Chat):
                self.is_chat = False
                response_indices = range(first_part + 1, first_part + len(row.parts))
                self.pairs.add(row.example, chunk, first_part, row.parts[0])
                indices.append(max(response_indices, key=lengths.__getitem__))
                self.boundary_merges.replies += len(response_indices)
            parts = [row.parts[index - first_part] for index in indices]
            counted_parts += [
                (chunk.part_offsets[index], row.parts[index - first_part]) for index in indices
            ]
            self._add_row(row, parts, sum(lengths[index] for index in indices))
            first_part += len(row.parts)
        self._add_roles(chunk, counted_parts)
        self._add_boundaries(chunk, counted_parts)

    def _add_row(self, row: RenderedRow, parts: list[RenderedText], length: int) -> None:
        self.lengths.append(length)
        if self._longest is None or length > self._longest[0]:
            self._longest = (length, row, parts)
        self.literal_row_count += any(part.literal_offsets for part in row.parts)
        self.notes.record(row.location, *row.example.notes)
        error = parts[0].loss_mask_error
        if error:
            self.notes.record(row.location, f"batches would skip it: {error}")
        self.dropped.record(row.location, *row.dropped)

    def _add_roles(self, chunk: EncodedChunk, parts: list[tuple[int, RenderedText]]) -> None:
        """Count tokens by role. A token that spans content and template text counts as content."""
        starts = [offset + span.start for offset, part in parts for span in part.spans]
        stops = [offset + span.stop for offset, part in parts for span in part.spans]
        roles = [part.roles[span.turn_index] for _, part in parts for span in part.spans]
        if not roles:
            return
        first, last = chunk.find_token_ranges(starts, stops)
        already_counted = np.append(0, np.maximum.accumulate(last)[:-1])
        sizes = np.maximum(last - np.maximum(first, already_counted), 0)
        for role, size in zip(roles, sizes.tolist(), strict=True):
            self.tokens_by_role[role] += size

    def _add_boundaries(self, chunk: EncodedChunk, parts: list[tuple[int, RenderedText]]) -> None:
        counts = self.boundary_merges
        if self.is_chat:
            starts = [offset + start for offset, part in parts for start, _ in part.reply_ranges]
            edges = np.append(0, chunk.end_offsets)
            nearest = edges[np.searchsorted(edges, starts, "right") - 1]
            counts.replies += len(starts)
            counts.merged += int(np.count_nonzero(nearest != starts))
        else:
            counts.merged += self.pairs.count_boundary_merges(chunk)
        counts.rate = counts.merged / max(counts.replies, 1)

    def get_longest_row(self) -> LongestRow:
        assert self._longest  # An empty dataset has already been rejected.
        tokens, row, parts = self._longest
        preview = text = "".join(part.text for part in parts)
        omitted_count = len(text) - _PREVIEW_HEAD_LENGTH - _PREVIEW_TAIL_LENGTH
        if omitted_count > 0:
            preview = (
                f"{text[:_PREVIEW_HEAD_LENGTH]}\n[... {omitted_count:,} more ...]\n"
                f"{text[-_PREVIEW_TAIL_LENGTH:]}"
            )
        return LongestRow(str(row.location), tokens, len(text), preview)
