"""Many model architectures, checked against transformers.

`benchmarks.architectures` covers all of them.
"""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from codetok import InputError, adapt_model, extend_tokenizer
from codetok.verification.sizes import WEIGHT_SHAPES_LABEL
from tests.support.architectures import (
    build_tiny_model,
    can_run,
    compute_outcome,
    compute_text_logits,
    load_with_all_weights,
    save_tiny_model,
)
from tests.support.directories import copy_with_edits, write_model_directory
from tests.support.environment import require_library
from tests.support.models import change_json, save_random_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]
MODEL_TYPES = """llama gpt2 gpt_neox ctrl phi mamba rwkv bert rembert qwen3_moe gemma3 gemma4
    gemma3n_text llava ovis2 moshi t5gemma2 inkling2_text whisper"""


@pytest.fixture(scope="module")
def small_tokenizer(trained):
    return trained(vocab_size=301)


@pytest.fixture(scope="module")
def larger_tokenizer(small_tokenizer, configure):
    return extend_tokenizer(
        small_tokenizer, None, configure(), special=["<|one|>", "<|two|>"]
    ).folder


def list_diagnostic_codes(result):
    return [diagnostic.code for diagnostic in result[0].faults]


@pytest.mark.parametrize("model_type", MODEL_TYPES.split())
def test_model_passes_verify_fails_when_too_small_and_runs_after_adapt(
    model_type, small_tokenizer, larger_tokenizer, tmp_path, no_runtimes
):
    model = save_tiny_model(model_type, small_tokenizer, tmp_path / "m")
    assert compute_outcome(model_type, model, tmp_path / "m", larger_tokenizer) == (
        True,
        "failed",
        None,
    )


def test_adapt_rejects_per_token_expert_table(
    small_tokenizer, larger_tokenizer, tmp_path, no_runtimes
):
    model = save_tiny_model("deepseek_v4", small_tokenizer, tmp_path / "m")
    assert (
        "tid2eid" in compute_outcome("deepseek_v4", model, tmp_path / "m", larger_tokenizer).refusal
    )


def test_llama_vision_image_token_uses_row_beyond_vocabulary(
    trained, configure, run_verify, tmp_path
):
    with_image = extend_tokenizer(trained(vocab_size=300), None, configure(), special=["<|image|>"])
    directory = shutil.copytree(with_image.folder, tmp_path / "m")
    build_tiny_model("mllama", 300).save_pretrained(directory)
    change_json(directory / "config.json", image_token_index=300)
    assert list_diagnostic_codes(run_verify(directory)) == []
    larger_tokenizer = extend_tokenizer(directory, None, configure(), special=["<|x|>"]).folder
    adapted = adapt_model(directory, larger_tokenizer, tmp_path / "out").folder
    old_model, new_model = (load_with_all_weights("mllama", path) for path in (directory, adapted))
    old_table, new_table = (model.get_input_embeddings().weight for model in (old_model, new_model))
    assert (
        len(new_table) == 310
        and new_table[:301].equal(old_table[:301])
        and can_run(new_model, [20, 301])
    )
    shutil.copy(larger_tokenizer / "tokenizer.json", directory)
    assert list_diagnostic_codes(run_verify(directory)) == ["too-few-output-rows"]


def test_gemma_3_image_token_needs_no_row(small_tokenizer, configure, run_verify, tmp_path):
    with_image = extend_tokenizer(
        small_tokenizer, None, configure(), special=["<image_soft_token>"]
    ).folder
    directory = write_model_directory(with_image, tmp_path / "m", 301)
    assert list_diagnostic_codes(run_verify(directory)) == ["too-few-rows"]
    change_json(directory / "tokenizer_config.json", image_token="<image_soft_token>")
    assert list_diagnostic_codes(run_verify(directory)) == []


@pytest.mark.parametrize(
    ("model_type", "expected"), [("gemma4", ["too-few-rows"]), ("gemma3n_text", [])]
)
def test_smaller_per_layer_table_fails_unless_architecture_allows_it(
    model_type, expected, small_tokenizer, larger_tokenizer, run_verify, tmp_path
):
    model = save_tiny_model(
        model_type, small_tokenizer, tmp_path / "m", vocab_size_per_layer_input=299
    )
    assert model_type != "gemma4" or not can_run(model, [20, 300])
    assert list_diagnostic_codes(run_verify(tmp_path / "m")) == expected
    with pytest.raises(InputError, match="per_layer"):
        adapt_model(tmp_path / "m", larger_tokenizer, tmp_path / "out")
    (tmp_path / "m/model.safetensors").unlink()
    assert list_diagnostic_codes(run_verify(tmp_path / "m")) == expected


