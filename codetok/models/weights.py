"""Tensor names and shapes, read from the headers of a model's safetensors files."""

import os
import re
from typing import NamedTuple

import msgspec

from codetok.common.text import format_bytes
from codetok.errors import InputError, wrap_as_input_error
from codetok.models.files import ADAPTER_WEIGHTS, ModelFiles
from codetok.models.layout import is_main_table_candidate

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
INDEX_FILE = "model.safetensors.index.json"
METADATA_KEY = "__metadata__"
_UNSHARDED_FILE = "model.safetensors"
_SHARD_NAME_PATTERN = re.compile(r"model-\d+-of-\d+\.safetensors")
_REDOWNLOAD_HINT = "Download it again. If it is a Git LFS pointer, run `git lfs pull`."


class TensorEntry(msgspec.Struct):
    dtype: str = ""
    shape: list[int] = []
    data_offsets: tuple[int, int] = (0, 0)

    @property
    def nbytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class SafetensorsHeader(NamedTuple):
    tensors: dict[str, TensorEntry]
    metadata: msgspec.Raw | None
    data_start: int  # Tensor offsets are relative to this file offset.


class InvalidWeightsError(InputError):
    """A weights file is missing, truncated or malformed."""

    def __init__(self, problem: str, fix: str = _REDOWNLOAD_HINT) -> None:
        super().__init__(f"{problem} {fix}")
        self.problem = problem
        self.fix = fix


def read_table_shapes(files: ModelFiles) -> dict[str, list[int]]:
    """Return tensor shapes by name.

    On the Hub each header costs requests, so only shards that may contain an embedding table are
    read.
    """
    shards = list_shard_names(files, tables_only=not files.directory)
    headers = (read_header(files, shard) for shard in shards)
    return {name: tensor.shape for header in headers for name, tensor in header.tensors.items()}


def find_entry_file(files: ModelFiles) -> str | None:
    """Return the weights file or shard index that transformers would load, or None."""
    configured_name = files.read_json("config.json").get("transformers_weights")
    return next(
        (name for name in (configured_name, _UNSHARDED_FILE, INDEX_FILE) if name in files.names),
        None,
    )


def find_stale_files(files: ModelFiles) -> list[str]:
    """Return the shards and index that remain after a model is saved again as a single file."""
    if find_entry_file(files) != _UNSHARDED_FILE:
        return []
    return [
        name for name in files.names if name == INDEX_FILE or _SHARD_NAME_PATTERN.fullmatch(name)
    ]


def list_shard_names(files: ModelFiles, *, tables_only: bool = False) -> list[str]:
    entry = find_entry_file(files)
    if entry is None:  # Another loader's files, such as consolidated.safetensors, or a variant.
        other_names = (name for name in files.names if name != ADAPTER_WEIGHTS and "/" not in name)
        return [name for name in other_names if name.endswith(".safetensors")]
    if not entry.endswith(".json"):
        return [entry]
    with wrap_as_input_error(f"{entry} doesn't map tensors to files", "Download it again."):
        shard_by_tensor = msgspec.convert(files.read_json(entry).get("weight_map"), dict[str, str])
    missing = sorted(set(shard_by_tensor.values()) - set(files.names))
    if missing:
        raise InvalidWeightsError(f"{entry} lists {missing[0]}, which is missing.", "Download it.")
    selected_tensors = (
        name for name in shard_by_tensor if not tables_only or is_main_table_candidate(name)
    )
    return sorted({shard_by_tensor[name] for name in selected_tensors})


def read_header(files: ModelFiles, name: str) -> SafetensorsHeader:
    with files.open(name) as file:
        header_size = int.from_bytes(file.read(8), "little")
        content = file.read(header_size) if header_size <= MAX_HEADER_BYTES else b""
        file_size = file.seek(0, os.SEEK_END)
    try:
        entries = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        metadata = entries.pop(METADATA_KEY, None)
        tensors = {key: msgspec.json.decode(raw, type=TensorEntry) for key, raw in entries.items()}
    except msgspec.DecodeError, RecursionError:
        raise InvalidWeightsError(f"{name} isn't a safetensors file.") from None
    if file_size < 8 + header_size + max(
        (tensor.data_offsets[1] for tensor in tensors.values()), default=0
    ):
        raise InvalidWeightsError(f"{name} is truncated at {format_bytes(file_size)}.")
    return SafetensorsHeader(tensors, metadata, 8 + header_size)
