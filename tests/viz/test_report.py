"""Check report.html and its charts in a browser."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import Evaluation, Hub
from codetok.common.pretokenizers import SUPERBPE
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.result import OWN_LABEL
from codetok.eval.suite import DatasetConfig, Suite
from codetok.jobs.evaluate import evaluate
from codetok.reports.charts import ChartLine, compute_round_ticks, render_line_chart
from codetok.reports.evaluation import save_evaluation
from tests.support.browser import has_horizontal_overflow, open_page
from tests.support.corpora import write_jsonl
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Evaluate a mixture with superwords, with markup in every user-controlled string."""
    root = tmp_path_factory.mktemp("report")
    merges = [f"{MARKUP[:size]}|{MARKUP[size]}" for size in range(1, len(MARKUP))]
    tokenizer = build_tiny_tokenizer(
        " | ", *merges, "x| ", pretokenizer=SUPERBPE, normalizer="nfkc"
    )
    tokenizer_directory = save_run_directory(
        root / "<img src=a>",
        tokenizer,
        held_out={"<img src=b>": ["x = 1  # ²<img>\n", "if x:\n    y()\n"], "prose": ["A.", "B."]},
        counts={"x": 5},
        sources=[
            {"name": "<img src=b>", "weight": 3, "share": 0.7},
            {"name": "prose", "weight": 1},
        ],
        superwords=1,
    )
    languages = write_jsonl(root / "languages.jsonl", [{"en": "a", MARKUP: "bb"}])
    datasets = [
        DatasetConfig(heldout=True),
        DatasetConfig(sample="chat", name=MARKUP),
        DatasetConfig(path=str(languages), kind="parallel"),
        DatasetConfig(hf_path="nobody/nothing", kind="preference", name="<img src=c>"),
    ]
    baselines = [str(save_run_directory(root / "<img src=d>", build_tiny_tokenizer()))]
    suite = Suite(name=MARKUP, datasets=datasets, baselines=baselines, thresholds={"max_nsl": 2})
    evaluation = evaluate(tokenizer_directory, suite, hub=Hub(offline=True))
    return evaluation, *save_evaluation(evaluation, root / "out")


def test_eval_json_round_trips_evaluation(report):
    evaluation, json_path, _ = report
    assert msgspec.json.decode(json_path.read_bytes(), type=Evaluation) == evaluation


@pytest.mark.slow
def test_report_starts_with_headline_and_shows_every_section(browser, report):
    evaluation, _, path = report
    with open_page(browser, path) as page:
        assert page.locator("h2").first.inner_text() == evaluation.verdict.headline
        assert "NFKC" in page.locator("#verdict [data-code=lossy]").inner_text()
        assert page.locator("[data-code=lossy] code").inner_text().endswith("normalizer=null")
        assert "offline" in page.locator("#verdict").inner_text()
        assert SUPERWORDS_CAVEAT in page.locator("#superwords").inner_text()
        mixture = page.locator("#mixture tbody tr").first.inner_text().split("\t")
        assert mixture[1:3] == ["75.0%", "70.0%"]
        assert f"{evaluation.lengths[0].mean:,.1f}" in page.locator("#lengths").inner_text()
        for link in page.locator("nav a").all():
            assert page.locator(link.get_attribute("href")).count() == 1
        rendered_tokens = page.locator(".maps .tokens").first.locator(".token").all_text_contents()
        assert rendered_tokens == evaluation.probes[0].tokens["4 spaces"]


def test_bar_widths_are_proportional_to_values(browser, report):
    evaluation, _, path = report
    rates = [
        r.bytes_per_token for r in evaluation.compression if r.dataset == evaluation.verdict.dataset
    ]
    with open_page(browser, path) as page:
        widths = [
            bar.bounding_box()["width"] for bar in page.locator("#compression .bar").all()[:3]
        ]
    assert len(set(rates)) == 3
    assert [w / widths[0] for w in widths] == pytest.approx([r / rates[0] for r in rates], abs=0.01)


def test_report_escapes_user_text(browser, report):
    with open_page(browser, report[2]) as page:
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
        for section in ("#compression", "#vocabulary", "#languages", "#data"):
            assert MARKUP in page.locator(section).text_content()
        text = page.locator("body").text_content()
        assert all(f"<img src={letter}>" in text for letter in "abcd")
        assert "<img'" in page.locator("[data-code=lossy]").text_content()


@pytest.mark.slow
@pytest.mark.parametrize("width", [360, 800])
def test_report_has_no_overflow_in_narrow_viewport(browser, report, width):
    with open_page(browser, report[2], width=width, color_scheme="dark") as page:
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert not has_horizontal_overflow(page)


