import pytest

from codetok import load_tokenizer, visualise
from tests.support.browser import launch_chromium, open_page


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def tokenizer(trained):
    return load_tokenizer(trained())


@pytest.fixture
def open_visualiser(browser, tokenizer, tmp_path):
    def render_and_open(text, main_tokenizer=tokenizer, compare=(), **options):
        visualise(text, main_tokenizer, compare=compare).save(tmp_path / "page.html")
        return open_page(browser, tmp_path / "page.html", **options)

    return render_and_open
