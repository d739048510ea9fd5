"""Check that a model's embedding sizes match its config and its tokenizer."""

from codetok.artefact.manifest import read_manifest
from codetok.models.architecture import MODEL_TYPES
from codetok.models.files import ModelFiles
from codetok.models.layout import EmbeddingLayout
from codetok.models.settings import find_placeholder_ids, is_generative
from codetok.models.weights import InvalidWeightsError, find_stale_files, read_table_shapes
from codetok.tokenizer.directory import read_json_object
from codetok.tokenizer.formatting import format_quoted_list, format_quoted_tokens
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.special_tokens import MASK_LITERALS
from codetok.verification.inspection import Inspection

WEIGHT_SHAPES_LABEL = "the weights' shapes"
# the largest multiple that embeddings are assumed to be padded to
_MAX_PADDING_MULTIPLE = 256
_MANUAL_CHECK_HINT = "Load the model in transformers, and run it on the tokenizer's highest id."


def read_layout(files: ModelFiles, inspection: Inspection) -> EmbeddingLayout:
    config = files.read_json("config.json")
    try:
        layout = EmbeddingLayout(config, read_table_shapes(files))
    except InvalidWeightsError as error:
        inspection.add_diagnostic("damaged-file", error.problem, error.fix)
        return EmbeddingLayout(config, {})
    stale = find_stale_files(files)
    if stale:
        inspection.add_diagnostic(
            "stale-weights",
            f"transformers loads model.safetensors, and not {format_quoted_list(stale)}.",
        )
    if layout.tables:
        inspection.compared.append(WEIGHT_SHAPES_LABEL)
    elif any(name.endswith(".safetensors") for name in files.weight_files):
        inspection.record_skipped_check(
            WEIGHT_SHAPES_LABEL, "no embedding tensor was recognised in them", _MANUAL_CHECK_HINT
        )
    elif any(not name.endswith(".gguf") for name in files.weight_files):
        fix = "`save_pretrained` writes safetensors."
        inspection.record_skipped_check(WEIGHT_SHAPES_LABEL, "there is no safetensors file", fix)
    else:
        inspection.not_compared.append(f"{WEIGHT_SHAPES_LABEL} (there is no safetensors file)")
    return layout


def check_sizes(tokenizer: LoadedTokenizer, layout: EmbeddingLayout, inspection: Inspection) -> int:
    """Record size mismatches in `inspection`, and return the number of ids the model accepts."""
    token_count = tokenizer.vocab_size
    limits = layout.input_limits
    location = min(limits, key=limits.__getitem__, default="")
    row_count = limits.get(location, token_count)
    is_unknown = bool(layout.shapes or "auto_map" in layout.config) and not layout.tables
    if is_unknown:  # Custom model code may size its embeddings in any way.
        return max(row_count, token_count)
    placeholders = find_placeholder_ids(layout.config, tokenizer)
    mask_id = _find_mask_id(tokenizer)
    # A generative model may drop its pretraining mask token, as BART's summarisation models do.
    if mask_id is not None and mask_id >= row_count and is_generative(layout.config):
        inspection.add_diagnostic(
            "mask-has-no-row",
            f"{format_quoted_tokens([mask_id], tokenizer)} has no row in {location}.",
        )
        placeholders.add(mask_id)
    if _list_ids_from(row_count, tokenizer, placeholders):
        inspection.add_diagnostic(
            "too-few-rows",
            f"The tokenizer has {token_count:,} tokens, but {location} has only {row_count:,} "
            f"rows, so the model crashes on ids of {row_count:,} and above.",
        )
    elif not _check_size_consistency(layout, inspection):
        return row_count
    elif _is_pruned_without_model(tokenizer, row_count):
        inspection.add_diagnostic(
            "old-rows",
            f"The tokenizer was pruned to {token_count:,} tokens, which renumbered them, and "
            f"{location} "
            f"still has {row_count:,} rows in the old order.",
        )
    else:
        _check_output_layer(tokenizer, layout, placeholders, inspection)
    return row_count


def _find_mask_id(tokenizer: LoadedTokenizer) -> int | None:
    added = tokenizer.added_tokens
    return next((added[literal] for literal in MASK_LITERALS if literal in added), None)


def _list_ids_from(first_id: int, tokenizer: LoadedTokenizer, placeholders: set[int]) -> list[int]:
    return [id_ for id_ in range(max(first_id, 0), tokenizer.vocab_size) if id_ not in placeholders]


def _check_size_consistency(layout: EmbeddingLayout, inspection: Inspection) -> bool:
    """Return whether every embedding tensor has the row count that transformers expects."""
    mismatched_tables = [table for table in layout.tables if table.config_key is None]
    if not mismatched_tables:
        return True
    sizes = [f"the tensor {table.name} has {table.row_count:,}" for table in layout.tables]
    sizes += [
        f"{key} in config.json has {row_count:,}"
        for key, row_count in layout.declared_sizes.items()
    ]
    size_summary = ", ".join(sizes)
    matching_roles = {table.role for table in layout.tables if table.config_key}
    # An architecture may keep input rows that its config doesn't count, or a second vocabulary.
    has_extra_input = "output" in matching_roles and all(
        t.row_count > (layout.vocab_size or 0) for t in mismatched_tables
    )
    may_be_intentional = (
        has_extra_input or {table.role for table in mismatched_tables} <= matching_roles
    )
    is_known_architecture = (
        layout.config.get("model_type") in MODEL_TYPES or layout.extra_input_rows
    )
    if "auto_map" in layout.config or (may_be_intentional and not is_known_architecture):
        inspection.record_skipped_check(
            "whether the weights load", f"its layout is unknown: {size_summary}", _MANUAL_CHECK_HINT
        )
    else:
        inspection.add_diagnostic(
            "sizes-disagree", f"The model's own sizes disagree, so it won't load: {size_summary}."
        )
    return False


def _check_output_layer(
    tokenizer: LoadedTokenizer,
    layout: EmbeddingLayout,
    placeholders: set[int],
    inspection: Inspection,
) -> None:
    if not is_generative(layout.config):
        return
    if layout.is_lm_head_missing:
        inspection.add_diagnostic(
            "missing-head",
            "tie_word_embeddings is false, and the weights have no output layer, so transformers "
            "initialises one randomly.",
        )
    token_count = tokenizer.vocab_size
    output_row_counts = [table.row_count for table in layout.tables if table.role == "output"]
    row_count = min(output_row_counts, default=layout.vocab_size or token_count)
    missing_ids = _list_ids_from(row_count, tokenizer, placeholders)
    if missing_ids:
        inspection.add_diagnostic(
            "too-few-output-rows",
            f"The output layer has {row_count:,} rows, so the model can read but can't generate "
            f"{format_quoted_tokens(missing_ids, tokenizer)}.",
        )
    elif row_count > token_count:
        inspection.add_diagnostic(
            "spare-rows",
            f"The model has {row_count:,} rows for {token_count:,} tokens.",
            "That is normal if its embeddings were padded. Otherwise, use the larger tokenizer "
            "that it was trained with.",
        )


def _is_pruned_without_model(tokenizer: LoadedTokenizer, row_count: int) -> bool:
    manifest = read_manifest(tokenizer.directory)
    directory = tokenizer.directory
    if not (directory and manifest and manifest.made_by == "prune"):
        return False
    old_ids = read_json_object(directory / "id_map.json").get("old_to_new")
    old_size = (
        len(old_ids) if isinstance(old_ids, list) else tokenizer.vocab_size + _MAX_PADDING_MULTIPLE
    )
    return manifest.vocab_size == tokenizer.vocab_size and row_count >= old_size
