"""Helpers that read the visualiser's page, and tokenizers and texts to test it with."""

import json
from functools import cache

from codetok import LoadedTokenizer
from codetok.common.optional_imports import import_isolated_module
from codetok.common.pretokenizers import SUPERBPE, Pretokenizer
from codetok.config import SPECIAL_TOKENS
from codetok.tokenizer.build import build_tokenizer
from tests.support.corpora import get_merges, read_stdlib_documents, train_reference_bpe

ATTACK = "</script><img src=x onerror=alert(1)>"

# Model-written.
AWKWARD_TEXTS = (
    "def hello_world(x):\n    return x + 42\n\n\n\tif y >= 1234567.89:  \n  \n",
    "变量 = '未命中' # こんにちは、世界 한글 مرحبا नमस्ते",
    "🦜🦜 👩\u200d💻 🇫🇷x 𝒳1",
    "a \x85b \ufeffc \xa0\xa0d\u2028\u3000 e \x1c\x1f f\x0b\x0c \u180e\u200b g   ",
    "<|endoftext|><|fim_prefix|>a <|im_end|>\n<|im_start|<|endoftext|> |||IP_ADDRESS|||",
    "it's I'LL we'Ve x'ſt 'K '",
    "  1 22  333\n4444 ²½ ٣٤٥٦ 12345\n",
    "1234567",
    "a\U00010d40b \u1c89x a\U00011de0b a\U000323b0b \U00016ff4 \ua7ceb",
    "e\u0301 ﬁ \x04\x06 \x00\x1b[31m \u1112\u1161\u11ab",
    "a\u0301\u1df9 \U0001ccd6 \U00011935\U00011930",
)

# The ids 329 and 44, as Python's libraries print them.
PRINTED_IDS = (
    "[np.int64(329), np.uint16(44)]",
    "{'input_ids': [329, 44], 'attention_mask': [1, 1]}",
    '{"attention_mask": [[1, 1]],\n "input_ids": [[329, 44]]}',
    "{'input_ids': tensor([[329,  44]], device='cuda:0'), 'labels': tensor([[-100, 44]])}",
    "Row(input_ids=[329, 44], labels=[-100, 44])",
    "np.array([329,  44], shape=(2,), dtype=uint16)",
    "[tensor(329), tensor(44)]",
)


def get_displayed_ids(page, column_index=0):
    selector = f"#map .cell:nth-child({column_index + 1}) .token:not(.continued)"
    return page.eval_on_selector_all(selector, "tokens => tokens.map(t => +t.dataset.id)")


def get_displayed_counts(page):
    return [int(count.replace(",", "")) for count in page.locator(".token-count").all_inner_texts()]


def get_detail(page, term):
    return page.locator(f"#inspected dt:text-matches('{term}') + dd")


def paste_text(page, text):
    """Set the text box's value. `page.fill` takes quadratic time in the number of lines."""
    script = "(box, text) => { box.value = text; box.dispatchEvent(new Event('input')); }"
    page.locator("textarea").first.evaluate(script, text)


@cache
def _train_cross_word_merges():
    line_pretokenizer = Pretokenizer("lines", r"[^\n]+\n*")
    edge_cases = [text for text in AWKWARD_TEXTS if SPECIAL_TOKENS[0] not in text]
    documents = [document[:6000] for document in read_stdlib_documents(8)] + edge_cases * 20
    return get_merges(train_reference_bpe(documents, line_pretokenizer, 1500))


def build_boundary_sensitive_tokenizer(pretokenizer=SUPERBPE, normalizer=None):
    """Build a tokenizer whose merges cross word boundaries, so a wrong split changes the ids."""
    backend = build_tokenizer(_train_cross_word_merges(), pretokenizer, SPECIAL_TOKENS, normalizer)
    return LoadedTokenizer(pretokenizer.name, backend.to_str())


def copy_tokenizer_with_edits(tokenizer, name="edited", **fields):
    """Return a copy with top-level `fields` of tokenizer.json replaced."""
    return LoadedTokenizer(name, json.dumps(json.loads(tokenizer.definition) | fields))


def mock_tiktoken_ranks(monkeypatch, ranks):
    """Patch every named encoding to use `ranks`, keeping its pattern and special tokens."""

    def copy_with_ranks(name):
        module = import_isolated_module(name)
        module.load_tiktoken_bpe = lambda *_, **__: ranks
        return module

    monkeypatch.setattr(
        "codetok.tokenizer.files.tiktoken_named.import_isolated_module", copy_with_ranks
    )
