"""End-to-end training runs: the learned vocabulary and the saved files."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from codetok import InputError, load_tokenizer
from codetok.common.pretokenizers import PRETOKENIZERS
from codetok.config import SPECIAL_TOKENS
from tests.support.corpora import get_merges, train_reference_bpe, write_jsonl
from tests.support.runs import read_results, run_training, train_to_directory

PARAMETRIZE_ENGINES = pytest.mark.parametrize("engine", ["fast", "reference"])
NO_HOLDOUT = {"holdout": 0}


@pytest.fixture(scope="module")
def output_directory(corpus_file, tmp_path_factory):
    return train_to_directory(corpus_file, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def tokenizer(output_directory):
    return load_tokenizer(output_directory)


def train_tokens(tmp_path, texts, **training):
    run = run_training(
        write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", NO_HOLDOUT, **training
    )
    return load_tokenizer(run.folder).token_bytes[266:]


def test_training_matches_bpe_trainer_on_the_same_documents(corpus_file, short_documents, tmp_path):
    saved = Tokenizer.from_file(
        str(train_to_directory(corpus_file, tmp_path, NO_HOLDOUT) / "tokenizer.json")
    )
    reference = train_reference_bpe(short_documents, PRETOKENIZERS["qwen2"], 1500)
    assert (get_merges(saved), saved.get_vocab()) == (get_merges(reference), reference.get_vocab())
    assert [saved.id_to_token(id_) for id_ in range(10)] == list(SPECIAL_TOKENS)


@pytest.mark.parametrize(
    "training",
    [
        {"splitter": "starcoder", "min_frequency": 9, "reserved_tokens": 5},
        {"regex": r"[a-z]+|\s+", "max_token_length": 5},
        {"normalizer": "nfkc"},
        {"normalizer": "nfd", "regex": r" ?\S+"},
    ],
    ids=str,
)
def test_both_engines_write_the_same_tokenizer_file(training, short_documents, tmp_path):
    edge_cases = ["x² ﬁle e\u0301 é<|endoftext|>\u0301 <｜pad｜>"] * 99
    path = write_jsonl(tmp_path / "a.jsonl", short_documents[:150] + edge_cases)
    runs = [
        run_training(path, tmp_path / name, engine=name, **training)
        for name in ("fast", "reference")
    ]
    assert len({run.manifest.files["tokenizer.json"] for run in runs}) == 1
    assert runs[0].manifest.lossy == ("normalizer" in training)


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [{}, {"max_samples": 333}, {"max_bytes": 500_000}], ids=str)
def test_results_do_not_depend_on_the_worker_count(dataset, corpus_file, tmp_path, small_blocks):
    runs = [
        run_training(corpus_file, tmp_path / str(workers), dataset, workers=workers)
        for workers in (1, 2, 5)
    ]
    assert (
        read_results(runs[0].folder) == read_results(runs[1].folder) == read_results(runs[2].folder)
    )


@given(st.lists(st.text() | st.sampled_from([*SPECIAL_TOKENS, "\r\n", " "])).map("".join))
def test_trained_tokenizer_round_trips_any_text(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text


@pytest.mark.parametrize("text", ['\tq = "Ω"', "x² ﬁ e\u0301", 's = "<|fim_prefix|>"', "a , b . c"])
def test_transformers_returns_the_same_ids_and_text(output_directory, text):
    from transformers import AutoTokenizer

    auto_tokenizer = AutoTokenizer.from_pretrained(output_directory)
    ids = Tokenizer.from_file(str(output_directory / "tokenizer.json")).encode(text).ids
    assert auto_tokenizer(text).input_ids == ids
    assert auto_tokenizer.decode(ids) == text


def test_pad_differs_from_eos_and_loss_mask_covers_the_reply_and_end_marker(output_directory):
    from transformers import AutoTokenizer

    auto_tokenizer = AutoTokenizer.from_pretrained(output_directory)
    assert (
        auto_tokenizer.eos_token_id,
        auto_tokenizer.bos_token_id,
        auto_tokenizer.pad_token_id,
    ) == (0, 0, 7)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    encoded = auto_tokenizer.apply_chat_template(
        chat, return_dict=True, return_assistant_tokens_mask=True
    )
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    assert (
        auto_tokenizer.decode([id_ for id_, is_in_loss in pairs if is_in_loss]) == "Hello<|im_end|>"
    )


@PARAMETRIZE_ENGINES
def test_special_tokens_are_not_learned(engine, tmp_path):
    assert set(train_tokens(tmp_path, ["a = 1<|endoftext|>b = 2"] * 50, engine=engine)) == {b" ="}


@PARAMETRIZE_ENGINES
def test_max_token_length_is_an_inclusive_limit_in_bytes(engine, tmp_path):
    tokens = train_tokens(tmp_path, ["aaaaaaaa éééé"] * 5, engine=engine, max_token_length=4)
    assert max(map(len, tokens)) == 4


def test_training_excludes_literals_that_llama_cpp_treats_as_special(tmp_path, caplog):
    tokens = train_tokens(tmp_path, ["</s> <s/>"] * 5, regex=r"\S+")
    assert b"<s/>" in tokens
    assert b"</s>" not in tokens
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert any("</s>" in warning and "llama.cpp" in warning for warning in warnings)
    with pytest.raises(InputError, match=r"</s>.*training\.engine"):
        train_tokens(tmp_path, ["</s>"] * 5, regex=r"\S+", engine="reference")


@pytest.mark.parametrize("setting", [{"superwords": 9}, {"max_words": 9}, {"scheduler": "tcp://a"}])
def test_reference_engine_rejects_unsupported_settings(setting, corpus_file, tmp_path):
    with pytest.raises(InputError, match=rf"training\.{next(iter(setting))}.*training\.engine"):
        run_training(corpus_file, tmp_path, engine="reference", **setting)


def test_train_reports_an_invalid_vocab_size_and_an_empty_corpus(cli, tmp_path):
    write_jsonl(tmp_path / "three.jsonl", ["abab abab", "abab", "cd"])
    small = cli("train", "--data", "three.jsonl", "--set", "training.vocab_size=100")
    assert small.status == 2 and "vocab_size" in small.err and "266" in small.err
    large = cli("train", "--data", "three.jsonl", "--set", "training.vocab_size=5000")
    assert large.status == 0
    [warning] = [line for line in large.err.splitlines() if "training.min_frequency" in line]
    assert warning.startswith("warning: ") and "268" in warning
    (tmp_path / "zero.jsonl").touch()
    empty = cli("train", "--data", "zero.jsonl")
    assert empty.status == 2 and "zero.jsonl" in empty.err and "empty" in empty.err


def test_manifest_records_inputs_and_output_files(output_directory, short_documents):
    manifest = json.loads((output_directory / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["rows_read"] == len(short_documents)
    assert manifest["bytes_read"] == sum(len(text.encode()) for text in short_documents)
    assert manifest["config"]["training"]["vocab_size"] == manifest["vocab_size"] == 1500
    assert {*manifest["files"], "manifest.json", ".codetok"} == {
        path.name for path in output_directory.iterdir()
    }
    for name, digest in manifest["files"].items():
        assert hashlib.sha256((output_directory / name).read_bytes()).hexdigest() == digest


def test_word_counts_cover_exactly_the_training_split(output_directory, short_documents):
    _, held_out, counts = read_results(output_directory)
    held_out_texts = [json.loads(line)["text"] for line in held_out.splitlines()]
    trained_bytes = sum(
        len(text.encode()) for text in short_documents if text not in held_out_texts
    )
    assert held_out_texts
    assert (
        sum(len(word) * count for word, count in zip(counts["word"], counts["count"], strict=True))
        == trained_bytes
    )
