"""Check that reports state what was compared, the sample size, caveats and the next step."""

import html
import io
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

import codetok
from codetok import Hub, InputError, extend_tokenizer, load_config, scan, train_tokenizer
from codetok.common.pretokenizers import SUPERBPE
from codetok.config import Source
from codetok.eval.metrics.fim import LINE_CURSORS
from codetok.eval.suite import DatasetConfig, Suite
from codetok.eval.sweep.recommendation import iter_recommendations, iter_sweep_warnings
from codetok.reports.evaluation import render_report
from codetok.reports.summary import EvaluationSummary
from codetok.reports.sweep import render_sweep_page
from tests.support.corpora import make_tree, read_stdlib_documents, write_jsonl
from tests.support.mock_hub import MockHub
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

OFFLINE_HUB = Hub(offline=True)


def build_chat_rows(count):
    def build_messages(n):
        return [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "a " * n}]

    return [{"messages": build_messages(n)} for n in range(1, count + 1)]


def run_evaluation(tokenizer, *datasets, baselines=(), **keys):
    suite = Suite(datasets=datasets, baselines=list(map(str, baselines)), **keys)
    return codetok.evaluate(tokenizer, suite, hub=OFFLINE_HUB)


def create_file_dataset(path, **keys):
    return DatasetConfig(path=str(path), **keys)


def train_from_overrides(data, out, *settings):
    settings = ["training.vocab_size=600", "dataset.holdout=0.2", "dataset.clean=false", *settings]
    return train_tokenizer(load_config(None, settings, data=data, out=out), hub=OFFLINE_HUB).folder


def get_diagnostic(conclusion, code):
    [diagnostic] = [entry for entry in conclusion.findings if entry.code == code]
    return diagnostic


def strip_numbers(text):
    return re.sub(r"\d[\d,.]*", "", text)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, short_documents):
    names = {f"part{n % 3}/f{n}.py": text for n, text in enumerate(short_documents[:700])}
    return make_tree(tmp_path_factory.mktemp("trees") / "repo", names)


@pytest.fixture(scope="module")
def trained_directory(repository):
    return train_from_overrides(repository, repository.parent / "ours")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chats.json", "chats.jsonl", "chats.parquet"])
def test_sampled_dataset_reports_population_size_and_no_maximum(name, trained, cli, tmp_path):
    rows = build_chat_rows(300)
    path = tmp_path / name
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name.endswith("jsonl"):
        write_jsonl(path, rows)
    else:
        path.write_text(json.dumps(rows))
    command = ("eval", trained(), "--data", path, "--baseline", "none", "--offline", "--out", "r")
    run = cli(*command, "--max-samples", 20)
    result = json.loads((tmp_path / "r/eval.json").read_text())
    page = (tmp_path / "r/report.html").read_text()
    assert (result["datasets"][0]["is_sample"], result["datasets"][0]["total_documents"]) == (
        True,
        300,
    )
    assert result["lengths"][0]["recommended_max_seq_length"] is None
    for output in (run.out, page):
        assert re.search(r"sample\D+20\D+300\b", output) and "MAX_SEQ_LENGTH" not in output
    assert "max " not in run.out
    assert "max " in cli(*command, "--max-samples", 300).out
    assert "MAX_SEQ_LENGTH" in (tmp_path / "r/report.html").read_text()
    full_result = json.loads((tmp_path / "r/eval.json").read_text())
    assert not full_result["datasets"][0]["is_sample"]
    expected = scan(path, trained()).recommended_max_seq_length
    assert full_result["lengths"][0]["recommended_max_seq_length"] == expected
    sampled = scan(Source(path=str(path), max_samples=20), trained())
    assert sampled.is_sample and sampled.recommended_max_seq_length is None
    output = cli("scan", path, "--tokenizer", trained(), "--max-samples", 20).out
    assert re.search(r"sample\D+20\D+300\b", output) and "MAX_SEQ_LENGTH =" not in output
    assert not scan(Source(path=str(path), max_samples=300), trained()).is_sample


