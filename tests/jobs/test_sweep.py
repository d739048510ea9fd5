import json
import re

import pytest
from msgspec.structs import replace

from codetok import evaluate, train_tokenizer
from codetok.engine.runner import JobRunner
from codetok.eval.metrics.fim import CURSORS
from codetok.eval.metrics.rare import MAX_RARE_FRACTION
from codetok.eval.suite import DatasetConfig, Suite
from codetok.eval.sweep.recommendation import (
    iter_recommendations,
    iter_sweep_warnings,
    set_recommendation,
)
from codetok.eval.sweep.result import (
    COST_MODEL_NOTES,
    ModelShape,
    Sweep,
    SweepPoint,
    SweepSeries,
    add_costs,
)
from codetok.jobs.sweep import sweep_tokenizers
from codetok.train import learn
from tests.support.browser import has_horizontal_overflow, launch_chromium, open_page
from tests.support.corpora import write_jsonl
from tests.support.pages import ATTACK

SIZES = [266, 700, 1500, 4000]


@pytest.fixture(scope="module")
def sweep(configure):
    return sweep_tokenizers(configure(), SIZES, width=64, depth=2)


@pytest.fixture
def two_sources(corpus, tmp_path):
    prose = [f"Über {n} Brücken müssen größere Züge fahren. " * 30 for n in range(200)]
    path = write_jsonl(tmp_path / "prose.jsonl", prose)
    return [
        {"name": "code", "path": str(corpus), "holdout": 0.1},
        {"name": ATTACK.replace("/", ""), "path": str(path), "holdout": 0.1},
    ]


def assert_same_files(directory, run):
    for name in ("tokenizer.json", "tokenizer_config.json", "heldout.jsonl"):
        assert (directory / name).read_bytes() == (run.folder / name).read_bytes()


@pytest.mark.slow
def test_each_sweep_size_matches_separate_run(sweep, configure):
    for size, point in zip(SIZES, sweep.series[0].points, strict=True):
        assert_same_files(point.folder, train_tokenizer(configure(vocab_size=size)))
        assert json.loads((point.folder / "manifest.json").read_text())["made_by"] == "sweep"


def assert_metrics_match_eval(point):
    result = evaluate(
        point.folder, Suite(datasets=(DatasetConfig(heldout=True),), baselines=(), seed=0)
    )
    assert point.bytes_per_token == pytest.approx(result.compression[0].bytes_per_token)
    assert point.bits_per_byte == pytest.approx(result.prediction[0].bits_per_byte)
    assert point.rare_share == pytest.approx(result.vocabulary[0].rare.share)
    assert point.cursors == {key: getattr(result.fim[0], key) for key in CURSORS}


def test_sweep_metrics_match_full_evaluation(sweep):
    for point in sweep.series[0].points[1:3]:
        assert point.rare_share > 0
        assert_metrics_match_eval(point)


@pytest.mark.slow
def test_superword_sizes_share_first_stage_and_match_separate_runs(configure, monkeypatch):
    calls, learn_merges = [], learn.learn_merges
    monkeypatch.setattr(
        learn, "learn_merges", lambda *arguments: calls.append(1) or learn_merges(*arguments)
    )
    points = sweep_tokenizers(configure(superwords=200), [900, 1400]).series[0].points
    assert len(calls) == 1
    for point in points:
        separate_run = train_tokenizer(configure(vocab_size=point.vocab_size, superwords=200))
        assert_same_files(point.folder, separate_run)
    assert_metrics_match_eval(points[0])


@pytest.mark.slow
def test_pretokenizers_and_mixtures_match_separate_runs(configure, two_sources, tmp_path):
    options = {"splitters": ["qwen2", "GPT2"], "mixtures": [[9, 1], [1, 9]], "width": 8, "depth": 1}
    result = sweep_tokenizers(configure(two_sources), [300, 600], **options)
    assert [(s.splitter, s.weights) for s in result.series] == [
        (pretokenizer_name, weights)
        for pretokenizer_name in ("qwen2", "gpt2")
        for weights in ([9, 1], [1, 9])
    ]
    weighted = [source | {"weight": w} for source, w in zip(two_sources, (1, 9), strict=True)]
    separate_run = train_tokenizer(configure(weighted, vocab_size=600, splitter="gpt2"))
    assert_same_files(result.series[3].points[1].folder, separate_run)
    code_compression = [
        series.points[0].bytes_per_token_by_source["code"] for series in result.series
    ]
    assert code_compression[0] > code_compression[1]
    with (
        launch_chromium() as browser,
        open_page(browser, result.folder / "sweep.html", width=390) as page,
    ):
        assert page.locator(".line-chart").count() == 4 and page.locator(".badge").count() == 1
        assert f"{code_compression[0]:.3f}" in page.locator("tbody tr").first.inner_text()
        assert not page.locator("img").count() and not has_horizontal_overflow(page)


@pytest.fixture(scope="module")
def exhausted(configure):
    """A sweep for a large model, on a corpus too small for the largest vocabulary sizes."""
    return sweep_tokenizers(configure(), [500, 1000, 8000, 32_768, 65_536], width=4096, depth=32)


