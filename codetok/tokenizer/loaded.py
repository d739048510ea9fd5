"""`LoadedTokenizer`, the common interface to tokenizers of every supported format."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from codetok.common.cache import DiskCache
from codetok.errors import wrap_as_input_error
from codetok.tokenizer.alphabets import BYTES, CHARACTERS, Alphabet
from codetok.tokenizer.prefix_space import SpaceHandling, detect_space_handling
from codetok.tokenizer.spec import AddedToken, TokenizerSpec
from codetok.tokenizer.special_tokens import ROLE_LITERALS

_CACHE = DiskCache("tokenizers", sources=".")
_MIN_CACHED_DEFINITION_LENGTH = 1_000_000
_NAMED_TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class TokenizerSummary(msgspec.Struct):
    """Cached properties of a tokenizer, which avoid parsing its file with `tokenizers` again."""

    model: str  # such as BPE
    vocab_size: int
    added: dict[int, AddedToken]  # by id, in order


class SentencePieceModel(NamedTuple):
    """The tokenizer.model that came with a tokenizer, or with the one it was derived from."""

    content: bytes
    definition_sha256: str  # of the tokenizer.json that `content` matches


@dataclass(eq=False)
class LoadedTokenizer:
    """A tokenizer with its settings and chat templates, as returned by `load_tokenizer`.

    Encoding never adds BOS or EOS, and ignores saved truncation and padding.
    """

    name: str
    definition: str = field(repr=False)  # tokenizer.json, as saved
    settings: dict[str, Any] = field(default_factory=dict, repr=False)  # tokenizer_config.json
    chat_template: str | None = field(default=None, repr=False)
    # Set when the files are in one directory and have their standard names.
    directory: Path | None = None
    tiktoken_pattern: str | None = field(default=None, repr=False)  # set if converted from ranks
    _: KW_ONLY
    named_templates: dict[str, str] = field(default_factory=dict, repr=False)  # excludes "default"
    repo_id: str | None = None  # set when loaded from the Hub
    # Tokens that only the config lists, each with its configured id or None.
    config_only_tokens: dict[str, int | None] = field(default_factory=dict, repr=False)
    sentencepiece: SentencePieceModel | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached backends, because `tokenizers` loses a setting when it copies one."""
        return {member.name: getattr(self, member.name) for member in fields(self)}

    def select_chat_template(self, with_tools: bool) -> str | None:
        """Return the chat template that transformers would select, or None if there is none."""
        return (with_tools and self.named_templates.get("tool_use")) or self.chat_template

    @property
    def templates(self) -> dict[str, str]:
        """All chat templates by name, including the default."""
        return (
            {"default": self.chat_template} if self.chat_template else {}
        ) | self.named_templates

    @cached_property
    def structure(self) -> TokenizerSpec:
        return TokenizerSpec.from_json(self.definition)

    def load_or_compute[T](self, cache_key: str, result_type: Any, compute: Callable[[], T]) -> T:
        """Compute a value derived from `definition`, caching it on disk for a large tokenizer."""
        if len(self.definition) < _MIN_CACHED_DEFINITION_LENGTH:
            return compute()
        return _CACHE.load_or_compute(self.sha256 + cache_key, result_type, compute)

    @cached_property
    def summary(self) -> TokenizerSummary:
        return self.load_or_compute("summary", TokenizerSummary, self._compute_summary)

    def _compute_summary(self) -> TokenizerSummary:
        backend = self.backend
        added = {
            id_: AddedToken(*(getattr(token, name) for name in AddedToken.__struct_fields__))
            for id_, token in sorted(backend.get_added_tokens_decoder().items())
        }
        size = max(self.vocab.values(), default=-1) + 1
        return TokenizerSummary(type(backend.model).__name__, size, added)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @cached_property
    def backend(self) -> Tokenizer:
        """The `tokenizers` backend that encodes a special token's literal as that token."""
        return self.create_backend()

    @cached_property
    def text_backend(self) -> Tokenizer:
        """The `tokenizers` backend that encodes a control token's literal as ordinary text."""
        return self.create_backend(as_text=True)

    def create_backend(self, *, as_text: bool = False) -> Tokenizer:
        """Return a new `backend`, or a new `text_backend` if `as_text`, that is safe to modify."""
        tokenizer: Tokenizer = Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
        if as_text:
            tokenizer.encode_special_tokens = True
            tokenizer.add_special_tokens(
                [t for t in self.control_tokens if t not in self.special_tokens]
            )
        return tokenizer

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """Encode one text, without BOS or EOS.

        Args:
            text: The text to encode.
            parse_special: Encode a control token's literal as that token instead of as text.

        Returns:
            The token ids.

        Raises:
            InputError: The tokenizer cannot encode the text.
        """
        return self.encode_batch([text], parse_special=parse_special)[0]

    def encode_batch(self, texts: Sequence[str], *, parse_special: bool = False) -> list[list[int]]:
        """Encode several texts, without BOS or EOS.

        Args:
            texts: The texts to encode.
            parse_special: Encode a control token's literal as that token instead of as text.

        Returns:
            The token ids of each text.

        Raises:
            InputError: The tokenizer cannot encode one of the texts.
        """
        backend = self.backend if parse_special else self.text_backend
        with wrap_as_input_error(
            f"{self.name} can't encode this text", "Run `codetok verify` on it."
        ):
            encodings = backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def normalize(self, text: str) -> str:
        has_steps = self.structure.normalizers
        return str(self.backend.normalizer.normalize_str(text)) if has_steps else text

    def get_added_token_match_bytes(self, added: str) -> bytes:
        """Return the bytes that the added token `added` matches in normalised text."""
        if self.alphabet and self.structure.normalizers:
            return self.alphabet.get_added_token_bytes(self.normalize(added))
        return added.encode()

    def decode(self, ids: Sequence[int]) -> str:
        """Decode token ids to text.

        Args:
            ids: The token ids.

        Returns:
            The text, including the literals of special tokens.
        """
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    @cached_property
    def vocab(self) -> dict[str, int]:
        return self.load_or_compute("vocab", dict[str, int], lambda: dict(self.backend.get_vocab()))

    @property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return self.summary.vocab_size

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of tokens that are matched literally before pre-tokenization, special or not."""
        return {token.content: id_ for id_, token in self.summary.added.items()}

    @cached_property
    def ordinary_tokens(self) -> dict[str, int]:
        """The ids of all tokens except added tokens, by token string and in id order."""
        by_id = sorted(self.vocab.items(), key=itemgetter(1))
        added = self.added_tokens
        return {token: id_ for token, id_ in by_id if token not in added}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self.summary.added.items() if token.special}

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The special tokens, and added tokens that have a role without being marked special."""
        known = {*ROLE_LITERALS, *self.special_tokens, *self.named_tokens.values()}
        return {token: id_ for token, id_ in self.added_tokens.items() if token in known}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The values of `bos_token`, `eos_token`, `pad_token` and so on that the settings have."""
        values = {
            f"{name}_token": self.settings.get(f"{name}_token") for name in _NAMED_TOKEN_ROLES
        }
        literals = {k: v.get("content") if isinstance(v, dict) else v for k, v in values.items()}
        return {name: token for name, token in literals.items() if isinstance(token, str)}

    @cached_property
    def bos_eos_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor adds before and after a text."""
        return self.load_or_compute(
            "ids around", tuple[list[int], list[int]], self._compute_bos_eos_ids
        )

    def _compute_bos_eos_ids(self) -> tuple[list[int], list[int]]:
        encoding = self.backend.encode("a", add_special_tokens=True)
        text_indices = [
            index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None
        ]
        return (
            (encoding.ids[: text_indices[0]], encoding.ids[text_indices[-1] + 1 :])
            if text_indices
            else ([], [])
        )

    @cached_property
    def alphabet(self) -> Alphabet | None:
        """The base alphabet, or None unless this is byte-level BPE or BPE with byte fallback."""
        if self.summary.model != "BPE":
            return None
        if any(step.type == "ByteLevel" for step in self.structure.pre_tokenizers):
            return BYTES
        return CHARACTERS if self.structure.options.byte_fallback else None

    @property
    def has_lossy_normalizer(self) -> bool:
        """Whether the normaliser does more than replace spaces with ▁ and add a prefix space."""
        only_marks_spaces = self.alphabet is CHARACTERS and isinstance(
            detect_space_handling(self.structure), SpaceHandling
        )
        return bool(self.structure.normalizers) and not only_marks_spaces

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        """The merges as pairs of token strings, in rank order. Empty unless the model is BPE."""
        return self.structure.merges

    @cached_property
    def decoded_bytes(self) -> list[bytes]:
        """The decoder's output for each id. A byte-level decoder also maps added tokens."""
        return self.load_or_compute("bytes", list[bytes], self._compute_decoded_bytes)

    def _compute_decoded_bytes(self) -> list[bytes]:
        to_token_bytes = (self.alphabet or CHARACTERS).to_token_bytes
        table = [b""] * self.vocab_size
        for token, id_ in self.vocab.items():
            table[id_] = to_token_bytes(token) or token.encode()
        return table

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each id, empty for an unused id. Exact only if `alphabet` is not None."""
        table = list(self.decoded_bytes)
        for token, id_ in self.added_tokens.items():
            table[id_] = (self.alphabet or BYTES).get_added_token_bytes(token)
        return table

    @cached_property
    def token_sizes(self) -> NDArray[np.int32]:
        return np.fromiter(map(len, self.token_bytes), np.int32, self.vocab_size)
