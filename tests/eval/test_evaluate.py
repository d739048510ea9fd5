"""Check end-to-end evaluations against counts computed directly with `tokenizers`."""

import gzip
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer

from codetok import Hub, InputError, UnavailableError, load_tokenizer
from codetok.chat.scanner.scan import scan
from codetok.common.pretokenizers import SUPERBPE
from codetok.encoding.ids import FlatIds
from codetok.eval.datasets import data as data_module
from codetok.eval.metrics.bigram import compute_bits_per_byte
from codetok.eval.metrics.fim import EXCERPT_CHARACTERS, EXCERPT_COUNT
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.suite import load_suite
from codetok.jobs.evaluate import evaluate
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.environment import require_public_file
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

CODE = ["def f(x):\n    return x\n", "import os\nx = 'é'\n", "y = f(1)\r\n", "z = [x, y]\n"]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in [("ab?", "abab"), ("Say <|reserved_0|>", "no"), ("é", "ab ab")]
]


def run_evaluation(tokenizer, *data, baselines=(), suite="default", **dataset_keys):
    loaded_suite = load_suite(suite, data=data, baselines=list(map(str, baselines)), **dataset_keys)
    return evaluate(tokenizer, loaded_suite, hub=Hub(offline=True))


def test_compression_nsl_and_prediction_match_reference_counts(trained, tmp_path):
    texts = [text[:3000] + "é <|endoftext|>" for text in read_stdlib_documents()[:12]]
    directories = (
        trained("qwen2"),
        save_run_directory(tmp_path / "small", build_tiny_tokenizer(" | ", "i|n")),
    )
    result = run_evaluation(
        directories[0], write_jsonl(tmp_path / "a.jsonl", texts), baselines=directories[1:]
    )
    counts = []
    for directory, row in zip(directories, result.compression, strict=True):
        reference = Tokenizer.from_file(str(directory / "tokenizer.json"))
        reference.encode_special_tokens = True
        counts.append(tokens := sum(len(reference.encode(text).ids) for text in texts))
        joined_text = " ".join(texts)
        assert (row.tokenizer, row.dataset, row.tokens) == (str(directory), "a.jsonl", tokens)
        assert row.bytes_per_token == (len(joined_text.encode()) - 11) / tokens
        assert row.characters_per_token == (len(joined_text) - 11) / tokens
        assert row.fertility == tokens / len(joined_text.split())
    (nsl,) = result.nsl
    assert nsl.low < nsl.nsl == counts[0] / counts[1] < nsl.high < 1
    assert f"{1 - nsl.nsl:.1%} {result.verdict.standings[0].outcome}" in result.verdict.headline
    assert result.verdict.standings[0].outcome == "fewer" and "small" in result.verdict.headline
    prediction, baseline_prediction = result.prediction
    tokenizer, sizes = (
        load_tokenizer(directories[0]),
        np.array([len(text.encode()) for text in texts]),
    )
    encoded = FlatIds.from_lists(tokenizer.encode_batch(texts))
    assert prediction.bits_per_byte == compute_bits_per_byte(
        encoded, sizes, tokenizer.vocab_size, seed=0
    )
    assert (prediction.fitted_bytes, prediction.scored_bytes) == (
        baseline_prediction.fitted_bytes,
        baseline_prediction.scored_bytes,
    )


class RecordingBackend:
    """A backend wrapper that records every text passed to its encode methods."""

    def __init__(self, backend, texts):
        self.backend, self.texts = backend, texts

    def __getattr__(self, name):
        method = getattr(self.backend, name)
        if name not in ("encode", "encode_batch", "encode_batch_fast"):
            return method

        def encode(texts, *arguments, **options):
            self.texts.extend([texts] if isinstance(texts, str) else texts)
            return method(texts, *arguments, **options)

        return encode


@pytest.mark.slow
@pytest.mark.parametrize("normalizer", [None, "nfc"])
def test_each_text_is_encoded_once(tmp_path, normalizer, monkeypatch):
    monkeypatch.setattr("codetok.encoding.encoder._MIN_BYTES_FOR_TABLES", 10**9)
    tokenizer, encoded_texts = build_tiny_tokenizer("a|b", normalizer=normalizer), []
    tokenizer.backend = RecordingBackend(tokenizer.backend, encoded_texts)
    tokenizer.text_backend = RecordingBackend(tokenizer.text_backend, encoded_texts)
    texts = [text[:5000] for text in read_stdlib_documents()[:8] if len(text) > 5000]
    turn = {"role": "user", "content": "a needle"}
    chat = write_jsonl(tmp_path / "chat.jsonl", [{"messages": [turn]}, *CHATS])
    result = run_evaluation(tokenizer, write_jsonl(tmp_path / "code.jsonl", texts), chat)
    assert result.code and result.lengths and result.fim[0].excerpts
    assert Counter(text for text in encoded_texts if len(text) > EXCERPT_CHARACTERS) == Counter(
        texts
    )
    # A message is encoded in its template for the lengths, and alone for the compression.
    assert [text == "a needle" for text in encoded_texts if "a needle" in text] == [False, True]
    assert len(encoded_texts) < 9 * EXCERPT_COUNT


