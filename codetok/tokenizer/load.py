"""Tokenizer loading from every supported source and format."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from codetok.common.files import MAX_POINTER_BYTES, read_text, reject_lfs_pointer
from codetok.errors import InputError, wrap_as_input_error
from codetok.hub import Hub, matches_hub_id_pattern
from codetok.tokenizer.directory import (
    MAX_FILE_BYTES,
    apply_directory_settings,
    read_settings,
    set_templates,
)
from codetok.tokenizer.download import (
    VOCABULARY_FILES,
    download_tokenizer,
    list_repository_files,
    open_hub_file,
)
from codetok.tokenizer.files.gguf_header import read_gguf_file, read_gguf_header
from codetok.tokenizer.files.gguf_vocabulary import convert_gguf
from codetok.tokenizer.files.llama import convert_llama_ranks
from codetok.tokenizer.files.ranks import convert_tiktoken_encoding
from codetok.tokenizer.files.sentencepiece import (
    MODEL_FILE,
    attach_sentencepiece_model,
    is_sentencepiece,
    load_sentencepiece_model,
)
from codetok.tokenizer.files.tekken import parse_tekken
from codetok.tokenizer.files.tiktoken import (
    create_unknown_pattern_error,
    get_sidecar_path,
    parse_ranks,
    parse_sidecar,
)
from codetok.tokenizer.files.tiktoken_named import find_encoding_by_ranks, load_named_encoding
from codetok.tokenizer.files.version_2 import convert_version_2
from codetok.tokenizer.files.vocab_merges import load_vocab_and_merges
from codetok.tokenizer.loaded import LoadedTokenizer

_FILE_SUFFIXES = (".json", ".tiktoken", ".gguf", ".txt")
_MODEL_SUFFIX = re.compile(r"\.model(\.v\w+)?$", re.IGNORECASE)  # Mistral appends a version.


class TransformersTokenizer(Protocol):
    @property
    def backend_tokenizer(self) -> Any: ...


TokenizerLike = str | Path | LoadedTokenizer | TransformersTokenizer


def load_tokenizer(tokenizer: TokenizerLike, *, hub: Hub | None = None) -> LoadedTokenizer:
    """Load a tokenizer from a directory, a file, the Hub or tiktoken.

    Args:
        tokenizer: A directory, a tokenizer file in any supported format, a Hub id, `tiktoken:NAME`
            or a transformers tokenizer. A `LoadedTokenizer` is returned unchanged. A `Path`, or a
            string that looks like a path, is never looked up on the Hub.
        hub: The Hub client, which sets the access token and offline mode. Defaults to `Hub()`.

    Returns:
        The tokenizer, with its settings and chat templates.

    Raises:
        InputError: The tokenizer is missing, malformed or in an unsupported format.
        UnavailableError: The tokenizer is not cached and cannot be downloaded.
    """
    if isinstance(tokenizer, LoadedTokenizer):
        return tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        return _from_transformers(tokenizer)
    name = os.fspath(tokenizer)
    hub = hub or Hub()
    if isinstance(tokenizer, str) and name.lower().startswith("tiktoken:"):
        return convert_tiktoken_encoding(
            name, load_named_encoding(name.partition(":")[2], offline=hub.offline)
        )
    if is_hub_id(tokenizer):
        return load_from_hub(name, hub)
    loaded = _load_file(name, find_vocabulary_file(name))
    if not loaded.vocab_size:
        raise InputError(
            f"{name} contains no tokens: it is an untrained {loaded.summary.model} "
            "model. Pass a trained tokenizer, such as the byte-level BPE that codetok trains."
        )
    return loaded


def load_from_hub(
    repo_id: str, hub: Hub, *, allow_unknown_pretokenizer: bool = False
) -> LoadedTokenizer:
    """Load a tokenizer from the Hub. If it comes from a GGUF file, its `directory` is None.

    `allow_unknown_pretokenizer` is passed to `convert_gguf`.
    """
    listing = list_repository_files(repo_id, hub)
    gguf_names = select_gguf_names(listing or ())
    if gguf_names and not set(VOCABULARY_FILES).intersection(listing or ()):
        with open_hub_file(repo_id, gguf_names[0], hub) as file:
            header = read_gguf_header(file, gguf_names[0])
        loaded = convert_gguf(
            repo_id, header, allow_unknown_pretokenizer=allow_unknown_pretokenizer
        )
    else:
        loaded = _load_file(repo_id, download_tokenizer(repo_id, listing, hub))
    loaded.repo_id = repo_id
    return loaded


def find_vocabulary_file(location: str | Path) -> Path:
    """Return `location` if it is a file, or else the vocabulary file in that directory."""
    path = Path(location).expanduser()
    candidates = [*(path / name for name in VOCABULARY_FILES), *list_gguf_files(path)]
    candidates += sorted(path.glob(f"{MODEL_FILE}.v*"))
    vocabulary_file = next(filter(Path.is_file, [path, *candidates]), None)
    if vocabulary_file:
        return vocabulary_file
    problem = (
        "contains no tokenizer.json or other tokenizer file" if path.is_dir() else "is missing"
    )
    path_kind = "file" if path.suffix else "directory"
    raise InputError(
        f"There is no tokenizer at {path}: that {path_kind} {problem}. Train one with "
        "`python main.py` (`codetok train`), or pass a tokenizer file, a tokenizer directory "
        "or a Hub id."
    )


def list_gguf_files(directory: Path) -> list[Path]:
    return [
        directory / name for name in select_gguf_names(path.name for path in directory.glob("*"))
    ]


def select_gguf_names(names: Iterable[str]) -> list[str]:
    """Return the GGUF file names, with mmproj and imatrix files last: they have no vocabulary."""
    gguf_names = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(gguf_names, key=lambda name: ("mmproj" in name or "imatrix" in name, name))


def is_hub_id(name: object) -> bool:
    if not isinstance(name, str):
        return False
    # Legacy Hub ids without an owner, such as gpt2 and roberta-base, contain a digit or a hyphen.
    is_plain_word = not re.search(r"[/\d-]", name)
    is_file_name = name.lower().endswith(_FILE_SUFFIXES) or _MODEL_SUFFIX.search(name)
    return matches_hub_id_pattern(name) and not is_plain_word and not is_file_name


def _load_file(name: str, path: Path) -> LoadedTokenizer:
    if path.stat().st_size <= MAX_POINTER_BYTES:
        reject_lfs_pointer(path, path.read_bytes())
    suffix = path.suffix.lower()
    if suffix == ".gguf":
        return convert_gguf(name, read_gguf_file(path))
    if suffix == ".tiktoken" or get_sidecar_path(path).is_file():
        return _load_ranks_file(name, path)
    if _MODEL_SUFFIX.search(path.name):
        loaded = _load_model_file(name, path)
    elif path.name.endswith(("vocab.json", "merges.txt")):
        loaded = load_vocab_and_merges(name, path)
    else:
        loaded = _load_json_file(name, path)
    has_standard_name = path.name in (*VOCABULARY_FILES, "merges.txt")
    if not has_standard_name:
        return loaded
    return apply_directory_settings(attach_sentencepiece_model(loaded, path.parent), path.parent)


def _load_json_file(name: str, path: Path) -> LoadedTokenizer:
    loaded = LoadedTokenizer(name, _read_text(path))
    with wrap_as_input_error(f"{path} isn't a valid tokenizer.json", "Download or train it again."):
        raw = loaded.structure.raw
    if "config" in raw and "vocab" in raw:
        return convert_tiktoken_encoding(name, parse_tekken(loaded.definition, path))
    if raw.get("version") == "2.0":
        loaded = convert_version_2(name, json.loads(loaded.definition), path)
    with wrap_as_input_error(f"{path} isn't a valid tokenizer.json", "Download or train it again."):
        _ = loaded.summary
    return loaded


def _load_model_file(name: str, path: Path) -> LoadedTokenizer:
    with path.open("rb") as file:
        head = file.read(64)
    if not is_sentencepiece(head):
        return convert_llama_ranks(name, parse_ranks(_read_text(path), path), path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 500 MB, too large for a tokenizer. Check the path.")
    settings = read_settings(path.parent) if path.name == MODEL_FILE else {}
    return load_sentencepiece_model(name, path, settings)


def _load_ranks_file(name: str, path: Path) -> LoadedTokenizer:
    ranks = parse_ranks(_read_text(path), path)
    sidecar = get_sidecar_path(path)
    if sidecar.is_file():
        return convert_tiktoken_encoding(name, parse_sidecar(ranks, _read_text(sidecar), sidecar))
    known_encoding = find_encoding_by_ranks(ranks)
    if known_encoding:
        return convert_tiktoken_encoding(name, known_encoding)
    raise create_unknown_pattern_error(path, "contains only ranks")


def _from_transformers(tokenizer: Any) -> LoadedTokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise InputError(
            f"A {type(tokenizer).__name__} can't be used as a tokenizer. Pass a path, a Hub id, "
            "or a transformers tokenizer that is backed by `tokenizers`."
        )
    name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
    settings = dict(getattr(tokenizer, "special_tokens_map", {}))
    loaded = LoadedTokenizer(str(name), backend.to_str(), settings)
    set_templates(loaded, getattr(tokenizer, "chat_template", None))
    return loaded


def _read_text(path: Path) -> str:
    return read_text(path, "a tokenizer", MAX_FILE_BYTES)
