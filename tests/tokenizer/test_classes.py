"""Saved tokenizers keep the defaults that only a transformers tokenizer class defines."""

import inspect
import json

import pytest

from codetok import export, extend_tokenizer, load_config, load_tokenizer
from codetok.tokenizer.classes import DEFAULT_NAMED_TOKENS, LEFT_PADDING_FAMILIES, parse_family
from tests.support.directories import copy_with_edits
from tests.support.environment import GPT2, require_hub_tokenizer

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def load_transformers_named_tokens(directory):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(directory)
    return {role: getattr(loaded, f"{role}_token") for role in ROLES}


def test_default_named_tokens_and_padding_side_match_transformers():
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    classes = {model_type: name for model_type, name in TOKENIZER_MAPPING_NAMES.items() if name}
    classes |= {name: name for name in classes.values()}
    compared_count = 0
    for class_or_type, name in classes.items():
        if parse_family(class_or_type) in DEFAULT_NAMED_TOKENS and name != "TokenizersBackend":
            parameters = inspect.signature(getattr(transformers, name).__init__).parameters
            defaults = {r: getattr(parameters.get(f"{r}_token"), "default", None) for r in ROLES}
            expected = {role: token for role, token in defaults.items() if token}
            assert DEFAULT_NAMED_TOKENS[parse_family(class_or_type)] == expected, class_or_type
            pads_left = getattr(transformers, name).padding_side == "left"
            assert (parse_family(class_or_type) in LEFT_PADDING_FAMILIES) == pads_left, (
                class_or_type
            )
            compared_count += 1
    assert compared_count > 40


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, "FacebookAI/roberta-base", "google-bert/bert-base-cased"])
def test_export_preserves_named_tokens(name, tmp_path):
    original = require_hub_tokenizer(name)
    export(original, "hf", tmp_path / "copy")
    expected = load_transformers_named_tokens(original.directory)
    assert any(expected.values()) and load_transformers_named_tokens(tmp_path / "copy") == expected


def test_extend_preserves_gpt2_eos_token(tmp_path):
    config = load_config(out=tmp_path / "extended")
    extended = extend_tokenizer(require_hub_tokenizer(GPT2), None, config, fim=True)
    assert load_transformers_named_tokens(extended.folder)["eos"] == "<|endoftext|>"


def test_export_preserves_padding_side_of_original_class(trained, tmp_path):
    from transformers import AutoTokenizer

    directory = copy_with_edits(
        trained(), tmp_path / "t", settings={"tokenizer_class": "CohereTokenizerFast"}
    )
    export(directory, "hf", tmp_path / "copy")
    assert AutoTokenizer.from_pretrained(tmp_path / "copy").padding_side == "left"


def test_config_overrides_class_default_even_with_null(trained, tmp_path):
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>", "bos_token": None}
    directory = copy_with_edits(
        trained(), tmp_path / "t", tokenizer_config_json=json.dumps(settings)
    )
    expected = {
        f"{role}_token": t for role, t in load_transformers_named_tokens(directory).items() if t
    }
    assert load_tokenizer(directory).named_tokens == expected
    assert expected == {"eos_token": "<|im_end|>", "unk_token": "<|endoftext|>"}


def test_load_ignores_config_json_when_tokenizer_class_is_set(trained, tmp_path):
    directory = copy_with_edits(trained(), tmp_path / "t", config_json="// not JSON")
    assert load_tokenizer(directory).named_tokens == load_tokenizer(trained()).named_tokens
