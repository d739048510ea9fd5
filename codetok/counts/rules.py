"""The rules that split documents into words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from codetok.common.pretokenizers import SUPERBPE, Pretokenizer
from codetok.common.text import format_bytes
from codetok.config import Training
from codetok.corpus.rows import SizeLimit
from codetok.errors import InputError
from codetok.kernels.arrays import TokenLiterals, build_token_literals
from codetok.tokenizer.build import create_normalizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    FAST_PATH_PRETOKENIZERS,
    InheritedPretokenizer,
    SplitPlan,
    build_split_plan,
    find_equivalent_pretokenizers,
)

# `tokenizers` stores offsets for every byte that it splits or normalises, which takes 100 to 400
# bytes of memory per input byte.
MAX_REGEX_BYTES = 4_000_000
_NORMALIZATION_CHUNK_BYTES = 1 << 18
_ASCII = re.compile(rb"[\x00-\x7f]")


@dataclass(frozen=True)
class WordRules:
    """Split at special tokens, normalise, then pre-tokenize: the same order as encoding."""

    pretokenizer: Pretokenizer | InheritedPretokenizer
    special_tokens: tuple[str, ...] = ()
    normalizer: str | None = None

    def __getstate__(self) -> dict[str, object]:
        """Omit cached properties: each worker builds its own automaton, about 1 MB of tables."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_training(cls, training: Training) -> WordRules:
        return cls(training.pretokenizer, training.all_special_tokens, training.normalizer)

    @classmethod
    def from_tokenizer(
        cls, tokenizer: LoadedTokenizer, extra_special_tokens: Sequence[str]
    ) -> WordRules:
        """Return the rules of `tokenizer`, using an equivalent built-in pre-tokenizer if any."""
        added_tokens = (*tokenizer.added_tokens, *extra_special_tokens)
        forms = tokenizer.structure.normalizers
        built_in = find_equivalent_pretokenizers(
            tokenizer.backend.pre_tokenizer, FAST_PATH_PRETOKENIZERS
        )
        if built_in and tokenizer.structure.has_simple_normalizer:
            return cls(built_in[0], added_tokens, forms[0].lower() if forms else None)
        return cls(InheritedPretokenizer.from_tokenizer(tokenizer), added_tokens)

    @cached_property
    def split_plan(self) -> SplitPlan | str:
        """Return the kernels' split plan, or a description of the unsupported feature."""
        if (
            isinstance(self.pretokenizer, InheritedPretokenizer)
            and self.pretokenizer.normalization_forms is None
        ):
            return "a normaliser other than Unicode normalisation"
        split_plan = build_split_plan(self.pretokenizer.to_hf_pretokenizer())
        if isinstance(split_plan, SplitPlan) and split_plan.fast_path == SUPERBPE.name:
            return "a look-ahead of more than one character"
        return split_plan

    @property
    def normal_form(self) -> str | None:
        """Return the normal form to apply before splitting, if any.

        On the slow path, an inherited pre-tokenizer applies its own normaliser.
        """
        if isinstance(self.pretokenizer, InheritedPretokenizer) and isinstance(
            self.split_plan, SplitPlan
        ):
            return "".join(self.pretokenizer.normalization_forms or ()) or None
        return self.normalizer

    @property
    def size_limit(self) -> SizeLimit | None:
        """Return the slow path's size limit: unbounded look-ahead rules out chunking a document."""
        if isinstance(self.split_plan, SplitPlan):
            return None
        return SizeLimit(MAX_REGEX_BYTES, f"with a pre-tokenizer that has {self.split_plan}")

    @cached_property
    def sorted_special_tokens(self) -> list[bytes]:
        return sorted((token.encode() for token in self.special_tokens), key=len, reverse=True)

    def split_at_special_tokens(self, document: bytes) -> list[bytes]:
        """Return the segments of `document` between special tokens."""
        pattern = b"|".join(map(re.escape, self.sorted_special_tokens))
        return re.split(pattern, document) if pattern else [document]

    def split_and_normalize(self, document: bytes) -> list[bytes]:
        segments = self.split_at_special_tokens(document)
        return list(map(self._normalize_text, segments)) if self.normal_form else segments

    def _normalize_text(self, text: bytes) -> bytes:
        """Normalise in chunks that start at ASCII, which never combines with preceding text."""
        normalizer = create_normalizer(self.normal_form)
        if not normalizer or text.isascii():
            return text
        chunks = []
        start = 0
        while start < len(text):
            match = _ASCII.search(text, start + _NORMALIZATION_CHUNK_BYTES)
            chunk = text[start : match.start() if match else len(text)]
            if len(chunk) > MAX_REGEX_BYTES:
                raise InputError(
                    f"The document that starts with {text[:60].decode(errors='ignore')!r} has "
                    f"over {format_bytes(MAX_REGEX_BYTES)} without an ASCII character, the maximum "
                    "with a normalizer. Split it into lines, or exclude it."
                )
            chunks.append(
                chunk if chunk.isascii() else normalizer.normalize_str(chunk.decode()).encode()
            )
            start += len(chunk)
        return b"".join(chunks)

    @cached_property
    def special_token_literals(self) -> TokenLiterals:
        return build_token_literals(dict.fromkeys(self.sorted_special_tokens, 0))
