"""Render self-contained HTML pages, which need no server and make no network requests."""

import base64
import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from codetok.common.text import escape_unprintable, format_bytes, format_count
from codetok.common.version import VERSION

_PACKAGE_DIRECTORY = Path(__file__).parent
_SHARED_STYLES = ("base.css", "tokens.css")
_SHARED_SCRIPTS = ("theme.js",)


def render_page(
    template: str,
    /,
    *,
    title: str,
    styles: Sequence[str] = (),
    scripts: Sequence[str] = (),
    high_contrast: bool = False,
    **context: object,
) -> str:
    """Render `template`, a file in templates/ that extends `base.html`, with autoescaping.

    `styles` and `scripts` are file names in assets/. The scripts are concatenated in order into
    one module, and the page's Content Security Policy blocks every other script.
    """
    script = _read_assets([*_SHARED_SCRIPTS, *scripts])
    base_context = {
        "title": title,
        "version": VERSION,
        "high_contrast": high_contrast,
        "style": _read_assets([*_SHARED_STYLES, *styles]),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    page = _get_environment().get_template(template).render(context | base_context)
    # A file name may contain lone surrogates, which UTF-8 can't encode.
    return page.encode(errors="backslashreplace").decode()


def _read_assets(names: Sequence[str]) -> Markup:
    return Markup(
        "\n".join((_PACKAGE_DIRECTORY / "assets" / name).read_text("utf-8") for name in names)
    )


def _to_script_json(value: object) -> Markup:
    """Serialize `value` as JSON for a <script> element, where only `<` can start markup."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return Markup(text.replace("<", "\\u003c"))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_bytes=format_bytes,
        plural=format_count,
        printable=escape_unprintable,
        script_data=_to_script_json,
    )
    return environment
