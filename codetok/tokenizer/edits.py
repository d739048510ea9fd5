"""Edits that return a modified copy of a tokenizer, such as adding or removing tokens."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from codetok.common.pretokenizers import Pretokenizer
from codetok.errors import InputError
from codetok.tokenizer.alphabets import BYTES
from codetok.tokenizer.build import Merge
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.prefix_space import PREPEND, is_prefix_exemption, update_prefix_exemption
from codetok.tokenizer.spec import AddedToken, TokenizerSpec

logger = logging.getLogger(__name__)


def append_tokens(
    base: LoadedTokenizer,
    *,
    single_bytes: Sequence[int] = (),
    characters: Sequence[str] = (),
    merges: Sequence[Merge] = (),
    special: Sequence[str] = (),
) -> LoadedTokenizer:
    """Append tokens after the largest existing id, in the order of the keyword arguments."""
    raw = _parse_editable_definition(base)
    alphabet = base.alphabet or BYTES
    pairs = [
        (alphabet.to_token_string(left), alphabet.to_token_string(right)) for left, right in merges
    ]
    base_tokens = [*(alphabet.get_byte_token(byte, ()) for byte in single_bytes), *characters]
    tokens = [*base_tokens, *(left + right for left, right in pairs), *special]
    model = raw["model"]
    model["vocab"] |= {token: id_ for id_, token in enumerate(tokens, base.vocab_size)}
    model["merges"] += pairs
    raw["added_tokens"] += [
        {"id": model["vocab"][token]} | msgspec.structs.asdict(AddedToken(token))
        for token in special
    ]
    return _replace_definition(base, raw)


def insert_added_tokens(base: LoadedTokenizer, tokens: Mapping[AddedToken, int]) -> LoadedTokenizer:
    """Add `tokens` at the given ids to a tokenizer of any model type.

    An added token that already exists gets the new flags.
    """
    raw = json.loads(base.definition)
    ids = {token.content: id_ for token, id_ in tokens.items()}
    entries = {token["content"]: token for token in raw.get("added_tokens") or []}
    entries |= {t.content: {"id": id_} | msgspec.structs.asdict(t) for t, id_ in tokens.items()}
    raw["added_tokens"] = sorted(entries.values(), key=lambda token: token["id"])
    extended = _replace_definition(base, raw)
    # Added tokens are numbered consecutively, so only the model's vocabulary can have a gap.
    if not ids.items() <= extended.vocab.items() and isinstance(raw["model"]["vocab"], dict):
        raw["model"]["vocab"] = base.vocab | ids
        return _replace_definition(base, raw)
    return extended


def clear_saved_limits(base: LoadedTokenizer) -> LoadedTokenizer:
    """Clear saved truncation, padding and dropout, which would affect every later caller."""
    spec = base.structure
    is_enabled = {"truncation": spec.truncation_length is not None, "padding": spec.has_padding}
    is_enabled["dropout"] = bool(spec.options.dropout)
    names = [name for name in is_enabled if is_enabled[name]]
    if not names:
        return base
    logger.warning(
        "%s was saved with %s enabled. It is disabled in the output.",
        base.name,
        " and ".join(names),
    )
    raw = json.loads(base.definition) | {"truncation": None, "padding": None}
    raw["model"] |= {"dropout": None} if is_enabled["dropout"] else {}
    return replace(_replace_definition(base, raw), directory=base.directory)


def disable_prefix_space(base: LoadedTokenizer) -> LoadedTokenizer:
    """Return a tokenizer that adds no prefix space, for text that follows a marker token.

    If `base` adds no prefix space, it is returned unchanged.
    """
    spec = base.structure
    normalizers = spec.get_raw_steps("normalizer")
    steps = spec.get_raw_steps("pre_tokenizer")
    new_normalizers = [
        step for step in normalizers if step != PREPEND and not is_prefix_exemption(step)
    ]
    new_steps = list(map(_disable_step_prefix, steps))
    if (new_normalizers, new_steps) == (normalizers, steps):
        return base
    raw = json.loads(base.definition)
    raw["normalizer"] = {"type": "Sequence", "normalizers": new_normalizers}
    raw["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": new_steps}
    return _replace_definition(base, raw)


def _disable_step_prefix(step: dict[str, Any]) -> dict[str, Any]:
    if step["type"] == "ByteLevel":
        return step | {"add_prefix_space": False}
    if step["type"] == "Metaspace":
        other_options = {key: value for key, value in step.items() if key != "add_prefix_space"}
        return other_options | {"prepend_scheme": "never"}
    return step


def renumber_tokens(base: LoadedTokenizer, old_to_new_id: Mapping[int, int]) -> LoadedTokenizer:
    """Renumber the tokens, dropping those that `old_to_new_id` omits and their merges."""
    raw = _parse_editable_definition(base)
    model = raw["model"]
    model["vocab"] = {
        token: old_to_new_id[id_] for token, id_ in model["vocab"].items() if id_ in old_to_new_id
    }
    kept_tokens = model["vocab"].keys()
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= kept_tokens]
    for container, key in _iter_id_references(raw):
        if container[key] not in old_to_new_id:
            raise InputError(
                f"{base.name} refers to the id {container[key]}, which no token has. Fix its "
                "tokenizer.json."
            )
        container[key] = old_to_new_id[container[key]]
    return _replace_definition(base, raw)


def drop_last_merges(
    base: LoadedTokenizer, count: int, pretokenizer: Pretokenizer
) -> LoadedTokenizer:
    """Return `base` without its last `count` merges, and with `pretokenizer`."""
    raw = _parse_editable_definition(base)
    kept_count = max(0, len(base.merges) - count)
    kept_tokens = {left + right for left, right in base.merges[:kept_count]}
    for token in {left + right for left, right in base.merges[kept_count:]} - kept_tokens:
        del raw["model"]["vocab"][token]
    del raw["model"]["merges"][kept_count:]
    backend = _replace_definition(base, raw).backend
    backend.pre_tokenizer = pretokenizer.to_hf_pretokenizer()
    return replace(base, definition=backend.to_str(), directory=None)


def collect_referenced_ids(base: LoadedTokenizer) -> set[int]:
    """Return the ids that the files refer to: added, named and unknown tokens, BOS and EOS."""
    tokens = {*base.named_tokens.values(), base.structure.options.unk_token}
    named = {id_ for token, id_ in base.vocab.items() if token in tokens}
    return named | {
        container[key] for container, key in _iter_id_references(_parse_editable_definition(base))
    }


def _replace_definition(base: LoadedTokenizer, raw: dict[str, Any]) -> LoadedTokenizer:
    steps = TokenizerSpec(raw).get_raw_steps("normalizer")
    if any(map(is_prefix_exemption, steps)):
        steps = update_prefix_exemption(steps, raw["added_tokens"])
        raw["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return replace(
        base, definition=json.dumps(raw, ensure_ascii=False, indent=2), directory=None, repo_id=None
    )


def _iter_id_references(raw: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield a (container, key) pair for each id in tokenizer.json outside its `model`."""
    for token in raw["added_tokens"]:
        yield token, "id"
    for step in TokenizerSpec(raw).get_raw_steps("post_processor"):
        yield from ((step[role], 1) for role in ("cls", "sep") if role in step)
        for token in step.get("special_tokens", {}).values():
            yield from ((token["ids"], index) for index in range(len(token["ids"])))


def _parse_editable_definition(base: LoadedTokenizer) -> dict[str, Any]:
    """Parse tokenizer.json, pinning every id by adding all tokens to the model's vocabulary.

    An added token that is not in that vocabulary is numbered after it, regardless of the id in the
    file, so its id would change with the vocabulary's size.
    """
    raw = dict(json.loads(base.definition))
    raw["model"]["vocab"] = dict(sorted(base.vocab.items(), key=lambda item: item[1]))
    raw["model"]["merges"] = list(base.merges)
    added = raw.get("added_tokens") or []
    raw["added_tokens"] = [
        token | {"id": base.vocab[token["content"]]} for token in added if token["content"]
    ]
    return raw
