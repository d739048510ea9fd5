"""The byte-level mapping: tokenizer.json writes each byte as one printable character."""

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_REMAPPED_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]

# The bytes in the order of their characters, which is the order of their ids.
ALPHABET = bytes(_PRINTABLE_BYTES + _REMAPPED_BYTES)

_BYTE_TO_CODE_POINT = {byte: byte for byte in _PRINTABLE_BYTES} | {
    byte: 256 + index for index, byte in enumerate(_REMAPPED_BYTES)
}
# A character that represents no byte maps outside Latin-1, so that encoding it fails.
_CODE_POINT_TO_BYTE = dict.fromkeys(range(256), 0xFFFF) | {
    code_point: byte for byte, code_point in _BYTE_TO_CODE_POINT.items()
}


def to_token_string(token: bytes) -> str:
    return token.decode("latin-1").translate(_BYTE_TO_CODE_POINT)


def to_token_bytes(token_string: str) -> bytes | None:
    """Return the bytes of `token_string`, or None if it is not a byte-level token string."""
    try:
        return token_string.translate(_CODE_POINT_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return None