def test_chat_dataset_reports_message_compression_and_scan_lengths(tmp_path):
    tokenizer, path = (
        build_tiny_tokenizer("a|b"),
        write_jsonl(tmp_path / "chat.jsonl", [*CHATS, {"messages": []}]),
    )
    result = run_evaluation(tokenizer, path)
    size = len("ab?ababSay <|reserved_0|>noéab ab".encode())
    assert (result.compression[0].bytes, result.compression[0].tokens) == (size, size - 5)
    assert result.datasets[0].kind == "chat"
    assert sum(result.datasets[0].skipped.values()) == 1
    assert not any(row.changed for row in result.round_trip)
    lengths, scanned = result.lengths[0], scan(str(path), tokenizer)
    assert (lengths.rows, lengths.max, lengths.mean, lengths.p95, lengths.p99) == (
        3,
        scanned.tokens.max,
        scanned.tokens.mean,
        scanned.tokens.p95,
        scanned.tokens.p99,
    )


@pytest.mark.parametrize("template", ["chatml", "hh", "llama3"])
def test_chat_template_does_not_affect_message_compression(trained, tmp_path, template):
    responses = ["\n  x = 1 ", " é🦀", "Hello there.", "<|im_end|>", "    return x\n", "ok"]
    pairs = zip(responses, reversed(responses), strict=True)
    rows = [{"prompt": "Say so.", "chosen": a, "rejected": b} for a, b in pairs]
    tokenizer = load_tokenizer(trained())
    result = run_evaluation(
        tokenizer, write_jsonl(tmp_path / "pairs.jsonl", rows), template=template
    )
    texts = ["Say so."] * 6 + responses * 2
    assert result.compression[0].tokens == sum(len(tokenizer.encode(text)) for text in texts)
    assert (result.datasets[0].kind, result.lengths[0].template) == ("preference", template)
    assert (result.round_trip[0].documents, result.round_trip[0].changed) == (18, 0)


def test_chat_only_special_tokens_include_reserved_token(tmp_path):
    special = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|reserved_0|>", "<|reserved_1|>")
    tokenizer = build_tiny_tokenizer("a|b", "x|y", special=special)
    directory = save_run_directory(tmp_path / "ours", tokenizer, counts={"xy": 50, "ab": 1})
    result = run_evaluation(directory, write_jsonl(tmp_path / "chat.jsonl", CHATS))
    vocabulary = result.vocabulary[0]
    assert vocabulary.chat_only_special == ["<|im_start|>", "<|im_end|>", "<|reserved_0|>"]
    assert vocabulary.chat_only_rare.examples == ["ab"]
    (diagnostic,) = [f for f in result.verdict.findings if f.code == "chat_only_tokens"]
    assert "<|reserved_0|>" in diagnostic.message


def test_offline_default_suite_reports_fallbacks_and_skipped_metrics(tmp_path):
    directory = save_run_directory(
        tmp_path / "ours", build_tiny_tokenizer("a|b"), held_out={"/private/corpus": CODE}
    )
    result = run_evaluation(directory, baselines=["nobody/no-such-tokenizer"])
    assert [(d.name, d.stands_in_for) for d in result.datasets] == [
        ("held-out code", []),
        ("bundled code sample", ["HumanEval"]),
        ("bundled chat sample", ["UltraChat"]),
        ("bundled parallel sample", []),
    ]
    skip_reasons = {skipped.what: skipped.reason for skipped in result.not_measured}
    assert all(
        "offline" in skip_reasons[metric]
        for metric in ("HumanEval", "baseline nobody/no-such-tokenizer")
    )
    assert "counts.parquet" in skip_reasons["rare tokens"]
    assert result.verdict.dataset == "held-out code"
    assert (result.code[0].datasets, result.code[0].documents) == (["held-out code"], 4)
    codes = Counter(diagnostic.code for diagnostic in result.verdict.findings)
    assert (codes["bundled_sample"], codes["only_bundled"]) == (1, 0)


@pytest.mark.parametrize("suite", ["default", "code", "chat", "preference"])
def test_builtin_suites_run_without_hub_or_holdout(trained, suite):
    result = run_evaluation(trained(), suite=suite)
    kind = "code" if suite == "default" else suite
    assert result.verdict.dataset == f"bundled {kind} sample"
    assert bool(result.lengths) == (suite != "code")
    assert ("held-out code" in [skipped.what for skipped in result.not_measured]) == (
        kind == "code"
    )
    assert not result.missed_thresholds


def test_explicit_dataset_has_no_fallback():
    with pytest.raises(UnavailableError, match="nobody/no-such-data"):
        run_evaluation(build_tiny_tokenizer(), "nobody/no-such-data")


