"""Hub datasets: `datasets` resolves a split to files at one commit, which are read by range."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import MISSING, dataclass
from dataclasses import fields as fields_of
from itertools import batched
from typing import Any

lazy from datasets import BuilderConfig, load_dataset, load_dataset_builder
lazy from huggingface_hub import HfApi, HfFileSystem, hf_hub_url

from codetok import hub as hub_settings
from codetok.common.concurrency import run_in_background
from codetok.common.retry import call_with_retries
from codetok.config import Source
from codetok.corpus.rows import FieldSelection, RecordLocation, RowChunk, RowChunkBuilder
from codetok.corpus.sampling import is_sampled
from codetok.corpus.storage.datafile import PROBE_RETRY_SECONDS, DataFile, detect_format
from codetok.corpus.storage.remote import fetch_first_byte, read_with_retries
from codetok.errors import (
    CodetokError,
    InputError,
    UnavailableError,
    format_suggestion,
    summarize_error,
)
from codetok.hub import Hub, describe_hub_error, get_http_status

logger = logging.getLogger(__name__)

SLOW_LISTING_SECONDS = 5
LISTING_TIMEOUT_SECONDS = 1800  # Several windows of the rate limit.
_ROWS_PER_CHUNK = 500
_SHUFFLE_BUFFER_ROWS = 10_000
_IGNORED_BUILDER_OPTIONS = {"features", "batch_size", "chunksize", "block_size", "use_threads"}


def call_hub_with_retries[T](call: Callable[[], T], name: str, source: Source) -> T:
    """Return `call()`, retrying rate limits and transient errors. Other errors name their fix."""

    def attempt_call() -> T:
        try:
            return call()
        except Exception as error:
            # The Hub libraries wrap HTTP errors in many exception classes. The retry loop inspects
            # the cause of an OSError.
            if get_http_status(error) and not isinstance(error, CodetokError | ValueError):
                raise OSError from error
            raise

    retry_seconds = min(source.retry_seconds, PROBE_RETRY_SECONDS)
    return call_with_retries(
        attempt_call, f"open {name}", describe_hub_error, retry_seconds=retry_seconds
    )


def resolve_dataset(source: Source, hub: Hub) -> tuple[list[DataFile], str]:
    """Return the files of the source's split, and the commit that they are pinned to."""
    repo = str(source.hf_path)
    hub.require_reachable(repo)
    api = HfApi(token=hub.token)
    timeout = hub_settings.READ_TIMEOUT_SECONDS
    try:
        # This request comes first: it fails immediately where `datasets` would retry for minutes.
        info = call_hub_with_retries(
            lambda: api.dataset_info(repo, revision=source.revision, timeout=timeout), repo, source
        )
        commit = str(info.sha)
        listing_future = run_in_background(
            call_hub_with_retries, lambda: _list_split_files(source, commit, hub), repo, source
        )
        _wait_for_listing(listing_future, info, source, hub)
        return listing_future.result(), commit
    except CodetokError:
        raise
    except ValueError as error:  # An unknown name. The message lists the valid ones.
        raise InputError(
            f"{repo}: {' '.join(str(error).split())[:600].rstrip('.')}. "
            "Check the dataset's name, subset and data_dir."
        ) from error
    except Exception as error:  # `datasets` and its HTTP client share no base class.
        raise UnavailableError(f"Can't open {repo}: {describe_hub_error(error)}.") from error


def _wait_for_listing(listing: Future[Any], info: Any, source: Source, hub: Hub) -> None:
    """Wait for `listing`, which takes about a dozen sequential requests.

    After SLOW_LISTING_SECONDS, check that the Hub serves data before waiting any longer.
    """
    if wait([listing], SLOW_LISTING_SECONDS).done:
        return
    repo = str(source.hf_path)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    shard = next((name for name in names if detect_format(name) != "tree"), None)
    if shard:
        url = hf_hub_url(repo, shard, repo_type="dataset", revision=info.sha)
        retry_seconds = min(source.retry_seconds, PROBE_RETRY_SECONDS)
        read_with_retries(
            lambda: fetch_first_byte(url, hub.headers), f"{repo}/{shard}", retry_seconds
        )
    if not listing.done():
        logger.info("The Hub is slow to list the files of %s. Waiting for it.", repo)
    if not wait([listing], LISTING_TIMEOUT_SECONDS).done:
        raise UnavailableError(
            f"Can't open {repo}: the Hub didn't list its files within "
            f"{LISTING_TIMEOUT_SECONDS:g} s. Run the command again later."
        )


