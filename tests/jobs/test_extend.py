import json
import re

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from codetok import (
    FimEncoder,
    InputError,
    LoadedTokenizer,
    load_tokenizer,
    push,
    train_tokenizer,
    verify,
)
from codetok.engine.runner import JobRunner
from codetok.jobs.extend import extend_tokenizer
from codetok.jobs.prune import prune_tokenizer
from codetok.publish.card import _DERIVATION_NOTES
from codetok.tokenizer.audit import find_missing_bytes, find_unreachable_tokens
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.derived import (
    assert_every_runtime_agrees,
    count_tokens,
    move_special_tokens_last,
    read_files,
    wrap_backend,
)
from tests.support.environment import GPT2, OLMO2, SMOLLM2, require_hub_tokenizer
from tests.support.pages import AWKWARD_TEXTS


@pytest.fixture(scope="module")
def gpt2_extended(configure):
    return extend_tokenizer(require_hub_tokenizer(GPT2), 1000, configure(), fim=True)


def assert_extends(base, directory, add):
    new = load_tokenizer(directory)
    assert new.vocab_size == base.vocab_size + add
    assert base.vocab.items() <= new.vocab.items()
    assert base.special_tokens.items() <= new.special_tokens.items()
    assert find_unreachable_tokens(new) == []
    return new


@pytest.mark.slow
def test_extend_preserves_gpt2_ids_and_improves_compression(gpt2_extended, unseen):
    base = require_hub_tokenizer(GPT2)
    new = assert_extends(base, gpt2_extended.folder, 1000)
    assert count_tokens(new, unseen) < 0.65 * count_tokens(base, unseen)
    assert new.named_tokens["eos_token"] == "<|endoftext|>"
    assert_every_runtime_agrees(gpt2_extended.folder)


def test_new_token_parts_reproduce_base_encoding(gpt2_extended, unseen):
    base, new = require_hub_tokenizer(GPT2), load_tokenizer(gpt2_extended.folder)
    new_tokens = json.loads((gpt2_extended.folder / "new_tokens.json").read_text())["tokens"]
    parts = {token["id"]: token["parts"] for token in new_tokens}
    assert list(parts) == list(range(50257, 51257))
    assert all(base.decode(old) == new.decode([id_]) for id_, old in parts.items())
    ids = new.encode(unseen[0])
    assert [old for id_ in ids for old in parts.get(id_, [id_])] == base.encode(unseen[0])


def test_fim_tokens_are_added_once(gpt2_extended, configure):
    new = load_tokenizer(gpt2_extended.folder)
    assert list(new.special_tokens)[1:] == ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]
    FimEncoder(new)  # Raises if the FIM tokens are missing.
    extended_twice = extend_tokenizer(new, 5, configure(), fim=True)
    assert load_tokenizer(extended_twice.folder).special_tokens == new.special_tokens


@pytest.mark.slow
def test_card_describes_extension(gpt2_extended):
    card = push(gpt2_extended.folder, "someone/tokenizer", dry_run=True).card
    assert any("`extend`" in line and f"| `{GPT2}`" in line for line in card.splitlines())
    assert _DERIVATION_NOTES["extend"] in card and _DERIVATION_NOTES["prune"] not in card


def test_extend_handles_accents_and_keyword_prefixes(configure, tmp_path):
    base = require_hub_tokenizer(GPT2)
    path = write_jsonl(tmp_path / "words.jsonl", ["größe\nret\n" * 50])
    result = extend_tokenizer(base, 10, configure({"path": str(path), "holdout": 0}))
    new = load_tokenizer(result.folder)
    assert len(new.encode("größe")) == len(new.encode("ret")) == 1
    assert new.decode(new.encode("die größe")) == "die größe"
    assert new.encode("return a secret") == base.encode("return a secret")


