"""Build the JSON data that the interactive page embeds for one tokenizer."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.bytelevel import to_token_string
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.page.browser_regex import NotReproducibleError
from codetok.viz.page.encoder_spec import build_encoder_spec
from codetok.viz.tokens import Tokenization, classify_tokens

_SELF_TEST_CHARACTERS = 20_000
_SELF_TEST_ADDED_TOKENS = 50
# Model-written text on which regex engines, normalisers and pre-tokenizers often differ.
_PROBE_TEXT = (
    "def f(x_1, y=1234567):\r\n\tif x  >= 0.5:  # it's, I'LL, 'ſ\n\n        return  12 \n \n"
    "größe ﬁ x² e\u0301 ٣٤٥٦ 变量 = 'こんにちは' 한글 👩\u200d💻🦜\n"
    "a \x85b \ufeffc \xa0\u2028\u3000d\x1c\x00\x0b \U00010d40\u1c89 ...;\n\n/   "
)


def build_tokenizer_data(tokenization: Tokenization) -> dict[str, Any]:
    tokenizer = tokenization.tokenizer
    token_strings = [""] * tokenizer.vocab_size
    for token_string, id_ in tokenizer.vocab.items():
        token_strings[id_] = token_string
    data = {
        "name": shorten_absolute_path(tokenizer.name),
        "spellings": token_strings,
        "contents": _build_content_overrides(tokenizer),
        "byteLevel": tokenizer.alphabet is BYTES,
        "merges": [tokenizer.vocab[part] for merge in tokenizer.merges for part in merge],
        "kinds": classify_tokens(tokenizer),
        "encoded": _serialize_encoding(tokenization),
    }
    try:
        encoder_spec = build_encoder_spec(tokenizer)
    except NotReproducibleError as error:
        return data | {"obstacle": f"it uses {error}"}
    return data | {"recipe": encoder_spec, "checks": _build_self_test_cases(tokenization)}


def shorten_absolute_path(name: str) -> str:
    """Shorten an absolute path, so that a shared page doesn't expose the directory layout."""
    path = Path(name)
    if not path.is_absolute():
        return name
    is_under_cwd = path != Path.cwd() and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd()) if is_under_cwd else Path(*path.parts[-2:]))


def _build_content_overrides(tokenizer: LoadedTokenizer) -> dict[int, str]:
    """Map ids to byte-level strings, for each token whose vocabulary string is different."""
    contents = tokenizer.token_bytes
    if tokenizer.alphabet is not BYTES:
        contents = _decode_each_token(tokenizer)
    entries = (
        (id_, token_string, to_token_string(contents[id_]))
        for token_string, id_ in tokenizer.vocab.items()
    )
    return dict(
        sorted((id_, content) for id_, token_string, content in entries if content != token_string)
    )


def _decode_each_token(tokenizer: LoadedTokenizer) -> list[bytes]:
    """Decode each token as if it followed another: `ing` for `##ing`, ` the` for `the`."""
    prefix_id = tokenizer.vocab.get("a", 0)
    prefix_length = len(tokenizer.decode([prefix_id]))
    pairs = [[prefix_id, id_] for id_ in range(tokenizer.vocab_size)]
    texts = tokenizer.backend.decode_batch(pairs, skip_special_tokens=False)
    return [
        content if "\ufffd" in text else text[prefix_length:].encode()
        for text, content in zip(texts, tokenizer.token_bytes, strict=True)
    ]


def _serialize_encoding(tokenization: Tokenization) -> dict[str, Any]:
    """Serialize the encoding from `tokenizers`, which the page shows until the text is edited."""
    word_ids = [-1, *(token.word for token in tokenization.tokens)]
    encoded: dict[str, Any] = {
        "ids": tokenization.ids,
        "startsSplit": [int(previous_id != word_id) for previous_id, word_id in pairwise(word_ids)],
    }
    if tokenization.tokenizer.alphabet is not BYTES:
        encoded["drawn"] = [
            (int(token is not None), text) for token, text in tokenization.list_display_cells()
        ]
        encoded["roundTrips"] = tokenization.round_trips
    return encoded


def _build_self_test_cases(tokenization: Tokenization) -> list[tuple[str, list[int]]]:
    tokenizer = tokenization.tokenizer
    added_tokens_text = " x ".join(list(tokenizer.added_tokens)[:_SELF_TEST_ADDED_TOKENS])
    texts = [_PROBE_TEXT, added_tokens_text, tokenization.text[:_SELF_TEST_CHARACTERS]]
    return list(zip(texts, tokenizer.encode_batch(texts, parse_special=True), strict=True))
