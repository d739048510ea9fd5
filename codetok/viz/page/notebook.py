"""Render the token map for a notebook.

The HTML has no script, style sheet or vocabulary. It is therefore small, can't restyle the
notebook, and still renders in viewers that strip scripts and styles.
"""

from collections.abc import Sequence

from markupsafe import Markup

from codetok.common.text import escape_unprintable, format_count
from codetok.viz.page.data import shorten_absolute_path
from codetok.viz.tokens import Tokenization, has_min_token_count
from codetok.viz.visible import escape_invisible_lines

MAX_SHOWN_TOKENS = 2_000
_SHADES = ("#b5d7f7", "#fff0c2", "#a5e0cc", "#fde6f0")  # the light theme of tokens.css
# These classes stop MathJax from typesetting the text between two dollar signs.
_CONTAINER_TEMPLATE = Markup(
    '<div class="tex2jax_ignore mathjax_ignore" style="display:flex;flex-wrap:wrap;gap:12px">'
    "{}</div>"
)
_COLUMN_TEMPLATE = Markup(
    '<div style="flex:1 1 320px;min-width:0"><div><b>{name}</b>: {summary}</div>'
    '<pre style="margin:4px 0;padding:8px;max-height:480px;overflow:auto;line-height:1.7;'
    'white-space:pre-wrap;overflow-wrap:anywhere;background:#fff;color:#1a1d24">{map}</pre>'
    "{truncation_note}</div>"
)
_TOKEN_TEMPLATE = Markup('<span title="id {}" style="background:{};unicode-bidi:isolate">{}</span>')


def render_notebook_view(tokenizations: Sequence[Tokenization]) -> str:
    columns = (
        _render_column(tokenization, has_min_token_count(tokenization, tokenizations))
        for tokenization in tokenizations
    )
    return str(_CONTAINER_TEMPLATE.format(Markup().join(columns)))


def _render_column(tokenization: Tokenization, has_min_count: bool) -> Markup:
    token_count = len(tokenization.tokens)
    summary_parts = [format_count(token_count, "token") + (" (fewest)" if has_min_count else "")]
    if token_count:
        summary_parts.append(f"{len(tokenization.text.encode()) / token_count:.2f} bytes/token")
    if not tokenization.round_trips:
        summary_parts.append("changes the text")
    note = f"Showing the first {MAX_SHOWN_TOKENS:,} tokens. view.save(path) writes all of them."
    return _COLUMN_TEMPLATE.format(
        name=escape_unprintable(shorten_absolute_path(tokenization.tokenizer.name)),
        summary=" · ".join(summary_parts),
        map=_render_token_map(tokenization),
        truncation_note=note if token_count > MAX_SHOWN_TOKENS else "",
    )


def _render_token_map(tokenization: Tokenization) -> Markup:
    parts: list[str] = []
    index = 0
    for token, text in tokenization.list_display_cells():
        if index == MAX_SHOWN_TOKENS:
            break
        escaped = escape_invisible_lines(text)
        parts.append(
            _TOKEN_TEMPLATE.format(token.id, _SHADES[index % len(_SHADES)], escaped)
            if token
            else escaped
        )
        index += token is not None
    return Markup().join(parts)
