"""Each trainer's data loader reads the shards with the settings that `pack` prints."""

import json
import os
import shlex
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from datasets import load_dataset

import codetok
from tests.support.chats import load_hf_tokenizer
from tests.support.corpora import write_jsonl
from tests.support.environment import require_library, skip_missing
from tests.support.models import build_tiny_llama, parse_printed_settings

pytestmark = pytest.mark.slow

SEQ_LEN = 1100  # TRL truncates at 1,024 by default.
EOS, PAD = 0, 7


@pytest.fixture
def pack(cli, base_tokenizer, short_documents, tmp_path):
    """Return a function that packs to `shards` (npy: `plain`) and returns the printed settings."""
    assert (base_tokenizer.vocab["<|endoftext|>"], base_tokenizer.vocab["<|pad|>"]) == (EOS, PAD)
    texts = [text[: 300 + 40 * n] for n, text in enumerate(short_documents[:30])]
    write_jsonl(tmp_path / "a.jsonl", [*texts, "".join(short_documents[30:34])])

    def pack_format(format, width=SEQ_LEN):
        command = ("pack", base_tokenizer.directory, "--data", "a.jsonl", "--offline")
        assert cli(*command, "--out", "plain", "--seq-len", width).status == 0
        result = cli(*command, "--out", "shards", "--seq-len", SEQ_LEN, "--format", format)
        assert result.status == 0, result.err
        return parse_printed_settings(result.out)

    return pack_format


def iter_expected_sequences():
    """Yield each sequence with the labels and positions implied by its control tokens."""
    for ids in np.load("plain/train-00000.npy").astype(int):
        starts = np.append(True, (ids[:-1] == EOS) | ((ids[1:] == PAD) & (ids[:-1] != PAD)))
        indices = np.arange(len(ids))
        positions = indices - np.maximum.accumulate(indices * starts)
        labels = np.where(starts | (ids == PAD), -100, ids)
        yield SimpleNamespace(
            ids=ids.tolist(), labels=labels.tolist(), positions=positions.tolist()
        )


@pytest.mark.parametrize("format", ["npy", "parquet"])
def test_trainer_and_trl_isolate_packed_examples(format, pack, base_tokenizer, tmp_path):
    torch, trl, transformers = map(require_library, ("torch", "trl", "transformers"))
    cpu_options = {"output_dir": "run", "use_cpu": True, "bf16": False, "report_to": []}
    namespace = {
        "codetok": codetok,
        "model": build_tiny_llama(base_tokenizer.vocab_size),
        "tokenizer": load_hf_tokenizer(base_tokenizer.directory),
        "load_dataset": lambda *args, **kwargs: load_dataset(
            *args, cache_dir=tmp_path / "cache", **kwargs
        ),
        "TrainingArguments": lambda **kwargs: transformers.TrainingArguments(
            **cpu_options, **kwargs
        ),
        "SFTConfig": lambda **kwargs: trl.SFTConfig(**cpu_options, **kwargs),
        "SFTTrainer": trl.SFTTrainer,
        "Trainer": transformers.Trainer,
        "default_data_collator": transformers.default_data_collator,
    }
    exec("\n".join(pack(format)), namespace)
    trainer = namespace["trainer"]
    sequences = list(iter_expected_sequences())
    batch = trainer.data_collator([trainer.train_dataset[index] for index in range(len(sequences))])
    assert batch["input_ids"].flatten().tolist() == [
        id_ for sequence in sequences for id_ in sequence.ids
    ]
    assert batch["labels"].flatten().tolist() == [
        label for sequence in sequences for label in sequence.labels
    ]

    def capture_hidden_states(sequence):
        outputs = []
        hook = trainer.model.model.norm.register_forward_hook(lambda *call: outputs.append(call[2]))
        trainer.current_gradient_accumulation_steps = 1
        trainer.training_step(trainer.model, trainer.data_collator([sequence]))
        hook.remove()
        return outputs[0][0].detach()

    index = next(index for index, sequence in enumerate(sequences) if sequence.ids.count(EOS) > 1)
    sequence, second_start = trainer.train_dataset[index], sequences[index].ids.index(EOS) + 1
    original_states = capture_hidden_states(sequence)
    sequence["input_ids"][second_start - 2] = 500
    modified_states = capture_hidden_states(sequence)
    assert not torch.allclose(
        original_states[second_start - 1], modified_states[second_start - 1], atol=1e-4
    )
    assert torch.allclose(original_states[second_start:], modified_states[second_start:], atol=1e-6)


