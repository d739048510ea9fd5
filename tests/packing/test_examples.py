"""Example boundaries: their start and end tokens, stored offsets and source documents."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from codetok import (
    FimEncoder,
    InputError,
    LoadedTokenizer,
    PackedDataset,
    extend_tokenizer,
    load_tokenizer,
)
from codetok.packing.records import PackedSequences, RecordLayout
from tests.support.chats import make_assistant_turn, make_turn, make_user_turn
from tests.support.corpora import make_tree, write_jsonl
from tests.support.environment import GPT2, require_hub_tokenizer
from tests.support.real_templates import make_tool_call
from tests.support.shards import EOS, parse_examples, read_chunks, read_sequences, run_pack


@pytest.fixture
def source(short_documents, tmp_path):
    """Create a source with short documents and documents that span several sequences."""
    texts = [text[: 40 + 23 * n] for n, text in enumerate(short_documents[:50])]
    return {"path": str(write_jsonl(tmp_path / "a.jsonl", texts)), "holdout": 0, "clean": False}


def iter_examples(directory):
    """Yield each example's ids and labels, split where `position_ids` resets to 0."""
    for sequence in PackedDataset(directory):
        starts = np.flatnonzero(sequence["position_ids"] == 0).tolist()
        for start, stop in pairwise([*starts, len(sequence["labels"])]):
            if (sequence["labels"][start:stop] >= 0).any():
                yield (
                    sequence["input_ids"][start:stop].tolist(),
                    sequence["labels"][start:stop].tolist(),
                )


def test_chat_model_examples_end_with_end_of_text_not_end_of_turn(base_tokenizer, source, tmp_path):
    settings = base_tokenizer.settings | {"eos_token": "<|im_end|>"}
    chat_model = LoadedTokenizer(
        "chat", base_tokenizer.definition, settings, base_tokenizer.chat_template
    )
    index = run_pack(chat_model, tmp_path / "out", source)
    ids = read_sequences(tmp_path / "out")
    assert base_tokenizer.vocab["<|im_end|>"] not in ids
    assert (ids == base_tokenizer.vocab[EOS]).sum() >= 50
    assert FimEncoder(chat_model, fim_rate=1).encode("a = 1")[-1] == base_tokenizer.vocab[EOS]
    assert set(index.tokenizer.stop_ids) == {
        base_tokenizer.vocab[EOS],
        base_tokenizer.vocab["<|im_end|>"],
    }


@pytest.mark.parametrize("repository", [False, True])
def test_every_example_starts_with_post_processor_bos(base_tokenizer, repository, unseen, tmp_path):
    backend = base_tokenizer.create_backend()
    backend.add_special_tokens(["<s>"])
    bos = backend.token_to_id("<s>")
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", bos)])
    bos_tokenizer = LoadedTokenizer("with BOS", backend.to_str(), base_tokenizer.settings)
    files = {f"f{n}.py": text[: 30 + 90 * n] for n, text in enumerate(unseen)}
    tree = {"path": str(make_tree(tmp_path / "tree", files)), "holdout": 0}
    run_pack(bos_tokenizer, tmp_path / "out", tree, repository=repository)
    examples = [ids for ids, _ in iter_examples(tmp_path / "out")]
    assert len(examples) > len(files)
    assert {(ids[0], ids.count(bos)) for ids in examples} == {(bos, 1)}
    assert FimEncoder(bos_tokenizer, fim_rate=0).encode("a") == [*backend.encode("a").ids, 0]
    assert FimEncoder(bos_tokenizer, fim_rate=1).encode("a = 1")[0] == bos


def test_eos_used_as_padding_is_in_loss_only_at_document_end(source, tmp_path):
    gpt2 = extend_tokenizer(require_hub_tokenizer(GPT2), fim=True, out=tmp_path / "gpt2").folder
    texts = [f"{'中文🙂 ' * n}end" for n in range(20, 90)]
    source |= {"path": str(write_jsonl(tmp_path / "b.jsonl", texts))}
    index = run_pack(gpt2, tmp_path / "out", source, seq_len=64)
    eos, middle = (load_tokenizer(gpt2).vocab[token] for token in (EOS, "<|fim_middle|>"))
    assert index.tokenizer.pad_id == eos
    plain_examples = [pair for pair in iter_examples(tmp_path / "out") if middle not in pair[0]]
    assert any(len(labels) < 64 and eos not in labels for _, labels in plain_examples)
    last_word = load_tokenizer(gpt2).vocab["Ġend"]
    assert {ids[-2] for ids, labels in plain_examples if eos in labels} == {last_word}


