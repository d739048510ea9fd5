"""The TRL settings that train on prepared rows with the intended loss mask."""

from codetok.chat.preparation.prepare import Prepared


def format_trainer_settings(prepared: Prepared) -> list[str]:
    """Return explanatory notes, a header, and then the indented lines of code to copy."""
    measured = prepared.measured
    length_option = f"max_length={measured.longest if measured else None}"
    file_format = f"{'parquet' if prepared.path.lower().endswith('.parquet') else 'json'!r}"
    rows_expression = f"load_dataset({file_format}, data_files={prepared.path!r}, split='train')"
    notes = []
    if measured:
        end_ids = ", ".join(map(str, measured.end_ids)) or "none"
        notes.append(f"Replies end with id {end_ids}, and padding is id {measured.pad_id}.")
        if not measured.is_the_tokenizers:
            notes.append(
                f"The trainer's tokenizer needs the template {measured.template}: "
                "set it with `codetok extend --chat-template`."
            )
    method = "SFT"
    incompatibility = _find_trl_incompatibility(prepared)
    if prepared.kind == "preference":
        method = "KTO" if "label" in prepared.columns else "DPO"
        options = length_option
    elif incompatibility:
        notes.append(f"{incompatibility}, so codetok computes the ids and labels.")
        examples = f"codetok.encode_examples({prepared.path!r}, tokenizer, {length_option})"
        rows_expression = f"Dataset.from_list({examples})"
        options = length_option
    elif "completion" in prepared.columns:
        options = f"{length_option}, completion_only_loss=True"
    else:
        options = f"{length_option}, assistant_only_loss=True"
    return [
        *notes,
        "For TRL, with the loss on complete replies only:",
        f"  rows = {rows_expression}",
        f"  args = {method}Config({options})",
        f"  trainer = {method}Trainer(model, args=args, train_dataset=rows, "
        "processing_class=tokenizer)",
    ]


def _find_trl_incompatibility(prepared: Prepared) -> str:
    measured = prepared.measured
    if prepared.has_masked_replies:
        return "Some replies have `weight: 0`, which TRL ignores"
    if measured and measured.needs_null_content:
        return "The template writes a call only if its content is null, which transformers drops"
    if measured and not measured.has_generation_tags and "completion" not in prepared.columns:
        return "The template has no {% generation %} tags for assistant_only_loss"
    return ""
