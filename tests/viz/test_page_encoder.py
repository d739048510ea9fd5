"""The page's encoder returns the same ids and splits as `tokenizers`."""

import json
import random
import re

import pytest
from playwright.sync_api import expect
from tokenizers import AddedToken, Regex, pre_tokenizers

from codetok import Hub, LoadedTokenizer, load_tokenizer
from codetok.common.pretokenizers import PRETOKENIZERS, QWEN2, SUPERBPE, Pretokenizer
from codetok.viz.page.browser_regex import NotReproducibleError, to_javascript
from codetok.viz.view import visualise
from tests.support.browser import open_page
from tests.support.corpora import read_stdlib_documents
from tests.support.environment import GPT2, OLMO2, SMOLLM2, require_hub_tokenizer
from tests.support.pages import (
    AWKWARD_TEXTS,
    build_boundary_sensitive_tokenizer,
    copy_tokenizer_with_edits,
    get_displayed_counts,
    get_displayed_ids,
    mock_tiktoken_ranks,
    paste_text,
)

pytestmark = pytest.mark.slow

BYTE_LEVEL_STEP = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


@pytest.fixture
def open_visualiser(browser, tmp_path):
    def render_and_open(tokenizer, *others, text="x = 1"):
        visualise(text, tokenizer, compare=others).save(tmp_path / "page.html")
        return open_page(browser, tmp_path / "page.html")

    return render_and_open


def generate_random_text(seed, length=500):
    rng = random.Random(seed)
    common = [*"".join(AWKWARD_TEXTS), *" \n1'" * 20, "'s", "'RE", "<|endoftext|>", "self", "000"]
    planes = [(0x80, 0xD800), (0xE000, 0x20000), (0x20000, 0x110000)]
    return "".join(
        rng.choice(common) if rng.random() < 0.8 else chr(rng.randrange(*rng.choice(planes)))
        for _ in range(length)
    )


def assert_page_encoder_matches(page, tokenizers):
    expect(page.locator(".note")).to_have_count(0)
    code = read_stdlib_documents()[0][:700]
    for text in [
        "|".join(AWKWARD_TEXTS),
        code,
        "a 1234567",
        "a  ",
        generate_random_text(1),
        generate_random_text(2),
    ]:
        paste_text(page, text)
        for column_index, tokenizer in enumerate(tokenizers):
            expected = tokenizer.backend.encode(text, add_special_tokens=False)
            assert get_displayed_ids(page, column_index) == expected.ids, (tokenizer.name, text)
            split_count = page.locator(f".cell:nth-child({column_index + 1}) .starts-split").count()
            assert split_count == len(set(expected.word_ids)), (tokenizer.name, text)


@pytest.mark.parametrize("pretokenizer", [*PRETOKENIZERS.values(), SUPERBPE], ids=lambda s: s.name)
def test_page_encoder_matches_for_every_pretokenizer(open_visualiser, pretokenizer):
    tokenizer = build_boundary_sensitive_tokenizer(pretokenizer)
    with open_visualiser(tokenizer) as page:
        assert_page_encoder_matches(page, [tokenizer])


@pytest.mark.parametrize("repo", [GPT2, SMOLLM2, OLMO2])
def test_page_encoder_matches_for_public_tokenizers(open_visualiser, repo):
    tokenizer = require_hub_tokenizer(repo)
    with open_visualiser(tokenizer) as page:
        assert_page_encoder_matches(page, [tokenizer])


@pytest.mark.parametrize("name", ["tiktoken:cl100k_base", "tiktoken:o200k_base"])
def test_page_encoder_matches_for_tiktoken_patterns(open_visualiser, monkeypatch, name):
    ranks = {
        token: rank
        for rank, token in enumerate(build_boundary_sensitive_tokenizer().token_bytes[10:])
    }
    mock_tiktoken_ranks(monkeypatch, ranks)
    tokenizer = load_tokenizer(name, hub=Hub(offline=True))
    with open_visualiser(tokenizer) as page:
        assert_page_encoder_matches(page, [tokenizer])


def test_page_normalisers_use_the_unicode_version_of_tokenizers(open_visualiser):
    tokenizers = [build_boundary_sensitive_tokenizer(QWEN2, form) for form in ("nfc", "nfkd")]
    with open_visualiser(*tokenizers) as page:
        assert_page_encoder_matches(page, tokenizers)
        expect(page.locator("#counts .bad").first).to_be_visible()