def test_population_size_is_estimated_for_large_source(tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr("codetok.corpus.size_estimate._MAX_EXACT_COUNT_BYTES", 1000)
    path = write_jsonl(tmp_path / "a.jsonl", [f"{n:099}" for n in range(9000)])
    [info] = run_evaluation(
        build_tiny_tokenizer(), create_file_dataset(path, max_samples=10)
    ).datasets
    assert (info.is_sample, info.total_documents, info.total_is_exact) == (True, 9000, False)
    assert re.search(r"\b10\D+9,000\b", info.count_description)
    assert info.count_description != replace(info, total_is_exact=True).count_description


@pytest.mark.slow
def test_default_suite_labels_hub_dataset_as_sample(tmp_path):
    shards = {}
    for number in range(2):
        content = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(build_chat_rows(400)), content, row_group_size=100)
        shards[f"data/train_sft-0000{number}-of-00002.parquet"] = content.getvalue()
    with MockHub() as hub:
        hub.add_dataset("HuggingFaceH4/ultrachat_200k", shards)
        run = hub.codetok(
            tmp_path,
            "eval",
            save_run_directory(tmp_path / "t", build_tiny_tokenizer()),
            "--baseline",
            "none",
        )
    assert re.search(r"sample\D+500\D+800\b", run.out) and "max " not in run.out
    assert "MAX_SEQ_LENGTH" not in (tmp_path / "t/report.html").read_text()


def test_conclusion_names_every_training_directory(repository, tmp_path):
    directory = train_from_overrides([repository / f"part{n}" for n in range(3)], tmp_path / "t")
    detail = run_evaluation(directory, DatasetConfig(heldout=True)).verdict.detail
    assert "part0, part1, part2 (" in detail and str(repository) not in detail


def test_adding_fim_tokens_preserves_baseline_comparison(repository, trained_directory, tmp_path):
    special = "training.special_tokens=['<|endoftext|>', '<|pad|>', '<|im_start|>', '<|im_end|>']"
    without_fim = train_from_overrides(repository, tmp_path / "plain", special)
    before = run_evaluation(without_fim, DatasetConfig(heldout=True), baselines=[trained_directory])
    assert "extend TOKENIZER --fim" in before.verdict.next_step
    config = load_config(None, out=tmp_path / "fim")
    after = run_evaluation(
        extend_tokenizer(without_fim, None, config, fim=True).folder,
        DatasetConfig(heldout=True),
        baselines=[trained_directory],
    )
    assert after.nsl == before.nsl and after.verdict.headline == before.verdict.headline
    assert after.vocabulary[0].rare == before.vocabulary[0].rare
    origins = [result.verdict.detail.splitlines()[0] for result in (before, after)]
    assert before.trained_on in origins[1]
    assert strip_numbers(origins[0]) == strip_numbers(origins[1])
    assert (
        EvaluationSummary(before).get_status()[0]
        == "defect"
        != EvaluationSummary(after).get_status()[0]
    )


def test_conclusion_describes_extended_tokenizer_origin(trained_directory, configure):
    extended = extend_tokenizer(trained_directory, 50, configure()).folder
    detail = run_evaluation(extended, DatasetConfig(heldout=True)).verdict.detail
    assert re.search(r"extend.*\bours\b.*code\.jsonl", detail.splitlines()[0], re.IGNORECASE)


@pytest.mark.slow
def test_conclusion_lists_small_data_and_overlap_caveats(
    repository, trained_directory, corpus_file, tmp_path
):
    def get_conclusion(dataset):
        result = run_evaluation(
            trained_directory,
            dataset,
            baselines=[save_run_directory(tmp_path / "b", build_tiny_tokenizer())],
        )
        shutil.rmtree(tmp_path / "b")
        level = EvaluationSummary(result).get_status()[0]
        assert f'class="badge {level}"' in render_report(result)
        assert level != "passed" or not result.verdict.doubts
        return result.verdict

    def get_headline_caveat(other):
        base_headline, headline = strip_numbers(reliable.headline), strip_numbers(other.headline)
        assert headline.startswith(base_headline)
        return headline.removeprefix(base_headline)

    reliable = get_conclusion(DatasetConfig(heldout=True))
    assert reliable.doubts == [] and "95%" in reliable.detail
    small_holdout = get_conclusion(DatasetConfig(heldout=True, max_samples=31))
    assert get_headline_caveat(small_holdout) and "31" in small_holdout.doubts[0]
    assert small_holdout.doubts[0] == get_diagnostic(small_holdout, "small_holdout").description
    (tmp_path / "a.py").write_text("def add(first, second):\n    return first + second\n")
    small_data = get_conclusion(create_file_dataset(tmp_path / "a.py"))
    assert small_data.doubts[0] == get_diagnostic(small_data, "small_data").description
    for path in (repository, repository / "part1", shutil.copytree(repository, tmp_path / "copy")):
        overlapping = get_conclusion(create_file_dataset(path))
        assert get_headline_caveat(overlapping) not in ("", get_headline_caveat(small_holdout))
        assert overlapping.doubts[0] == get_diagnostic(overlapping, "training_data").description
        assert "--data OTHER_CODE" in overlapping.next_step
    other = write_jsonl(tmp_path / "other.jsonl", read_stdlib_documents(200)[70:])
    assert (
        get_conclusion(create_file_dataset(other)).doubts
        == get_conclusion(create_file_dataset(trained_directory / "heldout.jsonl")).doubts
        == []
    )