@given(st.sampled_from(["<u2", "<i4"]), st.integers(1, 70), st.randoms())
def test_end_offsets_round_trip_through_bitmap(dtype, width, random):
    layout = RecordLayout(width, np.dtype(dtype))
    ends = np.array(sorted(random.sample(range(1, 3 * width + 1), random.randint(1, 3))))
    records = layout.allocate_records(3, 7)
    layout.mark_ends(records, (ends - 1) // width, (ends - 1) % width + 1)
    assert layout.decode_ends(layout.get_end_bits(records)).tolist() == ends.tolist()
    assert (records[:, :width] == 7).all()


def test_loss_mask_and_positions_derive_from_end_offsets():
    sequences = PackedSequences(np.zeros((2, 5), int), np.array([2, 4, 10]))
    assert sequences.positions.tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 3, 4]]
    assert sequences.loss_mask.astype(int).tolist() == [[0, 1, 0, 1, 0], [0, 1, 1, 1, 1]]
    assert sequences.get_sequence(1).ends.tolist() == [5]


def test_pack_reuses_training_exclusions_and_holdout(cli, unseen, tmp_path):
    files = {f"src/f{n}.py": text[:3000] for n, text in enumerate(unseen)}
    make_tree(tmp_path / "tree", files | {"private/a.py": "kept_private = 1\n" * 9})
    flags = "--data", "tree", "--offline"
    overrides = "--set", "dataset.exclude=[private]", "--set", "dataset.holdout=0.3"
    assert cli("train", *flags, *overrides, "--set", "training.vocab_size=600").status == 0
    tokenizer = load_tokenizer(tmp_path / "artefacts")

    def pack_texts(split, *extra_flags):
        run = cli("pack", "artefacts", *flags, "--out", "out", "--seq-len", 4096, *extra_flags)
        assert run.status == 0, run.err
        return {text.decode() for text, _ in read_chunks(tmp_path / "out", tokenizer, split)}

    lines = (tmp_path / "artefacts/heldout.jsonl").read_text().splitlines()
    held_out = {json.loads(line)["text"] for line in lines}
    assert len(held_out) > 1
    assert pack_texts("validation") == held_out
    assert pack_texts("train") == set(files.values()) - held_out
    assert len(pack_texts("train", "--set", "dataset.holdout=0")) == len(files)


def test_repository_headers_come_from_record_fields(base_tokenizer, tmp_path):
    rows = [{"repo_name": f"r{n % 2}", "path": f"f{n}.py", "text": f"x = {n}\n"} for n in range(4)]
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", rows)), "holdout": 0, "clean": False}
    run_pack(base_tokenizer, tmp_path / "out", source, repository=True, fim_rate=0)
    [sequence] = read_sequences(tmp_path / "out")
    repository_marker, file_marker = "<|repo_name|>", "<|file_sep|>"
    assert sorted(parse_examples(sequence, base_tokenizer)) == [
        [
            repository_marker,
            b"r0\n",
            file_marker,
            b"f0.py\nx = 0\n",
            file_marker,
            b"f2.py\nx = 2\n",
            EOS,
        ],
        [
            repository_marker,
            b"r1\n",
            file_marker,
            b"f1.py\nx = 1\n",
            file_marker,
            b"f3.py\nx = 3\n",
            EOS,
        ],
    ]


def test_each_pass_over_repeated_source_resamples_fim_spans(
    base_tokenizer, short_documents, tmp_path
):
    def write_source(name, texts):
        path = str(write_jsonl(tmp_path / name, texts))
        return {"path": path, "weight": 1, "holdout": 0}

    small_corpus = [text[:200] for text in short_documents[:10]]
    large_corpus = [text[:200] for text in short_documents[10:40]]
    run_pack(
        base_tokenizer,
        tmp_path / "out",
        write_source("a.jsonl", large_corpus),
        write_source("b.jsonl", small_corpus),
        fim_rate=1,
    )
    repeat_counts = Counter(
        text.decode() for text, _ in read_chunks(tmp_path / "out", base_tokenizer)
    )
    assert {repeat_counts[text] for text in small_corpus} <= {2, 3, 4}
    assert sum(repeat_counts[text] for text in small_corpus) >= 28
    examples = [tuple(ids) for ids, _ in iter_examples(tmp_path / "out")]
    assert len(set(examples)) == len(examples)


def test_parquet_chat_with_null_tool_result_packs_like_jsonl(base_tokenizer, tmp_path):
    tool_call = make_tool_call("f", "1", a=1)
    result = make_turn("tool", None, tool_call_id="1")
    rows = [
        {
            "messages": [
                make_user_turn("Q"),
                make_assistant_turn("", tool_calls=[tool_call]),
                result,
                make_assistant_turn("A"),
            ]
        }
    ]
    write_jsonl(tmp_path / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for file_format in ("jsonl", "parquet"):
        source = {"path": str(tmp_path / f"a.{file_format}"), "kind": "chat", "holdout": 0}
        assert (
            run_pack(base_tokenizer, tmp_path / file_format, source).sources[0].train.documents == 1
        )
    assert (
        read_sequences(tmp_path / "jsonl").tolist() == read_sequences(tmp_path / "parquet").tolist()
    )


def test_corrupt_ends_file_is_rejected(base_tokenizer, source, tmp_path):
    run_pack(base_tokenizer, tmp_path / "out", source)
    (tmp_path / "out/train-00000.ends").write_bytes(bytes(8))
    with pytest.raises(InputError, match=r"train-00000\.ends"):
        PackedDataset(tmp_path / "out")
