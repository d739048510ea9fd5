"""The real `datasets` and `huggingface_hub` clients, against a mock Hub on loopback."""

import io
import json
import random
import re
import secrets
import socket
import time
from itertools import chain, repeat

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import runs
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.hub_process import start_hub_process
from tests.support.mock_hub import (
    SWALLOW,
    SWALLOW_DIRECTORY,
    MockHub,
    build_error_response,
    build_swallow_files,
)

DOCUMENTS = [
    text[offset : offset + 900]
    for text in read_stdlib_documents()[:20]
    for offset in range(0, 2700, 900)
]
DOCUMENTS = list(filter(None, DOCUMENTS))
SHARD = f"{SWALLOW_DIRECTORY}/train_0000.jsonl"
FAST_RETRY_PATCHES = {"codetok.common.retry.INITIAL_DELAY_SECONDS": 0.01}
TOKEN = f"hf_{secrets.token_hex(8)}"


@pytest.fixture(scope="module")
def hub_and_runner(tmp_path_factory):
    home = tmp_path_factory.mktemp("hf-home")
    with MockHub() as hub, start_hub_process(hub.environment(home)) as run_command:
        yield hub, run_command


@pytest.fixture
def hub(hub_and_runner):
    hub = hub_and_runner[0]
    hub.reset()
    hub.commit = hub.add_dataset(SWALLOW, build_swallow_files(DOCUMENTS))
    return hub


@pytest.fixture
def train(hub_and_runner, hub, tmp_path):
    """Return a function that trains with the default config, and by default with no fallback."""

    def run_train(*flags, patches=None, process=hub_and_runner[1], vocab_size=400, **dataset):
        keys = {"fallback": "none", "max_samples": "null"} | dataset
        overrides = [f"--set=dataset.{key}={value}" for key, value in keys.items()]
        overrides.append(f"--set=training.vocab_size={vocab_size}")
        result = process(
            tmp_path, "train", *overrides, *flags, patches=FAST_RETRY_PATCHES | (patches or {})
        )
        if result.status == 0:
            result.manifest = json.loads((tmp_path / "artefacts/manifest.json").read_text())
            result.source = result.manifest["sources"][0]
        return result

    return run_train


@pytest.fixture
def matches_local_run(tmp_path):
    def compare_results(result, documents=DOCUMENTS):
        assert result.status == 0, result.err
        file = write_jsonl(tmp_path / "local.jsonl", documents)
        runs.run_training(file, tmp_path / "local", vocab_size=400)
        remote, local = (
            runs.read_results(tmp_path / "artefacts"),
            runs.read_results(tmp_path / "local"),
        )
        return (remote[0], remote[2]) == (local[0], local[2])

    return compare_results


def is_data_request(request):
    return request.on_store


def inject_failures(hub, failures, success_count=0):
    """Inject `failures` into the data requests that follow the first `success_count`."""
    pending_failures = chain(repeat(None, success_count), failures)
    hub.inject_failure = lambda request: (
        next(pending_failures, None) if is_data_request(request) else None
    )


@pytest.mark.slow
def test_hub_subset_is_downloaded_once_for_any_vocabulary_size(hub, train, matches_local_run):
    result = train()
    assert matches_local_run(result)
    assert (result.source["revision"], result.source["files"]) == (hub.commit, 2)
    hub.requests.clear()
    assert train(vocab_size=300).manifest["vocab_size"] == 300
    assert hub.requests and not any(map(is_data_request, hub.requests))


def test_revision_pins_the_commit(hub, train, matches_local_run):
    new_commit = hub.add_dataset(SWALLOW, build_swallow_files(DOCUMENTS[:10]))
    assert matches_local_run(train(revision=hub.commit))
    assert train().source["revision"] == new_commit


def test_split_data_dir_and_exclude_select_files(hub, train):
    names = ["py/train-0", "py/test-0", "py/test-1", "go/test-0"]
    rows = {f"{name}.jsonl": b'{"text": "a b"}\n' * 2**n for n, name in enumerate(names)}
    hub.add_dataset("me/parts", rows)
    keys = {"hf_path": "me/parts", "data_dir": "py", "split": "test", "holdout": 0}
    assert train(**keys).source["rows_read"] == 2 + 4
    assert train(**keys, exclude="test-1.jsonl").source["rows_read"] == 2


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"subset": "v3"}, "swallowcode-v2"),
        ({"split": "test"}, r"\btest\b.*\btrain\b"),
        ({"text_field": "code"}, "text, lint_report, improved_code"),
    ],
)
def test_unknown_name_lists_valid_names_without_fallback(train, keys, expected):
    result = train(fallback="installed-python", **keys)
    assert result.status == 2 and re.search(expected, result.err)


