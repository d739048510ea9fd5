"""`verify` on a model: its weights, its configs and its GGUF files."""

import json
import re
import sys

import pytest

from codetok import Hub, load_tokenizer, prune_tokenizer
from codetok.common.pretokenizers import GPT2, Pretokenizer
from codetok.common.text import format_bytes
from codetok.verification.sizes import WEIGHT_SHAPES_LABEL
from tests.support.directories import (
    build_byte_pair_merges,
    build_safetensors,
    write_model_directory,
    write_test_gguf,
    write_tokenizer_directory,
)
from tests.support.environment import SMOLLM2, require_hub_tokenizer, require_public_file


def contains_values(text, *values):
    """Return whether `text` contains each value, other than as part of a longer word or number."""
    return all(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) for value in values)


def has_failure(result, code, *values):
    """Return whether `result` has a failure with `code` whose message contains each value."""
    return not result.passed and any(
        diagnostic.code == code and contains_values(diagnostic.message, *values)
        for diagnostic in result.faults
        if diagnostic.message in result.failures
    )


@pytest.mark.parametrize(
    ("changes", "code", "cause", "fix"),
    [
        (
            {"rows": 1900},
            "too-few-rows",
            ["2,000", "1,900", "model.embed_tokens.weight"],
            ["codetok adapt"],
        ),
        ({"vocab_size": 2048}, "sizes-disagree", ["2,000", "2,048"], []),
        (
            {"vocab_size": None, "text_config": {"vocab_size": 9}},
            "sizes-disagree",
            ["vocab_size", "config.json", "9"],
            [],
        ),
        ({"eos_token_id": 99999}, "wrong-role-id", ["eos_token_id", "config.json", "99999"], ["0"]),
        (
            {"generation": {"eos_token_id": [9, 74]}},
            "wrong-role-id",
            ["generation_config.json", "74", "'a'"],
            ["0"],
        ),
        ({"bos_token_id": 11}, "wrong-role-id", ["bos_token_id", "config.json", "11"], ["0"]),
        ({"pad_token_id": 2000}, "wrong-role-id", ["pad_token_id", "config.json", "2000"], ["7"]),
    ],
)
def test_verify_fails_broken_model_with_cause_and_fix(
    changes, code, cause, fix, run_verify, trained, tmp_path
):
    result, failures, _ = run_verify(write_model_directory(trained(), tmp_path / "m", **changes))
    assert has_failure(result, code, *cause), failures
    actual_fix = next(diagnostic.fix for diagnostic in result.faults if diagnostic.code == code)
    assert actual_fix and actual_fix in failures and contains_values(actual_fix, *fix)


def test_verify_passes_valid_model_and_only_warns_about_padding_rows(run_verify, trained, tmp_path):
    result, _, warnings = run_verify(
        write_model_directory(trained(), tmp_path / "a", pad_token_id=7)
    )
    assert (result.passed, warnings) == (True, {})
    assert result.compared[1:] == [WEIGHT_SHAPES_LABEL, "config.json"]
    result, _, warnings = run_verify(
        write_model_directory(trained(), tmp_path / "b", 2048, pad_token_id=2047)
    )
    assert (result.passed, list(warnings)) == (True, ["spare-rows"])


def test_verify_fails_pruned_tokenizer_with_old_weights(run_verify, trained, configure, tmp_path):
    pruned = prune_tokenizer(trained(), 1900, configure()).folder
    result = run_verify(write_model_directory(pruned, tmp_path / "old", 2000))[0]
    assert has_failure(result, "old-rows", "1,900", "2,000")
    assert run_verify(write_model_directory(pruned, tmp_path / "padded", 1920))[0].passed


def test_verify_warns_when_end_of_turn_is_not_a_stop_id(run_verify, trained, tmp_path):
    result, _, warnings = run_verify(
        write_model_directory(trained(), tmp_path / "m", generation={"eos_token_id": 0})
    )
    message = warnings["turn-end-is-no-stop"]
    assert result.passed and "<|im_end|>" in message
    assert contains_values(message, "eos_token_id", "generation_config.json", "[0, 9]")


