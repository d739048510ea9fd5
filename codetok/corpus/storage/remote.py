"""Reading byte ranges over HTTP and from fsspec file systems."""

import atexit
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

lazy import fsspec

from codetok import hub
from codetok.common.files import compute_sha256
from codetok.common.retry import call_with_retries
from codetok.common.text import redact_url
from codetok.errors import CodetokError, summarize_error

# Object stores differ in the status that they return for an expired signature.
_EXPIRED_LINK_STATUSES = (400, 401, 403, 404, 410)
_VERSION_KEYS = ("blob_id", "ETag", "etag", "mtime", "created", "CRC", "modify")
_DOWNLOADS_BY_DIGEST: dict[str, str] = {}
_DOWNLOAD_LOCK = threading.Lock()

# The HTTP library logs URLs and response headers, which would expose signed URLs. These filters
# drop the log records of codetok's requests only.
_is_codetok_request = ContextVar("is_codetok_request", default=False)
for _name in ("httpx2", "httpcore2.http11", "httpcore2.http2"):
    logging.getLogger(_name).addFilter(lambda record: not _is_codetok_request.get())


def read_with_retries[T](attempt: Callable[[], T], name: str, retry_seconds: float) -> T:
    return call_with_retries(attempt, f"read {name}", _describe_error, retry_seconds=retry_seconds)


def _describe_error(error: Exception) -> str:
    response = hub.find_http_response(error)
    if response is None:
        return summarize_error(error)
    if hub.is_hub_url(str(response.url)):
        return hub.describe_hub_error(error)
    return f"the server returned HTTP {response.status_code}"


def create_file_changed_error(name: str) -> CodetokError:
    return CodetokError(f"{name} changed during the run. Run again when nothing is writing to it.")


class _RedirectTarget(NamedTuple):
    url: str
    headers: dict[str, str]


@dataclass
class _CachedRedirect:
    """The most recent redirect target of a URL."""

    target: _RedirectTarget | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(maxsize=4096)
def _get_cached_redirect(url: str, authorization: str | None) -> _CachedRedirect:
    return _CachedRedirect()


