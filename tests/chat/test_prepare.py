import json
import re
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import codetok
from codetok import InputError, load_tokenizer, prepare, read_examples, scan
from codetok.artefact.ownership import record_ownership
from codetok.chat.preparation.trainers import format_trainer_settings
from tests.support.chats import (
    load_hf_tokenizer,
    make_assistant_turn,
    make_chat_row,
    make_turn,
    make_user_turn,
)
from tests.support.corpora import write_jsonl
from tests.support.environment import require_public_file
from tests.support.real_templates import CHATS, make_tool_call

PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
PAIR_AS_TURNS = {
    "prompt": [make_user_turn("Q")],
    "chosen": [make_assistant_turn("A")],
    "rejected": [make_assistant_turn("B")],
}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_prepare_preserves_scan_lengths_of_every_public_file(tokenizer, kind, tmp_path):
    for path in sorted(require_public_file(kind).iterdir()):
        if "image" in path.name:
            with pytest.raises(InputError, match=r"image.*\d+ row"):
                prepare(path, tmp_path / "out.jsonl")
            continue
        input_scan = scan(path, tokenizer, template="chatml")
        for out in (tmp_path / "out.jsonl", tmp_path / "out.parquet"):
            prepared, output_scan = prepare(path, out), scan(out, tokenizer, template="chatml")
            assert (prepared.kind, prepared.rows + prepared.left_out) == (kind, input_scan.rows)
            if kind == "chat":
                assert all("image" in entry.reason for entry in prepared.left_out_by_reason)
            else:
                assert prepared.left_out == input_scan.preference.truncation.already_identical
            assert (output_scan.rows, output_scan.skipped) == (prepared.rows, 0)
            if not prepared.left_out:
                assert (output_scan.tokens, output_scan.tokens_by_role) == (
                    input_scan.tokens,
                    input_scan.tokens_by_role,
                )
        assert list(read_examples(out)) == list(read_examples(path)), path.name


def test_prepare_converts_multiple_files_and_schemas_to_messages(cli, write_dataset, tmp_path):
    sharegpt = [
        {"from": "human", "value": "Q"},
        {"from": "gpt", "value": "A", "train": False},
        {"from": "client", "value": "Q"},
        {"from": "gpt", "value": "B", "thinking": "T", "loss": True},
    ]
    paths = (
        write_dataset({"log": sharegpt, "ID": 7, "tag": "x"}),
        write_dataset({"log": make_chat_row("é", "A")["messages"]}),
    )
    flags = "--column", "messages=log", "--role", "client=user", "--keep", "id"
    result = cli("prepare", *paths, "--out", "out.jsonl", "--offline", *flags)
    replies = (
        make_assistant_turn("A", weight=0),
        make_assistant_turn("B", reasoning_content="T", weight=1),
    )
    assert read_jsonl(tmp_path / "out.jsonl") == [
        {"messages": [make_user_turn("Q"), replies[0], make_user_turn("Q"), replies[1]], "id": 7},
        make_chat_row("é", "A") | {"id": None},
    ]
    summary_line, columns_line, *other_lines = result.out.splitlines()
    assert re.search(r"\b2 chat.*out\.jsonl", summary_line)
    assert columns_line.endswith("messages, id")
    assert any("1 row" in line and "weight" in line for line in other_lines)
    assert any(re.search(r"\btag\b.*--keep", line) for line in other_lines)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR, PAIR_AS_TURNS),
        (
            {key: f"\n\nHuman: Q\n\nAssistant: {PAIR[key]}" for key in ("chosen", "rejected")},
            PAIR_AS_TURNS,
        ),
        (make_chat_row("Q", "A") | {"rejected_response": "B"}, PAIR_AS_TURNS),
        (
            make_chat_row("Q", "A") | {"kto_tag": False},
            {
                "prompt": [make_user_turn("Q")],
                "completion": [make_assistant_turn("A")],
                "label": False,
            },
        ),
    ],
)
def test_prepare_converts_preferences_to_prompt_and_responses(row, expected, tmp_path):
    prepare([row], tmp_path / "out.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl") == list(read_examples([row])) == [expected]


