"""Listing the files at a URL."""

import re
from dataclasses import replace

lazy import fsspec

from codetok.common.files import compute_sha256
from codetok.common.paths import GLOB_METACHARACTER
from codetok.common.text import escape_non_utf8, redact_url
from codetok.config import Source
from codetok.corpus.discovery import hub_dataset
from codetok.corpus.discovery.tree import TreeWalker
from codetok.corpus.stats import FileListing
from codetok.corpus.storage.datafile import DataFile, detect_format
from codetok.corpus.storage.remote import (
    create_spool_path,
    get_file_version,
    probe_or_download,
    read_with_retries,
)
from codetok.errors import (
    CodetokError,
    InputError,
    UnavailableError,
    UnreachableError,
    summarize_error,
)
from codetok.hub import Hub, is_hub_url

_LOCAL_PROTOCOLS = {"file", "memory", "zip", "tar"}
_OPEN_RETRY_SECONDS = 10
_GZIP_MAGIC = b"\x1f\x8b"


def list_url(url: str, source: Source, hub: Hub) -> FileListing:
    name = redact_url(url)
    protocols = re.findall(r"(?:^|::)(\w+)://", url) or [""]
    if hub.offline and not _LOCAL_PROTOCOLS.issuperset(protocols):
        raise UnreachableError(f"Can't open {name}: offline mode is on.")
    if url.startswith("hf://buckets/"):
        raise InputError(
            f"Can't open {name}: a bucket has no commits, so its files could change during the "
            "run. Copy them to a local directory or to a dataset repository."
        )
    try:
        if url.startswith(("http://", "https://")):
            return FileListing([_open_http_file(url, name, source, hub)])
        if url.startswith("hf://"):
            hub.require_reachable(name)
            return hub_dataset.call_hub_with_retries(
                lambda: _list_with_fsspec(url, source, hub), name, source
            )
        return _list_with_fsspec(url, source, hub)
    except CodetokError:
        raise
    except (ImportError, ValueError) as error:
        raise InputError(f"Can't open {name}: {_format_redacted_error(error, url)}.") from None
    except (ConnectionError, TimeoutError) as error:
        raise UnreachableError(
            f"Can't open {name}: {_format_redacted_error(error, url)}."
        ) from None
    except Exception as error:  # Each file system raises the errors of its own library.
        raise UnavailableError(
            f"Can't open {name}: {_format_redacted_error(error, url)}. Check the URL, and that "
            "its credentials are set up on this machine."
        ) from None


def _format_redacted_error(error: Exception, url: str) -> str:
    return summarize_error(error).replace(url, redact_url(url))


def _open_http_file(url: str, name: str, source: Source, hub: Hub) -> DataFile:
    spool_path = create_spool_path()
    headers = hub.headers if is_hub_url(url) else {}
    retry_seconds = min(source.retry_seconds, _OPEN_RETRY_SECONDS)
    probe_result = read_with_retries(
        lambda: probe_or_download(url, headers, spool_path), name, retry_seconds
    )
    remote_file = DataFile(
        name,
        url,
        0,
        "",
        detect_format(name),
        hub=hub if is_hub_url(url) else None,
        is_explicitly_included=True,
    )
    if isinstance(probe_result, tuple):
        size, etag = probe_result
        return replace(remote_file, size=size, version=etag, etag=etag)
    with spool_path.open("rb") as file:
        # Some servers send a .gz file with a gzip Content-Encoding, so the client decompresses it.
        was_decompressed = (
            probe_result and name.lower().endswith((".gz", ".gzip")) and file.read(2) != _GZIP_MAGIC
        )
    return replace(
        remote_file,
        location=str(spool_path),
        downloaded_from=url,
        size=spool_path.stat().st_size,
        version=compute_sha256(spool_path),
        retry_seconds=source.retry_seconds,
        was_decompressed=was_decompressed,
    )


def _list_with_fsspec(url: str, source: Source, hub: Hub) -> FileListing:
    is_hub = url.startswith("hf://")
    filesystem, root = fsspec.url_to_fs(url, **({"token": hub.token} if is_hub else {}))
    listing = FileListing([])
    if is_hub:
        root, listing.revision = hub_dataset.pin_to_commit(filesystem.resolve_path(root), hub)
    is_glob = GLOB_METACHARACTER.search(root) and not filesystem.exists(root)
    entries = (filesystem.glob if is_glob else filesystem.find)(root, detail=True)
    walker = TreeWalker(source, listing.skip_stats)
    url_prefix = _get_url_prefix(url, root)
    archive_suffix = url[url.index("::") :] if "::" in url else ""
    for path, info in sorted(entries.items()):
        relative_path = path.removeprefix(root).lstrip("/") or path.rpartition("/")[2]
        if info["type"] != "file" or not walker.accept_file(relative_path):
            continue
        name = escape_non_utf8(redact_url(url_prefix + path.lstrip("/")))
        location = url_prefix + path.lstrip("/")
        if is_hub:
            location = filesystem.url(path)
        elif url_prefix.endswith("://"):
            location = filesystem.unstrip_protocol(path)
        version = get_file_version(info, url)
        file = DataFile(
            name,
            location + archive_suffix,
            info["size"],
            version,
            detect_format(path),
            relative_path,
        )
        listing.files.append(
            walker.annotate_file(replace(file, hub=hub if is_hub else None), relative_path)
        )
    return listing


def _get_url_prefix(url: str, root: str) -> str:
    """Return the scheme, with the host if the file system's paths omit it, as FTP's do."""
    scheme, _, host_and_path = url.partition("::")[0].partition("://")
    host = host_and_path.partition("/")[0]
    root_omits_host = root.startswith("/") and root.strip("/") != host_and_path.strip("/")
    return f"{scheme}://{host}/" if host and root_omits_host else f"{scheme}://"
