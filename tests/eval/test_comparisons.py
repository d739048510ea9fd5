"""Check that comparisons cover every dataset and disclose what the metrics exclude."""

import re
import shlex

import pyarrow.parquet as pq
import pytest

from codetok import Hub, evaluate, load_tokenizer, scan, sweep_tokenizers, train_tokenizer
from codetok.common.pretokenizers import SUPERBPE
from codetok.config import SPECIAL_TOKENS
from codetok.eval.conclusion import HOLDOUT_BIAS_CAVEAT
from codetok.eval.metrics.fim import LINE_CURSORS
from codetok.eval.suite import DatasetConfig, Suite
from codetok.reports.summary import EvaluationSummary
from codetok.reports.tables import MetricTables
from tests.support.corpora import write_jsonl
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

ALL_TURNS_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def run_evaluation(tokenizer, *datasets, baselines=(), **suite_keys):
    configs = [d if isinstance(d, DatasetConfig) else DatasetConfig(path=str(d)) for d in datasets]
    suite = Suite(datasets=configs, baselines=list(map(str, baselines)), **suite_keys)
    return evaluate(tokenizer, suite, hub=Hub(offline=True))


def get_messages_by_code(result):
    return {diagnostic.code: diagnostic.message for diagnostic in result.verdict.findings}


def save_with_template(directory, template):
    (save_run_directory(directory, build_tiny_tokenizer()) / "chat_template.jinja").write_text(
        template
    )
    return directory


def build_chat_row(*contents, roles=("user", "assistant", "tool", "assistant")):
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def test_conclusion_covers_every_non_bundled_dataset(tmp_path):
    tokenizer_directory = save_run_directory(
        tmp_path / "artefacts",
        build_tiny_tokenizer("a|b"),
        held_out={"/home/ann/repo": ["ab", "abab"]},
        sources=[{"name": "/home/ann/repo", "bytes_trained": 5000}],
    )
    other_paths = [write_jsonl(tmp_path / f"{name}.jsonl", ["cd", "cdcd"]) for name in "xy"]
    baseline_directory, other_datasets = (
        save_run_directory(tmp_path / "rival", build_tiny_tokenizer("c|d")),
        (*other_paths, DatasetConfig(sample="code")),
    )
    result = run_evaluation(
        tokenizer_directory,
        DatasetConfig(heldout=True),
        *other_datasets,
        baselines=[baseline_directory],
    )
    headline, detail = result.verdict.headline, result.verdict.detail
    assert [comparison.outcome for comparison in result.verdict.standings] == [
        "fewer",
        "more",
        "more",
    ]
    assert "rival" in headline and re.findall(r"\d+", headline) == ["1", "3", "2"]
    assert {"small_holdout", "small_data"} <= get_messages_by_code(result).keys()
    assert detail.count("100.0% more") == 2 and "50.0% fewer" in detail
    assert HOLDOUT_BIAS_CAVEAT in detail and "repo (5.0 kB)" in detail
    assert not re.search(r"NSL|artefacts|\bann\b", detail + result.tokenizers[0].label)
    assert "x.jsonl, y.jsonl" in get_messages_by_code(result)["more_tokens"]
    assert detail.count("rival") == 3
    no_merges_directory = save_run_directory(tmp_path / "plain", build_tiny_tokenizer())
    two_merges_directory = save_run_directory(
        tmp_path / "both", build_tiny_tokenizer("a|b", "ab|ab")
    )
    detail = run_evaluation(
        tokenizer_directory,
        DatasetConfig(heldout=True),
        baselines=[no_merges_directory, two_merges_directory],
    ).verdict.detail
    assert "both" in detail and "plain" in detail
    assert (
        HOLDOUT_BIAS_CAVEAT
        not in run_evaluation(
            tokenizer_directory, *other_paths, baselines=[baseline_directory]
        ).verdict.detail
    )


