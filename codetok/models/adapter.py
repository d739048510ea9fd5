"""LoRA adapters: locating the base model and reading the adapter's tensor shapes."""

import re
from dataclasses import replace
from pathlib import Path

from codetok.hub import Hub, matches_hub_id_pattern
from codetok.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles
from codetok.models.layout import TensorShapes
from codetok.models.weights import read_header
from codetok.tokenizer.download import list_repository_files

_PEFT_WRAPPER_PATTERN = re.compile(
    r"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save)\b"
)


def get_base_model_name(files: ModelFiles) -> str:
    return str(files.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or "")


def find_base_model(files: ModelFiles, hub: Hub) -> ModelFiles | None:
    """Return the base model's files, or None if they cannot be located.

    As in transformers, a config.json beside the adapter makes that directory the base model.
    """
    if "config.json" in files.names:
        return replace(
            files, names=[name for name in files.names if not name.startswith("adapter_")]
        )
    name = get_base_model_name(files)
    # A Hub repository is untrusted, so it must not refer to a local directory.
    if name and not files.repo_id and Path(name).is_dir():
        return ModelFiles.from_directory(Path(name))
    names = list_repository_files(name, hub) if matches_hub_id_pattern(name) else None
    return ModelFiles(names, None, name, hub) if names else None


def read_adapter_shapes(files: ModelFiles) -> TensorShapes:
    """Return the adapter's tensor shapes, keyed by their names in the base model.

    A low-rank pair is represented by the matrix that has the vocabulary dimension.
    """
    if ADAPTER_WEIGHTS not in files.names:
        return {}
    shapes = {}
    for name, tensor in read_header(files, ADAPTER_WEIGHTS).tensors.items():
        module, _, part = _PEFT_WRAPPER_PATTERN.sub("", name).partition(".lora_")
        if part == "embedding_A":
            shapes[f"{module}.weight"] = tensor.shape[::-1]
        elif part == "B.weight":
            shapes[f"{module}.weight"] = tensor.shape
        elif not part:
            shapes[module] = tensor.shape
    return shapes
