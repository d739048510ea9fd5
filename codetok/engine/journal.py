"""An append-only file of checksummed records that survives a killed process."""

import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec
from xxhash import xxh3_64_intdigest

from codetok.common.files import translate_write_errors

_RECORD_HEADER = struct.Struct("<QQ")  # a record's length and checksum


class Journal[T]:
    def __init__(self, path: Path, record_type: type[T]) -> None:
        self.path = path
        self._record_type = record_type
        self.size = 0  # bytes of accepted records; `append` overwrites anything after them

    def replay(self, max_bytes: int | None = None) -> Iterator[T]:
        """Yield the records in the first `max_bytes`, stopping at the first corrupt one.

        A record is added to `size` only when the caller requests the next one.
        """
        if not self.path.is_file():
            return
        end = self.path.stat().st_size if max_bytes is None else max_bytes
        with self.path.open("rb") as file:
            while (
                len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size
                and self.size < end
            ):
                length, checksum = _RECORD_HEADER.unpack(header)
                content = file.read(min(length, end))
                if (len(content), xxh3_64_intdigest(content)) != (length, checksum):
                    return
                yield msgspec.msgpack.decode(content, type=self._record_type)
                self.size = file.tell()

    def append(self, record: T) -> None:
        content = msgspec.msgpack.encode(record)
        with translate_write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(self.size)
                file.write(_RECORD_HEADER.pack(len(content), xxh3_64_intdigest(content)) + content)
        self.size += _RECORD_HEADER.size + len(content)
