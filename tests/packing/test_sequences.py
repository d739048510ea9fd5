"""Sequence contents: every document once, complete examples, and no held-out data in train."""

import json
import re
from collections import Counter
from itertools import count, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codetok import InputError, documents, load_tokenizer, scan
from tests.support.corpora import make_tree, write_jsonl
from tests.support.directories import write_tokenizer_directory
from tests.support.environment import GPT2, SMOLLM2, require_hub_tokenizer, require_public_file
from tests.support.runs import train_to_directory
from tests.support.shards import (
    EOS,
    PRE,
    build_pack_config,
    parse_examples,
    read_chunks,
    read_sequences,
    run_pack,
    undo_fim,
)

FRAGMENTS = [
    "def ",
    "x",
    " = 1\n",
    "    ",
    "\r\n",
    "é",
    "中文",
    "🙂",
    EOS,
    PRE,
    "<|pad|>",
    "a" * 50,
]
TEXTS = st.lists(
    st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=90).map("".join),
    min_size=1,
    max_size=8,
)
DIRECTORY_COUNTER = count()


def can_reconstruct(texts, chunks):
    """Return whether `chunks`, each used once, can be concatenated into exactly `texts`."""
    if not texts:
        return not +chunks
    text, *later_texts = texts
    for chunk in list(+chunks):
        content, layout = chunk
        is_final = content == text
        if text.startswith(content) and layout != ("continued" if is_final else "plain"):
            remaining_texts = later_texts if is_final else [text[len(content) :], *later_texts]
            if can_reconstruct(remaining_texts, chunks - Counter([chunk])):
                return True
    return False


@pytest.mark.slow
@settings(max_examples=150)
@given(
    texts=TEXTS,
    seq_len=st.sampled_from([32, 33, 64, 500]),
    fim_rate=st.sampled_from([0, 0.5, 1]),
    spm_layout=st.sampled_from(["spm", "spm-joined"]),
    seed=st.integers(0, 99),
)
def test_chunks_reconstruct_every_document_once_after_undoing_fim(
    base_tokenizer, tmp_path, texts, seq_len, fim_rate, spm_layout, seed
):
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", texts)), "holdout": 0}
    output_directory, options = (
        tmp_path / str(next(DIRECTORY_COUNTER)),
        {"seq_len": seq_len, "spm_layout": spm_layout},
    )
    [record] = run_pack(
        base_tokenizer, output_directory, source, fim_rate=fim_rate, seed=seed, **options
    ).sources
    sequences, chunks = (
        read_sequences(output_directory),
        read_chunks(output_directory, base_tokenizer),
    )
    assert (sequences.shape[1], sequences.dtype) == (seq_len, np.uint16)
    assert can_reconstruct([text.encode() for text in texts], Counter(chunks))
    totals, padding = record.train, np.count_nonzero(sequences == base_tokenizer.vocab["<|pad|>"])
    assert (totals.padding, totals.tokens) == (padding, sequences.size - padding)
    assert totals.fim_examples == sum(layout in ("psm", "spm") for _, layout in chunks)
    assert (totals.documents, totals.bytes) == (len(texts), len("".join(texts).encode()))
    if not fim_rate:
        assert totals.documents_cut == sum(
            len(base_tokenizer.encode(text)) >= seq_len for text in texts
        )


def test_oversized_fim_example_is_resampled_or_left_plain(tmp_path):
    """Use a 128-letter token, so that almost any FIM split adds several tokens."""
    merges = [("a" * 2**n + "|" + "a" * 2**n) for n in range(7)]
    tokenizer = load_tokenizer(write_tokenizer_directory(tmp_path / "t", *merges))
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", ["a" * 128 * 2000])), "holdout": 0}
    run_pack(tokenizer, tmp_path / "out", source, seq_len=32, fim_rate=1)
    chunks = read_chunks(tmp_path / "out", tokenizer)
    assert sum(len(text) for text, _ in chunks) == 128 * 2000
    assert {"psm", "continued"} <= {layout for _, layout in chunks}


