"""Encode with the kernels, for tokenizers whose steps they all support."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, cast

import numpy as np

from codetok.encoding.tables import EncoderTables
from codetok.kernels.arrays import PADDING, Int32s, Int64s
from codetok.kernels.automaton import allocate_boundary_buffers
from codetok.kernels.encode import allocate_merge_scratch, decode_ids
from codetok.kernels.encode_text import ID_PADDING, create_word_cache, encode_texts
from codetok.kernels.texts import TextBatch
from codetok.tokenizer.alphabets import CHARACTERS, METASPACE
from codetok.tokenizer.audit import try_decode_utf8
from codetok.tokenizer.loaded import LoadedTokenizer

MAX_CACHE_SLOTS = 1 << 20  # With its arena, a thread's cache is then 48 MB.
SHORT_TEXT_BYTES = 1 << 15
_MIN_CACHE_SLOTS = 1 << 14
# The cache grows with the input, so that a small job uses little memory.
_TEXT_BYTES_PER_SLOT = 64
_DEFAULT_SCRATCH_SIZE = 2 * SHORT_TEXT_BYTES
# No normal form changes ASCII, except to compose a character with the combining marks after it.
_NON_ASCII_RUN = re.compile(r"[\x00-\x7f]?[^\x00-\x7f]+")
_SKIP_SENTINEL = b"\xff"  # The kernel skips a text that is invalid UTF-8.


def _allocate_id_buffer(text_bytes: int, text_count: int) -> Int32s:
    """Allocate for a prefix space after every added token. Unwritten pages use no memory."""
    return np.empty(2 * text_bytes + text_count + ID_PADDING, np.int32)


class _Worker:
    """One thread's word cache, with preallocated buffers and bound calls for short texts."""

    def __init__(self, tables: EncoderTables, thread_bytes: int) -> None:
        slot_count = _MIN_CACHE_SLOTS
        while slot_count * _TEXT_BYTES_PER_SLOT < thread_bytes:
            slot_count *= 8  # A resized cache starts empty, so grow in few steps.
        self.max_thread_bytes = (
            slot_count * _TEXT_BYTES_PER_SLOT if slot_count < MAX_CACHE_SLOTS else float("inf")
        )
        self.cache = create_word_cache(min(slot_count, MAX_CACHE_SLOTS))
        self.scratch = allocate_merge_scratch(_DEFAULT_SCRATCH_SIZE)
        data = np.zeros(1 + SHORT_TEXT_BYTES + PADDING, np.uint8)
        span = np.ones((1, 2), np.int64)
        length = np.zeros(1, np.int64)
        self.ids = _allocate_id_buffer(SHORT_TEXT_BYTES, 1)
        self.text = data.data
        self.span = span[0].data
        self.length = length.data
        buffers = self.cache, self.scratch, allocate_boundary_buffers(SHORT_TEXT_BYTES)
        self.encode_ordinary, self.encode_with_special = [
            encode_texts.bind_arguments(
                rules, tables.merges, *buffers, data, span, self.ids, length
            )
            for rules in (tables.ordinary_rules, tables.special_rules)
        ]


