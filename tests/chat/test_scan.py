import csv
import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import processors

from codetok import LoadedTokenizer
from codetok.chat.scanner.lengths import add_headroom
from codetok.chat.scanner.scan import scan
from tests.support.chats import (
    CALL,
    TOOL,
    load_hf_tokenizer,
    make_assistant_turn,
    make_chat_row,
    make_turn,
    make_user_turn,
)
from tests.support.environment import GPT2, OLMO2, require_hub_tokenizer, require_public_file
from tests.support.mock_hub import MockHub

ROWS = [make_chat_row("Count to " + str(n), "1 " * n + "é😀") for n in range(0, 400, 7)]


def make_digits(count):
    """Return a text of `count` tokens: the default pre-tokenizer splits at every digit."""
    return "7" * count


@pytest.fixture
def run_scan(cli, tokenizer):
    return lambda path, *flags: cli(
        "scan", path, "--tokenizer", tokenizer.directory, "--offline", *flags
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_scan_reads_every_public_file_without_flags_or_skips(kind, run_scan):
    for path in sorted(require_public_file(kind).iterdir()):
        text = path.read_text()
        rows = text.strip().split("\n") if path.suffix == ".jsonl" else json.loads(text)
        report = json.loads(run_scan(path, "--json").out)
        expected = (kind, len(rows) if isinstance(rows, list) else 1, 0)
        assert (report["kind"], report["rows"], report["skipped"]) == expected, path.name


def test_scan_statistics_match_transformers_and_numpy(run_scan, write_dataset, tokenizer):
    hf_tokenizer = load_hf_tokenizer(tokenizer.directory)
    lengths = np.array(
        [len(hf_tokenizer.apply_chat_template(r["messages"])["input_ids"]) for r in ROWS]
    )
    text = hf_tokenizer.apply_chat_template(ROWS[-1]["messages"], tokenize=False)
    report = json.loads(run_scan(write_dataset(*ROWS), "--json").out)
    percentiles = {f"p{p}": np.percentile(lengths, p) for p in (50, 95, 99)}
    expected = {"max": lengths.max(), "mean": lengths.mean(), **percentiles}
    assert {key: report["tokens"][key] for key in expected} == pytest.approx(expected)
    assert (report["rows"], report["max_characters"]) == (len(ROWS), len(text))
    assert report["contexts"][0] == {
        "size": 512,
        "rows_cut": sum(lengths > 512),
        "tokens_lost": sum(np.maximum(lengths - 512, 0)),
    }
    binned = [sum((b["first"] <= lengths) & (lengths <= b["last"])) for b in report["histogram"]]
    assert binned == [b["rows"] for b in report["histogram"]]
    assert sum(binned) == len(ROWS)
    assert report["longest"]["place"].endswith(f"line {len(ROWS)}")
    assert report["longest"]["preview"].startswith(text[:500] + "\n[")
    assert report["longest"]["preview"].endswith("]\n" + text[-100:])


@pytest.mark.parametrize(("length", "recommended"), [(1, 128), (64, 128), (65, 192), (64.5, 192)])
def test_add_headroom_rounds_up_and_adds_64(length, recommended):
    assert add_headroom(length) == recommended


def test_exceeding_budget_warns_and_recommends_p99(run_scan, write_dataset):
    path = write_dataset(*[make_chat_row("Q", "A")] * 200, make_chat_row("Q", make_digits(3000)))
    result = run_scan(path)
    assert re.search("warning: .*2,?048", result.err)
    assert re.findall(r"MAX_SEQ_LENGTH = (\d+)", result.out) == ["3136", "128"]
    assert re.search(r"MAX_SEQ_LENGTH = 128\b.*\b1 row", result.out)
    assert "warning" not in run_scan(path, "--budget", 3136).err


@pytest.mark.parametrize("template", ["chatml", "llama3"])
def test_scan_counts_tokens_by_role(template, tokenizer, write_dataset):
    messages = [
        make_turn("system", make_digits(2)),
        make_user_turn("😀😀"),
        make_assistant_turn(make_digits(5)),
        make_turn("tool", "7"),
    ]
    report = scan(write_dataset({"messages": messages}), tokenizer, template=template)
    expected = {"system": 2, "user": len(tokenizer.encode("😀😀")), "assistant": 5, "tool": 1}
    assert report.tokens_by_role == expected
    assert report.template_tokens == report.tokens.total - sum(expected.values())


def test_tool_text_is_counted_or_reported_as_dropped(tokenizer, write_dataset):
    messages = [
        make_user_turn("Q"),
        make_assistant_turn("A", tool_calls=[CALL], reasoning_content="R"),
        make_turn("tool", "3"),
    ]
    path = write_dataset({"messages": messages, "tools": [TOOL]})
    report = scan(path, tokenizer)
    assert report.tokens_by_role["tool_definitions"] == len(tokenizer.encode(json.dumps(TOOL)))
    assert not report.warnings
    marker_warning, *dropped_warnings = scan(path, require_hub_tokenizer(OLMO2)).warnings
    assert len(dropped_warnings) == 4
    for category in ("tool definitions", "tool calls", "tool turns", "reasoning"):
        [warning] = [warning for warning in dropped_warnings if category in warning]
        assert f"{path}, line 1" in warning
    assert "<|system|> (5), <|user|> (5)" in marker_warning


def test_scan_falls_back_to_chatml_with_a_warning(write_dataset):
    report = scan(write_dataset(make_chat_row("Q", "A")), require_hub_tokenizer(GPT2))
    assert report.template == "chatml"
    assert "chatml" in report.warnings[0].lower()


def test_scan_ignores_saved_truncation_and_post_processor_bos(
    tokenizer, write_dataset, write_template
):
    backend, bos = tokenizer.create_backend(), "<|endoftext|>"
    backend.enable_truncation(8)
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    capped_tokenizer = LoadedTokenizer("capped", backend.to_str(), {"bos_token": bos})
    template = write_template("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert (
        scan(
            write_dataset(make_chat_row(make_digits(50))), capped_tokenizer, template=template
        ).tokens.max
        == 51
    )


def test_skipped_rows_are_counted_by_reason_with_locations(run_scan, write_dataset):
    unknown_role_row = {"messages": [make_turn("Narrator", "N")]}
    path = write_dataset(
        make_chat_row("Q", "A") | {"id": 1},
        unknown_role_row,
        unknown_role_row,
        {"chosen": "a b", "rejected": "a c"},
    )
    path.write_text(path.read_text() + '{"messages": [')
    report = json.loads(run_scan(path, "--json").out)
    assert (report["rows"], report["skipped"], report["unused_columns"]) == (1, 4, ["id"])
    most_common, other_kind, _ = report["skipped_by_reason"]
    assert "'Narrator'" in most_common["reason"]
    assert most_common["places"] == [f"{path}, line 2", f"{path}, line 3"]
    assert "preference" in other_kind["reason"]
    assert other_kind["places"] == [f"{path}, line 4"]
    assert json.loads(run_scan(path, "--json", "--role", "narrator=system").out)["rows"] == 3


def test_row_rejected_by_template_is_skipped(tokenizer, write_dataset, write_template):
    source = "{% if messages[1:] %}{{ raise_exception('Too long') }}{% endif %}x"
    report = scan(
        write_dataset(make_chat_row("Q"), make_chat_row("Q", "A")),
        tokenizer,
        template=write_template(source),
    )
    assert (report.rows, report.skipped) == (1, 1)
    assert "Too long" in report.skipped_by_reason[0].reason


def test_scan_counts_truncated_emptied_and_identical_pairs(tokenizer, write_dataset):
    def make_pair(prompt, chosen, rejected):
        return {"prompt": make_digits(prompt), "chosen": chosen, "rejected": rejected}

    common_prefix = make_digits(20)
    path = write_dataset(
        make_pair(2, "11", "2"),
        make_pair(20, "1", "2"),
        make_pair(4, common_prefix + "1", common_prefix + "2"),
        make_pair(1, "1", "1"),
    )
    report = scan(path, tokenizer, template="hh", max_length=16, max_prompt_length=8)
    pairs, truncation = report.preference, report.preference.truncation
    assert (report.tokens.max, pairs.prompt.max, pairs.responses["chosen"].max) == (26, 20, 22)
    assert (pairs.chosen_minus_rejected.mean, pairs.chosen_longer_share) == (0.25, 0.25)
    assert (
        truncation.cut,
        truncation.prompts_cut,
        truncation.responses_cut,
        truncation.emptied,
    ) == (2, 1, 1, 0)
    assert (
        truncation.made_identical,
        truncation.already_identical,
        truncation.prompts_filling_max_length,
    ) == (
        1,
        1,
        1,
    )
    assert scan(path, tokenizer, template="hh", max_length=16).preference.truncation.emptied == 1


def test_prompt_and_response_are_encoded_separately_and_merges_reported(write_dataset):
    path = write_dataset({"prompt": "Answer: ", "chosen": "yes", "rejected": "\nno"})
    report = scan(path, require_hub_tokenizer(GPT2), template="hh")
    assert (report.preference.prompt.max, report.preference.responses["chosen"].max) == (3, 2)
    assert (report.boundary_merges.merged, report.boundary_merges.rate) == (1, 0.5)


def test_reply_that_merges_with_its_header_is_reported(tokenizer, write_dataset):
    assert (
        scan(write_dataset(make_chat_row("Q", "\nA", "Q", "A")), tokenizer).boundary_merges.rate
        == 0.5
    )


def test_scan_lengths_are_equal_for_every_file_format(tokenizer, write_dataset, tmp_path):
    expected, lines = (
        scan(write_dataset(*ROWS), tokenizer).tokens,
        "\r\n\r\n".join(map(json.dumps, ROWS)),
    )
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    conversations = [
        [{"from": m["role"], "value": m["content"]} for m in r["messages"]] for r in ROWS
    ]
    pq.write_table(pa.table({"conversations": conversations}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = ([m["content"] for m in row["messages"]] for row in ROWS)
        csv.writer(file).writerows([("Prompt", "Completion"), *cells])
    assert [scan(path, tokenizer).tokens for path in tmp_path.glob("a.*")] == [expected] * 4


def test_scan_accumulates_token_counts_across_chunks(tokenizer, write_dataset):
    assert scan(write_dataset(*[make_chat_row("Q", "A")] * 2500), tokenizer).tokens_by_role == {
        "user": 2500,
        "assistant": 2500,
    }


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([], [], r"rows0\.jsonl.*(empty|no rows)"),
        ([{"q": "Q", "a": "A"}], [], "q, a.*--column"),
        ([make_chat_row("Q")], ["--response", "mesages"], "'mesages'.*'messages'"),
        ([make_chat_row("Q")], ["--column", "prompt"], "FIELD=COLUMN.*'prompt'"),
        ([make_chat_row("Q")], ["--role", "a=b"], "(?=.*'b').*system, user"),
        ([make_chat_row("Q")], ["--split", "test"], "--split.*Hub"),
        ([{"messages": [make_turn("x", "")]}], [], r"rows0\.jsonl.*'x'.*--role"),
    ],
)
def test_scan_reports_invalid_input(run_scan, write_dataset, rows, flags, message):
    result = run_scan(write_dataset(*rows), *flags)
    assert (result.status, result.out) == (2, "")
    assert re.search(message, result.err)


def test_scan_escapes_terminal_control_sequences_from_data(run_scan, write_dataset):
    row = {"prompt": "\x1b[2J[red]", "chosen": "A", "rejected": "B", "\x1b[1m[b]": "C"}
    out = run_scan(write_dataset(row), "--response", "\x1b[1m[b]").out
    assert "\x1b" not in out
    assert "\\x1b[2J[red]" in out
    assert "\\x1b[1m[b]" in out


@pytest.mark.slow
def test_scan_samples_hub_dataset_and_lists_splits_if_one_is_missing(tokenizer, tmp_path):
    lines = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    files = {"base/train.jsonl": lines[: lines.index(b"\n") + 1], "base/test.jsonl": lines}
    with MockHub() as hub:
        hub.add_dataset("someone/chats", files)
        command = [
            "scan",
            "someone/chats",
            "--tokenizer",
            tokenizer.directory,
            "--data-dir",
            "base",
        ]
        report = hub.codetok(tmp_path, *command, "--split", "test", "--max-samples", 10, "--json")
        missing = hub.codetok(tmp_path, *command, "--split", "dev")
    assert json.loads(report.out)["rows"] == 10
    assert missing.status == 2
    assert "train" in missing.err
    assert "test" in missing.err


def test_rows_that_cannot_be_rendered_are_skipped_with_a_reason(tokenizer, write_dataset):
    nested = {}
    for _ in range(101):
        nested = {"a": nested}
    surrogate = {"messages": json.dumps([make_user_turn("\ud800")])}
    report = scan(
        write_dataset(make_chat_row("Q"), make_chat_row("Q") | {"tools": [nested]}, surrogate),
        tokenizer,
    )
    nesting_reason, encoding_reason = (skipped.reason for skipped in report.skipped_by_reason)
    assert "100" in nesting_reason
    assert "UTF-8" in encoding_reason


def test_scan_does_not_warn_if_every_row_fits_the_budget(run_scan, write_dataset, tokenizer):
    overhead = scan([make_chat_row("Q", "")], tokenizer).tokens.max
    path = write_dataset(
        *[make_chat_row("Q", "A")] * 200, make_chat_row("Q", make_digits(2008 - overhead))
    )
    result = run_scan(path)
    assert re.findall(r"MAX_SEQ_LENGTH = (\d+)", result.out) == ["2112"]
    recommendation = result.out.partition("MAX_SEQ_LENGTH = 2112")[2]
    assert "2,048" in recommendation
    assert "2,008" in recommendation
    assert "warning" not in result.err
    assert "warning" in run_scan(path, "--budget", 2007).err
    assert scan(path, tokenizer).p99_alternative is None
    assert scan(path, tokenizer, budget=2007).p99_alternative


def test_scan_combines_multiple_files(run_scan, write_dataset, tokenizer):
    first_path, second_path = write_dataset(*ROWS[:9]), write_dataset({"messages": []}, *ROWS[9:])
    report = json.loads(run_scan(first_path, second_path, "--json").out)
    assert report["tokens"] == json.loads(run_scan(write_dataset(*ROWS), "--json").out)["tokens"]
    assert report["skipped_by_reason"][0]["places"] == [f"{second_path}, line 1"]


def test_eval_accepts_column_and_role_mappings(cli, write_dataset, tokenizer, tmp_path):
    path = write_dataset({"log": [make_turn("client", "Q"), make_assistant_turn(make_digits(30))]})
    flags = "--column", "messages=log", "--role", "client=user", "--baseline", "none", "--offline"
    command = "eval", tokenizer.directory, "--out", tmp_path / "report", "--json", *flags
    report = json.loads(cli(*command, "--data", path).out)
    [lengths] = report["lengths"]
    assert lengths["max"] == scan([make_chat_row("Q", make_digits(30))], tokenizer).tokens.max
    without_data = cli(*command)
    assert without_data.status == 2
    assert "--column" in without_data.err
    assert "--data" in without_data.err


def test_train_skips_and_counts_rows_with_lone_surrogates(cli, write_dataset):
    path = write_dataset(*ROWS, {"messages": json.dumps([make_user_turn("\ud83d")])})
    settings = "--set", "dataset.kind=chat", "--set", "training.vocab_size=300"
    result = cli("train", "--data", path, "--offline", *settings)
    assert result.status == 0
    assert "not valid UTF-8: 1" in result.err