def test_pack_matches_requested_fim_rates_and_reference_ids(
    base_tokenizer, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr("codetok.encoding.encoder.MIN_BYTES_FOR_KERNELS", 0)
    options = {"seq_len": 256, "fim_rate": 0.7, "spm_rate": 0.25, "spm_layout": "spm"}
    [record] = run_pack(
        base_tokenizer, tmp_path, {"path": str(corpus), "holdout": 0}, **options
    ).sources
    layouts = Counter(layout for _, layout in read_chunks(tmp_path, base_tokenizer))
    assert (layouts["psm"] + layouts["spm"]) / layouts.total() == pytest.approx(0.7, abs=0.03)
    assert layouts["spm"] / (layouts["psm"] + layouts["spm"]) == pytest.approx(0.25, abs=0.03)
    assert record.train.padding < 0.03 * record.train.tokens
    fim_sequences = [
        sequence
        for sequence in read_sequences(tmp_path)[:200]
        if sequence[0] == base_tokenizer.vocab[PRE]
    ]
    assert len(fim_sequences) > 50
    for sequence in fim_sequences:
        items = parse_examples(sequence, base_tokenizer)[0]
        ids = [
            token_id
            for item in items
            for token_id in (
                [base_tokenizer.vocab[item]]
                if isinstance(item, str)
                else base_tokenizer.encode(item.decode())
            )
        ]
        assert sequence[: len(ids)].tolist() == ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "source_options", [{}, {"max_samples": 300}, {"holdout_by": "package"}], ids=str
)
def test_holdout_matches_training_and_is_absent_from_train_shards(
    source_options, base_tokenizer, tmp_path, small_tasks
):
    rows = [{"text": f"x{n} = {n}\n" * 9, "package": n % 40} for n in range(3000)]
    path, source_options = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        source_options | {"holdout": 0.2},
    )
    lines = (
        train_to_directory(path, tmp_path / "t", source_options, vocab_size=270) / "heldout.jsonl"
    ).open()
    with lines:
        held_out = sorted(json.loads(line)["text"] for line in lines)
    source = {"path": str(path), **source_options}
    run_pack(base_tokenizer, output_directory := tmp_path / "out", source, seq_len=256)
    validation, train_chunks = (
        read_chunks(output_directory, base_tokenizer, split) for split in ("validation", "train")
    )
    assert sorted(text.decode() for text, _ in validation) == held_out
    assert {layout for _, layout in validation} == {"plain"}
    texts = sorted(text.decode() for text, _ in train_chunks)
    assert not set(texts) & set(held_out)
    assert len(texts) + len(held_out) == source_options.get("max_samples", 3000)
    for split, expected in (("train", texts), ("validation", held_out)):
        actual = list(documents(build_pack_config(source), split=split))
        assert sorted(document.text for document in actual) == expected
        assert {(document.source, document.path) for document in actual} == {(str(path), str(path))}


def write_numbered_documents(path, letter, document_count):
    return write_jsonl(path, [f"{letter}{n:05} " + "7" * 110 for n in range(document_count)])


@pytest.mark.slow
def test_mixture_is_interleaved_by_weight_and_shuffled(
    base_tokenizer, tmp_path, small_tasks, caplog
):
    large_path, small_path = (
        write_numbered_documents(tmp_path / "a.jsonl", "a", 6000),
        write_numbered_documents(tmp_path / "b.jsonl", "b", 400),
    )
    sources = [
        {"path": str(path), "weight": weight, "holdout": 0}
        for path, weight in ((large_path, 3), (small_path, 1.1))
    ]
    result = run_pack(
        base_tokenizer,
        output_directory := tmp_path / "out",
        *sources,
        fim_rate=0,
        shard_bytes=256_000,
    )
    assert [source.passes for source in result.sources] == pytest.approx([1, 5.5])
    [warning] = result.warnings
    assert str(small_path) in warning and "5.5" in warning and warning in caplog.text
    names = [text.split()[0].decode() for text, _ in read_chunks(output_directory, base_tokenizer)]
    repeat_counts = {letter: Counter(n for n in names if n[0] == letter) for letter in "ab"}
    assert (Counter(repeat_counts["a"].values()), Counter(repeat_counts["b"].values())) == (
        {1: 6000},
        {5: 200, 6: 200},
    )
    assert max(shard.rows for shard in result.shards) == 1000
    for start in range(0, 8000, 1000):
        large_source_indices = [
            int(name[1:]) for name in names[start : start + 1000] if name[0] == "a"
        ]
        assert len(large_source_indices) == pytest.approx(3000 / 4.1, abs=10)
        assert np.mean(large_source_indices) == pytest.approx(3000, abs=600)
        assert np.mean(np.diff(large_source_indices) > 0) == pytest.approx(0.5, abs=0.06)
    run_pack(base_tokenizer, tmp_path / "other", *sources, fim_rate=0, shard_bytes=256_000, seed=1)
    assert not np.array_equal(read_sequences(output_directory), read_sequences(tmp_path / "other"))


