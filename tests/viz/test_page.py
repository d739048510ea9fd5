"""The interactive page in Chromium. `open_page` fails on any console error or request."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from codetok import LoadedTokenizer
from codetok.viz.inputs import MAX_TEXT_BYTES
from codetok.viz.view import visualise
from tests.support.browser import has_horizontal_overflow, open_page
from tests.support.corpora import read_stdlib_documents
from tests.support.pages import (
    ATTACK,
    build_boundary_sensitive_tokenizer,
    get_detail,
    get_displayed_counts,
    get_displayed_ids,
    paste_text,
)

pytestmark = pytest.mark.slow

CODE = "def add(x, y):\n\n\tif x:\n        return x + y<|endoftext|><|pad|>\n"
GET_BACKGROUND_COLOURS = "tokens => tokens.map(token => getComputedStyle(token).backgroundColor)"


def build_wordpiece_tokenizer():
    tokens = ["[UNK]", "a", "chunk", "##ing", "unk"]
    model = models.WordPiece({token: id_ for id_, token in enumerate(tokens)}, unk_token="[UNK]")
    backend = Tokenizer(model)
    backend.normalizer, backend.decoder = normalizers.Lowercase(), decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return LoadedTokenizer("pieces", backend.to_str())


def test_map_preserves_lines_and_updates_on_keystrokes(open_visualiser, tokenizer):
    with open_visualiser(CODE) as page:
        assert page.locator(".cell").all_text_contents() == CODE.splitlines(keepends=True)
        assert get_displayed_ids(page) == tokenizer.encode(CODE, parse_special=True)
        assert page.locator("#map .special").all_inner_texts() == ["<|endoftext|>", "<|pad|>"]
        page.locator("textarea").first.fill("")
        assert get_displayed_counts(page) == [0]
        page.keyboard.type("for i in\n  x")
        assert get_displayed_ids(page) == tokenizer.encode("for i in\n  x")
        assert get_displayed_counts(page) == [len(get_displayed_ids(page))]
        expect(page.locator("#text-size")).to_have_text("12 characters · 12 bytes")


def test_adjacent_tokens_differ_in_colour_in_every_theme(open_visualiser):
    with open_visualiser(CODE) as page:
        themes = set()
        for toggle in ("#theme", "[data-switch=high-contrast]") * 2:
            page.click(toggle)
            colours = page.eval_on_selector_all(
                "#map .token:not(.continued)", GET_BACKGROUND_COLOURS
            )
            assert all(left != right for left, right in pairwise(colours))
            themes.add(tuple(colours))
        assert len(themes) == 4


def test_toggles_show_ids_whitespace_and_splits(open_visualiser, tokenizer):
    get_style_script = "(node, [part, name]) => getComputedStyle(node, part)[name]"
    with open_visualiser(CODE) as page:
        for toggle, selector, style_query, expected in [
            ("show-ids", ".token", ["::after", "content"], f'"{tokenizer.encode("def")[0]}"'),
            ("show-whitespace", ".tab", ["::before", "content"], '"→"'),
            ("show-splits", ".starts-split", [None, "borderLeftWidth"], "2px"),
        ]:
            node = page.locator(f"#map {selector}").first
            assert node.evaluate(get_style_script, style_query) != expected
            page.click(f"[data-switch={toggle}]")
            assert node.evaluate(get_style_script, style_query) == expected


def test_four_token_emoji_shows_each_byte(open_visualiser, tokenizer):
    with open_visualiser("🦜") as page:
        tokens = page.locator("#map .token")
        assert tokens.all_inner_texts() == ["F0", "9F", "A6", "9C"]
        for token in tokens.all():
            token.hover()
            expect(get_detail(page, "Byte")).to_have_text(token.inner_text())
            expect(page.locator("#inspected dd").nth(3)).to_have_text("🦜 U+1F99C")


def test_wordpiece_page_is_read_only_and_marks_only_the_unknown_token(open_visualiser):
    text = "Chunking\n    unk zzz chunk"
    with open_visualiser(text, build_wordpiece_tokenizer()) as page:
        expect(page.locator("#encoder-notes .note")).to_contain_text("pieces")
        expect(page.locator("#text")).not_to_be_editable()
        assert page.locator(".cell").all_text_contents() == text.splitlines(keepends=True)
        assert get_displayed_ids(page) == [2, 3, 4, 0, 2]
        assert page.locator("#map .unknown").all_inner_texts() == ["zzz"]
        page.fill("#ids", "2 3 1")
        assert (
            page.text_content("#decoded")
            == build_wordpiece_tokenizer().decode([2, 3, 1])
            == "chunking a"
        )
        page.fill("#query", "unk")
        expect(page.locator("#result-count")).to_have_text("2 tokens")


def test_hover_shows_id_bytes_and_merges_in_rank_order(open_visualiser, tokenizer):
    with open_visualiser("x return") as page:
        page.locator("#map .token").last.hover()
        expect(get_detail(page, "Id")).to_have_text(str(tokenizer.vocab["Ġreturn"]))
        expect(get_detail(page, "bytes")).to_have_text(b" return".hex(" ").upper())
        ranks = [
            int(r[1:].replace(",", "")) for r in page.locator(".merges .number").all_inner_texts()
        ]
        merges = [tokenizer.merges[rank - 1] for rank in ranks]
        assert ranks == sorted(ranks) and len(ranks) == len("return")
        assert "".join(merges[-1]) == "Ġreturn"
        parts = [part.replace("Ġ", " ") for merge in merges for part in merge]
        assert page.locator(".merges .token").all_text_contents() == parts


def test_keyboard_navigation_reaches_every_token_and_tokenizer(open_visualiser, tokenizer):
    other = build_boundary_sensitive_tokenizer()
    ids = tokenizer.encode(CODE, parse_special=True)
    with open_visualiser(CODE, compare=[other]) as page:
        page.focus("[data-switch=high-contrast]")
        page.keyboard.press("Tab")
        for id_ in ids:
            assert get_detail(page, "Id").inner_text() == str(id_)
            page.keyboard.press("ArrowRight")
        for key in ("Home", "ArrowDown", "ArrowDown"):
            page.keyboard.press(key)
        expect(page.locator(".row[data-line='3'] .highlighted")).to_have_count(1)
        page.keyboard.press("Shift+ArrowRight")
        expect(page.locator("#inspected-in")).to_have_text(other.name)
        page.locator("#results button").first.focus()
        expect(page.locator("#inspected dd").nth(2)).to_have_text("<|endoftext|>")


def test_decoder_converts_ids_to_text(open_visualiser, tokenizer):
    text = "\ufeffx = '🦜'\n<|endoftext|>"
    ids = tokenizer.encode(text, parse_special=True)
    with open_visualiser(text) as page:
        for ids_text in (" ".join(map(str, ids)), str(ids), f"tensor([{ids}], device='cuda:0')"):
            page.fill("#ids", ids_text)
            assert page.text_content("#decoded") == text
        for ids_text, numbers in [
            ("1, 2000", {"2000", "2", "0", "1999"}),
            ("-100", {"-100", "1", "0", "1999"}),
            ("1 2.5", {"2.5", "2"}),
        ]:
            page.fill("#ids", ids_text)
            error_message = page.inner_text("#decode-error")
            assert set(re.findall(r"(?<!\d)-?\d+(?:\.\d+)?", error_message)) >= numbers
            expect(page.locator("#decoded")).to_be_hidden()
        page.click("#use-ids")
        assert page.input_value("#ids") == ", ".join(map(str, ids))


def test_search_paginates_over_the_complete_vocabulary(open_visualiser, tokenizer):
    def search_ids(query, mode):
        page.select_option("#search-mode", mode)
        page.fill("#query", query)
        ids = page.locator("#results .number").all_inner_texts()
        while page.is_enabled("#next-page"):
            page.click("#next-page")
            ids += page.locator("#results .number").all_inner_texts()
        assert page.inner_text("#result-count").split()[0] == str(len(ids))
        return sorted(map(int, ids))

    texts = list(enumerate(tokenizer.decode([id_]) for id_ in range(2000)))
    with open_visualiser("x") as page:
        expect(page.locator("#result-count")).to_have_text("2,000 tokens")
        assert search_ids("re", "substring") == [id_ for id_, text in texts if "re" in text]
        assert int(re.findall(r"\d+", page.inner_text("#page-number"))[-1]) > 1
        assert search_ids(" re", "prefix") == [id_ for id_, text in texts if text.startswith(" re")]
        assert (
            search_ids(r":\n", "prefix") == [i for i, text in texts if text.startswith(":\n")] != []
        )
        assert search_ids("1999", "id") == [1999]
        assert search_ids("2000", "id") == []


def test_comparison_columns_are_aligned_by_line(open_visualiser, tokenizer):
    other = build_boundary_sensitive_tokenizer()
    expected = [compared.encode(CODE * 2, parse_special=True) for compared in (tokenizer, other)]
    with open_visualiser("x", compare=[other]) as page:
        page.fill("#text", CODE * 2)
        assert [get_displayed_ids(page, 0), get_displayed_ids(page, 1)] == expected
        assert get_displayed_counts(page) == list(map(len, expected))
        cells = page.locator(".cell").all_text_contents()
        assert cells[::2] == cells[1::2] == (CODE * 2).splitlines(keepends=True)
        page.select_option("#search-in", other.name)
        expect(page.locator("#result-count")).to_have_text(f"{other.vocab_size:,} tokens")
        page.select_option("#decode-with", other.name)
        page.fill("#ids", str(expected[1]))
        assert page.text_content("#decoded") == CODE * 2


def test_page_escapes_markup_in_input_names_and_vocabulary(browser, cli, tokenizer, tmp_path):
    hostile = tokenizer.create_backend()
    hostile.add_tokens([ATTACK, "<!--<script>"])
    directory = tmp_path / "<img src=x onerror=alert(2)>"
    directory.mkdir()
    hostile.save(str(directory / "tokenizer.json"))
    file = tmp_path / "<img src=x onerror=alert(3)>.py"
    text = f"{ATTACK}</textarea>{{{{ 7*7 }}}}<!--<script>"
    file.write_text(text)
    query = '"><img src=x onerror=alert(4)>'
    flags = ["--file", file, "--tokenizer", directory, "--compare", directory, "--search", query]
    assert cli("viz", *flags, "--html-out", "page.html", "--offline").status == 0
    with open_page(browser, tmp_path / "page.html") as page:
        assert page.title() == page.inner_text("h1") == file.name
        assert page.input_value("#text") == page.locator(".cell").first.text_content() == text
        assert page.input_value("#query") == query
        page.fill("#query", "onerror")
        page.hover("#results button")
        page.fill("#ids", "2000")
        for selector in ("#results .token", ".token-preview", "#decoded"):
            assert page.text_content(selector) == ATTACK
        expect(page.locator("#counts")).to_contain_text(directory.name)
        assert page.locator("img").count() == 0


def test_page_contains_no_absolute_path(tokenizer):
    assert str(tokenizer.directory) not in visualise("x", tokenizer).html()


def test_page_has_no_horizontal_overflow_on_a_phone(open_visualiser):
    with open_visualiser(
        CODE + "x" * 300, compare=[build_boundary_sensitive_tokenizer()], width=360, height=700
    ) as page:
        page.locator("#map .token").first.click()
        expect(page.locator("#inspector")).to_be_in_viewport()
        assert not has_horizontal_overflow(page)
        page.click("#close-inspector")
        expect(page.locator("#inspector")).to_be_hidden()


def test_medium_text_is_rendered_completely(open_visualiser, tokenizer):
    text = "".join(read_stdlib_documents())[:15_000] + "<|pad|>"
    with open_visualiser(text) as page:
        assert get_displayed_ids(page) == tokenizer.encode(text, parse_special=True)
        page.focus("#map")
        page.keyboard.press("End")
        expect(page.locator("#map .special.highlighted")).to_be_in_viewport()


@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "one-line"])
def test_large_text_is_rendered_only_near_the_viewport(open_visualiser, tokenizer, separator):
    text = "".join(read_stdlib_documents())[:200_000].replace("\n", separator) + " the<|pad|>"
    with open_visualiser(text) as page:
        assert get_displayed_counts(page) == [len(tokenizer.encode(text, parse_special=True))]
        assert 0 < len(get_displayed_ids(page)) < 10_000
        page.locator("#map").evaluate("map => map.scrollTop = map.scrollHeight")
        expect(page.locator("#map .special")).to_have_text("<|pad|>")
        expect(page.locator("#map .token[data-index='0']")).to_have_count(0)
        page.focus("#map")
        page.keyboard.press("End")
        expect(page.locator("#map .special.highlighted")).to_be_in_viewport()
        expect(page.locator("#expand-hint")).to_be_visible()
        page.fill("#text", "x = 1")
        expect(page.locator("#expand-hint")).to_be_hidden()
        assert get_displayed_ids(page) == tokenizer.encode("x = 1")


def test_oversized_paste_is_rejected(open_visualiser, tokenizer):
    with open_visualiser("x = 1") as page:
        page.locator("#text").evaluate("box => box.hidden = true")  # Skip its layout.
        paste_text(page, "变" * (MAX_TEXT_BYTES // 3 + 1))
        expect(page.locator("#text-error")).to_contain_text("5 MB")
        assert get_displayed_ids(page) == tokenizer.encode("x = 1")