def test_parquet_output_loads_in_datasets_without_null_padding(tmp_path):
    with_null = {
        "messages": [
            make_user_turn("Q"),
            make_assistant_turn("", tool_calls=[make_tool_call("f", "1", a=None, b=1)]),
        ]
    }
    rows = [CHATS["plain"], CHATS["two calls at once"], with_null]
    rows = [
        row | {"id": n, "score": n / 2 or 0, "meta": {f"key{n}": [n]}} for n, row in enumerate(rows)
    ]
    rows[1]["chat_template_kwargs"] = {"enable_thinking": False}
    prepare(rows, out := tmp_path / "out.PARQUET", keep=["id", "score", "meta"])
    loaded = Dataset.from_parquet(str(out), cache_dir=tmp_path / "cache")
    assert list(loaded) == [{"tools": None, "chat_template_kwargs": {}} | row for row in rows]
    assert pq.read_table(out, columns=["id", "score"]).to_pydict() == {
        "id": [0, 1, 2],
        "score": [0, 0.5, 1],
    }
    assert [row["messages"] for row in read_examples(out)] == [row["messages"] for row in rows]


def test_parquet_output_supports_column_first_seen_in_later_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.chat.preparation.output._ROW_GROUP_BYTES", 100)
    rows = [CHATS["plain"]] * 3 + [CHATS["call"]]
    prepare(iter(rows), out := tmp_path / "out.parquet")
    assert pq.ParquetFile(out).num_row_groups > 1
    assert list(read_examples(out)) == rows


@pytest.mark.parametrize(
    ("argument_format", "expected"), [("objects", {"a": "é"}), ("text", '{"a": "é"}')]
)
@pytest.mark.parametrize("arguments", [{"a": "é"}, '{"a": "é"}'])
def test_call_arguments_are_written_in_requested_format(arguments, argument_format, expected):
    reply = make_assistant_turn("", tool_calls=[{"name": "f", "arguments": arguments}])
    [row] = read_examples([{"messages": [make_user_turn("Q"), reply]}], arguments=argument_format)
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == expected


def test_skipped_rows_are_counted_by_reason_and_location(cli, tokenizer, write_dataset, tmp_path):
    pair_at_limit = PAIR | {"chosen": "7" * 10}
    turns = make_chat_row("Q", pair_at_limit["chosen"])["messages"]
    limit = len(load_hf_tokenizer(tokenizer.directory).apply_chat_template(turns)["input_ids"])
    unpaired, too_long = make_chat_row("Q", "A") | {"label": True}, PAIR | {"rejected": "7" * 11}
    first_path = write_dataset(
        pair_at_limit,
        PAIR | {"rejected": "A"},
        {"chosen": [make_turn("x", "")], "rejected": []},
        unpaired,
    )
    second_path = write_dataset(too_long, too_long)
    flags = "--tokenizer", tokenizer.directory, "--max-length", limit, "--offline", "--json"
    result = cli("prepare", first_path, second_path, "--out", "out.jsonl", *flags)
    report = json.loads(result.out)
    assert (report["rows"], report["left_out"], len(read_jsonl(tmp_path / "out.jsonl"))) == (
        1,
        5,
        1,
    )
    expected_locations = {
        "identical": [f"{first_path}, line 2"],
        "'x'": [f"{first_path}, line 3"],
        "KTO": [f"{first_path}, line 4"],
        str(limit): [f"{second_path}, line 1", f"{second_path}, line 2"],
    }
    for keyword, locations in expected_locations.items():
        [entry] = [entry for entry in report["left_out_by_reason"] if keyword in entry["reason"]]
        assert entry["places"] == locations
    assert "5 of 6" in result.err


def test_pair_identical_after_templating_is_skipped(tokenizer, caplog):
    rows = [PAIR, PAIR | {"rejected": [make_assistant_turn("A", reasoning_content="T")]}]
    assert list(read_examples(rows, tokenizer=tokenizer, template="llama3")) == [PAIR_AS_TURNS]
    [warning] = [message for message in caplog.messages if "identical" in message]
    assert re.search(r"template.*\b1 row.*row 2\b", warning)


def test_rows_with_unserializable_values_are_skipped(tmp_path):
    rows = [
        make_chat_row("Q", "A"),
        make_chat_row("Q", "\ud83d"),
        make_chat_row("Q", "A") | {"id": object()},
    ]
    prepared = prepare(rows, tmp_path / "out.parquet", keep="id")
    encoding_reason, json_reason = (entry.reason for entry in prepared.left_out_by_reason)
    assert prepared.rows == 1
    assert "UTF-8" in encoding_reason
    assert "JSON" in json_reason


