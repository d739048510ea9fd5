"""Reading from HTTP, FTP and fsspec URLs, against mock servers on loopback."""

import gzip
import logging
import secrets
import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import fsspec
import pytest
from huggingface_hub import close_session

from codetok import CodetokError, Hub, InputError, Source, UnavailableError
from codetok.corpus.read import find_corpus
from tests.support.corpora import read_texts, write_jsonl
from tests.support.mock_hub import MockHub, serve_file

LINES = b'{"text": "a"}\n{"text": "b"}\n'
TOKEN = f"hf_{secrets.token_hex(8)}"


@pytest.fixture
def server(monkeypatch):
    """Yield a mock server that this process uses as its Hub endpoint."""
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with MockHub() as mock_hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", mock_hub.url)
        yield mock_hub


def create_private_file(server, content):
    server.token = TOKEN
    server.add_dataset("me/set", {"a.jsonl": content})
    url = f"{server.url}/datasets/me/set/resolve/main/a.jsonl"
    return find_corpus(Source(path=url), Hub(token=TOKEN)).listing.files[0]


@pytest.mark.parametrize(("link_uses", "resolve_count"), [(1000, 1), (70, 3)])
def test_range_reads_reuse_signed_url_and_send_token_only_to_hub(
    server, link_uses, resolve_count, caplog
):
    caplog.set_level(logging.DEBUG)
    server.link_uses = link_uses
    file = create_private_file(server, content := bytes(range(250)) * 80)
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(
            lambda offset: file.read(offset, offset + 100), range(0, len(content), 100)
        )
    assert b"".join(parts) == content
    assert len(server.resolves) == resolve_count
    assert {r.headers["Authorization"] for r in server.resolves} == {f"Bearer {TOKEN}"}
    store_requests = [request for request in server.requests if request.on_store]
    assert len(store_requests) > 200 and not any(TOKEN in str(r.headers) for r in store_requests)
    assert "signature" not in caplog.text and TOKEN not in caplog.text


def test_rejected_signed_url_is_refreshed_once(server):
    file = create_private_file(server, LINES)
    server.inject_failure = lambda request: 403 if request.on_store else None
    with pytest.raises(UnavailableError, match="HTTP 403") as error:
        file.read(0, 9)
    assert len(server.resolves) == 2 and "signature" not in str(error.value)


def test_signed_url_from_earlier_run_is_not_reused(server):
    assert [create_private_file(server, content).read(0, 3) for content in (b"old", b"new")] == [
        b"old",
        b"new",
    ]


def test_token_is_not_sent_to_other_servers(server):
    with MockHub() as other:
        other.route = lambda request: serve_file(request, LINES, "1")
        assert read_texts(f"{other.url}/a.jsonl", hub=Hub(token=TOKEN)) == ["a", "b"]
    assert not any("Authorization" in request.headers for request in other.requests)


def test_url_with_changed_etag_is_rejected(server):
    def route_request(request):
        is_probe = request.headers.get("Range") == "bytes=0-0"
        return serve_file(request, LINES, "old" if is_probe else "new")

    server.route = route_request
    with pytest.raises(CodetokError, match=r"a\.jsonl.*\b(changed|modified)\b"):
        read_texts(f"{server.url}/a.jsonl")


def test_url_with_unknown_size_is_downloaded(server):
    def route_request(request):
        status, headers, body = serve_file(request, LINES, "1")
        return status, headers | ({"Content-Range": "bytes 0-0/*"} if status == 206 else {}), body

    server.route = route_request
    assert read_texts(f"{server.url}/a.jsonl") == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "gzip_layers"), [("a.jsonl.gz", 1), ("a.jsonl.gz", 2), ("a.jsonl", 1)]
)
@pytest.mark.parametrize("supports_ranges", [True, False])
def test_url_with_content_encoding_is_decoded(server, name, gzip_layers, supports_ranges):
    content = gzip.compress(gzip.compress(LINES) if gzip_layers == 2 else LINES)

    def route_request(request):
        status, headers, body = (
            serve_file(request, content, "1") if supports_ranges else (200, {}, content)
        )
        return status, headers | {"Content-Encoding": "gzip"}, body

    server.route = route_request
    assert read_texts(f"{server.url}/{name}") == ["a", "b"]