def test_unstable_cursor_position_depends_on_pretokenizer(trained, unseen, tmp_path):
    code = write_jsonl(tmp_path / "code.jsonl", unseen[:3])
    result = run_evaluation(trained("qwen2"), code, baselines=[trained("starcoder")])
    qwen2, starcoder = result.fim
    assert starcoder.cursor_at_line_end < 0.05 < 0.4 < qwen2.cursor_at_line_end
    assert qwen2.cursor_at_line_start < 0.05 < 0.4 < starcoder.cursor_at_line_start
    assert min(qwen2.cursor_after_indent, starcoder.cursor_after_indent) > 0.9
    labels = "".join(row.label for row in EvaluationSummary(result).iter_summary_rows())
    assert "  ".join(LINE_CURSORS.values()) in labels


@pytest.mark.slow
def test_rare_tokens_depend_on_neither_weights_nor_max_words(configure, corpus, unseen, tmp_path):
    small = write_jsonl(tmp_path / "small.jsonl", unseen[:3])
    sources = [{"path": str(corpus), "holdout": 0.1}, {"path": str(small), "holdout": 0}]
    config = configure([source | {"weight": 1} for source in sources], max_words=5000)
    [point] = sweep_tokenizers(config, [2000]).series[0].points
    directory = point.folder
    rare = run_evaluation(directory, DatasetConfig(heldout=True)).vocabulary[0].rare

    tokenizer, token_counts = load_tokenizer(directory), [0] * 2000
    word_counts = pq.read_table(
        train_tokenizer(configure(sources)).folder / "counts.parquet"
    ).to_pydict()
    encoded = tokenizer.encode_batch([word.decode() for word in word_counts["word"]])
    for ids, count in zip(encoded, word_counts["count"], strict=True):
        for id_ in ids:
            token_counts[id_] += count
    learned_counts = token_counts[256 + len(SPECIAL_TOKENS) :]
    assert (
        rare.share
        == point.rare_share
        == sum(n < 10 for n in learned_counts) / len(learned_counts)
        > 0
    )

    (directory / "unscaled_counts.parquet").unlink()
    assert run_evaluation(directory, DatasetConfig(heldout=True)).vocabulary[0].rare is None


def test_truncated_pairs_and_image_notes_match_scan(tmp_path):
    pair = {"prompt": "q", "chosen": "a" * 600 + "1", "rejected": "a" * 600 + "2"}
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [pair, pair | {"chosen": "a", "rejected": "b"}])
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    images = write_jsonl(tmp_path / "images.jsonl", [build_chat_row(parts, "A cat.")] * 2)
    result = run_evaluation(build_tiny_tokenizer(), pairs, images)
    assert result.lengths[0].preference == scan(pairs, build_tiny_tokenizer()).preference
    assert re.search(r"\b1\D+2\b", get_messages_by_code(result)["pairs_cut"])
    [note] = scan(images, build_tiny_tokenizer()).notes
    assert f"{note.reason} (2)" in get_messages_by_code(result)["noted_rows"]


@pytest.mark.parametrize(("rejected_count", "met"), [(15, False), (0, True)])
def test_p99_threshold_is_missed_if_template_rejects_rows(tmp_path, rejected_count, met):
    rejecting_template = (
        "{% if messages[0].content == 'no' %}{{ raise_exception('No.') }}{% endif %}"
    )
    rows = [build_chat_row("no", "a")] * rejected_count + [build_chat_row("yes", "a")] * 2
    tokenizer_directory, data = (
        save_with_template(tmp_path / "t", rejecting_template + ALL_TURNS_TEMPLATE),
        tmp_path / "chat.jsonl",
    )
    result = run_evaluation(
        tokenizer_directory, write_jsonl(data, rows), thresholds={"max_p99_tokens": 999}
    )
    assert result.thresholds[0].met == met
    assert (
        bool(re.search(r"\b15\D+17\b", get_messages_by_code(result).get("refused_rows", ""))) != met
    )