def test_verify_reads_shards_and_reports_corrupt_files(run_verify, trained, tmp_path):
    directory = write_model_directory(trained(), tmp_path / "m")
    (directory / "model.safetensors").unlink()
    assert contains_values(
        run_verify(directory)[0].not_compared[0], WEIGHT_SHAPES_LABEL, "safetensors"
    )
    weight_map = {"model.embed_tokens.weight": "1.safetensors", "lm_head.weight": "2.safetensors"}
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (directory / "1.safetensors").write_bytes(
        build_safetensors(2000, ["model.embed_tokens.weight"])
    )
    assert has_failure(
        run_verify(directory)[0], "damaged-file", "2.safetensors", "model.safetensors.index.json"
    )
    head = build_safetensors(1999, ["lm_head.weight"])
    for content, code, values in (
        (head, "sizes-disagree", ["lm_head.weight", "1,999"]),
        (head[:-1], "damaged-file", ["2.safetensors", format_bytes(len(head) - 1)]),
        (b"version https://git-lfs", "damaged-file", ["2.safetensors", "git lfs pull"]),
    ):
        (directory / "2.safetensors").write_bytes(content)
        assert has_failure(run_verify(directory)[0], code, *values)


@pytest.mark.slow
def test_verify_passes_smollm2_without_downloading_weights(run_verify, monkeypatch):
    require_hub_tokenizer(SMOLLM2)
    downloaded_names, download = [], Hub.download_model_file
    monkeypatch.setattr(
        Hub,
        "download_model_file",
        lambda *arguments: downloaded_names.append(arguments[2]) or download(*arguments),
    )
    result, _, warnings = run_verify(SMOLLM2)
    assert result.passed and sorted(warnings) == ["missing-bytes", "pad-is-eos"]
    assert result.compared[1:] == [WEIGHT_SHAPES_LABEL, "config.json", "generation_config.json"]
    assert "config.json" in downloaded_names and "model.safetensors" not in downloaded_names


