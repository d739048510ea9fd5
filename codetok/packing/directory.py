"""The shard directory. Only files written by `pack` are replaced, after the new job completes."""

import logging
import re
import shutil
from contextlib import suppress
from pathlib import Path

from codetok.artefact.directory import OutputDirectory, back_up_files
from codetok.artefact.manifest import DROP_LOG_FILE
from codetok.artefact.ownership import cache_checksum, has_checksum
from codetok.common.files import (
    PACK_DIRECTORY,
    WORK_DIRECTORY,
    remove_stale_temp_files,
    write_atomically,
)
from codetok.common.text import format_bytes
from codetok.errors import CodetokError, InputError
from codetok.packing.formats.base import ENDS_SUFFIX
from codetok.packing.formats.registry import FORMATS
from codetok.packing.index import (
    INDEX_FILE,
    SPLITS,
    TOKEN_BYTES_FILE,
    FileSignature,
    Packed,
    read_index,
)

logger = logging.getLogger(__name__)

# A worker checks for this file to verify that it can see the job directory.
JOB_SENTINEL_FILE = "job"
_DAMAGED_DIRECTORY = ".damaged"  # Hidden, so that data loaders do not read its files as shards.
_FALLBACK_JOB_PREFIX = "demonstration"
_SHARD_NAME = re.compile(r"(\w+/)?(train|validation)-\d{5,}(?P<suffix>\..+)")


def check_directory_is_shared(job_directory: Path) -> None:
    """Raise if the sentinel is missing: this worker would write to its own, unshared disk."""
    if not (job_directory / JOB_SENTINEL_FILE).is_file():
        raise CodetokError(
            f"A worker cannot access the shared directory {job_directory}. Mount it on every "
            "worker, or rerun the command after all workers have joined."
        )


class ShardDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work_directory = path.absolute() / WORK_DIRECTORY / PACK_DIRECTORY

    def check_contents(self) -> list[str]:
        """Return the corrupt files' names. Raise InputError if user files are at risk."""
        if not self.path.is_dir() or OutputDirectory(self.path).has_pending_commit:
            return []
        index = self._try_read_index()
        digests = index.digests if index else {}
        signatures = index.file_signatures if index else {}
        corrupt_names = []
        split_paths = [path for split in SPLITS for path in self.path.glob(f"{split}/*")]
        for path in sorted([*self.path.iterdir(), *split_paths]):
            name = path.relative_to(self.path).as_posix()
            if index and name in digests:
                if not _is_intact(path, digests[name], index):
                    _check_file_signature(path, signatures.get(name))
                    corrupt_names.append(name)
            elif name == INDEX_FILE and index:
                continue
            elif self._is_conflicting(
                name, is_pack_directory=bool(index) or self._work_directory.is_dir()
            ):
                raise InputError(
                    f"{self.path} contains {name}, which `codetok pack` did not write. Shards "
                    "need a dedicated directory: pass a new or empty one as --out."
                )
        return corrupt_names

    @staticmethod
    def _is_conflicting(name: str, *, is_pack_directory: bool) -> bool:
        if name in (INDEX_FILE, TOKEN_BYTES_FILE, DROP_LOG_FILE) or _is_shard_name(name):
            return True
        return not (is_pack_directory or name.startswith("."))

    def _try_read_index(self) -> Packed | None:
        with suppress(InputError):
            return read_index(self.path)
        return None

    def has_non_fallback_output(self) -> bool:
        """Return whether the directory has shards or parts that are not from a fallback run."""
        index = self._try_read_index()
        job_directories = [
            path
            for path in self._work_directory.glob("*")
            if not path.name.startswith(_FALLBACK_JOB_PREFIX)
        ]
        return bool(job_directories) or bool(index and not index.demonstration)

    def find_completed_index(self, key: str) -> Packed | None:
        """Return the index if the job `key` completed here and its files are intact."""
        index = self._try_read_index()
        if not index or index.key != key:
            return None
        files = index.digests.items()
        return (
            index
            if all(_is_intact(self.path / name, digest, index) for name, digest in files)
            else None
        )

    def start_job(self, key: str, *, is_fallback: bool) -> Path:
        """Create and return the job's work directory. Other jobs' stay until this one completes."""
        directory = self._work_directory / f"{_FALLBACK_JOB_PREFIX if is_fallback else 'job'}-{key}"
        if not directory.is_dir() and any(self._work_directory.glob("job-*")):
            logger.warning(
                "%s contains an unfinished job with a different corpus, tokenizer, setting or "
                "codetok version. This job starts from scratch, and deletes it on completion.",
                self.path,
            )
        write_atomically(directory / JOB_SENTINEL_FILE, key)
        return directory

    def replace_shards(
        self, output: OutputDirectory, staging_directory: Path, new_index: Packed
    ) -> None:
        """Replace the old shards with the files in `staging_directory`."""
        # Check again: files may have been added while the job was running.
        corrupt_names = self.check_contents()
        if corrupt_names:
            backup_directory = back_up_files(
                self.path, corrupt_names, backup_root=_DAMAGED_DIRECTORY
            )
            logger.warning(
                "%s: corrupt, backed up to %s.", ", ".join(corrupt_names), backup_directory
            )
        old_index = self._try_read_index()
        if old_index and old_index.key != new_index.key:
            logger.info("Replacing the existing shards in %s.", self.path)
        for directory in (staging_directory, *(staging_directory / split for split in SPLITS)):
            remove_stale_temp_files(directory)
        # The index is removed first and written last, so that no reader accepts a mix of old and
        # new shards.
        output.commit_staged_files(
            staging_directory, stale=[INDEX_FILE, *old_index.digests] if old_index else []
        )
        for name, digest in new_index.digests.items():
            cache_checksum(self.path / name, digest)
        for split in SPLITS:
            with suppress(OSError):  # Succeeds only if the directory is empty.
                (self.path / split).rmdir()

    def remove_work_directories(self, key: str = "") -> None:
        """Remove the work directory of the job `key`, or of all jobs if `key` is empty."""
        for path in self._work_directory.glob(f"*{key}"):
            shutil.rmtree(path, ignore_errors=True)

    def check_disk_space(self, required_bytes: float, explanation: str) -> None:
        free_bytes = shutil.disk_usage(self.path).free
        if required_bytes > free_bytes:
            raise CodetokError(
                f"Packing needs about {format_bytes(required_bytes)} more in {self.path}, which "
                f"has {format_bytes(free_bytes)} free. {explanation} Free disk space, choose "
                "another --out, or sample with dataset.max_bytes. Rerun the same command to resume."
            )


def _is_shard_name(name: str) -> bool:
    match = _SHARD_NAME.fullmatch(name)
    suffixes = {
        ENDS_SUFFIX,
        *(suffix for shard_format in FORMATS.values() for suffix in shard_format.suffixes),
    }
    return match is not None and match["suffix"] in suffixes


def _is_intact(path: Path, digest: str, index: Packed) -> bool:
    return has_checksum(path, digest) if digest else index.matches_token_bytes_size(path)


def _check_file_signature(path: Path, signature: FileSignature | None) -> None:
    if not (signature and path.is_file() and signature.matches(FileSignature.from_path(path))):
        raise InputError(
            f"{path} is not the file that `codetok pack` wrote, and would be overwritten. Move it, "
            "or delete it if it is a corrupt shard."
        )
