"""Conversion of a GGUF file's metadata to a tokenizer."""

import shlex

import msgspec
from tokenizers import pre_tokenizers

from codetok.errors import InputError, wrap_as_input_error
from codetok.tokenizer.build import build_converted_tokenizer
from codetok.tokenizer.directory import set_templates
from codetok.tokenizer.files.gguf_header import GgufHeader
from codetok.tokenizer.files.pieces import (
    ADDED_PIECE_TYPES,
    PieceType,
    ScoredPiece,
    convert_pieces,
    format_placeholder_token,
)
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    ADD_BOS_PRE_NAMES,
    IGNORE_MERGES_PRE_NAMES,
    PRETOKENIZER_BY_LLAMA_CPP_NAME,
)
from codetok.tokenizer.spec import AddedToken

_KEY_PREFIX = "tokenizer.ggml."
_TEMPLATE_KEY = "tokenizer.chat_template"
_UNSUPPORTED_MODEL_TYPES = {"t5": "Unigram", "bert": "WordPiece"}
_NAMED_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


class GgufVocabulary(msgspec.Struct):
    """A GGUF vocabulary. Each field before `role_ids` is the key `tokenizer.ggml.FIELD`."""

    model: str = ""
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    merges: list[str] = []
    scores: list[float] = []
    add_space_prefix: bool = True
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    role_ids: dict[str, int] = {}  # by ROLE, from the keys `tokenizer.ggml.ROLE_token_id`
    templates: dict[str, str] = {}

    @classmethod
    def from_header(cls, header: GgufHeader) -> GgufVocabulary:
        items = header.values.items()
        fields = {
            key.removeprefix(_KEY_PREFIX): value
            for key, value in items
            if key.startswith(_KEY_PREFIX)
        }
        ids = {k.removesuffix("_token_id"): v for k, v in fields.items() if k.endswith("_token_id")}
        templates = {
            key.removeprefix(_TEMPLATE_KEY)[1:] or "default": value
            for key, value in items
            if key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}.")
        }
        with wrap_as_input_error(
            f"{header.name} has invalid tokenizer metadata", "Convert it again."
        ):
            return msgspec.convert(fields | {"role_ids": ids, "templates": templates}, cls)

    @property
    def is_byte_level(self) -> bool:
        return self.model == "gpt2"

    @property
    def is_sentencepiece(self) -> bool:
        return self.model == "llama"

    @property
    def bos_eos_ids(self) -> tuple[int | None, int | None]:
        """The BOS and EOS ids that llama.cpp adds."""
        return (
            self.role_ids["bos"] if self.should_add_bos and self.get_role_token("bos") else None,
            self.role_ids["eos"] if self.add_eos_token and self.get_role_token("eos") else None,
        )

    @property
    def should_add_bos(self) -> bool:
        if self.add_bos_token is not None:
            return self.add_bos_token
        return (
            self.pre in ADD_BOS_PRE_NAMES if self.is_byte_level else self.model in ("llama", "bert")
        )

    def get_token_type(self, id_: int) -> int:
        """Return the token's type, or UNUSED for embedding padding such as [PAD49153]."""
        if self.tokens[id_] == format_placeholder_token(id_):
            return PieceType.UNUSED
        return self.token_type[id_] if id_ < len(self.token_type) else PieceType.NORMAL

    def get_role_token(self, role: str) -> str | None:
        id_ = self.role_ids.get(role, -1)
        return self.tokens[id_] if 0 <= id_ < len(self.tokens) else None


def convert_gguf(
    name: str, header: GgufHeader, *, allow_unknown_pretokenizer: bool = False
) -> LoadedTokenizer:
    """Convert the vocabulary in `header` to a tokenizer.

    With `allow_unknown_pretokenizer`, an unknown pre-tokenizer is omitted instead of raising an
    error, and the result must not be used for encoding.
    """
    vocabulary = GgufVocabulary.from_header(header)
    hint = (
        "Pass the model's tokenizer.json instead. To check this file against it, run: "
        f"codetok verify MODEL --against {shlex.quote(header.name)}"
    )
    if not vocabulary.tokens:
        raise InputError(
            f"{header.name} contains no vocabulary. Pass the language model's GGUF file, or its "
            "first part if it is split."
        )
    if not (vocabulary.is_byte_level or vocabulary.is_sentencepiece):
        model_type = _UNSUPPORTED_MODEL_TYPES.get(vocabulary.model, f"'{vocabulary.model}'")
        raise InputError(f"{header.name} contains a {model_type} vocabulary, not BPE. {hint}")
    if (
        vocabulary.is_byte_level
        and vocabulary.pre not in PRETOKENIZER_BY_LLAMA_CPP_NAME
        and not allow_unknown_pretokenizer
    ):
        raise InputError(
            f"{header.name} splits text with llama.cpp's '{vocabulary.pre}' pre-tokenizer, whose "
            f"pattern codetok doesn't know. {hint}"
        )
    loaded = (
        _convert_byte_level(name, vocabulary)
        if vocabulary.is_byte_level
        else _convert_sentencepiece(name, vocabulary)
    )
    named = {
        f"{setting_role}_token": vocabulary.get_role_token(role)
        for role, setting_role in _NAMED_ROLES.items()
    }
    loaded.settings = {role: token for role, token in named.items() if token in loaded.vocab}
    set_templates(loaded, vocabulary.templates)
    return loaded


def _convert_byte_level(name: str, vocabulary: GgufVocabulary) -> LoadedTokenizer:
    pretokenizer = PRETOKENIZER_BY_LLAMA_CPP_NAME.get(vocabulary.pre)
    token_types = {id_: vocabulary.get_token_type(id_) for id_ in range(len(vocabulary.tokens))}
    return build_converted_tokenizer(
        name,
        {
            vocabulary.tokens[id_]: id_
            for id_, token_type in token_types.items()
            if token_type != PieceType.UNUSED
        },
        [(left, right) for left, _, right in (merge.partition(" ") for merge in vocabulary.merges)],
        pretokenizer.to_hf_pretokenizer()
        if pretokenizer
        else pre_tokenizers.ByteLevel(False, use_regex=False),
        added={
            id_: AddedToken(vocabulary.tokens[id_], special=token_type != PieceType.USER_DEFINED)
            for id_, token_type in token_types.items()
            if token_type in ADDED_PIECE_TYPES
        },
        ignore_merges=vocabulary.pre in IGNORE_MERGES_PRE_NAMES,
        bos_eos_ids=vocabulary.bos_eos_ids,
    )


def _convert_sentencepiece(name: str, vocabulary: GgufVocabulary) -> LoadedTokenizer:
    if len(vocabulary.scores) != len(vocabulary.tokens):
        raise InputError(f"{name} has no score for some of its tokens. Convert the model again.")
    token_types = map(vocabulary.get_token_type, range(len(vocabulary.tokens)))
    pieces = list(map(ScoredPiece, vocabulary.tokens, vocabulary.scores, token_types, strict=False))
    # Trailing unused pieces only pad the embedding table.
    while pieces and pieces[-1].piece_type == PieceType.UNUSED:
        pieces.pop()
    return convert_pieces(
        name,
        pieces,
        add_prefix_space=vocabulary.add_space_prefix,
        bos_eos_ids=vocabulary.bos_eos_ids,
        split_user_defined_first=True,
    )
