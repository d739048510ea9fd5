"""The configuration schema and its loader. config.yaml documents each key."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from xxhash import xxh3_64_hexdigest

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.common.files import resolve_config_path
from codetok.common.overrides import apply_override, parse_override
from codetok.common.pretokenizers import PRETOKENIZERS, Pretokenizer, create_custom_pretokenizer
from codetok.common.schema import (
    ByteSize,
    CaseInsensitive,
    Count,
    NotEmpty,
    OneOrMore,
    PositiveCount,
    Settings,
    read_yaml,
    validate_settings,
)
from codetok.common.text import escape_non_utf8, redact_url
from codetok.errors import InputError
from codetok.filters.base import DocumentFilter
from codetok.filters.registry import FILTERS, FilterChain

SPECIAL_TOKENS = (
    *("<|endoftext|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
    *("<|repo_name|>", "<|file_sep|>", "<|pad|>", "<|im_start|>", "<|im_end|>"),
)
_MAX_LABEL_PATHS = 3

FileFormat = Literal["auto", "jsonl", "json", "parquet", "arrow", "csv", "tree"]
StringTuple = Annotated[tuple[str, ...], OneOrMore]
StringOrTuple = Annotated[
    Annotated[str, Tag("<one>")] | Annotated[tuple[str, ...], Tag("<several>")],
    Discriminator(lambda value: "<several>" if isinstance(value, list | tuple) else "<one>"),
]
# The widest indent of each character that gets its own token with `splitter: editor`.
MAX_INDENT_WIDTHS = {b" ": 64, b"\t": 12}
CleanSetting = Literal["auto"] | bool | tuple[str, ...]
UnitFraction = Annotated[float, Field(ge=0, lt=1)]


def _parse_clean_setting(value: object) -> object:
    if isinstance(value, bool):
        return value
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    names = tuple(str(item).strip().lower() for item in items)
    keywords = {("auto",): "auto", ("true",): True, ("false",): False}
    if names in keywords:
        return keywords[names]
    if not set(names) <= set(FILTERS):
        raise ValueError(f"should be auto, true, false, or a list from {', '.join(FILTERS)}")
    return names


def hash_locations(locations: Sequence[str], hub_keys: Sequence[str | None] = ()) -> str:
    """Hash resolved paths or URLs, or a Hub dataset's keys. Manifests store the result."""
    return xxh3_64_hexdigest(ascii([sorted(locations), list(hub_keys)]).encode())


class SourceLocation(Settings):
    """The keys that locate a dataset's files, shared by configs and evaluation suites."""

    hf_path: str | None = None
    subset: str | None = None
    split: str = "train"
    data_dir: str | None = None
    revision: str | None = None

    path: str | None = None
    format: Annotated[FileFormat, CaseInsensitive] = "auto"
    include: StringTuple = ()
    exclude: StringTuple = ()
    gitignore: bool = True
    notebooks: Annotated[Literal["cells", "raw"], CaseInsensitive] = "cells"


class Source(SourceLocation):
    """A dataset, with its sampling, filtering and hold-out settings.

    The fields are the keys of the `dataset` section in config.yaml. Exactly one of `hf_path` and
    `path` must be set.

    Raises:
        pydantic.ValidationError: A field is unknown or invalid.
    """

    path: StringOrTuple | None = None  # type: ignore[assignment]
    kind: Annotated[Literal["text", "chat", "counts"], CaseInsensitive] = "text"
    text_field: Annotated[
        Annotated[str, Field(min_length=1), Tag("<one>")]
        | Annotated[tuple[str, ...], Field(min_length=1), Tag("<several>")],
        Discriminator(lambda value: "<several>" if isinstance(value, list | tuple) else "<one>"),
    ] = "text"
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.05

    clean: Annotated[CleanSetting, BeforeValidator(_parse_clean_setting)] = "auto"

    shuffle: bool = True
    seed: Count = 42
    max_samples: PositiveCount | None = None
    max_bytes: ByteSize | None = None

    holdout: UnitFraction = 0.01
    holdout_by: str | None = None
    holdout_max_bytes: ByteSize = 10_000_000

    name: str | None = None
    weight: Annotated[float, Field(gt=0)] | None = None
    fallback: Annotated[Literal["installed-python", "none"] | None, CaseInsensitive] = None

    connections: Annotated[PositiveCount, Field(le=256)] = 16
    retry_seconds: Annotated[float, Field(ge=0)] = 300

    @model_validator(mode="after")
    def _validate_location(self) -> Self:
        if bool(self.hf_path) == bool(self.path):
            raise ValueError("set exactly one of hf_path (a Hub dataset) and path (files)")
        if not all(self.paths):
            raise ValueError("path contains an empty entry; remove it")
        if self.kind == "counts" and self.create_filters(is_tree=False):
            raise ValueError("a word-count table has no documents to filter; remove `clean`")
        return self

    def create_filters(self, *, is_tree: bool) -> FilterChain:
        """Return the filters that `clean` selects. For `auto`, data files count as curated."""

        def is_selected(filter_type: type[DocumentFilter]) -> bool:
            if self.clean == "auto":
                return is_tree or (filter_type.is_default_for_data_files and self.kind != "counts")
            return self.clean is True or filter_type.name in (self.clean or ())

        return FilterChain(tuple(f.from_source(self) for f in FILTERS.values() if is_selected(f)))

    @property
    def label(self) -> str:
        """Return the source's display name, with URL credentials redacted."""
        listed_paths = [escape_non_utf8(redact_url(path)) for path in self.paths[:_MAX_LABEL_PATHS]]
        suffix = (
            f" and {len(self.paths) - len(listed_paths)} more"
            if len(self.paths) > len(listed_paths)
            else ""
        )
        return self.name or self.hf_path or ", ".join(listed_paths) + suffix

    @property
    def identity(self) -> str:
        """Return a hash of the resolved locations, which does not reveal the paths."""
        locations = [
            redact_url(path) if "://" in path else str(Path(path).expanduser().resolve())
            for path in self.paths
        ]
        hub_keys = [self.hf_path, self.subset, self.split, self.data_dir] if self.hf_path else []
        return hash_locations(locations, hub_keys)

    @property
    def is_limited(self) -> bool:
        return bool(self.max_samples or self.max_bytes)

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if self.path and isinstance(self.path, str) else tuple(self.path or ())

    @property
    def text_fields(self) -> tuple[str, ...]:
        return (self.text_field,) if isinstance(self.text_field, str) else self.text_field


