"""vocab.json with merges.txt. They define no pre-tokenizer, so the tokenizer class selects it."""

import logging
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import pre_tokenizers

from codetok.common.files import read_text
from codetok.common.pretokenizers import QWEN2
from codetok.common.text import format_count
from codetok.errors import InputError, wrap_as_input_error
from codetok.tokenizer.audit import has_pretokenizer_mismatch
from codetok.tokenizer.build import build_converted_tokenizer
from codetok.tokenizer.classes import (
    GPT2_FAMILIES,
    QWEN_FAMILIES,
    ROBERTA_FAMILIES,
    get_default_named_tokens,
    parse_family,
)
from codetok.tokenizer.directory import (
    MAX_FILE_BYTES,
    read_class_or_model_type,
    read_json_object,
    read_settings,
)
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import AddedToken

logger = logging.getLogger(__name__)

_MAX_CONTROL_TOKENS = 100  # or a tenth of a large vocabulary


def load_vocab_and_merges(name: str, path: Path) -> LoadedTokenizer:
    prefix = path.name.removesuffix("vocab.json").removesuffix("merges.txt")
    vocab_file, merges_file = (
        path.with_name(prefix + suffix) for suffix in ("vocab.json", "merges.txt")
    )
    if not (vocab_file.is_file() and merges_file.is_file()):
        raise InputError(
            f"{vocab_file} and {merges_file.name} are both required. Put them in one directory. "
            "A vocabulary that has no merges, such as wav2vec 2.0's, can't be read."
        )
    content = read_json_object(vocab_file)
    with wrap_as_input_error(f"{vocab_file} should map tokens to ids", "Download it again."):
        vocab = msgspec.convert(content, dict[str, int])
    settings = read_settings(path.parent)
    family = _detect_family(settings, path.parent)
    add_prefix_space = bool(settings.get("add_prefix_space"))
    pretokenizer: pre_tokenizers.PreTokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=add_prefix_space
    )
    named = get_default_named_tokens(family or "gpt2", vocab)
    if family in QWEN_FAMILIES:
        pretokenizer = QWEN2.to_hf_pretokenizer()
    bos, eos = (vocab.get(named.get(role, "")) for role in ("bos_token", "eos_token"))
    loaded = build_converted_tokenizer(
        name,
        vocab,
        _read_merges(merges_file),
        pretokenizer,
        added={vocab[token]: AddedToken(token) for token in named.values()},
        normalizer="nfc" if family in QWEN_FAMILIES else None,
        bos_eos_ids=(bos, eos)
        if family in ROBERTA_FAMILIES
        else (bos if settings.get("add_bos_token") else None, None),
    )
    loaded.settings = dict(named)
    # Every token except the bytes and control tokens is the result of a merge.
    multibyte_count = sum(len(token) > 1 for token in vocab)
    if multibyte_count - len(loaded.merges) > max(_MAX_CONTROL_TOKENS, multibyte_count // 10):
        raise InputError(
            f"{merges_file} has {format_count(len(loaded.merges), 'merge')}, too few for the "
            f"{len(vocab):,} tokens of {vocab_file.name}. It may be truncated: download it again."
        )
    if not family:
        if has_pretokenizer_mismatch(loaded) or any(token.endswith("</w>") for token in vocab):
            raise _create_unknown_pretokenizer_error(path, "GPT-2's doesn't match these tokens")
        logger.warning("No config beside %s specifies a pre-tokenizer, so GPT-2's is used.", path)
    return loaded


def _detect_family(settings: dict[str, Any], directory: Path) -> str:
    class_or_type = read_class_or_model_type(settings, directory)
    family = parse_family(class_or_type)
    if class_or_type and family not in (*GPT2_FAMILIES, *ROBERTA_FAMILIES, *QWEN_FAMILIES):
        raise _create_unknown_pretokenizer_error(
            directory, f"codetok doesn't know the one for {class_or_type}"
        )
    return family


def _create_unknown_pretokenizer_error(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path}: vocab.json and merges.txt don't specify a pre-tokenizer, and {reason}. "
        "Pass the model's tokenizer.json: transformers' `save_pretrained` writes one."
    )


def _read_merges(path: Path) -> list[tuple[str, str]]:
    merges: list[tuple[str, str]] = []
    for line_number, line in enumerate(
        read_text(path, "a list of merges", MAX_FILE_BYTES).split("\n"), 1
    ):
        parts = line.split()
        if not parts or (not merges and line.startswith("#version")):
            continue
        if len(parts) != 2:
            raise InputError(
                f"{path}, line {line_number}: expected two tokens separated by a space, and found "
                f"{line[:40]!r}. Download the file again."
            )
        merges.append((parts[0], parts[1]))
    return merges
