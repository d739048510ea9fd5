"""End-to-end training runs on small corpora."""

import pyarrow.parquet as pq

from codetok import Config, train_tokenizer


def build_config(path, directory, dataset=None, **training):
    return {
        "dataset": {"path": str(path), **(dataset or {})},
        "training": {"vocab_size": 1500, **training},
        "output": {"output_dir": str(directory)},
    }


def run_training(path, directory, dataset=None, progress=lambda update: None, **training):
    return train_tokenizer(
        Config(**build_config(path, directory, dataset, **training)), progress=progress
    )


def train_to_directory(*arguments, **training):
    """Call `run_training`, and return the directory that contains the tokenizer."""
    return run_training(*arguments, **training).folder


def read_results(directory):
    """Return the outputs that must not depend on execution settings such as the worker count."""
    files = [(directory / name).read_bytes() for name in ("tokenizer.json", "heldout.jsonl")]
    return (*files, pq.read_table(directory / "counts.parquet").to_pydict())


def assert_same_results(actual_run, expected_run):
    assert read_results(actual_run.folder) == read_results(expected_run.folder)
