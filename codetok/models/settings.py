"""Token-related settings in a model's config files."""

import re
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

from codetok.errors import InputError
from codetok.models.files import ModelFiles
from codetok.tokenizer.loaded import LoadedTokenizer

CONFIG_FILES = ("config.json", "generation_config.json")
# The keys on the path from a composite model's config to its language model's config.
_TEXT_CONFIG_KEYS = (
    *("text_config", "llm_config", "language_config", "thinker_config", "vlm_config"),
    *("decoder", "generator"),
)
_NON_TEXT_MODALITY_PATTERN = re.compile(
    r"(^|\.)(vision|visual|vte|audio|speech_|talker|qformer|codec|code2wav|token2wav|vq)"
)
_MEDIA_TOKEN_KEY_PATTERN = re.compile(
    r"(image|video|audio|vision|[be]o[ia])_(\w+_)?token(_id|_index)?"
)
_GENERATIVE_CLASS_PATTERN = re.compile(r"ForCausalLM|LMHead|ConditionalGeneration")


def is_non_text_modality(name: str) -> bool:
    """Return whether a tensor name or config key belongs to a vision or audio component."""
    return bool(_NON_TEXT_MODALITY_PATTERN.search(name))


def find_text_config_path(config: dict[str, Any]) -> tuple[str, ...]:
    key = next((key for key in _TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)), None)
    return (key, *find_text_config_path(config[key])) if key else ()


def get_text_config(config: dict[str, Any]) -> dict[str, Any]:
    text_config: dict[str, Any] = reduce(getitem, find_text_config_path(config), config)
    return text_config


def merge_token_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the text config, overridden by top-level values as in `generate`."""
    return get_text_config(config) | {
        key: value for key, value in config.items() if value is not None
    }


def is_generative(config: dict[str, Any]) -> bool:
    """Return whether `config` describes a generative model. True if it names no class."""
    classes = config.get("architectures")
    return not classes or bool(_GENERATIVE_CLASS_PATTERN.search(str(classes)))


def is_encoder_only(files: ModelFiles) -> bool:
    """Return whether `files` belong to an encoder-only model, such as BERT."""
    return CONFIG_FILES[1] not in files.names and not is_generative(
        files.read_json(CONFIG_FILES[0])
    )


def select_generation_config(file_names: Iterable[str]) -> str:
    """Return the config that `generate` reads: generation_config.json, or else config.json."""
    return max(file_names, key=CONFIG_FILES.index)


def read_stop_ids(files: ModelFiles) -> set[int]:
    """Return every `eos_token_id` in config.json and generation_config.json."""
    configs = {name: merge_token_settings(files.read_json(name)) for name in CONFIG_FILES}
    return {id_ for name, config in configs.items() for id_ in parse_role_ids(config, "eos", name)}


def parse_role_ids(config: dict[str, Any], role: str, name: str) -> list[int]:
    value = config.get(f"{role}_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(id_) is int for id_ in ids):
        raise InputError(
            f"{name}: {role}_token_id is {value!r:.40}. Write an id, or a list of ids."
        )
    return ids


def find_placeholder_ids(config: dict[str, Any], tokenizer: LoadedTokenizer) -> set[int]:
    """Return the ids of image, video and audio placeholders, which need no embedding row."""
    extra_tokens = tokenizer.settings.get("extra_special_tokens")
    settings = merge_token_settings(config) | tokenizer.settings
    settings |= extra_tokens if isinstance(extra_tokens, dict) else {}
    added = tokenizer.added_tokens
    return {id_ for id_ in _iter_media_token_ids(settings, added) if id_ in added.values()}


def _iter_media_token_ids(settings: dict[str, Any], added: dict[str, int]) -> Iterator[int]:
    for key, value in settings.items():
        if _MEDIA_TOKEN_KEY_PATTERN.fullmatch(key) and isinstance(value, int | str):
            yield added.get(value, -1) if isinstance(value, str) else value
