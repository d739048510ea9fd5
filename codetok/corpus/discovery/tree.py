"""Walking a directory or glob, and selecting the files that belong to the corpus."""

import glob
import math
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pathspec import PathSpec

from codetok.artefact.ownership import OUTPUT_PATTERNS, get_recorded_kind, is_sidecar_name
from codetok.common.files import PACK_DIRECTORY, WORK_DIRECTORY
from codetok.common.text import escape_non_utf8
from codetok.config import Source
from codetok.corpus.discovery.git import GitRepository
from codetok.corpus.discovery.ignore import IgnoreRules
from codetok.corpus.rows import Skip
from codetok.corpus.stats import ReadStats
from codetok.corpus.storage.datafile import DataFile, FileTimestamps, detect_format
from codetok.errors import InputError
from codetok.filters.base import DocumentFilter
from codetok.filters.registry import find_filter
from codetok.filters.secrets.filter import SECRETS_FILE

IGNORED = "ignored by .gitignore"
CODETOK_OUTPUT = "codetok output"
_VERSION_CONTROL_NAMES = {".git", ".hg", ".svn", ".bzr", ".jj", "CVS"}
_CACHE_DIRECTORY_NAMES = {
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".hypothesis",
    ".cache",
}
_SKIP_REASON_BY_DIRECTORY = {
    **dict.fromkeys(_VERSION_CONTROL_NAMES, "version-control folder"),
    **dict.fromkeys(_CACHE_DIRECTORY_NAMES, "cache folder"),
    **dict.fromkeys((".venv", ".tox", ".nox"), "virtual environment"),
    **{name: name for name in ("node_modules", "site-packages", ".ipynb_checkpoints")},
}
_VIRTUALENV_MARKERS = ("pyvenv.cfg", "conda-meta", "bin/activate")


def stat_local_file(path: str, relative_path: str = "") -> DataFile:
    stat_result = os.stat(path)  # noqa: PTH116  Path() is slow per file.
    if not stat.S_ISREG(stat_result.st_mode):
        raise OSError(0, "Not a regular file")
    timestamps = FileTimestamps(stat_result.st_mtime_ns, stat_result.st_ctime_ns)
    version = f"{timestamps.mtime_ns}-{timestamps.ctime_ns}"
    name = escape_non_utf8(path)
    location = os.path.abspath(path)  # noqa: PTH100
    return DataFile(
        name,
        location,
        stat_result.st_size,
        version,
        detect_format(path),
        relative_path,
        timestamps=timestamps,
    )


def matches_globs(relative_path: str, globs: tuple[str, ...]) -> bool:
    """Match as .gitignore does, except that a glob without a leading slash matches at any depth."""
    return bool(globs) and _compile_globs(globs).match_file(relative_path)


@lru_cache(maxsize=256)
def _compile_globs(globs: tuple[str, ...]) -> PathSpec[Any]:
    patterns = (glob.replace("\\", "/").removeprefix("./").rstrip("/") for glob in globs)
    lines = [pattern if pattern.startswith("/") else f"**/{pattern}" for pattern in patterns]
    return PathSpec.from_lines("gitignore", lines)


