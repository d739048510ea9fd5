"""Check that an evaluation reports each injected defect, with no false positives."""

import json
import re

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from codetok import Hub
from codetok.config import SPECIAL_TOKENS
from codetok.eval.suite import DatasetConfig, Suite
from codetok.jobs.evaluate import evaluate
from codetok.tokenizer.loaded import LoadedTokenizer
from tests.support.corpora import write_jsonl
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

SPACE_MERGE = " | "


@pytest.fixture
def run_evaluation(tmp_path):
    path = write_jsonl(tmp_path / "prose.jsonl", ["ab ab", "ab cd", "cd cd"])

    def run(tokenizer, *baselines, **suite_keys):
        suite = Suite(
            datasets=[DatasetConfig(path=str(path))],
            baselines=list(map(str, baselines)),
            **suite_keys,
        )
        return evaluate(tokenizer, suite, hub=Hub(offline=True))

    return run


def get_messages_by_code(result, level="defect"):
    return {f.code: f.message for f in result.verdict.findings if f.level == level}


def remove_byte_token(tokenizer, token_string):
    spec = json.loads(tokenizer.definition)
    del spec["model"]["vocab"][token_string]
    return LoadedTokenizer("holed", json.dumps(spec))


@pytest.mark.parametrize(
    ("tokenizer", "codes", "expected_text"),
    [
        (build_tiny_tokenizer(SPACE_MERGE), [], ""),
        (build_tiny_tokenizer(SPACE_MERGE, normalizer="nfkc"), ["lossy"], "NFKC"),
        (build_tiny_tokenizer(SPACE_MERGE, normalizer="nfc"), ["lossy"], "NFC"),
        (
            build_tiny_tokenizer(SPACE_MERGE, special=SPECIAL_TOKENS[:1] + SPECIAL_TOKENS[2:]),
            ["missing_fim_token"],
            "prefix",
        ),
        (build_tiny_tokenizer(SPACE_MERGE, "y|z", "x|y", "xy|z"), ["unreachable_tokens"], "'xyz'"),
        (build_tiny_tokenizer("a|b"), ["no_whitespace_merges"], "indent"),
        (
            remove_byte_token(build_tiny_tokenizer(SPACE_MERGE), "~"),
            ["lossy", "missing_bytes"],
            "0x7E",
        ),
    ],
)
def test_injected_defect_is_reported(run_evaluation, tokenizer, codes, expected_text, tmp_path):
    result = run_evaluation(save_run_directory(tmp_path / "t", tokenizer))
    warnings = get_messages_by_code(result, "warning").items()
    defects = get_messages_by_code(result) | {
        c: m for c, m in warnings if c.startswith(("unreach", "missing"))
    }
    assert list(defects) == codes
    assert expected_text in " ".join(defects.values())


def test_edge_case_loss_is_warning_for_external_tokenizer(run_evaluation):
    result = run_evaluation(build_tiny_tokenizer(SPACE_MERGE, normalizer="nfc"))
    assert "rare_loss" in get_messages_by_code(result, "warning") and not get_messages_by_code(
        result
    )


def test_secret_like_and_rare_tokens_get_warnings(run_evaluation, tmp_path):
    secret = "qZxKbTwMnRfL"
    merges = [f"{secret[:size]}|{secret[size]}" for size in range(1, len(secret))]
    warnings = get_messages_by_code(
        run_evaluation(
            save_run_directory(tmp_path / "t", build_tiny_tokenizer(*merges), counts={secret: 99})
        ),
        "warning",
    )
    assert secret in warnings["secret_like_tokens"]
    assert "91%" in warnings["rare_tokens"]  # 10 of 11


def test_non_byte_level_tokenizer_skips_only_unsupported_metrics():
    wordpiece = Tokenizer(models.WordPiece({"[UNK]": 0, "def": 1, "(": 2}, unk_token="[UNK]"))
    wordpiece.normalizer = normalizers.BertNormalizer()
    wordpiece.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    result = evaluate(
        LoadedTokenizer("pieces", wordpiece.to_str()), baselines=[], hub=Hub(offline=True)
    )
    assert "lossy" in get_messages_by_code(result)
    assert result.vocabulary[0].unreachable is None
    assert "unreachable tokens" in [skipped.what for skipped in result.not_measured]
    assert result.code[0].constructs["keywords"].tokens_each == 1