def test_read_examples_is_lazy():
    def iter_infinite_rows():
        while True:
            yield PAIR

    assert next(read_examples(iter_infinite_rows())) == PAIR_AS_TURNS


@pytest.mark.parametrize("name", ["rows0.jsonl", ".", "*.jsonl", "link.jsonl", "file://{}"])
def test_prepare_never_overwrites_an_input(cli, write_dataset, tmp_path, name):
    original_bytes = (path := write_dataset(PAIR)).read_bytes()
    (tmp_path / "link.jsonl").symlink_to(path)
    result = cli("prepare", name.format(path), "--out", path.name, "--offline")
    assert (result.status, path.read_bytes()) == (2, original_bytes)
    assert path.name in result.err
    assert "input" in result.err.replace(str(tmp_path), "")


def test_failed_prepare_keeps_previous_output_and_leaves_no_temporary_file(tmp_path):
    (out := tmp_path / "out.jsonl").write_text("earlier")
    record_ownership(tmp_path / "out.jsonl", "data file")
    with pytest.raises(InputError, match=r"\b2\b(?=.*chat).*preference"):
        prepare([[PAIR], [make_chat_row("Q", "A")]], out)
    assert {path.name for path in tmp_path.iterdir()} == {"out.jsonl", ".out.jsonl.codetok"}
    assert out.read_text() == "earlier"


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (PAIR, ["--out", "out.csv"], r"out\.csv.*\.jsonl.*\.parquet"),
        (PAIR, ["--max-length", 9], "--max-length.*--tokenizer"),
        (PAIR, ["--template", "hh"], "--template.*--tokenizer"),
        (PAIR, ["--arguments", "yaml"], "--arguments.*yaml"),
        (PAIR, ["--keep", "Prompt"], "'Prompt'.*train"),
        (PAIR | {"source": 1}, ["--keep", "sorce"], "'sorce'.*'source'"),
        (PAIR | {"rejected": "A"}, [], "identical"),
        ({"q": "Q"}, [], r"\bq\b.*--column"),
    ],
)
def test_prepare_reports_invalid_input_and_writes_no_file(
    cli, write_dataset, tmp_path, row, flags, message
):
    result = cli("prepare", path := write_dataset(row), "--out", "out.jsonl", "--offline", *flags)
    assert (result.status, result.out, list(tmp_path.iterdir())) == (2, "", [path])
    assert re.search(message, result.err)


def test_prepare_escapes_terminal_control_sequences_from_data(cli, write_dataset):
    path = write_dataset(
        PAIR | {"\x1b[2J[red]": 1}, {"chosen": [make_turn("\x1b[1m", "")], "rejected": []}
    )
    result = cli("prepare", path, "--out", "out.jsonl", "--offline")
    assert "\x1b" not in result.out + result.err
    assert "\\x1b[2J[red]" in result.out


def test_prepare_ignores_its_own_output_without_the_cache(cli, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "d/a.jsonl", [make_chat_row(f"Q{index}", "A") for index in range(10)])
    for cache_name, out in [("one", "d/out.jsonl"), ("two", "d/out.jsonl"), ("three", "all.jsonl")]:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache_name))
        assert cli("prepare", "d", "--out", out, "--offline").status == 0
        assert len(read_jsonl(tmp_path / out)) == 10


@pytest.mark.parametrize("arguments", [None, "text"])
def test_printed_settings_mask_a_reply_with_weight_zero(arguments, trained, tmp_path):
    messages = [
        make_user_turn("Q"),
        make_assistant_turn("Wrong", weight=0),
        make_user_turn("Q"),
        make_assistant_turn("Right"),
    ]
    prepared = prepare([{"messages": messages}], tmp_path / "out.jsonl", arguments=arguments)
    [line] = [line for line in format_trainer_settings(prepared) if line.startswith("  rows = ")]
    tokenizer = load_tokenizer(trained())
    namespace = {
        "codetok": codetok,
        "tokenizer": tokenizer,
        "Dataset": SimpleNamespace(from_list=list),
    }
    [example] = eval(line.removeprefix("  rows = "), namespace)
    assert tokenizer.decode([id_ for id_ in example["labels"] if id_ >= 0]) == "Right<|im_end|>"
