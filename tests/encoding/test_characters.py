"""Character-level BPE in the kernels, compared with `sentencepiece` and `tokenizers`."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from codetok import InputError, LoadedTokenizer, load_tokenizer
from codetok.encoding.encoder import encode_flat
from tests.support.sentencepiece_models import (
    MODELS,
    create_kernel_encoder,
    get_mistral_path,
    load_mistral,
    load_sentencepiece,
    train_sentencepiece,
)

FRAGMENTS = [
    *"ab AZ09\n\r\t'.(_é中²▁\u0301\u00a0🙂🫠\x00",
    *("  ", "    ", " " * 37, "the", "ing", "\r\n", "ab" * 70, "<0x0A>", "<s>", "</s>", "[INST]"),
    *("[REFERENCE_DOC_1]", "[REF]", "<u7>", "<u70>", "<t>", "\n\n", "def "),
]
TEXTS = st.lists(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=30).map("".join), max_size=6
)
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
SPLIT = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}


def build_metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


# The (normaliser, pre-tokenizer) pair that each model family saves.
FORMS = {
    "Llama 2": (
        {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE_SPACES]},
        None,
    ),
    "Mistral": (None, build_metaspace("first", False)),
    "always": (None, build_metaspace("always", False)),
    "split at spaces": (None, build_metaspace("always", True)),
    "never": (None, build_metaspace("never", False)),
    "Gemma 3": (REPLACE_SPACES, SPLIT),
}


@cache
def load_mistral_encoders(version):
    return create_kernel_encoder(load_mistral(version)), load_sentencepiece(
        get_mistral_path(version)
    )


@cache
def build_encoder_for_form(form):
    definition = json.loads(load_mistral().definition)
    definition["normalizer"], definition["pre_tokenizer"] = FORMS[form]
    backend = Tokenizer.from_str(json.dumps(definition))
    added = ["<t>", "\n\n", *(f"<u{n}>" for n in range(6000))]
    backend.add_tokens([AddedToken(token, normalized=False) for token in added])
    return create_kernel_encoder(LoadedTokenizer(form, backend.to_str()))


def assert_same_ids(encoder, reference, texts):
    expected = reference.encode(texts)
    assert encoder.tokenizer.encode_batch(texts) == expected
    assert encode_flat(encoder, texts).tolist() == expected
    assert [encoder.encode(text).tolist() for text in texts] == expected


@pytest.mark.slow
@pytest.mark.parametrize("version", MODELS)
def test_mistral_ids_match_sentencepiece_on_real_code(version, unseen):
    encoder, reference = load_mistral_encoders(version)
    assert_same_ids(encoder, reference, unseen)
    assert encoder.decode_batch(*encoder.encode_batch(unseen)) == unseen


@pytest.mark.slow
@pytest.mark.parametrize("version", MODELS)
@given(TEXTS)
def test_mistral_ids_match_sentencepiece_on_any_text(version, texts):
    encoder, reference = load_mistral_encoders(version)
    assert_same_ids(
        encoder, reference, [text for text in texts if text not in encoder.tokenizer.added_tokens]
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@given(TEXTS, st.booleans())
def test_each_space_handling_matches_tokenizers_with_thousands_of_added_tokens(
    form, texts, parse_special
):
    encoder = build_encoder_for_form(form)
    expected = encoder.tokenizer.encode_batch(texts, parse_special=parse_special)
    assert encode_flat(encoder, texts, parse_special=parse_special).tolist() == expected
    assert [
        encoder.encode(text, parse_special=parse_special).tolist() for text in texts
    ] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"add_dummy_prefix": False},
        {"split_by_whitespace": False},
        {"user_defined_symbols": ["<t>", "self", "\n"], "split_digits": True},
    ],
    ids=str,
)
def test_ids_match_sentencepiece_with_non_default_trainer_options(options, unseen, tmp_path):
    path = train_sentencepiece(tmp_path / "small.model", **options)
    assert_same_ids(
        create_kernel_encoder(path),
        load_sentencepiece(path),
        [*unseen, "a<t> <t>b  <t><t>", " self "],
    )


def test_load_tokenizer_applies_the_sentencepiece_normaliser(unseen, tmp_path):
    options = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
    path = train_sentencepiece(tmp_path / "small.model", **options)
    assert load_tokenizer(path).encode_batch(unseen) == load_sentencepiece(path).encode(unseen)


@pytest.mark.slow
def test_load_tokenizer_rejects_unigram_and_corrupt_models(tmp_path):
    unigram = train_sentencepiece(tmp_path / "a.model", model_type="unigram")
    with pytest.raises(InputError, match=r"^(?=.*a\.model).*Unigram"):
        load_tokenizer(unigram)
    (tmp_path / "b.model").write_bytes(get_mistral_path("v1").read_bytes()[:100_001])
    with pytest.raises(InputError, match=r"^(?=.*b\.model)(?!.*Unigram).*SentencePiece"):
        load_tokenizer(tmp_path / "b.model")
