"""The tokenizer metadata in index.json."""

from typing import Any

import msgspec
import numpy as np


class PackedTokenizer(msgspec.Struct, kw_only=True):
    name: str
    sha256: str  # of tokenizer.json
    fingerprint: str  # unchanged if tokenizer.json is re-serialised with the same behaviour
    vocab_size: int
    eos_id: int  # the end-of-text token
    pad_id: int
    start_ids: list[int] = []  # prepended to each example, such as BOS
    stop_ids: list[int] = []  # the end-of-text and end-of-turn ids, which stop generation

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<i4")