class Training(Settings):
    vocab_size: Annotated[PositiveCount, Field(le=MAX_VOCAB_SIZE)] = 32_768
    min_frequency: Annotated[Count, Field(lt=2**63)] = 2
    max_token_length: Annotated[Count, Field(ge=2, lt=2**31)] | None = None
    splitter: Annotated[
        Literal["gpt2", "starcoder", "qwen2", "llama3", "o200k", "deepseek", "editor"],
        CaseInsensitive,
    ] = "qwen2"
    regex: str | None = None
    normalizer: Annotated[Literal["nfc", "nfd", "nfkc", "nfkd"] | None, CaseInsensitive] = None

    special_tokens: tuple[str, ...] = SPECIAL_TOKENS
    reserved_tokens: Annotated[Count, Field(le=100_000)] = 0
    eos_token: str = "<|endoftext|>"
    pad_token: str = "<|pad|>"
    chat_template: str = "chatml"

    superwords: Count = 0
    superword_mode: Annotated[Literal["full", "conservative"], CaseInsensitive] = "full"
    superword_sample_bytes: ByteSize = 50_000_000

    engine: Annotated[Literal["fast", "reference"], CaseInsensitive] = "fast"
    workers: Annotated[PositiveCount, Field(le=1024)] | None = None
    scheduler: str | None = None
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 20
    memory_limit: ByteSize = 2_000_000_000
    max_words: PositiveCount = 10_000_000

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        special_tokens = self.all_special_tokens
        if len(set(special_tokens)) < len(special_tokens):
            raise ValueError("special_tokens contains a duplicate token; remove it")
        if any(len(token) < 2 for token in special_tokens):
            raise ValueError("each entry of special_tokens must have at least 2 characters")
        for key, token in (("eos_token", self.eos_token), ("pad_token", self.pad_token)):
            if token not in special_tokens:
                raise ValueError(
                    f"{key} is {token}: add it to special_tokens, or use a token from that list"
                )
        if self.eos_token == self.pad_token:
            raise ValueError(
                "pad_token must differ from eos_token, or a model never learns to stop"
            )
        indent_count = sum(MAX_INDENT_WIDTHS.values()) if self.uses_editor_pretokenizer else 0
        min_vocab_size = len(special_tokens) + 256 + self.superwords + indent_count
        if self.vocab_size < min_vocab_size:
            extra_tokens = f", {self.superwords} superwords" if self.superwords else ""
            extra_tokens += f", {indent_count} indents" if indent_count else ""
            raise ValueError(
                f"vocab_size is {self.vocab_size}, and must be at least {min_vocab_size} to fit "
                f"{len(special_tokens)} special tokens{extra_tokens} and the 256 bytes"
            )
        if self.superwords and (self.splitter != "qwen2" or self.regex):
            raise ValueError("superwords require `splitter: qwen2` and no regex")
        return self

    @property
    def all_special_tokens(self) -> tuple[str, ...]:
        reserved = (f"<|reserved_{index}|>" for index in range(self.reserved_tokens))
        return (*self.special_tokens, *reserved)

    @property
    def uses_editor_pretokenizer(self) -> bool:
        return self.splitter == "editor" and not self.regex

    @property
    def pretokenizer(self) -> Pretokenizer:
        return (
            create_custom_pretokenizer(self.regex) if self.regex else PRETOKENIZERS[self.splitter]
        )


class Eval(Settings):
    suite: str = "eval/default.yaml"


