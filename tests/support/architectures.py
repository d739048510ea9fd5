"""Tiny random models of transformers' architectures, and checks of verify and adapt on them."""

import json
import re
import shutil
import warnings
from typing import NamedTuple

from codetok import InputError, adapt_model, load_tokenizer, verify
from tests.support.environment import ROOT, require_library

MAX_PARAMETERS = 20_000_000
# Each size caps the config keys that match its pattern, at any nesting depth.
_SIZES = {
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"(num_|n_)?(attention_|key_value_|kv_|query_|encoder_attention_|decoder_attention_)?heads?": 2,
    r"(v_|global_)?head_dim|d_kv|kv_channels|dim_head|attention_head_dim": 32,
    r"(out_|text_|vision_|output_)?hidden_size|n_embd|d_model|(word_)?embed(ding)?_(proj_)?dim"
    r"|embedding_size|projection_dim|hidden_dim|emb_dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|d_ff|dff|n_inner|d_inner": 96,
    r"(num_|n_|moe_num_)(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"rotary_dim": 16,
    r"(q|kv)_lora_rank": 16,
}
_TEXT_SIZES = ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size", "text_vocab_size")
_OTHER_PART = re.compile("vision|audio|qformer")
_OTHER_CODES = 50
_END_OF_TURN = 9
_TOKEN_ID = re.compile(r".*_token_(id|index)")
_FIRST_FREE_ID = 1  # The test tokenizers have otherwise unused special tokens at ids 1 to 8.


def list_architectures():
    """Map each model type to the name of its Auto class."""
    auto = require_library("transformers").models.auto.modeling_auto
    causal = dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM")
    names = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return causal | dict.fromkeys(names, "AutoModelForImageTextToText")


def get_auto_class(model_type):
    return getattr(require_library("transformers"), list_architectures()[model_type])


def _shrink_config(config, token_count):
    layer_count = config.get("num_hidden_layers")
    shrunk = {}
    for key, value in config.items():
        if not isinstance(key, str):
            return config
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key == "per_layer_config":
            value = {}
        elif key == "mrope_section":
            value = [4, 6, 6]
        elif key == "head_dim" and (value is None or "qk_rope_head_dim" in config):
            value = config.get("qk_rope_head_dim", 32)
        elif isinstance(value, dict):
            value = _shrink_config(value, _OTHER_CODES if _OTHER_PART.match(key) else token_count)
        elif key in _TEXT_SIZES and value:
            value = token_count
        elif key in ("bos_token_id", "decoder_start_token_id"):
            value = 0
        elif key == "eos_token_id":
            value = _END_OF_TURN
        elif key == "pad_token_id":
            value = 7
        elif _TOKEN_ID.fullmatch(key) and type(value) is int and value >= 0:
            value = _FIRST_FREE_ID + len(shrunk) % 6
        elif size is not None and type(value) is int and value > size:
            value = size
        elif isinstance(value, list) and layer_count and len(value) == layer_count > 2:
            value = [value[0], value[-1]]  # one entry for each layer
        shrunk[key] = value
    return shrunk


def build_tiny_model(model_type, token_count, **text_changes):
    """Build a tiny model. Propagate transformers' error if the sizes don't fit the architecture."""
    torch, transformers = require_library("torch"), require_library("transformers")
    with warnings.catch_warnings(action="ignore"):
        default = transformers.CONFIG_MAPPING[model_type]()
        settings = _shrink_config(default.to_dict(), token_count)
        (settings.get("text_config") or settings).update(text_changes)
        config = type(default).from_dict(settings)
        with torch.device("meta"):
            size = get_auto_class(model_type).from_config(config).num_parameters()
        if size > MAX_PARAMETERS:
            raise ValueError(f"{model_type} still has {size:,} parameters")
        torch.manual_seed(0)
        return get_auto_class(model_type).from_config(config).eval().requires_grad_(False)


def compute_text_logits(model, ids):
    """Return the logits for text-only input. An encoder-decoder gets `ids` as both inputs."""
    ids = require_library("torch").tensor([ids])
    decoder_inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, use_cache=False, **decoder_inputs).logits


def save_tiny_model(model_type, tokenizer, directory, **text_changes):
    shutil.copytree(tokenizer, directory)
    model = build_tiny_model(model_type, load_tokenizer(tokenizer).vocab_size, **text_changes)
    model.save_pretrained(directory)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": _END_OF_TURN}))
    load_with_all_weights(model_type, directory)  # Some classes can't reload their own checkpoint.
    return model


def load_with_all_weights(model_type, directory):
    model, report = get_auto_class(model_type).from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval().requires_grad_(False)


def can_run(model, ids):
    try:
        compute_text_logits(model, ids)
    except Exception:
        return False
    return True


def _list_failures(verification):
    return [diagnostic.code for diagnostic in verification.faults if diagnostic.level == "failure"]


def _is_pretokenizer_replaced(directory):
    text = (ROOT / "codetok" / "diagnostics.py").read_text()
    auto = require_library("transformers").AutoTokenizer.from_pretrained(directory)
    auto_ids = auto(text, add_special_tokens=False)["input_ids"]
    return auto_ids != load_tokenizer(directory).encode(text)


class Outcome(NamedTuple):
    """The result of `compute_outcome`.

    `unresized` is "failed", "not compared" or "harmless". `refusal` is `adapt_model`'s error.
    """

    runs_on_text: bool
    unresized: str
    refusal: str | None


def compute_outcome(model_type, model, directory, extended_directory):
    """Check `verify` and `adapt_model` against transformers; a mismatch is an AssertionError.

    `directory` contains the saved `model`, and `extended_directory` contains its tokenizer with
    two extra tokens.
    """
    original_result = verify(directory, long_runs=False)
    # For some model types, AutoTokenizer replaces the pre-tokenizer, so the failure is correct.
    expected_failures = ["other-ids"] if _is_pretokenizer_replaced(directory) else []
    assert _list_failures(original_result) == expected_failures, original_result.failures
    old_ids = [20, 30, 40]
    new_ids = [20, load_tokenizer(extended_directory).vocab_size - 1]
    runs_on_text = can_run(model, old_ids)

    unresized = shutil.copytree(directory, directory.with_name("unresized"))
    shutil.copy(extended_directory / "tokenizer.json", unresized)
    result = verify(unresized, long_runs=False)
    if any(diagnostic.code == "too-few-rows" for diagnostic in result.faults):
        status = "failed"
        assert not can_run(model, new_ids)
    elif "the weights' shapes" in result.not_compared:
        status = "not compared"
    else:
        status = "harmless"
        assert can_run(model, new_ids) == runs_on_text

    try:
        adapted = adapt_model(directory, extended_directory, directory.with_name("adapted"))
    except InputError as refusal:
        return Outcome(runs_on_text, status, str(refusal))
    assert _list_failures(adapted.verification) == expected_failures, adapted.verification.failures
    adapted_model = load_with_all_weights(model_type, adapted.folder)
    if runs_on_text:
        assert compute_text_logits(adapted_model, new_ids).shape[-1] == adapted.rows
        expected = compute_text_logits(load_with_all_weights(model_type, directory), old_ids)
        actual = compute_text_logits(adapted_model, old_ids)[..., : expected.shape[-1]]
        require_library("torch").testing.assert_close(actual, expected)
    return Outcome(runs_on_text, status, None)
