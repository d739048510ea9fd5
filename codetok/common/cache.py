"""An on-disk cache of expensive results, keyed by a hash of everything that they depend on.

The cache never affects a result, so deleting it is safe. It contains machine code, so it is private
to its user: an entry that anyone else could have written is recomputed, as is a corrupt one.
"""

import logging
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import tokenizers
from platformdirs import user_cache_path
from xxhash import xxh3_128, xxh3_128_hexdigest

from codetok.common.files import read_checksummed, write_checksummed
from codetok.common.version import IMPORT_TIME_NS
from codetok.errors import CodetokError

logger = logging.getLogger(__name__)

_MAX_DIRECTORY_BYTES = 300_000_000
_MAX_IDLE_SECONDS = 30 * 24 * 3600
# Eviction lists the directory, so a smaller entry triggers it only once per process.
_MIN_BYTES_TO_TRIGGER_EVICTION = 100_000
_PACKAGE_DIRECTORY = Path(__file__).parents[1]

_evicted_directories: set[Path] = set()


@dataclass(frozen=True)
class DiskCache:
    """One subdirectory of the cache.

    Attributes:
        name: The subdirectory's name.
        sources: The subpackage whose source determines the results: "." for all, "" for none.
        root_variable: An environment variable that overrides the user's cache directory.
    """

    name: str
    sources: str = ""
    root_variable: str = ""

    @property
    def directory(self) -> Path:
        root = os.environ.get(self.root_variable) or user_cache_path()
        return Path(root).expanduser() / "codetok" / self.name

    def load_or_compute[T](self, key: str | bytes, result_type: Any, compute: Callable[[], T]) -> T:
        """Return the cached result for `key`, or else cache and return `compute()`.

        `result_type` is a type that msgspec can decode, and may contain NumPy arrays.
        """
        path = self._get_entry_path(key)
        with suppress(OSError, msgspec.DecodeError):
            if path and _is_trusted(path) and (content := read_checksummed(path, path.name)):
                with suppress(OSError):
                    os.utime(path)
                result = msgspec.msgpack.decode(content, type=result_type, dec_hook=_decode_array)
                return cast(T, result)
        computed = compute()
        self.store(key, computed)
        return computed

    def contains(self, key: str | bytes) -> bool:
        path = self._get_entry_path(key)
        return path is not None and _is_trusted(path)

    def store(self, key: str | bytes, result: object = None) -> None:
        """Cache `result`, unless the cache is not writable or `sources` has been edited."""
        path = self._get_entry_path(key)
        # `result` may come from a module that was imported after an edit, and `path` from before.
        if path is None or _is_modified_since_import(self.sources):
            return
        with suppress(CodetokError, OSError):
            if all(map(_create_private_directory, (path.parent.parent, path.parent))):
                content = msgspec.msgpack.encode(result, enc_hook=_encode_array)
                write_checksummed(path, content, path.name, mode=0o600)
                is_large = len(content) >= _MIN_BYTES_TO_TRIGGER_EVICTION
                if is_large or path.parent not in _evicted_directories:
                    _evict_entries(path.parent)

    def _get_entry_path(self, key: str | bytes) -> Path | None:
        source_digest = _hash_sources(self.sources)
        if source_digest is None:
            return None
        key = key.encode() if isinstance(key, str) else key
        return self.directory / xxh3_128_hexdigest(source_digest + key)


def _iter_source_files(sources: str) -> Iterator[Path]:
    yield from sorted((_PACKAGE_DIRECTORY / sources).rglob("*.py")) if sources else ()


def _is_modified_since_import(sources: str) -> bool:
    """Return whether the source files may differ from the running code, as after `git pull`."""
    return any(path.stat().st_ctime_ns > IMPORT_TIME_NS for path in _iter_source_files(sources))


@cache
def _hash_sources(sources: str) -> bytes | None:
    digest = xxh3_128(tokenizers.__version__.encode())
    for path in _iter_source_files(sources):
        digest.update(path.read_bytes())
    return None if _is_modified_since_import(sources) else digest.digest()


def _is_owned(file_stat: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or file_stat.st_uid == os.geteuid()


def _is_private(file_stat: os.stat_result) -> bool:
    """Return whether only this user can write the file. Mode bits are ignored on Windows."""
    is_shared = hasattr(os, "geteuid") and file_stat.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return _is_owned(file_stat) and not is_shared


def _is_trusted(entry_path: Path) -> bool:
    try:
        return all(_is_private(path.stat()) for path in (entry_path, *entry_path.parents[:2]))
    except OSError:
        return False


def _create_private_directory(directory: Path) -> bool:
    """Create `directory` with mode 0700, or restore that mode. Return whether it can be used."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    file_stat = directory.stat()
    if _is_private(file_stat):
        return True
    if not _is_owned(file_stat) or directory.is_symlink():
        _warn_unusable(directory)
        return False
    directory.chmod(0o700)
    for path in directory.iterdir():  # Anyone could have created or replaced these.
        _remove_entry(path)
    return True


@cache
def _warn_unusable(directory: Path) -> None:
    logger.warning(
        "The cache directory %s is writable by another user, so it is not used. Set "
        "XDG_CACHE_HOME to a directory that you own.",
        directory,
    )


def _evict_entries(directory: Path) -> None:
    """Remove idle entries, and the least recently used ones above the size limit."""
    _evicted_directories.add(directory)
    entries = [(path.lstat(), path) for path in directory.iterdir()]
    total_bytes = 0
    for file_stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total_bytes += file_stat.st_size
        if (
            total_bytes > _MAX_DIRECTORY_BYTES
            or time.time() - file_stat.st_mtime > _MAX_IDLE_SECONDS
        ):
            _remove_entry(path)


def _remove_entry(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def _encode_array(array: Any) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.str, array.shape, np.ascontiguousarray(array).reshape(-1).data


def _decode_array(array_type: type, encoded: tuple[str, list[int], bytes]) -> Any:
    dtype, shape, content = encoded
    return np.frombuffer(content, dtype).reshape(shape)
