"""lineage.json: how the source files behind a tokenizer were selected and split.

`extend`, `prune`, `adapt` and `export` propagate it, and `corpus.lineage` applies it. It stores
hashes instead of paths, because it is also saved beside a model.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from codetok.artefact.manifest import Manifest, read_manifest
from codetok.common.files import check_format_version, encode_json, read_text
from codetok.common.paths import iter_local_roots
from codetok.config import SELECTION_KEYS, Source, hash_locations
from codetok.errors import InputError, summarize_error

FORMAT_VERSION = 1
LINEAGE_FILE = "lineage.json"
_MAX_FILE_BYTES = 100_000_000


class SourceLineage(msgspec.Struct, kw_only=True):
    """How one job read one source."""

    identity: str  # `Source.identity`
    # By `hash_locations` of each resolved local root: the globs under it, or "" for all of it.
    roots: dict[str, list[str]]
    # The SELECTION_KEYS that the user set. The others were inherited, or had their defaults.
    settings: dict[str, Any]
    is_tree: bool = False
    holds_out_by_text: bool = False  # Releases up to 0.3.0 split a tree by each file's text.

    @classmethod
    def from_source(cls, source: Source) -> SourceLineage:
        roots: dict[str, list[str]] = {}
        for location, root in iter_local_roots(source.paths):
            pattern = "/".join(Path(location).expanduser().parts[len(root.parts) :])
            roots.setdefault(hash_locations([str(root.resolve())]), []).append(pattern)
        return cls(identity=source.identity, roots=roots, settings=_get_explicit_settings(source))


class Lineage(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    jobs: list[list[SourceLineage]] = []  # oldest first, each with its sources
    # XXH3 of each saved held-out file of a tree, which identifies it after a move or a copy.
    held_out_hashes: list[int] = []

    def concatenate(self, other: Lineage) -> Lineage:
        """Return this lineage followed by the jobs of `other` that it lacks."""
        return Lineage(
            jobs=[*self.jobs, *(job for job in other.jobs if job and job not in self.jobs)],
            held_out_hashes=sorted({*self.held_out_hashes, *other.held_out_hashes}),
        )

    def to_files(self) -> dict[str, bytes]:
        """Return the content of lineage.json by name, or nothing if no job is recorded."""
        return {LINEAGE_FILE: encode_json(self)} if any(self.jobs) else {}


def read_lineage(directory: Path | None) -> Lineage:
    """Return the lineage of the tokenizer in `directory`, which is empty if none is recorded.

    Raises:
        InputError: lineage.json is corrupt, or has a newer format version.
    """
    if directory is None or not (path := directory / LINEAGE_FILE).is_file():
        manifest = read_manifest(directory)
        return Lineage(jobs=[list(_migrate_manifest(manifest))] if manifest else [])
    try:
        content = msgspec.json.decode(read_text(path, "a lineage file", _MAX_FILE_BYTES), type=dict)
        version = msgspec.convert(content.get("format_version"), int)
        check_format_version(path, version, FORMAT_VERSION)
        lineage = msgspec.convert(content, Lineage)
        for job in lineage.jobs:
            for record in job:
                source = Source.model_validate(record.settings | {"path": "."})
                record.settings = _get_explicit_settings(source)
    except (msgspec.DecodeError, ValidationError) as error:
        raise InputError(
            f"{path} is corrupt: {summarize_error(error)}. Restore it, or remove it and set "
            "dataset.exclude and dataset.holdout as in training."
        ) from error
    return lineage


def _get_explicit_settings(source: Source) -> dict[str, Any]:
    return {key: getattr(source, key) for key in SELECTION_KEYS if key in source.model_fields_set}


def _migrate_manifest(manifest: Manifest) -> Iterator[SourceLineage]:
    """Derive lineage from a manifest, which is all that releases up to 0.3.0 stored.

    The manifest has every setting, including defaults, and unresolved paths.
    """
    fields = Source.model_fields
    for record, settings in zip(manifest.sources, manifest.source_settings, strict=False):
        source = Source(**{key: settings[key] for key in settings.keys() & fields.keys()})
        if source.kind == "counts" or manifest.demonstration:
            continue
        lineage = SourceLineage.from_source(source)
        lineage.is_tree = bool(record.by_extension)
        lineage.holds_out_by_text = True
        lineage.settings = {k: v for k, v in lineage.settings.items() if v != fields[k].default}
        if record.identity not in ("", source.identity):
            # The paths were relative to another working directory. The identity of a source with
            # one path is also the hash of its root.
            lineage.identity = record.identity
            lineage.roots = {record.identity: [""]}
        yield lineage