def test_token_opens_private_dataset_and_is_never_written(hub, train, tmp_path):
    hub.token = TOKEN
    rejected, result = train("--hub-token", TOKEN + "4"), train("--hub-token", TOKEN, "--json")
    assert rejected.status == 1 and "HF_TOKEN" in rejected.err
    assert result.source["rows_read"] == len(DOCUMENTS)
    assert TOKEN not in rejected.err + result.out + result.err
    assert not any(TOKEN.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_parquet_is_fetched_by_column(hub, train, matches_local_run):
    unused = [random.Random(n).randbytes(100_000) for n in range(len(DOCUMENTS))]
    pq.write_table(
        pa.table({"blob": unused, "text": DOCUMENTS}), file := io.BytesIO(), row_group_size=20
    )
    hub.add_dataset("me/columns", {"train.parquet": file.getvalue()})
    hub.bytes_sent = 0
    assert matches_local_run(train(hf_path="me/columns"))
    assert hub.bytes_sent < file.tell() / 4


@pytest.mark.slow
def test_unsupported_format_is_streamed_and_sampled_by_datasets(hub, train, tmp_path):
    lines = [language for language in ("go", "py", "rs") for _ in range(300)]
    hub.add_dataset("me/lines", {"train.txt": "\n".join(lines).encode()})
    assert train(hf_path="me/lines", max_samples=300, holdout=0).source["rows_read"] == 300
    assert sorted(runs.read_results(tmp_path / "artefacts")[2]["word"]) == [b"go", b"py", b"rs"]


def test_sample_downloads_small_fraction_of_shard(hub, train):
    files = build_swallow_files(DOCUMENTS * 600, shards=1)
    hub.add_dataset(SWALLOW, files)
    hub.bytes_sent = 0
    assert train(max_samples=200).source["rows_read"] == 200
    assert hub.bytes_sent < len(files[SHARD]) / 10


def test_hf_url_is_read_at_one_commit(hub, train, matches_local_run):
    def move_branch(request):
        if is_data_request(request):
            hub.add_dataset(SWALLOW, build_swallow_files(DOCUMENTS[::-1][1:]))

    hub.inject_failure = move_branch
    result = train(
        path=f"hf://datasets/{SWALLOW}/{SWALLOW_DIRECTORY}/*", text_field="improved_code"
    )
    assert matches_local_run(result)
    assert result.source["revision"] == hub.commit


def test_http_url_is_read_with_query_redacted(hub, train, matches_local_run):
    url = f"{hub.url}/datasets/{SWALLOW}/resolve/main/{SHARD}?signature=sesame"
    result = train(path=url, text_field="improved_code")
    assert matches_local_run(result, DOCUMENTS[: -(-len(DOCUMENTS) // 2)])
    assert "sesame" not in result.out + result.err + json.dumps(result.manifest)


def test_url_modified_during_run_is_rejected(hub, train):
    def grow_dataset(request):
        hub.link_uses = 1  # A reusable signed URL would keep returning the old file.
        if request.headers.get("Range") != "bytes=0-0":
            hub.add_dataset(SWALLOW, build_swallow_files(DOCUMENTS * 2))

    hub.inject_failure = grow_dataset
    result = train(path=f"{hub.url}/datasets/{SWALLOW}/resolve/main/{SHARD}")
    assert result.status == 1 and re.search(rf"{SHARD}.*\b(changed|modified)\b", result.err)


@pytest.mark.slow
@pytest.mark.parametrize("failure", [429, 500, 503, "drop", "short", "hang"])
def test_transient_failure_is_retried_and_tokenizer_is_unchanged(
    hub, train, matches_local_run, failure
):
    inject_failures(hub, failures := iter([failure, None, None, failure] * 2))
    assert matches_local_run(train(patches={"codetok.hub.READ_TIMEOUT_SECONDS": 0.3}))
    assert failure not in list(failures)[:-1]


def test_outage_during_reading_fails_after_retries(hub, train, tmp_path):
    hub.inject_failure = lambda request: (
        503 if is_data_request(request) and "0001" in request.path else None
    )
    result = train(fallback="installed-python", retry_seconds=0.2)
    assert result.status == 1 and re.search(r"HTTP 503.*\b0\.2\b", result.err)
    assert not (tmp_path / "artefacts/tokenizer.json").exists()


FALLBACK = {"fallback": "installed-python", "max_samples": 20}


def is_fallback_run(result, reason, source_name=SWALLOW):
    assert result.status == 0, result.err
    last_line = result.out.splitlines()[-1]
    assert re.search(rf"warning: .*{source_name}", result.err)
    note = result.manifest["note"].partition("\n")[0]
    assert reason in note and note in result.out
    first_sentence = note.partition(". ")[0]
    assert (result.out + result.err).count(first_sentence) == 1
    assert "--data path/to/your/code" in last_line
    return result.manifest["demonstration"] and result.source["rows_read"] == 20


@pytest.mark.slow
def test_http_403_falls_back_only_for_default_dataset(hub, train):
    hub.inject_failure = lambda request: 403
    assert is_fallback_run(train(**FALLBACK), "HTTP 403")
    other = train(hf_path="me/other", **FALLBACK)
    assert other.status == 1 and "HTTP 403" in other.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("should_hang", "reason"),
    [
        (lambda request: True, r"http://127\.0\.0\.1:\d+.*timed out"),
        (lambda request: request.path != "/", rf"{SWALLOW}\W+timed out"),
        (is_data_request, rf"{SWALLOW}/{SHARD}\W+timed out"),
    ],
)
def test_hub_timeout_triggers_fallback(hub, train, tmp_path, should_hang, reason):
    assert train(vocab_size=300, max_samples=1, holdout=0).status == 0  # Imports are slow.
    hub.requests.clear()
    hub.inject_failure = lambda request: "hang" if should_hang(request) else None
    timeouts = {
        "hub.READ_TIMEOUT_SECONDS": 0.5,
        "corpus.discovery.hub_dataset.SLOW_LISTING_SECONDS": 0.2,
    }
    patches = {f"codetok.{k}": v for k, v in timeouts.items()}
    result = train(patches=patches, retry_seconds=0.4, **FALLBACK)
    assert result.status == 0 and re.search(reason, result.out)
    manifest = json.loads((tmp_path / "artefacts/demonstration/manifest.json").read_text())
    assert manifest["demonstration"]
    assert sum(map(should_hang, hub.requests)) == 1  # The run didn't wait for a retry.


@pytest.mark.slow
def test_closed_port_is_tried_once_per_run(hub, train, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with start_hub_process(hub.environment(tmp_path / "home") | endpoint) as process:
            result = train("--run-eval", process=process, **FALLBACK)
    assert is_fallback_run(result, endpoint["HF_ENDPOINT"])
    assert result.sockets.count("socket.connect") == 1


@pytest.mark.slow
def test_offline_mode_opens_no_socket(hub, train):
    result = train("--offline", **FALLBACK)
    assert is_fallback_run(result, "offline")
    assert result.sockets == hub.requests == []


@pytest.mark.slow
def test_fallback_run_never_overwrites_trained_tokenizer(train, tmp_path):
    assert train().status == 0
    before = runs.read_results(tmp_path / "artefacts")
    assert not train("--offline", **FALLBACK).manifest["demonstration"]
    assert runs.read_results(tmp_path / "artefacts") == before
    assert (tmp_path / "artefacts/demonstration/tokenizer.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["api", "resolvers"])
def test_rate_limit_is_retried_with_warning(hub, train, matches_local_run, bucket):
    def exhaust_rate_limit(request):
        if request.path.startswith("/api/") if bucket == "api" else "Range" in request.headers:
            hub.used[bucket], hub.window_end = hub.limits[bucket], time.monotonic() + 1.5
            hub.inject_failure = lambda request: None

    hub.inject_failure = exhaust_rate_limit
    result = train(fallback="installed-python", retry_seconds=0.1)
    assert matches_local_run(result) and not result.manifest["demonstration"]
    assert re.search(r"warning: (?=.*HTTP 429)(?=.*HF_TOKEN).*\b[12] s", result.err)


def test_permanent_rate_limit_fails_without_fallback(hub, train):
    hub.limits["api"] = 0
    result = train(
        patches={"codetok.common.retry.MAX_RATE_LIMIT_WAITS": 0}, retry_seconds=0.1, **FALLBACK
    )
    assert result.status == 1 and "We had to rate limit your IP" in result.err


@pytest.mark.slow
def test_slow_hub_does_not_time_out_and_head_is_fetched_once(hub, train):
    hub.add_dataset(SWALLOW, build_swallow_files(DOCUMENTS * 40))
    hub.latency = 0.15  # In total, the requests take far longer than the read timeout.
    patches = {
        "codetok.hub.READ_TIMEOUT_SECONDS": 1,
        "codetok.corpus.discovery.hub_dataset.SLOW_LISTING_SECONDS": 0.1,
    }
    result = train(patches=patches, **FALLBACK)
    assert not result.manifest["demonstration"] and re.search(
        rf"(?im)^(?=.*\bslow).*{SWALLOW}", result.err
    )
    heads = [
        r for r in hub.requests if is_data_request(r) and r.headers["Range"].startswith("bytes=0-2")
    ]
    assert [request.headers["Range"] for request in heads] == ["bytes=0-262143"]
    assert len(hub.resolves) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{}, {"max_samples": 2000}, {"max_bytes": "3MB"}], ids=str)
def test_download_size_is_logged_before_counting(hub, train, limit):
    hub.add_dataset(SWALLOW, files := build_swallow_files(DOCUMENTS * 150))
    result = train(**limit)
    match = re.search(r"([\d.]+) MB.*?dataset\.(max_\w+)", result.err)
    expected = hub.bytes_sent if limit else sum(map(len, files.values()))
    assert float(match[1]) == pytest.approx(expected / 1e6, rel=0.2)
    assert match[2] == next(iter(limit), "max_samples") and match.end() < result.err.index(
        "Counting"
    )


@pytest.mark.parametrize(
    ("flags", "keys", "response", "expected"),
    [
        ((), {"hf_path": "me/tpyo"}, None, "HTTP 401: Invalid username or password.*--hub-token"),
        (("--hub-token=hf_old",), {}, None, "HTTP 401: .*header.*expired"),
        (
            (),
            {},
            build_error_response(402, "Egress limit reached"),
            "HTTP 402: Egress limit reached.*billing",
        ),
        (
            (f"--hub-token={TOKEN}",),
            {"hf_path": "me/gated"},
            build_error_response(403, f"Not for {TOKEN}", "GatedRepo"),
            r"HTTP 403: Not for \[token\].*terms",
        ),
    ],
)
def test_http_error_names_its_fix_without_fallback(hub, train, flags, keys, response, expected):
    hub.token, hub.inject_failure = flags and TOKEN, lambda request: response
    result = train(*flags, **FALLBACK, **keys)
    assert result.status == 1 and re.search(expected, result.err)


@pytest.mark.slow
@pytest.mark.parametrize("source", [{"hf_path": "me/other"}, {"path": "https://localhost/a.jsonl"}])
def test_fallback_applies_to_any_unreachable_source(train, source):
    assert is_fallback_run(train("--offline", **source, **FALLBACK), "offline", *source.values())


def test_parquet_dictionary_probe_downloads_no_range_twice(hub, train):
    texts = [random.Random(n).randbytes(500).hex() for n in range(1000)]
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    hub.add_dataset("me/columns", {"train.parquet": file.getvalue()})
    patches = {"codetok.corpus.readers.arrow.MAX_DECODED_BYTES": 1_000_000}
    assert train(hf_path="me/columns", patches=patches).source["rows_read"] == 1000
    assert hub.bytes_sent < 1.6 * file.tell()


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_dataset_card_reader_options_are_applied(file_format, hub, train):
    table = pa.table({"text": ["one two", "three four", "five six"], "stars": [1, 5, 9]})
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    content, setting, row_count = {
        "parquet": (buffer.getvalue(), "filters: [[stars, '>', 3]]", 2),
        "csv": (b"one|1\ntwo|2\nthree|3\n", "sep: '|'\n  names: [text, stars]", 3),
    }[file_format]
    card = (
        f"---\nconfigs:\n- config_name: default\n  data_files: a.{file_format}\n  {setting}\n---\n"
    )
    hub.add_dataset("me/set", {"README.md": card.encode(), f"a.{file_format}": content})
    result = train(hf_path="me/set", vocab_size=300, holdout=0)
    assert result.status == 0, result.err
    assert result.source["rows_read"] == row_count
