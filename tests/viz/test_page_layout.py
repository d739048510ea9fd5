"""Layout, contrast and navigation of the HTML pages in Chromium."""

import io
import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from codetok import Hub, evaluate, save_evaluation, sweep_tokenizers
from codetok.viz.vocabulary import search_vocabulary
from tests.support.browser import has_horizontal_overflow, open_page, paste_from_clipboard
from tests.support.corpora import write_jsonl
from tests.support.environment import require_library
from tests.support.tiny import build_tiny_tokenizer, save_run_directory

pytestmark = pytest.mark.slow

# Each cell's text must fit inside the cell and its scroll container, and numbers must not wrap.
FIND_CLIPPED_CELLS = """cells => cells.filter(cell => {
    if (!cell.checkVisibility()) return false;
    const range = document.createRange();
    range.selectNodeContents(cell);
    const text = range.getBoundingClientRect(), box = cell.getBoundingClientRect();
    const card = cell.closest(".scroll").getBoundingClientRect();
    const isSplit = /^[\\d,.%]+$/.test(cell.textContent) && range.getClientRects().length > 1;
    return isSplit || text.left < box.left - 1 || text.right > Math.min(box.right, card.right) + 1;
}).map(cell => cell.textContent)"""
GET_FIRST_WORD_LEFT = """cell => {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    while (!texts.nextNode().data.trim());
    const range = document.createRange();
    range.selectNodeContents(texts.currentNode);
    return range.getClientRects()[0].left;
}"""


