"""Random access to one local or remote file."""

import io
import os
import platform
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from codetok.common.concurrency import run_in_background
from codetok.common.paths import COMPRESSION_BY_SUFFIX, get_inner_suffix, get_suffix
from codetok.corpus.storage.compression import open_decompressor
from codetok.corpus.storage.remote import (
    create_file_changed_error,
    download_local_copy,
    fetch_range,
    fetch_with_fsspec,
    read_with_retries,
)
from codetok.errors import InputError
from codetok.hub import Hub

STREAM_BUFFER_BYTES = 4 << 20
HEAD_BYTES = 256 << 10
PROBE_RETRY_SECONDS = 5  # The retry timeout for a source that has not responded yet.

_LOCAL_HOSTNAME = platform.node()
_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "csv",
}


def detect_format(name: str) -> str:
    """Return the format that the suffix of `name` implies, or "tree" for a single document."""
    return _FORMAT_BY_SUFFIX.get(get_inner_suffix(name), "tree")


def _read_range(path: str, start: int, end: int) -> tuple[bytes, os.stat_result]:
    """Return bytes [start, end) of `path`, and its stat result after the read.

    This uses a raw descriptor, since creating a file object takes longer than reading a small file.
    """
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        if start:
            os.lseek(descriptor, start, os.SEEK_SET)
        content = os.read(descriptor, end - start)
        while len(content) < end - start:
            extra_data = os.read(descriptor, end - start - len(content))
            if not extra_data:
                break
            content += extra_data
        return content, os.fstat(descriptor)
    finally:
        os.close(descriptor)


class FileTimestamps(NamedTuple):
    """The modification and status-change times of a local file, in nanoseconds."""

    mtime_ns: int
    ctime_ns: int  # Detects a replacement that preserves mtime.
    hostname: str = _LOCAL_HOSTNAME

    def matches_stat(self, stat_result: os.stat_result) -> bool:
        """Compare mtime, and ctime on the original host only: a worker's copy has its own ctime."""
        ctime_matches = stat_result.st_ctime_ns == self.ctime_ns or self.hostname != _LOCAL_HOSTNAME
        return ctime_matches and stat_result.st_mtime_ns == self.mtime_ns


@dataclass(frozen=True, slots=True)
class DataFile:
    name: str  # for messages; always valid UTF-8
    location: str = field(repr=False)  # an absolute path or a URL
    size: int
    version: str  # changes with the content; "" if unknown
    format: str
    relative_path: str = ""  # from the listed directory; "" for a file given by its own path
    hub: Hub | None = field(default=None, repr=False, compare=False)  # for a file on the Hub
    retry_seconds: float = 0
    timestamps: FileTimestamps | None = None
    etag: str = ""  # the ETag that every HTTP response must match
    was_decompressed: bool = False  # by the HTTP client, regardless of the file's suffix
    downloaded_from: str = field(default="", repr=False)  # the URL, if `location` is a download
    drop_reason: str = ""  # why a filter drops this file of a tree without reading it
    is_explicitly_included: bool = False  # If so, it isn't dropped for its content.
    link_target: str = ""  # resolved, if this is a symlink within its tree
    unsafe_link_reason: str = ""  # why this symlink must not be read as a document of a tree
    # Overrides the source's hold-out fraction. It is 0 or 1 if the path determines the split.
    holdout_fraction: float | None = None
    head: bytes = field(default=b"", repr=False, compare=False)  # its first bytes, once fetched

    @property
    def top_level_directory(self) -> str:
        """The first component of `relative_path`, which `holdout_by: folder` groups by."""
        return self.relative_path.partition("/")[0]

    @property
    def is_remote(self) -> bool:
        return "://" in self.location

    @property
    def headers(self) -> dict[str, str]:
        return (
            self.hub.get_headers_for_url(self.downloaded_from or self.location) if self.hub else {}
        )

    @property
    def compression(self) -> str | None:
        return None if self.was_decompressed else COMPRESSION_BY_SUFFIX.get(get_suffix(self.name))

    def with_head(self) -> DataFile:
        """Return a copy with the first HEAD_BYTES cached, since several checks read them."""
        probe_file = replace(self, retry_seconds=min(self.retry_seconds, PROBE_RETRY_SECONDS))
        return replace(self, head=probe_file.read(0, HEAD_BYTES))

    def read(self, start: int, end: int) -> bytes:
        """Return exactly the bytes in [start, end), with `end` clamped to the file size."""
        end = min(end, self.size)
        if start >= end:
            return b""
        if end <= len(self.head):
            return self.head[start:end]
        if self.is_remote:
            return read_with_retries(lambda: self._fetch(start, end), self.name, self.retry_seconds)
        try:
            content, stat_result = _read_range(self._get_local_path(), start, end)
        except OSError as error:
            raise InputError(
                f"Can't read {self.name}: {error.strerror}. "
                "Make the file readable, or add it to dataset.exclude."
            ) from error
        if stat_result.st_size != self.size or (
            self.timestamps and not self.timestamps.matches_stat(stat_result)
        ):
            raise create_file_changed_error(self.name)
        return content

    def _get_local_path(self) -> str:
        """Return the local path. Download the file if this worker can't access `location`."""
        if not self.downloaded_from or Path(self.location).is_file():
            return self.location
        return download_local_copy(
            self.downloaded_from, self.headers, self.version, self.retry_seconds
        )

    def _fetch(self, start: int, end: int) -> bytes:
        if self.location.startswith(("http://", "https://")):
            content = fetch_range(self.location, self.headers, start, end, self.size, self.etag)
        else:
            content = fetch_with_fsspec(self.location, start, end, self.version)
        if len(content) != end - start:
            raise OSError(f"got {len(content):,} of {end - start:,} bytes")
        return content


class SeekableFile(io.RawIOBase):
    """A file object over a `DataFile`, for libraries that require one."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def fetch(self, start: int, end: int) -> bytes:
        return self.file.read(start, end)

    def read(self, size: int = -1) -> bytes:
        """Read up to `size` bytes. The inherited method copies them twice, with the GIL held."""
        content = self.fetch(self.position, self.file.size if size < 0 else self.position + size)
        self.position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(content)] = content
        return len(content)

    def open_decompressed(self, buffer_bytes: int = STREAM_BUFFER_BYTES) -> IO[bytes]:
        """Return a buffered stream of the decompressed content, for sequential reading."""
        stream = io.BufferedReader(self, min(buffer_bytes, self.file.size + 1))
        return open_decompressor(stream, self.file.compression) if self.file.compression else stream


class PrefetchingFile(SeekableFile):
    """A remote file for sequential reading, which prefetches ranges on parallel connections."""

    def __init__(self, file: DataFile, connections: int) -> None:
        super().__init__(file)
        self._connections = connections
        self._ranges: dict[int, Future[bytes]] = {}

    def fetch(self, start: int, end: int) -> bytes:
        """Return bytes from `start`. The read is short at a range boundary, as raw I/O permits."""
        range_bytes = STREAM_BUFFER_BYTES
        range_start = start - start % range_bytes
        # A sample may need only the start of the file, so the prefetch depth grows with the offset.
        range_count = min(1 + 3 * (range_start // range_bytes), self._connections)
        self._ranges = {
            offset: self._ranges.get(offset)
            or run_in_background(self.file.read, offset, offset + range_bytes)
            for offset in range(range_start, range_start + range_count * range_bytes, range_bytes)
        }
        return self._ranges[range_start].result()[start - range_start : end - range_start]
