"""Load a suite's datasets, falling back to bundled samples for unavailable ones."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from codetok.artefact.lineage import Lineage, read_lineage
from codetok.artefact.manifest import HELD_OUT_FILE, Manifest, read_manifest
from codetok.config import Source
from codetok.corpus.read import read_field_names
from codetok.corpus.rows import Skip
from codetok.corpus.size_estimate import SizeEstimate
from codetok.engine.streams import read_records
from codetok.errors import InputError, UnavailableError
from codetok.eval.datasets.data import (
    EvalDataset,
    check_dataset_size,
    detect_dataset_kind,
    get_source_name,
    make_names_unique,
)
from codetok.eval.datasets.overlap import is_training_data
from codetok.eval.datasets.reading import get_dataset_name, read_dataset, resolve_text_fields
from codetok.eval.result import DatasetKind, SkippedMetric
from codetok.eval.suite import DatasetConfig, DatasetThresholds, Suite
from codetok.hub import Hub, matches_hub_id_pattern
from codetok.messages.templates.source import load_template_source
from codetok.tokenizer.load import load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "samples"
_HELD_OUT_CODE = "held-out code"


@dataclass(frozen=True)
class _TrainingArtefacts:
    """The training files in a tokenizer's directory, each loaded lazily and cached."""

    directory: Path | None

    @cached_property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.directory)

    @cached_property
    def lineage(self) -> Lineage:
        return read_lineage(self.directory)

    @cached_property
    def held_out_rows(self) -> dict[str, list[dict[str, Any]]]:
        return _read_held_out_rows(self.directory / HELD_OUT_FILE) if self.directory else {}


def check_suite(suite: Suite) -> None:
    """Validate the local files of `suite` offline, so that errors precede any long job."""
    hub = Hub(offline=True)
    for dataset in suite.datasets:
        if dataset.template:
            load_template_source(dataset.template)
        if dataset.path and "://" not in dataset.path:
            read_field_names(dataset.to_source(suite.seed), hub)
            resolve_text_fields(dataset, hub)
    for name in suite.baselines:
        is_file = name.endswith((".json", ".tiktoken"))
        if is_file or not (matches_hub_id_pattern(name) or name.startswith("tiktoken:")):
            load_tokenizer(name, hub=hub)


def load_datasets(
    suite: Suite, tokenizer: LoadedTokenizer, hub: Hub, skipped_metrics: list[SkippedMetric]
) -> tuple[list[EvalDataset], dict[str, DatasetThresholds]]:
    """Return the datasets, with bundled samples last, and their thresholds by dataset name.

    Unavailable datasets are appended to `skipped_metrics`.
    """
    loaded: list[tuple[DatasetConfig, EvalDataset]] = []
    thresholds: dict[str, DatasetThresholds] = {}
    unavailable: dict[str, list[tuple[DatasetConfig, str]]] = defaultdict(list)
    training = _TrainingArtefacts(tokenizer.directory)
    for dataset in suite.datasets:
        try:
            loaded += [
                (dataset, data) for data in _load_dataset(dataset, training, suite.seed, hub)
            ]
        except (UnavailableError, InputError) as error:
            # A Hub dataset can change upstream, and cannot be validated before training.
            if dataset.required or (isinstance(error, InputError) and not dataset.hf_path):
                raise
            name = dataset.name or _HELD_OUT_CODE if dataset.heldout else get_dataset_name(dataset)
            skipped_metrics.append(SkippedMetric(name, str(error)))
            thresholds |= {name: dataset.thresholds} if dataset.thresholds else {}
            unavailable[_get_fallback_sample_name(dataset)].append((dataset, name))
    for sample, datasets in unavailable.items():
        data = _load_bundled_sample(sample, datasets[0][0].template, suite.seed, hub)
        data.fallback_for = [name for _, name in datasets]
        loaded.append((DatasetConfig(heldout=True), data))
    loaded.sort(key=lambda pair: (pair[1].origin == "bundled", pair[1].kind == "parallel"))
    names = make_names_unique(data.name for _, data in loaded)
    eval_datasets = [
        replace(data, name=name) for (_, data), name in zip(loaded, names, strict=True)
    ]
    for (dataset, _), data in zip(loaded, eval_datasets, strict=True):
        thresholds |= {data.name: dataset.thresholds} if dataset.thresholds else {}
    return eval_datasets, thresholds