@dataclass(frozen=True)
class _DirectoryRules:
    """A directory that is being walked, and the rules that apply in it."""

    absolute_path: str  # "" for a directory of a remote source
    relative_path: str  # from the source's root; it ends in a slash unless it is empty
    include: tuple[str, ...]
    skips_env_files: bool  # False if the `secrets` filter drops and reports them instead
    ignore_rules: tuple[IgnoreRules, ...] = ()  # the innermost first
    output_rules: tuple[IgnoreRules, ...] = ()  # one per enclosing output directory
    attributes: tuple[tuple[str, IgnoreRules], ...] = ()  # from .gitattributes, innermost first
    repository: GitRepository | None = None
    is_ignored: bool = False  # It is entered only for the files that git tracks.

    def is_tracked(self, name: str) -> bool:
        return bool(self.repository and self.repository.is_tracked(f"{self.absolute_path}/{name}"))

    def get_attribute(self, attribute: str, name: str) -> bool | None:
        """Return whether .gitattributes sets or unsets `attribute` for a file, or else None."""
        values = (
            rules.match_entry(self.absolute_path, name)
            for key, rules in self.attributes
            if key == attribute
        )
        return next((value for value in values if value is not None), None)

    def get_skip_reason(self, name: str) -> str | None:
        """Return an entry's default skip reason, or None. A directory's `name` ends in "/"."""
        if any(rules.match_entry(self.absolute_path, name) for rules in self.output_rules):
            return CODETOK_OUTPUT
        if name.endswith("/"):
            reason = _SKIP_REASON_BY_DIRECTORY.get(name[:-1]) or self._classify_directory(name[:-1])
            if reason:
                return reason
        elif name in _VERSION_CONTROL_NAMES:
            return "version-control file"
        elif self.skips_env_files and (name == ".env" or name.startswith(".env.")):
            return SECRETS_FILE
        elif is_sidecar_name(name):
            return "codetok ownership record"
        elif self._is_codetok_data_file(name):
            return CODETOK_OUTPUT
        for rules in self.ignore_rules:
            is_ignored = rules.match_entry(self.absolute_path, name)
            if is_ignored is not None:
                return IGNORED if is_ignored else None
        return None

    def _is_codetok_data_file(self, name: str) -> bool:
        is_candidate = self.absolute_path and name.lower().endswith((".jsonl", ".parquet"))
        return bool(is_candidate and get_recorded_kind(Path(self.absolute_path, name)))

    def _classify_directory(self, name: str) -> str | None:
        if not self.absolute_path:
            return None
        path = f"{self.absolute_path}/{name}"
        if os.path.islink(path):  # noqa: PTH114
            return "linked folder"
        if _contains_entry(path, f"{WORK_DIRECTORY}/{PACK_DIRECTORY}"):
            return CODETOK_OUTPUT
        is_environment = any(_contains_entry(path, marker) for marker in _VIRTUALENV_MARKERS)
        return "virtual environment" if is_environment else None

    def find_overriding_globs(self, name: str) -> tuple[str, ...]:
        """Return the `include` globs that explicitly select the skipped entry `name`.

        `build/**` and `*.log` qualify, since they would themselves be skipped. `*.py` doesn't.
        """
        basename = name.rstrip("/")
        slash = "/" if name.endswith("/") else ""
        return tuple(
            pattern
            for pattern in self.include
            if any(
                part.strip("*")
                and matches_globs(basename, (part,))
                and self.get_skip_reason(part + slash)
                for part in re.split(r"[/\\]", pattern)
            )
        )