def test_verify_checks_the_weight_files_that_transformers_loads(
    small_tokenizer, larger_tokenizer, run_verify, tmp_path
):
    directory = save_random_model(small_tokenizer, tmp_path / "m", shard="50KB", eos_token_id=9)
    stale_files = {path.name: path.read_bytes() for path in directory.glob("model*")}
    model = load_with_all_weights("llama", directory)
    model.resize_token_embeddings(303)
    model.save_pretrained(directory)
    shutil.copy(larger_tokenizer / "tokenizer.json", directory)
    for names in (["model.safetensors.index.json"], stale_files):
        for name in names:
            (directory / name).write_bytes(stale_files[name])
        assert can_run(load_with_all_weights("llama", directory), [302])
        assert list_diagnostic_codes(run_verify(directory)) == ["stale-weights"]
    adapted = adapt_model(directory, small_tokenizer, tmp_path / "out").folder
    assert [path.name for path in adapted.glob("model*")] == ["model.safetensors"]


def test_verify_fails_untied_model_without_lm_head(small_tokenizer, run_verify, tmp_path):
    directory = save_random_model(
        small_tokenizer, tmp_path / "m", tie_word_embeddings=True, eos_token_id=9
    )
    assert list_diagnostic_codes(run_verify(directory)) == []
    change_json(directory / "config.json", tie_word_embeddings=False)
    with pytest.raises(AssertionError, match="lm_head"):
        load_with_all_weights("llama", directory)
    assert list_diagnostic_codes(run_verify(directory)) == ["missing-head"]
    change_json(directory / "config.json", architectures=["LlamaModel"])
    assert list_diagnostic_codes(run_verify(directory)) == []


def test_verify_reports_unknown_layout_as_not_checked(larger_tokenizer, run_verify, tmp_path):
    directory = write_model_directory(larger_tokenizer, tmp_path / "m", 301, model_type="novel")
    save_file({"lookup.table": np.zeros((301, 4), "f4")}, directory / "model.safetensors")
    result, _, warnings = run_verify(directory)
    assert result.passed and WEIGHT_SHAPES_LABEL in warnings["not-checked"]
    assert result.not_compared == [WEIGHT_SHAPES_LABEL]
    assert not run_verify(directory, strict=True)[0].passed
    tables = {"embed_tokens.weight": np.zeros((310, 4)), "lm_head.weight": np.zeros((303, 4))}
    save_file(tables, directory / "model.safetensors")
    change_json(directory / "config.json", vocab_size=303)
    assert list_diagnostic_codes(run_verify(directory)) == ["not-checked"]
    change_json(directory / "config.json", model_type="llama")
    assert list_diagnostic_codes(run_verify(directory)) == ["sizes-disagree"]


def test_adapt_leaves_separate_vocabulary_unchanged(
    small_tokenizer, larger_tokenizer, run_verify, tmp_path
):
    speaker = {"vocab_size": 40, "eos_token_id": 39, "start_token_id": 38}
    nested = {"thinker_config": {"text_config": {}}, "speaker_config": speaker}
    directory = write_model_directory(
        small_tokenizer, tmp_path / "m", vocab_size=None, model_type="omni", **nested
    )
    row_counts = {"thinker.embed_tokens.weight": 301, "speaker.embed_tokens.weight": 40}
    save_file(
        {name: np.ones((row_count, 4), "f4") for name, row_count in row_counts.items()},
        directory / "model.safetensors",
    )
    assert list_diagnostic_codes(run_verify(directory)) == []
    output_directory = adapt_model(directory, larger_tokenizer, tmp_path / "out").folder
    config = json.loads((output_directory / "config.json").read_text())
    assert config["speaker_config"] == speaker
    assert config["thinker_config"] == {"text_config": {"vocab_size": 303}}
    tensors = load_file(output_directory / "model.safetensors")
    assert [len(tensors[name]) for name in row_counts] == [303, 40]


