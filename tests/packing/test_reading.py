"""Read each shard format with its target library, and with `PackedDataset`."""

import hashlib
import json
import pickle
import re
from collections import Counter

import numpy as np
import pytest

from codetok import InputError, PackedDataset, load_tokenizer
from tests.support.corpora import write_jsonl
from tests.support.environment import GPT2, OLMO2, require_hub_tokenizer, require_library
from tests.support.shards import read_sequences, run_pack


@pytest.fixture(scope="module")
def pack_shards(base_tokenizer, short_documents, tmp_path_factory):
    """Return a function that packs the same documents in `format` and returns the directory."""
    root = tmp_path_factory.mktemp("shards")
    source = {"path": str(write_jsonl(root / "a.jsonl", short_documents[:60])), "holdout": 0.2}

    def pack_format(format="npy", tokenizer=base_tokenizer, **options):
        output_directory = root / f"{format}-{tokenizer.vocab_size}"
        run_pack(tokenizer, output_directory, source, format=format, shard_bytes=30_000, **options)
        return output_directory

    return pack_format


def compute_expected_labels(sequences, tokenizer):
    """Return the expected labels: padding and each example's first id are loss-masked."""
    eos, pad = tokenizer.vocab["<|endoftext|>"], tokenizer.vocab["<|pad|>"]
    previous_ids = np.pad(sequences[:, :-1], [(0, 0), (1, 0)], constant_values=eos)
    return np.where((sequences == pad) | (previous_ids == eos), -100, sequences)


@pytest.mark.slow
@pytest.mark.parametrize("has_large_vocab", [False, True])
def test_megatron_indexed_dataset_reads_sequences(pack_shards, has_large_vocab):
    require_library("megatron")
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    options = {"tokenizer": require_hub_tokenizer(OLMO2)} if has_large_vocab else {}
    files = sorted(pack_shards("megatron", **options).glob("train-*.bin"))
    datasets = [IndexedDataset(str(file.with_suffix(""))) for file in files]
    sequences, expected = (
        np.stack([dataset[i] for dataset in datasets for i in range(len(dataset))]),
        read_sequences(pack_shards(**options)),
    )
    assert len(datasets) > 1 and sequences.dtype == (np.int32 if has_large_vocab else np.uint16)
    assert np.array_equal(sequences, expected) and (sequences.max() > 65_535) == has_large_vocab
    assert datasets[0].document_indices.tolist() == list(range(len(datasets[0]) + 1))


def test_load_dataset_reads_parquet_splits(pack_shards, base_tokenizer, tmp_path):
    from datasets import load_dataset

    dataset_dict = load_dataset("parquet", data_dir=str(pack_shards("parquet")), cache_dir=tmp_path)
    for split in ("train", "validation"):
        sequences, columns = (
            read_sequences(pack_shards(), split).astype(int),
            dataset_dict[split].to_dict(),
        )
        is_text = sequences != base_tokenizer.vocab["<|pad|>"]
        assert columns["input_ids"] == sequences.tolist()
        assert columns["attention_mask"] == is_text.astype(int).tolist()
        assert columns["labels"] == compute_expected_labels(sequences, base_tokenizer).tolist()
    with pytest.raises(InputError, match="load_dataset"):
        PackedDataset(pack_shards("parquet"))


def test_index_records_shard_sequence_counts_and_checksums(pack_shards, base_tokenizer):
    index = json.loads((pack_shards() / "index.json").read_text())
    assert (index["format_version"], index["tokenizer"]["sha256"]) == (1, base_tokenizer.sha256)
    for shard in index["shards"]:
        (name, digest), _ = shard["files"].items()
        assert hashlib.sha256((pack_shards() / name).read_bytes()).hexdigest() == digest
        assert len(np.load(pack_shards() / name)) == shard["rows"]
    sizes = PackedDataset(pack_shards()).token_bytes
    for split in ("train", "validation"):
        assert (
            sizes[read_sequences(pack_shards(), split)].sum() == index["sources"][0][split]["bytes"]
        )


