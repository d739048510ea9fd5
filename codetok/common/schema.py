"""Strict YAML settings: parsing, validation, and errors that name the key, line and fix."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from codetok.errors import InputError, format_suggestion, summarize_error

MAX_YAML_BYTES = 1_000_000
MAX_YAML_NODES = 100_000
MAX_YAML_DEPTH = 20

KeyPath = tuple[str | int, ...]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


def _parse_integer(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+|\d+(\.\d+)?[eE]\d\d?", value):
        return float(value.replace(",", ""))
    return value


def _parse_byte_size(value: object) -> object:
    size = re.fullmatch(r"([\d_]+\.?\d*) *([kmgt]?)(i?)b?", str(value).strip().lower())
    if size:
        return round(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
    value = _parse_integer(value)
    if isinstance(value, str):
        raise ValueError("should be a size such as 500MB, 2GiB or 1_000_000")
    return value


def _require_non_empty(value: str) -> str:
    if not value:
        raise ValueError("should have at least 1 character")
    return value


NotEmpty = AfterValidator(_require_non_empty)  # `min_length` would reject a non-UTF-8 path.
Count = Annotated[int, BeforeValidator(_parse_integer), Field(ge=0)]
PositiveCount = Annotated[int, BeforeValidator(_parse_integer), Field(gt=0)]
ByteSize = Annotated[int, BeforeValidator(_parse_byte_size), Field(gt=0)]
CaseInsensitive = BeforeValidator(
    lambda value: value.strip().lower() if isinstance(value, str) else value
)
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """Return the mapping in the YAML file `path`, and the line number of each key."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    if len(content) > MAX_YAML_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for settings. Is it a data file?")
    try:
        lines: dict[KeyPath, int] = {}
        _collect_key_lines(yaml.compose(content, yaml.SafeLoader), (), lines, path)
        values = yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        position = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(
            f"{path}{position}: invalid YAML: {error.problem}. "
            "Indent with spaces, and check the colons, quotes and brackets up to that position."
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: invalid YAML: {summarize_error(error)}. Save it as UTF-8."
        ) from error
    if not isinstance(values, dict | None):
        raise InputError(
            f"{path} should contain `key: value` lines. `codetok init` writes examples."
        )
    return values or {}, lines


def _collect_key_lines(
    node: object, parent_key: KeyPath, lines: dict[KeyPath, int], path: Path
) -> None:
    if len(parent_key) > MAX_YAML_DEPTH or len(lines) > MAX_YAML_NODES:
        raise InputError(
            f"{path} exceeds the limit on YAML nesting depth or node count. Remove its aliases."
        )
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]  # type: ignore[misc]
    for name, key, value in children:
        location = (*parent_key, name)
        line = key.start_mark.line + 1
        if location in lines:  # PyYAML would silently keep the last value.
            raise InputError(
                f"{path}, line {line}: {_format_key_path(location)} is already set on line "
                f"{lines[location]}. Keep one."
            )
        lines[location] = line
        _collect_key_lines(value, location, lines, path)


def validate_settings[S: Settings](
    model: type[S], values: object, origin: str, lines: Mapping[KeyPath, int] | None = None
) -> S:
    """Validate `values` against `model`. `origin` names their source in error messages."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:10]:
            # A "<name>" element is the tag of a union branch, not a key.
            location = tuple(part for part in problem["loc"] if not str(part).startswith("<"))
            line = (lines or {}).get(location)
            position = f"{origin}, line {line}" if line else origin
            problems.append(f"{position}: {_format_validation_error(model, problem, location)}")
        raise InputError("\n".join(problems)) from None


def load_settings[S: Settings](model: type[S], path: Path) -> S:
    values, lines = read_yaml(path)
    return validate_settings(model, values, str(path), lines)


def _format_validation_error(
    model: type[Settings], problem: ErrorDetails, location: KeyPath
) -> str:
    key = _format_key_path(location)
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}.{_suggest_key(model, location)}"
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] == "model_type":
        return f"{key} should contain indented `key: value` lines."
    message = re.sub("^(Value error, |Input )", "", problem["msg"])
    if isinstance(problem["input"], dict):
        return f"{key}: {message}." if key else f"{message}."
    return f"{key} {message}, not {problem['input']!r:.80}."


def _suggest_key(model: type[Settings], location: KeyPath) -> str:
    section = [part for part in location[:-1] if isinstance(part, str)]
    name = str(location[-1])
    known_keys = list(_iter_key_paths(model))
    siblings = [key[-1] for key in known_keys if list(key[:-1]) == section]
    if name in ("token", "hub_token", "hf_token"):
        return " An access token doesn't belong in a file: pass --hub-token or set HF_TOKEN."
    same_name_keys = [_format_key_path(key) for key in known_keys if key[-1] == name]
    if same_name_keys:
        return f" Did you mean '{same_name_keys[0]}'?"
    return format_suggestion(name, siblings) or f" Valid keys are: {', '.join(siblings)}."


def _iter_key_paths(annotation: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (name,)
            yield from ((name, *key) for key in dict.fromkeys(_iter_key_paths(field.annotation)))
    else:
        for argument in get_args(annotation):
            yield from _iter_key_paths(argument)


def _format_key_path(location: Sequence[str | int]) -> str:
    return ".".join(map(str, location))
