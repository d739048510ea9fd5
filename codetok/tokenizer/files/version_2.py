"""Conversion of a tokenizer.json saved by `tokenizers` 1.0 to the format that 0.x reads."""

import json
from pathlib import Path
from typing import Any

from codetok.common.pretokenizers import GPT2
from codetok.errors import wrap_as_input_error
from codetok.tokenizer.files.ranks import to_oniguruma
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import TokenizerSpec

Json = dict[str, Any]


def convert_version_2(name: str, raw: Json, path: Path) -> LoadedTokenizer:
    fix = "Use the tokenizer.json that it was created from."
    with wrap_as_input_error(f"{path} was saved by tokenizers 1.0, and can't be converted", fix):
        converted = {key: raw.get(key) for key in ("truncation", "padding", "added_tokens")}
        converted |= {key: _convert_patterns(raw.get(key)) for key in ("normalizer", "decoder")}
        converted["model"] = {
            key: value for key, value in raw["model"].items() if key != "byte_level"
        }
        converted["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": _convert_pretokenizers(raw),
        }
        converted["post_processor"] = _convert_post_processor(raw)
        named = dict(raw.get("role_to_token") or {})
    return LoadedTokenizer(
        name, json.dumps({"version": "1.0"} | converted, ensure_ascii=False), named
    )


def _convert_patterns(value: Any) -> Any:
    """Convert each 1.0 regex object, which names its dialect, to an Oniguruma pattern string."""
    if isinstance(value, list):
        return list(map(_convert_patterns, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"pattern", "syntax"}:
        is_native = value["syntax"] == "oniguruma"
        return value["pattern"] if is_native else to_oniguruma(value["pattern"])
    return {key: _convert_patterns(item) for key, item in value.items()}


def _convert_pretokenizers(raw: Json) -> list[Json]:
    """Rebuild ByteLevel and Metaspace from 1.0's split, piece normaliser and model options."""
    steps = _convert_patterns(TokenizerSpec(raw).get_raw_steps("pre_tokenizer"))
    split_defaults = {"behavior": "Isolated", "invert": False}
    steps = [split_defaults | step if step["type"] == "Split" else step for step in steps]
    piece_normalizer = raw.get("piece_normalizer") or {}
    normalizer_type = piece_normalizer.get("type")
    if raw["model"].get("byte_level"):
        has_regex = steps[-1:] == [
            split_defaults | {"type": "Split", "pattern": {"Regex": GPT2.pattern}}
        ]
        steps = steps[:-1] if has_regex else steps
        if normalizer_type is None or (normalizer_type == "PrefixSpace" and not steps):
            flags = {
                "add_prefix_space": bool(normalizer_type),
                "trim_offsets": True,
                "use_regex": has_regex,
            }
            return [*steps, {"type": "ByteLevel"} | flags]
    elif normalizer_type is None:
        return list(steps)
    elif normalizer_type == "Metaspace":
        replacement = piece_normalizer["replacement"]
        split = {"type": "Split", "behavior": "MergedWithNext", "pattern": {"String": replacement}}
        if steps in ([], [split_defaults | split]):
            options = {
                "replacement": replacement,
                "prepend_scheme": piece_normalizer["prepend"],
                "split": bool(steps),
            }
            splits_on_any_whitespace = piece_normalizer.get("whitespace_match") == "any_unicode"
            metaspace = {"type": "Metaspace"} | options
            return (
                [{"type": "WhitespaceSplit"}, metaspace]
                if splits_on_any_whitespace
                else [metaspace]
            )
    raise ValueError(f"its piece normaliser {normalizer_type} has no equivalent in 0.x")


def _convert_post_processor(raw: Json) -> Json | None:
    """Convert 1.0's templates, which list ids, to ones that refer to a special token table."""
    post_processor = raw.get("post_processor")
    if not post_processor:
        return None
    literal_by_id = {token["id"]: token["content"] for token in raw["added_tokens"]}
    table = {}

    def convert_item(item: Json) -> Json:
        if "seq" in item:
            return {"Sequence": {"id": item["seq"], "type_id": item.get("type_id", 0)}}
        tokens = [literal_by_id.get(id_, str(id_)) for id_ in item["ids"]]
        key = " ".join(tokens)
        table[key] = {"id": key, "ids": item["ids"], "tokens": tokens}
        return {"SpecialToken": {"id": key, "type_id": item.get("type_id", 0)}}

    templates = {key: list(map(convert_item, post_processor[key])) for key in ("single", "pair")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": table}