def test_relative_training_path_does_not_match_other_working_directory(
    repository, tmp_path, monkeypatch
):
    monkeypatch.chdir(repository)
    directory = train_from_overrides(".", tmp_path / "t")
    monkeypatch.chdir(tmp_path)
    assert (
        not run_evaluation(directory, create_file_dataset(write_jsonl(tmp_path / "a.jsonl", ["a"])))
        .datasets[0]
        .was_trained_on
    )


def test_secret_like_token_is_caveat_and_next_step(corpus_file):
    address = "someone@example.com"
    merges = [f"{address[:size]}|{address[size]}" for size in range(1, len(address))]
    result = run_evaluation(
        build_tiny_tokenizer(" | ", *merges, pretokenizer=SUPERBPE),
        create_file_dataset(corpus_file),
    )
    secret = get_diagnostic(result.verdict, "secret_like_tokens")
    assert (result.verdict.doubts[0], result.verdict.next_step) == (secret.description, secret.fix)


def test_recorded_language_selects_lexer(tmp_path):
    python = "# Adds.\ntotal = add(1, 2)\nprint(total)\n"
    python_like_files = dict.fromkeys(("a.py", "b.rb", "c.sh", "d.toml", "e.cfg"), python)
    repository = make_tree(tmp_path / "tree", python_like_files | {"f.go": "x := 1\n"})
    [code] = run_evaluation(build_tiny_tokenizer(), create_file_dataset(repository)).code
    assert (code.documents, code.bytes) == (2, len(python) + len("x := 1\n"))


def test_sweep_recommendation_is_consistent_with_warnings(configure):
    sizes = [600, 1200, 12_000]
    sweep = codetok.sweep_tokenizers(
        configure(), sizes, splitters=["qwen2", "gpt2"], width=4096, depth=32
    )
    series, point = sweep.recommended
    cheapest = min(series.points, key=lambda candidate: candidate.flops_per_byte)
    assert cheapest.rare_share > 0.1 and point.vocab_size == 1200
    [other] = (candidate for candidate in sweep.series if candidate is not series)
    assert point.flops_per_byte <= 1.01 * other.points[1].flops_per_byte
    recommended, comparison = iter_recommendations(sweep)
    assert series.label in recommended and "1,200" in recommended
    assert other.label in comparison and LINE_CURSORS["cursor_at_line_end"] in comparison
    assert not any("rare" in warning for warning in iter_sweep_warnings(sweep))
    assert any(
        "rare" in warning
        for warning in iter_sweep_warnings(replace(sweep, recommended_folder=cheapest.folder))
    )
    assert render_sweep_page(sweep).count('class="badge passed"') == 1


@pytest.mark.parametrize(
    ("key", "reason", "is_skipped_metric"),
    [
        ("max_nsl", "baseline", False),
        ("max_parity_gini", "parallel", False),
        ("max_bits_per_byte", "documents", True),
        ("max_rare_share", "counts.parquet", True),
        ("min_lexer_alignment", "code", True),
    ],
)
def test_unmeasured_threshold_reports_reason(key, reason, is_skipped_metric, tmp_path):
    result = run_evaluation(
        build_tiny_tokenizer(),
        create_file_dataset(write_jsonl(tmp_path / "a.jsonl", ["Hi."])),
        thresholds={key: 1},
    )
    [missed] = [
        diagnostic for diagnostic in result.verdict.findings if diagnostic.code == "threshold"
    ]
    explanation = result.thresholds[0].why_not_measured
    assert reason in explanation and explanation in missed.message
    assert (
        any(skipped.reason in explanation for skipped in result.not_measured) == is_skipped_metric
    )


