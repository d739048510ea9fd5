"""`Encoder` returns the same ids as `tokenizers` for every type of tokenizer."""

import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as steps

from codetok import Encoder, InputError, load_tokenizer
from codetok.automata.unicode import get_all_characters
from codetok.common.pretokenizers import (
    GPT2,
    LLAMA3,
    PRETOKENIZERS,
    QWEN2,
    STARCODER,
    SUPERBPE,
    Pretokenizer,
)
from codetok.encoding import encoder as encoder_module
from codetok.encoding import fast
from codetok.tokenizer.build import build_tokenizer
from codetok.tokenizer.bytelevel import to_token_string
from tests.support import environment
from tests.support.derived import wrap_backend
from tests.support.environment import ROOT, require_hub_tokenizer, require_public_file

FRAGMENTS = [
    *"ab AZ09\n\r\t'.(_é中²٣ſ\u0301\u0338\u212a\u00a0\u3000🙂\x00\x04",
    *("'s", "'ſ", "'LL", "123", "4567", "    ", "\r\n", "a" * 16, "ab" * 70, "<|a|>", "<|a", "|>"),
    *("<|a|>b", "<t>", "<K>", "<|fim_middle|>", "<|endoftext|>", "[m]", "qjz", "<|im_end|>"),
]
TEXTS = st.lists(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=40).map("".join), max_size=6
)


@pytest.fixture(autouse=True)
def force_kernels_with_small_cache(monkeypatch):
    monkeypatch.setattr(encoder_module, "MIN_BYTES_FOR_KERNELS", 0)
    monkeypatch.setattr(encoder_module, "_TASK_BYTES", 3_000)
    monkeypatch.setattr(fast, "MAX_CACHE_SLOTS", 16)


def build_all_pairs_backend(pretokenizer, normalizer=None, stride=1):
    """Build a backend that merges byte pairs in random order, so a wrong boundary changes ids."""
    pairs = [(bytes([a]), bytes([b])) for a, b in product(range(256), repeat=2)]
    random.Random(0).shuffle(pairs)
    pairs = [*pairs[::stride], (b"q", b"j"), (b"j", b"z"), (b"q", b"jz")]
    special = ("<|a|>", "<|a|>b", "<|endoftext|>")
    return build_tokenizer(list(dict.fromkeys(pairs)), pretokenizer, special, normalizer)


def override_model(backend, excluded_characters=(), **options):
    spec = json.loads(backend.to_str())
    model = spec["model"]
    model["vocab"] = {
        token: id_
        for token, id_ in model["vocab"].items()
        if not set(token) & set(excluded_characters)
    }
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    model |= options
    return Tokenizer.from_str(json.dumps(spec))


def add_tokens(backend, *tokens):
    backend.add_tokens(list(tokens))
    return backend


def build_released_backend(pretokenizer):
    return build_all_pairs_backend(Pretokenizer("custom", pretokenizer.identity))


NON_SPECIAL_TOKENS = (
    AddedToken("a|>", normalized=False),
    AddedToken("<|fim_middle|>"),
    AddedToken("<K>"),
)
SUPPORTED_BACKENDS = {
    **{
        name: lambda preset=pretokenizer: build_all_pairs_backend(preset)
        for name, pretokenizer in PRETOKENIZERS.items()
    },
    **{
        f"released {preset.name}": lambda preset=preset: build_released_backend(preset)
        for preset in (GPT2, STARCODER, QWEN2, LLAMA3)
    },
    "runs of digits": lambda: _build_backend_with_steps(
        steps.Digits(False), steps.ByteLevel(False)
    ),
    "llama3 variant": lambda: build_all_pairs_backend(
        Pretokenizer("", LLAMA3.pattern.replace("{1,3}", "{1,3}+"))
    ),
    "superwords": lambda: build_all_pairs_backend(SUPERBPE),
    "superwords with boundaries": lambda: build_all_pairs_backend(SUPERBPE, stride=3),
    "superwords, missing bytes": lambda: override_model(
        build_all_pairs_backend(SUPERBPE, stride=3),
        excluded_characters=to_token_string(b"\x04\xa9A"),
    ),
    "missing bytes": lambda: override_model(
        build_all_pairs_backend(GPT2), excluded_characters=to_token_string(b"\x04\xa9A")
    ),
    "ignore_merges": lambda: override_model(build_all_pairs_backend(LLAMA3), ignore_merges=True),
    "nfc": lambda: add_tokens(build_all_pairs_backend(QWEN2, "nfc"), *NON_SPECIAL_TOKENS),
    "nfkd": lambda: build_all_pairs_backend(STARCODER, "nfkd"),
    "thousands of added tokens": lambda: add_tokens(
        build_all_pairs_backend(GPT2, stride=9),
        *(".", "\n", "\n\n", "é"),
        *("".join(characters) for characters in product("abAZ09'(_<|>中 \t23", repeat=3)),
    ),
    "added tokens": lambda: add_tokens(
        build_all_pairs_backend(GPT2),
        *(
            *NON_SPECIAL_TOKENS,
            "  ",
            "    ",
            "b<|",
            AddedToken("e|>", normalized=False),
            AddedToken("[m]", lstrip=True),
        ),
        AddedToken("<t>", single_word=True, special=True),
    ),
}
HUB_TOKENIZERS = (environment.GPT2, environment.SMOLLM2, environment.OLMO2)


