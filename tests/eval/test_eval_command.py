import json
from pathlib import Path

import pytest

from codetok import InputError
from codetok.eval.datasets.gather import check_suite
from codetok.eval.suite import load_suite
from tests.support.corpora import write_jsonl
from tests.support.environment import GPT2, OLMO2, SMOLLM2, require_hub_tokenizer
from tests.support.mock_hub import MockHub
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

NO_BASELINE_FLAGS = ("--offline", "--baseline", "none")
CODE = ["x = 1\n", "def f():\n    pass\n"]


@pytest.mark.slow
def test_eval_compares_output_directory_with_three_baselines_by_default(cli):
    for name in (GPT2, SMOLLM2, OLMO2):
        require_hub_tokenizer(name)
    save_run_directory(Path("artefacts"), build_tiny_tokenizer(" | "), held_out={"corpus": CODE})
    run = cli("eval", "--offline")
    assert run.status == 0
    for expected in ("50,257", "49,152", "100,278", "held-out code (24 B)"):
        assert expected in run.out
    assert len(run.out.splitlines()) <= 45
    content = json.loads(Path("artefacts/eval.json").read_text())
    assert content["format_version"] == 1
    assert [comparison["outcome"] for comparison in content["verdict"]["standings"]] == ["more"]
    assert content["verdict"]["headline"] in " ".join(run.out.split())
    assert (
        content["compression"][1].items()
        >= {
            "tokenizer": GPT2,
            "dataset": "held-out code",
            "bytes": 24,
            "tokens": 13,  # x, =, 1, \n; def, f, ():, \n, three spaces, pass, \n
            "bytes_per_token": 24 / 13,
        }.items()
    )
    assert "artefacts/report.html" in run.err


def test_eval_json_matches_saved_file_in_external_tokenizer_subdirectory(cli):
    Path("theirs.json").write_text(build_tiny_tokenizer().definition)
    Path("config.yaml").write_text("another: project")
    run = cli(
        "eval",
        "theirs.json",
        "--data",
        write_jsonl(Path("a.jsonl"), CODE),
        "--json",
        *NO_BASELINE_FLAGS,
    )
    assert json.loads(run.out) == json.loads(
        Path("artefacts/eval/theirs.json/eval.json").read_text()
    )
    assert not Path("artefacts/eval.json").exists()


@pytest.mark.parametrize(("limit", "status"), [(1, 0), (1.01, 1)])
def test_missed_threshold_exits_1_after_saving_report(cli, limit, status):
    write_jsonl(Path("a.jsonl"), CODE)
    suite = f"datasets:\r\n- path: a.jsonl\r\n  thresholds: {{min_bytes_per_token: {limit}}}\r\n"
    Path("suite.yaml").write_text(suite, encoding="utf-8-sig")
    run = cli(
        "eval",
        save_run_directory(Path("t"), build_tiny_tokenizer()),
        "--suite",
        "suite.yaml",
        "--out",
        "out",
        *NO_BASELINE_FLAGS,
    )
    assert (run.status, "[threshold]" in run.out) == (status, bool(status))
    assert Path("out/report.html").is_file()


def test_eval_escapes_terminal_codes_and_markup_in_names(cli):
    path = write_jsonl(Path("\x1b[2J[red].jsonl"), CODE)
    run = cli(
        "eval",
        save_run_directory(Path("t"), build_tiny_tokenizer()),
        "--data",
        path,
        *NO_BASELINE_FLAGS,
    )
    assert "\\x1b[2J[red].jsonl" in run.out
    assert "\x1b" not in run.out + run.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--data", "empty.jsonl"], "empty.jsonl"),
        (["--data", "a.jsonl", "--text-field", "txt"], "'text'"),
        (["--data", "a.jsonl", "--kind", "poem"], "'preference'"),
        (["--data", "a.jsonl", "--kind", "parallel"], "languages"),
        (["--data", "a.jsonl", "--kind", "chat"], "text"),
        (["--data", "a.jsonl", "--max-bytes", "lots"], "500MB"),
        (["--text-field", "code"], "--data"),
        (["--suite", "cod"], "'code'"),
        (["--baseline", "absent.json"], "absent.json"),
        (["--out", "a.jsonl/report"], "--out"),
    ],
)
def test_eval_exits_2_with_error_message_on_invalid_input(cli, flags, expected):
    write_jsonl(Path("a.jsonl"), CODE)
    Path("empty.jsonl").touch()
    run = cli(
        "eval", save_run_directory(Path("t"), build_tiny_tokenizer()), *NO_BASELINE_FLAGS, *flags
    )
    assert (run.status, run.out) == (2, "")
    assert expected in run.err


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("datasets:\n- heldout: true\n  max_sample: 3", "line 3.*max_samples"),
        ("datasets:\n- name: x", "hf_path"),
        ("datasets: []", "datasets.*empty"),
        ("baselines: []", "datasets.*(missing|required)"),
        ("datasets:\n- sample: code\nthresholds: {max_rare_share: 5}", "max_rare_share"),
        ("datasets:\n- path: absent.jsonl", "absent.jsonl"),
        ("datasets:\n- {path: absent.jsonl, kind: chat}", "absent.jsonl"),
        ("datasets:\n- {path: a.jsonl, text_field: code}", "'code'.*text_field"),
        ("datasets:\n- {sample: chat, template: chatlm}", "'chatml'"),
        ("datasets:\n- sample: code\nbaselines: [./old]", r"tokenizer.*\bold\b"),
    ],
)
def test_check_suite_rejects_invalid_suite_without_tokenizer(
    tmp_path, monkeypatch, content, expected
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("a.jsonl"), CODE)
    Path("suite.yaml").write_text(content)
    with pytest.raises(InputError, match=expected):
        check_suite(load_suite("suite.yaml"))


@pytest.mark.slow
def test_default_suite_reads_hub_data_and_falls_back_for_missing_datasets(tmp_path):
    rows = [{"prompt": "def f():\n", "canonical_solution": f"    return {n}\n"} for n in range(9)]
    content = write_jsonl(tmp_path / "rows.jsonl", rows).read_bytes()
    with MockHub() as hub:
        hub.add_dataset("openai/openai_humaneval", {"data/test-00000-of-00001.jsonl": content})
        run = hub.codetok(
            tmp_path, "eval", save_run_directory(tmp_path / "t", build_tiny_tokenizer()), "--json"
        )
    result = json.loads(run.out)
    first = result["datasets"][0]
    assert (first["name"], first["origin"], first["bytes"]) == ("HumanEval", "hub", 9 * 22)
    assert ["UltraChat"] in [dataset["stands_in_for"] for dataset in result["datasets"]]
    skip_reasons = {skipped["what"]: skipped["reason"] for skipped in result["not_measured"]}
    assert "401" in skip_reasons[f"baseline {GPT2}"]
    assert run.status == 0