def test_file_url_is_percent_decoded(tmp_path):
    assert read_texts(write_jsonl(tmp_path / "my data/é.jsonl", ["a"]).as_uri()) == ["a"]


def test_hf_bucket_url_is_rejected(server):
    with pytest.raises(InputError, match=r"hf://buckets/me/stuff/a\.jsonl.*commit"):
        read_texts("hf://buckets/me/stuff/a.jsonl")


def test_socks_proxy_error_names_missing_package(server, monkeypatch):
    monkeypatch.setenv("all_proxy", f"socks5://me:sesame@{server.url.removeprefix('http://')}")
    monkeypatch.setitem(sys.modules, "socksio", None)
    close_session()
    try:
        with pytest.raises(UnavailableError, match="pip install socksio") as error:
            read_texts(f"{server.url}/a.jsonl")
        assert "socksio" in Hub().unreachable_reason and "sesame" not in str(error.value)
    finally:
        close_session()


def test_missing_credentials_error_names_url(server, monkeypatch):
    class NoCredentialsError(Exception):
        pass

    class UnauthenticatedFileSystem(fsspec.AbstractFileSystem):
        def ls(self, *arguments, **options):
            raise NoCredentialsError("Unable to locate credentials")

    monkeypatch.setattr(
        fsspec, "url_to_fs", lambda url: (UnauthenticatedFileSystem(), "bucket/a.jsonl")
    )
    with pytest.raises(UnavailableError, match=r"s3://bucket/a\.jsonl: Unable to locate cred"):
        read_texts("s3://bucket/a.jsonl")


class FtpHandler(socketserver.StreamRequestHandler):
    """A minimal FTP server that lists one directory and sends its one file."""

    def send_reply(self, line):
        self.wfile.write(f"{line}\r\n".encode())

    def handle(self):
        self.send_reply("220 hello")
        offset = 0
        with ExitStack() as stack, suppress(ConnectionError):
            for line in self.rfile:
                verb, _, argument = line.decode("latin-1").strip().partition(" ")
                if verb == "PASV":
                    data = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                    high, low = divmod(data.getsockname()[1], 256)
                    self.send_reply(f"227 (127,0,0,1,{high},{low})")
                elif verb == "REST":
                    offset = int(argument)
                    self.send_reply("350 ready")
                elif verb == "RETR" or (verb == "MLSD" and not argument.strip("/")):
                    entry = f"type=file;size={len(LINES)};modify=20200101000000; a.jsonl\r\n"
                    self.send_reply("150 sending")
                    with data.accept()[0] as connection:
                        connection.sendall(LINES[offset:] if verb == "RETR" else entry.encode())
                    self.send_reply("226 sent")
                else:
                    replies = {"USER": "230 in", "TYPE": "200 fine", "ABOR": "226 stopped"}
                    self.send_reply(replies.get(verb, "550 no"))


def test_ftp_url_keeps_host_and_port(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), FtpHandler) as ftp:
        ftp.daemon_threads = True
        threading.Thread(target=ftp.serve_forever, args=(0.02,), daemon=True).start()
        address = f"127.0.0.1:{ftp.server_address[1]}"
        try:
            assert read_texts(f"ftp://me:sesame@{address}/a.jsonl", retry_seconds=0) == ["a", "b"]
            [file] = find_corpus(Source(path=f"ftp://me:sesame@{address}/")).listing.files
            assert file.name == f"ftp://{address}/a.jsonl"
        finally:
            ftp.shutdown()


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_variable_prevents_every_request(variable, server, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(UnavailableError):
        read_texts(f"{server.url}/a.jsonl")
    assert Hub().offline and server.requests == []


def test_hub_download_accepts_a_huge_etag_timeout(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    client = Hub()
    assert client.unreachable_reason is None
    close_session()  # The overflow occurs only while connecting.
    with pytest.raises(UnavailableError, match="me/absent"):
        client.download_model_file("me/absent", "config.json")
