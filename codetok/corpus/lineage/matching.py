"""Finding the lineage records that apply to a path."""

import glob
import os
import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

from codetok.artefact.lineage import Lineage, SourceLineage
from codetok.config import Source, hash_locations
from codetok.corpus.discovery.tree import matches_globs
from codetok.corpus.storage.datafile import DataFile


class RecordMatch(NamedTuple):
    """A record, and a path under one of its roots."""

    job_index: int
    record: SourceLineage
    patterns: list[str]  # the job's globs under that root, or "" for the entire root
    relative_path: str  # from that root, and "" for the root itself

    @property
    def was_listed(self) -> bool:
        """Whether the job's path or glob covers this path, or one of its parent directories."""
        path = PurePosixPath(self.relative_path)
        return any(
            not pattern or re.match(glob.translate(pattern, recursive=True), ancestor.as_posix())
            for pattern in self.patterns
            for ancestor in (path, *path.parents[:-1])
        )

    def is_excluded(self, file: DataFile, *, uses_include: bool, uses_exclude: bool = True) -> bool:
        """Whether the record's patterns reject the file. They never apply to the root itself."""
        settings = self.record.settings if self.relative_path else {}
        if uses_exclude and matches_globs(self.relative_path, settings.get("exclude", ())):
            return True
        # A tree's `include` selects source files, and says nothing about data files in the tree.
        uses_include &= self.record.is_tree == (file.format == "tree")
        include = settings.get("include", ()) if uses_include else ()
        return bool(include) and not matches_globs(self.relative_path, include)


class LineageMatcher:
    """The jobs of a lineage, followed by the current job, which reads `source`."""

    def __init__(self, lineage: Lineage, source: Source) -> None:
        self.lineage = lineage
        self.current = SourceLineage.from_source(source)
        self._records = [
            (index, record)
            for index, job in enumerate([*lineage.jobs, [self.current]])
            for record in job
        ]
        self._matches_by_root: dict[str, list[RecordMatch]] = defaultdict(list)
        for index, record in self._records:
            for root_hash, patterns in record.roots.items():
                self._matches_by_root[root_hash].append(RecordMatch(index, record, patterns, ""))
        self._matches_by_directory: dict[str, list[RecordMatch]] = {}
        self._resolved_directories: dict[str, str] = {}

    def resolve_path(self, file: DataFile) -> str:
        """Return a local file's path under a resolved root. A symlink in a tree is not followed."""
        if not file.relative_path:
            return os.path.realpath(file.location)
        directory, _, name = file.location.rpartition("/")
        if directory not in self._resolved_directories:
            self._resolved_directories[directory] = os.path.realpath(directory or "/").rstrip("/")
        return f"{self._resolved_directories[directory]}/{name}"

    def match_file(self, file: DataFile, *, follows_link: bool = False) -> list[RecordMatch]:
        """Return the records that apply to `file`, oldest first. The current job's is last."""
        if file.timestamps:
            path = (follows_link and file.link_target) or self.resolve_path(file)
            matches = self._match_path(path)
            if matches and matches[-1].record is self.current:
                return matches
        # A remote source has no local root, so it is matched by its identity.
        return [
            RecordMatch(index, record, [""], file.relative_path)
            for index, record in self._records
            if record.identity == self.current.identity
        ]

    def match_directory(self, directory: str) -> list[RecordMatch]:
        """Like `match_file`, for a resolved path. The result is cached."""
        if directory not in self._matches_by_directory:
            self._matches_by_directory[directory] = self._match_path(directory)
        return self._matches_by_directory[directory]

    def _match_path(self, path: str) -> list[RecordMatch]:
        parent, separator, name = path.rpartition("/")
        matches = [
            RecordMatch(index, record, patterns, f"{prefix}/{name}" if prefix else name)
            for index, record, patterns, prefix in (
                self.match_directory(parent) if separator else ()
            )
        ]
        root_matches = self._matches_by_root.get(hash_locations([path or "/"]))
        return (
            sorted([*root_matches, *matches], key=lambda match: match.job_index)
            if root_matches
            else matches
        )