@cache
def get_encoder(variant):
    encoder = Encoder(
        require_hub_tokenizer(variant)
        if variant in HUB_TOKENIZERS
        else wrap_backend(SUPPORTED_BACKENDS[variant]())
    )
    assert encoder.is_fast
    return encoder


def split_ids(ids, offsets):
    return [ids[start:end].tolist() for start, end in pairwise(offsets)]


def assert_matches_tokenizers(encoder, texts, parse_special=False):
    tokenizer = encoder.tokenizer
    expected = tokenizer.encode_batch(texts, parse_special=parse_special)
    ids, offsets = encoder.encode_batch(texts, parse_special=parse_special)
    actual = split_ids(ids, offsets)
    assert [
        text
        for text, actual_ids, expected_ids in zip(texts, actual, expected, strict=True)
        if actual_ids != expected_ids
    ][:1] == []
    assert encoder.decode_batch(ids, offsets) == list(map(tokenizer.decode, expected))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*SUPPORTED_BACKENDS, *HUB_TOKENIZERS])
@given(texts=TEXTS, parse_special=st.booleans())
def test_encoder_matches_tokenizers_on_any_text(variant, texts, parse_special):
    assert_matches_tokenizers(get_encoder(variant), texts, parse_special)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["qwen2", "starcoder", "released starcoder", "superwords", "nfc"]
)
def test_encoder_matches_tokenizers_on_every_code_point(variant):
    characters = get_all_characters()
    # All of the planes that are in use, and a sample of the empty and private ones.
    characters = characters[:0x33000] + characters[0x33000::64]
    texts = [
        "a" + "a".join(characters[index : index + 64]) for index in range(0, len(characters), 64)
    ]
    assert_matches_tokenizers(
        get_encoder(variant), [*texts, *(text.replace("a", "") for text in texts)]
    )


@pytest.mark.parametrize("variant", HUB_TOKENIZERS)
def test_encoder_uses_kernels_on_real_code_while_the_cache_grows(variant, unseen, monkeypatch):
    monkeypatch.setattr(fast, "MAX_CACHE_SLOTS", 1 << 20)
    tokenizer = require_hub_tokenizer(variant)
    expected, encoder = tokenizer.encode_batch(unseen), Encoder(tokenizer, workers=1)
    monkeypatch.setattr(tokenizer, "encode_batch", None)
    assert split_ids(*encoder.encode_batch(text.encode() for text in unseen * 3)) == expected * 3


def test_encoder_matches_tokenizers_on_twelve_languages():
    texts = [path.read_text() for path in sorted(require_public_file("text").glob("udhr_*"))]
    for variant in (*HUB_TOKENIZERS, "nfc", "superwords with boundaries"):
        assert_matches_tokenizers(get_encoder(variant), texts)


def test_encoder_handles_near_identical_words_and_words_longer_than_scratch():
    rng = random.Random(0)
    similar_words = [
        "x" * index + "y" + "x" * (size - index)
        for size in (15, 16, 40, 255)
        for index in range(size)
    ]
    long_words = ["".join(rng.choices("ACGT", k=150_000)), " " * 70_000, "1234567890" * 300]
    for variant in (environment.GPT2, "superwords"):
        assert_matches_tokenizers(
            get_encoder(variant), [" ".join(similar_words * 2), *long_words, "after"]
        )


def test_encoder_looks_up_words_directly_only_with_ignore_merges():
    long_token = "a" * 40
    spec = json.loads(build_tokenizer([], LLAMA3, ()).to_str())
    spec["model"]["vocab"] |= {"abc": 256, long_token: 257}
    for ignore_merges, count in ((True, 3), (False, 44)):
        spec["model"]["ignore_merges"] = ignore_merges
        encoder = Encoder(wrap_backend(Tokenizer.from_str(json.dumps(spec))))
        assert_matches_tokenizers(encoder, [f"abc\n{long_token}", f"{long_token}b"])
        assert len(encoder.encode(f"abc\n{long_token}")) == count


