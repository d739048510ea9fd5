"""Overwrite protection for every command that writes files.

codetok replaces only files that it wrote, and never an input of the command. Call `check_outputs`
before any long-running work, with every path that the command may replace or move.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from codetok.artefact.manifest import MANIFEST_FILE, read_manifest
from codetok.common.cache import DiskCache
from codetok.common.files import (
    WORK_DIRECTORY,
    compute_sha256,
    is_temporary,
    remove_stale_temp_files,
    write_json,
)
from codetok.errors import InputError
from codetok.tokenizer.files.gguf_header import read_gguf_file
from codetok.tokenizer.files.tiktoken import get_sidecar_path

OutputKind = Literal[
    "tokenizer's file",
    "report",
    "page",
    "tiktoken file",
    "GGUF file",
    "data file",
    "leftover",
]

# The files that codetok may write in an output directory, in .gitignore syntax. They are excluded
# from corpora.
OUTPUT_PATTERNS = (
    *(WORK_DIRECTORY, "/previous/", "/exports/", "/additional_chat_templates/", "/*.html"),
    *("/tokenizer.json", "/tokenizer_config.json", "/chat_template.jinja", "/manifest.json"),
    *("/counts.parquet", "/heldout.jsonl", "/new_tokens.json", "/id_map.json", ".*.part"),
    *("/unscaled_counts.parquet", "/left_out.jsonl", "/lineage.json", "/tokenizer.model"),
    *("eval.json", "report.html", "sweep.json", "sweep.html", "*.tiktoken", "*.tiktoken.json"),
)
_DATA_FILE_BY_REPORT = {"report.html": "eval.json", "sweep.html": "sweep.json"}
_SIDECAR_SUFFIX = ".codetok"
_VERIFIED_CHECKSUMS = DiskCache("checksums")
_HEADER_BYTES = 4096
_HTML_SIGNATURE = b'<meta name="generator" content="codetok '
# codetok's JSON files start with `format_version`, and the next key identifies their kind.
_JSON_SIGNATURE = re.compile(rb'\{\s*"format_version": *\d+,\s*"(\w+)"')
_KIND_BY_KEY: dict[bytes, OutputKind] = {
    b"codetok_version": "report",
    b"folder": "report",
    b"pattern": "tiktoken file",
}


class _OwnershipRecord(msgspec.Struct):
    """The sidecar of an output file whose format has no field that could identify codetok."""

    kind: OutputKind
    sha256: str
    format_version: int = 1


def check_outputs(outputs: Iterable[Path], *, input_paths: Iterable[Path] = (), fix: str) -> None:
    """Raise InputError if writing an output would overwrite an input or a user's file.

    A directory is checked recursively. `fix` ends the message, as in "choose another --out".
    """
    inputs = [path for path in input_paths if path.is_file()]
    for output in outputs:
        _check_parent_writable(output, fix)
        remove_stale_temp_files(output.parent)
        for path in iter_files_under(output):
            if path.is_file() and any(map(path.samefile, inputs)):
                raise InputError(
                    f"This command reads {path}, and would overwrite the input with its output. "
                    f"Read a copy of it, or {fix}."
                )
            if not _detect_output_kind(path):
                raise InputError(
                    f"{path} would be replaced, and codetok didn't write it. Move it, or {fix}."
                )


def check_output_file(
    path: Path, kind: OutputKind, *, input_paths: Iterable[Path] = (), fix: str
) -> None:
    """Check `path` as `check_outputs` does, and require an existing file to be of type `kind`.

    For example, an HTML page must not replace a tokenizer, although codetok wrote both.
    """
    if path.is_dir():
        raise InputError(
            f"{path} is a directory, but the output is a single file. To continue, {fix}."
        )
    check_outputs([path], input_paths=input_paths, fix=fix)
    existing_kind = _detect_output_kind(path)
    if path.is_file() and existing_kind not in (kind, "leftover"):
        raise InputError(
            f"{path} is a {existing_kind}, which would be overwritten. Move it, or {fix}."
        )


def record_ownership(path: Path, kind: OutputKind) -> None:
    """Record in a hidden file beside `path` that codetok wrote it."""
    digest = compute_sha256(path)
    write_json(_get_sidecar_path(path), _OwnershipRecord(kind, digest))
    cache_checksum(path, digest)


def get_recorded_kind(path: Path) -> OutputKind | None:
    """Return the kind in the ownership record of `path`, or None if no record matches the file."""
    try:
        record = msgspec.json.decode(_get_sidecar_path(path).read_bytes(), type=_OwnershipRecord)
    except OSError, msgspec.DecodeError:
        return None
    return record.kind if has_checksum(path, record.sha256) else None


def is_sidecar_name(name: str) -> bool:
    return name.startswith(".") and name.endswith(_SIDECAR_SUFFIX) and name != _SIDECAR_SUFFIX


def has_checksum(path: Path, digest: str) -> bool:
    """Return whether `path` is a file with SHA-256 `digest`. A match is cached until it changes."""
    if not path.is_file():
        return False
    fingerprint = get_stat_fingerprint(path)
    if _VERIFIED_CHECKSUMS.contains(fingerprint + digest):
        return True
    if compute_sha256(path) != digest or get_stat_fingerprint(path) != fingerprint:
        return False
    _VERIFIED_CHECKSUMS.store(fingerprint + digest)
    return True


def cache_checksum(path: Path, digest: str) -> None:
    """Cache the known SHA-256 of `path`, so that `has_checksum` needn't read the file."""
    _VERIFIED_CHECKSUMS.store(get_stat_fingerprint(path) + digest)