def _load_dataset(
    dataset: DatasetConfig, training: _TrainingArtefacts, seed: int, hub: Hub
) -> list[EvalDataset]:
    if dataset.heldout:
        return _load_held_out_datasets(dataset, training)
    if dataset.sample:
        data = _load_bundled_sample(dataset.sample, dataset.template, seed, hub)
        return [replace(data, name=dataset.name or data.name)]
    data = read_dataset(dataset, "hub" if dataset.hf_path else "files", seed, hub, training.lineage)
    held_out = {row["text"] for rows in training.held_out_rows.values() for row in rows}
    data.was_trained_on = is_training_data(
        dataset.to_source(seed), data.texts, training.manifest, training.lineage, held_out
    )
    return [data]


def _get_fallback_sample_name(dataset: DatasetConfig) -> str:
    return "code" if dataset.kind in ("auto", "text") else dataset.kind


def _load_bundled_sample(sample: str, template: str | None, seed: int, hub: Hub) -> EvalDataset:
    path = str(SAMPLES_DIRECTORY / f"{sample}.jsonl")
    keys = {"name": f"bundled {sample} sample", "kind": sample, "template": template}
    return read_dataset(DatasetConfig.model_validate({"path": path} | keys), "bundled", seed, hub)


def load_general_samples() -> dict[str, list[str]]:
    """Return small model-written samples of the general text that most models must handle."""

    def read_texts(sample: str, kind: str) -> list[str]:
        dataset = DatasetConfig.model_validate(
            {"path": str(SAMPLES_DIRECTORY / f"{sample}.jsonl"), "kind": kind}
        )
        return read_dataset(dataset, "bundled", 0, Hub(offline=True)).texts

    return {
        "English prose": read_texts("prose", "text"),
        "other human languages": read_texts("parallel", "parallel")[1:],
        "Python": read_texts("code", "code"),
    }


def _load_held_out_datasets(
    dataset: DatasetConfig, training: _TrainingArtefacts
) -> list[EvalDataset]:
    """Return one held-out dataset per training source."""
    by_source = training.held_out_rows
    if not by_source:
        raise UnavailableError("This tokenizer has no held-out data from training.")
    eval_datasets = []
    manifest = training.manifest
    for source, rows in by_source.items():
        texts = _take_within_limits([row["text"] for row in rows], dataset)
        languages = [str(row.get("language", "")) for row in rows[: len(texts)]]
        kind: DatasetKind
        if manifest and source in manifest.chat_sources:
            kind = "chat"
        elif dataset.kind in ("auto", "parallel"):
            kind = detect_dataset_kind(texts, languages)
        else:
            kind = dataset.kind
        name = dataset.name or f"held-out {kind}"
        if len(by_source) > 1:
            name = f"{dataset.name or 'held-out'} {get_source_name(source)}"
        data = EvalDataset(
            name, kind, "held-out", texts, held_out_from=source, document_languages=languages
        )
        data.sampled_from = SizeEstimate(len(rows), True) if len(texts) < len(rows) else None
        eval_datasets.append(data)
    return sorted(eval_datasets, key=lambda data: data.kind != "code")


def _read_held_out_rows(path: Path) -> dict[str, list[dict[str, Any]]]:
    by_source: dict[str, list[dict[str, Any]]] = defaultdict(list)
    if not path.is_file() or not path.stat().st_size:
        return by_source
    for location, row in read_records(Source(path=str(path), format="jsonl")):
        if isinstance(row, Skip) or not isinstance(row.get("text"), str):
            raise InputError(f"{location} is corrupt. Train again, or pass other data with --data.")
        if row["text"]:
            by_source[str(row.get("source", ""))].append(row)
    return by_source


def _take_within_limits(texts: list[str], dataset: DatasetConfig) -> list[str]:
    """Return the prefix of `texts` within `max_samples` and `max_bytes`, and at least one text.

    The hold-out is selected by hash, so a prefix is an unbiased sample.
    """
    selected: list[str] = []
    byte_count = 0
    for text in texts[: dataset.max_samples]:
        byte_count += len(text.encode())
        if selected and byte_count > (dataset.max_bytes or byte_count):
            break
        check_dataset_size(HELD_OUT_FILE, byte_count)
        selected.append(text)
    return selected
