"""An unreachable source never causes fallback shards to replace real shards."""

import pytest

from codetok import Hub, UnavailableError, documents, load_tokenizer
from codetok.packing.summary import format_fallback_warning
from tests.support.mock_hub import MockHub
from tests.support.shards import build_pack_config, read_shard_files, run_pack
from tests.support.tiny import save_run_directory


@pytest.fixture
def server(corpus_file):
    with MockHub() as mock_hub:
        mock_hub.add_dataset("me/code", {"a.jsonl": corpus_file.read_bytes()})
        mock_hub.source = {
            "path": f"{mock_hub.url}/datasets/me/code/resolve/main/a.jsonl",
            "fallback": "installed-python",
            "max_samples": 20,
            "retry_seconds": 0,
        }
        yield mock_hub


@pytest.fixture
def fallback_tokenizer(base_tokenizer, tmp_path):
    return load_tokenizer(
        save_run_directory(tmp_path / "tokenizer", base_tokenizer, demonstration=True)
    )


def test_outage_leaves_existing_shards_unchanged(
    server, base_tokenizer, fallback_tokenizer, tmp_path
):
    output_directory = tmp_path / "shards"
    run_pack(base_tokenizer, output_directory, server.source)
    original_files = read_shard_files(output_directory)
    server.inject_failure = lambda request: 503
    for tokenizer in (base_tokenizer, fallback_tokenizer):
        with pytest.raises(UnavailableError, match="HTTP 503"):
            run_pack(tokenizer, output_directory, server.source)
        assert read_shard_files(output_directory) == original_files


def test_regular_tokenizer_and_documents_never_use_fallback(server, base_tokenizer, tmp_path):
    server.inject_failure = lambda request: 503
    with pytest.raises(UnavailableError):
        run_pack(base_tokenizer, tmp_path / "shards", server.source)
    assert not (tmp_path / "shards").exists()
    with pytest.raises(UnavailableError):
        documents(build_pack_config(server.source))


def test_fallback_is_rejected_in_directory_with_unfinished_job(
    server, base_tokenizer, fallback_tokenizer, tmp_path
):
    def raise_interrupt(update):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_pack(base_tokenizer, tmp_path / "shards", server.source, progress=raise_interrupt)
    with pytest.raises(UnavailableError):
        run_pack(fallback_tokenizer, tmp_path / "shards", server.source, hub=Hub(offline=True))


@pytest.mark.slow
def test_fallback_tokenizer_packs_and_replaces_fallback_shards(
    server, fallback_tokenizer, tmp_path
):
    for seed in (1, 2):
        options = {"seed": seed, "hub": Hub(offline=True)}
        result = run_pack(fallback_tokenizer, tmp_path / "shards", server.source, **options)
        assert result.demonstration and result.warnings[0].startswith(format_fallback_warning(""))
