"""Detecting whether a directory's files are dataset shards or a source tree."""

import logging
import re

from codetok.common.files import MAX_POINTER_BYTES, reject_lfs_pointer
from codetok.config import Source
from codetok.corpus.rows import Skip
from codetok.corpus.stats import ReadStats
from codetok.corpus.storage.datafile import DataFile
from codetok.errors import InputError

logger = logging.getLogger(__name__)

# Metadata files that accompany the shards of a dataset.
_METADATA_FILE_NAME = re.compile(
    r"(\.|_success|readme|licen[cs]e|notice|sources\.md|thumbs\.db|desktop\.ini).*"
    r"|dataset_(infos?|dict)\.json|state\.json"
)
_MIN_POINTER_BYTES = 120
_SHARD_FORMATS = ("jsonl", "parquet", "arrow")


def is_repository(skip_stats: ReadStats) -> bool:
    """Return whether a version-control directory was skipped, or a submodule's `.git` file."""
    return any(reason.startswith("version-control") for reason in skip_stats.skipped)


def _is_metadata_file(file: DataFile) -> bool:
    name = file.name.rpartition("/")[2].lower()
    is_shard = file.format in _SHARD_FORMATS and not name.startswith(".")  # licenses-01.parquet
    return not is_shard and _METADATA_FILE_NAME.fullmatch(name) is not None


def is_record_dataset(files: list[DataFile], source: Source, skip_stats: ReadStats) -> bool:
    content_files = [file for file in files if not _is_metadata_file(file)]
    if all(file.format != "tree" for file in content_files):
        return bool(content_files)
    data_files = (file for file in content_files if file.format != "tree")
    shards = [file for file in data_files if file.format in _SHARD_FORMATS or file.compression]
    is_mostly_shards = sum(file.size for file in shards) > 0.9 * sum(
        file.size for file in content_files
    )
    # A repository's fixtures can be larger than its code, and a dataset directory can contain a
    # script.
    expects_records = source.text_field != "text" or source.holdout_by not in (None, "folder")
    return bool(shards and expects_records) or (is_mostly_shards and not is_repository(skip_stats))


def select_data_files(
    files: list[DataFile], source: Source, skip_stats: ReadStats, *, needs_records: bool
) -> list[DataFile]:
    """Return the files to read records from, or [] if `files` are a source tree."""
    if not needs_records and all(file.format == "tree" for file in files):
        return []
    content_files = [file for file in files if not _is_metadata_file(file)]
    data_files = [file for file in content_files if file.format != "tree"]
    if len(data_files) < len(content_files) and not needs_records:
        if not is_record_dataset(files, source, skip_stats):
            if 2 * sum(file.size for file in data_files) > sum(file.size for file in content_files):
                logger.warning(
                    "%s is read as a source tree, one document per file, but most of its bytes "
                    "are in data files such as %s. Skip them with dataset.exclude, or select them "
                    "with a glob to read their records.",
                    source.label,
                    max(data_files, key=lambda file: file.size).name,
                )
            return []
        logger.warning(
            "Reading only the data files of this directory. `--set dataset.format=tree` reads "
            "every file as one document."
        )
    locations = {file.location for file in data_files}
    for file in files:
        if data_files and file.location not in locations:
            skip_stats.record_skip(
                Skip("not a data file", file.size, is_malformed=False), file.name
            )
    return data_files


def check_files_downloaded(files: list[DataFile], skip_stats: ReadStats) -> None:
    """Reject Git LFS pointers and empty binary data files, and count other empty data files.

    A failed download leaves an empty file, and a clone without Git LFS leaves pointers.
    """
    for file in files:
        if _MIN_POINTER_BYTES <= file.size <= MAX_POINTER_BYTES and file.format != "tree":
            reject_lfs_pointer(file.name, file.read(0, file.size))
        if not file.size and file.format not in ("tree", "datasets"):
            if file.compression or file.format in ("parquet", "arrow"):
                raise InputError(
                    f"{file.name} has 0 bytes, so it can't be read as "
                    f"{file.compression or file.format}. Download it again, or skip it with "
                    "dataset.exclude."
                )
            skip_stats.record_skip(Skip("empty file", is_malformed=False), file.name)