def _list_split_files(source: Source, commit: str, hub: Hub) -> list[DataFile]:
    repo = str(source.hf_path)
    builder = load_dataset_builder(**_build_load_arguments(source, commit, hub.token))
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if source.split not in splits:
        raise InputError(
            f"{repo} has no split '{source.split}'.{format_suggestion(source.split, splits)} "
            f"Its splits are: {', '.join(splits)}."
        )
    urls = sorted(splits[source.split])
    if any(detect_format(url) == "tree" for url in urls) or _has_reader_options(builder.config):
        return [DataFile(repo, f"hf://datasets/{repo}", 0, commit, "datasets", hub=hub)]
    filesystem = HfFileSystem(token=hub.token)
    files = []
    for url in urls:
        path = url.partition(f"@{commit}/")[2]
        location = hf_hub_url(repo, path, repo_type="dataset", revision=commit)
        size = filesystem.info(url)["size"]
        name = f"{repo}/{path}"
        file_format = detect_format(path)
        files.append(DataFile(name, location, size, commit, file_format, hub=hub))
    return files


def _has_reader_options(config: Any) -> bool:
    """Return whether the dataset card sets reader options, such as Parquet `filters` or CSV `sep`.

    Only `datasets` can apply those options.
    """
    ignored_options = {field.name for field in fields_of(BuilderConfig)} | _IGNORED_BUILDER_OPTIONS
    return any(
        (field.name, value) != ("sep", "\t") and value != field.default
        for field in fields_of(config)
        if field.name not in ignored_options and field.default is not MISSING
        for value in [getattr(config, field.name)]
    )


def pin_to_commit(path: Any, hub: Hub) -> tuple[str, str]:
    """Return a resolved hf:// `path` pinned to its current commit, and that commit.

    A branch can move during a run.
    """
    api = HfApi(token=hub.token)
    commit = str(api.repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha)
    repo_prefix = "" if path.repo_type == "model" else f"{path.repo_type}s/"
    return f"{repo_prefix}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/"), commit


def _build_load_arguments(source: Source, commit: str, token: str | None) -> dict[str, Any]:
    return {
        # The hf:// prefix prevents a local directory of the same name from taking precedence.
        "path": f"hf://datasets/{source.hf_path}",
        "name": source.subset,
        "data_dir": source.data_dir,
        "revision": commit,
        "token": token,
    }


@dataclass(frozen=True)
class StreamedSplit:
    """A block for a format without a native reader: `datasets` streams the entire split."""

    file: DataFile
    source: Source
    size: int = 0

    def read(self, fields: FieldSelection) -> Iterator[RowChunk]:
        arguments = _build_load_arguments(
            self.source, self.file.version, (self.file.hub or Hub()).token
        )
        try:
            split = load_dataset(**arguments, split=self.source.split, streaming=True)
            if is_sampled(self.source):
                split = split.shuffle(seed=self.source.seed, buffer_size=_SHUFFLE_BUFFER_ROWS)
            records = enumerate(split, 1)
            for chunk in batched(records, _ROWS_PER_CHUNK, strict=False):
                rows = RowChunkBuilder()
                for number, record in chunk:
                    rows.add_record(RecordLocation(self.file, "row", number), record, fields)
                yield rows
        except Exception as error:  # `datasets` and its HTTP client share no base class.
            raise CodetokError(
                f"Can't stream {self.file.name}: {summarize_error(error)}."
            ) from error
