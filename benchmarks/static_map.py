"""The baseline of `benchmarks.page`: a token map with one static element per token."""

from html import escape

from markupsafe import Markup

from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.tokens import classify_tokens, get_escaped_byte, tokenize

SHADE_COUNT = 4
_WHITESPACE_HTML = {
    " ": '<span class="space"> </span>',
    "\t": '<span class="tab">\t</span>',
    "\r": '<span class="return"></span>',
    "\n": '<span class="newline"></span>\n',
}


def render_token_map(tokenizer: LoadedTokenizer, text: str) -> Markup:
    """Return a `<div>` styled by tokens.css. Whitespace is visible inside `.show-whitespace`."""
    token_classes = classify_tokens(tokenizer)
    parts = []
    index = 0
    for token, display_text in tokenize(tokenizer, text).list_display_cells():
        inner_html = "".join(map(_render_character, display_text))
        if token is None:
            parts.append(inner_html)
            continue
        classes = f"token shade-{index % SHADE_COUNT} {token_classes.get(token.id, '')}".strip()
        title = f"id {token.id}, bytes {token.content.hex(' ')}"
        parts.append(
            f'<span class="{classes}" data-id="{token.id}" title="{title}">{inner_html}</span>'
        )
        index += 1
    return Markup(f'<div class="tokens">{"".join(parts)}</div>')


def _render_character(character: str) -> str:
    if character in _WHITESPACE_HTML:
        return _WHITESPACE_HTML[character]
    if character.isprintable():
        return escape(character)
    byte = get_escaped_byte(character)
    code = f"{byte:02X}" if byte else f"U+{ord(character):04X}"
    return f'<span class="code">{code}</span>'
