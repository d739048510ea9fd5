"""Serialisation of any tokenizer to the files that transformers reads."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from codetok.common.pretokenizers import GPT2
from codetok.config import Training
from codetok.tokenizer.classes import GPT2_FAMILIES, parse_family
from codetok.tokenizer.directory import TEMPLATES_DIRECTORY
from codetok.tokenizer.files.sentencepiece import MODEL_FILE, serialize_sentencepiece_model
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import find_llama_cpp_name

# transformers saves these keys, which contain local paths and credentials.
_PRIVATE_KEY_PATTERN = re.compile(
    r".*(name_or_path|_file|_dir)|token|(use_auth|hf|access)_token|is_local"
)
# tokenizer.json and the template files define these, and a duplicate here would override them.
_REDUNDANT_KEYS = ("added_tokens_decoder", "additional_special_tokens", "chat_template")
_CLASS_SELECTION_KEYS = ("tokenizer_class", "auto_map", "backend")
_DEFINITION_DEPENDENT_KEYS = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy")


def serialize_trained_tokenizer(
    tokenizer: Tokenizer, training: Training, template: str
) -> dict[str, str]:
    """Return the files of a newly trained tokenizer, as content by file name."""
    eos = training.eos_token
    pad = training.pad_token
    named = {"bos_token": eos, "eos_token": eos, "pad_token": pad}
    settings = _build_settings(named, training.all_special_tokens, {})
    return _build_files(tokenizer.to_str(pretty=True), settings, template)


def serialize_hf_files(
    tokenizer: LoadedTokenizer, *, keep_settings: bool = False
) -> dict[str, bytes]:
    """Return the files as content by file name, with tokenizer.json unchanged.

    Settings that would override tokenizer.json are dropped, unless `keep_settings` is true.
    """
    settings = {
        key: value
        for key, value in tokenizer.settings.items()
        if not _PRIVATE_KEY_PATTERN.fullmatch(key)
    }
    if not (keep_settings and "tokenizer_class" in settings):
        settings = _build_settings(
            tokenizer.named_tokens, tokenizer.special_tokens, _filter_settings(tokenizer)
        )
    files = _build_files(tokenizer.definition, settings, tokenizer.chat_template or None)
    named = tokenizer.named_templates.items()
    files |= {f"{TEMPLATES_DIRECTORY}/{name}.jinja": source for name, source in named}
    contents = {name: text.encode() for name, text in files.items()}
    return contents | (
        {MODEL_FILE: serialize_sentencepiece_model(tokenizer)} if tokenizer.sentencepiece else {}
    )


def inherit_settings(old: LoadedTokenizer, new: LoadedTokenizer) -> LoadedTokenizer:
    """Return `new` with the settings of `old` that a model still needs.

    Examples are the maximum length, the processor class and model-specific named tokens.
    """

    def is_still_valid(key: str, value: Any) -> bool:
        if key in _DEFINITION_DEPENDENT_KEYS or key in old.named_tokens:
            return False
        if isinstance(value, dict) and key.endswith("special_tokens"):
            return all(is_still_valid(*item) for item in value.items())
        literal = value.get("content") if isinstance(value, dict) else value
        return not key.endswith("_token") or literal in new.added_tokens

    kept_settings = {
        key: value
        for key, value in _filter_settings(old).items()
        if key != "tokenizer_class" and is_still_valid(key, value)
    }
    return replace(new, settings=kept_settings | new.settings)


def _filter_settings(tokenizer: LoadedTokenizer) -> dict[str, Any]:
    settings = tokenizer.settings
    dropped_keys = (
        _REDUNDANT_KEYS
        if _should_keep_class(tokenizer)
        else _REDUNDANT_KEYS + _CLASS_SELECTION_KEYS
    )
    kept_settings = {
        key: value
        for key, value in settings.items()
        if key not in dropped_keys and not _PRIVATE_KEY_PATTERN.fullmatch(key)
    }
    kept_settings.pop("clean_up_tokenization_spaces", None)  # It corrupts decoded code.
    if (
        kept_settings.get("tokenizer_class") == "TokenizersBackend"
    ):  # transformers 4 has no such class.
        del kept_settings["tokenizer_class"]
    # transformers 4 also fails if this is a list.
    if not isinstance(kept_settings.get("extra_special_tokens", {}), dict):
        del kept_settings["extra_special_tokens"]
    if not tokenizer.alphabet and tokenizer.structure.has_pair_type_ids:
        kept_settings.setdefault(
            "model_input_names", ["input_ids", "token_type_ids", "attention_mask"]
        )
    return kept_settings


def _should_keep_class(tokenizer: LoadedTokenizer) -> bool:
    """Return whether to keep `tokenizer_class`, which a processor may require.

    The class is not kept if it would replace the pre-tokenizer and so change the ids.
    """
    if "processor_class" not in tokenizer.settings:
        return False
    forces_gpt2_pretokenizer = (
        parse_family(str(tokenizer.settings.get("tokenizer_class"))) in GPT2_FAMILIES
    )
    return not forces_gpt2_pretokenizer or find_llama_cpp_name(tokenizer) == GPT2.llama_cpp_name


def _build_settings(
    named: dict[str, str], special: Iterable[str], kept_settings: dict[str, Any]
) -> dict[str, Any]:
    return {
        # The only class that leaves tokenizer.json unchanged in both transformers 4 and 5.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **kept_settings,
        **named,
        "additional_special_tokens": [token for token in special if token not in named.values()],
    }


def _build_files(definition: str, settings: dict[str, Any], template: str | None) -> dict[str, str]:
    config = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    files = {"tokenizer.json": definition, "tokenizer_config.json": config}
    return files if template is None else files | {"chat_template.jinja": template}