@contextmanager
def _open_url(url: str, headers: dict[str, str]) -> Iterator[Any]:
    """Yield the response after redirects. The client never forwards a token to another origin."""
    context_token = _is_codetok_request.set(True)
    try:
        headers = headers | {"Accept-Encoding": "identity"}
        with hub.get_http_client().stream(
            "GET", url, headers=headers, timeout=hub.READ_TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            yield response
    finally:
        _is_codetok_request.reset(context_token)


@contextmanager
def _open_range(url: str, headers: dict[str, str], start: int, end: int) -> Iterator[Any]:
    """Yield the response for bytes [start, end), reusing the redirect target until it expires.

    Requests for a file count against the Hub's rate limit, but requests for its signed URL don't.
    """
    redirect = _get_cached_redirect(url, headers.get("authorization"))
    range_header = {"Range": f"bytes={start}-{end - 1}"}
    while True:
        with ExitStack() as stack:
            with redirect.lock:  # One thread resolves the redirect while the others wait.
                target = redirect.target
                if target is None:
                    response = stack.enter_context(_open_url(url, headers | range_header))
                    if response.is_success:
                        redirect.target = _get_redirect_target(response, url, headers)
            if target:
                response = stack.enter_context(_open_url(target.url, target.headers | range_header))
            if not (
                target and target.url != url and response.status_code in _EXPIRED_LINK_STATUSES
            ):
                yield response
                return
        with redirect.lock:
            if redirect.target is target:
                redirect.target = None


def _get_redirect_target(response: Any, url: str, headers: dict[str, str]) -> _RedirectTarget:
    if not response.history:
        return _RedirectTarget(url, headers)
    request_headers = response.request.headers
    kept_headers = {
        name: request_headers[name]
        for name in ("authorization", "user-agent")
        if name in request_headers
    }
    return _RedirectTarget(str(response.url), kept_headers)


def fetch_range(
    url: str, headers: dict[str, str], start: int, end: int, size: int, etag: str = ""
) -> bytes:
    with _open_range(url, headers, start, end) as response:
        total_size = response.headers.get("Content-Range", "").rpartition("/")[2]
        is_resized = total_size.isdecimal() and int(total_size) != size
        if is_resized or (response.is_success and etag and _get_etag(response) not in ("", etag)):
            raise create_file_changed_error(redact_url(url))
        response.raise_for_status()
        is_full_response = response.status_code != 206
        if is_full_response and response.headers.get("Content-Length") != str(end - start):
            raise OSError("the server returned the entire file instead of the requested range")
        return b"".join(response.iter_bytes())


def fetch_first_byte(url: str, headers: dict[str, str]) -> None:
    with _open_range(url, headers, 0, 1) as response:
        if response.status_code != 416:
            response.raise_for_status()


def _get_etag(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified", ""))


def probe_or_download(
    url: str, headers: dict[str, str], spool_path: Path
) -> tuple[int, str] | bool:
    """Return the file's size and ETag if the server supports range requests for it.

    Otherwise download it to `spool_path`, and return whether the client decompressed it.
    """
    # The URL may redirect to a newer file than it did for an earlier run in this process.
    _get_cached_redirect(url, headers.get("authorization")).target = None
    with _open_range(url, headers, 0, 1) as response:
        if response.status_code not in (206, 416):  # An empty file returns 416.
            return _download(response, spool_path)
        total_size = response.headers.get("Content-Range", "").rpartition("/")[2]
        if response.status_code == 206 and total_size.isdecimal() and not _is_encoded(response):
            return int(total_size), _get_etag(response)
    with _open_url(url, headers) as response:
        return _download(response, spool_path)


def create_spool_path() -> Path:
    """Return a path for a download, in a temporary directory that is removed at exit."""
    directory = tempfile.mkdtemp(prefix="codetok-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory, "download")


def download_local_copy(
    url: str, headers: dict[str, str], digest: str, retry_seconds: float
) -> str:
    """Download `url` once per process, check its SHA-256 against `digest`, and return the path."""

    def download() -> None:
        with _open_url(url, headers) as response:
            _download(response, spool_path)

    with _DOWNLOAD_LOCK:
        if digest not in _DOWNLOADS_BY_DIGEST:
            spool_path = create_spool_path()
            read_with_retries(download, redact_url(url), retry_seconds)
            if compute_sha256(spool_path) != digest:
                raise create_file_changed_error(redact_url(url))
            _DOWNLOADS_BY_DIGEST[digest] = str(spool_path)
        return _DOWNLOADS_BY_DIGEST[digest]


def _is_encoded(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate")


def _download(response: Any, spool_path: Path) -> bool:
    response.raise_for_status()
    with spool_path.open("wb") as file:
        file.writelines(response.iter_bytes())
    return _is_encoded(response)


def fetch_with_fsspec(url: str, start: int, end: int, version: str) -> bytes:
    try:
        filesystem, path = fsspec.url_to_fs(url)
        content: bytes = filesystem.cat_file(path, start=start, end=end)
        filesystem.invalidate_cache(path)
        current_version = version and get_file_version(filesystem.info(path), url)
    except OSError, ValueError:
        raise
    except Exception as error:  # Each file system raises the errors of its own library.
        raise OSError(summarize_error(error)) from error
    if current_version not in ("", version):
        raise create_file_changed_error(redact_url(url))
    return content


def get_file_version(info: dict[str, Any], url: str) -> str:
    """Return a string that changes with the file's content, from fsspec's `info`, or ""."""
    version = str(next(filter(None, map(info.get, _VERSION_KEYS)), ""))
    if "::" not in url or "CRC" in info:
        return version
    # An archive member's name, size and mtime don't identify its content, so include the archive's
    # version.
    archive = url.partition("::")[2]
    filesystem, path = fsspec.url_to_fs(archive)
    archive_info = filesystem.info(path)
    archive_version = get_file_version(archive_info, archive)
    archive_stats = (archive_info.get(key) for key in ("size", "created", "ino"))
    return archive_version and "-".join(map(str, (version, archive_version, *archive_stats)))