def test_page_encoder_matches_for_other_steps_and_options(open_visualiser):
    base = build_boundary_sensitive_tokenizer(QWEN2)
    steps = [
        {"type": "Digits", "individual_digits": False},
        {"type": "Split", "pattern": {"String": "."}, "behavior": "Removed", "invert": False},
        BYTE_LEVEL_STEP | {"add_prefix_space": True},
    ]
    with_added = base.create_backend()
    with_added.add_tokens(["  ", "    ", "'s", AddedToken("s I", normalized=False), "a-b/"])
    tokenizers = [
        copy_tokenizer_with_edits(base, pre_tokenizer={"type": "Sequence", "pretokenizers": steps}),
        copy_tokenizer_with_edits(
            base, model=json.loads(base.definition)["model"] | {"ignore_merges": True, "merges": []}
        ),
        LoadedTokenizer("added", with_added.to_str()),
    ]
    for tokenizer in tokenizers:
        with open_visualiser(tokenizer) as page:
            assert_page_encoder_matches(page, [tokenizer])


def test_page_encoder_merges_a_one_megabyte_word(open_visualiser):
    """Guard against quadratic merging, which would exceed Playwright's timeout by hours."""
    tokenizer = build_boundary_sensitive_tokenizer(SUPERBPE)
    text = "".join(c for c in "".join(read_stdlib_documents()) if not c.isnumeric())[:1_000_000]
    expected = tokenizer.encode(text, parse_special=True)
    with open_visualiser(tokenizer) as page:
        paste_text(page, text)
        expect(page.locator(".token-count")).to_have_text(f"{len(expected):,}", timeout=60_000)
        displayed_ids = get_displayed_ids(page)
        assert displayed_ids and displayed_ids == expected[: len(displayed_ids)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?i)'s|k",
        r"[0-9]{1,3}+|[a-z]++e|[a-z]?+'",
        r"(?>[a-z]+)f|[0-9]{2}?x|[0-9]{,2}4",
        r"^.|.$|\Ad|7\Z",
        r"\b[a-z]|(?<=[a-z])\B1|(?<!a)\x{200d}",
        r"[[:upper:]&&[^I]]+|[]\-(]|\u00b2|{|}",
        r"(?=([0-9]{3})+(?![0-9]))",
        r"(?<name>🦜)+|[a-z]*?l|",
    ],
)
def test_to_javascript_preserves_match_boundaries(browser, pattern):
    text = "\n".join(AWKWARD_TEXTS) + "{]}-7\n"
    pieces = pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str(text)
    script = """([source, text]) => [...text.matchAll(new RegExp(source, "gu"))]
        .flatMap(m => [m.index, m.index + m[0].length]).map(i => [...text.slice(0, i)].length)"""
    with browser.new_page() as page:
        boundaries = page.evaluate(script, [to_javascript(pattern), text])
    assert len(pieces) > 1
    assert sorted({0, *boundaries} - {len(text)}) == [start for _, (start, _) in pieces]


@pytest.mark.parametrize("pattern", [r"(a)\1", r"\G.", r"(?m:.)", r"\X", r"(?<=(?>a))b"])
def test_to_javascript_rejects_unsupported_syntax(pattern):
    with pytest.raises(NotReproducibleError):
        to_javascript(pattern)


def test_failed_self_test_disables_editing(browser, tmp_path):
    tokenizer = build_boundary_sensitive_tokenizer(QWEN2)
    html = visualise("x = 1", tokenizer).html()
    assert html.count('"keepMatches":true') == 1
    (tmp_path / "page.html").write_text(html.replace('"keepMatches":true', '"keepMatches":false'))
    with open_page(browser, tmp_path / "page.html") as page:
        expect(page.locator(".note")).to_contain_text(
            re.compile(r"\bids\b.*tokenizers", re.IGNORECASE)
        )
        expect(page.locator("#text")).not_to_be_editable()
        expect(page.locator("#self-test-passed")).to_be_hidden()
        assert get_displayed_ids(page) == tokenizer.encode("x = 1")


def test_unsupported_tokenizer_does_not_disable_editing_for_the_others(open_visualiser):
    supported, unsupported = (
        build_boundary_sensitive_tokenizer(QWEN2),
        build_boundary_sensitive_tokenizer(Pretokenizer("echo", r"(.)\1")),
    )
    with open_visualiser(unsupported, supported) as page:
        expect(page.locator(".note")).to_contain_text(re.compile("echo.*regex"))
        page.locator("textarea").first.fill("import os")
        assert get_displayed_counts(page) == [len(supported.encode("import os"))]
        assert get_displayed_ids(page) == supported.encode("import os")
        expect(page.locator("#counts li:not(:has(.token-count)) .name")).to_have_text("echo")
        expect(page.locator("#counts li:not(:has(.token-count)) p")).not_to_be_empty()