def test_megatron_samples_are_complete_sequences_with_padding_masked(pack):
    require_library("megatron")
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    flags = shlex.split(subprocess.getoutput(f"echo {' '.join(pack('megatron'))}"))
    flag_values = dict(pairwise(flags))
    # NullTokenizer has only these values, and older versions do not accept them as arguments.
    tokenizer = SimpleNamespace(
        vocab_size=int(flag_values["--vocab-size"]),
        eod=int(flag_values["--null-tokenizer-eod-id"]),
        pad=int(flag_values["--null-tokenizer-pad-id"]),
        unique_identifiers={},
    )
    switches = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=int(flag_values["--seq-length"]),
        tokenizer=tokenizer,
        **{name: f"--{name.replace('_', '-')}" in flags for name in switches},
    )
    path = flag_values["--train-data-path"]
    indexed = IndexedDataset(path)
    dataset = GPTDataset(indexed, path, np.arange(len(indexed)), None, Split.train, config)
    sequences_by_ids = {
        tuple(0 if id_ == PAD else id_ for id_ in sequence.ids): sequence
        for sequence in iter_expected_sequences()
    }
    assert (
        len(dataset) == len(sequences_by_ids) - 1
    )  # The last sequence has no next id to use as a label.
    for sample in map(dataset.__getitem__, range(len(dataset))):
        sequence = sequences_by_ids[tuple(sample["tokens"].tolist())]
        labels = np.where(sample["loss_mask"], sample["labels"], -100)
        assert labels[:-1].tolist() == sequence.labels[1:]
        unpadded_length = SEQ_LEN - sequence.ids.count(PAD)
        assert (
            sample["position_ids"].tolist()[:unpadded_length]
            == sequence.positions[:unpadded_length]
        )


def test_datatrove_samples_are_complete_sequences_with_positions(pack):
    require_library("datatrove")
    from datatrove.utils.dataset import DatatroveFolderDataset

    settings = yaml.safe_load("\n".join(pack("nanotron", width=SEQ_LEN + 1)))
    dataset = DatatroveFolderDataset(
        settings["dataset_folder"],
        seq_len=settings["sequence_length"],
        token_size=settings["token_size_in_bytes"],
        return_positions=settings["return_positions"],
    )
    samples = [dataset[index] for index in range(len(dataset))]
    assert [sample["input_ids"].tolist() for sample in samples] == [
        sequence.ids for sequence in iter_expected_sequences()
    ]
    assert [sample["positions"].tolist() for sample in samples] == [
        sequence.positions for sequence in iter_expected_sequences()
    ]


OLMO_SCRIPT = """
import json
from glob import glob
from olmo_core.data import NumpyFSLDatasetConfig, TokenizerConfig
{}
dataset = config.build()
items = [dataset[index] for index in range(len(dataset))]
print(json.dumps(items, default=lambda tensor: tensor.tolist()))
"""


def test_olmo_core_samples_are_complete_sequences_with_loss_mask(pack):
    python = os.environ.get("CODETOK_OLMO_PYTHON") or skip_missing("OLMo-core")
    output = subprocess.check_output([python, "-c", OLMO_SCRIPT.format("\n".join(pack("olmo")))])
    for item, sequence in zip(
        json.loads(output.splitlines()[-1]), iter_expected_sequences(), strict=True
    ):
        assert item["input_ids"] == sequence.ids
        assert np.where(item["label_mask"], sequence.ids, -100).tolist() == sequence.labels
        starts = np.cumsum([0, *item["doc_lens"][:-1]]).tolist()
        assert {sequence.positions[start] for start in starts} == {0}
        assert len(starts) >= sequence.ids.count(EOS)
