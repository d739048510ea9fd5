"""Counting on a real `distributed` cluster of worker processes on loopback."""

import socket

import pytest
from distributed import LocalCluster

from codetok import InputError, UnavailableError
from tests.support.cluster import kill_busiest_worker, start_local_cluster
from tests.support.corpora import write_jsonl
from tests.support.runs import assert_same_results, read_results, run_training, train_to_directory

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_blocks")]


@pytest.fixture(scope="module")
def cluster():
    with start_local_cluster(3) as client:
        yield client


@pytest.mark.parametrize(
    ("dataset", "training"),
    [
        ({}, {}),
        ({"max_samples": 444}, {"checkpoint_seconds": 0}),
        ({"max_bytes": 700_000, "holdout": 0.3, "holdout_max_bytes": 20_000}, {"memory_limit": 1}),
        ({"max_bytes": 30_900}, {}),  # Oversized documents are skipped at the sample's end.
    ],
    ids=str,
)
def test_cluster_result_equals_local_result(dataset, training, cluster, corpus_file, tmp_path):
    local_run = run_training(corpus_file, tmp_path / "local", dataset)
    remote_run = run_training(corpus_file, tmp_path, dataset, scheduler=cluster.address, **training)
    assert_same_results(remote_run, local_run)
    assert remote_run.manifest.sources == local_run.manifest.sources


def test_counting_survives_killed_worker(cluster, corpus_file, tmp_path):
    killed_workers = []

    def kill_worker_during_counting(update):
        if update.stage == "Counting" and update.done > 500_000 and not killed_workers:
            killed_workers.append(kill_busiest_worker(cluster))

    run_training(
        corpus_file, tmp_path, None, kill_worker_during_counting, scheduler=cluster.address
    )
    assert killed_workers
    assert read_results(tmp_path) == read_results(
        train_to_directory(corpus_file, tmp_path / "local")
    )


def test_local_run_resumes_on_cluster(cluster, corpus_file, tmp_path):
    def raise_interrupt(update):
        if update.done > 300_000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(corpus_file, tmp_path, None, raise_interrupt)
    assert run_training(corpus_file, tmp_path, scheduler=cluster.address).manifest.bytes_reused
    assert read_results(tmp_path) == read_results(
        train_to_directory(corpus_file, tmp_path / "local")
    )


def test_worker_error_message_is_preserved(cluster, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('text\nfine\n"broken"cell\n')
    with pytest.raises(InputError, match=r"a\.csv, line 3"):
        run_training(path, tmp_path / "out", scheduler=cluster.address)


def test_unreachable_scheduler_raises_unavailable_error(tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.engine.cluster.CONNECT_TIMEOUT_SECONDS", 0.3)
    with (
        socket.socket() as unused_socket,
        pytest.raises(UnavailableError, match=r"training\.scheduler"),
    ):
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        run_training(write_jsonl(tmp_path / "a.jsonl", ["ab"]), tmp_path / "out", scheduler=address)


def test_worker_with_different_version_is_rejected(cluster, corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.engine.cluster.get_software_fingerprint", lambda: "codetok 99")
    with pytest.raises(InputError, match=r"^(?=.*codetok 99).*codetok \d+\.\d"):
        run_training(corpus_file, tmp_path, scheduler=cluster.address)


def test_scheduler_without_workers_warns_and_waits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("codetok.engine.cluster.POLL_SECONDS", 0.05)
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, processes=False, protocol="tcp", **options) as empty_cluster:

        def start_worker(record):
            empty_cluster.scale(1)
            return True

        monkeypatch.setattr("codetok.engine.cluster.logger.filters", [start_worker])
        path = write_jsonl(tmp_path / "a.jsonl", ["ab"])
        run = run_training(path, tmp_path / "out", scheduler=empty_cluster.scheduler_address)
        command = f"dask worker {empty_cluster.scheduler_address}"
    levels = [record.levelname for record in caplog.records if command in record.getMessage()]
    assert run.manifest.rows_read == 1 and set(levels) == {"WARNING"}