def test_verify_checks_lora_adapter_with_its_base_model(
    small_tokenizer, larger_tokenizer, run_verify, tmp_path
):
    peft = require_library("peft")
    base = save_random_model(small_tokenizer, tmp_path / "base", eos_token_id=9)

    def save_adapter(name, tokenizer, row_count=301, **options):
        model = load_with_all_weights("llama", base)
        model.resize_token_embeddings(row_count)
        config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)
        directory = shutil.copytree(tokenizer, tmp_path / name)
        peft.get_peft_model(model, config).save_pretrained(directory, save_embedding_layers=False)
        return directory

    assert list_diagnostic_codes(run_verify(save_adapter("plain", small_tokenizer))) == []
    assert list_diagnostic_codes(run_verify(save_adapter("lost", larger_tokenizer, 303))) == [
        "too-few-rows"
    ]
    full_tables = save_adapter(
        "whole", larger_tokenizer, 303, modules_to_save=["embed_tokens", "lm_head"]
    )
    low_rank = save_adapter(
        "low", larger_tokenizer, 303, target_modules=["embed_tokens", "lm_head"]
    )
    assert (
        list_diagnostic_codes(run_verify(full_tables))
        == list_diagnostic_codes(run_verify(low_rank))
        == ["adapter-resizes"]
    )
    assert can_run(peft.AutoPeftModelForCausalLM.from_pretrained(full_tables), [302])
    with pytest.raises(InputError, match="merge_and_unload"):
        adapt_model(full_tables, small_tokenizer, tmp_path / "out")
    base.rename(tmp_path / "moved")
    assert "base_model_name_or_path" in run_verify(tmp_path / "plain")[2]["not-checked"]


def test_image_token_settings_survive_extend_export_and_adapt(
    small_tokenizer, configure, cli, tmp_path
):
    names = {"boi_token": "<|fim_pad|>", "start_image_token": "<|repo_name|>"}
    other_settings = {
        "processor_class": "Gemma3Processor",
        "model_max_length": 77,
        "padding_side": "left",
    }
    secret = "hf_" + "ab12" * 9
    settings = names | other_settings | {"extra_special_tokens": names, "use_auth_token": secret}
    model = write_model_directory(
        copy_with_edits(small_tokenizer, tmp_path / "t", settings=settings), tmp_path / "m"
    )
    (model / "chat_template.json").write_text("{}")
    extended = extend_tokenizer(model, None, configure(), special=["<|x|>"]).folder
    assert cli("export", model, "--format", "hf", "--out", "hf").status == 0
    # `small_tokenizer` has none of these settings.
    adapted = adapt_model(model, small_tokenizer, tmp_path / "out").folder
    for directory in (extended, tmp_path / "hf", adapted):
        auto_tokenizer = require_library("transformers").AutoTokenizer.from_pretrained(directory)
        assert (auto_tokenizer.boi_token_id, auto_tokenizer.start_image_token) == (
            4,
            "<|repo_name|>",
        )
        saved = (directory / "tokenizer_config.json").read_text()
        assert other_settings.items() <= json.loads(saved).items() and secret not in saved
    assert (adapted / "chat_template.json").is_file()


def test_adapt_resizes_bart_bias_along_columns(
    small_tokenizer, larger_tokenizer, tmp_path, no_runtimes
):
    torch, transformers = require_library("torch"), require_library("transformers")
    bart = transformers.BartForConditionalGeneration
    torch.manual_seed(0)
    config = build_tiny_model("bart", 301).config
    config.update({"is_encoder_decoder": True, "is_decoder": False, "forced_eos_token_id": 9})
    old_model = bart(config).eval().requires_grad_(False)
    old_model.final_logits_bias.normal_()
    old_model.save_pretrained(shutil.copytree(small_tokenizer, tmp_path / "m"))
    adapted = adapt_model(tmp_path / "m", larger_tokenizer, tmp_path / "out").folder
    assert load_file(adapted / "model.safetensors")["final_logits_bias"].shape == (1, 303)
    new_model = bart.from_pretrained(adapted).eval().requires_grad_(False)
    kept_logits = compute_text_logits(new_model, [20, 30, 40])[..., :301]
    torch.testing.assert_close(kept_logits, compute_text_logits(old_model, [20, 30, 40]))
