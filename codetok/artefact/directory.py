"""The output directory: locking, backups and atomic replacement of its tokenizer."""

import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from codetok.artefact.lineage import LINEAGE_FILE
from codetok.artefact.manifest import (
    COUNTS_FILE,
    DROP_LOG_FILE,
    HELD_OUT_FILE,
    MANIFEST_FILE,
    Manifest,
    read_manifest,
)
from codetok.artefact.ownership import check_outputs, iter_files_under
from codetok.common.files import (
    WORK_DIRECTORY,
    compute_sha256,
    is_temporary,
    link_or_copy,
    write_atomically,
    write_json,
)
from codetok.errors import CodetokError, InputError
from codetok.tokenizer.directory import TEMPLATES_DIRECTORY

logger = logging.getLogger(__name__)

BACKUP_DIRECTORY = "previous"
OUTPUT_DIRECTORY_HINT = "choose another output directory with --out"
_TOKENIZER_FILE = "tokenizer.json"
# These files describe the old tokenizer, or would be loaded along with the new one.
_MANAGED_ENTRIES = (
    *(_TOKENIZER_FILE, "tokenizer_config.json", "chat_template.jinja", TEMPLATES_DIRECTORY),
    *(
        MANIFEST_FILE,
        COUNTS_FILE,
        HELD_OUT_FILE,
        DROP_LOG_FILE,
        LINEAGE_FILE,
        "new_tokens.json",
        "id_map.json",
    ),
    *("eval.json", "report.html", "exports"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
_STALE_LIST_FILE = ".stale"
# These are moved last, because their presence marks the other files as complete.
_COMMIT_MARKER_FILES = (MANIFEST_FILE, "index.json")

FileContent = str | bytes | Path  # A Path is hard-linked, so a large file is stored once.


@dataclass
class SavedTokenizer:
    """A saved tokenizer's directory and manifest."""

    folder: Path
    manifest: Manifest


def back_up_files(
    directory: Path, names: Iterable[str], backup_root: str = BACKUP_DIRECTORY
) -> Path:
    """Copy `names` to a new timestamped directory in `directory / backup_root`, and return it."""
    timestamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    candidates = (directory / backup_root / f"{timestamp}{f'-{n}' if n else ''}" for n in count())
    backup_directory = next(candidate for candidate in candidates if not candidate.exists())
    for name in names:
        for path in iter_files_under(directory / name):
            link_or_copy(path, backup_directory / path.relative_to(directory))
    return backup_directory


class OutputDirectory:
    """A context manager that locks `path` and checks that saving would lose no user files.

    Enter it before any long-running work. `input_paths` are the files that the command reads. If
    `saves_tokenizer` is false, only the work directory is used.
    """

    def __init__(
        self, path: Path, input_paths: Iterable[Path] = (), *, saves_tokenizer: bool = True
    ) -> None:
        self._saves_tokenizer = saves_tokenizer
        self.path = path
        self.work_directory = path / WORK_DIRECTORY
        self._input_paths = list(input_paths)
        self._lock = FileLock(self.work_directory / "lock", timeout=0)
        self.pending_writes: list[Future[Path]] = []  # The lock is held until these complete.

    def __enter__(self) -> Self:
        if self.path.is_dir() and not self.work_directory.exists():
            self.check_overwrite()  # Check first, so that a rejected directory stays unmodified.
        try:
            self.work_directory.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.W_OK):
                raise PermissionError(0, "Permission denied")
            self._lock.acquire()
        except Timeout:
            raise CodetokError(
                f"Another run is using {self.path}. Wait for it, or {OUTPUT_DIRECTORY_HINT}."
            ) from None
        except OSError as error:
            raise InputError(
                f"Can't write to the output directory {self.path}: {error.strerror}. "
                "Choose another with --out."
            ) from error
        try:
            self._finish_commit()
            self._remove_temp_files()
            self.check_overwrite()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            wait(self.pending_writes)
        finally:
            self._lock.release()

    def check_overwrite(self, extra_names: Iterable[str] = ()) -> None:
        """Raise InputError if saving would replace a user's file or an input."""
        self.manifest = read_manifest(self.path)
        paths = [
            self.path / name
            for name in self._list_managed_entries(extra_names)
            if self._saves_tokenizer
        ]
        check_outputs(paths, input_paths=self._input_paths, fix=OUTPUT_DIRECTORY_HINT)

    def save(self, files: Mapping[str, FileContent], manifest: Manifest) -> Path:
        """Replace the directory's tokenizer, and return the directory that it was saved in.

        A fallback run is saved in a subdirectory if it would replace a tokenizer trained on other
        data.
        """
        has_tokenizer = (self.path / _TOKENIZER_FILE).exists()
        if manifest.demonstration and has_tokenizer and not self._contains_fallback_run():
            with OutputDirectory(self.path / "demonstration") as fallback_output:
                logger.info(
                    "Keeping the tokenizer in %s, which was trained on other data.", self.path
                )
                return fallback_output.save(files, manifest)
        self.check_overwrite(files)  # Files may have been added during the run.
        staging = self.work_directory / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        manifest.files = {name: self._stage_file(staging, name, files[name]) for name in files}
        write_json(staging / MANIFEST_FILE, manifest)
        self.commit_staged_files(staging, stale=self._back_up_old_files(manifest))
        self.manifest = manifest
        return self.path

    def commit_staged_files(self, staging: Path, stale: Iterable[str]) -> None:
        """Remove the `stale` entries in order, then move the files of `staging` to `self.path`."""
        write_atomically(staging / _STALE_LIST_FILE, "\n".join(stale))
        # This rename is the commit point: after a crash, the next run completes the move.
        staging.rename(self.work_directory / "ready")
        self._finish_commit()

    @property
    def has_pending_commit(self) -> bool:
        return (self.work_directory / "ready").is_dir()

    def _stage_file(self, staging: Path, name: str, content: FileContent) -> str:
        """Write or link one file into `staging`, and return its SHA-256."""
        if not isinstance(content, Path):
            write_atomically(staging / name, content)
            return compute_sha256(staging / name)
        digest = compute_sha256(content)
        link_or_copy(
            self.path / name if self._compute_digest(name) == digest else content, staging / name
        )
        return digest

    def _list_managed_entries(self, extra_names: Iterable[str] = ()) -> list[str]:
        """Return the names of the directory entries that belong to the tokenizer."""
        recorded = self.manifest.files if self.manifest else ()
        names = dict.fromkeys(
            n.partition("/")[0] for n in (*_MANAGED_ENTRIES, *recorded, *extra_names)
        )
        entries = {path.name for path in self.path.iterdir()}
        return [name for name in names if name in entries]

    def _compute_digest(self, name: str) -> str | None:
        return compute_sha256(self.path / name) if (self.path / name).is_file() else None

    def _contains_fallback_run(self) -> bool:
        manifest = self.manifest
        return bool(
            manifest
            and manifest.demonstration
            and manifest.files.get(_TOKENIZER_FILE) == self._compute_digest(_TOKENIZER_FILE)
        )

    def _back_up_old_files(self, new_manifest: Manifest) -> list[str]:
        """Back up the existing files if the new ones differ, and return the stale entries."""
        old_entries = self._list_managed_entries(new_manifest.files)
        names = {*new_manifest.files, *(self.manifest or new_manifest).files}
        sources = [
            [source.name for source in manifest.sources]
            for manifest in (self.manifest or new_manifest, new_manifest)
        ]
        is_same = all(self._compute_digest(name) == new_manifest.files.get(name) for name in names)
        if not old_entries or (is_same and sources[0] == sources[1]):
            return []
        backup_directory = back_up_files(self.path, old_entries)
        logger.warning(
            "%s contained another run's results. They are backed up in %s.",
            self.path,
            backup_directory,
        )
        return [
            name for name in old_entries if name not in new_manifest.files and name != MANIFEST_FILE
        ]

    def _finish_commit(self) -> None:
        ready = self.work_directory / "ready"
        if not ready.is_dir():
            return
        with suppress(FileNotFoundError):
            for name in (ready / _STALE_LIST_FILE).read_text().splitlines():
                shutil.rmtree(self.path / name, ignore_errors=True)
                (self.path / name).unlink(missing_ok=True)
            (ready / _STALE_LIST_FILE).unlink()
        for file in sorted(
            iter_files_under(ready), key=lambda file: file.name in _COMMIT_MARKER_FILES
        ):
            target = self.path / file.relative_to(ready)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
        shutil.rmtree(ready)  # A rename onto another link to the same file leaves both names.

    def _remove_temp_files(self) -> None:
        """Remove the temporary files of a killed run. The lock ensures that none is in use."""
        for scratch_name in ("staging", "mixture.runs", "unscaled.runs"):
            shutil.rmtree(self.work_directory / scratch_name, ignore_errors=True)
        for prefix in ("", "exports/", "sweep/", f"{WORK_DIRECTORY}/**/"):
            for path in filter(is_temporary, self.path.glob(f"{prefix}.*.part")):
                path.unlink(missing_ok=True)
