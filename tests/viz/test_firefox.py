"""The visualiser and the report in Firefox, whose regexes and Unicode tables aren't Chromium's."""

import pytest

from codetok import Hub, visualise
from codetok.common.pretokenizers import PRETOKENIZERS, QWEN2, SUPERBPE
from codetok.eval.suite import DatasetConfig, Suite
from codetok.jobs.evaluate import evaluate
from codetok.reports.evaluation import save_evaluation
from tests.support.pages import AWKWARD_TEXTS, build_boundary_sensitive_tokenizer
from tests.support.tiny import build_tiny_tokenizer, save_run_directory
from tests.viz.firefox import launch_firefox

pytestmark = pytest.mark.slow

GET_DISPLAYED_IDS = """const tokens = `.cell:nth-child(${arguments[0] + 1}) .token:not(.continued)`;
    return [...document.querySelectorAll(tokens)].map((token) => +token.dataset.id);"""
PASTE_TEXT = """const box = document.getElementById("text");
    box.value = arguments[0];
    box.dispatchEvent(new Event("input"));"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with launch_firefox(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def test_firefox_client_reports_errors_raised_during_page_load(browser, tmp_path):
    (tmp_path / "broken.html").write_text("<!doctype html><script type=module>absent()</script>")
    browser.open_page(tmp_path / "broken.html")
    assert browser.get_errors() == ["ReferenceError: absent is not defined"]


def test_page_encoder_matches_tokenizers(browser, tmp_path):
    pretokenizers = [
        pretokenizer for pretokenizer in PRETOKENIZERS.values() if pretokenizer.name != "editor"
    ]
    tokenizers = [
        build_boundary_sensitive_tokenizer(pretokenizer)
        for pretokenizer in (*pretokenizers, SUPERBPE)
    ]
    tokenizers.append(build_boundary_sensitive_tokenizer(QWEN2, "nfkc"))
    visualise("x = 1", tokenizers[0], compare=tokenizers[1:]).save(tmp_path / "page.html")
    browser.open_page(tmp_path / "page.html")

    def assert_displayed_ids(text):
        for column_index, tokenizer in enumerate(tokenizers):
            expected = tokenizer.backend.encode(text, add_special_tokens=False).ids
            assert browser.run_script(GET_DISPLAYED_IDS, column_index) == expected, tokenizer.name

    typed = "def f(x):\n    return 'é变' + 1234"
    browser.perform_action("Clear", "#text")
    browser.perform_action("SendKeys", "#text", text=typed)
    assert_displayed_ids(typed)
    browser.run_script(PASTE_TEXT, "|".join(AWKWARD_TEXTS))
    assert_displayed_ids("|".join(AWKWARD_TEXTS))
    browser.perform_action("Click", "#map .token")
    inspected_id = browser.run_script("return document.querySelector('#inspected dd').innerText")
    assert int(inspected_id) == browser.run_script(GET_DISPLAYED_IDS, 0)[0]
    assert browser.get_errors() == []


def test_report_loads_without_errors(browser, tmp_path):
    run_directory = save_run_directory(
        tmp_path / "ours",
        build_tiny_tokenizer("i|f"),
        held_out={"code": ["if x:\n    y()\n", "z = 1\n"]},
    )
    baselines = [str(save_run_directory(tmp_path / "bytes", build_tiny_tokenizer()))]
    suite = Suite(
        datasets=[DatasetConfig(heldout=True), DatasetConfig(sample="chat")], baselines=baselines
    )
    save_evaluation(evaluate(run_directory, suite, hub=Hub(offline=True)), tmp_path / "out")
    browser.open_page(tmp_path / "out" / "report.html")
    is_dark_script = "return document.getElementById('theme').ariaPressed"
    browser.perform_action("Click", "#theme")
    assert browser.run_script(is_dark_script) == "true"
    assert browser.run_script("return document.querySelectorAll('table').length") > 0
    assert browser.get_errors() == []
