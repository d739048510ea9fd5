"""The multithreaded encoder and decoder, which returns the same ids as `tokenizers`."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from codetok.common.concurrency import FORK_LOCK, get_cpu_count, map_in_threads
from codetok.common.text import format_bytes
from codetok.encoding.fast import FastEncoder
from codetok.encoding.ids import FlatIds
from codetok.encoding.tables import EncoderTables, load_encoder_tables, resolve_kernel_steps
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.kernels.arrays import MIN_BYTES_FOR_KERNELS, Int32s, Int64s, partition_by_size
from codetok.kernels.encode_text import encode_texts
from codetok.kernels.texts import TextBatch, compute_sizes
from codetok.tokenizer.edits import disable_prefix_space
from codetok.tokenizer.load import TokenizerLike, load_tokenizer

logger = logging.getLogger(__name__)
Text = str | bytes

# The input size that justifies building a tokenizer's tables, if the kernels are already compiled.
_MIN_BYTES_FOR_TABLES = 100_000
_TASK_BYTES = 1_000_000
_OVERHEAD_BYTES_PER_TEXT = 30  # the fixed cost of a text in `tokenizers`, as equivalent bytes
# `tokenizers` needs over 100 bytes of memory for each byte of a text.
MAX_FALLBACK_BYTES = 10_000_000
_LONG_DIGIT_RUN = b"0" * 5000
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


class Encoder:
    """Encode like `tokenizers` with `add_special_tokens=False`, using kernels where possible.

    Special token literals are encoded as ordinary text unless `parse_special` is set. An encoder is
    thread-safe and picklable.

    Args:
        tokenizer: Anything that `load_tokenizer` accepts.
        workers: The number of threads, or None for all cores.
        hub: The Hub client that `load_tokenizer` uses for a repository id.

    Raises:
        InputError: If `workers` is below 1, or the tokenizer cannot be loaded.
    """

    def __init__(
        self, tokenizer: TokenizerLike, *, workers: int | None = None, hub: Hub | None = None
    ) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"workers must be at least 1, or None for all cores, got {workers}.")
        self.tokenizer = load_tokenizer(tokenizer, hub=hub)
        self._workers = workers
        self._thread_count = workers or get_cpu_count()
        self._fast_encoder: FastEncoder | None = None
        self._bytes_seen = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Encoder, workers=self._workers), (self.tokenizer,)

    @cached_property
    def is_fast(self) -> bool:
        """Return whether the kernels support this tokenizer. If not, `tokenizers` encodes it."""
        return not isinstance(resolve_kernel_steps(self.tokenizer), str)

    @cached_property
    def _tables(self) -> EncoderTables | str:
        return load_encoder_tables(self.tokenizer)

    def encode(self, text: Text, *, parse_special: bool = False) -> Int32s:
        """Encode one text.

        Args:
            text: A string or UTF-8 bytes.
            parse_special: Whether to encode special token literals as their special ids.

        Returns:
            The ids, as an int32 array.

        Raises:
            InputError: If `text` is not valid Unicode, or it falls back to `tokenizers` and
                exceeds 10 MB.
        """
        fast_encoder = self._fast_encoder
        if fast_encoder:
            content = text.encode() if type(text) is str and text.isascii() else _to_utf8(text, 0)
            self._bytes_seen += len(content)
            ids = fast_encoder.encode_short(
                content, parse_special, self._bytes_seen // self._thread_count
            )
            if ids is not None:
                return ids
        return self.encode_batch([text], parse_special=parse_special)[0]

    def encode_batch(
        self, texts: Iterable[Text], *, parse_special: bool = False
    ) -> tuple[Int32s, Int64s]:
        """Encode texts in parallel.

        Args:
            texts: Strings or UTF-8 bytes.
            parse_special: Whether to encode special token literals as their special ids.

        Returns:
            `(ids, offsets)`, where text i has the ids `ids[offsets[i] : offsets[i + 1]]`.

        Raises:
            InputError: If `texts` is a single text, or if an item is not str or bytes, is not
                valid Unicode, or falls back to `tokenizers` and exceeds 10 MB.
        """
        if isinstance(texts, str | bytes):
            raise InputError("encode_batch takes a list of texts. For one text, call encode.")
        texts = texts if isinstance(texts, list | TextBatch) else list(texts)
        try:
            sizes = compute_sizes(texts)
        except TypeError:
            sizes = np.ones(len(texts), np.int64)  # `_to_utf8` reports the invalid item later.
        size = int(sizes.sum())
        # The size of a str is in characters, and a character can take four bytes.
        may_be_too_long = 4 * int(sizes.max(initial=0)) > MAX_FALLBACK_BYTES
        fast_encoder = self._get_fast_encoder(
            size + _OVERHEAD_BYTES_PER_TEXT * len(texts), force=may_be_too_long
        )
        if fast_encoder is None and self._has_long_digit_run(texts, sizes):
            fast_encoder = self._get_fast_encoder(0, force=True)
        workers = self._thread_count if fast_encoder else 1
        if fast_encoder and isinstance(texts, TextBatch) and workers == 1:
            encoded = self._encode_with_kernels(fast_encoder, texts, 0, parse_special)
            return encoded.ids, encoded.offsets
        tasks = partition_by_size(sizes, _TASK_BYTES)
        workers = min(workers, len(tasks))

        def encode(task: slice) -> FlatIds:
            text_indices = range(task.start, task.stop)
            selected_texts = (
                texts[task] if isinstance(texts, list) else [texts[index] for index in text_indices]
            )
            if fast_encoder is None:
                return self._encode_with_tokenizers(selected_texts, text_indices, parse_special)
            contents = list(map(_to_utf8, selected_texts, text_indices, strict=False))
            return self._encode_with_kernels(fast_encoder, contents, task.start, parse_special)

        encoded = FlatIds.concatenate(map_in_threads(encode, tasks, workers), size // 2)
        return encoded.ids, encoded.offsets

    def _encode_with_kernels(
        self,
        fast_encoder: FastEncoder,
        texts: Sequence[bytes],
        first_index: int,
        parse_special: bool,
    ) -> FlatIds:
        ids, lengths = fast_encoder.encode(
            texts, parse_special, self._bytes_seen // self._thread_count
        )
        skipped = np.flatnonzero(lengths < 0)
        if len(skipped):
            selected_texts = [texts[index] for index in skipped.tolist()]
            fallback_ids = self._encode_with_tokenizers(
                selected_texts, skipped + first_index, parse_special
            )
            insert_offsets = np.cumsum(lengths.clip(min=0))[skipped]
            ids = np.insert(ids, np.repeat(insert_offsets, fallback_ids.lengths), fallback_ids.ids)
            lengths[skipped] = fallback_ids.lengths
        return FlatIds.from_lengths(ids, lengths)

    def _has_long_digit_run(self, texts: Sequence[Text], sizes: Int64s) -> bool:
        """Detect a long digit run, on which `tokenizers` is quadratic for superword tokenizers."""
        long_indices = np.flatnonzero(sizes >= len(_LONG_DIGIT_RUN)).tolist()
        return any(
            _LONG_DIGIT_RUN in _to_utf8(texts[index], index).translate(_DIGITS_TO_ZERO)
            for index in long_indices
        )

    def _encode_with_tokenizers(
        self, texts: Sequence[Text], text_indices: Iterable[int], parse_special: bool
    ) -> FlatIds:
        validated_texts = [
            self._validate_fallback_text(*text_and_index)
            for text_and_index in zip(texts, text_indices, strict=True)
        ]
        if self._workers is None:  # `tokenizers` encodes a batch on all cores.
            return FlatIds.from_lists(
                self.tokenizer.encode_batch(validated_texts, parse_special=parse_special)
            )
        encode = partial(self.tokenizer.encode, parse_special=parse_special)
        return FlatIds.from_lists(list(map_in_threads(encode, validated_texts, self._workers)))

    def _validate_fallback_text(self, text: Text, text_index: int) -> str:
        content = _to_utf8(text, text_index)
        if len(content) > MAX_FALLBACK_BYTES:
            raise InputError(
                f"Text {text_index} is {format_bytes(len(content))}. With {self.tokenizer.name} "
                "it falls back to `tokenizers`, where the limit is "
                f"{format_bytes(MAX_FALLBACK_BYTES)}. Split the text or exclude it."
            )
        try:
            return text if isinstance(text, str) else content.decode()
        except UnicodeDecodeError as error:
            raise InputError(
                f"Text {text_index} is invalid UTF-8 at byte {error.start:,}. Convert it to UTF-8."
            ) from None

    def _get_fast_encoder(self, size: int, *, force: bool = False) -> FastEncoder | None:
        """Add `size` to the bytes seen, and return the fast encoder if it is in use.

        Return None for an unsupported tokenizer or, unless `force` is set, while the input is too
        small to justify loading or compiling the kernels.
        """
        self._bytes_seen += size
        bytes_seen = self._bytes_seen
        if self._fast_encoder:
            return self._fast_encoder
        should_load = bytes_seen >= _MIN_BYTES_FOR_TABLES and encode_texts.is_compiled
        if not (force or should_load or bytes_seen >= MIN_BYTES_FOR_KERNELS):
            return None
        with FORK_LOCK:  # The lock also stops threads from building the same tables twice.
            tables = self._tables
            if isinstance(tables, EncoderTables):
                self._fast_encoder = self._fast_encoder or FastEncoder(self.tokenizer, tables)
            elif bytes_seen - size < MIN_BYTES_FOR_KERNELS <= bytes_seen:
                name = self.tokenizer.name
                logger.info("%s falls back to `tokenizers`, which is slower: %s.", name, tables)
        return self._fast_encoder

    def decode(self, ids: ArrayLike) -> str:
        """Decode one sequence of ids, keeping special tokens.

        Args:
            ids: A one-dimensional list or array of token ids.

        Returns:
            The text. Bytes that are not valid UTF-8 become U+FFFD.

        Raises:
            InputError: If `ids` is not one-dimensional, or contains a value that is not a token
                id.
        """
        return self.decode_batch(ids, [0, np.size(ids)])[0]

    def decode_batch(self, ids: ArrayLike, offsets: ArrayLike) -> list[str]:
        """Decode the output of `encode_batch`, keeping special tokens.

        Args:
            ids: The concatenated ids of all texts.
            offsets: Non-decreasing indices. Text i has the ids
                `ids[offsets[i] : offsets[i + 1]]`.

        Returns:
            The texts. Bytes that are not valid UTF-8 become U+FFFD.

        Raises:
            InputError: If `ids` contains a value that is not a token id, or `offsets` is
                invalid.
        """
        validated_ids = self._validate_ids(ids)
        id_offsets = np.asarray(offsets)
        if (
            id_offsets.ndim != 1
            or not id_offsets.size
            or id_offsets.dtype.kind not in "iu"
            or (
                np.diff(id_offsets.astype(np.int64), prepend=0, append=len(validated_ids)) < 0
            ).any()
        ):
            raise InputError(
                f"offsets must be non-decreasing integers from 0 to "
                f"len(ids)={len(validated_ids):,}."
            )
        if self.tokenizer.structure.has_byte_level_decoder and (
            fast_encoder := self._get_fast_encoder(len(validated_ids))
        ):
            return fast_encoder.decode(validated_ids, id_offsets.astype(np.int64))
        id_lists = [
            validated_ids[start:end].tolist() for start, end in pairwise(id_offsets.tolist())
        ]
        return list(self.tokenizer.backend.decode_batch(id_lists, skip_special_tokens=False))

    def _validate_ids(self, ids: ArrayLike) -> Int32s:
        id_array = np.asarray(ids)
        if id_array.ndim != 1 or (id_array.size and id_array.dtype.kind not in "iu"):
            raise InputError("ids must be a one-dimensional list or array of integers.")
        size = self.tokenizer.vocab_size
        for id_ in (id_array.min(), id_array.max()) if id_array.size else ():
            if not 0 <= id_ < size:
                raise InputError(
                    f"{self.tokenizer.name} has no id {id_}: its ids range from 0 to {size - 1:,}. "
                    "Remove padding and ignored labels before decoding."
                )
        return np.ascontiguousarray(id_array, np.int32)


def _to_utf8(text: Text, text_index: int) -> bytes:
    if isinstance(text, bytes):
        return text
    if not isinstance(text, str):
        raise InputError(f"Text {text_index} must be str or bytes, got {type(text).__name__}.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"Text {text_index} has a lone surrogate at character {error.start:,}. Remove it."
        ) from None


def encode_flat(encoder: Encoder, texts: Iterable[Text], *, parse_special: bool = False) -> FlatIds:
    return FlatIds(*encoder.encode_batch(texts, parse_special=parse_special))


def get_continuation_encoder(encoder: Encoder) -> Encoder:
    """Return an encoder without a prefix space, for text that follows a marker or other text."""
    tokenizer = disable_prefix_space(encoder.tokenizer)
    return (
        encoder if tokenizer is encoder.tokenizer else Encoder(tokenizer, workers=encoder._workers)
    )


def uses_kernels(encoder: Encoder) -> bool:
    """Return whether `encoder` has switched to the kernels."""
    return encoder._fast_encoder is not None