def get_stat_fingerprint(path: Path) -> str:
    """Return a string that changes whenever the file is written or replaced."""
    file_stat = path.stat()
    return f"{file_stat.st_ino}-{file_stat.st_size}-{file_stat.st_mtime_ns}-{file_stat.st_ctime_ns}"


def iter_files_under(path: Path) -> Iterator[Path]:
    """Yield every non-directory entry under `path`, or `path` itself if it is not a directory."""
    if path.is_dir():
        for directory, _, names in os.walk(path):
            yield from (Path(directory, name) for name in sorted(names))
    elif os.path.lexists(path):
        yield path


def _check_parent_writable(output: Path, fix: str) -> None:
    ancestor = next(
        directory for directory in output.absolute().parents if os.path.lexists(directory)
    )
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        problem = "is read-only" if ancestor.is_dir() else "isn't a directory"
        raise InputError(f"Can't write {output}: {ancestor} {problem}. Fix that, or {fix}.")


def _detect_output_kind(path: Path) -> OutputKind | None:
    """Return the kind of codetok output that `path` is, or None if codetok didn't write it."""
    if not path.is_file():
        return None
    if _is_listed_in_manifest(path):
        return "tokenizer's file"
    if not path.stat().st_size or is_temporary(path):
        return "leftover"
    return _detect_kind_by_signature(path) or get_recorded_kind(path)


def _is_listed_in_manifest(path: Path) -> bool:
    """Return whether a manifest in the parent or grandparent directory lists `path`."""
    for directory in path.absolute().parents[:2]:
        name = path.absolute().relative_to(directory).as_posix()
        with suppress(InputError):
            manifest = read_manifest(directory)
            if manifest and name in (MANIFEST_FILE, *manifest.files):
                return True
    return False


def _detect_kind_by_signature(path: Path) -> OutputKind | None:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header.startswith(b"GGUF"):
        return "GGUF file" if _is_codetok_gguf(path) else None
    signature = _JSON_SIGNATURE.match(header)
    if signature:
        return _KIND_BY_KEY.get(signature[1])
    if header.startswith(b"<!doctype html>") and _HTML_SIGNATURE in header:
        json_name = _DATA_FILE_BY_REPORT.get(path.name)
        return "report" if json_name and path.with_name(json_name).exists() else "page"
    is_rank_file = (
        get_sidecar_path(path).is_file()
        and _detect_kind_by_signature(get_sidecar_path(path)) == "tiktoken file"
    )
    return "tiktoken file" if is_rank_file else None


def _is_codetok_gguf(path: Path) -> bool:
    """Return whether the GGUF file has only a vocabulary. llama.cpp's also have model keys."""
    try:
        header = read_gguf_file(path)
    except InputError:
        return False
    non_tokenizer_keys = [key for key in header.values if not key.startswith("tokenizer.")]
    return not header.shapes and non_tokenizer_keys == ["general.architecture"]


def _get_sidecar_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{_SIDECAR_SUFFIX}")
