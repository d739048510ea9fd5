"""Loading a chat template by name or path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from codetok.common.files import read_text
from codetok.errors import InputError, format_suggestion
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
lazy from codetok.messages.templates.render import ChatTemplate

MAX_TEMPLATE_BYTES = 1_000_000


def load_template_source(template: str | Path, variables: Mapping[str, Any] | None = None) -> str:
    """Return the source of a built-in template, or of a Jinja file after a test rendering.

    `variables` are passed to the test rendering, since the template may require them.
    """
    if isinstance(template, str) and template.lower() in BUILT_IN_TEMPLATES:
        return BUILT_IN_TEMPLATES[template.lower()]
    # The early return above avoids the lazy import of Jinja.
    path = Path(template).expanduser()
    if path.suffix.lower() == ".json":
        raise InputError(f"{path} is JSON, not Jinja. Save its chat_template as a .jinja file.")
    if not path.exists():
        raise InputError(
            f"Chat template '{path}' was not found. Pass the path of a Jinja file, or one of "
            f"{', '.join(BUILT_IN_TEMPLATES)}.{format_suggestion(str(path), BUILT_IN_TEMPLATES)}"
        )
    source = read_text(path, "a chat template", MAX_TEMPLATE_BYTES)
    if "messages" not in source or "{%" not in source:
        raise InputError(
            f"{template} is not a chat template: it has no Jinja code that reads `messages`."
        )
    # The tokenizer is not loaded yet, so use empty placeholders for its named tokens.
    named_tokens = {
        f"{name}_token": "" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    }
    ChatTemplate(source, str(template), {**named_tokens, **(variables or {})}, ()).check()
    return source
