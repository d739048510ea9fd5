"""Language detection from file names and record metadata columns."""

from collections.abc import Mapping
from typing import Any

from codetok.common.paths import get_inner_suffix
from codetok.common.text import escape_non_utf8

_LANGUAGE_COLUMNS = ("language", "Language", "programming_language", "lang")
PATH_COLUMNS = ("path", "file_path", "filename", "file_name", "max_stars_repo_path")
REPOSITORY_COLUMNS = ("repo_name", "repository_name", "repository", "repo", "max_stars_repo_name")
METADATA_COLUMNS = frozenset((*_LANGUAGE_COLUMNS, *PATH_COLUMNS, *REPOSITORY_COLUMNS))
_MAX_NAME_LENGTH = 40
_EXTENSIONS = {
    "Assembly": "asm s", "C": "c h", "C#": "cs", "C++": "cc cpp cxx hh hpp hxx",
    "Clojure": "clj cljs", "CSS": "css scss less", "CUDA": "cu cuh", "Dart": "dart",
    "Elixir": "ex exs", "Erlang": "erl", "Fortran": "f f90", "Go": "go", "Haskell": "hs",
    "HTML": "html htm", "Java": "java", "JavaScript": "js jsx mjs cjs", "JSON": "json",
    "Julia": "jl", "Kotlin": "kt kts", "Lua": "lua", "Markdown": "md markdown",
    "Notebook": "ipynb", "OCaml": "ml mli", "Perl": "pl pm", "PHP": "php", "PowerShell": "ps1",
    "Protobuf": "proto", "Python": "py pyi pyw", "R": "r", "reStructuredText": "rst",
    "Ruby": "rb", "Rust": "rs", "Scala": "scala", "Shell": "sh bash zsh", "Solidity": "sol",
    "SQL": "sql", "Svelte": "svelte", "Swift": "swift", "Terraform": "tf", "TeX": "tex",
    "Text": "txt", "TOML": "toml", "TypeScript": "ts tsx", "Verilog": "sv svh", "Vue": "vue",
    "XML": "xml", "YAML": "yaml yml", "Zig": "zig",
}  # fmt: skip
_PROSE_AND_CONFIG_LANGUAGES = {"YAML", "TOML", "XML", "Text", "Markdown", "reStructuredText"}
_UNQUOTED_VALUE_LANGUAGES = {"Shell", *_PROSE_AND_CONFIG_LANGUAGES}
_NON_CODE_LANGUAGES = {"JSON", "TeX", *_PROSE_AND_CONFIG_LANGUAGES}
_LANGUAGE_BY_SUFFIX = {
    f".{extension}": name
    for name, extensions in _EXTENSIONS.items()
    for extension in extensions.split()
}
_LANGUAGE_BY_NAME = {name.lower(): name for name in _EXTENSIONS}


def is_programming_language(language: str) -> bool:
    """Return whether unquoted words are identifiers, unlike in shell, config and prose files."""
    return language in _EXTENSIONS and language not in _UNQUOTED_VALUE_LANGUAGES


def is_code(language: str) -> bool:
    return language in _EXTENSIONS and language not in _NON_CODE_LANGUAGES


def is_file_type(language: str) -> bool:
    """Return whether `language` is a file type. A `lang` column may name a natural language."""
    return language in _EXTENSIONS or language.startswith(".")


def detect_file_language(name: str) -> str:
    """Return the language of file `name`, else its unknown extension, else ""."""
    suffix = get_inner_suffix(name)
    return _LANGUAGE_BY_SUFFIX.get(suffix) or escape_non_utf8(suffix[:_MAX_NAME_LENGTH])


def detect_row_language(row: Mapping[str, Any]) -> str:
    for column in (*_LANGUAGE_COLUMNS, *PATH_COLUMNS):
        value = row.get(column)
        if isinstance(value, str) and (value := value.strip()):
            if column in PATH_COLUMNS:
                return detect_file_language(value)
            return _LANGUAGE_BY_NAME.get(value.lower()) or escape_non_utf8(value[:_MAX_NAME_LENGTH])
    return ""
