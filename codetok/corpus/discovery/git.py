"""Queries to git: a repository's tracked files, and its ignore files outside the working tree.

The repository is untrusted input. No command here may fetch, or run a program from its config.
"""

import logging
import os
import subprocess
from functools import cached_property
from pathlib import Path

from codetok.common.text import escape_non_utf8

logger = logging.getLogger(__name__)

# An empty GIT_ALLOW_PROTOCOL forbids every transport, whatever the repository's config allows.
_SAFETY_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
_MAX_POINTER_BYTES = 4096


class GitRepository:
    """A working tree. Git lists its index only when an ignored path is looked up."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def is_tracked(self, path: str) -> bool:
        """Whether git tracks the file at this absolute path, or any file in that directory."""
        return path.removeprefix(str(self._directory)).strip("/") in self._tracked_paths

    def find_exclude_files(self) -> list[Path]:
        """Return `info/exclude` and `core.excludesFile`, in order of precedence."""
        git_directory = self._directory / ".git"
        git_directory = _follow_pointer(git_directory, "gitdir:") or git_directory
        common_directory = _follow_pointer(git_directory / "commondir") or git_directory
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
        configured = self._run_git("config", "--path", "--get", "core.excludesFile")
        global_file = config_home / "git/ignore" if configured is None else configured.rstrip("\n")
        return [common_directory / "info/exclude", self._directory / global_file]

    @cached_property
    def _tracked_paths(self) -> set[str]:
        tracked = set()
        for path in self._list_index():
            while path and path not in tracked:
                tracked.add(path)
                path = path.rpartition("/")[0]
        return tracked

    def _list_index(self) -> list[str]:
        git_directory = self._directory / ".git"
        if git_directory.is_dir() and not (git_directory / "index").is_file():
            return []
        # Without --sparse, git expands a sparse index, and fetches the trees that it lacks.
        listing = self._run_git("ls-files", "-z", "--sparse")
        if listing is None:
            logger.warning(
                "git can't list the files of %s, so tracked files that .gitignore matches are "
                "skipped. Install git 2.35 or later, add the repository to git's safe.directory, "
                "or name the files in dataset.include.",
                escape_non_utf8(str(self._directory)),
            )
        return (listing or "").split("\0")

    def _run_git(self, *arguments: str) -> str | None:
        """Return git's output, or None if git is missing or fails."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_")
        }
        environment |= _SAFETY_VARIABLES | {"GIT_CEILING_DIRECTORIES": str(self._directory.parent)}
        # `--git-dir` would bypass safe.directory, and `cwd` would let a relative PATH entry find a
        # program named git in the repository. core.fsmonitor can name a program to run.
        command = ["git", "-C", str(self._directory), "-c", "core.fsmonitor=false", *arguments]
        try:
            result = subprocess.run(command, env=environment, capture_output=True, check=True)
        except OSError, subprocess.CalledProcessError:
            return None
        return os.fsdecode(result.stdout)


def _follow_pointer(path: Path, prefix: str = "") -> Path | None:
    """Return the directory that a worktree's or a submodule's pointer file names."""
    if not path.is_file() or path.stat().st_size > _MAX_POINTER_BYTES:
        return None
    return path.parent / os.fsdecode(path.read_bytes()).removeprefix(prefix).strip()
