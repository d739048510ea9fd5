"""Imports of optional libraries, and of modules with global settings."""

from importlib.util import find_spec, module_from_spec
from typing import Any

from codetok.errors import InputError

_EXTRA_BY_LIBRARY = {"tiktoken": "tiktoken", "gguf": "gguf", "transformers": "verify"}
_EXTRA_BY_LIBRARY |= {"safetensors": "models", "ml_dtypes": "models"}
_EXTRA_BY_LIBRARY |= {"sentencepiece": "sentencepiece", "protobuf": "sentencepiece"}


class NotInstalledError(InputError):
    """A library or program is missing. The message says how to install it."""


def require_library(name: str, module: str = "") -> None:
    """Raise NotInstalledError unless `name` is installed. `module` overrides its import name."""
    package, _, submodule = (module or name).partition(".")
    if find_spec(package) is None or (submodule and find_spec(module) is None):
        raise NotInstalledError(
            f"{name} isn't installed. Install it with `pip install {name}`, "
            f"or with codetok's `{_EXTRA_BY_LIBRARY[name]}` extra."
        )


def import_isolated_module(name: str) -> Any:
    """Import a private instance of module `name`, which can be modified without global effect."""
    spec = find_spec(name)
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