def test_headline_reports_only_significant_differences(run_evaluation, tmp_path):
    no_merges, one_merge = (
        save_run_directory(tmp_path / "plain", build_tiny_tokenizer()),
        save_run_directory(tmp_path / "rival", build_tiny_tokenizer("c|d")),
    )
    two_merges = save_run_directory(tmp_path / "both", build_tiny_tokenizer("a|b", "c|d"))
    for result, outcome, values in [
        (run_evaluation(two_merges, no_merges), "fewer", ["40.0% fewer", "plain"]),
        (run_evaluation(no_merges, two_merges), "more", ["66.7% more", "both"]),
        (
            run_evaluation(build_tiny_tokenizer("a|b"), no_merges, one_merge),
            "unclear",
            ["rival", "2"],
        ),
    ]:
        headline = result.verdict.headline
        assert [comparison.outcome for comparison in result.verdict.standings] == [outcome]
        assert all(value in headline for value in values)
        assert ("%" in headline) == (outcome != "unclear")
        assert "small_data" in get_messages_by_code(result, "warning")


def test_thresholds_are_met_missed_or_unmeasured(run_evaluation, tmp_path):
    limits = {
        "max_round_trip_failures": 0,
        "max_rare_share": 0.5,
        "min_bytes_per_token": 1.25,
        "max_nsl": 0.75,
        "max_p99_tokens": 9,
    }
    result = run_evaluation(
        build_tiny_tokenizer("a|b"),
        save_run_directory(tmp_path / "plain", build_tiny_tokenizer()),
        thresholds=limits,
    )
    assert {check.key: (check.value, check.met) for check in result.thresholds} == {
        "max_round_trip_failures": (0, True),
        "max_rare_share": (None, False),
        "min_bytes_per_token": (1.25, True),
        "max_nsl": (0.8, False),
        "max_p99_tokens": (None, False),
    }
    assert [diagnostic.code for diagnostic in result.verdict.findings[:3]] == ["threshold"] * 3


def test_threshold_is_missed_with_fallback_sample_or_missing_baseline(run_evaluation, tmp_path):
    low_threshold = {"min_bytes_per_token": 0.1}
    for dataset_thresholds, suite_thresholds in ((low_threshold, None), (None, low_threshold)):
        unreachable_dataset = DatasetConfig(
            hf_path="nobody/no-such-data", kind="code", thresholds=dataset_thresholds
        )
        suite = Suite(datasets=[unreachable_dataset], baselines=[], thresholds=suite_thresholds)
        (check,) = evaluate(build_tiny_tokenizer(), suite, hub=Hub(offline=True)).thresholds
        assert (check.dataset, check.met) == ("nobody/no-such-data", False)
    no_merges = save_run_directory(tmp_path / "plain", build_tiny_tokenizer())
    assert run_evaluation(
        build_tiny_tokenizer(), no_merges, "nobody/nothing", thresholds={"max_nsl": 9}
    ).missed_thresholds


def test_conclusion_flags_compression_from_lossy_tokenizer(run_evaluation, tmp_path):
    no_merges = save_run_directory(tmp_path / "plain", build_tiny_tokenizer())
    missing_byte = save_run_directory(
        tmp_path / "holed", remove_byte_token(build_tiny_tokenizer(), "Ġ")
    )
    all_bytes = save_run_directory(tmp_path / "intact", build_tiny_tokenizer("a|b", "c|d"))
    lossy, lossless = (
        run_evaluation(directory, no_merges).verdict.headline
        for directory in (missing_byte, all_bytes)
    )
    assert "20.0% fewer" in lossy
    # The lossy headline is the lossless one, followed by a caveat.
    assert re.match(re.escape(lossless.replace("40.0%", "20.0%")) + ".", lossy)
    # A lossy baseline is named a second time, in a caveat.
    assert run_evaluation(no_merges, missing_byte).verdict.detail.count("holed") == 2
    assert run_evaluation(no_merges, all_bytes).verdict.detail.count("intact") == 1
