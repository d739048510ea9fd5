"""The tokenization of a text by one tokenizer: the data model of every table and page."""

from collections.abc import Sequence
from itertools import groupby

import msgspec

from codetok.errors import wrap_as_input_error
from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.loaded import LoadedTokenizer


class Token(msgspec.Struct, frozen=True, gc=False):
    """One token of a tokenized text.

    Attributes:
        id: The token id.
        content: The token's bytes.
        start: The character offset of the token in the text.
        end: The exclusive end offset. Tokens that encode parts of the same character overlap.
        word: The index of the pre-tokenizer split that contains the token.
    """

    id: int
    content: bytes
    start: int
    end: int
    word: int


class Split(msgspec.Struct, frozen=True, gc=False):
    """A span of the text that the pre-tokenizer passes to the model."""

    text: str
    start: int
    end: int
    token_count: int


class Tokenization(msgspec.Struct, frozen=True):
    """The `tokens` that `tokenizer` produces for `text`."""

    tokenizer: LoadedTokenizer
    text: str
    tokens: list[Token]

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def round_trips(self) -> bool:
        return self.tokenizer.decode(self.ids) == self.text

    def list_splits(self) -> list[Split]:
        words = (list(group) for _, group in groupby(self.tokens, lambda token: token.word))
        spans = ((word[0].start, word[-1].end, len(word)) for word in words)
        return [Split(self.text[start:end], start, end, count) for start, end, count in spans]

    def list_display_cells(self) -> list[tuple[Token | None, str]]:
        """Return the token map's (token, text) cells in order.

        The token is None for text that no token covers.
        """
        if self.tokenizer.alphabet is BYTES:
            return [(token, decode_with_surrogates(token.content)) for token in self.tokens]
        # Other models drop or replace whitespace, so take each cell from the input text.
        cells: list[tuple[Token | None, str]] = []
        position = 0
        for token, next_token in zip(self.tokens, [*self.tokens[1:], None], strict=False):
            if token.start > position:
                cells.append((None, self.text[position : token.start]))
            token_text = decode_with_surrogates(token.content)
            source_text = self.text[max(token.start, position) : token.end]
            if next_token and next_token.start < token.end and token_text.isspace():
                # This token is a word-boundary marker that the tokenizer inserted.
                cells.append((token, ""))
                position = max(position, token.start)
                continue
            cells.append(
                (token, source_text if source_text and _is_valid_utf8(token_text) else token_text)
            )
            position = max(position, token.end)
        return cells + ([(None, self.text[position:])] if self.text[position:] else [])


def tokenize(tokenizer: LoadedTokenizer, text: str) -> Tokenization:
    """Tokenize `text`, parsing the special tokens in it and adding none."""
    with wrap_as_input_error(f"{tokenizer.name} can't encode this text", "Run `codetok verify`."):
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    contents = tokenizer.token_bytes
    entries = zip(encoding.ids, encoding.offsets, encoding.word_ids, strict=True)
    tokens = [Token(id_, contents[id_], *span, word or 0) for id_, span, word in entries]
    return Tokenization(tokenizer, text, tokens)


def has_min_token_count(tokenization: Tokenization, tokenizations: Sequence[Tokenization]) -> bool:
    """Return whether `tokenization` has the minimum token count. Return False if all are tied."""
    counts = [len(other.tokens) for other in tokenizations]
    return len(tokenization.tokens) == min(counts) < max(counts)


def decode_with_surrogates(content: bytes) -> str:
    """Decode UTF-8, mapping each invalid byte to the lone surrogate U+DC00 + byte."""
    return content.decode(errors="surrogateescape")


def get_escaped_byte(character: str) -> int | None:
    """Return the byte that `decode_with_surrogates` escaped as `character`, or None."""
    return ord(character) - 0xDC00 if "\udc80" <= character <= "\udcff" else None


def _is_valid_utf8(text: str) -> bool:
    return not any(map(get_escaped_byte, text))


def classify_tokens(tokenizer: LoadedTokenizer) -> dict[int, str]:
    """Map token ids to `special`, `added` or `unknown`. Ordinary tokens have no entry."""
    kinds = dict.fromkeys(tokenizer.added_tokens.values(), "added")
    kinds |= dict.fromkeys(tokenizer.special_tokens.values(), "special")
    options = tokenizer.structure.options
    unknown_id = tokenizer.vocab.get(options.unk_token or "", options.unk_id)
    return kinds if unknown_id is None else kinds | {unknown_id: "unknown"}