class Output(Settings):
    output_dir: Annotated[str, NotEmpty] = "artefacts"
    exports: Annotated[
        tuple[Annotated[Literal["tiktoken", "gguf"], CaseInsensitive], ...], OneOrMore
    ] = ()
    push_to_hf_hub: bool = False
    hub_repo_id: str | None = None
    hub_private: bool = True

    @property
    def directory(self) -> Path:
        return Path(self.output_dir).expanduser()


class Config(Settings):
    """The validated settings of a run. `load_config` reads them from a YAML file.

    Attributes:
        dataset: One source, or a mixture of several.
        training: The vocabulary, pre-tokenizer and word-counting settings.
        eval: The evaluation suite.
        output: The output directory, exports and Hub repository.
    """

    dataset: Annotated[
        Annotated[Source, Tag("<one>")]
        | Annotated[tuple[Source, ...], Field(min_length=1), Tag("<mixture>")],
        Discriminator(lambda value: "<mixture>" if isinstance(value, list | tuple) else "<one>"),
    ]
    training: Training = Field(default_factory=Training)
    eval: Eval = Field(default_factory=Eval)
    output: Output = Field(default_factory=Output)

    @model_validator(mode="before")
    @classmethod
    def _fill_empty_sections(cls, values: object) -> object:
        if isinstance(values, dict):
            return {key: {} if value is None else value for key, value in values.items()}
        return values

    @model_validator(mode="after")
    def _validate_mixture(self) -> Self:
        if len(self.sources) > 1:
            if len({source.weight is None for source in self.sources}) > 1:
                raise ValueError("dataset: set a weight on every source, or on none")
            if len({source.label for source in self.sources}) < len(self.sources):
                raise ValueError(
                    "dataset: two sources have the same name; set a unique `name` on each"
                )
            if any(source.fallback == "installed-python" for source in self.sources):
                raise ValueError("dataset: a source in a mixture can't have a fallback; remove it")
        return self

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.dataset,) if isinstance(self.dataset, Source) else self.dataset


# These keys control how a source is read, so they still apply when `--data` replaces it.
_SOURCE_INDEPENDENT_KEYS = (
    *("shuffle", "seed", "holdout", "holdout_max_bytes"),
    *("max_bad_share", "connections", "retry_seconds", "gitignore", "notebooks", "clean"),
)
# These keys determine a source's documents and its hold-out split.
SELECTION_KEYS = (
    *("kind", "format", "text_field", "include", "exclude", "gitignore", "notebooks", "clean"),
    *("holdout", "holdout_by"),
)


def load_config(
    path: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    data: str | Path | Sequence[str | Path] | None = None,
    out: str | Path | None = None,
) -> Config:
    """Load a config file and apply overrides.

    Args:
        path: The YAML file. Defaults to ./config.yaml, or else the packaged config.yaml.
        overrides: `KEY=VALUE` strings, as for `--set`.
        data: Paths, globs or URLs that replace the source, as `dataset.path=...` does.
        out: The output directory (`output.output_dir`).

    Returns:
        The validated config.

    Raises:
        InputError: The file is unreadable, or a key, value or override is invalid.
    """
    config_path = resolve_config_path(path or "config.yaml")
    values, key_lines = read_yaml(config_path)
    _drop_defaults(values.get("dataset"))
    changes = [parse_override(override) for override in overrides]
    if data is not None:
        paths = [str(data)] if isinstance(data, str | Path) else list(map(str, data))
        changes.append((("dataset", "path"), paths[0] if len(paths) == 1 else paths))
    if out is not None:
        if any(key == ("output", "output_dir") for key, _ in changes):
            raise InputError(
                "--out and --set output.output_dir both set the output directory. Pass only one."
            )
        changes.append((("output", "output_dir"), str(out)))
    for key, value in changes:
        if key in (("dataset", "path"), ("dataset", "hf_path")) and value is not None:
            values["dataset"] = _drop_source_keys(values.get("dataset"), key[1], value)
    for key, value in changes:
        apply_override(values, key, value)
        key_lines.pop(key, None)
    return validate_settings(
        Config, values, f"{config_path} with --set" if overrides else str(config_path), key_lines
    )


def _drop_defaults(dataset: object) -> None:
    """Remove selection keys that equal their defaults, so that they count as unset.

    config.yaml lists every default, and those must not be recorded as explicit user settings.
    """
    for source in dataset if isinstance(dataset, list) else [dataset]:
        if not isinstance(source, dict):
            continue
        for key in SELECTION_KEYS:
            default = Source.model_fields[key].default
            if key in source and repr(source[key]) == repr([] if default == () else default):
                del source[key]


def _drop_source_keys(previous_source: object, key: str, location: str) -> dict[str, Any]:
    if not isinstance(previous_source, dict):
        return {}
    if key == "hf_path" and previous_source.get(key) == location:
        return previous_source
    # Unknown keys are kept, so that validation reports them.
    dropped_keys = set(Source.model_fields) - set(_SOURCE_INDEPENDENT_KEYS)
    return {name: value for name, value in previous_source.items() if name not in dropped_keys}
