"""The repository name and file path in each file's header, for `pack --repository`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from codetok.common.languages import PATH_COLUMNS, REPOSITORY_COLUMNS
from codetok.common.paths import iter_local_roots
from codetok.common.text import escape_non_utf8
from codetok.config import Source
from codetok.corpus.read import Corpus
from codetok.corpus.rows import RowChunk
from codetok.corpus.storage.datafile import DataFile


class FileHeader(NamedTuple):
    repository: str
    path: str


def get_absolute_roots(source: Source) -> list[Path]:
    """Resolve the source's local roots in the driver: a worker's working directory can differ."""
    return [Path(os.path.abspath(root)) for _, root in iter_local_roots(source.paths)]  # noqa: PTH100


def supports_file_headers(corpus: Corpus) -> bool:
    if corpus.is_tree:
        return True
    names = set(corpus.read_field_names())
    is_text = corpus.source.kind == "text"
    return is_text and not (names.isdisjoint(REPOSITORY_COLUMNS) or names.isdisjoint(PATH_COLUMNS))


def build_file_headers(
    rows: RowChunk, roots: list[Path], source_label: str
) -> list[FileHeader | None]:
    """Return each row's header, or None if the row lacks a repository name or a path."""
    if rows.is_file_per_row:
        return [get_file_header(location.file, roots, source_label) for location in rows.locations]
    return [_read_record_header(rows.get_metadata(location)) for location in rows.locations]


def _read_record_header(row: dict[str, Any]) -> FileHeader | None:
    repository = _find_first_name(row, REPOSITORY_COLUMNS)
    path = _find_first_name(row, PATH_COLUMNS).lstrip("/")
    return FileHeader(repository, path) if repository and path else None


def _find_first_name(row: dict[str, Any], columns: Iterable[str]) -> str:
    """Return the first non-empty value in `columns` without a newline, which would end a header."""
    names = (value.strip() for value in map(row.get, columns) if isinstance(value, str))
    return escape_non_utf8(next((name for name in names if name and "\n" not in name), ""))


def get_file_header(file: DataFile, roots: list[Path], source_label: str) -> FileHeader:
    """Name `file` relative to its nearest enclosing repository in the source, or its root."""
    path = Path(file.location)
    root = next(filter(path.is_relative_to, roots), None)
    if root is None:
        name = source_label.partition("::")[0].rstrip("/")
        relative_path = file.name.partition("::")[0].removeprefix(f"{name}/")
        return FileHeader(name.rpartition("/")[2], relative_path.rpartition("://")[2])
    repository_root = _find_repository_root(path.parent, root)
    return FileHeader(
        escape_non_utf8(repository_root.name),
        escape_non_utf8(path.relative_to(repository_root).as_posix()),
    )


def _find_repository_root(directory: Path, root: Path) -> Path:
    ancestors = (path for path in (directory, *directory.parents) if path.is_relative_to(root))
    repositories = (path for path in ancestors if (path / ".git").exists())
    return next(repositories, root if root.is_dir() else directory)