@pytest.mark.parametrize("format", ["npy", "megatron"])
def test_packed_dataset_supports_random_access_and_masks_padding(
    pack_shards, base_tokenizer, format
):
    dataset, sequences = (
        PackedDataset(pack_shards(format), base_tokenizer),
        read_sequences(pack_shards()).astype(int),
    )
    assert [item["input_ids"].tolist() for item in dataset] == sequences.tolist()
    labels = compute_expected_labels(sequences, base_tokenizer)
    assert [
        dataset[index]["labels"].tolist() for index in range(-len(sequences), 0)
    ] == labels.tolist()
    assert len(pickle.dumps(dataset)) < sequences.size


def test_document_eos_keeps_its_label_when_eos_is_padding(tmp_path):
    gpt2, path = require_hub_tokenizer(GPT2), write_jsonl(tmp_path / "a.jsonl", ["a b", "c"])
    run_pack(gpt2, tmp_path / "out", {"path": str(path), "holdout": 0}, fim_rate=0)
    [item] = PackedDataset(tmp_path / "out")
    assert (
        gpt2.decode(item["labels"][item["labels"] >= 0].tolist()) == " b<|endoftext|><|endoftext|>"
    )
    assert len(PackedDataset(tmp_path / "out", split="validation")) == 0


@pytest.mark.parametrize("world_size", [1, 2, 7])
def test_ranks_partition_sequences_in_seeded_order(pack_shards, world_size):
    def read_partitions(seed):
        datasets = (
            PackedDataset(pack_shards(), rank=rank, world_size=world_size, seed=seed)
            for rank in range(world_size)
        )
        return [[tuple(item["input_ids"]) for item in dataset] for dataset in datasets]

    sequences, partitions = (
        Counter(map(tuple, read_sequences(pack_shards()).tolist())),
        read_partitions(1),
    )
    combined = Counter(sequence for partition in partitions for sequence in partition)
    assert len(set(map(len, partitions))) == 1
    assert sequences <= combined and combined.total() - sequences.total() < world_size
    assert read_partitions(1) == partitions != read_partitions(2)


@pytest.mark.slow
def test_multi_worker_data_loader_yields_every_sequence(pack_shards):
    torch = require_library("torch")
    loader = torch.utils.data.DataLoader(PackedDataset(pack_shards()), 16, num_workers=2)
    batches = torch.cat([batch["input_ids"] for batch in loader])
    assert (batches.dtype, batches.tolist()) == (
        torch.int64,
        read_sequences(pack_shards()).tolist(),
    )


def test_packed_dataset_rejects_different_tokenizer(pack_shards, base_tokenizer, trained):
    from transformers import AutoTokenizer

    assert len(
        PackedDataset(pack_shards(), AutoTokenizer.from_pretrained(base_tokenizer.directory))
    )
    other_tokenizer = load_tokenizer(trained("llama3"))
    with pytest.raises(InputError, match=re.escape(other_tokenizer.name)):
        PackedDataset(pack_shards(), other_tokenizer)


def test_packed_dataset_rejects_corrupt_or_incomplete_directory(
    base_tokenizer, corpus_file, tmp_path
):
    with pytest.raises(InputError, match=r"index\.json.*codetok pack"):
        PackedDataset(tmp_path)
    run_pack(base_tokenizer, tmp_path, {"path": str(corpus_file), "max_samples": 9})
    index, shard = tmp_path / "index.json", tmp_path / "train-00000.npy"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert len(PackedDataset(tmp_path))
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(InputError, match=r"train-00000\.npy"):
        PackedDataset(tmp_path)
    index.write_text('{"format_version": 2}')
    with pytest.raises(InputError, match=r"version\W+2\b"):
        PackedDataset(tmp_path)
