import json
import re

import pytest

from codetok import load_tokenizer
from codetok.common.pretokenizers import GPT2
from codetok.config import SPECIAL_TOKENS
from codetok.tokenizer.pretokenization import find_llama_cpp_name
from codetok.verification.compare import compare_tokenizers
from tests.support.directories import copy_with_edits, write_tokenizer_directory
from tests.support.environment import OLMO2, require_hub_tokenizer

BYTE_LEVEL_PRETOKENIZER = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}


def compare_by_part(first, second):
    comparison = compare_tokenizers(load_tokenizer(first), load_tokenizer(second))
    assert comparison.changes_ids == any(
        difference.changes_ids for difference in comparison.differences
    )
    return {difference.part: difference for difference in comparison.differences}


@pytest.mark.slow
def test_compare_detects_missing_regex_in_olmo_2_copy(tmp_path, cli, monkeypatch):
    olmo = require_hub_tokenizer(OLMO2)
    copy = copy_with_edits(
        olmo.directory, tmp_path / "copy", {"pre_tokenizer": BYTE_LEVEL_PRETOKENIZER}
    )
    # The runtimes are tested separately, and are slow on 100,000 tokens.
    monkeypatch.setattr("codetok.verification.verify._check_runtimes", lambda *arguments: [])
    run = cli("verify", olmo.directory, "--against", copy, "--json", "--offline")
    result, changed = json.loads(run.out), load_tokenizer(copy)
    [difference] = result["against"]["differences"]
    text = difference["example"]["text"]
    assert run.status == 1 and difference["part"] == "pre-tokenizer" and len(text) <= 4
    assert difference["example"]["expected"]["ids"] == olmo.encode(text)
    assert difference["example"]["found"]["ids"] == changed.encode(text) != olmo.encode(text)
    assert (result["llama_cpp_name"], find_llama_cpp_name(changed)) == ("dbrx", "gpt-2")
    assert any("<|system|>, <|user|>, <|assistant|>" in w["message"] for w in result["warnings"])


def test_compare_finds_no_difference_in_same_tokenizer(trained):
    assert compare_by_part(trained(), trained()) == {}


def test_equivalent_pretokenizer_changes_no_ids(trained, tmp_path):
    split = {"type": "Split", "pattern": {"Regex": GPT2.pattern}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, BYTE_LEVEL_PRETOKENIZER | {"use_regex": False}]
    equivalent_spec = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    differences = compare_by_part(
        trained("gpt2"), copy_with_edits(trained("gpt2"), tmp_path / "t", equivalent_spec)
    )
    assert (
        not differences["pre-tokenizer"].changes_ids
        and differences["pre-tokenizer"].example is None
    )


def test_compare_shows_boundaries_that_no_merge_crosses(tmp_path):
    first = write_tokenizer_directory(tmp_path / "one", "a|b")
    difference = compare_by_part(
        first, copy_with_edits(first, tmp_path / "two", {"pre_tokenizer": BYTE_LEVEL_PRETOKENIZER})
    )["pre-tokenizer"]
    assert not difference.changes_ids
    assert difference.example.expected.pieces != difference.example.found.pieces


def test_reordered_merges_change_ids(tmp_path):
    first = write_tokenizer_directory(tmp_path / "one", "q|j", "j|z")
    model = json.loads(load_tokenizer(first).definition)["model"]
    second = copy_with_edits(
        first, tmp_path / "two", {"model": model | {"merges": model["merges"][::-1]}}
    )
    [difference] = compare_by_part(first, second).values()
    assert (difference.part, difference.example.text) == ("merges", "qjz")


def test_compare_reports_extra_token(tmp_path):
    differences = compare_by_part(
        write_tokenizer_directory(tmp_path / "one", "a|b"),
        write_tokenizer_directory(tmp_path / "two", "a|b", "q|j"),
    )
    assert re.findall("'(.*?)'", differences["vocabulary"].summary) == ["qj"]
    reverse = compare_by_part(tmp_path / "two", tmp_path / "one")
    assert reverse["vocabulary"].summary != differences["vocabulary"].summary
    assert differences["vocabulary"].example.text == differences["merges"].example.text == "qj"


LSTRIP_FLAGS = {
    "single_word": False,
    "lstrip": True,
    "rstrip": False,
    "normalized": False,
    "special": True,
}
LSTRIP_TOKENS = [
    {"id": id_, "content": token} | LSTRIP_FLAGS for id_, token in enumerate(SPECIAL_TOKENS)
]
BOS_POST_PROCESSOR = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "b", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"b": {"id": "b", "ids": [0], "tokens": ["<|endoftext|>"]}},
}


@pytest.mark.parametrize(
    ("changes", "part", "changes_ids"),
    [
        ({"spec": {"normalizer": {"type": "NFKC"}}}, "normaliser", True),
        ({"spec": {"post_processor": BOS_POST_PROCESSOR}}, "post-processor", True),
        ({"spec": {"post_processor": None}}, "post-processor", False),
        ({"spec": {"added_tokens": LSTRIP_TOKENS}}, "special tokens", True),
        ({"settings": {"eos_token": "<|im_end|>"}}, "special tokens", True),
        ({"settings": {"pad_token": "<|fim_pad|>"}}, "special tokens", False),
        ({"chat_template_jinja": "{{ messages[0].content }}!"}, "template", True),
        ({"chat_template_jinja": "{# a #}{{ messages[0].content }}"}, "template", False),
    ],
)
def test_compare_reports_each_component_and_its_effect_on_ids(changes, part, changes_ids, tmp_path):
    first = write_tokenizer_directory(tmp_path / "one", "a|b", template="{{ messages[0].content }}")
    differences = compare_by_part(first, copy_with_edits(first, tmp_path / "two", **changes))
    assert differences[part].changes_ids == changes_ids
    assert [name for name in differences if differences[name].changes_ids] == [part] * changes_ids
