"""Remapping of the token ids in config.json and generation_config.json to a new tokenizer."""

from functools import partial
from typing import Any

from codetok.errors import InputError
from codetok.models.embedding_rows import EmbeddingPlan
from codetok.models.layout import EmbeddingLayout
from codetok.models.settings import get_text_config, is_non_text_modality, parse_role_ids
from codetok.tokenizer.formatting import format_token
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_end_of_turn_token, find_eos_token

_ID_KEY_SUFFIXES = ("_token_id", "_token_ids", "_token_index", "_words_ids", "suppress_tokens")
# Each entry of these settings is a pair, with ids at this index and a bias or position at the
# other.
_ID_INDEX_BY_PAIR_KEY = {"sequence_bias": 0, "forced_decoder_ids": 1}
_ID_MAPPING_KEYS = ("lang_to_id", "task_to_id")
_MAX_LAYER_OR_DEVICE_ID = 255
_ROLES = ("bos", "eos", "pad")


class ConfigEditor:
    def __init__(
        self,
        old: LoadedTokenizer,
        new: LoadedTokenizer,
        plan: EmbeddingPlan,
        layout: EmbeddingLayout,
    ) -> None:
        self._old_tokenizer = old
        self._new_tokenizer = new
        self._layout = layout
        self._row_count = plan.row_count
        self._old_to_new_id = {old_id: id_ for id_, old_id in reversed(plan.new_to_old_id.items())}
        self.changes: list[str] = []

    def remap_config(
        self,
        config: dict[str, Any],
        location: str,
        *,
        defines_stop_ids: bool,
        is_top_level: bool = True,
    ) -> dict[str, Any]:
        """Return `config` with its token ids and vocabulary sizes remapped, and record `changes`.

        `location` is the file name, followed by the keys of a nested config. `defines_stop_ids` is
        true only for the config that `generate` reads: only it gains extra EOS ids, because some
        model classes accept just one.
        """
        if "vocab_offset" in config:
            raise InputError(
                f"{location}: the ids from {config['vocab_offset']!r:.20} upwards are reserved "
                "for image or audio tokens, so the vocabulary can't be changed. Keep this "
                "model's own tokenizer."
            )
        result = dict(config)
        for key, value in config.items():
            if isinstance(value, dict) and key in _ID_MAPPING_KEYS:
                result[key] = {
                    name: self._remap_ids(id_, key, location) for name, id_ in value.items()
                }
            elif isinstance(value, dict):
                if not self._has_separate_vocabulary(key, value):
                    result[key] = self.remap_config(
                        value, f"{location}, {key}", defines_stop_ids=False, is_top_level=False
                    )
            elif "vocab_size" in key:
                result[key] = self._remap_vocab_size(key, value, location)
            elif key.removesuffix("_token_id") not in _ROLES:
                result[key] = self._remap_setting(key, value, location)
        if config is self._layout.text_config:  # The key may be absent, with a class default.
            result[self._layout.vocab_size_key] = self._row_count
        for role in _ROLES:
            if is_top_level or f"{role}_token_id" in config:
                old_ids = parse_role_ids(config, role, location)
                ids = self._remap_role_ids(role, old_ids, defines_stop_ids)
                if ids or f"{role}_token_id" in config:
                    result[f"{role}_token_id"] = ids if len(ids) > 1 else next(iter(ids), None)
        self.changes += [
            f"{location}: {key} is now {value!r:.60}, and was {config.get(key, 'unset')!s:.60}"
            for key, value in result.items()
            if value != config.get(key) and (key in _ID_MAPPING_KEYS or not isinstance(value, dict))
        ]
        return result

    def _has_separate_vocabulary(self, key: str, config: dict[str, Any]) -> bool:
        """Return whether `config` has its own vocabulary, such as audio or image codes."""
        text_config = get_text_config(config)
        if (
            text_config is self._layout.text_config
            or "vocab_size" not in text_config
            or "vocab_offset" in text_config
        ):
            return False
        return is_non_text_modality(key) or text_config["vocab_size"] != self._layout.vocab_size

    def _remap_vocab_size(self, key: str, value: Any, location: str) -> Any:
        if key == "vocab_size" and isinstance(value, str):
            raise InputError(
                f"{location}: vocab_size is the string {value!r:.40}. Write an integer."
            )
        if is_non_text_modality(key):
            return value
        if value == self._layout.vocab_size:
            return self._row_count
        # The config may also store the vocabulary size without padding.
        return self._new_tokenizer.vocab_size if value == self._old_tokenizer.vocab_size else value

    def _remap_role_ids(self, role: str, old_ids: list[int], defines_stop_ids: bool) -> list[int]:
        new = self._new_tokenizer
        ids = [self._old_to_new_id[id_] for id_ in old_ids if id_ in self._old_to_new_id]
        if role == "eos" and defines_stop_ids:
            stop_ids = [
                new.vocab[token]
                for token in (find_eos_token(new), find_end_of_turn_token(new))
                if token
            ]
            return list(dict.fromkeys(ids + stop_ids))
        old_token, new_token = (
            tokenizer.named_tokens.get(f"{role}_token", "")
            for tokenizer in (self._old_tokenizer, new)
        )
        is_dropped = bool(old_ids) and not ids
        return (
            [new.vocab[new_token]]
            if new_token in new.vocab and (new_token != old_token or is_dropped)
            else ids
        )

    def _describe_old_id(self, id_: int) -> str:
        return (
            repr(format_token(id_, self._old_tokenizer))
            if id_ < self._old_tokenizer.vocab_size
            else "a padding row"
        )

    def _remap_ids(self, ids: Any, key: str, location: str) -> Any:
        """Map an old id, or nested lists of old ids, to the new ids."""
        if isinstance(ids, list):
            return [self._remap_ids(item, key, location) for item in ids]
        if type(ids) is not int or ids < 0:  # A negative id is a placeholder, not a token.
            return ids
        if ids >= self._old_tokenizer.vocab_size and ids >= max(
            self._row_count, self._layout.vocab_size or 0
        ):
            return ids  # An id beyond both vocabularies is also a placeholder.
        if ids not in self._old_to_new_id:
            raise InputError(
                f"{location}: {key} refers to id {ids}, {self._describe_old_id(ids)}, which "
                f"{self._new_tokenizer.name} lacks. Add it with `codetok extend --special`, or "
                "remove it from that setting."
            )
        return self._old_to_new_id[ids]

    def _contains_token_ids(self, key: str, value: Any) -> bool:
        """Return whether a setting contains token ids, judged by its key or its value.

        A key such as `image_start_id` is ambiguous, so its value must be an added token's id.
        """
        is_added_token = value in self._old_tokenizer.added_tokens.values()
        is_token_id = key.endswith("_id") and is_added_token and value > _MAX_LAYER_OR_DEVICE_ID
        return key.endswith(_ID_KEY_SUFFIXES) or is_token_id

    def _remap_setting(self, key: str, value: Any, location: str) -> Any:
        remap = partial(self._remap_ids, key=key, location=location)
        if key.endswith("suppress_tokens") and isinstance(value, list):
            # A dropped token cannot be generated, so it need not be suppressed.
            value = [id_ for id_ in value if type(id_) is not int or id_ in self._old_to_new_id]
        if key in _ID_INDEX_BY_PAIR_KEY and isinstance(value, list):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
                raise InputError(f"{location}: {key} isn't a list of pairs. Fix or remove it.")
            return [
                [
                    remap(item) if index == _ID_INDEX_BY_PAIR_KEY[key] else item
                    for index, item in enumerate(pair)
                ]
                for pair in value
            ]
        return remap(value) if self._contains_token_ids(key, value) else value