def test_report_shows_already_identical_pairs(tmp_path):
    pairs = [{"prompt": "Q", "chosen": "a", "rejected": other} for other in "aab"]
    result = run_evaluation(
        build_tiny_tokenizer(), create_file_dataset(write_jsonl(tmp_path / "p.jsonl", pairs))
    )
    page = html.unescape(render_report(result))
    message = get_diagnostic(result.verdict, "identical_pairs").description
    assert re.search(r"\b2\D+3\b", message) and message in page
    rows = [
        row
        for row in EvaluationSummary(result).build_length_rows("p.jsonl")
        if "identical" in row.label.lower()
    ]
    assert [row.cells[0].value for row in rows] == [2, 0] and rows[0].label in page


def test_report_shows_superword_saving_per_source(tmp_path):
    held_out = {"spaced": ["x x x x "] * 2, "solid": ["yyyy"] * 2}
    sources = [{"name": name} for name in held_out]
    tokenizer = build_tiny_tokenizer("x| ", pretokenizer=SUPERBPE)
    directory = save_run_directory(
        tmp_path / "t", tokenizer, held_out=held_out, sources=sources, superwords=1
    )
    result = run_evaluation(directory, DatasetConfig(heldout=True))
    assert result.superwords.savings == {"held-out spaced": 0.5, "held-out solid": 0}
    assert re.search(r"<b>0\.0%[^<]*</b>[^<]*held-out solid", render_report(result))


def test_longest_tokens_exclude_whitespace(trained, corpus_file):
    vocabulary = run_evaluation(trained(), create_file_dataset(corpus_file)).vocabulary[0]
    assert len(vocabulary.longest) == 10 and all(token.strip() for token in vocabulary.longest)


def test_progress_is_plain_in_logs_and_disabled_by_false(repository, cli, configure, capsys):
    run = cli("train", "--data", repository, "--set", "training.vocab_size=600", "--offline")
    assert "334 merges\n" in run.err and not set("\r|%") & set(run.err)
    assert " documents" in run.out.splitlines()[0] and " rows" not in run.out
    train_tokenizer(configure(vocab_size=300), progress=False)
    assert "merges" not in capsys.readouterr().err
    with pytest.raises(InputError, match=r"progress.*True"):
        train_tokenizer(configure(), progress=True)


def test_report_next_step_names_impact_and_poor_cursor_value_is_not_best(tmp_path):
    suite = Suite(
        datasets=[DatasetConfig(sample="code")],
        baselines=[str(save_run_directory(tmp_path / "b", build_tiny_tokenizer()))],
    )
    result = codetok.evaluate(
        build_tiny_tokenizer(special=["<|endoftext|>"]), suite, hub=OFFLINE_HUB
    )
    step = render_report(result).partition('id="next"')[2].partition("</p>")[0]
    assert get_diagnostic(result.verdict, "missing_fim_token").harm in html.unescape(step)
    assert "codetok extend TOKENIZER --fim" in step
    for fim, low, high in zip(result.fim, (0.02, 0.8), (0.9, 1.0), strict=True):
        fim.cursor_at_line_start = low
        fim.cursor_after_indent = high
    best_labels = {
        row.label for row in EvaluationSummary(result).build_cursor_rows() if row.cells[0].is_best
    }
    assert best_labels == {LINE_CURSORS["cursor_at_line_start"]}


@pytest.mark.parametrize("count", [300, 900])
def test_suggested_holdout_fraction_resolves_small_holdout(count, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [f"x = {number}\n" for number in range(count)])

    def get_suggested_fix(*overrides):
        config = load_config(data=data, out=tmp_path / "t", overrides=overrides)
        directory = train_tokenizer(config, hub=OFFLINE_HUB).folder
        suite = Suite(datasets=[DatasetConfig(heldout=True)], baselines=[])
        diagnostics = codetok.evaluate(directory, suite, hub=OFFLINE_HUB).verdict.findings
        return next((entry.fix for entry in diagnostics if entry.code == "small_holdout"), None)

    if count == 300:
        assert "--data OTHER_CODE" in get_suggested_fix() and "holdout" not in get_suggested_fix()
    else:
        assert get_suggested_fix(re.search(r"--set (\S+)`", get_suggested_fix())[1]) is None


