"""Interaction with the page: small screens, keyboard, touch, pasting and comparisons."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from codetok import LoadedTokenizer
from tests.support.browser import has_horizontal_overflow, paste_from_clipboard
from tests.support.corpora import read_stdlib_documents
from tests.support.pages import (
    PRINTED_IDS,
    build_boundary_sensitive_tokenizer,
    get_detail,
    get_displayed_ids,
)
from tests.support.tiny import build_tiny_tokenizer

pytestmark = pytest.mark.slow

WAIT_FOR_PAINT = (
    "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
)
IS_ON_TOP = """node => {
    const { x, y, width, height } = node.getBoundingClientRect();
    const getElementAt = (y) => document.elementFromPoint(x + width / 2, y);
    return [y + 2, y + height - 2].every((y) => node.contains(getElementAt(y)));
}"""


def build_word_tokenizer(word, name="built"):
    """Build a tokenizer that merges `word` one letter at a time."""
    merges = [f"{word[:size]}|{word[size]}" for size in range(1, len(word))]
    return LoadedTokenizer(name, build_tiny_tokenizer(*merges).backend.to_str())


def get_styles(locator, name):
    return locator.evaluate_all("(all, name) => all.map(n => getComputedStyle(n)[name])", name)


def get_left_offset(locator):
    return locator.bounding_box()["x"]


@pytest.mark.parametrize("key", ["Tab", "Enter"])
def test_keyboard_reaches_every_merge_in_a_short_viewport(open_visualiser, tokenizer, key):
    word = "abcdefghijklmnopqrstuvwxyz"
    with open_visualiser(
        word, build_word_tokenizer(word), [tokenizer] * 2, width=1366, height=650
    ) as page:
        page.focus("[data-switch=high-contrast]")
        page.keyboard.press("Tab")
        page.keyboard.press(key)
        expect(page.locator("#inspector")).to_be_focused()
        page.keyboard.press("End")
        expect(page.locator(".merges li").nth(24)).to_be_in_viewport(ratio=0.9)
        page.keyboard.press("Escape")
        expect(page.locator("#map")).to_be_focused()
        expect(page.locator("#inspected dd").nth(2)).to_have_text(word)
        page.locator("#results button").first.press("Enter")
        expect(page.locator("#inspector")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.locator("#results button").first).to_be_focused()


def test_inspector_tracks_hover_and_clears_when_its_token_is_removed(open_visualiser):
    with open_visualiser("def") as page:
        token, token_string = page.locator("#map .token"), page.locator("#inspected dd").nth(2)
        token.hover()
        page.locator("#results button").first.hover()
        expect(token_string).to_have_text("<|endoftext|>")
        assert get_styles(token, "outlineStyle") == ["none"]
        token.hover()
        expect(token_string).to_have_text("def")
        assert get_styles(token, "outlineStyle") == ["solid"]
        page.fill("#ids", "300")
        for selector, input_selector in [
            ("#map .token", "#text"),
            ("#results button", "#query"),
            ("#decoded-tokens .token", "#ids"),
        ]:
            page.locator(selector).first.hover()
            page.mouse.move(0, 0)
            expect(token_string).to_have_count(1)
            page.fill(input_selector, "1")
            expect(token_string).to_have_count(0)


def test_controls_match_the_page_after_back_navigation(open_visualiser, tokenizer):
    with open_visualiser("x", compare=[build_boundary_sensitive_tokenizer()]) as page:
        get_selected_indices = "selects => selects.map(select => select.selectedIndex)"
        for select in page.locator("select").all():
            select.focus()
            page.keyboard.press("ArrowDown")
        assert page.eval_on_selector_all("select", get_selected_indices) == [1] * 4
        page.goto("about:blank")
        page.go_back()
        page.evaluate(WAIT_FOR_PAINT)
        expect(page.locator("#result-count")).to_have_text(f"{tokenizer.vocab_size:,} tokens")
        assert page.eval_on_selector_all("select", get_selected_indices) == [0] * 4


def test_line_endings_are_preserved_by_editing_and_pasting(open_visualiser, tokenizer):
    text = "\ufeffif a:\r\n    b()\r\n"
    with open_visualiser(text) as page:
        assert get_displayed_ids(page) == tokenizer.encode(text)
        expect(page.locator("#counts .bad")).to_have_count(0)
        page.locator("#text").press("Control+End")
        page.keyboard.type("c\n")
        assert get_displayed_ids(page) == tokenizer.encode(text + "c\r\n")
        for pasted in ("x\ny\n", "x\r\ny\r\n"):
            page.keyboard.press("Control+A")
            paste_from_clipboard(page, pasted)
            assert get_displayed_ids(page) == tokenizer.encode(pasted)
        expect(page.locator("#line-end-notice")).to_be_hidden()
        paste_from_clipboard(page, "z\n")
        assert get_displayed_ids(page) == tokenizer.encode("x\r\ny\r\nz\r\n")
        expect(page.locator("#line-end-notice")).to_contain_text(re.compile(r"1 LF\D+2 CRLF"))
        page.select_option("#line-ends", "LF")
        assert get_displayed_ids(page) == tokenizer.encode("x\ny\nz\n")


def test_mixed_line_endings_are_preserved_until_an_edit_shows_a_notice(open_visualiser, tokenizer):
    with open_visualiser("a\nb\nc\r\nd\r") as page:
        assert get_displayed_ids(page) == tokenizer.encode("a\nb\nc\r\nd\r")
        expect(page.locator("#line-end-notice")).to_be_hidden()
        page.locator("#text").press("x")
        expect(page.locator("#line-end-notice")).to_contain_text(
            re.compile(r"2 LF\D+1 CRLF\D+1 CR\b")
        )


@pytest.mark.parametrize(("width", "height"), [(390, 844), (844, 390)])
def test_inspector_does_not_cover_the_token_on_a_phone(open_visualiser, width, height):
    word = "abcdefghijklmnopqrstuvwxyz"
    options = {"width": width, "height": height, "has_touch": True, "is_mobile": True}
    with open_visualiser(f"{word}\n" * 60, build_word_tokenizer(word), **options) as page:
        inspector, tokens = page.locator("#inspector"), page.locator("#map .token")
        tokens.nth(16).evaluate("token => token.scrollIntoView({ block: 'end' })")
        box = tokens.nth(16).bounding_box()
        page.touchscreen.tap(box["x"] + 20, box["y"] + 10)
        expect(get_detail(page, "Index")).to_be_in_viewport()
        assert tokens.nth(16).evaluate(IS_ON_TOP) and not has_horizontal_overflow(page)
        assert inspector.evaluate("panel => (panel.scrollTop = 99, panel.scrollTop)") == 99
        tokens.nth(14).tap()
        expect(get_detail(page, "Index")).to_have_text("14")
        assert inspector.evaluate("panel => panel.scrollTop") == 0
        page.keyboard.press("Escape")
        expect(inspector).to_be_hidden()

        box, touch = tokens.nth(14).bounding_box(), page.context.new_cdp_session(page)
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8]):
            point = {"x": box["x"] + 20, "y": box["y"] + 10 - 10 * step}
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("document.getElementById('map').scrollTop > 0")
        expect(inspector).to_be_hidden()


def test_decoder_accepts_printed_python_values(open_visualiser, tokenizer):
    with open_visualiser("x") as page:
        for ids_text in PRINTED_IDS:
            page.fill("#ids", ids_text)
            assert page.text_content("#decoded") == tokenizer.decode([329, 44]), ids_text
        page.fill("#ids", "tensor([329, ..., 44])")
        expect(page.locator("#decode-error")).to_contain_text(".tolist()")


def test_zero_width_tokens_get_a_visible_marker(open_visualiser):
    backend = build_tiny_tokenizer().create_backend()
    backend.add_tokens(["\ufe0f", "\u0301", "\u0302\u0303", "\u3164", "o\u0308"])
    text = "❤\ufe0f e\u0301 a\u0302\u0303 \u3164 o\u0308"
    with open_visualiser(text, LoadedTokenizer("marks", backend.to_str())) as page:
        markers = page.locator("#map .code:not(.byte)").all_inner_texts()
        assert markers == ["U+FE0F", "U+0301", "U+0302", "U+0303", "U+3164"]
        assert all(token.bounding_box()["width"] > 4 for token in page.locator("#map .token").all())


def test_search_matches_ids_and_token_strings_and_explains_no_match(open_visualiser, tokenizer):
    with open_visualiser("x") as page:
        first_result, reason = page.locator("#results .number").first, page.locator("#no-match")
        for query, id_ in [("1999", 1999), ("Ġself", tokenizer.vocab["Ġself"])]:
            page.fill("#query", query)
            expect(first_result).to_have_text(str(id_))
            expect(reason).to_be_hidden()
        page.fill("#query", "selfzq")
        expect(reason).to_contain_text("selfzq")
        assert reason.locator(".token").all_text_contents() == ["self", "z", "q"]
        page.fill("#query", "32768")
        for mode in ("substring", "id"):
            page.select_option("#search-mode", mode)
            expect(reason).to_contain_text("1999")


def test_search_results_show_the_length_of_space_runs(open_visualiser, tokenizer):
    with open_visualiser("x") as page:
        page.fill("#query", "    ")
        chips = page.locator("#results .chip")
        ids = map(int, page.locator("#results .number").all_inner_texts())
        run_lengths = [tokenizer.decode([id_]).count(" ") for id_ in ids]
        assert len(run_lengths) > 5 and chips.locator(".code").all_inner_texts() == [
            f"×{n}" for n in run_lengths
        ]
        assert chips.evaluate_all("chips => chips.every(c => c.scrollWidth <= c.clientWidth)")


def test_comparison_marks_the_minimum_count_and_differing_boundaries(open_visualiser):
    first, *others = [build_word_tokenizer(word, word) for word in ("ab", "abc", "bc")]
    with open_visualiser("xabc é\nyab", first, others) as page:
        expect(page.locator("#counts p")).to_contain_text(
            [re.compile(pattern) for pattern in (r"^\+?1 ", "^✓", r"^\+?2 ")]
        )
        columns = [page.locator(f".cell:nth-child({column}) .token") for column in (1, 2, 3)]

        def get_underlined_texts(tokens):
            pairs = zip(
                tokens.all_inner_texts(), get_styles(tokens, "borderBottomStyle"), strict=True
            )
            return [text for text, border_style in pairs if border_style == "solid"]

        assert list(map(get_underlined_texts, columns)) == [
            ["ab", "c", "ab"],
            ["abc", "ab"],
            ["a", "bc", "a", "b"],
        ]
        first_shades, second_shades, third_shades = shades = [
            get_styles(tokens, "backgroundColor") for tokens in columns
        ]
        assert first_shades[3:] == second_shades[2:] and first_shades[3:-1] == third_shades[3:-2]
        assert all(left != right for column in shades for left, right in pairwise(column))
        page.click("[data-switch=show-differences]")
        assert not any(map(get_underlined_texts, columns))


@pytest.mark.parametrize("size", [6_000, 45_000], ids=["eager", "virtualised"])
def test_map_preserves_scroll_position_on_edits_and_toggles(open_visualiser, size):
    with open_visualiser("".join(read_stdlib_documents())[:size]) as page:
        page.click("[data-switch=show-ids]")
        page.focus("#map")
        for _ in range(68):
            page.keyboard.press("ArrowDown")
        row = page.locator(".row[data-line='69']")

        def get_row_offset():
            page.evaluate(WAIT_FOR_PAINT)
            return row.bounding_box()["y"] - page.locator("#map").bounding_box()["y"]

        page.locator("#map").evaluate("(map, by) => map.scrollTop += by", get_row_offset())
        assert abs(get_row_offset()) < 2
        for key in "abc":
            page.locator("#text").press(key)
            assert abs(get_row_offset()) < 2
        page.click("[data-switch=show-ids]")
        assert abs(get_row_offset()) < 2


def test_forced_colours_preserve_whitespace_dots_and_toggle_states(open_visualiser):
    with open_visualiser("a  b", forced_colors="active") as page:
        page.click("[data-switch=show-whitespace]")
        assert all(
            "gradient" in background
            for background in get_styles(page.locator("#map .space"), "background")
        )
        ids, whitespace, *_ = get_styles(page.locator("[data-switch]"), "backgroundColor")
        assert ids != whitespace


def test_tabs_align_and_wrapped_lines_have_a_hanging_indent(open_visualiser):
    with open_visualiser("a\t;\nabc\t;\n\t;\n  \t;\n\t\t    ;" + " self" * 60) as page:
        *stops, indent = map(get_left_offset, page.locator("#map .token", has_text=";").all())
        assert len(stops) == 4 and max(stops) - min(stops) < 1
        words = page.locator("#map .token", has_text="self").all()
        assert words[-1].bounding_box()["y"] > words[0].bounding_box()["y"]
        assert min(map(get_left_offset, words)) > indent


def test_pagination_buttons_keep_focus_when_disabled(open_visualiser):
    with open_visualiser("x") as page:
        page.fill("#query", "re")
        for button, expected_pattern in [
            ("#next-page", r"\b{0}\D+{0}$"),
            ("#previous-page", r"\b1\D+{0}$"),
        ]:
            page_count = int(page.inner_text("#page-number").split()[-1])
            page.focus(button)
            for _ in range(page_count + 1):
                page.keyboard.press("Enter")
            page.evaluate(WAIT_FOR_PAINT)
            expect(page.locator("#page-number")).to_have_text(
                re.compile(expected_pattern.format(page_count))
            )
            expect(page.locator(button)).to_be_focused()
            expect(page.locator(button)).to_be_disabled()
