"""Evaluation suites: datasets, baselines and thresholds. See eval/default.yaml."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from codetok.common.files import DEFAULTS_DIRECTORY, resolve_config_path
from codetok.common.schema import (
    ByteSize,
    CaseInsensitive,
    Count,
    PositiveCount,
    Settings,
    load_settings,
    validate_settings,
)
from codetok.config import Source, SourceLocation, StringTuple
from codetok.corpus.discovery.locate import create_source
from codetok.errors import InputError, format_suggestion
from codetok.eval.result import DatasetKind
from codetok.messages.schemas.detection import SchemaReader

DEFAULT_SUITE = "eval/default.yaml"
# Default baselines: Hub id -> report label.
BASELINES = {
    "openai-community/gpt2": "GPT-2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "SmolLM2",
    "allenai/OLMo-2-0425-1B-Instruct": "OLMo2",
}
MAX_BASELINES = 20
MAX_DATASETS = 200

Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
SampleName = Literal["code", "chat", "preference", "parallel"]


class DatasetThresholds(Settings):
    min_bytes_per_token: Positive | None = None
    max_nsl: Positive | None = None
    max_bits_per_byte: Positive | None = None
    max_p99_tokens: PositiveCount | None = None
    max_parity_gini: Fraction | None = None


class Thresholds(DatasetThresholds):
    """Suite-level thresholds. A per-dataset key set here applies to every compatible dataset."""

    max_round_trip_failures: Count | None = None
    max_missing_fim_tokens: Count | None = None
    max_unreachable_tokens: Count | None = None
    max_secret_like_tokens: Count | None = None
    max_rare_share: Fraction | None = None
    min_lexer_alignment: Fraction | None = None


class DatasetConfig(SourceLocation):
    name: str | None = None
    kind: Annotated[Literal["auto", DatasetKind], CaseInsensitive] = "auto"

    heldout: bool = False
    sample: Annotated[SampleName | None, CaseInsensitive] = None

    required: bool = False  # If unreachable, raise instead of using a bundled sample.
    text_field: StringTuple = ()
    template: str | None = None
    columns: dict[str, str] = {}  # noqa: RUF012  Pydantic copies a default.
    roles: dict[str, str] = {}  # noqa: RUF012
    responses: StringTuple = ()
    reference: str | None = None
    max_samples: PositiveCount | None = None
    max_bytes: ByteSize | None = None
    thresholds: DatasetThresholds | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if sum(map(bool, (self.heldout, self.sample, self.hf_path, self.path))) != 1:
            raise ValueError("set exactly one of hf_path, path, `heldout: true` and sample")
        if self.kind in ("chat", "preference") and (self.text_field or self.heldout):
            raise ValueError(f"remove text_field and heldout: a {self.kind} dataset takes neither")
        if self.has_mappings:
            is_non_chat_kind = self.kind not in ("auto", "chat", "preference")
            if is_non_chat_kind or self.text_field or self.heldout or self.sample:
                raise ValueError(
                    "columns, roles and responses apply only to your own chat and preference "
                    "datasets; remove them, or pass such a dataset with --data"
                )
            try:
                self.create_schema_reader()
            except InputError as error:
                raise ValueError(str(error).removesuffix(".")) from None
        return self

    @property
    def has_mappings(self) -> bool:
        return bool(self.columns or self.roles or self.responses)

    def create_schema_reader(self) -> SchemaReader:
        return SchemaReader(self.columns, self.roles, self.responses)

    def to_source(self, seed: int) -> Source:
        keys = set(Source.model_fields) - {"name", "kind", "text_field"}
        text_field = self.text_field or "text"
        return Source(**self.model_dump(include=keys), text_field=text_field, seed=seed, holdout=0)


class Suite(Settings):
    name: str | None = None
    seed: Count = 0
    baselines: Annotated[StringTuple, Field(max_length=MAX_BASELINES)] = tuple(BASELINES)
    datasets: Annotated[tuple[DatasetConfig, ...], Field(max_length=MAX_DATASETS)]
    thresholds: Thresholds | None = None

    @model_validator(mode="after")
    def _check_has_datasets(self) -> Self:
        if not self.datasets:
            raise ValueError("datasets is empty; add one, such as `- heldout: true`")
        return self


def load_suite(
    suite: str | Path | Suite = DEFAULT_SUITE,
    *,
    data: Sequence[str | Path] = (),
    baselines: Sequence[str] | None = None,
    **dataset_keys: object,
) -> Suite:
    """Load an evaluation suite and apply overrides.

    Args:
        suite: A YAML path, the name of a built-in suite, or a `Suite`.
        data: Paths or Hub dataset ids that replace the suite's datasets.
        baselines: Tokenizers that replace the suite's baselines. None keeps them.
        **dataset_keys: Keys to set on every dataset. None values are ignored.

    Returns:
        The validated suite.

    Raises:
        InputError: The suite is not found, or the suite or an override is invalid.
    """
    if not isinstance(suite, Suite):
        path = _find_suite_file(suite)
        suite = load_settings(Suite, path)
        suite = suite.model_copy(update={"name": suite.name or path.stem})
    values = suite.model_dump()
    if data:
        sources = (create_source(str(location)) for location in dict.fromkeys(data))
        values["datasets"] = [
            {"path": source.path, "hf_path": source.hf_path, "required": True} for source in sources
        ]
    if baselines is not None:
        values["baselines"] = baselines
    for dataset in values["datasets"]:
        dataset.update({key: value for key, value in dataset_keys.items() if value is not None})
    return validate_settings(Suite, values, "The options")


def _find_suite_file(suite: str | Path) -> Path:
    for candidate in (suite, f"eval/{suite}.yaml"):
        path = resolve_config_path(candidate)
        if path.is_file():
            return path
    names = sorted(file.stem for file in (DEFAULTS_DIRECTORY / "eval").glob("*.yaml"))
    raise InputError(
        f"Suite not found: {suite}.{format_suggestion(Path(suite).stem, names)} "
        f"Pass a YAML file, or one of: {', '.join(names)}."
    )