class TreeWalker:
    """Selects the files under one root, and counts each skipped entry in `skip_stats`."""

    def __init__(self, source: Source, skip_stats: ReadStats, root: str | None = None) -> None:
        """Walk the local directory `root`. If it is None, files are selected by path alone."""
        self.source = source
        self.skip_stats = skip_stats
        self.root = root or ""
        self._filters = source.create_filters(is_tree=True)
        root_rules = _DirectoryRules(
            "", "", source.include, skips_env_files=not self._filters.check_path(".env", 0)
        )
        if root is not None:
            root_rules = self._build_root_rules(root_rules, Path(root))
        self._rules_by_directory: dict[str, _DirectoryRules | None] = {"": root_rules}

    def walk(self, relative_path: str = "") -> Iterator[DataFile]:
        """Yield the files under a directory, in an order that is independent of the file system."""
        pending = [relative_path]
        while pending:
            relative_path = pending.pop()
            if self._get_directory_rules(relative_path) is None:
                continue
            try:
                with os.scandir(self._join_root(relative_path)) as scanner:
                    entries = sorted(
                        (entry.name, _is_directory(entry), entry.is_symlink()) for entry in scanner
                    )
            except OSError as error:
                raise InputError(
                    f"Can't list {error.filename}: {error.strerror}. "
                    "Make the directory readable, or add it to dataset.exclude."
                ) from error
            pending += [
                f"{relative_path}{name}/" for name, is_directory, _ in entries[::-1] if is_directory
            ]
            for name, is_directory, is_link in entries:
                if not is_directory:
                    yield from self._visit_file(
                        relative_path + name, self._join_root(relative_path + name), is_link
                    )

    def expand_glob(self, pattern: str) -> Iterator[DataFile]:
        """Yield the files that `pattern` matches, and the files in the directories it matches."""
        root = Path(self.root)
        relative_pattern = "/".join(Path(pattern).parts[len(root.parts) :])
        # Unlike `glob.glob`, `Path.glob` does not follow symlinks under `**`, and so cannot loop.
        # It also matches hidden names, which a shell does not, so those are filtered out.
        shell_regex = re.compile(glob.translate(relative_pattern, recursive=True))
        for match in sorted(set(root.glob(relative_pattern)), key=str):
            relative_path = "/".join(match.parts[len(root.parts) :])
            if not shell_regex.match(relative_path):
                continue
            if not match.is_dir():
                yield from self._visit_file(relative_path, str(match), match.is_symlink())
            elif "**" not in pattern:  # With **, the glob already matches the nested files.
                yield from self.walk(f"{relative_path}/")

    def accept_file(self, relative_path: str) -> bool:
        """Return whether to read the file at `relative_path`, and count it as skipped if not."""
        name = relative_path.rpartition("/")[2]
        rules = self._get_directory_rules(relative_path.removesuffix(name))
        if rules is None:
            return False
        is_included = not rules.include or matches_globs(relative_path, rules.include)
        if not is_included or matches_globs(relative_path, self.source.exclude):
            self._record_skip("left out by include or exclude", relative_path)
            return False
        reason = rules.get_skip_reason(name) or (IGNORED if rules.is_ignored else None)
        if (
            not reason
            or rules.find_overriding_globs(name)
            or (reason == IGNORED and rules.is_tracked(name))
        ):
            return True
        self._record_skip(reason, relative_path)
        return False

    def annotate_file(self, file: DataFile, relative_path: str) -> DataFile:
        """Set an accepted file's filter flags from its name, `include` and .gitattributes."""
        if not self._filters:
            return file
        name = relative_path.rpartition("/")[2]
        rules = self._rules_by_directory[relative_path.removesuffix(name)]
        assert rules
        reason = self._filters.check_path(
            file.location if file.timestamps else file.name, file.size
        )
        if self._is_explicitly_included(relative_path, reason):
            return replace(file, is_explicitly_included=True)
        for attribute, attribute_reason in self._filters.git_attributes.items():
            value = rules.get_attribute(attribute, name)
            if value:
                reason = reason or attribute_reason
            elif value is False and (find_filter(reason) or DocumentFilter).is_overridable:
                return replace(file, is_explicitly_included=True)
        return replace(file, drop_reason=reason) if reason else file

    def _is_explicitly_included(self, relative_path: str, reason: str) -> bool:
        """Return whether an `include` glob exempts the file from the filters.

        The glob's last component must be the file's exact name, or be dropped for the same
        `reason`. So `*.json` includes large JSON files, but neither lock files nor credentials.
        """
        name = relative_path.rpartition("/")[2]
        for pattern in self.source.include:
            last_component = re.split(r"[/\\]", pattern)[-1]
            is_explicit = last_component == name or (
                reason and self._filters.check_path(last_component, math.inf) == reason
            )
            if is_explicit and matches_globs(relative_path, (pattern,)):
                return True
        return False

    def _visit_file(self, relative_path: str, path: str, is_link: bool) -> Iterator[DataFile]:
        if self.accept_file(relative_path):
            try:
                file = self.annotate_file(stat_local_file(path, relative_path), relative_path)
                yield self._apply_link_target(file) if is_link else file
            except OSError:
                self._record_skip("broken link or special file", path)

    def _apply_link_target(self, link: DataFile) -> DataFile:
        """Apply to a symlink the rules that its target is subject to."""
        target = Path(link.location).resolve()
        root = Path(self.root).resolve()
        if not target.is_relative_to(root):
            return replace(link, unsafe_link_reason="symlink to a file outside the tree")
        relative_path = target.relative_to(root).as_posix()
        if not self._link_target_walker.accept_file(relative_path):
            return replace(link, unsafe_link_reason="symlink to a skipped file")
        reason = self._link_target_walker.annotate_file(
            stat_local_file(str(target)), relative_path
        ).drop_reason
        return replace(link, drop_reason=reason or link.drop_reason, link_target=str(target))

    @cached_property
    def _link_target_walker(self) -> TreeWalker:
        """A walker of the same root for symlink targets, which need not match `include`."""
        return TreeWalker(self.source.model_copy(update={"include": ()}), ReadStats(), self.root)

    def _get_directory_rules(self, relative_path: str) -> _DirectoryRules | None:
        """Return a directory's rules, or None if it is skipped. The result is cached."""
        if relative_path not in self._rules_by_directory:
            rules = self._rules_by_directory[""]
            path = ""
            for name in re.findall("[^/]*/", relative_path):
                path += name
                if path not in self._rules_by_directory:
                    self._rules_by_directory[path] = rules and self._enter_directory(rules, name)
                rules = self._rules_by_directory[path]
        return self._rules_by_directory[relative_path]

    def _enter_directory(self, parent: _DirectoryRules, name: str) -> _DirectoryRules | None:
        relative_path = parent.relative_path + name
        absolute_path = parent.absolute_path and f"{parent.absolute_path.rstrip('/')}/{name[:-1]}"
        rules = replace(parent, absolute_path=absolute_path, relative_path=relative_path)
        if matches_globs(relative_path[:-1], self.source.exclude):
            self._record_skip("excluded folder", self._join_root(relative_path[:-1]))
            return None
        reason = parent.get_skip_reason(name) or (IGNORED if parent.is_ignored else None)
        overriding_globs = parent.find_overriding_globs(name) if reason else ()
        if overriding_globs:
            rules = replace(
                rules, include=overriding_globs, ignore_rules=(), output_rules=(), is_ignored=False
            )
        elif reason == IGNORED and parent.is_tracked(name):
            rules = replace(rules, is_ignored=True)
        elif reason:
            self._record_skip(reason, self._join_root(relative_path[:-1]))
            return None
        return self._add_local_rules(rules) if absolute_path else rules

    def _build_root_rules(self, base_rules: _DirectoryRules, root: Path) -> _DirectoryRules:
        """Return the rules for `root`, including the ignore files above it in its repository.

        Ignore files that would skip `root` itself are not applied.
        """
        root = root.resolve()
        ancestors = [root, *root.parents]
        repository_index = next(
            (index for index, path in enumerate(ancestors) if os.path.lexists(path / ".git")), 0
        )
        rules = self._add_local_rules(
            replace(base_rules, absolute_path=str(ancestors[repository_index]))
        )
        for path in reversed(ancestors[:repository_index]):
            ignore_rules = () if rules.get_skip_reason(f"{path.name}/") else rules.ignore_rules
            rules = replace(
                rules, absolute_path=str(path), ignore_rules=ignore_rules, output_rules=()
            )
            rules = self._add_local_rules(rules)
        return rules

    def _add_local_rules(self, rules: _DirectoryRules) -> _DirectoryRules:
        path = rules.absolute_path
        if _contains_entry(path, ".git"):  # A nested repository has its own rules.
            repository = GitRepository(Path(path))
            exclude_files = repository.find_exclude_files() if self.source.gitignore else []
            ignore_rules = tuple(
                IgnoreRules.from_ignore_file(path, file) for file in exclude_files if file.is_file()
            )
            rules = replace(
                rules,
                ignore_rules=ignore_rules,
                attributes=(),
                repository=repository,
                is_ignored=False,
            )
        local_rules = self._load_ignore_rules(path, ".gitignore") if self.source.gitignore else ()
        if local_rules:
            rules = replace(rules, ignore_rules=(*local_rules, *rules.ignore_rules))
        for attribute in (
            self._filters.git_attributes if _contains_file(path, ".gitattributes") else ()
        ):
            attribute_rules = IgnoreRules.read_attribute(
                path, Path(path, ".gitattributes"), attribute
            )
            rules = replace(rules, attributes=((attribute, attribute_rules), *rules.attributes))
        if _contains_entry(path, WORK_DIRECTORY):
            rules = replace(
                rules, output_rules=(IgnoreRules(path, OUTPUT_PATTERNS), *rules.output_rules)
            )
        return rules

    @staticmethod
    def _load_ignore_rules(directory: str, name: str) -> tuple[IgnoreRules, ...]:
        return (
            (IgnoreRules.from_ignore_file(directory, Path(directory, name)),)
            if _contains_file(directory, name)
            else ()
        )

    def _join_root(self, relative_path: str) -> str:
        return f"{self.root.rstrip('/')}/{relative_path}" if self.root else relative_path

    def _record_skip(self, reason: str, location: str) -> None:
        self.skip_stats.record_skip(Skip(reason, is_malformed=False), location)


def _contains_entry(directory: str, name: str) -> bool:
    """Check for an entry. This runs several times per directory, so it avoids the slower `Path`."""
    return os.path.lexists(f"{directory}/{name}")


def _contains_file(directory: str, name: str) -> bool:
    return os.path.isfile(f"{directory}/{name}")  # noqa: PTH113  Path.is_file can raise.


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink loop.
        return False
