"""The training job: count the corpus, learn merges, save, export, evaluate and push."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from codetok.artefact.directory import OutputDirectory, SavedTokenizer
from codetok.artefact.provenance import Provenance
from codetok.common.pretokenizers import SUPERBPE
from codetok.common.progress import (
    ProgressCallback,
    ProgressOption,
    StageTimer,
    to_progress_callback,
)
from codetok.config import Config, load_config
from codetok.counts.counting import CountedCorpus, count_corpus
from codetok.counts.rules import WordRules
from codetok.errors import CodetokError, translate_panics
from codetok.hub import Hub
from codetok.jobs.inputs import is_in_place_retraining, iter_protected_corpus_files
from codetok.messages.templates.source import load_template_source
from codetok.tokenizer.build import build_tokenizer, check_special_tokens
from codetok.tokenizer.files.hf import serialize_trained_tokenizer
from codetok.train.learn import LearnedMerges, learn_merges_for_sizes
from codetok.train.reference import check_reference_config, train_reference
lazy from codetok.eval.datasets.gather import check_suite
lazy from codetok.eval.suite import Suite, load_suite
lazy from codetok.jobs.evaluate import evaluate
lazy from codetok.jobs.export import check_exports, write_exports
lazy from codetok.jobs.push import push
lazy from codetok.publish.upload import check_push
lazy from codetok.reports.evaluation import save_evaluation

if TYPE_CHECKING:  # `dataclass` evaluates annotations, which would resolve a lazy import.
    from codetok.jobs.push import PushResult
    from codetok.reports.notebook import Evaluation

logger = logging.getLogger(__name__)


@dataclass
class Run(SavedTokenizer):
    """The result of `train_tokenizer`: a saved tokenizer, with its evaluation and push if run."""

    evaluation: "Evaluation | None" = None  # noqa: UP037
    pushed: "PushResult | None" = None  # noqa: UP037


@translate_panics()
def train_tokenizer(
    config: Config | str | Path | None = None,
    *,
    run_eval: bool = False,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Run:
    """Train and save a tokenizer, then export and push it if the config says so.

    Args:
        config: A config or the path of one. None loads the default config.
        run_eval: Also evaluate the tokenizer on the suite `eval.suite`, before any push.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The output directory, the manifest, and the results of any evaluation and push.

    Raises:
        InputError: The config or the corpus is invalid.
        CodetokError: An export or the push failed, or a missed threshold blocked the push.
    """
    progress = to_progress_callback(progress)
    config = config if isinstance(config, Config) else load_config(config)
    training = config.training
    hub = hub or Hub()
    timer = StageTimer()
    check_before_training(config)
    suite = _check_later_stages(config, hub, run_eval=run_eval)
    with open_output_directory(config) as output:
        if training.engine == "reference":
            with timer("train"):
                merges, provenance = train_reference(config, output.work_directory, hub, progress)
            learned = LearnedMerges(merges)
        else:
            with timer("count"):
                counted = count_for_training(config, output, hub, progress)
            with timer("merge"):
                [learned] = learn_merges_for_sizes(
                    counted, training, [training.vocab_size], progress
                )
            provenance = counted.provenance
            if is_in_place_retraining(config):
                provenance.reused_directory = output.path
        run = save_trained(output, config, learned, provenance, timings=timer.seconds)
        if suite:
            run.evaluation = _evaluate_run(run, suite, hub, progress)
        if config.output.push_to_hf_hub:
            run.pushed = _push_run(run, config, hub)
    return run


def open_output_directory(config: Config, directory: Path | None = None) -> OutputDirectory:
    """Open `directory` (by default the config's), protecting corpus files from overwriting."""
    if directory is None and is_in_place_retraining(config):
        return OutputDirectory(config.output.directory)
    directory = directory or config.output.directory
    return OutputDirectory(directory, iter_protected_corpus_files(directory, config.sources))


def open_work_directory(config: Config) -> OutputDirectory:
    """Open the output directory for counts only, for jobs that save their tokenizers elsewhere."""
    directory = config.output.directory
    return OutputDirectory(
        directory, iter_protected_corpus_files(directory, config.sources), saves_tokenizer=False
    )


def check_before_training(config: Config) -> None:
    """Run every check of `config` that doesn't require reading the corpus."""
    training = config.training
    _ = training.pretokenizer
    check_special_tokens(training.all_special_tokens)
    load_template_source(training.chat_template)
    if training.engine == "reference":
        check_reference_config(config)
    if config.output.exports:
        check_exports(config)


def _check_later_stages(config: Config, hub: Hub, *, run_eval: bool) -> Suite | None:
    """Validate the push and the evaluation before training. Return the suite if `run_eval`."""
    if config.output.push_to_hf_hub:
        check_push(config.output.hub_repo_id, hub, private=config.output.hub_private)
    if not run_eval:
        return None
    suite = load_suite(config.eval.suite)
    check_suite(suite)
    return suite


def count_for_training(
    config: Config, output: OutputDirectory, hub: Hub, progress: ProgressCallback
) -> CountedCorpus:
    rules = WordRules.from_training(config.training)
    keep_sample = config.training.superwords > 0
    return count_corpus(config, rules, output, hub, progress, keep_sample=keep_sample)


def save_trained(
    output: OutputDirectory,
    config: Config,
    learned: LearnedMerges,
    provenance: Provenance,
    **manifest_fields: object,
) -> Run:
    """Build the tokenizer, and save it with its manifest and exports."""
    training = config.training
    pretokenizer = SUPERBPE if learned.superword_count else training.pretokenizer
    saved_pretokenizer = SUPERBPE if training.uses_editor_pretokenizer else pretokenizer
    special_tokens = training.all_special_tokens
    tokenizer = build_tokenizer(
        learned.merges, saved_pretokenizer, special_tokens, training.normalizer
    )
    vocab_size = len(special_tokens) + 256 + len(learned.merges)
    if vocab_size < training.vocab_size:
        logger.warning(
            "The corpus ran out of pairs at %s tokens, of the %s requested. Add more text, or "
            "lower training.min_frequency.",
            f"{vocab_size:,}",
            f"{training.vocab_size:,}",
        )
    if training.normalizer:
        logger.warning("The normalizer makes this tokenizer lossy: decoding can change code.")
    files = serialize_trained_tokenizer(
        tokenizer, training, load_template_source(training.chat_template)
    )
    manifest = provenance.build_manifest(
        config,
        vocab_size=vocab_size,
        splitter=pretokenizer.name,
        superwords=learned.superword_count,
        lossy=training.normalizer is not None,
        blocked_tokens=learned.blocked,
        **manifest_fields,
    )
    directory = output.save({**files, **provenance.to_files()}, manifest)
    if config.output.exports:
        write_exports(directory, config.output.exports)
    return Run(directory, manifest)


def _evaluate_run(run: Run, suite: Suite, hub: Hub, progress: ProgressCallback) -> Evaluation:
    evaluation = evaluate(run.folder, suite, hub=hub, progress=progress)
    save_evaluation(evaluation, run.folder)
    return evaluation


def _push_run(run: Run, config: Config, hub: Hub) -> PushResult:
    logger.info("Saved in %s. Verifying it before the push.", run.folder)
    if run.evaluation and run.evaluation.missed_thresholds:
        raise CodetokError(
            f"Not pushed: an evaluation threshold was missed. See {run.folder / 'report.html'}. To "
            "push anyway, run `codetok push`."
        )
    return push(run.folder, config.output.hub_repo_id, private=config.output.hub_private, hub=hub)
