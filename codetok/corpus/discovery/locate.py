"""Resolving a source's settings to its list of files."""

import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

from codetok.common.paths import GLOB_METACHARACTER, get_glob_root, to_local_path
from codetok.common.schema import validate_settings
from codetok.common.text import escape_non_utf8, redact_url
from codetok.config import Source
from codetok.corpus.blocks import translate_read_errors
from codetok.corpus.discovery import hub_dataset, shards
from codetok.corpus.discovery.tree import CODETOK_OUTPUT, IGNORED, TreeWalker, stat_local_file
from codetok.corpus.discovery.urls import list_url
from codetok.corpus.readers.json import is_json_lines
from codetok.corpus.rows import Skip
from codetok.corpus.stats import FileListing, ReadStats
from codetok.corpus.storage.datafile import PROBE_RETRY_SECONDS, DataFile, detect_format
from codetok.errors import InputError, format_suggestion
from codetok.hub import Hub, matches_hub_id_pattern

INSTALLED_PYTHON = "installed-python"


def create_source(location: str | Path, **keys: Any) -> Source:
    """Create a source for a local path, glob, URL or Hub dataset, ignoring `keys` set to None."""
    name = str(location)
    is_hub_dataset = (
        isinstance(location, str) and matches_hub_id_pattern(name) and detect_format(name) == "tree"
    )
    settings = {key: value for key, value in keys.items() if value is not None}
    return validate_settings(
        Source, {"hf_path" if is_hub_dataset else "path": name} | settings, redact_url(name)
    )


def list_files(source: Source, hub: Hub, *, needs_records: bool) -> FileListing:
    """List the files of each path of `source`, in order. A file listed twice is read once."""
    combined = FileListing([])
    seen_locations = set[str]()
    for location in source.paths or (str(source.hf_path),):
        listing = _list_location(location, source, hub, needs_records)
        combined.skip_stats.merge(listing.skip_stats)
        combined.revision = combined.revision or listing.revision
        for file in listing.files:
            if file.location in seen_locations:
                combined.skip_stats.record_skip(Skip("named twice", is_malformed=False), file.name)
            else:
                combined.files.append(file)
        seen_locations.update(file.location for file in listing.files)
        first = combined.files[0]
        last = combined.files[-1]
        if (first.format == "tree") != (last.format == "tree"):
            document_file, record_file = (first, last) if first.format == "tree" else (last, first)
            raise InputError(
                f"{document_file.name} is one document, and {record_file.name} contains records. "
                "List them as two sources under `dataset`, or set dataset.format to tree."
            )
    return combined


def _list_location(location: str, source: Source, hub: Hub, needs_records: bool) -> FileListing:
    path = to_local_path(location)
    if source.hf_path:
        listing = _list_on_hub(source, hub)
    elif path is None:
        listing = list_url(location, source, hub)
    else:
        listing = _list_code_or_data(path, source, needs_records)
    listing.files = _assign_formats(listing, source, needs_records)
    _drop_unsafe_links(listing)
    if not listing.files:
        skips = listing.skip_stats.describe_skips()
        last_key = "dataset.gitignore" if IGNORED in skips else "dataset.exclude"
        fix = f"Check the path, and dataset.include and {last_key}."
        if CODETOK_OUTPUT in skips:
            fix += " A codetok output file is read only if its path is given explicitly."
        raise InputError(
            f"{escape_non_utf8(redact_url(location))} contains no files to read"
            f"{f' ({skips})' if skips else ''}. {fix}"
        )
    shards.check_files_downloaded(listing.files, listing.skip_stats)
    return listing


def _drop_unsafe_links(listing: FileListing) -> None:
    """Data files are exempt: the Hub's cache and git-annex store every shard behind a symlink."""
    listing.drop_files(lambda file: file.unsafe_link_reason if file.format == "tree" else "")


def _list_on_hub(source: Source, hub: Hub) -> FileListing:
    files, commit = hub_dataset.resolve_dataset(source, hub)
    listing = FileListing([], commit)
    walker = TreeWalker(source, listing.skip_stats)
    if files and files[0].format == "datasets" and (source.include or source.exclude):
        raise InputError(
            f"{source.hf_path} is read through `datasets`, so dataset.include and dataset.exclude "
            "can't select its files. Use dataset.data_dir, or dataset.path with hf://."
        )
    for file in files:
        if file.format == "datasets" or walker.accept_file(
            file.name.removeprefix(f"{source.hf_path}/")
        ):
            listing.files.append(file)
    return listing


