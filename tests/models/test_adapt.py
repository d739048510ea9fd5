"""`adapt`, checked against transformers and `safetensors`."""

import json
import re
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from codetok import (
    CodetokError,
    InputError,
    LoadedTokenizer,
    adapt_model,
    extend_tokenizer,
    load_tokenizer,
    prune_tokenizer,
)
from codetok.models.embedding_rows import EmbeddingPlan
from tests.support.derived import read_files
from tests.support.directories import write_model_directory
from tests.support.environment import require_library
from tests.support.models import change_json, compute_logits, load_hf_model, save_random_model
from tests.support.tiny import build_tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_runtimes")
EMBEDDING_NAME = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def new_tokenizer(trained, configure):
    """A pruned and then extended tokenizer, so that rows are dropped, moved and created."""
    pruned = prune_tokenizer(trained(), 1500, configure()).folder
    return extend_tokenizer(pruned, 100, configure(), special=["<think>"]).folder


@pytest.fixture
def model(trained, tmp_path):
    directory = write_model_directory(trained(), tmp_path / "model")
    save_file(
        {EMBEDDING_NAME: np.arange(6000, dtype="f4").reshape(-1, 3)},
        directory / "model.safetensors",
    )
    return directory


def load_tensors(directory):
    load = require_library("safetensors.torch").load_file
    return {name: t for path in directory.glob("*.safetensors") for name, t in load(path).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True, "dtype": "bfloat16"},
        {"vocab_size": 2048, "dtype": "float16", "shard": "100KB"},
        {"kind": "phi"},  # It has an output bias.
    ],
    ids=["tied", "padded and sharded", "bias"],
)
def test_kept_rows_are_exact_and_new_rows_are_means(
    options, trained, new_tokenizer, tmp_path, torch
):
    old, new = load_tokenizer(trained()), load_tokenizer(new_tokenizer)
    source = save_random_model(trained(), tmp_path / "a", **options)
    files = read_files(source)
    result = adapt_model(source, new_tokenizer, tmp_path / "b", pad_to_multiple_of=128)
    assert read_files(source) == files and result.verification.passed
    pairs = [(old.vocab[t], id_) for t, id_ in new.vocab.items() if t in old.vocab]
    old_ids, new_ids = map(list, zip(*pairs, strict=True))
    assert old_ids != new_ids and result.rows_made > 0
    assert (result.rows, result.rows_kept, result.padding_rows) == (1664, len(pairs), 64)
    assert result.rows_dropped == options.get("vocab_size", 2000) - len(pairs)
    assert result.new_ids == sorted(set(range(1600)) - set(new_ids))
    old_tensors, new_tensors = load_tensors(source), load_tensors(result.folder)
    assert old_tensors.keys() == new_tensors.keys()
    for name, tensor in old_tensors.items():
        if name not in result.tensors:
            assert torch.equal(tensor, new_tensors[name])
            continue
        assert new_tensors[name].dtype == tensor.dtype and torch.equal(
            tensor[old_ids], new_tensors[name][new_ids]
        )
        for id_, ids in ((new.vocab["<think>"], old.encode("<think>")), (1663, range(2000))):
            mean = tensor[list(ids)].double().mean(0).to(tensor.dtype)
            torch.testing.assert_close(new_tensors[name][id_], mean)
    torch.testing.assert_close(
        compute_logits(load_hf_model(result.folder), new_ids[::40])[:, new_ids],
        compute_logits(load_hf_model(source), old_ids[::40])[:, old_ids],
    )
    if "shard" in options:
        index = json.loads((result.folder / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(t.nbytes for t in new_tensors.values())


def test_plan_matches_special_tokens_by_literal_then_by_role():
    old = build_tiny_tokenizer("a|b", special=("</s>", "<fim_prefix>", "<x>", "ab>"))
    new = build_tiny_tokenizer("a|b", "ab|>", special=("<x>", "<|fim_prefix|>", "<|endoftext|>"))
    plan = EmbeddingPlan.from_tokenizers(old, new, new.vocab_size)
    assert [plan.new_to_old_id[id_] for id_ in range(3)] == [2, 1, 0]
    assert plan.matched_by_role == {"<|endoftext|>": "</s>", "<|fim_prefix|>": "<fim_prefix>"}
    assert plan.subtoken_ids == {new.vocab["ab>"]: [old.vocab["ab"], old.vocab[">"]]}


def test_new_pad_token_does_not_share_eos_row():
    old, new = (
        build_tiny_tokenizer(special=("</s>",)),
        build_tiny_tokenizer(special=("</s>", "<pad>")),
    )
    old.settings, new.settings = {"pad_token": "</s>"}, {"pad_token": "<pad>"}
    assert list(EmbeddingPlan.from_tokenizers(old, new, new.vocab_size).subtoken_ids) == [1]


def test_plan_matches_sentencepiece_tokens_by_bytes_and_falls_back_to_mean():
    vocab = {"<unk>": 0, "<0x61>": 1, "<0xC3>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    new = build_tiny_tokenizer(" |a", " a|b", "b|b")
    plan = EmbeddingPlan.from_tokenizers(
        LoadedTokenizer("old", backend.to_str()), new, new.vocab_size
    )
    table = plan.apply(np.arange(7, dtype="f4") ** 2, "bias")
    expected = {b"a": 16, b"\xc3": 4, b" a": 36, b" ab": (36 + 25) / 2, b"bb": 25, b"z": 13}
    assert {token: table[new.token_bytes.index(token)] for token in expected} == expected


def test_adapt_remaps_added_token_id_under_any_key_and_drops_pruned_suppress_tokens(
    trained, configure, tmp_path
):
    old = extend_tokenizer(trained(), None, configure(), special=["<image>"]).folder
    new = load_tokenizer(prune_tokenizer(old, 300, configure()).folder)
    model = write_model_directory(
        old, tmp_path / "model", image_start_id=2000, suppress_tokens=[1999, 2000]
    )
    save_file({EMBEDDING_NAME: np.ones((2001, 3), "f4")}, model / "model.safetensors")
    config = json.loads(
        (adapt_model(model, new, tmp_path / "out").folder / "config.json").read_text()
    )
    assert config["image_start_id"] == new.vocab["<image>"] < 300
    assert config["suppress_tokens"] == [new.vocab["<image>"]]


def test_adapt_remaps_every_id_in_both_configs(model, trained, tmp_path):
    old, new = (
        load_tokenizer(trained()),
        build_tiny_tokenizer(special=("<|im_end|>", "<|pad|>", "<|endoftext|>")),
    )
    new.chat_template, new.settings = old.chat_template, old.settings
    old_id, new_id = old.vocab["a"], new.vocab["a"]

    def build_settings(token_id):
        id_settings = {
            "suppress_tokens": [token_id],
            "bad_words_ids": [[token_id, token_id]],
            "sequence_bias": [[[token_id], 5]],
        }
        id_settings |= {
            "lang_to_id": {"<|en|>": token_id},
            "task_to_id": {"transcribe": token_id},
            "layer_id": 8,
        }
        return id_settings | {
            "forced_decoder_ids": [[1, token_id]],
            "image_token_index": -200,
            "top_k": old_id,
        }

    text_config = {"vocab_size": 2000, "sep_token_id": old_id}
    change_json(model / "config.json", pad_token_id=7, eos_token_id=0, text_config=text_config)
    generation = json.dumps(
        build_settings(old_id) | {"eos_token_id": 0, "bos_token_id": 0}, indent=1
    )
    (model / "generation_config.json").write_text("\ufeff" + generation, newline="\r\n")
    output_directory = adapt_model(model, new, tmp_path / "out").folder
    assert json.loads((output_directory / "generation_config.json").read_text()) == build_settings(
        new_id
    ) | {
        "eos_token_id": [2, 0],
        "bos_token_id": 2,
    }
    assert json.loads((output_directory / "config.json").read_text()) == {
        "model_type": "llama",
        "vocab_size": 259,
        "eos_token_id": 2,
        "pad_token_id": 1,
        "text_config": {"vocab_size": 259, "sep_token_id": new_id},
    }
    change_json(model / "config.json", image_token_id=8)
    with pytest.raises(InputError, match="image_token_id") as error:
        adapt_model(model, new, tmp_path / "lost")
    assert error.match(r"\bconfig\.json") and error.match(r"\b8\b.*<\|im_start\|>")
    change_json(model / "config.json", vocab_size="2000")
    with pytest.raises(InputError, match=r"vocab_size.*'2000'"):
        adapt_model(model, new, tmp_path / "text")


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({EMBEDDING_NAME: np.zeros((2000, 3), "i1")}, [EMBEDDING_NAME, "I8"]),
        (
            {EMBEDDING_NAME: np.zeros((2000, 3), "f2"), "lm_head.qweight": np.zeros(9, "i4")},
            ["lm_head.qweight", "I32"],
        ),
        ({"table": np.zeros((2000, 3), "f2")}, ["embedding", "transformers"]),
        (
            {EMBEDDING_NAME: np.zeros((2000, 3), "f2"), "proj.w": np.zeros((3, 2000), "f2")},
            ["proj.w", "[3, 2000]"],
        ),
        ({EMBEDDING_NAME: np.zeros((1900, 3), "f2")}, ["2,000", "1,900", "codetok adapt"]),
        ({EMBEDDING_NAME: np.full((2000, 3), np.nan, "f2")}, [EMBEDDING_NAME, "NaN"]),
        (None, ["pytorch_model.bin", "pickle"]),
    ],
)
def test_adapt_rejects_unsupported_model(tensors, expected, model, new_tokenizer, cli, tmp_path):
    if tensors:
        save_file(tensors, model / "model.safetensors")
    else:
        (model / "model.safetensors").rename(model / "pytorch_model.bin")
    run = cli("adapt", model, new_tokenizer, "--out", "out", "--offline")
    assert run.status == 2 and all(value in run.err for value in expected), run.err
    assert not list(tmp_path.glob("out/*"))


def test_adapt_never_overwrites_and_can_be_rerun_after_failure(model, new_tokenizer, tmp_path):
    files = read_files(model)
    for output_directory in (model, model / "config.json", model / "config.json/x", new_tokenizer):
        with pytest.raises(InputError, match="--out"):
            adapt_model(model, new_tokenizer, output_directory)
    assert read_files(model) == files

    def raise_disk_full(update):
        raise OSError(28, "No space left on device")

    with pytest.raises(CodetokError, match="No space left"):
        adapt_model(model, new_tokenizer, tmp_path / "out", progress=raise_disk_full)
    assert read_files(tmp_path / "out") == {}
    (partial_file := tmp_path / "out/.0123456789ab.part").write_text("half")
    assert (
        adapt_model(model, new_tokenizer, tmp_path / "out").rows == 1600
        and not partial_file.exists()
    )


@pytest.mark.slow
def test_adapt_peak_memory_is_independent_of_other_tensors(model, new_tokenizer, tmp_path):
    large_tensors = {"model.layers.0.mlp.weight": np.ones(20_000_000, "f4")}
    save_file(load_file(model / "model.safetensors") | large_tensors, model / "model.safetensors")
    adapt_model(model, new_tokenizer, tmp_path / "imports")
    tracemalloc.start()
    try:
        adapt_model(model, new_tokenizer, tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def test_adapt_command_accepts_hub_id_and_reports_changes(model, new_tokenizer, hub, cli, tmp_path):
    hub.models["me/m"] = read_files(model) | {"LICENSE": b"Terms", "model.onnx": b"old"}
    run = cli("adapt", "me/m", new_tokenizer, "--out", "out")
    assert run.status == 0 and re.search(rf"{EMBEDDING_NAME}.*2,000.*1,600", run.out)
    assert "model.onnx" in run.out and re.search(r"(?i)\btrain\b", run.out)
    assert (tmp_path / "out/LICENSE").read_text() == "Terms"
    assert load_file(tmp_path / "out/model.safetensors")[EMBEDDING_NAME].shape == (1600, 3)
    change_json(model / "config.json", bos_token_id=74)
    run = cli("adapt", model, new_tokenizer, "--out", "failed", "--json")
    verification = json.loads(run.out)["verification"]
    assert run.status == 1 and verification["faults"][0]["code"] == "wrong-role-id"
    assert re.search(r"bos_token_id.*\b74\b.*'a'", verification["failures"][0])