class FastEncoder:
    """A thread-safe kernel encoder. Each concurrent call uses its own word cache.

    The `thread_bytes` argument estimates the bytes encoded per thread so far, and sizes that cache.
    """

    def __init__(self, tokenizer: LoadedTokenizer, tables: EncoderTables) -> None:
        self.tables = tables
        self._normalize = _create_normalizer(tokenizer)
        self._idle_workers: list[_Worker] = []

    def encode_short(self, content: bytes, parse_special: bool, thread_bytes: int) -> Int32s | None:
        """Return the ids of `content`, or None if it is too long or the kernel skips it."""
        if self._normalize and not content.isascii():
            content = self._normalize(content)
        end = 1 + len(content)
        if end > SHORT_TEXT_BYTES:
            return None
        worker = self._acquire_worker(thread_bytes)
        worker.text[1:end] = content
        worker.span[1] = end
        count = worker.encode_with_special() if parse_special else worker.encode_ordinary()
        ids = worker.ids[:count].copy() if worker.length[0] == count else None
        self._idle_workers.append(worker)
        return ids

    def encode(
        self, contents: Sequence[bytes], parse_special: bool, thread_bytes: int
    ) -> tuple[Int32s, Int64s]:
        """Return the concatenated ids and each text's id count, which is negative if skipped."""
        normalize = self._normalize
        if normalize:
            contents = [text if text.isascii() else normalize(text) for text in contents]
        texts = TextBatch.from_sequence(contents)
        data = texts.data
        spans = np.column_stack([texts.starts, texts.ends])
        rules = self.tables.special_rules if parse_special else self.tables.ordinary_rules
        if rules.prefix_mode:  # The kernel writes the space into the byte before a text.
            data = np.append(np.uint8(0), data)
            spans += 1
        sizes = texts.ends - texts.starts
        ids = _allocate_id_buffer(int(sizes.sum()), len(sizes))
        lengths = np.empty(len(sizes), np.int64)
        worker = self._acquire_worker(thread_bytes)
        scratch = worker.scratch
        boundary_buffers = allocate_boundary_buffers(int(sizes.max(initial=0)))
        while True:
            buffers = worker.cache, scratch, boundary_buffers
            count = encode_texts(rules, self.tables.merges, *buffers, data, spans, ids, lengths)
            if count >= 0:
                break
            scratch = allocate_merge_scratch(max(-count, 2 * len(scratch.nodes)))
        self._idle_workers.append(worker)
        return ids[:count], lengths

    def _acquire_worker(self, thread_bytes: int) -> _Worker:
        try:
            worker = self._idle_workers.pop()
        except IndexError:
            return _Worker(self.tables, thread_bytes)
        return (
            worker
            if thread_bytes <= worker.max_thread_bytes
            else _Worker(self.tables, thread_bytes)
        )

    def decode(self, ids: Int32s, id_offsets: Int64s) -> list[str]:
        """Decode `ids[id_offsets[i] : id_offsets[i + 1]]` for each i."""
        starts = np.zeros(len(id_offsets), np.int64)
        decode = partial(decode_ids, ids, id_offsets, self.tables.tokens, self.tables.offsets)
        decode(np.empty(0, np.uint8), starts[1:])
        text = np.empty(starts[-1] + PADDING, np.uint8)
        decode(text, starts[1:])
        return [
            str(text.data[start:end], "utf-8", "replace")
            for start, end in pairwise(starts.tolist())
        ]


def _create_normalizer(tokenizer: LoadedTokenizer) -> Callable[[bytes], bytes] | None:
    """Return the function to apply to non-ASCII text before the kernel, or None."""
    if tokenizer.alphabet is CHARACTERS:
        affected_tokens = [
            token.encode() for token in tokenizer.added_tokens if " " in token or METASPACE in token
        ]
        return partial(_replace_space_markers, affected_tokens)
    normal_forms = tokenizer.structure.normalizers
    return partial(_apply_normal_form, tokenizer, normal_forms[0]) if normal_forms else None


def _replace_space_markers(affected_tokens: list[bytes], content: bytes) -> bytes:
    normalized = content.replace(METASPACE.encode(), b" ")
    if len(normalized) < len(content) and any(
        token in content or token in normalized for token in affected_tokens
    ):
        return _SKIP_SENTINEL
    return normalized


def _apply_normal_form(tokenizer: LoadedTokenizer, form: str, content: bytes) -> bytes:
    text = try_decode_utf8(content)
    # Python's Unicode tables are newer, so text that they leave unchanged is also unchanged by
    # `tokenizers`.
    if text is None or unicodedata.is_normalized(cast(Literal["NFC"], form), text):
        return content
    normalized = _NON_ASCII_RUN.sub(lambda run: tokenizer.normalize(run[0]), text)
    # Some added tokens are matched before normalisation, which can also create or destroy matches.
    if any(token in text or token in normalized for token in tokenizer.added_tokens):
        return _SKIP_SENTINEL
    return normalized.encode()
