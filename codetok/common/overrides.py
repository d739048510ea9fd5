"""Parsing and applying `--set KEY=VALUE` config overrides."""

from typing import Any

import yaml

from codetok.common.schema import KeyPath
from codetok.errors import InputError

# These keys' values are used verbatim: YAML would parse `[a-z]+` as a list and `007` as a number.
_VERBATIM_KEYS = (
    *("regex", "path", "output_dir", "revision", "subset", "split", "data_dir"),
    *("eos_token", "pad_token"),
)


def parse_override(override: str) -> tuple[KeyPath, Any]:
    dotted_key, separator, text = override.partition("=")
    if not separator or not dotted_key.strip():
        raise InputError(
            f"--set takes KEY=VALUE, as in training.vocab_size=8192, not '{dotted_key}'."
        )
    key = tuple(int(part) if part.isdecimal() else part for part in dotted_key.strip().split("."))
    if key[-1] in _VERBATIM_KEYS and text not in ("", "null"):
        return key, text
    try:
        return key, yaml.safe_load(text)
    except yaml.YAMLError, ValueError, RecursionError:
        return key, text


def apply_override(values: Any, key: KeyPath, value: object) -> None:
    for depth, part in enumerate(key):
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if not in_list and not isinstance(values, dict):
            section = ".".join(map(str, key[:depth]))
            hint = (
                f"select an entry by index, as in {section}.0"
                if isinstance(values, list)
                else "it has no keys"
            )
            raise InputError(f"--set can't set '{part}' in {section}: {hint}.")
        if depth == len(key) - 1:
            values[part] = value
        else:
            if not in_list and values.get(part) is None:
                values[part] = {}
            values = values[part]
