"""End-to-end tests from a tokenizer to llama.cpp, for a real model and one trained from scratch."""

import json
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from codetok import (
    Hub,
    PackedDataset,
    adapt_model,
    export,
    extend_tokenizer,
    load_tokenizer,
    prune_tokenizer,
    verify,
)
from tests.support.corpora import make_tree
from tests.support.environment import ROOT, SMOLLM2, require_hub_tokenizer
from tests.support.models import compute_logits, generate_greedy, load_hf_model, start_llama_server

pytestmark = pytest.mark.slow

OFFLINE = Hub(offline=True)


@pytest.fixture(scope="module")
def smollm2(torch):
    require_hub_tokenizer(SMOLLM2)
    hf_hub_download(SMOLLM2, "generation_config.json")
    return Path(hf_hub_download(SMOLLM2, "model.safetensors")).parent


@pytest.fixture(scope="module")
def original(smollm2):
    return load_hf_model(smollm2)


def compute_total_bits(model, tokenizer, texts):
    nats = 0
    for ids in tokenizer.encode_batch(texts):
        log_probabilities = compute_logits(model, [0, *ids[:-1]]).log_softmax(-1)
        nats -= log_probabilities[range(len(ids)), ids].sum().item()
    return nats / math.log(2)


def test_extended_smollm2_keeps_logits_and_runs_in_llama_cpp(
    smollm2, original, configure, unseen, tmp_path, no_runtimes, torch
):
    extended = extend_tokenizer(smollm2, 2000, configure(), fim=True).folder
    result = adapt_model(SMOLLM2, extended, tmp_path / "model", hub=OFFLINE)
    assert (result.rows_kept, result.rows_made, result.rows_dropped) == (49152, 2000, 0)
    assert result.verification.passed and result.rows_without_parts > 0
    old, new, model = *map(load_tokenizer, (smollm2, extended)), load_hf_model(result.folder)
    ids = old.encode(unseen[0][:300])
    logits = compute_logits(model, ids)
    assert logits.isfinite().all()
    torch.testing.assert_close(logits[:, :49152], compute_logits(original, ids))

    texts = [text[len(text) // 2 :][:600] for text in unseen[:12]]
    assert new.encode_batch(texts) != old.encode_batch(texts)
    assert compute_total_bits(model, new, texts) < 1.08 * compute_total_bits(original, old, texts)

    prompt = 'def read_lines(filename):\n    """Return the lines of a file."""\n'
    with start_llama_server(export(result.folder, "gguf", tmp_path, with_weights=True)[0]) as post:
        response = post(
            "/completion", prompt=prompt, n_predict=24, temperature=0, return_tokens=True
        )
    assert response["tokens"] == generate_greedy(model, new.encode(prompt), 24)


def test_pruned_smollm2_keeps_logits_of_kept_tokens(
    smollm2, original, configure, unseen, tmp_path, no_runtimes, torch
):
    pruned = prune_tokenizer(smollm2, 16000, configure()).folder
    result = adapt_model(smollm2, pruned, tmp_path / "model")
    assert (result.rows_kept, result.rows_made, result.rows_dropped) == (16000, 0, 33152)
    old_to_new = json.loads((pruned / "id_map.json").read_text())["old_to_new"]
    kept_ids = [old for old, new in enumerate(old_to_new) if new is not None]
    ids = load_tokenizer(pruned).encode(unseen[0][:300])
    torch.testing.assert_close(
        compute_logits(load_hf_model(result.folder), ids),
        compute_logits(original, [kept_ids[id_] for id_ in ids])[:, kept_ids],
    )


def test_train_pack_pretrain_export_and_infill(
    short_documents, cli, tmp_path, monkeypatch, capsys, torch
):
    # llama-server gives every repository this name, and calls the file with the cursor `filename`.
    files = {f"f{n}.py": text[:150] for n, text in enumerate(short_documents)}
    corpus = ("--data", make_tree(tmp_path / "myproject", files), "--set", "dataset.holdout=0.1")
    for command in (
        ("train", "--set", "training.vocab_size=600", "--set", "output.output_dir=tok"),
        ("pack", "tok", "--out", "shards", "--seq-len", 512, "--repository"),
    ):
        assert (run := cli(*command, *corpus, "--offline")).status == 0, run.err
    command = "pretrain.py shards tok --out model --bytes 2e5 --batch-size 2"
    monkeypatch.setattr("sys.argv", command.split())
    runpy.run_path(str(ROOT / "examples/pretrain.py"), run_name="__main__")
    reported_bits_per_byte = float(
        re.search(r"bits per byte\D*(\d+\.\d+)", capsys.readouterr().out)[1]
    )

    command = "pretrain.py shards tok --out quick --bytes 1e3 --batch-size 1 --validation-bytes 4e3"
    monkeypatch.setattr("sys.argv", command.split())
    runpy.run_path(str(ROOT / "examples/pretrain.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"\d[^\d\n]+4,000 bytes", output)
    assert re.search(r"\b[45],\d{3}[^\d\n]+\d\d,\d{3} bytes", output)

    tokenizer, model = load_tokenizer(tmp_path / "tok"), load_hf_model(tmp_path / "model")
    nats = byte_count = 0
    validation_rows = (
        row["input_ids"].tolist() for row in PackedDataset("shards", split="validation")
    )
    texts = tokenizer.decode([id_ for row in validation_rows for id_ in row]).replace("<|pad|>", "")
    for ids in tokenizer.encode_batch(texts.split("<|endoftext|>")[:-1]):
        ids.append(0)
        tensor = torch.tensor([ids])
        nats += model(tensor, labels=tensor).loss.item() * (len(ids) - 1)
        byte_count += sum(len(tokenizer.token_bytes[id_]) for id_ in ids[1:] if id_ > 9)
    assert (
        reported_bits_per_byte == pytest.approx(nats / math.log(2) / byte_count, abs=1e-3)
        and reported_bits_per_byte < 4.5
    )

    gguf_arguments = ("--format", "gguf", "--with-weights", "--out", "model/", "--offline")
    assert cli("export", "model", *gguf_arguments).status == 0
    result = verify(tmp_path / "model", require=["transformers", "llama.cpp"], long_runs=False)
    assert result.passed, result.failures
    assert result.warnings == []

    # Build the request from a training sequence: a complete file, then one in FIM format.
    layout = re.compile(
        "<\\|repo_name\\|>myproject\n<\\|file_sep\\|>(\\S+)\n([^|]+)<\\|file_sep\\|>(\\S+\n)"
        r"<\|fim_prefix\|>([^|]+)<\|fim_suffix\|>([^|]+)<\|fim_middle\|>"
    )
    rows = (row["input_ids"].tolist() for row in PackedDataset("shards"))
    row, match = next(
        (r, candidate) for r in rows if (candidate := layout.match(tokenizer.decode(r)))
    )
    name, text, fim_file_name, prefix, suffix = match.groups()
    start, end = (row.index(tokenizer.vocab[f"<|fim_{part}|>"]) for part in ("prefix", "middle"))
    expected = row[: start - len(tokenizer.encode(fim_file_name))]
    expected += tokenizer.encode("filename\n") + row[start : end + 1]
    request = {"input_prefix": prefix, "input_suffix": suffix, "temperature": 0, "n_predict": 6}
    request |= {"input_extra": [{"filename": name, "text": text}], "return_tokens": True}
    # The server keeps the repository context only if the context length exceeds the batch size.
    options = ("--slot-save-path", tmp_path, "-c", 512, "-b", 320)
    with start_llama_server(tmp_path / "model/model.gguf", *options) as post:
        response = post("/infill", **request)
        post("/slots/0?action=save", filename="slot")
    # A saved slot contains a magic number, a version, a count, and then the evaluated ids.
    prompt_ids = np.fromfile(tmp_path / "slot", "<i4", response["tokens_evaluated"], offset=12)
    assert prompt_ids.tolist() == expected
    assert response["tokens"] == generate_greedy(model, expected, 6)