@pytest.mark.slow
def test_sweep_warns_about_exhausted_corpus_and_rare_tokens(exhausted, configure):
    [recommendation] = iter_recommendations(exhausted)
    size_warning, holdout_warning = iter_sweep_warnings(exhausted)
    last = exhausted.series[0].points[-1]
    assert (
        "qwen2" in recommendation
        and "1,000" in recommendation
        and f"{MAX_RARE_FRACTION:.0%}" in recommendation
    )
    assert f"{last.vocab_size:,}" in size_warning and "65,536" in size_warning
    assert "dataset.holdout" in holdout_warning
    _, rare_warning, _ = iter_sweep_warnings(
        replace(exhausted, model=None, recommended_folder=None)
    )
    assert f"{last.rare_share:.0%}" in rare_warning and "1,000" in rare_warning
    small = sweep_tokenizers(configure(), [500, 1000], width=8, depth=1)
    assert small.series[0].recommended_size == 500 and "smaller" in next(
        iter_recommendations(small)
    )
    assert list(iter_sweep_warnings(small)) == [holdout_warning]


@pytest.mark.slow
def test_sweep_page_explains_and_highlights_recommendation(exhausted):
    size = f"{exhausted.series[0].recommended_size:,}"
    with (
        launch_chromium() as browser,
        open_page(browser, exhausted.folder / "sweep.html", width=390) as page,
    ):
        text = page.locator("main").inner_text()
        assert page.locator(".advice").inner_text() == next(iter_recommendations(exhausted))
        assert (
            "code.jsonl" in text
            and "qwen2-1000" in text
            and next(iter_sweep_warnings(exhausted)) in text
        )
        assert "e+0" not in text and str(exhausted.folder.parents[1]) not in text
        assert page.locator("#cursors thead .number").count() == 3
        for chart in page.locator(".line-chart").all():
            assert chart.locator(".ringed").get_attribute("title").endswith(size)


def test_recommendation_follows_cost_model():
    common_fields = {"folder": None, "bytes_per_token_by_source": {}, "bits_per_byte": None}
    points = [
        SweepPoint(
            vocab_size=size, bytes_per_token=rate, rare_share=0, rare_below=10, **common_fields
        )
        for size, rate in {1000: 2.0, 2000: 4.0, 3000: 4.35, 9000: 5.0}.items()
    ]
    # 12 × 10 × 100² is 1,200,000, so a token costs 2.6, 2.8, 3.0 and 4.2 million FLOPs.
    series = SweepSeries(label="", splitter="", weights=None, points=points)
    sweep = Sweep(folder=None, series=[series], model=ModelShape(width=100, depth=10))

    def compute_recommended_size():
        add_costs(points, sweep.model)
        set_recommendation(sweep)
        return series.recommended_size

    assert compute_recommended_size() == 3000
    assert [round(p.flops_per_byte) for p in points] == [1_300_000, 700_000, 689_655, 840_000]
    assert points[1].embedding_parameters == 200_000
    points[2].bytes_per_token = 4.3  # still the cheapest, but by under 1%
    assert compute_recommended_size() == 2000
    points[1].rare_share = points[2].rare_share = points[3].rare_share = 0.2
    assert compute_recommended_size() == 1000


def test_sweep_reuses_counts_and_preserves_trained_tokenizer(cli, corpus, tmp_path, monkeypatch):
    common_flags = ("--offline", "--data", corpus, "--set", "dataset.holdout=0.1")
    assert cli("train", *common_flags, "--set", "training.vocab_size=500").status == 0
    before = (tmp_path / "artefacts/tokenizer.json").read_bytes()
    monkeypatch.setattr(JobRunner, "run", None)  # Reading the corpus again would raise TypeError.
    run = cli("sweep", *common_flags, "--sizes", "400, 1_000", "--width", 512, "--depth", 8)
    assert run.status == 0
    assert all(line in run.out for line in COST_MODEL_NOTES) and "larger" in run.out
    [series] = json.loads((tmp_path / "artefacts/sweep/sweep.json").read_text())["series"]
    assert series["recommended_size"] == 1000
    # Each size has a row in the metrics table and in the cursor table.
    assert len(re.findall(r"^ *qwen2 +1,000 ", run.out, re.MULTILINE)) == 2
    assert (tmp_path / "artefacts/tokenizer.json").read_bytes() == before
    printed = json.loads(cli("sweep", *common_flags, "--sizes", "400", "--json").out)
    assert printed == json.loads((tmp_path / "artefacts/sweep/sweep.json").read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sizes", "100"], r"\b266\b"),
        (["--sizes", "8k"], "--sizes 8192"),
        (["--sizes", ","], r"\b0\b.*\b200\b|\b200\b.*\b0\b"),
        (["--splitters", "qwen"], "qwen2"),
        (["--splitters", "gpt2", "--set", "training.superwords=5"], "superwords.*qwen2"),
        (["--width", "512"], "--depth"),
        (["--mixture", "1,2,3"], r"\b3 weights.*\b2 sources"),
        (["--mixture", "1,0"], "weight"),
        (["--mixture", "1,-2"], "weight"),
        (["--mixture", "1,nan"], "weight"),
        (["--set", "dataset.0.holdout=0", "--set", "dataset.1.holdout=0"], "dataset.holdout"),
        (["--set", "training.engine=reference"], "training.engine"),
    ],
)
def test_sweep_rejects_invalid_input_before_any_work(cli, two_sources, tmp_path, flags, message):
    (tmp_path / "config.yaml").write_text(json.dumps({"dataset": two_sources}))
    run = cli("sweep", "--offline", *flags)
    assert run.status == 2 and re.search(message, run.err)
    assert not (tmp_path / "artefacts").exists()
