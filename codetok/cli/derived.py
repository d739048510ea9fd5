"""Override handling and output shared by the `extend` and `prune` commands."""

from typing import Any

from codetok.cli.console import print_json, print_result
from codetok.common.text import format_bytes
from codetok.errors import InputError
lazy from codetok.cli.output.run import format_next_steps, format_run_summary
lazy from codetok.common.overrides import parse_override
lazy from codetok.config import Training
lazy from codetok.jobs.derivation import APPLICABLE_TRAINING_KEYS, Derived


def split_overrides(
    command: str, overrides: list[str] | None, command_keys: tuple[str, ...] = ()
) -> tuple[list[str], dict[str, Any]]:
    """Return the config overrides, and the values of the `training` keys in `command_keys`.

    Most `training` keys are determined by the base tokenizer, so overriding them raises InputError.
    """
    config_overrides = []
    command_values = {}
    for override in overrides or ():
        (section, *key), value = parse_override(override)
        name = str(key[0]) if section == "training" and key else ""
        if name in command_keys and len(key) == 1:
            command_values[name] = value
        elif name in Training.model_fields.keys() - {
            *APPLICABLE_TRAINING_KEYS,
            "superword_mode",
            "engine",
        }:
            raise InputError(
                f"`codetok {command}` can't apply training.{name}: the base tokenizer "
                f"determines it. Remove the override, and see `codetok {command} --help`."
            )
        else:
            config_overrides.append(override)
    return config_overrides, command_values


def print_derived_result(result: Derived, as_json: bool, id_note: str) -> None:
    if as_json:
        print_json(result)
        return
    manifest = result.manifest
    held_out_bytes = result.held_out_bytes
    print_result(
        *format_run_summary(manifest),
        f"{manifest.base} has {result.base_vocab_size:,}. {id_note}",
    )
    before = result.tokens_before
    if before and (after := result.tokens_after):
        print_result(
            f"On {format_bytes(held_out_bytes)} of held-out text: "
            f"{held_out_bytes / before:.2f} bytes per token before, "
            f"{held_out_bytes / after:.2f} after ({_format_token_change(before, after)})."
        )
    if result.other_text:
        print_result("Out-of-domain text can need more tokens. On small model-written samples:")
    for cost in result.other_text:
        change = _format_token_change(cost.tokens_before, cost.tokens_after)
        print_result(f"  {cost.name} ({format_bytes(cost.bytes)}): {change}")
    print_result("", *format_next_steps(result.folder, manifest))


def _format_token_change(before: int, after: int) -> str:
    if before == after or not before:
        return f"{after:,} tokens, from {before:,}"
    return f"{abs(after / before - 1):.1%} {'more' if after > before else 'fewer'} tokens"
