"""The metadata at the start of a GGUF file. The weights after it are never read.

The `gguf` library's reader takes many seconds on a large vocabulary, needs a local file, and
rejects files with an unknown quantisation type.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.errors import InputError

MAX_METADATA_BYTES = 500_000_000
_MAX_DEPTH = 4
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class GgufHeader:
    name: str
    values: dict[str, Any]
    shapes: dict[str, list[int]]  # by tensor name, with the row dimension first
    is_truncated: bool
    raw_entries: dict[str, bytes]  # the serialised bytes of each key-value pair

    def serialize_metadata(self) -> bytes:
        """Return a GGUF file with the same metadata, minus the `split.*` keys, and no tensors."""
        entries = [entry for key, entry in self.raw_entries.items() if not key.startswith("split.")]
        return struct.pack("<4sIQQ", b"GGUF", 3, 0, len(entries)) + b"".join(entries)


def read_gguf_file(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            return read_gguf_header(file, str(path))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error


def read_gguf_header(file: IO[bytes], name: str) -> GgufHeader:
    reader = _GgufReader(file, name)
    if reader.read_bytes(4) != b"GGUF":
        raise InputError(
            f"{name} isn't a GGUF file. If it is a Git LFS pointer, run `git lfs pull`."
        )
    version, tensor_count, entry_count = struct.unpack("<IQQ", reader.read_bytes(20))
    if version not in (2, 3):
        raise InputError(f"{name} isn't little-endian GGUF of version 2 or 3. Convert it again.")
    values = {}
    entries = {}
    for _ in range(entry_count):
        start = len(reader.consumed_bytes)
        key = reader.read_value(_STRING)
        values[key] = reader.read_value(reader.read_number("I"))
        entries[key] = bytes(reader.consumed_bytes[start:])
    shapes = {}
    last_tensor_offset = 0
    for _ in range(tensor_count):
        tensor_name = reader.read_value(_STRING)
        shapes[tensor_name] = [reader.read_number("Q") for _ in range(reader.read_number("I"))][
            ::-1
        ]
        reader.read_number("I")  # Skip the tensor type.
        last_tensor_offset = max(last_tensor_offset, reader.read_number("Q"))
    is_truncated = (
        bool(tensor_count)
        and file.seek(0, os.SEEK_END) <= len(reader.consumed_bytes) + last_tensor_offset
    )
    return GgufHeader(name, values, shapes, is_truncated, entries)


class _GgufReader:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.file = file
        self.name = name
        self.consumed_bytes = bytearray()

    def read_bytes(self, size: int) -> bytes:
        if len(self.consumed_bytes) + size > MAX_METADATA_BYTES:
            raise self._create_corruption_error("its metadata would be over 500 MB")
        content = self.file.read(size)
        self.consumed_bytes += content
        if len(content) < size:
            raise self._create_corruption_error("it ends inside its metadata")
        return content

    def read_number(self, format_code: str) -> Any:
        return struct.unpack(f"<{format_code}", self.read_bytes(struct.calcsize(format_code)))[0]

    def read_value(self, value_type: int, depth: int = 0) -> Any:
        if value_type == _STRING:
            return self.read_bytes(self.read_number("Q")).decode(errors="replace")
        if value_type in _NUMBER_FORMATS:
            return self.read_number(_NUMBER_FORMATS[value_type])
        if value_type != _ARRAY or depth > _MAX_DEPTH:
            raise self._create_corruption_error(
                f"a value has the unknown type {value_type}, or nests too deeply"
            )
        item_type = self.read_number("I")
        count = self.read_number("Q")
        format_code = _NUMBER_FORMATS.get(item_type)
        if format_code:
            content = self.read_bytes(count * struct.calcsize(format_code))
            return list(struct.unpack(f"<{count}{format_code}", content))
        if count > MAX_VOCAB_SIZE:
            raise self._create_corruption_error(f"a list has over {MAX_VOCAB_SIZE:,} items")
        return [self.read_value(item_type, depth + 1) for _ in range(count)]

    def _create_corruption_error(self, problem: str) -> InputError:
        location = f"near byte {len(self.consumed_bytes):,}"
        return InputError(f"{self.name} is corrupt {location}: {problem}. Download it again.")
