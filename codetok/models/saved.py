"""A saved model: its tokenizer, config and tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from codetok.common.optional_imports import require_library
from codetok.errors import InputError, summarize_error
from codetok.hub import Hub
from codetok.models.files import ADAPTER_CONFIG, ModelFiles
from codetok.models.layout import EmbeddingLayout
from codetok.models.weights import SafetensorsHeader, TensorEntry, list_shard_names, read_header
from codetok.tokenizer.loaded import LoadedTokenizer

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
Array = NDArray[Any]


@dataclass(frozen=True)
class SavedModel:
    """A saved model. Opening it reads only headers, so a Hub model is checked before download."""

    tokenizer: LoadedTokenizer
    files: ModelFiles
    config: dict[str, Any]
    headers: dict[str, SafetensorsHeader]  # by file name

    @classmethod
    def from_tokenizer(cls, tokenizer: LoadedTokenizer, hub: Hub) -> SavedModel:
        require_library("safetensors")
        require_library("ml_dtypes")
        files = ModelFiles.from_tokenizer(tokenizer, hub)
        name = tokenizer.name
        if ADAPTER_CONFIG in files.names:
            raise InputError(
                f"{name} contains a LoRA adapter. Merge it into its base model with PEFT's "
                "`merge_and_unload`, save the result in a new directory, and pass that directory."
            )
        shards = list_shard_names(files)
        if not shards:
            raise InputError(_describe_missing_weights(tokenizer, files))
        config = files.read_json("config.json")
        if not config:
            raise InputError(
                f"{name} has no config.json. Pass a directory written by `save_pretrained`."
            )
        model = cls(
            tokenizer, files, config, {shard: read_header(files, shard) for shard in shards}
        )
        if len(model.tensors) < sum(len(header.tensors) for header in model.headers.values()):
            raise InputError(
                f"{name} contains the same tensors more than once, in {', '.join(shards)}. "
                "Keep the files of one copy, and move the others elsewhere."
            )
        return model

    @property
    def name(self) -> str:
        return self.tokenizer.name

    @cached_property
    def tensors(self) -> dict[str, TensorEntry]:
        return {
            name: tensor
            for header in self.headers.values()
            for name, tensor in header.tensors.items()
        }

    @cached_property
    def layout(self) -> EmbeddingLayout:
        return EmbeddingLayout(
            self.config, {name: tensor.shape for name, tensor in self.tensors.items()}
        )

    def read_tensor(self, name: str) -> Array:
        import_module("ml_dtypes")  # The import registers bfloat16 with NumPy.
        shard = next(shard for shard, header in self.headers.items() if name in header.tensors)
        with self._open_shard(shard) as file:
            tensor: Array = file.get_tensor(name)
        return tensor

    def validate_shard(self, shard: str) -> Path:
        """Check that `safetensors` can open `shard`, and return its local path."""
        with self._open_shard(shard):
            return self._shard_paths[shard]

    @cached_property
    def _shard_paths(self) -> dict[str, Path]:
        return {shard: self.files.fetch_file(shard) for shard in self.headers}

    @contextmanager
    def _open_shard(self, shard: str) -> Iterator[Any]:
        library = import_module("safetensors")
        path = self._shard_paths[shard]
        try:
            with library.safe_open(path, "numpy") as file:
                yield file
        except (library.SafetensorError, OSError) as error:
            raise InputError(
                f"Can't read {path}: {summarize_error(error)}. Download or save it again."
            ) from error


def _describe_missing_weights(tokenizer: LoadedTokenizer, files: ModelFiles) -> str:
    pickle_files = [name for name in files.weight_files if name.endswith((".bin", ".pt", ".pth"))]
    if pickle_files:
        return (
            f"{tokenizer.name} stores its weights in {pickle_files[0]}, a pickle, which can run "
            "code when it is read. If you trust it, load it in transformers and call "
            "`save_pretrained`, which writes safetensors."
        )
    if tokenizer.repo_id and files.directory:
        return (
            f"The weights of {tokenizer.name} aren't cached, and the Hub can't list its files. "
            "Try again online, or pass a directory that contains them."
        )
    return f"{tokenizer.name} contains no safetensors weights. Pass a model directory or Hub id."
