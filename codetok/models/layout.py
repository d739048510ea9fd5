"""Detection of the tensors that have one row per text token, and the config keys that size them.

A tensor's name suggests its role, and its row count identifies its vocabulary: a model may also
have tables for audio codes, image codes or positions.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from codetok.models.settings import find_text_config_path, get_text_config, is_non_text_modality

EmbeddingRole = Literal["input", "output"]
TensorShapes = Mapping[str, list[int]]

PER_LAYER_KEY = "vocab_size_per_layer_input"
# These names are used for token tables and nothing else.
_DEFINITE_NAME_PATTERNS: dict[EmbeddingRole, str] = {
    "input": r"(.+\.)?((text_)?embed_tokens(_per_layer)?|embed_text_tokens|wte|word_embeddings"
    r"|tok_embeddings|tokens_embed|embed_in|shared)|backbone\.embeddings?",
    "output": r"(.+\.)?(lm_head(\.decoder)?|embed_out|output_layer)|output",
}
# These names have other uses too, so they match only if the row count is the vocabulary size.
_AMBIGUOUS_NAME_PATTERNS: dict[EmbeddingRole, str] = {
    "input": r"(.+\.)?((word_|token_|text_|input_)?embed(ding)?s?|w)",
    "output": r"(.+\.)?(\w*head|unembed|output(_projection)?|proj_out|ff_out|predictions|decoder"
    r"|pred_layer\.proj|final_logits_bias)",
}
_LAYER_INDEX_PATTERN = re.compile(r"\.\d+\.")
_TOKEN_KEYWORD_PATTERN = re.compile("head|vocab|logit|predict|token")
# These two properties are hard-coded in the architectures and appear in no model file.
_EXTRA_INPUT_ROWS = {"mllama_text_model": 8, "mllama": 8, "moshi": 1}
_PARTIAL_PER_LAYER_MODEL_TYPES = ("gemma3n", "gemma3n_text")


@dataclass(frozen=True)
class EmbeddingTable:
    name: str
    role: EmbeddingRole
    row_count: int
    config_key: str | None  # the text config's key whose value matches `row_count`


def _get_module_name(name: str) -> str:
    return re.sub(r"\.(weight|bias)$", "", name)


def _match_role(patterns: dict[EmbeddingRole, str], module: str) -> EmbeddingRole | None:
    return next((role for role in patterns if re.fullmatch(patterns[role], module)), None)


def infer_module_role(module: str) -> EmbeddingRole | None:
    """Return the role that the name `module` suggests, or None."""
    if is_non_text_modality(module):
        return None
    return _match_role(_DEFINITE_NAME_PATTERNS, module) or _match_role(
        _AMBIGUOUS_NAME_PATTERNS, module
    )


def is_definite_table(module: str) -> bool:
    is_excluded = is_non_text_modality(module) or _LAYER_INDEX_PATTERN.search(module)
    return bool(_match_role(_DEFINITE_NAME_PATTERNS, module)) and not is_excluded


def is_main_table_candidate(name: str) -> bool:
    return bool(infer_module_role(name.rpartition(".")[0])) and not _LAYER_INDEX_PATTERN.search(
        name
    )


def get_token_axis(shape: list[int]) -> int:
    """Return the vocabulary axis: 1 for an output bias stored as a single row, or else 0."""
    return int(len(shape) == 2 and shape[0] == 1)


@dataclass(frozen=True)
class EmbeddingLayout:
    config: dict[str, Any]
    shapes: TensorShapes

    @cached_property
    def text_config(self) -> dict[str, Any]:
        return get_text_config(self.config)

    @property
    def vocab_size_key(self) -> str:
        """The vocabulary size's config key. A speech model may use `vocab_size` for audio."""
        return "text_vocab_size" if "text_vocab_size" in self.text_config else "vocab_size"

    @cached_property
    def declared_sizes(self) -> dict[str, int]:
        """The table sizes that the text config declares, by key."""
        return {
            key: value
            for key, value in self.text_config.items()
            if type(value) is int and "vocab_size" in key and not is_non_text_modality(key)
            if key != "vocab_size" or key == self.vocab_size_key
        }

    @property
    def extra_input_rows(self) -> int:
        """The number of rows after the vocabulary, for tokens that are input but never output."""
        return next(
            (_EXTRA_INPUT_ROWS[key] for key in self._model_types if key in _EXTRA_INPUT_ROWS), 0
        )

    @property
    def _model_types(self) -> list[str]:
        return [str(config.get("model_type")) for config in (self.text_config, self.config)]

    @cached_property
    def vocab_size(self) -> int | None:
        """The vocabulary size in the config, or inferred from the tables if the config omits it."""
        if self.vocab_size_key in self.declared_sizes:
            return self.declared_sizes[self.vocab_size_key]
        sizes = {
            row_count - self.count_extra_rows(role)
            for _, role, row_count, is_definite in self._candidate_tables
            if is_definite
        }
        return min(sizes.difference(self._iter_other_vocab_sizes()), default=None)

    def count_extra_rows(self, role: EmbeddingRole) -> int:
        return self.extra_input_rows if role == "input" else 0

    @cached_property
    def _candidate_tables(self) -> list[tuple[str, EmbeddingRole, int, bool]]:
        """The name, role and row count of each possible table, and whether its name is definite."""
        candidates = []
        for name, shape in self.shapes.items():
            module = _get_module_name(name)
            role = infer_module_role(module)
            # Four-bit quantisation packs a table into one column, which hides its row count.
            if role and shape and shape[1:] != [1]:
                candidates.append(
                    (name, role, shape[get_token_axis(shape)], is_definite_table(module))
                )
        return candidates

    @cached_property
    def tables(self) -> list[EmbeddingTable]:
        definite_row_counts = {
            row_count for _, _, row_count, is_definite in self._candidate_tables if is_definite
        }
        other_vocab_sizes = set(self._iter_other_vocab_sizes())
        tables = []
        for name, role, row_count, is_definite in self._candidate_tables:
            key = self._find_config_key(name, role, row_count)
            if _LAYER_INDEX_PATTERN.search(name) and not _TOKEN_KEYWORD_PATTERN.search(name):
                continue
            if key == self.vocab_size_key or (is_definite and key):
                tables.append(EmbeddingTable(name, role, row_count, key))
            elif row_count in definite_row_counts and row_count not in other_vocab_sizes:
                tables.append(EmbeddingTable(name, role, row_count, None))
        # If no input candidate matched, ids index a table of another size and the layout is
        # unknown.
        has_input_candidate = any(role == "input" for _, role, _, _ in self._candidate_tables)
        return (
            []
            if has_input_candidate and all(table.role == "output" for table in tables)
            else tables
        )

    @cached_property
    def tables_by_name(self) -> dict[str, EmbeddingTable]:
        return {table.name: table for table in self.tables}

    def _find_config_key(self, name: str, role: EmbeddingRole, row_count: int) -> str | None:
        if "per_layer" in name:
            return (
                PER_LAYER_KEY
                if row_count == self.declared_sizes.get(PER_LAYER_KEY, row_count)
                else None
            )
        if row_count - self.count_extra_rows(role) == self.vocab_size:
            return self.vocab_size_key
        role_keys = (key for key in self.declared_sizes if key.startswith((role, "decoder")))
        return next((key for key in role_keys if self.declared_sizes[key] == row_count), None)

    def _iter_other_vocab_sizes(self) -> Iterator[int]:
        path = find_text_config_path(self.config)
        for key_path, key, value in _iter_integer_settings(self.config):
            is_on_text_path = key_path == path[: len(key_path)]
            is_text = is_on_text_path and (key in self.declared_sizes or key == self.vocab_size_key)
            if re.search("vocab_size|codebook_size", key) and not is_text:
                yield value

    @cached_property
    def input_limits(self) -> dict[str, int]:
        """The number of ids that each input table can index, keyed by the number's source."""
        limits = {
            f"the tensor {table.name}": table.row_count
            for table in self.tables
            if table.role == "input"
            and (self._is_per_layer_table_complete or "per_layer" not in table.name)
        }
        if limits or self.vocab_size is None:
            return limits
        limits[f"{self.vocab_size_key} in config.json"] = self.vocab_size + self.extra_input_rows
        if (
            self._is_per_layer_table_complete
            and self.declared_sizes.get(PER_LAYER_KEY)
            and self._has_per_layer_input
        ):
            limits[f"{PER_LAYER_KEY} in config.json"] = self.declared_sizes[PER_LAYER_KEY]
        return limits

    @property
    def _is_per_layer_table_complete(self) -> bool:
        return not set(self._model_types) & set(_PARTIAL_PER_LAYER_MODEL_TYPES)

    @property
    def _has_per_layer_input(self) -> bool:
        return self.text_config.get("hidden_size_per_layer_input") != 0

    @cached_property
    def unrecognized_tensors(self) -> list[str]:
        """Other tensors with a dimension equal to the vocabulary size, which may depend on it."""
        tables = self.tables_by_name
        # A small vocabulary size may equal a layer's width. Then only names distinguish them.
        other_sizes = {
            value for _, key, value in _iter_integer_settings(self.config) if "vocab" not in key
        }
        is_ambiguous = self.vocab_size in other_sizes
        names = []
        for name, shape in self.shapes.items():
            if name in tables or self.vocab_size not in shape or is_non_text_modality(name):
                continue
            may_be_coincidence = is_ambiguous or (
                _LAYER_INDEX_PATTERN.search(name) and not self._has_distinctive_vocab_size
            )
            if _TOKEN_KEYWORD_PATTERN.search(name) or not may_be_coincidence:
                names.append(name)
        return names

    @property
    def _has_distinctive_vocab_size(self) -> bool:
        """Whether the vocabulary size is not a multiple of `hidden_size`, as layer sizes are."""
        hidden_size = self.text_config.get("hidden_size")
        return (
            type(hidden_size) is int
            and hidden_size > 0
            and bool((self.vocab_size or 0) % hidden_size)
        )

    @property
    def is_lm_head_missing(self) -> bool:
        """Whether transformers would initialise the output layer randomly."""
        tie_flags = [
            config.get("tie_word_embeddings") for config in (self.config, self.text_config)
        ]
        is_untied = False in tie_flags and True not in tie_flags
        modules = {name.rpartition(".")[0] for name in self.shapes}
        has_head = any(
            _match_role(_DEFINITE_NAME_PATTERNS, module) == "output" for module in modules
        )
        has_head |= any(table.role == "output" for table in self.tables)
        return is_untied and bool(self.tables) and not has_head and not self.unrecognized_tensors


def _iter_integer_settings(
    config: dict[str, Any], key_path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str, int]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _iter_integer_settings(value, (*key_path, key))
        elif type(value) is int:
            yield key_path, key, value
