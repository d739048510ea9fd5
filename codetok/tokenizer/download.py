"""Download of a Hub repository's tokenizer files into the cache. Weights are never fetched."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

lazy import httpx2
lazy from huggingface_hub import HfApi, HfFileSystem, try_to_load_from_cache
lazy from huggingface_hub.errors import HFValidationError

from codetok.errors import UnavailableError
from codetok.hub import CONNECT_TIMEOUT_SECONDS, Hub, describe_hub_error, get_http_status
from codetok.tokenizer.directory import TEMPLATES_DIRECTORY

logger = logging.getLogger(__name__)

# config.json is included because its `model_type` can determine what AutoTokenizer loads.
_AUXILIARY_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "config.json"),
)
# The files that can define a vocabulary, in order of precedence.
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tekken.json", "tokenizer.model")
# Mirrors return 403 for a missing file. If access is really denied, the request for tokenizer.json
# reports it.
_ABSENT_STATUSES = (401, 403, 404)
_BLOCK_BYTES = 1 << 20


def download_tokenizer(repo_id: str, listing: list[str] | None, hub: Hub) -> Path:
    """Download the tokenizer files and return the path of the vocabulary file.

    `listing` is the result of `list_repository_files`.
    """
    if listing is None:
        auxiliary_names = [*_AUXILIARY_FILES, f"{TEMPLATES_DIRECTORY}/tool_use.jinja"]
        vocabulary_name = next(
            (name for name in VOCABULARY_FILES if _is_cached(repo_id, name)), None
        )
    else:
        vocabulary_name = next((name for name in VOCABULARY_FILES if name in listing), None)
        auxiliary_names = [
            name
            for name in listing
            if name in _AUXILIARY_FILES or name.startswith(f"{TEMPLATES_DIRECTORY}/")
        ]
        auxiliary_names += ["merges.txt"] if vocabulary_name == "vocab.json" else []
        if vocabulary_name == "tokenizer.json" and "tokenizer.model" in listing:
            auxiliary_names.append("tokenizer.model")
    # Download the vocabulary last, so that an interrupted download never looks complete.
    unresolved_names = [
        name for name in auxiliary_names if not _fetch_auxiliary_file(repo_id, name, hub)
    ]
    try:
        path = hub.download_model_file(repo_id, vocabulary_name or VOCABULARY_FILES[0])
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} There is no local file or directory with that name either."
        ) from error
    if "tokenizer_config.json" in unresolved_names:
        logger.warning(
            "Only %s of %s is cached and %s, so its BOS, EOS and chat template may be missing.",
            *(path.name, repo_id, hub.unreachable_reason),
        )
    return path


def list_repository_files(repo_id: str, hub: Hub) -> list[str] | None:
    """Return the repository's file names, or None if the Hub is unreachable or the call fails."""
    if hub.unreachable_reason:
        return None
    try:
        info = HfApi(token=hub.token).model_info(repo_id, timeout=CONNECT_TIMEOUT_SECONDS)
    except httpx2.HTTPError, OSError, ValueError:
        return None
    return sorted(sibling.rfilename for sibling in info.siblings or ())


@contextmanager
def open_hub_file(repo_id: str, name: str, hub: Hub) -> Iterator[IO[bytes]]:
    """Open a file on the Hub, downloading only the byte ranges that are read."""
    file_system = HfFileSystem(token=hub.token, skip_instance_cache=True)
    try:
        with file_system.open(f"{repo_id}/{name}", block_size=_BLOCK_BYTES) as file:
            yield file
    except (httpx2.HTTPError, OSError) as error:
        problem = f"Can't read {name} of {repo_id}: {describe_hub_error(error)}."
        raise UnavailableError(f"{problem} Try again, or use --offline.") from error


def _is_cached(repo_id: str, name: str) -> bool:
    with suppress(ValueError):
        return isinstance(try_to_load_from_cache(repo_id, name), str)
    return False


def _fetch_auxiliary_file(repo_id: str, name: str, hub: Hub) -> bool:
    """Download an optional file. Return False if it is unknown whether the file exists."""
    try:
        hub.download_model_file(repo_id, name)
    except UnavailableError as error:
        if (
            isinstance(error.__cause__, HFValidationError)
            or get_http_status(error) in _ABSENT_STATUSES
        ):
            return True
        known_absent = try_to_load_from_cache(repo_id, name) is not None
        if not known_absent and not hub.unreachable_reason:
            raise UnavailableError(f"{error} Try again, or use --offline.") from error
        return known_absent
    return True