@pytest.fixture(scope="module")
def pages(trained, configure, corpus_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    prose = write_jsonl(root / "prose.jsonl", ["zq zq zq"] * 3)
    baselines = [
        trained("gpt2"),
        trained("starcoder"),
        save_run_directory(root / "Rival", build_tiny_tokenizer("z|q", " |zq")),
    ]
    result = evaluate(
        trained(),
        data=[corpus_file, prose],
        baselines=list(map(str, baselines)),
        hub=Hub(offline=True),
    )
    sweep = sweep_tokenizers(configure(), [500, 1000], width=512, depth=4)
    return result, save_evaluation(result, root)[1], sweep.folder / "sweep.html"


@pytest.mark.parametrize("width", [320, 360, 390])
def test_table_cells_are_not_clipped_on_a_phone(browser, pages, width):
    for path in pages[1:]:
        with open_page(browser, path, width=width) as page:
            page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
            assert page.locator("td").count() > 10 and not has_horizontal_overflow(page)
            assert page.locator("td").evaluate_all(FIND_CLIPPED_CELLS) == []


def test_summary_chart_attributes_a_regression_to_the_evaluated_tokenizer(browser, pages):
    result, path, _ = pages
    token_overhead = result.verdict.standings[1].best.nsl - 1
    with open_page(browser, path) as page:
        row = page.locator(".hero .row-chart li").nth(1)
        dataset, baseline, difference = row.inner_text().split("\n")
        assert (dataset, difference) == (
            "prose.jsonl",
            f"{token_overhead:.0%} more",
        ) and "Rival" in baseline
        assert row.get_attribute("class") == "series-0"
        for selector in (".answer h2", ".answer .note", "#next"):
            expect(page.locator(selector).first).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(("width", "baseline_count"), [(360, 0), (390, 0), (390, 2), (1280, 2)])
@pytest.mark.parametrize("indent_unit", ["    ", "\t"], ids=["spaces", "tabs"])
def test_indent_offset_increases_with_depth(
    open_visualiser, tokenizer, width, baseline_count, indent_unit
):
    text = "".join(f"{indent_unit * depth}if self.something_long:\n" for depth in range(16))
    with open_visualiser(
        text, compare=[build_tiny_tokenizer()] * baseline_count, width=width
    ) as page:
        for column in range(1, baseline_count + 2):
            cells = page.locator(f".cell:nth-child({column})").all()
            left_offsets = [cell.evaluate(GET_FIRST_WORD_LEFT) for cell in cells]
            assert len(left_offsets) == 16 and all(b > a for a, b in pairwise(left_offsets)), (
                left_offsets
            )


def compute_contrast_ratio(first_pixel, second_pixel):
    """Return the WCAG contrast ratio of two pixels."""

    def compute_luminance(pixel):
        channels = (value / 255 for value in pixel[:3])
        linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels]
        return sum(w * x for w, x in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    low, high = sorted(map(compute_luminance, (first_pixel, second_pixel)))
    return (high + 0.05) / (low + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_high_contrast_markers_contrast_with_both_adjacent_colours(open_visualiser, scheme):
    def read_pixels(token, *offsets_from_bottom):
        box = token.bounding_box()
        screenshot = require_library("PIL.Image").open(io.BytesIO(page.screenshot())).convert("RGB")
        middle = box["x"] + box["width"] / 2
        bottom = box["y"] + box["height"]
        return [
            screenshot.getpixel((middle, bottom + offset + 0.5)) for offset in offsets_from_bottom
        ]

    with open_visualiser(
        "aaaa", build_tiny_tokenizer("a|a"), [build_tiny_tokenizer()], color_scheme=scheme
    ) as page:
        page.click("[data-switch=high-contrast]")
        tokens = page.locator(".cell:first-child .token.differs").all()
        assert len(tokens) == 2
        for token in tokens:
            above, underline, below = read_pixels(token, -4, -1, 1)
            assert (
                min(
                    compute_contrast_ratio(underline, above),
                    compute_contrast_ratio(underline, below),
                )
                >= 3
            )
        page.click("[data-switch=show-differences]")
        for token in tokens:
            token.click()
            inside, outline, outside = read_pixels(token, -2, 1, 3)
            assert (
                min(
                    compute_contrast_ratio(outline, inside),
                    compute_contrast_ratio(outline, outside),
                )
                >= 3
            )


def test_undoing_a_paste_restores_the_line_ending(open_visualiser, tokenizer):
    text = "if x:\n    y()\n" * 3 + "z()"  # Chromium can't redo over a final line break.
    with open_visualiser(text) as page:
        page.focus("#text")
        page.keyboard.press("Control+A")
        paste_from_clipboard(page, "a\r\nb\r\n")
        expect(page.locator("#line-ends")).to_have_value("CRLF")
        page.keyboard.press("Control+Z")
        expect(page.locator("#line-ends")).to_have_value("LF")
        expect(page.locator(".token-count")).to_have_text(str(len(tokenizer.encode(text))))
        page.keyboard.press("Control+Y")
        expect(page.locator("#line-ends")).to_have_value("CRLF")


def test_arrow_key_after_page_down_keeps_the_scroll_position(open_visualiser):
    with open_visualiser("x = 1\n" * 400, reduced_motion="reduce") as page:
        page.locator(".token").first.click()
        page.keyboard.press("PageDown")
        page.wait_for_function("document.getElementById('map').scrollTop > 400")
        page.keyboard.press("ArrowDown")
        assert page.evaluate("document.getElementById('map').scrollTop") > 400
        expect(page.locator(".highlighted")).to_be_in_viewport()


def test_decoded_chips_are_selectable_by_keyboard_and_click(open_visualiser):
    with open_visualiser("") as page:
        page.fill("#ids", "300 301 302")
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#inspected dd").first).to_have_text("301")
        page.locator("#decoded-tokens .token").last.click()
        page.locator("#decoded-tokens .token").first.hover()
        page.locator("h1").hover()
        expect(page.locator("#inspected dd").first).to_have_text("302")


def test_search_accepts_whitespace_symbols(open_visualiser, tokenizer):
    id_ = tokenizer.vocab["Ġself"]
    assert search_vocabulary(tokenizer, "·self")[0] == id_
    with open_visualiser("") as page:
        page.fill("#query", "·self")
        expect(page.locator("#results .number").first).to_have_text(re.compile(f"^{id_}$"))
