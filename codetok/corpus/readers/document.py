"""A reader for a file that is one document: plain text, compressed text or a notebook."""

import json

import msgspec

from codetok.common.files import MAX_POINTER_BYTES, is_lfs_pointer
from codetok.common.paths import COMPRESSION_BY_SUFFIX, get_inner_suffix
from codetok.common.text import format_bytes
from codetok.corpus.readers.json import CHUNK_BYTES
from codetok.corpus.rows import EMPTY_SKIP, MAX_ROW_BYTES, NOT_UTF8, FieldSelection, Skip
from codetok.corpus.storage.compression import DECOMPRESSION_ERRORS
from codetok.corpus.storage.datafile import (
    HEAD_BYTES,
    DataFile,
    SeekableFile,
    detect_format,
)
from codetok.errors import InputError

_BINARY_DETECTION_BYTES = 8000  # as git does
# Checking these endings first avoids the slower suffix parsing for most files.
_CONTAINER_SUFFIXES = (".ipynb", *COMPRESSION_BY_SUFFIX)


class _NotebookCell(msgspec.Struct):
    source: str | list[str] = ""
    input: str | list[str] = ""  # the code of a cell in nbformat 3


class _Worksheet(msgspec.Struct):
    """A notebook, or one worksheet of an nbformat 3 notebook."""

    cells: list[_NotebookCell]


def needs_extraction(file: DataFile, fields: FieldSelection) -> bool:
    """Return whether the document must be decompressed, or extracted from notebook cells."""
    return _is_notebook(file, fields) or _is_compressed_text(file)


def _is_notebook(file: DataFile, fields: FieldSelection) -> bool:
    return (
        fields.notebook_cells
        and _has_container_suffix(file)
        and get_inner_suffix(file.name) == ".ipynb"
    )


def _is_compressed_text(file: DataFile) -> bool:
    """Return whether to decompress `file`. A compressed data file in a tree counts as binary."""
    return (
        _has_container_suffix(file)
        and bool(file.compression)
        and detect_format(file.name) == "tree"
    )


def _has_container_suffix(file: DataFile) -> bool:
    return file.name.lower().endswith(_CONTAINER_SUFFIXES)


def read_document(file: DataFile, fields: FieldSelection) -> bytes | Skip:
    if file.drop_reason:
        return Skip.from_filter(file.drop_reason, file.size)
    is_plain = not _has_container_suffix(file)
    content = (
        _read_uncompressed(file)
        if is_plain or not _is_compressed_text(file)
        else _read_compressed(file)
    )
    if isinstance(content, Skip):
        return content
    if is_lfs_pointer(content):
        return Skip("Git LFS pointer (run `git lfs pull`)", file.size, is_malformed=False)
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError:
        return Skip(NOT_UTF8, file.size, is_malformed=False)
    has_cells = content and not is_plain and _is_notebook(file, fields)
    return (_extract_cell_sources(content) if has_cells else content) or EMPTY_SKIP


def _read_uncompressed(file: DataFile) -> bytes | Skip:
    is_small = file.size < CHUNK_BYTES
    head = file.read(0, file.size if is_small else _BINARY_DETECTION_BYTES)
    if head.find(0, 0, _BINARY_DETECTION_BYTES) >= 0:
        return Skip("binary file", file.size, is_malformed=False)
    _check_size(file, file.size)
    return head if is_small else file.read(0, file.size)


def _read_compressed(file: DataFile) -> bytes | Skip:
    try:
        stream = SeekableFile(file).open_decompressed(HEAD_BYTES)
        parts = [stream.read(_BINARY_DETECTION_BYTES)]
        if 0 in parts[0]:
            return Skip("binary file", file.size, is_malformed=False)
        while part := stream.read(CHUNK_BYTES):
            parts.append(part)
            _check_size(file, sum(map(len, parts)))
    except DECOMPRESSION_ERRORS:
        head = file.read(0, min(file.size, MAX_POINTER_BYTES + 1))
        if is_lfs_pointer(head):
            return head
        return Skip(f"damaged {file.compression} file", file.size)
    return b"".join(parts)


def _check_size(file: DataFile, size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise InputError(
            f"{file.name} exceeds {format_bytes(MAX_ROW_BYTES)}, the most allowed for one "
            "document. Split it, skip it with dataset.exclude, or set dataset.format to read it "
            "as records."
        )


def _extract_cell_sources(content: bytes) -> bytes | Skip:
    """Return the source of every cell, separated by blank lines."""
    try:
        # Unlike msgspec, `json` accepts the NaN values that occur in plot outputs.
        notebook = json.loads(content)
        sheets = [notebook] if "cells" in notebook else notebook["worksheets"]
        cells = (
            cell for sheet in msgspec.convert(sheets, list[_Worksheet]) for cell in sheet.cells
        )
        sources = ("".join(cell.source or cell.input) for cell in cells)
        return "\n\n".join(filter(None, sources)).encode()
    except ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError:
        return Skip("broken notebook", len(content))
