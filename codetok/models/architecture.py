"""Validation of a Llama-like model's config.json against what llama.cpp supports."""

import logging
import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from codetok.errors import InputError
from codetok.models.saved import Array

logger = logging.getLogger(__name__)

CONVERTER_HINT = "Use llama.cpp's converter instead, and run `codetok verify` on its result."
# transformers' defaults for absent keys, where they differ from those of `Architecture`.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": {"num_key_value_heads": 32, "max_position_embeddings": 32768},
    "qwen3": {"num_key_value_heads": 32, "max_position_embeddings": 32768, "head_dim": 128},
}
MODEL_TYPES = tuple(_DEFAULTS)
# These describe training, storage or the tokenizer, and don't change what the model computes.
_IGNORED_KEYS = (
    "_attn_implementation_autoset _name_or_path attention_dropout bos_token_id dtype eos_token_id "
    "gradient_checkpointing initializer_range is_llama_config pad_token_id pretraining_tp "
    "tokenizer_class torch_dtype transformers.js_config transformers_version unsloth_fixed "
    "unsloth_version use_cache"
)
_PositiveInt = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_PositiveFloat = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]


class Rope(msgspec.Struct, forbid_unknown_fields=True, tag_field="rope_type", tag="default"):
    rope_theta: _PositiveFloat = 10000.0


class LinearRope(Rope, tag="linear", kw_only=True):
    factor: _PositiveFloat


class YarnRope(Rope, tag="yarn", kw_only=True):
    factor: _PositiveFloat
    original_max_position_embeddings: _PositiveInt


class Llama3Rope(Rope, tag="llama3", kw_only=True):
    factor: _PositiveFloat
    low_freq_factor: _PositiveFloat
    high_freq_factor: _PositiveFloat
    original_max_position_embeddings: _PositiveInt

    def compute_frequency_divisors(self, head_dim: int) -> Array:
        """Return each frequency's divisor, from 1 for high frequencies to `factor` for low."""
        frequencies = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        rotations = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        unscaled_fraction = np.interp(
            rotations, (self.low_freq_factor, self.high_freq_factor), (0, 1)
        )
        return np.asarray(
            1 / ((1 - unscaled_fraction) / self.factor + unscaled_fraction), np.float32
        )


