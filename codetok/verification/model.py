"""Check that a model's weights and configs match its tokenizer."""

from typing import Any

from codetok.models.adapter import find_base_model, get_base_model_name, read_adapter_shapes
from codetok.models.files import ADAPTER_CONFIG, ModelFiles
from codetok.models.layout import EmbeddingLayout
from codetok.models.settings import (
    CONFIG_FILES,
    is_generative,
    merge_token_settings,
    parse_role_ids,
    select_generation_config,
)
from codetok.models.weights import InvalidWeightsError
from codetok.tokenizer.formatting import format_quoted_tokens, format_token
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_end_of_turn_token
from codetok.verification.inspection import Inspection
from codetok.verification.sizes import check_sizes, read_layout

_Configs = dict[str, dict[str, Any]]  # by file name


def check_model(tokenizer: LoadedTokenizer, files: ModelFiles, inspection: Inspection) -> None:
    """Record diagnostics in `inspection`. Do nothing if `files` contains only a tokenizer."""
    configs = _read_configs(files)
    if ADAPTER_CONFIG in files.names:
        base = find_base_model(files, files.hub)
        row_count = _check_adapter(tokenizer, files, base, inspection)
        configs = (_read_configs(base) if base else {}) | configs
    elif configs or any(not name.endswith(".gguf") for name in files.weight_files):
        row_count = check_sizes(tokenizer, read_layout(files, inspection), inspection)
    else:
        return
    for name, config in configs.items():
        for role in ("bos", "eos", "pad"):
            for id_ in parse_role_ids(config, role, name):
                _check_role_id(tokenizer, name, role, id_, row_count, inspection)
    inspection.compared += configs
    if configs and (CONFIG_FILES[1] in configs or is_generative(configs[CONFIG_FILES[0]])):
        _check_stop_ids(tokenizer, configs, inspection)


def _read_configs(files: ModelFiles) -> _Configs:
    return {
        name: merge_token_settings(files.read_json(name))
        for name in CONFIG_FILES
        if name in files.names
    }


def _check_adapter(
    tokenizer: LoadedTokenizer, files: ModelFiles, base: ModelFiles | None, inspection: Inspection
) -> int:
    """Check a PEFT adapter, whose embeddings replace its base model's. Return the row count."""
    try:
        adapter_layout = EmbeddingLayout({}, read_adapter_shapes(files))
    except InvalidWeightsError as error:
        inspection.add_diagnostic("damaged-file", error.problem, error.fix)
        return tokenizer.vocab_size
    if base is None:
        reason = f"{get_base_model_name(files)!r:.80} can't be found"
        fix = f"Set base_model_name_or_path in {ADAPTER_CONFIG}."
        inspection.record_skipped_check("the adapter's base model", reason, fix)
        return check_sizes(
            tokenizer,
            adapter_layout if adapter_layout.tables else EmbeddingLayout({}, {}),
            inspection,
        )
    layout = read_layout(base, inspection)
    if not adapter_layout.tables or adapter_layout.vocab_size == layout.vocab_size:
        return check_sizes(tokenizer, layout, inspection)
    inspection.add_diagnostic(
        "adapter-resizes",
        f"The adapter's embeddings have {adapter_layout.vocab_size:,} rows, and the base model's "
        f"have {layout.vocab_size or 0:,}.",
    )
    return check_sizes(tokenizer, adapter_layout, inspection)


def _check_role_id(
    tokenizer: LoadedTokenizer,
    name: str,
    role: str,
    id_: int,
    row_count: int,
    inspection: Inspection,
) -> None:
    role_token = tokenizer.named_tokens.get(f"{role}_token")
    expected_id = tokenizer.vocab.get(role_token or "")
    fix = None if expected_id is None else f"Set it to {expected_id}, for {role_token}."
    description = f"{role}_token_id in {name} is {id_}"
    if role == "pad" and (id_ < 0 or tokenizer.vocab_size <= id_ < row_count):
        # Padding is never read, so an unused row is valid. -1 is a legacy value for no pad token.
        return
    if not 0 <= id_ < tokenizer.vocab_size:
        max_id = tokenizer.vocab_size - 1
        inspection.add_diagnostic(
            "wrong-role-id", f"{description}, and the tokenizer's ids end at {max_id}.", fix
        )
    elif id_ == expected_id:
        return
    elif role != "pad" and id_ not in tokenizer.added_tokens.values():
        inspection.add_diagnostic(
            "wrong-role-id",
            f"{description}, the ordinary token {format_token(id_, tokenizer)!r}.",
            fix,
        )
    elif role != "eos" and expected_id is not None:
        inspection.add_diagnostic(
            f"{role}-differs", f"{description}, which is {format_token(id_, tokenizer)}.", fix
        )


def _check_stop_ids(tokenizer: LoadedTokenizer, configs: _Configs, inspection: Inspection) -> None:
    name = select_generation_config(configs)
    stop_ids = parse_role_ids(configs[name], "eos", name)
    turn_end = find_end_of_turn_token(tokenizer)
    eos = tokenizer.named_tokens.get("eos_token", "")
    token = turn_end or eos
    id_ = tokenizer.vocab.get(token)
    if id_ is None or id_ in stop_ids:
        return
    valid_stop_ids = [stop for stop in stop_ids if 0 <= stop < tokenizer.vocab_size]
    fix = f"Set eos_token_id in {name} to {[*valid_stop_ids, id_]}."
    if name == CONFIG_FILES[0] and "eos_token_id" not in configs[name]:
        inspection.record_skipped_check(
            "where generation stops", f"{name} leaves eos_token_id to the model class", fix
        )
        return
    prefix = "Chat turns end in" if turn_end else "The tokenizer's EOS is"
    behavior = (
        f"stops only at {format_quoted_tokens(valid_stop_ids, tokenizer)}"
        if valid_stop_ids
        else "never stops"
    )
    # A base model ends its texts with the EOS that its files declare, whatever the chat template.
    is_base_model = tokenizer.vocab.get(eos) in stop_ids
    code = "turn-end-is-no-stop" if is_base_model else "does-not-stop"
    inspection.add_diagnostic(code, f"{prefix} {token}, and generation {behavior}.", fix)