def test_chat_source_is_rendered_with_chat_template(base_tokenizer, tmp_path):
    from transformers import AutoTokenizer

    conversations = [
        [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "A"}]
        for n in range(40)
    ]
    path = write_jsonl(
        tmp_path / "chat.jsonl", [*({"messages": messages} for messages in conversations), {"a": 1}]
    )
    source = {"path": str(path), "kind": "chat", "holdout": 0.3}
    [record] = run_pack(
        base_tokenizer, output_directory := tmp_path / "out", source, fim_rate=1
    ).sources
    hf_tokenizer = AutoTokenizer.from_pretrained(base_tokenizer.directory)
    texts_by_split = {
        split: [
            text
            for sequence in read_sequences(output_directory, split)
            for text in hf_tokenizer.decode(sequence).split(EOS)[:-1]
        ]
        for split in ("train", "validation")
    }
    assert sorted(texts_by_split["train"] + texts_by_split["validation"]) == sorted(
        hf_tokenizer.apply_chat_template(conversations, tokenize=False)
    )
    held_out = {
        document.text.split()[0]
        for document in documents(build_pack_config(source), split="validation")
    }
    assert (
        {re.search(r"Q\d+", text)[0] for text in texts_by_split["validation"]} == held_out != set()
    )
    assert record.skipped == {"not a conversation": 1}


def test_chat_packing_keeps_tools_and_chosen_response(base_tokenizer, tmp_path):
    chat = {
        "path": str(require_public_file("chat/sharegpt_glaive_toolcall_en.json")),
        "kind": "chat",
        "holdout": 0,
    }
    [record] = run_pack(base_tokenizer, tmp_path / "a", chat, seq_len=512).sources
    lengths = scan(chat["path"], base_tokenizer).tokens
    assert record.train.tokens == lengths.total + lengths.count
    pair = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Q", "chosen": "good", "rejected": "bad"}])
    run_pack(base_tokenizer, tmp_path / "b", chat | {"path": str(pair)})
    assert "assistant\ngood<|im_end|>" in base_tokenizer.decode(
        read_sequences(tmp_path / "b")[0].tolist()
    )


@pytest.mark.parametrize("fim_rate", [0, 0.5])
def test_repository_layout_adds_headers_to_every_chunk(
    base_tokenizer, tmp_path, short_documents, fim_rate
):
    files = {
        f"{'ab'[n % 2]}/src/{n:02}.py": text[: 40 * n + 9]
        for n, text in enumerate(short_documents[:30])
    }
    make_tree(tmp_path / "all", files | {"a/.git/HEAD": "x", "b/.git/HEAD": "x", "top.py": "t = 1"})
    source = {"path": str(tmp_path / "all"), "holdout": 0}
    run_pack(
        base_tokenizer,
        output_directory := tmp_path / "out",
        source,
        repository=True,
        fim_rate=fim_rate,
        seq_len=200,
    )
    chunks, max_file_count = {}, 0
    for example in (
        example
        for sequence in read_sequences(output_directory)
        for example in parse_examples(sequence, base_tokenizer)
    ):
        first_marker, name, *file_items = example
        starts = [index for index, item in enumerate(file_items) if item == "<|file_sep|>"]
        assert (first_marker, starts[0], name[-1:]) == ("<|repo_name|>", 0, b"\n")
        max_file_count = max(max_file_count, len(starts))
        for start, stop in pairwise([*starts, len(file_items)]):
            path, _, text = file_items[start + 1].partition(b"\n")
            body = (
                [text] * bool(text)
                + file_items[start + 2 : stop]
                + [EOS] * (stop < len(file_items))
            )
            chunks.setdefault(f"{name.decode().strip()}/{path.decode()}", []).append(undo_fim(body))
    assert max_file_count > 1 and chunks.keys() == {*files, "all/top.py"}
    assert all(
        can_reconstruct([text.encode()], Counter(chunks[path])) for path, text in files.items()
    )


def test_third_party_tokenizers_report_missing_fim_tokens_and_lossy_encoding(
    corpus, tmp_path, caplog
):
    with pytest.raises(InputError, match=r"<\|fim_prefix\|>.*--fim-rate 0"):
        run_pack(require_hub_tokenizer(GPT2), tmp_path / "a", corpus)
    assert not (tmp_path / "a").exists()
    path = write_jsonl(tmp_path / "a.jsonl", ["a\x04b", "c"])
    source = {"path": str(path), "holdout": 0}
    result = run_pack(require_hub_tokenizer(SMOLLM2), tmp_path / "b", source, fim_rate=0)
    [warning] = result.warnings
    assert result.sources[0].train.documents_changed == 1
    assert "1 document" in warning and warning in caplog.text


def test_normaliser_changes_text_without_losing_content(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer_directory(tmp_path / "t", "a|b", normalizer="nfc"))
    path = write_jsonl(tmp_path / "a.jsonl", ["cafe\u0301 " * 40])
    run_pack(tokenizer, tmp_path / "out", {"path": str(path), "holdout": 0}, fim_rate=1)
    assert can_reconstruct(
        [("café " * 40).encode()], Counter(read_chunks(tmp_path / "out", tokenizer))
    )
