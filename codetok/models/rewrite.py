"""Rewriting of a model's safetensors files with resized embedding tables."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from codetok.errors import InputError
from codetok.models.embedding_rows import EmbeddingPlan
from codetok.models.layout import EmbeddingTable, get_token_axis, is_definite_table
from codetok.models.saved import FLOAT_BYTES, Array, SavedModel
from codetok.models.weights import METADATA_KEY, TensorEntry

_CHUNK_BYTES = 1 << 22
# Quantisers store such tensors beside a weight or instead of it.
_QUANTIZATION_TENSOR_PATTERN = re.compile("scale|zero|quant|absmax|qweight|biases|SCB")
_RESIZE_HINT = "Resize this model with transformers instead."


def check_resizable(model: SavedModel) -> None:
    """Raise InputError if resizing might require changing anything but the embedding tables."""
    layout = model.layout
    modules = {table.name.rpartition(".")[0] for table in layout.tables} - {""}
    for name, tensor in model.tensors.items():
        module, _, part = name.rpartition(".")
        is_packed = tensor.dtype not in FLOAT_BYTES or tensor.shape[1:] == [1]
        is_table_tensor = module in modules or is_definite_table(module)
        if is_table_tensor and (is_packed or _QUANTIZATION_TENSOR_PATTERN.search(part)):
            raise InputError(
                f"{model.name} has quantised embeddings, or embeddings of an unknown dtype: "
                f"{name} is {tensor.dtype}. Adapt a float32, float16 or bfloat16 copy, and "
                "quantise that."
            )
    if not any(len(model.tensors[name].shape) == 2 for name in layout.tables_by_name):
        raise InputError(
            f"No tensor of {model.name} has a known name for embeddings. {_RESIZE_HINT}"
        )
    for name in layout.unrecognized_tensors:
        raise InputError(
            f"{name} of {model.name} has the shape {model.tensors[name].shape}, so it may contain "
            f"per-token data that codetok can't resize. {_RESIZE_HINT}"
        )
    for table in layout.tables:
        if table.row_count - layout.count_extra_rows(table.role) != layout.vocab_size:
            raise InputError(
                f"{table.name} of {model.name} has {table.row_count:,} rows, but the vocabulary "
                f"has {layout.vocab_size:,}, so its rows don't correspond to token ids. "
                f"{_RESIZE_HINT}"
            )


def compute_resized_entry(
    model: SavedModel, name: str, row_count: int, start: int = 0
) -> TensorEntry:
    """Return the header entry of the tensor `name` in the new file, at data offset `start`."""
    tensor = model.tensors[name]
    shape = list(tensor.shape)
    byte_count = tensor.nbytes
    table = model.layout.tables_by_name.get(name)
    if table:
        shape[get_token_axis(shape)] = row_count + model.layout.count_extra_rows(table.role)
        byte_count = math.prod(shape) * FLOAT_BYTES[tensor.dtype]
    return TensorEntry(tensor.dtype, shape, (start, start + byte_count))


def _build_resized_table(model: SavedModel, table: EmbeddingTable, plan: EmbeddingPlan) -> Array:
    old_table = model.read_tensor(table.name)
    token_rows = old_table[0] if get_token_axis(list(old_table.shape)) else old_table
    new_table = plan.apply(token_rows, f"{table.name} of {model.name}")
    extra_row_count = model.layout.count_extra_rows(table.role)
    return (
        np.concatenate([new_table, token_rows[-extra_row_count:]]) if extra_row_count else new_table
    )


def iter_shard_chunks(
    model: SavedModel, shard: str, plan: EmbeddingPlan
) -> Iterator[bytes | memoryview]:
    """Yield the new shard in chunks. `safetensors` would need all of its tensors in memory."""
    old_header = model.headers[shard]
    path = model.validate_shard(shard)
    tables = model.layout.tables_by_name
    sorted_tensors = sorted(old_header.tensors.items(), key=lambda item: item[1].data_offsets)
    entries: dict[str, object] = {METADATA_KEY: old_header.metadata} if old_header.metadata else {}
    end = 0
    for name, _ in sorted_tensors:
        entries[name] = entry = compute_resized_entry(model, name, plan.row_count, end)
        end += entry.nbytes
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    with path.open("rb") as file:
        for name, tensor in sorted_tensors:
            if name in tables:
                yield _build_resized_table(model, tables[name], plan).view(np.uint8).data
                continue
            file.seek(old_header.data_start + tensor.data_offsets[0])
            for offset in range(0, tensor.nbytes, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, tensor.nbytes - offset))


def build_shard_index(model: SavedModel, index: dict[str, Any], row_count: int) -> dict[str, Any]:
    tensors = [compute_resized_entry(model, name, row_count) for name in model.tensors]
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    metadata["total_size"] = sum(tensor.nbytes for tensor in tensors)
    if "total_parameters" in metadata:
        metadata["total_parameters"] = sum(math.prod(tensor.shape) for tensor in tensors)
    return index | {"metadata": metadata}
