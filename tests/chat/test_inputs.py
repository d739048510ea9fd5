"""Input types for the chat API: in-memory rows, Arrow data and transformers tokenizers."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from codetok import InputError, batch_iterator, encode_examples, prepare, read_examples, scan
from tests.support.chats import (
    load_hf_tokenizer,
    make_assistant_turn,
    make_chat_row,
    make_user_turn,
)
from tests.support.real_templates import CHATS, make_tool_call

ROWS = [CHATS["two calls at once"], CHATS["call"]]


def write_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "padded.parquet")
    return tmp_path / "padded.parquet"


def write_json_from_arrow(tmp_path):
    (path := tmp_path / "padded.json").write_text(json.dumps(pa.array(ROWS).to_pylist()))
    return path


def save_dataset(tmp_path):
    Dataset(pa.Table.from_pylist(ROWS)).save_to_disk(tmp_path / "saved")
    return tmp_path / "saved"


INPUT_FACTORIES = {
    "list": lambda _: ROWS,
    "generator": lambda _: (row for row in ROWS),
    "two datasets": lambda _: [ROWS[:1], Dataset.from_list(ROWS[1:])],
    "Dataset": lambda _: Dataset(pa.Table.from_pylist(ROWS)),
    "Dataset in NumPy format": lambda _: Dataset.from_list(ROWS).with_format("numpy"),
    "IterableDataset": lambda _: Dataset.from_list(ROWS).to_iterable_dataset(),
    "Parquet": write_parquet,
    "JSON from Arrow": write_json_from_arrow,
    "save_to_disk": save_dataset,
}


@pytest.mark.slow
@pytest.mark.parametrize("make_input", INPUT_FACTORIES.values(), ids=INPUT_FACTORIES)
def test_every_input_type_encodes_to_the_same_ids_as_transformers(tokenizer, make_input, tmp_path):
    """Arrow pads each of the two tools, and each call, with the other's parameters."""
    hf_tokenizer = load_hf_tokenizer(tokenizer.directory)
    expected = [
        hf_tokenizer.apply_chat_template(r["messages"], r["tools"])["input_ids"] for r in ROWS
    ]
    examples = encode_examples(make_input(tmp_path), hf_tokenizer, max_length=None)
    assert [example["input_ids"].tolist() for example in examples] == expected
    assert scan(make_input(tmp_path), hf_tokenizer).tokens.total == sum(map(len, expected))
    assert len(batch_iterator(make_input(tmp_path), hf_tokenizer, max_length=None)) == len(ROWS)
    assert prepare(
        make_input(tmp_path), tmp_path / "out.jsonl", tokenizer=hf_tokenizer
    ).rows == len(ROWS)
    assert list(read_examples(tmp_path / "out.jsonl")) == ROWS


def test_arrow_null_padding_is_removed_and_explicit_null_is_kept(tmp_path):
    calls = [make_tool_call("f", "1", a=1), make_tool_call("g", "2", b="x")]
    rows = [
        {"messages": [make_user_turn("Q"), make_assistant_turn("", tool_calls=[call])]}
        for call in calls
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    assert list(read_examples(tmp_path / "calls.parquet")) == rows
    with_null = [
        {
            "messages": [
                make_user_turn("Q"),
                make_assistant_turn("", tool_calls=[make_tool_call("f", "1", a=None)]),
            ]
        }
    ]
    assert list(read_examples(with_null)) == with_null


def test_pandas_nan_is_treated_as_missing():
    rows = [make_chat_row("Q", "A"), CHATS["call"]]
    assert list(read_examples(pd.DataFrame(rows).to_dict("records"))) == rows


def test_template_set_on_transformers_tokenizer_is_used(tokenizer):
    hf_tokenizer = type(load_hf_tokenizer(tokenizer.directory)).from_pretrained(tokenizer.directory)
    hf_tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    [example] = encode_examples([make_chat_row("1", "2")], hf_tokenizer)
    assert (
        tokenizer.decode(example["input_ids"])
        == f"1{hf_tokenizer.eos_token}2{hf_tokenizer.eos_token}"
    )


def test_responses_option_accepts_a_single_string(tokenizer):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B", "terse": "C"}]
    assert [*scan(rows, tokenizer, responses="terse").preference.responses][-1] == "terse"
    assert [*scan(rows, tokenizer, responses="chosen").preference.responses] == [
        "chosen",
        "rejected",
    ]


def test_skipped_in_memory_row_has_a_location(tokenizer):
    [skipped] = scan([make_chat_row("Q"), "text"], tokenizer, max_length=None).skipped_by_reason
    [location] = skipped.places
    assert skipped.reason == "not an object with fields"
    assert location.endswith(", row 2")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DatasetDict(train=Dataset.from_list(ROWS)), r"data\['train'\]"),
        (make_chat_row("Q", "A"), "dict.*messages"),
        (pa.Table.from_pylist(ROWS), "Table"),
        (None, "NoneType"),
        ([], "empty|no rows"),
    ],
)
def test_unsupported_or_empty_data_raises_input_error(tokenizer, data, message):
    with pytest.raises(InputError, match=message):
        scan(data, tokenizer)
