"""`export --with-weights`: llama.cpp must compute what transformers does."""

import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from codetok import InputError, export, load_tokenizer, verify
from tests.support.models import (
    change_json,
    compute_logits,
    generate_greedy,
    load_hf_model,
    save_random_model,
    start_llama_server,
)

pytestmark = pytest.mark.usefixtures("no_runtimes", "torch")
PROMPT = "def add(first, second):\n    total = first + second\n    return total\n\n" * 3
ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3_ROPE = ROPE_SCALING | {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
CASES = {
    f"{model_type} {'tied' if tied else 'untied'}": {
        "kind": model_type,
        "tie_word_embeddings": tied,
    }
    for model_type in ("llama", "mistral", "qwen2", "qwen3")
    for tied in (True, False)
} | {
    "biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "rms_norm_eps": 0.01},
    "padded and sharded": {"vocab_size": 2001, "shard": "200KB", "num_key_value_heads": 4},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama3": {"rope_parameters": LLAMA3_ROPE, "dtype": "float16"},
    "yarn": {"kind": "qwen2", "rope_parameters": ROPE_SCALING | {"rope_type": "yarn"}},
}


@pytest.fixture(scope="module")
def original(trained, tmp_path_factory):
    return save_random_model(trained(), tmp_path_factory.mktemp("llama") / "model")


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def export_with_weights(directory, name="model.gguf"):
    return export(directory, "gguf", directory.parent / name, with_weights=True)[0]


def read_gguf_metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_generation_matches_transformers(case, trained, tmp_path):
    directory = save_random_model(trained(), tmp_path / "model", **CASES[case])
    tokenizer, reference = load_tokenizer(directory), load_hf_model(directory)
    ids = tokenizer.encode(PROMPT)
    # The server rejects a completion that is not valid UTF-8, which a random model can generate.
    banned_ids = [id_ for id_, token in enumerate(tokenizer.token_bytes) if not token.isascii()]
    with start_llama_server(export_with_weights(directory)) as post:
        options = {"temperature": 0, "return_tokens": True, "n_probs": 20}
        options["logit_bias"] = [[id_, False] for id_ in banned_ids]
        response = post("/completion", prompt=PROMPT, n_predict=12, **options)
    assert response["tokens"] == generate_greedy(reference, ids, 12, suppress_tokens=banned_ids)
    top_logprobs = response["completion_probabilities"][0]["top_logprobs"]
    expected = compute_logits(reference, ids)[-1].log_softmax(-1)[
        [entry["id"] for entry in top_logprobs]
    ]
    assert [entry["logprob"] for entry in top_logprobs] == pytest.approx(
        expected.tolist(), abs=0.02
    )


def test_gguf_has_roles_stop_ids_and_template_and_passes_verify(model, llama):
    vocab = load_tokenizer(model).vocab
    change_json(model / "generation_config.json", eos_token_id=[0, vocab["<|im_start|>"]])
    metadata = read_gguf_metadata(path := export_with_weights(model))
    roles = {"eos": "endoftext", "eot": "im_end", "eom": "im_start", "fim_pre": "fim_prefix"}
    for role, token in roles.items():
        assert metadata[f"tokenizer.ggml.{role}_token_id"] == vocab[f"<|{token}|>"]
    assert metadata["tokenizer.chat_template"] == (model / "chat_template.jinja").read_text()
    result = verify(model, against=path, long_runs=False)
    assert result.passed and result.gguf_files[0].status == "passed"
    change_json(model / "generation_config.json", eos_token_id=[1, 8])
    with pytest.raises(InputError, match="eos_token_id") as error:
        export_with_weights(model, "more.gguf")
    assert all(value in str(error.value) for value in ("GGUF", "<|fim_prefix|>", "<|im_start|>"))


def test_transformers_4_config_exports_identical_file(model):
    change_json(model / "config.json", rope_parameters=LLAMA3_ROPE)
    expected, scaling = export_with_weights(model).read_bytes(), LLAMA3_ROPE.copy()
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    change_json(model / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    config = (model / "config.json").read_text().replace(", ", ",\n")
    (model / "config.json").write_text("\ufeff" + config, newline="\r\n")
    assert export_with_weights(model, "older.gguf").read_bytes() == expected


def test_export_warns_about_settings_that_gguf_cannot_store(model, caplog):
    change_json(model / "config.json", model_type="mistral", sliding_window=32)
    change_json(model / "generation_config.json", num_beams=4)
    assert read_gguf_metadata(export_with_weights(model))["llama.context_length"] == 32
    assert "sliding_window" in caplog.text
    assert "num_beams" in caplog.text and "generation_config.json" in caplog.text


def test_llama_cpp_uses_model_sampling_settings(model, caplog):
    settings = {"temperature": 0.625, "top_k": 20, "top_p": 0.75, "min_p": 0.125}
    change_json(model / "generation_config.json", **settings, repetition_penalty=1.25)
    with start_llama_server(export_with_weights(model)) as post:
        server_settings = post("/completion", prompt="x", n_predict=0)["generation_settings"]
    assert server_settings.items() >= (settings | {"repeat_penalty": 1.25}).items()
    assert "generation_config.json" not in caplog.text
    change_json(model / "generation_config.json", do_sample=False)
    assert (
        read_gguf_metadata(export_with_weights(model, "greedy.gguf"))["general.sampling.temp"] == 0
    )
    change_json(model / "generation_config.json", top_k="many")
    with pytest.raises(InputError, match="top_k") as error:
        export_with_weights(model, "odd.gguf")
    assert "generation_config.json" in str(error.value)


def test_export_rejects_nan_and_leaves_no_file(model, tmp_path):
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(InputError, match=r"up_proj\.weight.*NaN"):
        export_with_weights(model)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_verify_fails_truncated_gguf(model, llama):
    path = export_with_weights(model)
    path.write_bytes(path.read_bytes()[:-600_000])
    assert verify(path, long_runs=False).faults[0].code == "damaged-file"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "gemma"}, ["model_type", "'gemma'"]),
        ({"rope_scaling": {"rope_type": "longrope"}}, ["'longrope'"]),
        ({"rope_scaling": ROPE_SCALING | {"type": "yarn", "mscale": 2}}, ["`mscale`"]),
        ({"partial_rotary_factor": 0.5}, ["`partial_rotary_factor`"]),
        ({"rope_interleaved": True}, ["`rope_interleaved`"]),
        ({"hidden_act": "gelu"}, ["hidden_act"]),
        ({"hidden_size": "64"}, ["hidden_size"]),
        ({"model_type": "qwen3", "attention_bias": True}, ["attention_bias", "True"]),
        ({"model_type": "qwen2", "rope_parameters": LLAMA3_ROPE}, ["rope_parameters"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["architectures"]),
        ({"num_hidden_layers": 1}, ["'model.layers.1.", "config.json"]),
        ({"intermediate_size": 128}, ["gate_proj.weight", "[128, 64]", "[96, 64]"]),
        ({"tie_word_embeddings": True}, ["tie_word_embeddings", "lm_head.weight"]),
        ({"eos_token_id": 74}, ["[wrong-role-id]", "eos_token_id", "'a'"]),
    ],
)
def test_export_rejects_unsupported_setting(changes, expected, model, cli, tmp_path):
    change_json(model / "config.json", **changes)
    run = cli("export", model, "--format", "gguf", "--with-weights", "--out", "m.gguf")
    assert run.status == 2 and all(value in run.err for value in expected), run.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_export_rejects_quantized_weights(model):
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].astype(np.int8)
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(InputError, match=r"lm_head\.weight.*\bI8\b"):
        export_with_weights(model)


def test_export_command_reports_omitted_weights_and_never_overwrites_weights(model, trained, cli):
    gguf_arguments = ("--format", "gguf", "--out", "out/")
    assert "--with-weights" not in cli("export", trained(), *gguf_arguments).err
    run = cli("export", trained(), *gguf_arguments, "--with-weights")
    assert run.status == 2 and "safetensors" in run.err
    run = cli("export", model, *gguf_arguments)
    assert run.status == 0 and "--with-weights" in run.err
    assert cli("export", model, *gguf_arguments, "--with-weights").out == "out/model.gguf\n"
    run = cli("export", model, *gguf_arguments, "--with-weights")
    assert run.status == 2 and "out/model.gguf" in run.err and " weights" in run.err
    assert cli("export", model, "--format", "hf", "--out", "hf", "--with-weights").status == 2
