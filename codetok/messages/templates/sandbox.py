"""A sandboxed Jinja environment that matches the one transformers uses for chat templates."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace

from codetok.errors import InputError, summarize_error
from codetok.messages.schemas.turns import is_valid_text
from codetok.messages.templates.metering import MeteredEnvironment

# Sentinels around a {% generation %} block. Valid UTF-8 never contains a lone surrogate.
GENERATION_START = "\ud800"
GENERATION_END = "\ud801"


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_wrap"), [], [], body).set_lineno(line)

    def _wrap(self, caller: Callable[[], str]) -> str:
        return GENERATION_START + caller() + GENERATION_END


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialise to JSON without escaping HTML or sorting keys, unlike Jinja's `tojson`."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _DictProxy:
    """A replacement for `dict` that hides the class and its unbound methods from templates."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _RestrictedNamespace(Namespace):
    """A namespace that rejects names with a leading underscore, which Python treats as hooks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {name!r}, which begins with an underscore")
        Namespace.__setitem__(self, name, value)


@lru_cache(maxsize=32)
def compile_template(source: str, name: str) -> Template:
    """Compile `source`. Rendering the result raises `TemplateLimitError` at a resource limit."""
    environment = MeteredEnvironment(
        {"tojson": to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, loopcontrols],
    )
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    environment.globals["dict"] = _DictProxy()
    environment.globals["namespace"] = _RestrictedNamespace
    try:
        tree = environment.parse(source)
        constants = (str(constant.value) for constant in tree.find_all(nodes.Const))
        if not all(map(is_valid_text, (source, *constants))):
            raise InputError(
                f"The chat template {name} contains a lone surrogate. Replace it with the "
                "complete character, or remove it."
            )
        return environment.compile_metered(tree)
    except TemplateSyntaxError as error:
        raise InputError(
            f"The chat template {name} has a Jinja syntax error at line {error.lineno}: "
            f"{summarize_error(error)}. Fix the template, or use another one."
        ) from error
    except (RecursionError, SyntaxError) as error:
        raise InputError(f"The chat template {name} is nested too deeply. Flatten it.") from error
    except ValueError as error:  # Python rejects an integer literal with thousands of digits.
        raise InputError(
            f"The chat template {name} does not compile: {summarize_error(error)}. Fix the "
            "template, or use another one."
        ) from error
