"""The encodings that tiktoken itself defines.

tiktoken has no offline mode, and returns an encoding's pattern only after fetching its ranks. Both
public functions therefore run an isolated copy of its loader with a replacement file reader.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

lazy import tiktoken
lazy import tiktoken.load
lazy from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

from codetok.common.optional_imports import import_isolated_module, require_library
from codetok.errors import InputError, UnavailableError, format_suggestion, summarize_error
from codetok.tokenizer.files.ranks import TiktokenEncoding
from codetok.tokenizer.files.tiktoken import format_ranks
from codetok.tokenizer.roles import infer_named_tokens


def load_named_encoding(name: str, *, offline: bool) -> TiktokenEncoding:
    """Load an encoding by its name, such as cl100k_base, or by a model name, such as gpt-4o."""
    require_library("tiktoken")

    def read_local_file(location: str) -> bytes:
        if "://" in location:
            raise OSError("offline mode is on, and it isn't in tiktoken's cache")
        return tiktoken.load.read_file(location)

    constructor = _find_constructor(name.strip())
    try:
        return _run_constructor(constructor, **({"read_file": read_local_file} if offline else {}))
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"Can't get tiktoken:{name}: {summarize_error(error)}. Run once with a network, point "
            "TIKTOKEN_CACHE_DIR at a cache that has it, or pass its .tiktoken file."
        ) from error


def find_encoding_by_ranks(ranks: dict[bytes, int]) -> TiktokenEncoding | None:
    """Return OpenAI's encoding with exactly `ranks`, or None if none or tiktoken is missing."""
    if find_spec("tiktoken") is None:
        return None
    content = format_ranks(ranks).encode()
    digest = hashlib.sha256(content).hexdigest()

    def read_if_expected(location: str, expected_hash: str | None = None) -> bytes:
        if expected_hash != digest:
            raise LookupError(location)
        return content

    for constructor in ENCODING_CONSTRUCTORS.values():
        with suppress(LookupError):
            return _run_constructor(constructor, read_file_cached=read_if_expected)
    return None


def _find_constructor(name: str) -> Callable[[], dict[str, Any]]:
    encodings = tiktoken.list_encoding_names()
    if name not in encodings:
        name = name.lower()
        with suppress(KeyError):
            name = tiktoken.encoding_name_for_model(name)
    if name not in encodings:
        hint = format_suggestion(name, [*encodings, *tiktoken.model.MODEL_TO_ENCODING])
        raise InputError(
            f"tiktoken has no encoding or model called '{name}'.{hint} "
            f"Its encodings are {', '.join(encodings)}."
        )
    return (tiktoken.registry.ENCODING_CONSTRUCTORS or {})[name]


def _run_constructor(
    constructor: Callable[[], dict[str, Any]], **readers: Callable[..., bytes]
) -> TiktokenEncoding:
    """Run an encoding's constructor, with `readers` replacing those in `tiktoken.load`."""
    loader = import_isolated_module("tiktoken.load")
    plugin = import_isolated_module(constructor.__module__)
    vars(loader).update(readers)
    for name in ("load_tiktoken_bpe", "data_gym_to_mergeable_bpe_ranks"):
        setattr(plugin, name, getattr(loader, name))
    arguments = getattr(plugin, constructor.__name__)()
    special_tokens = arguments["special_tokens"]
    return TiktokenEncoding(
        arguments["mergeable_ranks"],
        arguments["pat_str"],
        special_tokens,
        infer_named_tokens(special_tokens),
    )
