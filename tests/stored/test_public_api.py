"""Backward compatibility of the API names and CLI flags that released manuals document."""

import inspect

import pytest
import typer

import codetok
from codetok.cli import build_app

# Each public name, with the arguments, fields and methods that the manual shows for it.
NAMES = {
    "load_config": "path overrides data out",
    "train_tokenizer": "config run_eval hub progress",
    "sweep_tokenizers": "config sizes splitters mixtures width depth",
    "extend_tokenizer": "tokenizer add config fim special pad_token chat_template out",
    "prune_tokenizer": "tokenizer to config out",
    "load_tokenizer": "tokenizer hub",
    "Encoder": "workers encode encode_batch decode decode_batch is_fast",
    "evaluate": "tokenizer suite data baselines",
    "Evaluation": "missed_thresholds verdict compression",
    "pack": "tokenizer out config seq_len fim_rate spm_rate spm_layout repository format seed",
    "PackedDataset": "folder tokenizer split rank world_size seed token_bytes",
    "documents": "config split",
    "FimEncoder": "fim_rate spm_rate spm_layout seed encode encode_parts encode_repository",
    "verify": "tokenizer against data require",
    "Verification": "passed",
    "export": "tokenizer format out with_weights",
    "push": "tokenizer repo_id private force dry_run",
    "adapt_model": "model tokenizer out pad_to_multiple_of",
    "Run": "folder manifest",
    "Hub": "offline token",
}
OTHER_NAMES = """Adapted CodetokError Config Derived InputError LoadedTokenizer Packed Prepared
    PushResult Scan Source Sweep UnavailableError View batch_iterator collate encode_examples
    load_suite prepare read_examples save_evaluation scan visualise write_defaults"""
CHAT = "tokenizer template template-kwarg subset split data-dir revision max-samples column role"
FLAGS = {
    "train": "config data out set run-eval push hub-token",
    "sweep": "sizes splitters mixture width depth out",
    "extend": "add fim special pad-token chat-template data out",
    "prune": "to data out",
    "init": "",
    "eval": "suite data baseline out kind text-field max-samples max-bytes",
    "viz": "text file tokenizer compare html-out no-table high-contrast decode search",
    "verify": "against data require llama-tokenize",
    "pack": "out seq-len fim-rate spm-rate spm-layout repository format shard-bytes seed",
    "scan": f"{CHAT} budget max-length max-prompt-length",
    "prepare": f"{CHAT} out keep arguments max-length",
    "adapt": "out pad-to-multiple-of",
    "export": "format out with-weights",
    "push": "repo private dry-run force",
}


@pytest.mark.parametrize("name", [*NAMES, *OTHER_NAMES.split()])
def test_public_name_has_its_documented_parameters_and_attributes(name):
    value = getattr(codetok, name)
    assert value.__name__ == name
    if name in NAMES:
        assert set(NAMES[name].split()) <= {*inspect.signature(value).parameters, *dir(value)}


@pytest.mark.parametrize("name", FLAGS)
def test_command_has_its_documented_flags(name):
    command = typer.main.get_command(build_app()).commands[name]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert {f"--{flag}" for flag in f"{FLAGS[name]} offline".split()} <= flags
