"""Which data and credentials are sent over a cluster's connections."""

import gzip
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetok import Config, Hub, InputError, UnavailableError, train_tokenizer
from codetok.engine import cluster as cluster_module
from tests.support.cluster import ChunkSizePlugin, start_local_cluster
from tests.support.corpora import make_tree, write_jsonl
from tests.support.credentials import CredentialGenerator
from tests.support.mock_hub import MockHub, serve_file
from tests.support.runs import build_config, read_results, run_training, train_to_directory
from tests.support.shards import read_shard_files, run_pack

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_tasks")]
TEXT_SENTINEL = "only_in_the_text"


@pytest.fixture(scope="module")
def dask_client():
    with start_local_cluster() as client:
        yield client


@pytest.fixture
def cluster(dask_client, small_tasks):
    dask_client.register_plugin(ChunkSizePlugin())
    return dask_client


@contextmanager
def capture_traffic(address):
    """Proxy the test's scheduler. Yield the proxy's address and the captured traffic."""
    traffic = bytearray()

    def forward_bytes(source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                traffic.extend(data)
                target.sendall(data)

    def accept_connections():
        with suppress(OSError):
            while True:
                client_socket, _ = listener.accept()
                scheduler_socket = socket.create_connection(
                    ("127.0.0.1", int(address.rpartition(":")[2]))
                )
                for pair in ((client_socket, scheduler_socket), (scheduler_socket, client_socket)):
                    threading.Thread(target=forward_bytes, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", traffic


@pytest.fixture(scope="module")
def corpus_directory(short_documents, tmp_path_factory):
    directory = tmp_path_factory.mktemp("marked")
    texts = [f"{TEXT_SENTINEL} {text}" for text in short_documents[:400]]
    lines = write_jsonl(directory / "a.jsonl", texts).read_bytes()
    make_tree(directory, {f"gzip/{n}.jsonl.gz": gzip.compress(lines, 1) for n in range(3)})
    pq.write_table(pa.table({"text": texts}), directory / "a.parquet", row_group_size=150)
    return directory


@pytest.mark.parametrize("source_options", [{}, {"max_samples": 300}], ids=str)
@pytest.mark.parametrize("name", ["a.jsonl", "gzip", "a.parquet"])
def test_driver_receives_neither_text_nor_sequences(
    name, source_options, cluster, corpus_directory, trained, tmp_path
):
    source = {"path": str(corpus_directory / name), **source_options}
    run_pack(trained(), tmp_path / "local", source)
    with capture_traffic(cluster.address) as (address, traffic):
        run_pack(trained(), tmp_path / "remote", source, training={"scheduler": address})
    assert read_shard_files(tmp_path / "remote") == read_shard_files(tmp_path / "local")
    assert traffic and TEXT_SENTINEL.encode() not in traffic
    assert (tmp_path / "remote/train-00000.npy").read_bytes()[128:228] not in traffic


def test_driver_receives_sequences_without_shared_storage(
    cluster, corpus_directory, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        cluster_module._DaskExecutor, "can_write_to_parent", lambda self, path: False
    )
    run_pack(trained(), tmp_path / "local", corpus_directory / "gzip")
    with capture_traffic(cluster.address) as (address, traffic):
        run_pack(
            trained(),
            tmp_path / "remote",
            corpus_directory / "gzip",
            training={"scheduler": address},
        )
    assert read_shard_files(tmp_path / "remote") == read_shard_files(tmp_path / "local")
    assert (tmp_path / "remote/train-00000.npy").read_bytes()[128:228] in traffic
    assert TEXT_SENTINEL.encode() not in traffic


def reset_open_count():
    from codetok.corpus.blocks import StreamedFile

    original = getattr(StreamedFile, "original_read", StreamedFile.read)
    open_calls = getattr(StreamedFile, "open_calls", [])
    StreamedFile.original_read, StreamedFile.open_calls = original, []
    StreamedFile.read = lambda self, fields: (
        StreamedFile.open_calls.append(1) or original(self, fields)
    )
    return len(open_calls)


def test_stream_is_opened_once_on_its_worker(cluster, corpus_directory, trained, tmp_path):
    cluster.run(reset_open_count)
    run_pack(
        trained(), tmp_path, corpus_directory / "gzip", training={"scheduler": cluster.address}
    )
    assert sum(cluster.run(reset_open_count).values()) == 3


def test_worker_downloads_file_without_range_support_itself(
    cluster, corpus_directory, tmp_path, monkeypatch
):
    original = cluster_module._DaskExecutor._prepare_file

    def prepare_without_local_file(self, file):
        # Simulate a worker on another machine.
        shutil.rmtree(Path(file.location).parent, ignore_errors=True)
        return original(self, file)

    monkeypatch.setattr(cluster_module._DaskExecutor, "_prepare_file", prepare_without_local_file)
    handler = partial(SimpleHTTPRequestHandler, directory=corpus_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl"
        remote_run = run_training(url, tmp_path / "remote", scheduler=cluster.address)
        server.shutdown()
    assert (
        read_results(remote_run.folder)[2]
        == read_results(train_to_directory(corpus_directory / "a.jsonl", tmp_path))[2]
    )


@pytest.mark.parametrize(
    ("address", "is_secure"),
    [
        ("tls://cluster.example:8786", True),
        ("tcp://127.0.0.1:8786", True),
        ("[::1]:8786", True),
        ("localhost:8786", True),
        ("tcp://cluster.example:8786", False),
        ("192.0.2.1:8786", False),
        ("tcp://127.0.0.1.example:8786", False),
    ],
)
def test_is_secure_address_accepts_only_tls_and_loopback(address, is_secure):
    assert cluster_module._is_secure_address(address) == is_secure


@pytest.mark.parametrize("is_secure", [True, False])
def test_hub_token_is_sent_only_over_secure_connections(
    is_secure, cluster, corpus_directory, tmp_path, monkeypatch
):
    token = "hf_" + "made" + "Up" * 12
    monkeypatch.setattr(cluster_module, "_is_secure_address", lambda address: is_secure)
    with MockHub() as server, capture_traffic(cluster.address) as (address, traffic):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        server.add_dataset("me/code", {"a.jsonl": (corpus_directory / "a.jsonl").read_bytes()})
        url = f"{server.url}/datasets/me/code/resolve/main/a.jsonl"

        def train_on_cluster(name):
            config = Config(**build_config(url, tmp_path / name, scheduler=address, vocab_size=300))
            return train_tokenizer(config, hub=Hub(token=token))

        server.token = token
        if not is_secure:
            with pytest.raises(UnavailableError, match=r"HTTP 401.*tls://"):
                train_on_cluster("private")
            server.token = None
        assert train_on_cluster("out").manifest.rows_read == 400
    assert (token.encode() in traffic) == is_secure


def test_tls_scheduler_without_settings_raises_input_error(corpus_directory, tmp_path):
    with pytest.raises(InputError, match=r"distributed\.comm\.tls"):
        run_training(corpus_directory / "a.jsonl", tmp_path, scheduler="tls://127.0.0.1:1")


def test_software_fingerprint_covers_entire_package(tmp_path, monkeypatch):
    package = Path(cluster_module.__file__).parents[1]
    package_copy = shutil.copytree(
        package, tmp_path / "codetok", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(cluster_module, "__file__", str(package_copy / "engine/cluster.py"))
    fingerprints = {cluster_module.get_software_fingerprint.__wrapped__()}
    for name in ("tokenizer/roles.py", "tokenizer/unicode14.txt", "config.py"):
        with (package_copy / name).open("a") as file:
            file.write("\n")
        fingerprints.add(cluster_module.get_software_fingerprint.__wrapped__())
    assert len(fingerprints) == 4


@pytest.mark.parametrize("is_secure", [True, False])
@pytest.mark.parametrize(
    "template", ["http://me:{secret}@{host}/a.jsonl", "http://{host}/a.jsonl?sig={secret}"]
)
def test_url_credentials_are_sent_only_over_secure_connections(
    template, is_secure, cluster, corpus_directory, trained, tmp_path, monkeypatch
):
    secret = CredentialGenerator(0)(24)
    content = (corpus_directory / "a.jsonl").read_bytes()
    monkeypatch.setattr(cluster_module, "_is_secure_address", lambda address: is_secure)
    with MockHub() as server, capture_traffic(cluster.address) as (address, traffic):
        url = template.format(secret=secret, host=server.url.removeprefix("http://"))
        server.inject_failure = lambda request: serve_file(request, content, "1")
        run_pack(trained(), tmp_path / "shards", url, training={"scheduler": address})
        assert (
            run_training(
                url, tmp_path / "out", scheduler=address, vocab_size=300
            ).manifest.rows_read
            == 400
        )
    assert (secret.encode() in traffic) == is_secure


def test_withheld_url_credentials_error_suggests_tls(
    cluster, corpus_directory, tmp_path, monkeypatch
):
    content = (corpus_directory / "a.jsonl").read_bytes()
    monkeypatch.setattr(cluster_module, "_is_secure_address", lambda address: False)
    with MockHub() as server:
        server.inject_failure = lambda request: (
            serve_file(request, content, "1") if request.headers.get("Authorization") else 401
        )
        url = server.url.replace("://", f"://me:{CredentialGenerator(0)(24)}@") + "/a.jsonl"
        with pytest.raises(UnavailableError, match="tls://"):
            run_training(url, tmp_path, scheduler=cluster.address)