def test_mixture_reports_fraction_and_holdout_per_source(tmp_path):
    sources = [
        {"name": "prose", "weight": 1, "share": 0.26},
        {"name": "/data/python", "weight": 3, "share": 0.74},
    ]
    held_out = {"prose": ["ab ab.", "ab cd."], "/data/python": CODE}
    result = run_evaluation(
        save_run_directory(
            tmp_path / "ours", build_tiny_tokenizer("a|b"), held_out=held_out, sources=sources
        )
    )
    assert [(part.source, part.asked, part.reached, part.dataset) for part in result.mixture] == [
        ("prose", 0.25, 0.26, "held-out prose"),
        ("python", 0.75, 0.74, "held-out python"),
    ]
    rates = {row.dataset: row.bytes_per_token for row in result.compression}
    assert (rates["held-out prose"], rates["held-out python"]) == (12 / 9, 1)
    assert result.code[0].datasets == ["held-out python"]


def test_superwords_are_compared_with_the_same_tokenizer_without_them(tmp_path):
    tokenizer = build_tiny_tokenizer(" |=", " |y", "x| =", "x =| y", pretokenizer=SUPERBPE)
    directory = save_run_directory(
        tmp_path / "ours", tokenizer, held_out={"a": ["x = y\n"] * 4}, superwords=2
    )
    result = run_evaluation(directory)
    assert [info.vocab_size for info in result.tokenizers] == [270, 268]
    superwords = result.superwords
    assert (superwords.saving, superwords.lexer_alignment) == (0.5, (0, 1))
    assert superwords.cursor_anywhere[0] > superwords.cursor_anywhere[1] > 0
    assert superwords.bits_per_byte
    assert any(SUPERWORDS_CAVEAT in diagnostic.message for diagnostic in result.verdict.findings)
    assert not result.verdict.standings and "baseline" in result.verdict.detail


def test_parity_reads_languages_from_files_or_fields(tmp_path):
    (tmp_path / "texts").mkdir()
    for name, text in {"deu": "abcd", "eng": "ab", "jpn": "日本"}.items():
        (tmp_path / "texts" / f"{name}.txt").write_text(text, encoding="utf-8")
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"id": 1, "deu": "abcd", "eng": "ab", "jpn": "日本"}]
    )
    for parity in run_evaluation(
        build_tiny_tokenizer(), tmp_path / "texts", rows, kind="parallel"
    ).parity:
        assert (parity.reference, parity.ratios) == ("eng", {"eng": 1, "deu": 2, "jpn": 3})
        assert parity.gini == pytest.approx(16 / (2 * 3 * 12))


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"id": 3, "Content": "x = 1"}, "x = 1"),
        ({"snippet": "x = 1"}, "x = 1"),
        ({"prompt": "def f():\n", "canonical_solution": " pass", "test": "t"}, "def f():\n pass"),
        ({"text": "Write it.", "code": "x = 1", "test_list": []}, "x = 1"),
    ],
)
def test_text_field_is_detected(tmp_path, row, text):
    path = tmp_path / "rows.jsonl.gz"
    path.write_bytes(gzip.compress(json.dumps(row).encode()))
    (dataset,) = run_evaluation(build_tiny_tokenizer(), path).datasets
    assert (dataset.kind, dataset.bytes) == ("code", len(text))


def test_ambiguous_text_field_raises_input_error(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "a", "code": "bc"}])
    with pytest.raises(InputError, match=r"text, code.*--text-field"):
        run_evaluation(build_tiny_tokenizer(), path)
    assert run_evaluation(build_tiny_tokenizer(), path, text_field="code").datasets[0].bytes == 2


def test_directory_is_read_completely_unless_limited(tmp_path):
    (tmp_path / "repo").mkdir()
    for number, text in enumerate([*CODE, "\0binary"]):
        (tmp_path / "repo" / f"{number}.py").write_bytes(text.encode())
    shutil.copytree(tmp_path / "repo", tmp_path / "other" / "repo")
    first, second = run_evaluation(
        build_tiny_tokenizer(), tmp_path / "repo", tmp_path / "other" / "repo"
    ).datasets
    assert (first.name, second.name) == ("repo", "repo (2)")
    assert (first.bytes, first.skipped) == (len("".join(CODE).encode()), {"binary file": 1})
    assert (
        run_evaluation(build_tiny_tokenizer(), tmp_path / "repo", max_samples=2)
        .datasets[0]
        .documents
        == 2
    )


def test_dataset_over_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(data_module, "MAX_DATASET_BYTES", 10)
    for rows in (CODE, CHATS):
        with pytest.raises(InputError, match="--max-bytes"):
            run_evaluation(build_tiny_tokenizer(), write_jsonl(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize(
    ("file", "kind", "documents"),
    [
        ("code/HumanEval.jsonl.gz", "code", 164),
        ("code/mbpp_1-510.jsonl", "code", 510),
        ("chat/alpaca_identity.json", "chat", 91),
        ("chat/messages_value_parts_tools.jsonl", "chat", 30),
        ("preference/hh_helpful_transcripts_derived.jsonl", "preference", 150),
        ("preference/paired_messages_value_parts.jsonl", "preference", 10),
        ("text/udhr_eng.txt", "text", 1),
    ],
)
def test_public_files_need_no_flags(trained, file, kind, documents):
    result = run_evaluation(trained(), require_public_file(file))
    (dataset,) = result.datasets
    assert (dataset.kind, dataset.documents + sum(dataset.skipped.values())) == (kind, documents)
    assert not any(row.changed for row in result.round_trip)
