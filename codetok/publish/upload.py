"""Check the Hub token and the target repository, and upload files in one commit."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

lazy from huggingface_hub import CommitOperationAdd, HfApi, get_token
lazy from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from codetok.common.concurrency import run_in_background
from codetok.common.retry import NonRetryableError, call_with_retries
from codetok.errors import InputError, summarize_error
from codetok.hub import Hub, get_http_status
from codetok.models.files import is_weights_file

logger = logging.getLogger(__name__)


RETRY_DELAYS = (1, 3, 9)  # seconds, unless the response specifies a delay
TIMEOUT_SECONDS = 120
_MIN_UPLOAD_BYTES_PER_SECOND = 20_000
_LOGIN_HINT = "Pass --hub-token, set HF_TOKEN, or run `hf auth login`."


@dataclass(frozen=True)
class PushTarget:
    repo_id: str  # includes the owner
    files: tuple[str, ...] = ()  # the files already in the repository


def normalize_repo_id(repo_id: str | None) -> str:
    repo_id = (repo_id or "").strip()
    if not repo_id:
        raise InputError(
            "Pushing requires a repository, such as your-name/code-tokenizer. Set "
            "output.hub_repo_id, or pass --repo to `codetok push`."
        )
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise InputError(
            f"'{repo_id}' is not a valid repository id. Use the form your-name/code-tokenizer, "
            "with letters, digits, '-', '_' and '.'."
        ) from error
    return repo_id


def check_push(
    repo_id: str | None, hub: Hub, *, private: bool = True, is_untrained: bool = True
) -> PushTarget:
    """Check `repo_id`, the token and the repository, without changing anything on the Hub.

    `is_untrained` means that the tokenizer is not trained yet, so it can't match existing weights.
    """
    repo_id = normalize_repo_id(repo_id)
    api = _create_api_client(hub)
    hub.require_reachable(f"the Hub to push to {repo_id}")
    account = _call_ignoring_not_found(
        lambda: _call_with_retries(api.whoami, "check the token", api)
    )
    if account is None:
        logger.warning("This Hub has no whoami endpoint, so the token can't be checked in advance.")
    else:
        repo_id = _resolve_writable_repo_id(repo_id, account)
    info = _call_ignoring_not_found(
        lambda: _call_with_retries(lambda: api.model_info(repo_id), f"open {repo_id}", api)
    )
    if info is None:
        return PushTarget(repo_id)
    if private and info.private is False:
        raise InputError(
            f"{repo_id} exists and is public, but this push is private. Choose another repository, "
            "or use `codetok push --public` or output.hub_private: false."
        )
    if info.private and not private:
        logger.warning(
            "%s exists and stays private. To make it public, change its settings on the Hub.",
            repo_id,
        )
    files = tuple(sibling.rfilename for sibling in info.siblings or ())
    if is_untrained and any(map(is_weights_file, files)):
        raise InputError(
            f"{repo_id} contains model weights, which a newly trained tokenizer won't match. "
            "Choose another repository, or train without pushing and then run `codetok push`."
        )
    return PushTarget(repo_id, files)


def upload_files(repo_id: str, files: Mapping[str, bytes], hub: Hub, *, private: bool) -> str:
    """Create the repository if needed, upload `files` in one commit, and return its URL."""
    api = _create_api_client(hub)

    def commit() -> str:
        # A CommitOperationAdd can't be reused, so each attempt creates its own.
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        try:
            commit_info = api.create_commit(repo_id, operations, commit_message="Add the tokenizer")
        except json.JSONDecodeError as error:
            # huggingface_hub parses the card validation response before checking its status.
            raise ConnectionError(
                "the response was not JSON, and probably came from a gateway"
            ) from error
        return str(commit_info.commit_url)

    _call_with_retries(
        lambda: api.create_repo(repo_id, private=private, exist_ok=True), f"create {repo_id}", api
    )
    return _call_with_retries(commit, f"upload to {repo_id}", api, sum(map(len, files.values())))


def _create_api_client(hub: Hub) -> Any:
    token = hub.token or Hub(token=get_token()).token
    if not token:
        raise InputError(f"Pushing requires a Hub token with write access. {_LOGIN_HINT}")
    return HfApi(token=token)


def _resolve_writable_repo_id(repo_id: str, account: Mapping[str, Any]) -> str:
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise InputError(f"The Hub token is read-only. Create one with write access. {_LOGIN_HINT}")
    owner, slash, _ = repo_id.partition("/")
    if not slash:
        return f"{account['name']}/{repo_id}"
    roles = {
        organization["name"]: organization.get("roleInOrg")
        for organization in account.get("orgs", ())
    }
    owners = [account["name"], *(name for name in roles if roles[name] != "read")]
    if owner.lower() in {name.lower() for name in roles.keys() - owners}:
        raise InputError(
            f"{account['name']} has read-only access to '{owner}'. Ask its admin for the write "
            f"role, or choose one of these owners: {', '.join(owners)}."
        )
    # A fine-grained token may not be allowed to list its organisations.
    if owner.lower() not in map(str.lower, owners) and role != "fineGrained":
        raise InputError(
            f"The Hub token has no write access to '{owner}'. Choose one of these owners: "
            f"{', '.join(owners)}."
        )
    return repo_id


def _call_ignoring_not_found[T](call: Callable[[], T]) -> T | None:
    try:
        return call()
    except NonRetryableError as error:
        if error.status != 404:
            raise
        return None


def _call_with_retries[T](call: Callable[[], T], action: str, api: Any, upload_bytes: int = 0) -> T:
    """Call `call` with retries, on a background thread because HfApi has no timeout."""
    timeout_seconds = TIMEOUT_SECONDS + upload_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
    return call_with_retries(
        lambda: run_in_background(call).result(timeout_seconds),
        action,
        lambda error: _describe_hub_error(error).replace(api.token, "(the token)"),
        delays=RETRY_DELAYS,
        extra_exceptions=(ValueError, RuntimeError),
    )


def _describe_hub_error(error: BaseException) -> str:
    status = get_http_status(error)
    if status == 401:
        return f"the Hub rejected the token (HTTP 401). {_LOGIN_HINT[:-1]}"
    if status == 403:
        return "the token lacks permission (HTTP 403). Use one with write access to the repository"
    if status == 429:
        return "the Hub's rate limit was exceeded (HTTP 429)"
    if status is None:
        return f"the connection or the client failed ({summarize_error(error)})"
    server_message = getattr(error, "server_message", None)
    return f"the Hub returned HTTP {status}" + (
        f" ({str(server_message)[:200]})" if server_message else ""
    )
