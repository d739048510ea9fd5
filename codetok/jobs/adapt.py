"""Copy a model with its embeddings resized for another tokenizer, and verify the copy."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from codetok.artefact.lineage import read_lineage
from codetok.artefact.ownership import check_outputs, iter_files_under
from codetok.common.files import is_temporary, remove_stale_temp_files, replace_atomically
from codetok.common.progress import (
    ProgressCallback,
    ProgressOption,
    ProgressUpdate,
    to_progress_callback,
)
from codetok.diagnostics import Policy, select_failures
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.models.configs import ConfigEditor
from codetok.models.embedding_rows import EmbeddingPlan
from codetok.models.rewrite import (
    build_shard_index,
    check_resizable,
    compute_resized_entry,
    iter_shard_chunks,
)
from codetok.models.saved import SavedModel
from codetok.models.settings import CONFIG_FILES, select_generation_config
from codetok.models.weights import find_entry_file
from codetok.tokenizer.download import VOCABULARY_FILES
from codetok.tokenizer.edits import clear_saved_limits
from codetok.tokenizer.files.hf import inherit_settings, serialize_hf_files
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.verification.adapters import find_llama_tokenize
from codetok.verification.inspection import Inspection
from codetok.verification.sizes import check_sizes
from codetok.verification.verify import Verification, verify

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_PADDING_MULTIPLE = 4096
# Licences, custom model code and processor configs don't depend on the vocabulary.
_COPIED_FILE_PATTERN = re.compile(
    r"(licen[cs]e|notice)[^/]*|[^/]*(\.py|processor_config\.json)|normalizer\.json", re.IGNORECASE
)
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"
_REPLACED_FILES = (*VOCABULARY_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json")
_FileContents = dict[str, Iterable[bytes | memoryview]]


@dataclass(frozen=True, kw_only=True)
class Adapted:
    """The result of `adapt_model`. Rows are embedding rows."""

    format_version: int = FORMAT_VERSION
    folder: Path
    tensors: list[str]  # names of the resized tensors
    rows_before: int
    rows: int  # kept rows + new rows + padding rows
    rows_kept: int
    rows_made: int
    rows_without_parts: int  # new rows initialised to the mean of all old rows
    rows_dropped: int  # includes the old padding rows
    padding_rows: int
    new_ids: list[int]  # ids of the new rows, which need training
    matched_by_role: dict[str, str]  # new token -> the old token whose row it reuses
    config_changes: list[str]
    files_left_out: list[str]
    verification: Verification


def adapt_model(
    model: str | Path,
    tokenizer: TokenizerLike,
    out: str | Path,
    *,
    pad_to_multiple_of: int = 1,
    strict: bool = False,
    allow: Sequence[str] = (),
    llama_tokenize: str | Path | None = None,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Adapted:
    """Write a copy of `model` whose embeddings and configs match `tokenizer`.

    Args:
        model: A directory or Hub id with the weights and the tokenizer they were trained with.
        tokenizer: The new tokenizer.
        out: The output directory, which must be new or empty.
        pad_to_multiple_of: Round the embedding row count up to a multiple of this value.
        strict: Treat verification warnings as failures.
        allow: Diagnostic codes that never fail verification.
        llama_tokenize: The path of llama.cpp's `llama-tokenize`. By default, PATH is searched.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The row counts, the config changes and the result of verifying `out`. A failed verification
            is reported there and does not raise.

    Raises:
        InputError: An argument is invalid, `out` is not empty, or the model can't be resized.
    """
    progress = to_progress_callback(progress)
    Policy.from_options(strict, allow)  # Reject unknown codes before any work.
    if not 1 <= pad_to_multiple_of <= MAX_PADDING_MULTIPLE:
        raise InputError(
            f"--pad-to-multiple-of must be from 1 to {MAX_PADDING_MULTIPLE:,}, got "
            f"{pad_to_multiple_of}."
        )
    output_directory = Path(out).expanduser()
    hub = hub or Hub()
    program = find_llama_tokenize(llama_tokenize)
    _check_output_directory(output_directory)
    source = _load_model(model, hub)
    old_row_count = _get_checked_row_count(source)
    new_tokenizer = clear_saved_limits(load_tokenizer(tokenizer, hub=hub))
    new_tokenizer = inherit_settings(source.tokenizer, new_tokenizer)
    row_count = new_tokenizer.vocab_size + -new_tokenizer.vocab_size % pad_to_multiple_of
    plan = EmbeddingPlan.from_tokenizers(source.tokenizer, new_tokenizer, row_count)
    files = source.files
    editor = ConfigEditor(source.tokenizer, new_tokenizer, plan, source.layout)
    configs = {name: files.read_json(name) for name in CONFIG_FILES if name in files.names}
    configs["config.json"] = source.config
    json_files = {
        name: editor.remap_config(
            config, name, defines_stop_ids=name == select_generation_config(configs)
        )
        for name, config in configs.items()
    }
    entry_file = find_entry_file(files) or ""
    if entry_file.endswith(".json"):
        json_files[entry_file] = build_shard_index(source, files.read_json(entry_file), row_count)
    serialized_files = {
        name: f"{json.dumps(value, indent=2)}\n".encode() for name, value in json_files.items()
    }
    lineage = read_lineage(source.tokenizer.directory).concatenate(
        read_lineage(new_tokenizer.directory)
    )
    serialized_files |= serialize_hf_files(new_tokenizer) | lineage.to_files()
    contents: _FileContents = {name: [content] for name, content in serialized_files.items()}
    contents |= {
        n: [files.fetch_file(n).read_bytes()] for n in _list_files_to_copy(source, new_tokenizer)
    }
    contents |= {shard: iter_shard_chunks(source, shard, plan) for shard in source.headers}
    if source.tokenizer.chat_template and not new_tokenizer.chat_template:
        logger.warning("%s has a chat template, but %s has none.", source.name, new_tokenizer.name)
    total_bytes = sum(
        compute_resized_entry(source, name, row_count).nbytes for name in source.tensors
    )
    _write_model_files(output_directory, contents, total_bytes, progress)
    return Adapted(
        folder=output_directory,
        tensors=[table.name for table in source.layout.tables],
        rows_before=old_row_count,
        rows=row_count,
        rows_kept=len(plan.new_to_old_id),
        rows_made=len(plan.subtoken_ids),
        rows_without_parts=sum(not parts for parts in plan.subtoken_ids.values()),
        rows_dropped=old_row_count
        - len({id_ for id_ in plan.new_to_old_id.values() if id_ < old_row_count}),
        padding_rows=row_count - len(plan.new_to_old_id) - len(plan.subtoken_ids),
        new_ids=list(plan.subtoken_ids),
        matched_by_role=plan.matched_by_role,
        config_changes=editor.changes,
        files_left_out=[n for n in files.names if n not in contents and n not in _REPLACED_FILES],
        verification=verify(
            output_directory,
            strict=strict,
            allow=allow,
            llama_tokenize=program,
            long_runs=False,
            hub=hub,
        ),
    )


def _check_output_directory(output_directory: Path) -> None:
    """Require an empty directory: even a model that codetok wrote may have been trained since."""
    fix = "pass a new or empty directory as --out"
    existing_file = next(
        (path for path in iter_files_under(output_directory) if not is_temporary(path)), None
    )
    if existing_file:
        raise InputError(
            f"{existing_file} already exists, and `codetok adapt` never overwrites files. To "
            f"continue, {fix}."
        )
    check_outputs([output_directory / "config.json"], fix=fix)


def _load_model(model: str | Path, hub: Hub) -> SavedModel:
    path = Path(model).expanduser()
    if path.is_file() or (path.is_dir() and not any((path / n).exists() for n in VOCABULARY_FILES)):
        raise InputError(
            f"{path} is not a directory with a tokenizer. Pass the model's directory, which must "
            "contain its weights and the tokenizer.json that it was trained with."
        )
    return SavedModel.from_tokenizer(load_tokenizer(model, hub=hub), hub)


def _get_checked_row_count(source: SavedModel) -> int:
    inspection = Inspection()
    check_sizes(source.tokenizer, source.layout, inspection)
    for failure in select_failures(inspection.diagnostics):
        raise InputError(f"{source.name} doesn't match its own tokenizer. {failure.message}")
    check_resizable(source)
    return source.layout.vocab_size or 0


def _list_files_to_copy(source: SavedModel, new_tokenizer: LoadedTokenizer) -> list[str]:
    names = [name for name in source.files.names if _COPIED_FILE_PATTERN.fullmatch(name)]
    has_same_template = source.tokenizer.chat_template == new_tokenizer.chat_template
    if has_same_template and _PROCESSOR_TEMPLATE_FILE in source.files.names:
        names.append(_PROCESSOR_TEMPLATE_FILE)
    return names


def _write_model_files(
    output_directory: Path, contents: _FileContents, total_bytes: int, progress: ProgressCallback
) -> None:
    """Write every file under a temporary name, then rename them in reverse order.

    config.json is first in `contents`, so it appears only after all other files are in place.
    """
    for directory in {path.parent for path in iter_files_under(output_directory)}:
        remove_stale_temp_files(directory)
    written_bytes = 0
    with ExitStack() as stack:
        for name, chunks in contents.items():
            with stack.enter_context(replace_atomically(output_directory / name)).open(
                "wb"
            ) as file:
                for chunk in chunks:
                    chunk_bytes = file.write(chunk)
                    if name.endswith(".safetensors"):
                        written_bytes += chunk_bytes
                        progress(
                            ProgressUpdate(
                                "Writing the weights", min(written_bytes, total_bytes), total_bytes
                            )
                        )
