"""Access to the Hugging Face Hub: authentication, reachability and error messages."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import httpx2
lazy from huggingface_hub import constants, get_session, hf_hub_download
lazy from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from codetok.errors import InputError, UnavailableError, UnreachableError, summarize_error

CONNECT_TIMEOUT_SECONDS = 8
READ_TIMEOUT_SECONDS = 20  # A connection that sends nothing for this long has timed out.
MAX_TIMEOUT_SECONDS = 86_400
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_TRUTHY_VALUES = {"1", "ON", "YES", "TRUE"}
_TOKEN_HINT = "pass --hub-token or set HF_TOKEN"


@dataclass
class Hub:
    """Hub access settings. Share one instance per run, so that reachability is checked once.

    Args:
        offline: Use only cached files. HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE also enable this.
        token: The access token. Defaults to HF_TOKEN, or else the cached login.

    Raises:
        InputError: `token` contains whitespace, control characters or non-ASCII characters.
    """

    offline: bool = False
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.offline |= any(
            os.environ.get(name, "").upper() in _TRUTHY_VALUES for name in _OFFLINE_VARIABLES
        )
        self.token = (self.token or "").strip() or None
        # The HTTP library's error for a malformed header would include the token.
        if self.token and not all("!" <= character <= "~" for character in self.token):
            raise InputError("The Hub token contains spaces or invalid characters. Copy it again.")

    @cached_property
    def unreachable_reason(self) -> str | None:
        """Return why the Hub is unreachable, or None if it is reachable.

        This sends one request, whereas the Hub client would retry for minutes.
        """
        if self.offline:
            return "offline mode is on"
        timeout = httpx2.Timeout(READ_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS)
        try:
            get_http_client().head(constants.ENDPOINT, timeout=timeout, follow_redirects=False)
        except (httpx2.HTTPError, OSError, UnreachableError) as error:
            return f"{constants.ENDPOINT} can't be reached ({summarize_error(error)})"
        return None

    def require_reachable(self, resource: str) -> None:
        """Raise UnreachableError, naming `resource`, if the Hub is unreachable."""
        if self.unreachable_reason:
            raise UnreachableError(f"Can't open {resource}: {self.unreachable_reason}.")

    @property
    def headers(self) -> dict[str, str]:
        """Return the HTTP headers for a Hub request, including the token."""
        return build_hf_headers(token=self.token)

    def get_headers_for_url(self, url: str) -> dict[str, str]:
        """Return the Hub headers if the token is explicit or `url` is on the configured Hub.

        A worker may be configured for another endpoint, and its login must not be sent to `url`.
        """
        return self.headers if self.token or is_hub_url(url) else {}

    @property
    def effective_token(self) -> str | None:
        """Return the explicit token, or else the one from HF_TOKEN or the cached login."""
        return self.headers.get("authorization", "").removeprefix("Bearer ") or None

    def download_model_file(self, repo_id: str, filename: str) -> Path:
        """Return the local path of a model's file, using only the cache if the Hub is unreachable.

        Raises:
            UnavailableError: `filename` of `repo_id` is neither downloadable nor cached.
        """
        cache_only = self.unreachable_reason is not None
        try:
            path = hf_hub_download(repo_id, filename, token=self.token, local_files_only=cache_only)
        except (httpx2.HTTPError, OSError, ValueError) as error:
            reason = (
                f"{self.unreachable_reason}, and it isn't cached"
                if cache_only
                else describe_hub_error(error)
            )
            raise UnavailableError(f"Can't get {filename} of {repo_id}: {reason}.") from error
        return Path(path)


def get_http_client() -> Any:
    """Return huggingface_hub's client, which has the user's proxy and certificate settings."""
    # The client's socket selector overflows on a longer timeout, which the environment can set.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        return get_session()
    except (ImportError, ValueError) as error:
        raise UnreachableError(
            "The proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY can't be used. Set an http:// "
            "proxy, or for socks5:// run: pip install socksio"
        ) from error


def is_hub_url(url: str) -> bool:
    return url.startswith(f"{constants.ENDPOINT}/")


def matches_hub_id_pattern(name: str) -> bool:
    """Return whether `name` matches `owner/repo` or `repo` and its first part is no local path."""
    is_match = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None
    return is_match and not Path(name.partition("/")[0]).exists()


def find_http_response(error: BaseException | None) -> Any:
    """Return the first HTTP response in the exception chain of `error`, or None."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None):
            return response
        error = error.__cause__ or error.__context__
    return None


def get_http_status(error: BaseException | None) -> int | None:
    response = find_http_response(error)
    return None if response is None else int(response.status_code)


def describe_hub_error(error: BaseException) -> str:
    """Describe a Hub error: the HTTP status, the server's message and the fix."""
    response = find_http_response(error)
    if response is None:
        return summarize_error(error)
    status = response.status_code
    token = response.request.headers.get("Authorization", "")
    server_message = response.headers.get("X-Error-Message", "").strip()
    server_message = (
        server_message.replace(token.split()[-1], "[token]") if token else server_message
    )
    detail = f"HTTP {status}" + (f": {server_message[:300].rstrip('.')}" if server_message else "")
    if status in (401, 403):
        code = response.headers.get("X-Error-Code")
        return (
            f"the Hub refused access ({detail}); {_format_access_hint(status, code, bool(token))}"
        )
    if status == 402:
        return f"the Hub's download quota is exhausted ({detail}); see the account's billing page"
    if status == 404:
        return f"not found on the Hub ({detail}); check the name and the revision"
    if status == 429:
        hint = "" if token else f"; for a higher limit, {_TOKEN_HINT}"
        return f"the Hub is rate limiting requests ({detail}){hint}"
    return f"the Hub returned {detail}"


def _format_access_hint(status: int, code: str | None, has_token: bool) -> str:
    if code == "GatedRepo":
        return "accept its terms on its page" + ("" if has_token else f", and {_TOKEN_HINT}")
    if not has_token:
        # Without a token, a missing repository and a private one return the same response.
        return f"check the spelling of its name, and if it is private or gated, {_TOKEN_HINT}"
    if status == 401:
        return "the token is invalid or has expired, so create a new one or unset HF_TOKEN"
    return "the token lacks permission for this, so grant it or use another token"
