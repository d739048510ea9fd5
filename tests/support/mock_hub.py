"""A mock Hub server on loopback that serves datasets to the real clients.

Like the real Hub, it serves data files from a second origin through signed URLs that expire,
returns 401 to anonymous requests for a missing repository, and rate-limits in fixed windows.
"""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit

from tests.support.environment import ROOT

SWALLOW = "tokyotech-llm/swallow-code-v2"
SWALLOW_DIRECTORY = "stage5-auto-format/python/medium"
SWALLOW_CARD = f"""---
configs:
- config_name: swallowcode-v2
  data_files:
  - split: train
    path: {SWALLOW_DIRECTORY}/*.jsonl
- config_name: stage1-auto-format
  data_files:
  - split: train
    path: stage1-auto-format/*.jsonl
---
"""


def build_swallow_files(documents, shards=2):
    """Return files in the swallow-code-v2 layout, with a column whose type varies by shard."""
    files = {"README.md": SWALLOW_CARD.encode(), "stage1-auto-format/a.jsonl": b'{"text": "x"}\n'}
    size = -(-len(documents) // shards)
    for shard in range(shards):
        report = {"id": "E501"} if shard else None
        rows = [
            {"text": "old", "lint_report": report, "improved_code": code}
            for code in documents[shard * size : (shard + 1) * size]
        ]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        files[f"{SWALLOW_DIRECTORY}/train_{shard:04}.jsonl"] = lines.encode()
    return files


class MockHub:
    """The mock server, used as a context manager. Subclasses add routes by overriding `route`.

    `inject_failure(request)` is called for both origins. It may return an HTTP status,
    "drop", "short", "hang", or a complete response in the format that `route` returns.
    """

    def __init__(self, latency=0.0, bytes_per_second=None):
        self.closing, self.lock = threading.Event(), threading.Lock()
        self.reset()
        self.latency, self.bytes_per_second = latency, bytes_per_second

    def reset(self):
        self.commits = {}  # dataset -> {commit: {path: content}}, the newest last
        self.token = None  # if set, dataset requests require it
        self.inject_failure = lambda request: None
        self.latency, self.requests, self.bytes_sent = 0, [], 0
        self.links = {}  # signature -> content, commit, expiry time and remaining uses
        self.link_seconds, self.link_uses = 3600, math.inf  # A test can expire links by count.
        self.limits, self.window_seconds = {"api": 500, "resolvers": 3000}, 300
        self.window_end, self.used = 0, Counter()

    def __enter__(self):
        self.server, self.store = (_Server(("127.0.0.1", 0), _Handler) for _ in range(2))
        for server in (self.server, self.store):
            server.hub, server.url = self, f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = self.server.url
        return self

    def __exit__(self, *error):
        self.closing.set()
        for server in (self.server, self.store):
            server.shutdown()
            server.server_close()

    def add_dataset(self, repo, files):
        """Commit `files` to `repo`, and return the commit hash."""
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits.setdefault(repo, {})[commit] = files
        return commit

    def environment(self, home):
        """Return environment variables that point a subprocess's Hub clients at this server."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "PYTHONPATH": str(ROOT),
        }

    def codetok(self, directory, *arguments):
        """Run the CLI in a subprocess whose working directory is `directory`."""
        command = [sys.executable, "-m", "codetok", *map(str, arguments)]
        environment = self.environment(directory / "hf-home")
        process = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300
        )
        return SimpleNamespace(status=process.returncode, out=process.stdout, err=process.stderr)

    def route(self, request):
        """Return (status, headers, body). A body that isn't bytes is sent as JSON."""
        match = re.fullmatch(
            r"/(?:api/)?datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?",
            request.path,
        )
        authorization = request.headers.get("Authorization")
        if authorization and self.token and authorization != f"Bearer {self.token}":
            return build_error_response(401, "Invalid credentials in Authorization header")
        if not authorization and (self.token or not match or match[1] not in self.commits):
            return build_error_response(401, "Invalid username or password.", "RepoNotFound")
        if not match or match[1] not in self.commits:
            return build_error_response(404, "Repository not found", "RepoNotFound")
        repo, endpoint, revision, path = match.groups()
        commit = list(self.commits[repo])[-1] if revision in (None, "main") else revision
        if (files := self.commits[repo].get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {"error": "no such revision"}
        if endpoint == "resolve" and path in files:
            serve = serve_file if path == "README.md" else self.redirect
            return serve(request, files[path], commit)
        if endpoint == "tree" and (
            entries := _list_tree_entries(files, path, "recursive=true" in request.query)
        ):
            return 200, {}, entries
        if endpoint in (None, "revision"):
            return (
                200,
                {},
                {"id": repo, "sha": commit, "siblings": [{"rfilename": f} for f in files]},
            )
        return (
            404,
            {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit},
            {"error": "no entry"},
        )

    def redirect(self, request, content, commit):
        signature, etag = uuid.uuid4().hex, serve_file(request, b"", commit)[1]["ETag"]
        expiry = time.monotonic() + self.link_seconds
        link = SimpleNamespace(content=content, commit=commit, until=expiry, uses=self.link_uses)
        self.links[signature] = link
        headers = {
            "Location": f"{self.store.url}{quote(request.path)}?signature={signature}",
            "X-Repo-Commit": commit,
            "X-Linked-ETag": etag,
            "X-Linked-Size": len(content),
        }
        return 302, headers, b""

    def route_on_store(self, request):
        with self.lock:
            link = self.links.get(request.query.removeprefix("signature="))
            if not link or link.uses < 1 or time.monotonic() > link.until:
                return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
            link.uses -= 1
        return serve_file(request, link.content, link.commit)

    def over_the_limit(self, request):
        """Return a 429 response if `request` exceeds the rate limit, else None."""
        bucket = "api" if request.path.startswith("/api/") else "resolvers"
        with self.lock:
            if (now := time.monotonic()) >= self.window_end:
                self.window_end, self.used = now + self.window_seconds, Counter()
            self.used[bucket] += request.path != "/"
            if self.used[bucket] <= self.limits[bucket]:
                return None
        status, headers, body = build_error_response(429, "We had to rate limit your IP.")
        return (
            status,
            headers | {"RateLimit": f'"{bucket}";r=0;t={int(self.window_end - now)}'},
            body,
        )

    @property
    def resolves(self):
        """The requests for data files that count against the rate limit."""
        resolve_requests = (r for r in self.requests if not r.on_store and "/resolve/" in r.path)
        return [request for request in resolve_requests if "Range" in request.headers]


def build_error_response(status, message, code=None):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return status, headers, {"error": message}


def serve_file(request, content, commit):
    etag = hashlib.sha1(f"{commit}{request.path}".encode()).hexdigest()
    headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
    if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return 200, headers, content
    start, end = int(byte_range[1]), min(int(byte_range[2] or len(content)) + 1, len(content))
    headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
    return 206, headers, content[start:end]


def _list_tree_entries(files, directory, recursive):
    prefix, entries = f"{directory}/".lstrip("/"), {}
    for path in filter(lambda path: path.startswith(prefix), files):
        parts = path.removeprefix(prefix).split("/")
        for depth in range(1, len(parts) + 1 if recursive else 2):
            name = prefix + "/".join(parts[:depth])
            kind = "file" if name == path else "directory"
            oid = hashlib.sha1(name.encode() + files.get(name, b"")[:4096]).hexdigest()
            entries[name] = {
                "type": kind,
                "path": name,
                "size": len(files.get(name, b"")),
                "oid": oid,
            }
    return list(entries.values())


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        request = SimpleNamespace(
            method=self.command,
            path=unquote(url.path),
            query=url.query.lower(),
            headers=self.headers,
            on_store=self.server is hub.store,
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        hub.requests.append(request)
        time.sleep(hub.latency)
        failure = hub.inject_failure(request)
        if failure == "hang":
            hub.closing.wait(120)
        if failure in ("drop", "hang"):
            self.close_connection = True
            return
        if isinstance(failure, int | tuple):
            response = (
                failure if isinstance(failure, tuple) else (failure, {}, {"error": "failure"})
            )
        elif request.on_store:
            response = hub.route_on_store(request)
        else:
            response = hub.over_the_limit(request) or hub.route(request)
        status, headers, body = response
        if not isinstance(body, bytes):
            headers, body = (
                headers | {"Content-Type": "application/json"},
                json.dumps(body).encode(),
            )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if failure == "short":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.send_body(hub, body)

    def send_body(self, hub, body):
        chunk_size = 1 << 16
        for start in range(0, len(body), chunk_size):
            hub.bytes_sent += self.wfile.write(chunk := body[start : start + chunk_size])
            if hub.bytes_per_second:
                time.sleep(len(chunk) / hub.bytes_per_second)

    do_GET = do_HEAD = do_POST = do_PUT = answer
