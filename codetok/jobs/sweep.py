"""Compare vocabulary sizes, with one merge run per pre-tokenizer and mixture."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from codetok.artefact.directory import OUTPUT_DIRECTORY_HINT, OutputDirectory
from codetok.artefact.ownership import check_outputs
from codetok.common.files import write_atomically, write_json
from codetok.common.progress import (
    ProgressCallback,
    ProgressOption,
    ProgressUpdate,
    StageTimer,
    to_progress_callback,
)
from codetok.common.schema import validate_settings
from codetok.common.text import format_count
from codetok.config import Config, load_config
from codetok.counts.counting import CountedCorpus
from codetok.errors import InputError, translate_panics
from codetok.eval.datasets.data import describe_corpus
from codetok.eval.sweep.metrics import HeldOutDataset, measure_runs
from codetok.eval.sweep.recommendation import set_recommendation
from codetok.eval.sweep.result import (
    SWEEP_HTML,
    SWEEP_JSON,
    ModelShape,
    Sweep,
    SweepSeries,
    add_costs,
)
from codetok.hub import Hub
from codetok.jobs.derivation import check_before_deriving
from codetok.jobs.train import (
    Run,
    count_for_training,
    open_output_directory,
    open_work_directory,
    save_trained,
)
from codetok.reports.sweep import render_sweep_page
from codetok.train.learn import learn_merges_for_sizes

DEFAULT_SIZES = (8_192, 16_384, 32_768, 49_152, 65_536)
MAX_TOKENIZERS = 200
MAX_DIMENSION = 1_000_000
_NO_HOLDOUT_MESSAGE = (
    "A sweep compares tokenizers on held-out text, but there is none. Increase dataset.holdout. A "
    "counts source contains no text, so it also requires a text source."
)


class _Variant(NamedTuple):
    name: str  # each tokenizer is saved in NAME-SIZE
    weights: list[float] | None
    configs: list[Config]  # one for each size, largest first


@translate_panics()
def sweep_tokenizers(
    config: Config | str | Path | None = None,
    sizes: Sequence[int] = DEFAULT_SIZES,
    *,
    splitters: Sequence[str] = (),
    mixtures: Sequence[Sequence[float]] = (),
    width: int | None = None,
    depth: int | None = None,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Sweep:
    """Train, save and measure a tokenizer of each size, under `sweep/` in the output directory.

    Args:
        config: A config or the path of one. None loads the default config.
        sizes: The vocabulary sizes.
        splitters: The names of the pre-tokenizers to compare. The default is the config's.
        mixtures: The mixtures to compare, each with one weight per source.
        width: The model's hidden size. With `depth`, it adds cost estimates and a recommended
            vocabulary size.
        depth: The model's layer count.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The metrics of every tokenizer, as saved in sweep.json.

    Raises:
        InputError: An argument is invalid, or there is no held-out text.
    """
    progress = to_progress_callback(progress)
    config = config if isinstance(config, Config) else load_config(config)
    sweep = Sweep(folder=config.output.directory / "sweep", model=_build_model_shape(width, depth))
    variants = _build_variants(config, sizes, splitters, mixtures)
    check_before_deriving(variants[0].configs[0], "sweep")
    if not any(source.holdout and source.kind != "counts" for source in config.sources):
        raise InputError(_NO_HOLDOUT_MESSAGE)
    check_outputs([sweep.folder / SWEEP_JSON, sweep.folder / SWEEP_HTML], fix=OUTPUT_DIRECTORY_HINT)
    for directory in (
        size_config.output.directory for variant in variants for size_config in variant.configs
    ):
        if directory.is_dir():
            with open_output_directory(config, directory):
                pass  # Entering completes any interrupted save and checks the directory.
    with open_work_directory(config) as output:
        for variant in variants:
            sweep.series.append(_run_variant(variant, sweep, output, hub or Hub(), progress))
        set_recommendation(sweep)
        write_json(sweep.folder / SWEEP_JSON, sweep)
        write_atomically(sweep.folder / SWEEP_HTML, render_sweep_page(sweep))
    return sweep


def _build_model_shape(width: int | None, depth: int | None) -> ModelShape | None:
    if width is None and depth is None:
        return None
    if not (width and depth and 0 < width <= MAX_DIMENSION and 0 < depth <= MAX_DIMENSION):
        raise InputError(
            f"Pass both --width and --depth, each from 1 to {MAX_DIMENSION:,}, as in --width 2048 "
            "--depth 24."
        )
    return ModelShape(width, depth)


def _build_variants(
    config: Config,
    sizes: Sequence[int],
    pretokenizer_names: Sequence[str],
    mixtures: Sequence[Sequence[float]],
) -> list[_Variant]:
    """Build and validate the config of every run before any run starts."""
    sizes = sorted(set(sizes), reverse=True)
    names = list(dict.fromkeys(name.strip().lower() for name in pretokenizer_names)) or [""]
    unique_mixtures = [list(weights) for weights in dict.fromkeys(map(tuple, mixtures))] or [[]]
    tokenizer_count = len(sizes) * len(names) * len(unique_mixtures)
    if not 0 < tokenizer_count <= MAX_TOKENIZERS:
        raise InputError(
            f"This sweep has {tokenizer_count:,} tokenizers, but must have 1 to {MAX_TOKENIZERS}. "
            "Change the number of sizes, pre-tokenizers or mixtures."
        )
    variants = []
    for pretokenizer_name, (mixture_number, weights) in product(
        names, enumerate(unique_mixtures, 1)
    ):
        values = config.model_dump()
        values["training"] |= (
            {"splitter": pretokenizer_name, "regex": None} if pretokenizer_name else {}
        )
        if mixtures:
            _set_weights(values, weights)
        name = pretokenizer_name or config.training.pretokenizer.name
        name += f"-mix{mixture_number}" if weights else ""
        variants.append(
            _Variant(
                name,
                weights or None,
                [_build_config_for_size(values, name, size) for size in sizes],
            )
        )
    return variants


def _set_weights(values: dict[str, Any], weights: list[float]) -> None:
    sources = [values["dataset"]] if isinstance(values["dataset"], dict) else values["dataset"]
    if len(weights) != len(sources) or len(sources) < 2:
        raise InputError(
            f"A mixture has {format_count(len(weights), 'weight')}, and the config has "
            f"{format_count(len(sources), 'source')}. List at least two sources under `dataset`, "
            "and pass one weight for each, as in --mixture 0.8,0.2."
        )
    for source, weight in zip(sources, weights, strict=True):
        source["weight"] = weight


def _build_config_for_size(values: dict[str, Any], name: str, size: int) -> Config:
    directory = Path(values["output"]["output_dir"], "sweep", f"{name}-{size}")
    training = values["training"] | {"vocab_size": size}
    output = values["output"] | {"output_dir": str(directory)}
    return validate_settings(Config, values | {"training": training, "output": output}, "The sweep")


def _run_variant(
    variant: _Variant, sweep: Sweep, output: OutputDirectory, hub: Hub, progress: ProgressCallback
) -> SweepSeries:
    largest_config = variant.configs[0]
    timer = StageTimer()
    with timer("count"):
        counted = count_for_training(largest_config, output, hub, progress)
    chat_sources = {source.label for source in largest_config.sources if source.kind == "chat"}
    held_out = HeldOutDataset(counted.provenance.held_out, chat_sources)
    if not held_out.texts:
        raise InputError(_NO_HOLDOUT_MESSAGE)
    runs = _train_sizes(variant.configs, counted, timer, progress)
    points = {}
    with timer("measure"):
        for measured_count, point in enumerate(measure_runs(runs, held_out), 1):
            # Sizes that the corpus can't reach give the same tokenizer, so keep one point.
            points[point.vocab_size] = point
            progress(ProgressUpdate("Measuring", measured_count, len(runs), "tokenizers"))
    sweep.held_out_bytes = int(held_out.sizes.sum())
    sweep.note = runs[0].manifest.note
    sweep.corpus = describe_corpus(runs[0].manifest)
    sweep.held_out_documents = len(held_out.texts)
    sweep.superwords = largest_config.training.superwords
    sweep.timings = {k: round(sweep.timings.get(k, 0) + v, 3) for k, v in timer.seconds.items()}
    pretokenizer_name = largest_config.training.pretokenizer.name
    weights = variant.weights
    sorted_points = [points[size] for size in sorted(points)]
    if sweep.model:
        add_costs(sorted_points, sweep.model)
    requested_sizes = sorted(config.training.vocab_size for config in variant.configs)
    return SweepSeries(
        label=pretokenizer_name
        + (f", mixed {':'.join(f'{w:g}' for w in weights)}" if weights else ""),
        splitter=pretokenizer_name,
        weights=weights,
        points=sorted_points,
        sizes_not_reached=[size for size in requested_sizes if size > max(points)],
    )


def _train_sizes(
    configs: list[Config], counted: CountedCorpus, timer: StageTimer, progress: ProgressCallback
) -> list[Run]:
    sizes = [config.training.vocab_size for config in configs]
    with timer("merge"):
        results = list(learn_merges_for_sizes(counted, configs[0].training, sizes, progress))
    manifest_fields = {"made_by": "sweep", "timings": dict(timer.seconds)}
    runs = []
    with timer("save"):
        for config, learned in zip(configs, results, strict=True):
            with OutputDirectory(config.output.directory) as output:
                runs.append(
                    save_trained(output, config, learned, counted.provenance, **manifest_fields)
                )
    return runs
