"""Check the notebook representation of a `View`."""

import pytest

from codetok import visualise
from codetok.viz.page.notebook import MAX_SHOWN_TOKENS
from tests.support.browser import open_page
from tests.support.pages import ATTACK, copy_tokenizer_with_edits
from tests.support.tiny import build_tiny_tokenizer


@pytest.mark.slow
def test_view_html_renders_each_token_map_and_escapes_markup(browser, tokenizer, tmp_path):
    text = f"def f(x):\n\treturn '{ATTACK}'"
    view = visualise(
        text, tokenizer, compare=[copy_tokenizer_with_edits(build_tiny_tokenizer(), "<img src=x>")]
    )
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{view._repr_html_()}", "utf-8")
    with open_page(browser, tmp_path / "cell.html") as page:
        for token_map, tokenization in zip(
            page.locator("pre").all(), view.tokenizations, strict=True
        ):
            titles = token_map.locator("span").evaluate_all("all => all.map(token => token.title)")
            assert titles == [f"id {id_}" for id_ in tokenization.ids]
            assert token_map.inner_text() == text.translate({32: "·", 9: "→", 10: "↵\n"})
        headers = page.locator("div:has(> b)").all_inner_texts()
        assert f"{len(tokenizer.encode(text))} tokens (" in headers[0] and "(" not in headers[1]
        assert page.locator("b").last.inner_text() == "<img src=x>"
        assert page.locator("img, script, style").count() == 0


def test_view_html_truncates_long_text_with_notice():
    view = visualise("x" * 50_000, copy_tokenizer_with_edits(build_tiny_tokenizer(), "bytes"))
    html = view._repr_html_()
    assert html.count("<span") == MAX_SHOWN_TOKENS and "2,000" in html and "view.save(" in html
    assert repr(view) == "<View of 50,000 characters; 'bytes': 50,000 tokens>"