def test_verify_checks_hub_repository_from_headers(run_verify, trained, hub, tmp_path, llama):
    directory = write_model_directory(trained(), tmp_path / "m", 1900)
    write_test_gguf(directory, directory / "model.gguf", "gpt-2", tensors=2000)
    hub.models["me/m"] = {path.name: path.read_bytes() for path in directory.iterdir()}
    hub.models["me/m"]["model.safetensors"] += bytes(8_000_000)
    result = run_verify("me/m")[0]
    assert has_failure(result, "too-few-rows", "1,900")
    assert has_failure(result, "gguf-differs", "tokenizer.ggml.pre=str:qwen2")
    assert result.gguf_files[0].example and hub.bytes_sent < 3_000_000
    skipped = run_verify("me/m", hub=Hub(offline=True))[0].not_compared[0]
    assert "me/m" in skipped and "cache" in skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "gpt-2"}, ["gpt-2", "tokenizer.ggml.pre=str:qwen2"]),
        ({"eos_token_id": 7}, ["eos_token_id", "7", "<|pad|>", "0", "<|endoftext|>"]),
        ({"eos_token_id": None}, ["eos_token_id", "11"]),
        ({"fim_mid_token_id": 3}, ["fim_mid_token_id", "3"]),
        ({"add_bos_token": True}, ["add_bos_token", "false"]),
        ({"merges": ["Ġ Ġ"]}, ["1", "merges"]),
        ({"token_type": [3] * 8 + [1] * 1992}, ["'<|im_start|>'"]),
        ({"chat_template": "{{ messages[0].content }}"}, ["template", "'Hi'"]),
    ],
)
def test_verify_fails_mismatched_gguf_in_model_directory(
    changes, cause, run_verify, trained, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    directory = write_model_directory(trained(), tmp_path / "m")
    write_test_gguf(directory, directory / "good.gguf")
    write_test_gguf(directory, directory / "model.gguf", **changes)
    result, failures, _ = run_verify(directory)
    assert len(result.failures) == 1 and failures.startswith("model.gguf: ")
    assert has_failure(result, "gguf-differs", *cause), failures


@pytest.mark.slow
def test_verify_runs_gguf_unmodified_as_tokenizer_or_against(run_verify, trained, tmp_path, llama):
    wrong_gguf = write_test_gguf(trained(), tmp_path / "wrong.gguf", "gpt-2")
    correct_gguf = write_test_gguf(trained(), tmp_path / "right.gguf")
    for tokenizer, other_tokenizer in (
        (trained(), wrong_gguf),
        (wrong_gguf, trained()),
        (correct_gguf, wrong_gguf),
    ):
        result = run_verify(tokenizer, against=other_tokenizer)[0]
        assert result.gguf_files[-1].status == "failed"
        assert has_failure(result, "gguf-differs", "tokenizer.ggml.pre=str:qwen2")
    result = run_verify(correct_gguf, against=trained())[0]
    assert result.passed and result.conclusive
    assert has_failure(run_verify(wrong_gguf)[0], "wrong-splitter")
    assert "--against" in run_verify(correct_gguf)[0].not_compared[0]
    other_tokenizer = write_test_gguf(trained("gpt2"), tmp_path / "other.gguf")
    expected, actual = (load_tokenizer(source).vocab for source in (trained(), other_tokenizer))
    first_id, token = min((id_, token) for token, id_ in actual.items() - expected.items())
    result = run_verify(trained(), against=other_tokenizer)[0]
    assert has_failure(result, "gguf-differs", str(first_id), repr(token))


@pytest.mark.slow
def test_verify_checks_unknown_pretokenizer_with_llama_cpp(run_verify, tmp_path, llama):
    steps = (r"[\p{P}$+<=>^~|`]+", GPT2.pattern)
    falcon = write_tokenizer_directory(
        tmp_path / "f",
        *build_byte_pair_merges(),
        pretokenizer=Pretokenizer("", "[0-9]{3}", None, steps),
    )
    file = write_test_gguf(falcon, tmp_path / "falcon.gguf", "falcon")
    assert run_verify(falcon, against=file)[0].gguf_files[0].status == "passed"
    result = run_verify(
        write_tokenizer_directory(tmp_path / "q", *build_byte_pair_merges()), against=file
    )[0]
    assert not result.passed and len(result.gguf_files[0].example.text) <= 4
    standalone_result = run_verify(file)[0]
    assert (
        standalone_result.passed
        and len(standalone_result.compared) == 1
        and "llama.cpp" in standalone_result.compared[0]
    )


def test_verify_compares_sentencepiece_gguf_with_tokenizer(run_verify, trained, llama):
    result = run_verify(trained(), against=require_public_file("gguf/ggml-vocab-llama-spm.gguf"))[0]
    assert has_failure(result, "gguf-differs", "0", "'<unk>'")
    [check] = result.gguf_files
    assert check.status == "failed" and any(check.runtime in line for line in result.failures)


def test_verify_summary_line_lists_compared_and_skipped_checks(trained, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.verification.parity.LONG_RUNS", {})
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "transformers", None)
    directory = write_model_directory(trained(), tmp_path / "m")
    result = json.loads(cli("verify", directory, "--json").out)
    runtime, *model_parts = result["compared"]
    assert "tiktoken" in runtime and model_parts == [WEIGHT_SHAPES_LABEL, "config.json"]
    first_skipped, second_skipped = result["not_compared"]
    assert "transformers" in first_skipped and "llama.cpp" in second_skipped
    compared, not_compared = (", ".join(result[key]) for key in ("compared", "not_compared"))
    last_line = cli("verify", directory).out.splitlines()[-1]
    assert re.search(f"{re.escape(compared)}.+{re.escape(not_compared)}", last_line)
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    run = cli("verify", directory)
    assert run.out.splitlines()[-1].startswith("NOT VERIFIED") and "OK" not in run.out
    run = cli("verify", write_model_directory(trained(), tmp_path / "n", 1900))
    last_line = run.out.splitlines()[-1]
    assert run.status == 1 and last_line.startswith("FAILED") and "[too-few-rows]" in last_line