def test_extending_equals_training_at_the_larger_size(configure):
    small, large = (train_tokenizer(configure(vocab_size=size)) for size in (800, 1500))
    result = extend_tokenizer(small.folder, 700, configure())
    assert json.loads(load_tokenizer(result.folder).definition) == json.loads(
        load_tokenizer(large.folder).definition
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pretokenizer_name"), [(SMOLLM2, "starcoder"), (OLMO2, "llama3")])
def test_extend_preserves_template_and_adds_missing_bytes(name, pretokenizer_name, configure):
    base = require_hub_tokenizer(name)
    result = extend_tokenizer(base, 200, configure())
    new = assert_extends(base, result.folder, 200)
    assert (
        result.manifest.splitter == pretokenizer_name and result.tokens_after < result.tokens_before
    )
    assert (new.chat_template, new.named_tokens) == (base.chat_template, base.named_tokens)
    assert find_missing_bytes(new) == []
    assert all(new.decode(new.encode(text)) == text for text in AWKWARD_TEXTS)


def test_added_tokens_outside_the_model_keep_their_ids(trained, configure):
    base = wrap_backend(move_special_tokens_last(trained()))
    new = assert_extends(base, extend_tokenizer(base, 50, configure()).folder, 50)
    assert new.encode("<s><tool>", parse_special=True) == [1991, 1992]
    assert "<tool>" not in new.special_tokens


def test_extend_and_prune_support_multiple_merges_per_token(trained, configure):
    spec = json.loads(load_tokenizer(trained()).definition)
    vocab = load_tokenizer(trained()).ordinary_tokens
    splits = [(token[:index], token[index:]) for token in vocab for index in range(1, len(token))]
    merges = [pair for pair in splits if set(pair) <= vocab.keys()]
    spec["model"] |= {"ignore_merges": True, "merges": merges}
    base = LoadedTokenizer("base", json.dumps(spec))
    extended = extend_tokenizer(base, 300, configure())
    assert_extends(base, extended.folder, 300)
    assert extended.tokens_after < extended.tokens_before
    pruned = load_tokenizer(prune_tokenizer(extended.folder, 700, configure()).folder)
    assert pruned.vocab_size == 700 and verify(pruned, long_runs=False).passed


def test_extend_applies_custom_pretokenizer_and_normalizer(trained, configure, tmp_path):
    backend = load_tokenizer(trained()).create_backend()
    backend.normalizer = normalizers.Lowercase()
    # Digits runs on byte-level text, so it splits "ò", whose second byte maps to "²".
    steps = [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(), pre_tokenizers.Digits()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    texts = [*read_stdlib_documents(5), "PERÒ " * 500]
    path = write_jsonl(tmp_path / "code.jsonl", texts)
    result = extend_tokenizer(
        wrap_backend(backend), 100, configure({"path": str(path), "holdout": 0})
    )
    new = assert_extends(wrap_backend(backend), result.folder, 100)
    assert result.manifest.lossy and result.manifest.splitter == "inherited"
    words = {w for t in texts for w, _ in backend.pre_tokenizer.pre_tokenize_str(t.lower())}
    assert all(any(token in word for word in words) for token in list(new.ordinary_tokens)[-100:])


@pytest.mark.parametrize("command", [["extend", "--add", 50], ["prune", "--to", 400]])
def test_base_in_output_directory_is_not_modified(cli, corpus, tmp_path, command, monkeypatch):
    common_flags = ("--offline", "--data", corpus)
    cli("train", *common_flags, "--set", "training.vocab_size=500")
    before = read_files(tmp_path / "artefacts")
    with monkeypatch.context() as patch:
        patch.setattr(JobRunner, "run", None)  # Reading the corpus again would raise TypeError.
        result = cli(*command, *common_flags, "--json")
    assert result.status == 0
    assert read_files(tmp_path / "artefacts") == before
    first_output = json.loads(result.out)
    assert first_output["manifest"]["made_by"] == command[0]
    assert load_tokenizer(tmp_path / first_output["folder"]).vocab_size in (550, 400)
    assert cli("prune", first_output["folder"], "--to", 300, *common_flags).status == 0
    assert read_files(tmp_path / "artefacts") == before
    assert load_tokenizer(tmp_path / first_output["folder"]).vocab_size in (550, 400)


@pytest.mark.parametrize("command", [["extend", "--add", 50], ["prune", "--to", 400]])
@pytest.mark.parametrize("kind", ["WordPiece", "Unigram", "BPE"])
def test_extend_and_prune_reject_unsupported_models(cli, corpus, tmp_path, command, kind):
    Tokenizer(getattr(models, kind)()).save(str(tmp_path / "other.json"))
    result = cli(*command, "other.json", "--offline", "--data", corpus)
    assert result.status == 2 and kind in result.err and "byte-level BPE" in result.err
    assert not (tmp_path / "artefacts").exists()


def test_extend_rejects_counts_from_different_pretokenizer(trained, configure):
    counts = train_tokenizer(configure(splitter="gpt2", vocab_size=300)).folder
    with pytest.raises(InputError, match=r"\bgpt2\b.*\bqwen2\b|\bqwen2\b.*\bgpt2\b"):
        extend_tokenizer(trained(), 10, configure({"path": str(counts), "kind": "counts"}))


@pytest.mark.parametrize("add", [-1, 2, 10**9])
def test_extend_rejects_out_of_range_count(add, configure):
    with pytest.raises(InputError, match="--add") as error:
        extend_tokenizer(require_hub_tokenizer(GPT2), add, configure(), fim=True)
    assert re.search(r"\b3\b", str(error.value)) and "FIM" in str(error.value)


def test_extend_adds_special_tokens_pad_token_and_template(cli, tmp_path):
    from transformers import AutoTokenizer

    flags = ["--special", "<think>", "--special", "</think>", "--pad-token", "<|pad|>"]
    run = cli(
        "extend",
        require_hub_tokenizer(GPT2).directory,
        *flags,
        "--chat-template",
        "chatml",
        "--offline",
    )
    assert run.status == 0, run.err
    auto_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "artefacts")
    new = ["<think>", "</think>", "<|pad|>", "<|im_start|>", "<|im_end|>"]
    assert auto_tokenizer("".join(new))["input_ids"] == list(range(50257, 50262))
    assert (auto_tokenizer.pad_token, auto_tokenizer.eos_token, len(auto_tokenizer)) == (
        "<|pad|>",
        "<|endoftext|>",
        50262,
    )
    assert (
        auto_tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"][0]
        == 50260
    )


def test_training_keys_are_applied_or_rejected(cli, trained, corpus, tmp_path):
    keys = ["pad_token=<pad>", "special_tokens=[<a>, <b>]", "chat_template=llama3"]
    flags = [f"--set=training.{key}" for key in keys]
    assert cli("extend", trained(), "--add", 20, "--data", corpus, *flags).status == 0
    new = load_tokenizer(tmp_path / "artefacts")
    assert (new.vocab_size, new.named_tokens["pad_token"]) == (2020, "<pad>")
    assert {
        "<a>",
        "<b>",
        "<|eot_id|>",
    } < new.special_tokens.keys() and "<|eot_id|>" in new.chat_template
    for command in (["extend", "--add", 5], ["prune", "--to", 500]):
        run = cli(*command, trained(), "--data", corpus, "--set", "training.splitter=gpt2")
        assert run.status == 2 and "training.splitter" in run.err


def test_existing_token_marked_special_keeps_its_id(trained, configure):
    base = load_tokenizer(trained())
    new = load_tokenizer(extend_tokenizer(base, None, configure(), special=["self"]).folder)
    assert new.vocab == base.vocab and "self" in new.special_tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--add.*--special"),
        ({"pad_token": "<|endoftext|>"}, r"<\|endoftext\|>"),
        ({"special": ["größe"]}, "größe"),
    ],
)
def test_extend_rejects_invalid_control_tokens(options, message, trained, configure):
    with pytest.raises(InputError, match=message):
        extend_tokenizer(trained(), None, configure(), **options)