def test_line_chart_scales_point_coordinates():
    lines = [ChartLine("<b>", [(1000, 0), (100_000, 10), (10_000, 4)])]
    assert 'points="0.00,100.00 50.00,60.00 100.00,0.00"' in render_line_chart(
        lines, x_label="x", y_label="y", log_x=True
    )
    chart = render_line_chart(lines, x_label="<i>", y_label="y")
    assert 'points="0.00,100.00 9.09,60.00 100.00,0.00"' in chart
    assert "<b>" not in chart and "<i>" not in chart
    assert "50.00," in render_line_chart([ChartLine("one", [(5, 5)])], x_label="x", y_label="y")


@given(st.integers(-(10**6), 10**6), st.integers(0, 10**6), st.sampled_from([1, 1000]))
def test_round_ticks_are_bounded_and_span_data(low, span, scale):
    ticks = compute_round_ticks(low / scale, (low + span) / scale)
    assert ticks[0] <= low / scale <= (low + span) / scale <= ticks[-1]
    assert 2 <= len(set(ticks)) <= 7


@pytest.fixture(scope="module")
def many_baselines_report(tmp_path_factory):
    """Evaluate seven baselines that differ by name suffix, two languages and a very long token."""
    root = tmp_path_factory.mktemp("crowded")
    tokenizer_directory = save_run_directory(
        root / "artefacts", build_tiny_tokenizer(*(f"{'=' * 2**n}|{'=' * 2**n}" for n in range(7)))
    )
    names = [f"a-long-name-for-a-tokenizer-that-differs-at-its-end-{n}" for n in range(7)]
    rows = [{"text": "if x:\n    y()\n", "path": "a.py"}, {"text": "int x;\n", "path": "a.c"}]
    data = [write_jsonl(root / name, rows) for name in ("a.jsonl", "b.jsonl")]
    baselines = [str(save_run_directory(root / name, build_tiny_tokenizer())) for name in names]
    evaluation = evaluate(
        tokenizer_directory, data=data, baselines=baselines, hub=Hub(offline=True)
    )
    return names, save_evaluation(evaluation, root / "out")[1]


@pytest.mark.slow
def test_report_shows_full_name_and_unique_letter_per_tokenizer(browser, many_baselines_report):
    names, path = many_baselines_report
    with open_page(browser, path) as page:
        for selector in ("#compression .row-chart", ".legend", ".compared thead"):
            keys = (
                page.locator(selector)
                .first.locator(".key")
                .evaluate_all(
                    """keys => keys.map(key => {
                    const mark = getComputedStyle(key, "::before");
                    return [key.innerText.trim(), mark.content, mark.borderColor];
                })"""
                )
            )
            labels, letters, colours = zip(*keys, strict=True)
            assert labels == (OWN_LABEL, *names) and len(set(letters)) == 8
            assert colours.count(colours[0]) == 1
        assert page.locator(".plot .lettered").count() == 8
        assert names[-1] in page.locator(".tiles .others").first.inner_text()
        assert str(path.parents[1]) not in page.locator("#data").inner_text()


def test_report_clips_no_text_in_mobile_viewport(browser, many_baselines_report):
    with open_page(browser, many_baselines_report[1], width=390) as page:
        assert "=" * 128 in page.locator(".chips li").all_text_contents()
        count_clipped = "all => all.filter(node => node.scrollWidth > node.clientWidth + 1).length"
        assert page.locator(".chips li, .label, .tiles .card").evaluate_all(count_clipped) == 0
        assert not has_horizontal_overflow(page)


def test_report_lists_every_dataset_language_and_cursor_position(browser, many_baselines_report):
    with open_page(browser, many_baselines_report[1]) as page:
        title = page.locator("h1").inner_text()
        assert "tokenizer" in title.lower() and "artefacts" not in title
        labels = page.locator(".hero .label").all_inner_texts()
        assert [label.split("\n")[0] for label in labels] == ["a.jsonl", "b.jsonl"]
        assert "NSL" not in page.locator("#verdict").inner_text()
        assert page.locator("#cursors tbody tr").count() == 3
        languages = page.locator(".by-language").first.locator("tbody th").all_inner_texts()
        assert languages == ["Python 14 B, 1 document", "C 7 B, 1 document"]


def test_notebook_summary_escapes_user_text(browser, report, tmp_path):
    evaluation = report[0]
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{evaluation._repr_html_()}")
    with open_page(browser, tmp_path / "cell.html") as page:
        assert page.locator("h3").inner_text() == evaluation.verdict.headline
        assert not page.locator("img, script").count()
        table = page.locator("table").inner_text()
        assert MARKUP in table and f"{evaluation.compression[0].bytes_per_token:.2f}" in table
        assert "NFKC" in page.locator("ul").inner_text()