class Architecture(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A model's config.json, with one field per key. A `Literal` lists the supported values."""

    model_type: str
    architectures: list[str] = []
    vocab_size: _PositiveInt
    hidden_size: _PositiveInt
    intermediate_size: _PositiveInt
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=512)]  # llama.cpp's limit
    num_attention_heads: _PositiveInt
    num_key_value_heads: _PositiveInt | None = None
    head_dim: _PositiveInt | None = None
    max_position_embeddings: _PositiveInt = 2048
    rms_norm_eps: _PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope | LinearRope | YarnRope | Llama3Rope
    sliding_window: _PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] = []

    @classmethod
    def from_config(cls, config: dict[str, Any], name: str) -> Architecture:
        model_type = config.get("model_type")
        location = f"config.json of {name}"
        if not isinstance(model_type, str) or model_type not in _DEFAULTS:
            raise InputError(
                f"{location} has the model_type {model_type!r:.40}, but codetok can export "
                f"weights only for {', '.join(_DEFAULTS)}. {CONVERTER_HINT}"
            )
        settings = {"sliding_window": 4096} | _DEFAULTS[model_type] | config
        settings = {
            k: v for k, v in settings.items() if v is not None and k not in _IGNORED_KEYS.split()
        }
        for key, neutral_value in (
            ("rope_interleaved", False),
            ("use_mrope", False),
            ("auto_map", {}),
        ):
            if settings.get(key) == neutral_value:
                del settings[key]
        try:
            architecture = msgspec.convert(_normalize_rope_parameters(settings), cls)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{location} has a setting that codetok can't convert: {str(error)[:200]}. If the "
                f"model doesn't need it, remove it. Otherwise: {CONVERTER_HINT}"
            ) from error
        unsupported_key = architecture._find_unsupported_key()
        if unsupported_key:
            raise InputError(
                f"{location} has {unsupported_key} {settings.get(unsupported_key)!r:.120}, which "
                f"codetok can't convert for {model_type}. {CONVERTER_HINT}"
            )
        return architecture

    def _find_unsupported_key(self) -> str | None:
        is_qwen = self.gguf_name != "llama"
        head_count = self.num_attention_heads
        has_custom_head_size = (
            self.model_type == "qwen2" and self.head_size * head_count != self.hidden_size
        )
        unsupported_by_key = {
            "architectures": not all(name.endswith("ForCausalLM") for name in self.architectures),
            "attention_bias": self.model_type == "qwen3" and self.attention_bias,
            "mlp_bias": is_qwen and self.mlp_bias,
            "head_dim": has_custom_head_size or self.head_size % 2,
            "num_key_value_heads": head_count % self.key_value_head_count,
            "rope_parameters": is_qwen and isinstance(self.rope_parameters, Llama3Rope),
        }
        return next(
            (key for key, is_unsupported in unsupported_by_key.items() if is_unsupported), None
        )

    @property
    def gguf_name(self) -> str:
        return "llama" if self.model_type == "mistral" else self.model_type

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_head_count(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def compute_context_length(self) -> int:
        """Return the context length, capped at the sliding window, which llama.cpp ignores."""
        uses_sliding_window = self.model_type == "mistral" or self.use_sliding_window
        if not (uses_sliding_window and self.sliding_window) or (
            self.sliding_window >= self.max_position_embeddings
        ):
            return self.max_position_embeddings
        logger.warning(
            "llama.cpp won't apply this model's sliding_window, so the file's context length is "
            "set to that window, %s tokens. Results are identical up to that length.",
            f"{self.sliding_window:,}",
        )
        return self.sliding_window

    def compute_tensor_shapes(self) -> dict[str, list[int]]:
        """Return the expected shape of every tensor, keyed by its name in transformers."""
        hidden_size = self.hidden_size
        intermediate_size = self.intermediate_size
        head_size = self.head_size
        query_size = self.num_attention_heads * head_size
        key_size = self.key_value_head_count * head_size
        is_llama = self.model_type == "llama"
        output_bias = is_llama and self.attention_bias
        mlp_bias = is_llama and self.mlp_bias
        input_bias = output_bias or self.model_type == "qwen2"
        layer = {f"{norm}_layernorm.weight": [hidden_size] for norm in ("input", "post_attention")}
        for name, shape, has_bias in (
            ("self_attn.q_proj", [query_size, hidden_size], input_bias),
            ("self_attn.k_proj", [key_size, hidden_size], input_bias),
            ("self_attn.v_proj", [key_size, hidden_size], input_bias),
            ("self_attn.o_proj", [hidden_size, query_size], output_bias),
            ("mlp.gate_proj", [intermediate_size, hidden_size], mlp_bias),
            ("mlp.up_proj", [intermediate_size, hidden_size], mlp_bias),
            ("mlp.down_proj", [hidden_size, intermediate_size], mlp_bias),
        ):
            layer |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if has_bias else {})
        if self.model_type == "qwen3":
            layer |= {f"self_attn.{part}_norm.weight": [head_size] for part in "qk"}
        embedding_shape = [self.vocab_size, hidden_size]
        shapes = {"model.embed_tokens.weight": embedding_shape, "model.norm.weight": [hidden_size]}
        for layer_index in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{layer_index}.{name}": shape for name, shape in layer.items()}
        return shapes if self.tie_word_embeddings else shapes | {"lm_head.weight": embedding_shape}


def _normalize_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Merge transformers 4's `rope_theta` and `rope_scaling` into 5's `rope_parameters`."""
    config = dict(config)
    rope_scaling = config.pop("rope_scaling", None)
    rope_parameters = config.pop("rope_parameters", {})
    theta = {"rope_theta": config.pop("rope_theta")} if "rope_theta" in config else {}
    rope = theta | msgspec.convert(rope_scaling or rope_parameters, dict[str, Any])
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return config | {"rope_parameters": rope}
