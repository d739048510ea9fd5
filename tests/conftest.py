import logging
import os
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api
from hypothesis import HealthCheck, settings

from codetok.cli import main
from codetok.config import Config, Training
from codetok.hub import MAX_TIMEOUT_SECONDS
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from codetok.tokenizer.build import build_tokenizer
from codetok.tokenizer.files.hf import serialize_trained_tokenizer
from tests.support.corpora import (
    get_merges,
    read_stdlib_documents,
    train_reference_bpe,
    write_jsonl,
)
from tests.support.environment import require_program
from tests.support.model_hub import ModelHub

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# Tests also download with the Hub's client directly, in this process and in subprocesses.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(constants.HF_HUB_ETAG_TIMEOUT)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Return a function that builds a small tokenizer's directory. Tests must not modify it."""

    @cache
    def train_tokenizer(pretokenizer="qwen2", vocab_size=2000):
        training = Training(splitter=pretokenizer, vocab_size=vocab_size)
        merges = get_merges(
            train_reference_bpe(read_stdlib_documents(), training.pretokenizer, vocab_size)
        )
        tokenizer = build_tokenizer(merges, training.pretokenizer, training.all_special_tokens)
        directory = tmp_path_factory.mktemp(pretokenizer)
        for name, content in serialize_trained_tokenizer(
            tokenizer, training, BUILT_IN_TEMPLATES["chatml"]
        ).items():
            (directory / name).write_text(content)
        return directory

    return train_tokenizer


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run `codetok` in-process in an empty directory. The result has `status`, `out` and `err`."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("codetok")
    monkeypatch.setattr(logger, "handlers", [])

    def run_cli(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run_cli


@pytest.fixture
def llama():
    return require_program("llama-tokenize")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Point the real Hub client at a mock server and an empty cache directory."""
    with ModelHub() as mock_hub:
        home = tmp_path / "hf-home"
        for name, value in {
            "ENDPOINT": mock_hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": mock_hub.url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", mock_hub.url)
        monkeypatch.setenv("HF_ENDPOINT", mock_hub.url)
        mock_hub.waits = []
        monkeypatch.setattr(
            "time.sleep", lambda seconds: seconds and mock_hub.waits.append(seconds)
        )
        yield mock_hub


@pytest.fixture(scope="session")
def short_documents():
    """Return about a thousand chunks of real code."""
    return [
        text[offset : offset + 2000]
        for text in read_stdlib_documents()
        for offset in range(0, len(text), 2000)
    ]


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory, short_documents):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "code.jsonl", short_documents)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("codetok.corpus.sampling.LOCAL_BLOCK_BYTES", 60_000)
    monkeypatch.setattr("codetok.corpus.readers.json.CHUNK_BYTES", 60_000)
    monkeypatch.setattr("codetok.engine.plan.TASK_BYTES", 60_000)


@pytest.fixture
def small_tasks(monkeypatch, small_blocks):
    monkeypatch.setattr("codetok.engine.plan.TASK_BYTES", 150_000)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "code.jsonl", read_stdlib_documents())


@pytest.fixture(scope="session")
def unseen():
    """Return standard library modules that are not in `corpus`."""
    return list(read_stdlib_documents(75)[60:])


@pytest.fixture(scope="session")
def configure(corpus, tmp_path_factory):
    """Return a function that builds a config for `corpus` with a new output directory."""
    root, indices = tmp_path_factory.mktemp("outputs"), count()

    def build_config(dataset=None, directory=None, **training):
        return Config.model_validate(
            {
                "dataset": dataset or {"path": str(corpus), "holdout": 0.1},
                "training": {"vocab_size": 2000} | training,
                "output": {"output_dir": str(directory or root / str(next(indices)))},
            }
        )

    return build_config