def test_overlap_detects_corpus_subset_and_ignores_few_shared_documents(tmp_path):
    texts = [f"x = {number}\n" * 40 for number in range(3000)]
    data = write_jsonl(tmp_path / "a.jsonl", texts[:2000])
    config = load_config(data=data, out=tmp_path / "t", overrides=["dataset.holdout=0.05"])
    directory = train_tokenizer(config, hub=OFFLINE_HUB).folder
    held_out = [json.loads(row)["text"] for row in (directory / "heldout.jsonl").open()]
    part = write_jsonl(tmp_path / "part.jsonl", texts[:300])
    other = write_jsonl(tmp_path / "other.jsonl", [*texts[2000:2100], *held_out[:2]])
    result = codetok.evaluate(directory, data=[part, other], baselines=[], hub=OFFLINE_HUB)
    assert [dataset.was_trained_on for dataset in result.datasets] == [True, False]


def test_eval_output_ends_with_conclusion_and_next_step(trained_directory, cli, tmp_path):
    lines = cli(
        "eval", trained_directory, "--offline", "--baseline", "none", "--out", "r"
    ).out.splitlines()
    result = json.loads((tmp_path / "r/eval.json").read_text())
    conclusion = result["verdict"]
    assert lines[-5:-1] == [conclusion["headline"], *conclusion["detail"].splitlines()]
    assert f"{result['compression'][0]['bytes_per_token']:.2f}" in lines[-5]
    assert "held-out code" in lines[-5] and str(result["datasets"][0]["documents"]) in lines[-3]
    [impact] = [
        entry["harm"] for entry in conclusion["findings"] if entry["code"] == "split_keywords"
    ]
    assert "[split-keywords]" in lines[-1] and lines[-1].endswith(conclusion["next_step"])
    assert [line for line in lines if impact in line] == lines[-1:]


@pytest.mark.parametrize(
    ("extension", "line", "level"),
    [
        ("js", "if (a{n} > 1) {{ send(a{n}); }}\n", "note"),
        ("rb", "total = price({n}) if ready\n", "note"),
        ("py", "total = price({n}) if ready else 0\n", "warning"),
    ],
)
def test_split_keywords_is_warning_only_for_python(extension, line, level, tmp_path):
    names = {f"f{n}.{extension}": line.format(n=n) * 20 for n in range(100)}
    directory = train_from_overrides(
        make_tree(tmp_path / "repo", names), tmp_path / "t", "training.vocab_size=300"
    )
    diagnostics = codetok.evaluate(directory, baselines=[], hub=OFFLINE_HUB).verdict.findings
    assert [entry.level for entry in diagnostics if entry.code == "split_keywords"] == [level]


@pytest.mark.slow
@pytest.mark.parametrize(("extension", "kind"), [("hs", "code"), ("sql", "code"), ("md", "text")])
def test_language_without_lexer_is_still_measured_as_code(extension, kind, tmp_path):
    names = {f"f{n}.{extension}": f"select price{n}\n  from stock\n" * 20 for n in range(100)}
    repo = make_tree(tmp_path / "repo", names)
    directory = train_from_overrides(repo, tmp_path / "t", "training.vocab_size=280")
    held_out = codetok.evaluate(directory, baselines=[], hub=OFFLINE_HUB)
    explicit = codetok.evaluate(directory, data=[repo], baselines=[], hub=OFFLINE_HUB)
    for result in (held_out, explicit):
        assert result.datasets[0].kind == kind
        assert (result.fim[0].datasets == [result.datasets[0].name]) == (kind == "code")
    config = load_config(data=repo, out=tmp_path / "s", overrides=["dataset.holdout=0.2"])
    (series,) = codetok.sweep_tokenizers(config, [272, 280], hub=OFFLINE_HUB).series
    assert bool(series.points[0].cursors) == (kind == "code")
