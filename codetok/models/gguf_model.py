"""Export of a model's weights to a GGUF file that unmodified llama.cpp can run."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
lazy import gguf
lazy from gguf import GGUFWriter, RopeScalingType

from codetok.common.progress import ProgressCallback, ProgressUpdate
from codetok.errors import InputError, wrap_as_input_error
from codetok.models.architecture import (
    CONVERTER_HINT,
    Architecture,
    LinearRope,
    Llama3Rope,
    YarnRope,
)
from codetok.models.saved import FLOAT_BYTES, Array, SavedModel
from codetok.models.settings import read_stop_ids
from codetok.tokenizer.files.gguf import add_vocabulary, get_gguf_role_ids
from codetok.tokenizer.formatting import format_quoted_list, format_quoted_tokens, format_token
from codetok.tokenizer.special_tokens import LLAMA_CPP_STOP_LITERALS

logger = logging.getLogger(__name__)

_EMBEDDINGS = "model.embed_tokens.weight"
_LM_HEAD = "lm_head.weight"
_NON_SAMPLING_SUFFIXES = ("_token_id", "_from_model_config", "transformers_version", "use_cache")
# llama.cpp's name and type for each key of generation_config.json that it supports.
_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


class GgufModel:
    """A GGUF exporter. The constructor runs every check that does not need the tensor data."""

    def __init__(self, model: SavedModel, architecture: Architecture) -> None:
        self._model = model
        self._architecture = architecture
        self._shapes = self._architecture.compute_tensor_shapes()
        self._check_tensors()
        self._role_ids = _assign_stop_roles(model)

    def _check_tensors(self) -> None:
        model = self._model
        for name, shape in self._shapes.items():
            tensor = model.tensors.get(name)
            if tensor and tensor.dtype not in FLOAT_BYTES:
                raise InputError(
                    f"{name} of {model.name} is {tensor.dtype}. Export a float32, float16 or "
                    "bfloat16 copy, and quantise the result with llama-quantize."
                )
            if not tensor or tensor.shape != shape:
                raise InputError(
                    f"According to its config.json, {model.name} needs {name} of shape {shape}, "
                    f"but it has {tensor.shape if tensor else 'none'}. Fix the config, or save "
                    "the model again."
                )
        # Older checkpoints store the rotary frequencies, which are derived from the config.
        extra_names = model.tensors.keys() - {*self._shapes, _LM_HEAD}
        unexpected_names = sorted(
            name for name in extra_names if not name.endswith("rotary_emb.inv_freq")
        )
        if unexpected_names:
            raise InputError(
                f"{model.name} has tensors that its config.json doesn't account for: "
                f"{format_quoted_list(unexpected_names)}. {CONVERTER_HINT}"
            )

    def write(self, pre: str, path: Path, progress: ProgressCallback) -> None:
        """Write the file one tensor at a time. Matrices keep their dtype; vectors are float32."""
        model = self._model
        architecture = self._architecture
        has_redundant_head = _LM_HEAD in model.tensors and architecture.tie_word_embeddings
        if has_redundant_head and not np.array_equal(
            model.read_tensor(_LM_HEAD), self._convert_tensor(_EMBEDDINGS)
        ):
            raise InputError(
                f"config.json of {model.name} ties {_LM_HEAD} to the embeddings, but the two "
                "differ. Set tie_word_embeddings to false."
            )
        writer = gguf.GGUFWriter(path, architecture.gguf_name)
        _add_hyperparameters(writer, architecture)
        _add_sampling_defaults(writer, model)
        add_vocabulary(
            writer, model.tokenizer, pre, self._role_ids, row_count=architecture.vocab_size
        )
        name_map = gguf.get_tensor_name_map(
            gguf.MODEL_ARCH[architecture.gguf_name.upper()], architecture.num_hidden_layers
        )
        bytes_by_dtype: Counter[str] = Counter()
        for name, shape in self._shapes.items():
            dtype = model.tensors[name].dtype if len(shape) > 1 else "F32"
            byte_count = math.prod(shape) * FLOAT_BYTES[dtype]
            bytes_by_dtype[dtype] += byte_count
            gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
            assert gguf_name
            placeholder_dtype = np.dtype(f"f{FLOAT_BYTES[dtype]}")
            writer.add_tensor_info(
                gguf_name, shape, placeholder_dtype, byte_count, gguf.GGMLQuantizationType[dtype]
            )
        dtype = max(bytes_by_dtype, key=bytes_by_dtype.__getitem__)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
        rope = architecture.rope_parameters
        rope_tensors = (
            [rope.compute_frequency_divisors(architecture.head_size)]
            if isinstance(rope, Llama3Rope)
            else []
        )
        for divisors in rope_tensors:
            writer.add_tensor_info(
                "rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            bytes_written = 0
            for name in self._shapes:
                tensor = self._convert_tensor(name)
                writer.write_tensor_data(tensor)
                bytes_written += tensor.nbytes
                progress(
                    ProgressUpdate("Writing the weights", bytes_written, bytes_by_dtype.total())
                )
            for divisors in rope_tensors:
                writer.write_tensor_data(divisors)
        finally:
            writer.close()

    def _convert_tensor(self, name: str) -> Array:
        tensor = self._model.read_tensor(name)
        if not np.isfinite(tensor).all():
            raise InputError(
                f"{name} of {self._model.name} contains NaN or infinity. Export an earlier "
                "checkpoint."
            )
        architecture = self._architecture
        if architecture.gguf_name == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # transformers' RoPE pairs a head's first half with its second half. For this
            # architecture llama.cpp pairs adjacent elements, so interleave the two halves.
            halves = tensor.reshape(-1, 2, architecture.head_size // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        return tensor if tensor.ndim > 1 else tensor.astype(np.float32)


def _add_hyperparameters(writer: GGUFWriter, architecture: Architecture) -> None:
    writer.add_vocab_size(architecture.vocab_size)
    writer.add_context_length(architecture.compute_context_length())
    writer.add_embedding_length(architecture.hidden_size)
    writer.add_feed_forward_length(architecture.intermediate_size)
    writer.add_block_count(architecture.num_hidden_layers)
    writer.add_head_count(architecture.num_attention_heads)
    writer.add_head_count_kv(architecture.key_value_head_count)
    writer.add_key_length(architecture.head_size)
    writer.add_value_length(architecture.head_size)
    writer.add_layer_norm_rms_eps(architecture.rms_norm_eps)
    writer.add_rope_dimension_count(architecture.head_size)
    rope = architecture.rope_parameters
    writer.add_rope_freq_base(rope.rope_theta)
    if isinstance(rope, LinearRope | YarnRope):
        writer.add_rope_scaling_type(RopeScalingType(rope.__struct_config__.tag))
        writer.add_rope_scaling_factor(rope.factor)
    if isinstance(rope, YarnRope):
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings)


def _add_sampling_defaults(writer: GGUFWriter, model: SavedModel) -> None:
    settings = model.files.read_json("generation_config.json")
    if settings.pop("do_sample", None) is False:
        settings["temperature"] = 0
    unsupported_keys = []
    for key, value in sorted(settings.items()):
        if key in _SAMPLING_KEYS and value is not None:
            name, value_type = _SAMPLING_KEYS[key]
            problem = f"{key} in generation_config.json of {model.name} isn't a valid number"
            with wrap_as_input_error(problem, "Fix or remove it."):
                number = msgspec.convert(
                    value, Annotated[value_type, msgspec.Meta(ge=-1, lt=2**31)]
                )
            getattr(writer, f"add_sampling_{name}")(number)
        elif value and not key.endswith(_NON_SAMPLING_SUFFIXES):
            unsupported_keys.append(key)
    if unsupported_keys:
        logger.warning(
            "The GGUF file doesn't store %s from generation_config.json. Pass those settings to "
            "llama.cpp.",
            ", ".join(unsupported_keys),
        )


def _assign_stop_roles(model: SavedModel) -> dict[str, int]:
    """Return the token id of each GGUF role, assigning extra stop ids to the free roles.

    llama.cpp stops only at the eos, eot and eom roles and at literals that it recognises.
    """
    tokenizer = model.tokenizer
    roles = get_gguf_role_ids(model.tokenizer)
    stop_ids = read_stop_ids(model.files) - {roles.get("eos"), roles.get("eot")}
    unrecognized_ids = sorted(
        id_ for id_ in stop_ids if format_token(id_, tokenizer) not in LLAMA_CPP_STOP_LITERALS
    )
    free_roles = [role for role in ("eot", "eom") if role not in roles]
    if len(unrecognized_ids) > len(free_roles):
        raise InputError(
            f"{model.name} stops at {format_quoted_tokens(unrecognized_ids, tokenizer)}, but a "
            f"GGUF file can store only {len(free_roles)} of those. Remove ids from eos_token_id "
            "in its configs."
        )
    return roles | dict(zip(free_roles, unrecognized_ids, strict=False))
