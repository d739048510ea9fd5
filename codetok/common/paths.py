"""Source locations: local paths, globs, `file://` URLs and file suffixes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

GLOB_METACHARACTER = re.compile(r"[*?\[]")
COMPRESSION_BY_SUFFIX = {
    **{".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"},
    **{".bz2": "bz2", ".xz": "xz", ".lzma": "xz", ".lz4": "lz4"},
}


def get_suffix(name: str) -> str:
    """Return the lower-case suffix. `Path.suffix` is too slow to call for every file of a tree."""
    stem, _, suffix = name.rpartition("/")[2].rpartition(".")
    return f".{suffix.lower()}" if stem and suffix else ""


def get_inner_suffix(name: str) -> str:
    """Return the suffix before any compression suffix: .jsonl for a.jsonl and a.jsonl.gz."""
    suffix = get_suffix(name)
    return get_suffix(name.rpartition(".")[0]) if suffix in COMPRESSION_BY_SUFFIX else suffix


def get_uncompressed_name(path: str) -> str:
    """Return the last component of a lower-case path, without any compression suffix."""
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] if name.endswith(tuple(COMPRESSION_BY_SUFFIX)) else name


def get_glob_root(pattern: str) -> Path:
    """Return the directory that a glob searches."""
    return Path(GLOB_METACHARACTER.split(pattern)[0] + "x").parent


def to_local_path(location: str) -> str | None:
    """Return the path or glob that `location` names, or None if it is a remote URL."""
    if location.startswith("file://"):
        path = location.removeprefix("file://").removeprefix("localhost")
        return path if Path(path).exists() else unquote(path, errors="surrogateescape")
    return None if "://" in location else location


def iter_local_roots(locations: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Yield each local path or glob, with the file or directory that it starts from."""
    for location in filter(None, map(to_local_path, locations)):
        path = Path(location).expanduser()
        is_glob = not path.exists() and GLOB_METACHARACTER.search(location)
        yield location, get_glob_root(str(path)) if is_glob else path
