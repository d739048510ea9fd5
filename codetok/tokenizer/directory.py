"""The auxiliary files of a tokenizer directory, interpreted as transformers does."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.common.files import read_text
from codetok.errors import InputError, summarize_error
from codetok.tokenizer.classes import get_default_settings, parse_family
from codetok.tokenizer.edits import insert_added_tokens
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import AddedToken

MAX_FILE_BYTES = 500_000_000
TEMPLATES_DIRECTORY = "additional_chat_templates"


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if the file does not exist."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(read_text(path, "a JSON file", MAX_FILE_BYTES)))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} isn't a JSON object: {summarize_error(error)}. Fix or remove it."
        ) from error


def read_settings(directory: Path) -> dict[str, Any]:
    settings = read_json_object(directory / "tokenizer_config.json")
    legacy_settings = read_json_object(directory / "special_tokens_map.json")
    # As in transformers, special_tokens_map.json takes precedence unless the config has
    # `added_tokens_decoder`.
    return (
        legacy_settings | settings
        if "added_tokens_decoder" in settings
        else settings | legacy_settings
    )


def read_class_or_model_type(settings: dict[str, Any], directory: Path) -> str:
    """Return the class name or model type that AutoTokenizer would use, or an empty string.

    config.json is read only if `settings` has no `tokenizer_class`.
    """
    if settings.get("tokenizer_class"):
        return str(settings["tokenizer_class"])
    model_config = read_json_object(directory / "config.json")
    return str(model_config.get("tokenizer_class") or model_config.get("model_type") or "")


def apply_directory_settings(tokenizer: LoadedTokenizer, directory: Path) -> LoadedTokenizer:
    """Return `tokenizer` with the settings, chat templates and added tokens of `directory`."""
    saved_settings = read_settings(directory)
    family = parse_family(read_class_or_model_type(saved_settings, directory))
    defaults = get_default_settings(family, tokenizer.added_tokens)
    tokenizer.settings = defaults | tokenizer.settings | saved_settings
    files = {path.stem: path for path in sorted((directory / TEMPLATES_DIRECTORY).glob("*.jinja"))}
    if (directory / "chat_template.jinja").is_file():
        files["default"] = directory / "chat_template.jinja"
    templates = {
        name: read_text(path, "a chat template", MAX_FILE_BYTES) for name, path in files.items()
    }
    set_templates(
        tokenizer, templates or tokenizer.settings.get("chat_template") or tokenizer.templates
    )
    tokenizer = _add_config_tokens(tokenizer, _read_config_tokens(tokenizer, directory))
    tokenizer.directory = directory
    return tokenizer


def set_templates(tokenizer: LoadedTokenizer, saved: object) -> None:
    """Set the chat templates from `saved`.

    `saved` is a single template, a dict of templates by name, or a config's list of objects with
    `name` and `template`.
    """
    if isinstance(saved, list):
        saved = {item.get("name"): item.get("template") for item in saved if isinstance(item, dict)}
    named = saved if isinstance(saved, dict) else {"default": saved}
    templates = {name: source for name, source in named.items() if isinstance(source, str)}
    for name in templates:
        # A name becomes a file name when the tokenizer is saved.
        if not re.fullmatch(r"\w[\w .-]{0,99}", str(name)):
            raise InputError(
                f"{tokenizer.name} has a chat template with the invalid name {name!r:.60}. "
                "Rename it."
            )
    tokenizer.chat_template = templates.pop("default", None)
    tokenizer.named_templates = templates


def _read_config_tokens(
    tokenizer: LoadedTokenizer, directory: Path
) -> dict[AddedToken, int | None]:
    """Return the added tokens listed in the settings, each with its configured id or None."""
    settings = tokenizer.settings
    extra_tokens = (
        settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    )
    extra_tokens = list(extra_tokens.values()) if isinstance(extra_tokens, dict) else extra_tokens
    try:
        special = [*tokenizer.named_tokens.values()]
        special += [
            token["content"] if isinstance(token, dict) else token for token in extra_tokens
        ]
        special = msgspec.convert(special, list[str])
        by_id = {
            int(id_): msgspec.convert({"special": False} | token, AddedToken)
            for id_, token in (settings.get("added_tokens_decoder") or {}).items()
        }
        if "added_tokens_decoder" not in settings:
            for token, id_ in read_json_object(directory / "added_tokens.json").items():
                if token not in tokenizer.added_tokens:
                    is_special = token in special
                    by_id[int(id_)] = AddedToken(
                        token, normalized=not is_special, special=is_special
                    )
    except (msgspec.ValidationError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"The added or special tokens in the settings of {directory} can't be read: "
            f"{summarize_error(error)}. Fix its tokenizer_config.json or added_tokens.json."
        ) from error
    config_tokens: dict[AddedToken, int | None] = {by_id[id_]: id_ for id_ in sorted(by_id)}
    known = {"", *tokenizer.added_tokens, *(token.content for token in config_tokens)}
    return config_tokens | {AddedToken(token): None for token in special if token not in known}


def _add_config_tokens(
    tokenizer: LoadedTokenizer, config_tokens: dict[AddedToken, int | None]
) -> LoadedTokenizer:
    existing_tokens = set(tokenizer.structure.added_tokens)
    changes = {
        token: id_
        for token, id_ in config_tokens.items()
        if token.content and token not in existing_tokens
    }
    if not changes:
        return tokenizer
    vocab = tokenizer.vocab
    ids = {}
    used_ids = set(vocab.values())
    max_id = tokenizer.vocab_size - 1
    for token, config_id in changes.items():
        is_free = (
            config_id is not None and 0 <= config_id < MAX_VOCAB_SIZE and config_id not in used_ids
        )
        ids[token] = vocab.get(
            token.content, config_id if config_id is not None and is_free else max_id + 1
        )
        used_ids.add(ids[token])
        max_id = max(max_id, ids[token])
    config_only_tokens = {
        token.content: id_ for token, id_ in changes.items() if token.content not in vocab
    }
    return replace(insert_added_tokens(tokenizer, ids), config_only_tokens=config_only_tokens)