@pytest.mark.parametrize(
    ("loop_filter", "has_best_cell"), [(" if m.role != 'tool'", False), ("", True)]
)
def test_template_that_drops_turns_is_not_marked_best(tmp_path, loop_filter, has_best_cell):
    baseline_template = f"{{% for m in messages{loop_filter} %}}{{{{ m.content }}}}\n{{% endfor %}}"
    data = write_jsonl(
        tmp_path / "c.jsonl", [build_chat_row("Hi", "Wait", "42 degrees", "It is hot")] * 2
    )
    baseline = save_with_template(tmp_path / "theirs", baseline_template)
    result = run_evaluation(
        save_with_template(tmp_path / "ours", ALL_TURNS_TEMPLATE), data, baselines=[baseline]
    )
    rows = MetricTables(result).build_length_rows("c.jsonl")
    assert any(cell.is_best for row in rows for cell in row.cells) == has_best_cell


def test_lossy_baseline_is_not_marked_best(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ["x²", "y²"])
    result = run_evaluation(
        build_tiny_tokenizer(),
        data,
        baselines=[save_run_directory(tmp_path / "t", build_tiny_tokenizer(normalizer="nfkc"))],
    )
    cell, baseline_cell = MetricTables(result).build_compression_rows("a.jsonl")[0].cells
    assert baseline_cell.value > cell.value and not baseline_cell.is_best


def test_lossy_diagnostic_names_characters_and_normalizer_setting(tmp_path):
    message = get_messages_by_code(
        run_evaluation(build_tiny_tokenizer(normalizer="nfkc"), DatasetConfig(sample="code"))
    )["rare_loss"]
    assert "²" in message and "U+0032 DIGIT TWO" in message and "U+00B2 SUPERSCRIPT TWO" in message
    assert "\\x" not in message and "training.normalizer=null" in message


@pytest.mark.parametrize("code", ["missing_fim_token", "no_whitespace_merges"])
def test_suggested_command_resolves_diagnostic(cli, corpus, tmp_path, code):
    base, sample = (
        save_run_directory(tmp_path / "base", build_tiny_tokenizer(special=["<|pad|>"])),
        DatasetConfig(sample="code"),
    )
    messages = get_messages_by_code(run_evaluation(base, sample))
    assert all("`" in message for message in messages.values())
    arguments = shlex.split(re.findall("`codetok (.*?)`", messages[code])[0])
    arguments = [
        {"TOKENIZER": base, "CODE": corpus}.get(argument, argument) for argument in arguments
    ]
    assert cli(*arguments, "--offline", "--out", "fixed").status == 0
    assert code not in get_messages_by_code(run_evaluation(tmp_path / "fixed", sample))


def test_held_out_chat_keeps_its_kind(configure, corpus, unseen, tmp_path):
    rows = [build_chat_row(f"Explain {n}", unseen[0][:2000]) for n in range(30)]
    chats = {"path": str(write_jsonl(tmp_path / "chat.jsonl", rows)), "kind": "chat"}
    sources = [source | {"holdout": 0.2} for source in (chats, {"path": str(corpus)})]
    result = run_evaluation(train_tokenizer(configure(sources)).folder, DatasetConfig(heldout=True))
    assert [dataset.kind for dataset in result.datasets] == ["code", "chat"]
    assert result.code[0].datasets == result.fim[0].datasets == ["held-out code.jsonl"]


def test_short_file_yields_one_fim_excerpt(tmp_path):
    (tmp_path / "a.py").write_text("def add(a, b):\n    return a + b + 1\n")
    [fim] = run_evaluation(build_tiny_tokenizer(), tmp_path / "a.py").fim
    assert (fim.excerpts, fim.bytes) == (1, 36)


def test_superwords_diagnostic_reports_both_vocabulary_sizes(tmp_path):
    tokenizer = build_tiny_tokenizer("x| ", "x |=", pretokenizer=SUPERBPE)
    directory = save_run_directory(
        tmp_path / "t", tokenizer, held_out={"a": ["x = y\n"] * 4}, superwords=2
    )
    message = get_messages_by_code(run_evaluation(directory, DatasetConfig(heldout=True)))[
        "superwords"
    ]
    assert re.search(rf"\b{tokenizer.vocab_size}\D+{tokenizer.vocab_size - 2}\b", message)