@pytest.mark.slow
def test_encoder_uses_kernels_for_gguf_pretokenizers():
    for name in ("starcoder", "deepseek-coder"):
        encoder = Encoder(load_tokenizer(require_public_file(f"gguf/ggml-vocab-{name}.gguf")))
        assert encoder.is_fast
        assert_matches_tokenizers(encoder, ["def f():\n    return 12 + 中"])


def _build_backend_with_steps(*pre_tokenizers):
    backend = build_all_pairs_backend(GPT2, stride=9)
    backend.pre_tokenizer = steps.Sequence(list(pre_tokenizers))
    return backend


def _build_lowercase_backend():
    backend = build_all_pairs_backend(GPT2, stride=9)
    backend.normalizer = normalizers.Lowercase()
    return backend


def _build_wordpiece_backend():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = steps.Whitespace(), decoders.WordPiece()
    return backend


BYTE_LEVEL_STEP = steps.ByteLevel(False, use_regex=False)
FALLBACK_BACKENDS = {
    "prefix space": lambda: _build_backend_with_steps(steps.ByteLevel(add_prefix_space=True)),
    "look-behind": lambda: _build_backend_with_steps(
        steps.Split(Regex(r"(?<=a)b"), "isolated"), BYTE_LEVEL_STEP
    ),
    "removed text": lambda: _build_backend_with_steps(
        steps.Split(Regex(r"\d"), "removed"), BYTE_LEVEL_STEP
    ),
    "lower case": _build_lowercase_backend,
    "an unknown token": lambda: override_model(
        build_all_pairs_backend(GPT2, stride=9), excluded_characters="A", unk_token="<|a|>"
    ),
    "WordPiece": _build_wordpiece_backend,
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", FALLBACK_BACKENDS)
def test_unsupported_tokenizer_falls_back_to_tokenizers(variant):
    for workers in (None, 2):
        encoder = Encoder(wrap_backend(FALLBACK_BACKENDS[variant]()), workers=workers)
        assert not encoder.is_fast
        assert_matches_tokenizers(encoder, ["ab A1234567.", "", *FRAGMENTS])


@given(
    st.lists(
        st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5"), max_size=5
    )
)
def test_encoder_accepts_the_same_utf8_as_python(values):
    encoder, content = get_encoder("gpt2"), b"x" * 63 + bytes(values)
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        with pytest.raises(InputError, match=rf"^(?=.*\b1\b)(?=.*UTF-8).*\b{error.start}\b"):
            encoder.encode_batch([b"", content, b"\x80\x80\x80"])
    else:
        assert encoder.encode(content).tolist() == encoder.tokenizer.encode(text)


@given(st.lists(st.integers(0, 50_256), max_size=20))
def test_decode_matches_tokenizers_on_any_ids(ids):
    encoder = get_encoder(environment.GPT2)
    assert encoder.decode(np.array(ids, np.uint16)) == encoder.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda encoder: encoder.encode_batch("one text"), r"^(?=.*encode_batch).*\bencode\b"),
        (lambda encoder: encoder.encode_batch(["a", None]), r"^(?=.*\b1\b).*NoneType"),
        (lambda encoder: encoder.encode("a\ud83d"), r"^(?=.*surrogate).*\b1\b"),
        (lambda encoder: encoder.decode([1, -100]), r"-100\b"),
        (lambda encoder: encoder.decode([10**6]), r"\b1,?000,?000\b"),
        (lambda encoder: encoder.decode([[1]]), r"^(?=.*\bids\b).*(list|array|sequence)"),
        (lambda encoder: encoder.decode_batch([1], [0, 2]), r"^(?=.*offsets).*\b1\b"),
        (lambda encoder: Encoder(encoder.tokenizer, workers=0), r"^(?=.*workers).*\b0\b"),
        (
            lambda encoder: Encoder(wrap_backend(_build_wordpiece_backend())).encode(
                "a" * 10_000_001
            ),
            r"\b10(\.0+)? MB",
        ),
    ],
)
def test_encoder_errors_name_the_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call(get_encoder("gpt2"))


@pytest.mark.slow
def test_encoder_is_thread_safe_and_picklable(trained, unseen):
    encoder = Encoder(trained(), workers=3)
    expected = encoder.tokenizer.encode_batch(unseen)
    with ThreadPoolExecutor(4) as pool:
        assert [ids.tolist() for ids in pool.map(encoder.encode, unseen)] == expected
    assert split_ids(*pickle.loads(pickle.dumps(encoder)).encode_batch(unseen)) == expected
    assert split_ids(*encoder.encode_batch([])) == []


def test_small_input_does_not_load_the_kernels(trained):
    code = "import codetok, sys; e = codetok.Encoder(sys.argv[1]); e.decode(e.encode('a = 1'));"
    code += "print('llvmlite' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code, trained()], cwd=ROOT, capture_output=True)
    assert run.stdout.strip() == b"False"
