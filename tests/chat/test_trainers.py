"""Run one step of TRL's trainers on prepared files, with PyTorch and a tiny random model."""

import math

import pytest
from datasets import Dataset, load_dataset

import codetok
from codetok import encode_examples
from tests.support.chats import load_hf_tokenizer, make_chat_row
from tests.support.environment import SMOLLM2, require_hub_tokenizer, require_library
from tests.support.models import build_tiny_llama, parse_printed_settings
from tests.support.real_templates import CHATS, PAIRS

pytestmark = pytest.mark.slow

SHAREGPT = {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}
TRANSCRIPTS = {side: f"\n\nHuman: Q\n\nAssistant: {side}" for side in ("chosen", "rejected")}
TEMPLATE_KWARGS = {"chat_template_kwargs": {"enable_thinking": False}}
LONG_CHAT = make_chat_row("Q " * 1100, "A")  # TRL truncates at 1,024 tokens by default.


@pytest.fixture(params=["jsonl", "parquet"])
def train_one_step(request, cli, write_dataset, tokenizer, tmp_path):
    """Return a function that prepares rows, runs the printed settings and returns the trainer."""
    trl = require_library("trl")

    def run_step(rows, selected_tokenizer=tokenizer):
        flags = (
            "--out",
            f"prepared.{request.param}",
            "--tokenizer",
            selected_tokenizer.directory,
            "--offline",
        )
        result = cli("prepare", write_dataset(*rows), *flags)
        assert result.status == 0, result.err
        test_options = {
            "max_steps": 1,
            "per_device_train_batch_size": len(rows),
            "output_dir": "run",
        }
        test_options |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
        model, reference_model = (
            build_tiny_llama(selected_tokenizer.vocab_size),
            build_tiny_llama(selected_tokenizer.vocab_size),
        )
        initial_weights = model.lm_head.weight.detach().clone()
        namespace = {
            "codetok": codetok,
            "model": model,
            "tokenizer": load_hf_tokenizer(selected_tokenizer.directory),
            "Dataset": Dataset,
            "load_dataset": lambda *a, **k: load_dataset(*a, cache_dir=tmp_path / "cache", **k),
            "SFTConfig": lambda **k: trl.SFTConfig(**test_options, **k),
            "DPOConfig": lambda **k: trl.DPOConfig(**test_options, **k),
            "SFTTrainer": trl.SFTTrainer,
            "DPOTrainer": lambda *a, **k: trl.DPOTrainer(*a, ref_model=reference_model, **k),
        }
        exec("\n".join(parse_printed_settings(result.out)), namespace)
        assert 0 < namespace["trainer"].train().training_loss < math.inf
        assert not model.lm_head.weight.equal(initial_weights)
        return namespace["trainer"]

    return run_step


def collate_dataset(trainer):
    return [trainer.data_collator([row]) for row in trainer.train_dataset]


def test_sft_trainer_ids_and_labels_match_encode_examples(train_one_step, tokenizer):
    rows = [SHAREGPT, CHATS["calls in turn"], CHATS["reasoning"] | TEMPLATE_KWARGS, LONG_CHAT]
    examples = encode_examples(rows, tokenizer, max_length=None)
    for row, example in zip(collate_dataset(train_one_step(rows)), examples, strict=True):
        assert row["input_ids"][0].tolist() == example["input_ids"].tolist()
        assert row["labels"][0].tolist() == example["labels"].tolist()


def test_sft_loss_covers_only_the_completion(train_one_step, tokenizer):
    [row] = collate_dataset(train_one_step([{"prompt": "A question?", "completion": "An answer."}]))
    labels = row["labels"][row["labels"] >= 0].tolist()
    assert tokenizer.decode(labels).strip() == "An answer.<|im_end|>"


def test_sft_loss_covers_only_replies_without_generation_tags(train_one_step):
    smollm2 = require_hub_tokenizer(SMOLLM2)
    [row] = collate_dataset(train_one_step([make_chat_row("Q", "One.", "R", "Two.")], smollm2))
    labels = row["labels"][row["labels"] >= 0].tolist()
    assert smollm2.decode(labels) == "One.<|im_end|>Two.<|im_end|>"


def test_dpo_trainer_ids_match_encode_examples(train_one_step, tokenizer):
    rows = [TRANSCRIPTS, PAIRS["call"], PAIRS["one side reasons"] | TEMPLATE_KWARGS]
    examples = encode_examples(rows, tokenizer, template="chatml", max_length=None)
    for row, example in zip(train_one_step(rows).train_dataset, examples, strict=True):
        for side in ("chosen", "rejected"):
            assert row["prompt_ids"] + row[f"{side}_ids"] == example[f"{side}_input_ids"].tolist()
