"""Base alphabets of a BPE vocabulary: bytes, or characters with byte fallback.

Outside this module, a token is its bytes, regardless of how its file represents it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container

from codetok.tokenizer import bytelevel

METASPACE = "▁"
_BYTE_TOKEN_PATTERN = re.compile("<0x[0-9A-F]{2}>")


class Alphabet(ABC):
    name: str

    @abstractmethod
    def to_token_string(self, token: bytes) -> str: ...

    @abstractmethod
    def to_token_bytes(self, token_string: str) -> bytes | None:
        """Return the token's bytes, or None if `token_string` is invalid in this alphabet."""

    @abstractmethod
    def get_added_token_bytes(self, content: str) -> bytes:
        """Return the bytes that the added token `content` represents."""

    @abstractmethod
    def get_byte_token(self, byte: int, vocab: Container[str]) -> str:
        """Return the initial token for `byte` when it is not part of a character in `vocab`."""

    @abstractmethod
    def is_essential(self, token_string: str) -> bool:
        """Return whether removing this token would lose text or force byte fallback for ASCII."""

    def is_fallback(self, token_string: str) -> bool:
        """Return whether this is a byte-fallback token. Such tokens take part in no merge."""
        return False

    def get_multibyte_character(self, token_string: str) -> str | None:
        """Return the multibyte character whose initial token is `token_string`, or None."""
        return None


class _ByteLevelAlphabet(Alphabet):
    name = "byte-level BPE"
    to_token_string = staticmethod(bytelevel.to_token_string)
    to_token_bytes = staticmethod(bytelevel.to_token_bytes)

    def get_added_token_bytes(self, content: str) -> bytes:
        return content.encode()

    def get_byte_token(self, byte: int, vocab: Container[str]) -> str:
        return self.to_token_string(bytes([byte]))

    def is_essential(self, token_string: str) -> bool:
        return len(token_string) == 1


class _CharacterAlphabet(Alphabet):
    """SentencePiece's alphabet: a space is written as ▁, and a fallback byte as <0x0A>."""

    name = "SentencePiece-style BPE"

    def to_token_string(self, token: bytes) -> str:
        try:
            return token.decode().replace(" ", METASPACE)
        except UnicodeDecodeError:
            return "".join(map(_format_fallback_token, token))

    def to_token_bytes(self, token_string: str) -> bytes:
        if self.is_fallback(token_string):
            return bytes.fromhex(token_string[3:5])
        return self.get_added_token_bytes(token_string)

    def get_added_token_bytes(self, content: str) -> bytes:
        return content.replace(METASPACE, " ").encode()

    def get_byte_token(self, byte: int, vocab: Container[str]) -> str:
        token_string = self.to_token_string(bytes([byte]))
        return token_string if token_string in vocab else _format_fallback_token(byte)

    def is_essential(self, token_string: str) -> bool:
        return len(self.to_token_bytes(token_string)) == 1

    def is_fallback(self, token_string: str) -> bool:
        return len(token_string) == 6 and _BYTE_TOKEN_PATTERN.fullmatch(token_string) is not None

    def get_multibyte_character(self, token_string: str) -> str | None:
        return token_string if len(token_string) == 1 and not token_string.isascii() else None


def _format_fallback_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


BYTES: Alphabet = _ByteLevelAlphabet()
CHARACTERS: Alphabet = _CharacterAlphabet()
