import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from codetok import InputError, LoadedTokenizer, load_tokenizer, push, train_tokenizer
from codetok.common.pretokenizers import QWEN2
from codetok.eval.datasets.gather import SAMPLES_DIRECTORY
from codetok.jobs.prune import prune_tokenizer
from codetok.publish.card import _DERIVATION_NOTES
from codetok.tokenizer.audit import find_unreachable_tokens
from codetok.tokenizer.build import build_tokenizer
from tests.support.corpora import write_jsonl
from tests.support.derived import (
    assert_every_runtime_agrees,
    count_tokens,
    move_special_tokens_last,
    wrap_backend,
)
from tests.support.environment import GPT2, require_hub_tokenizer


@pytest.fixture(scope="module")
def pruned_directory(configure):
    return prune_tokenizer(require_hub_tokenizer(GPT2), 4000, configure()).folder


@pytest.fixture(scope="module")
def pruned(pruned_directory):
    return load_tokenizer(pruned_directory)


def read_id_map(directory):
    return json.loads((directory / "id_map.json").read_text())["old_to_new"]


def test_id_map_preserves_token_bytes(pruned_directory, pruned):
    base = require_hub_tokenizer(GPT2)
    kept = {old: new for old, new in enumerate(read_id_map(pruned_directory)) if new is not None}
    assert len(read_id_map(pruned_directory)) == 50257 and list(kept.values()) == list(range(4000))
    assert [base.token_bytes[old] for old in kept] == pruned.token_bytes
    assert pruned.special_tokens == {"<|endoftext|>": 3999}
    assert find_unreachable_tokens(pruned) == []


@given(st.text())
def test_pruned_tokenizer_round_trips_any_text(pruned, text):
    assert pruned.decode(pruned.encode(text)) == text


def test_prune_compresses_better_than_truncating_merges(pruned, unseen):
    spec = json.loads(require_hub_tokenizer(GPT2).definition)
    spec["model"]["merges"] = spec["model"]["merges"][: 4000 - 257]
    truncated = LoadedTokenizer("cut off", json.dumps(spec))
    assert count_tokens(pruned, unseen) < 0.9 * count_tokens(truncated, unseen)


def test_runtimes_agree_and_card_warns_about_changed_ids(pruned_directory):
    assert_every_runtime_agrees(pruned_directory)
    assert (
        _DERIVATION_NOTES["prune"] in push(pruned_directory, "someone/tokenizer", dry_run=True).card
    )


@pytest.mark.parametrize(
    ("removed_count", "expected"),
    [(1, ["ab", "abc", "xy"]), (2, ["ab", "abc"]), (3, ["ab"]), (4, [])],
)
def test_prune_removes_leaf_tokens_first(removed_count, expected, configure, tmp_path):
    # "ab" is never used alone, but "abc" is made from it. "xy" inherits the uses of "xyz".
    merges = [(b"a", b"b"), (b"ab", b"c"), (b"x", b"y"), (b"xy", b"z")]
    base = wrap_backend(build_tokenizer(merges, QWEN2, ["<|endoftext|>"]))
    path = write_jsonl(tmp_path / "words.jsonl", ["abc\n" * 9 + "xyz\n" * 2 + "xy\n" * 3])
    result = prune_tokenizer(
        base, 261 - removed_count, configure({"path": str(path), "holdout": 0})
    )
    hf_tokenizer = Tokenizer.from_file(str(result.folder / "tokenizer.json"))
    assert [
        hf_tokenizer.id_to_token(id_) for id_ in range(257, hf_tokenizer.get_vocab_size())
    ] == expected


def test_prune_credits_removed_token_occurrences_to_its_parts(configure, tmp_path):
    merges = [(b"x", b"y"), (b"xy", b"z"), (b"a", b"b")]
    base = wrap_backend(build_tokenizer(merges, QWEN2, ["<|endoftext|>"]))
    path = write_jsonl(tmp_path / "words.jsonl", ["ab\n" * 4 + "xyz\n" * 2 + "xy\n" * 3])
    result = prune_tokenizer(base, 258, configure({"path": str(path), "holdout": 0}))
    assert read_id_map(result.folder)[257:] == [257, None, None]


@pytest.mark.parametrize("style", ["template", "roberta"])
def test_prune_remaps_post_processor_ids_and_clears_padding(style, trained, configure):
    backend = move_special_tokens_last(trained())
    start, end = ("<s>", 1991), ("<|endoftext|>", 1990)
    template = processors.TemplateProcessing("<s> $A <|endoftext|>", special_tokens=[start, end])
    backend.post_processor = {
        "template": processors.Sequence([processors.ByteLevel(), template]),
        "roberta": processors.RobertaProcessing(end, start),
    }[style]
    backend.enable_padding(pad_id=1992, pad_token="<tool>", length=4)
    result = prune_tokenizer(wrap_backend(backend), 500, configure())
    hf_tokenizer = Tokenizer.from_file(str(result.folder / "tokenizer.json"))
    tokens = [hf_tokenizer.id_to_token(id_) for id_ in hf_tokenizer.encode("a").ids]
    assert tokens == ["<s>", "a", "<|endoftext|>"] and hf_tokenizer.get_vocab_size() == 500


@pytest.mark.parametrize("size", [-1, 265, 2000, 5000])
def test_prune_rejects_out_of_range_size(size, trained, configure):
    with pytest.raises(InputError, match="--to") as error:
        prune_tokenizer(trained(), size, configure())
    assert re.search(r"\b2,?000\b", str(error.value)) and re.search(r"\b266\b", str(error.value))


def test_prune_preserves_fallback_run_flag(configure):
    base = train_tokenizer(configure(vocab_size=400)).folder
    manifest = json.loads((base / "manifest.json").read_text()) | {"demonstration": True}
    (base / "manifest.json").write_text(json.dumps(manifest))
    assert prune_tokenizer(base, 300, configure()).manifest.demonstration


def test_prune_reports_token_increase_on_bundled_text(cli, trained, corpus):
    result = cli("prune", trained(), "--to", 800, "--data", corpus, "--offline", "--out", "small")
    prose = [
        json.loads(row)["text"]
        for row in (SAMPLES_DIRECTORY / "prose.jsonl").read_text().splitlines()
    ]
    token_increase = count_tokens("small", prose) / count_tokens(trained(), prose) - 1
    [line] = [line for line in result.out.splitlines() if "English prose" in line]
    assert token_increase > 0 and f"{token_increase:.1%} more" in line