def _assign_formats(listing: FileListing, source: Source, needs_records: bool) -> list[DataFile]:
    files = listing.files
    file_format = source.format
    if file_format != "tree" and len(files) > 1:
        needs_records |= file_format != "auto"
        data_files = shards.select_data_files(
            files, source, listing.skip_stats, needs_records=needs_records
        )
        if data_files:
            files = data_files
        elif not needs_records:
            file_format = "tree"
    if file_format != "auto":
        files = [f if f.format == file_format else replace(f, format=file_format) for f in files]
    return [replace(f, retry_seconds=source.retry_seconds) if f.is_remote else f for f in files]


def detect_json_layouts(files: list[DataFile]) -> list[DataFile]:
    """Detect JSONL or JSON from the content of each local file and of the first remote shard."""
    layouts: dict[str, str] = {}
    detected_files = []
    for file in files:
        if file.format in ("json", "jsonl") and not (file.is_remote and file.format in layouts):
            probe_file = replace(file, retry_seconds=min(file.retry_seconds, PROBE_RETRY_SECONDS))
            with translate_read_errors(file):
                layouts[file.format] = "jsonl" if is_json_lines(probe_file) else "json"
        detected_files.append(
            replace(file, format=layouts[file.format]) if file.format in layouts else file
        )
    return detected_files


def _list_code_or_data(location: str, source: Source, needs_records: bool) -> FileListing:
    """List a local path. Ignore files apply only to source trees, as git usually ignores data."""
    listing = list_local_files(location, source)
    if IGNORED not in listing.skip_stats.skipped or source.format == "tree":
        return listing
    expects_records = needs_records or source.format != "auto" or source.text_field != "text"
    if shards.is_repository(listing.skip_stats) and not expects_records:
        return listing
    full_listing = list_local_files(location, source.model_copy(update={"gitignore": False}))
    is_data = needs_records or source.format != "auto"
    is_data = is_data or shards.is_record_dataset(
        full_listing.files, source, full_listing.skip_stats
    )
    return full_listing if is_data else listing


def list_local_files(location: str, source: Source) -> FileListing:
    path = Path(location).expanduser()
    listing = FileListing([])
    if path.is_dir():
        listing.files = list(TreeWalker(source, listing.skip_stats, str(path)).walk())
    elif path.exists():
        try:
            listing.files = [replace(stat_local_file(str(path)), is_explicitly_included=True)]
        except OSError as error:
            raise InputError(
                f"Can't read {path}: {error.strerror}. Specify a regular file or a directory."
            ) from error
    elif GLOB_METACHARACTER.search(location):
        walker = TreeWalker(source, listing.skip_stats, str(get_glob_root(str(path))))
        listing.files = list(walker.expand_glob(str(path)))
    else:
        sibling_names = [sibling.name for sibling in path.parent.glob("*")]
        fix = format_suggestion(path.name, sibling_names) or " Check the path."
        if matches_hub_id_pattern(location) and not path.suffix:
            fix += " For a Hub dataset, use dataset.hf_path."
        raise InputError(f"{location} doesn't exist.{fix}")
    return listing


def list_installed_python(source: Source) -> tuple[Source, FileListing]:
    """Return the fallback source and its files: the standard library and installed packages.

    The hold-out is split by package.
    """
    fallback_source = Source(
        path=INSTALLED_PYTHON,
        format="tree",
        include=("*.py",),
        gitignore=False,
        clean=source.clean,
        seed=source.seed,
        shuffle=source.shuffle,
        max_samples=source.max_samples,
        max_bytes=source.max_bytes,
        # With a few hundred packages, 1% could select no package, or a single atypical one.
        holdout=source.holdout and max(source.holdout, 0.1),
        holdout_by="folder",
        holdout_max_bytes=source.holdout_max_bytes,
    )
    roots = dict.fromkeys(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    directories = dict.fromkeys(str(Path(root).resolve()) for root in roots if Path(root).is_dir())
    files = [
        file
        for directory in directories
        for file in TreeWalker(fallback_source, ReadStats(), directory).walk()
    ]
    listing = FileListing(files)
    _drop_unsafe_links(listing)
    return fallback_source, listing
