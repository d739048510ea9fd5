"""Ctrl-C and panics in Rust libraries produce an exit status, never a traceback."""

import io
import signal
import sys

import pytest
import sentencepiece
import tqdm

from codetok import InputError, load_tokenizer
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.runs import run_training


@pytest.fixture
def default_interrupt_handler():
    """A process that was started in the background inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_interrupt_handler")
@pytest.mark.parametrize("method", ["acquire", "release"])
@pytest.mark.parametrize("call_index", [0, 1, 2, 3, 5])
def test_interrupt_inside_tqdm_exits_with_130(method, call_index, cli, corpus, monkeypatch):
    lock_type = tqdm.std.TqdmDefaultWriteLock
    original, calls = getattr(lock_type, method), []

    def interrupt_and_call(lock, *args, **kwargs):
        calls.append(method)
        if len(calls) == call_index + 1:
            signal.raise_signal(signal.SIGINT)
        original(lock, *args, **kwargs)

    monkeypatch.setattr(lock_type, method, interrupt_and_call)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run = cli("train", "--offline", "--data", corpus, "--set", "training.vocab_size=400")
    assert run.status == 130 and "Traceback" not in run.err


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_exponential_regex_is_an_input_error(engine, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["some words with no semicolon " * 9 + "."])
    with pytest.raises(InputError, match=r"training\.regex"):
        run_training(
            path, tmp_path / "out", {"holdout": 0}, regex=r"(?:\s*\w*)+;|\s+|\S+", engine=engine
        )


def test_user_defined_symbol_that_is_normalized_away_is_an_input_error(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("".join(read_stdlib_documents(5)).splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        user_defined_symbols=["\n"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    with pytest.raises(InputError, match="normalization_rule_name"):
        load_tokenizer(tmp_path / "tokenizer.model")
