"""Run each job on Mistral's vocabulary, which is character-level BPE with byte fallback."""

import json
import re

import pytest

from codetok import (
    FimEncoder,
    PackedDataset,
    adapt_model,
    extend_tokenizer,
    load_tokenizer,
    prune_tokenizer,
    verify,
)
from codetok.encoding.encoder import encode_flat
from codetok.tokenizer.audit import find_unreachable_tokens
from codetok.tokenizer.probes import build_general_probes, flatten_probes
from tests.support.chats import load_hf_tokenizer
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.derived import count_tokens
from tests.support.environment import require_library, require_public_file
from tests.support.models import compute_logits, load_hf_model, save_random_model
from tests.support.sentencepiece_models import (
    create_kernel_encoder,
    get_mistral_path,
    load_mistral,
    load_sentencepiece,
    write_mistral_directory,
)
from tests.support.shards import run_pack

PROBES = [text for text in flatten_probes(build_general_probes()) if "<" not in text]


@pytest.fixture(scope="module")
def extended(configure, tmp_path_factory):
    texts = [*read_stdlib_documents(), *(f"mood_{n} = '🫠 {n}'\n" * 9 for n in range(50))]
    path = write_jsonl(tmp_path_factory.mktemp("moods") / "code.jsonl", texts)
    return extend_tokenizer(load_mistral(), 3000, configure({"path": str(path)}), fim=True).folder


@pytest.fixture(scope="module")
def pruned(configure):
    return prune_tokenizer(load_mistral(), 12_000, configure()).folder


@pytest.mark.slow
def test_extend_preserves_ids_and_vocabulary_conventions(extended, unseen):
    old, new = load_mistral(), load_tokenizer(extended)
    assert new.vocab_size == 35_000
    assert new.vocab.items() >= old.vocab.items()
    assert find_unreachable_tokens(new) == find_unreachable_tokens(old)
    new_tokens = [token for token, id_ in new.ordinary_tokens.items() if id_ >= 32_000]
    assert {"🫠", "\n"} <= set(new_tokens)
    assert [token for token in new_tokens if re.search(r"\d|[^▁]▁|<0x", token)] == []
    assert count_tokens(new, unseen) < 0.88 * count_tokens(old, unseen)


@pytest.mark.slow
def test_prune_preserves_compression_and_round_trip(pruned, unseen):
    new = load_tokenizer(pruned)
    assert new.vocab_size == 12_000
    assert find_unreachable_tokens(new) == []
    assert count_tokens(new, unseen) < 1.06 * count_tokens(load_mistral(), unseen)
    texts = [text for text in PROBES if "▁" not in text]
    assert list(map(new.decode, new.encode_batch(texts))) == texts


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["extended", "pruned"])
def test_derived_tokenizer_has_same_ids_in_every_runtime(fixture_name, unseen, request):
    directory = request.getfixturevalue(fixture_name)
    texts = [*unseen, *PROBES, "mood = '🫠'\n\n"]
    expected = load_sentencepiece(directory / "tokenizer.model").encode(texts)
    assert load_tokenizer(directory).encode_batch(texts) == expected
    assert encode_flat(create_kernel_encoder(directory), texts).tolist() == expected
    hf_tokenizer = load_hf_tokenizer(directory)
    assert hf_tokenizer(texts, add_special_tokens=False).input_ids == expected
    assert verify(directory, require=["transformers"], long_runs=False).passed


def test_extend_removes_stale_sentencepiece_model(configure, trained, tmp_path):
    out = extend_tokenizer(load_mistral(), special=["<x>"], out=tmp_path / "out").folder
    assert load_sentencepiece(out / "tokenizer.model").piece_to_id("<x>") == 32_000
    extend_tokenizer(trained(), special=["<x>"], out=out)
    assert not (out / "tokenizer.model").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["extended", "pruned"])
def test_adapt_preserves_llama_logits(fixture_name, tmp_path, request):
    torch = require_library("torch")
    directory = request.getfixturevalue(fixture_name)
    base = write_mistral_directory(tmp_path / "base")
    model = save_random_model(base, tmp_path / "model", bos_token_id=1, eos_token_id=2)
    adapt_model(model, directory, tmp_path / "out")
    old, new = load_mistral(), load_tokenizer(tmp_path / "out")
    assert load_sentencepiece(tmp_path / "out/tokenizer.model").vocab_size() == new.vocab_size
    kept = [token for token in old.vocab if token in new.vocab]
    tokens = ["<s>", "▁def", "▁add", "(", "a", "):", "<0x0A>", "▁▁▁", "▁return", "▁a"]

    def compute_kept_logits(path, vocab):
        all_logits = compute_logits(load_hf_model(path), [vocab[token] for token in tokens])
        return all_logits[:, [vocab[token] for token in kept]]

    assert torch.allclose(
        compute_kept_logits(tmp_path / "out", new.vocab),
        compute_kept_logits(model, old.vocab),
        atol=1e-5,
    )


def test_fim_parts_get_no_prefix_space(extended):
    tokenizer = load_tokenizer(extended)
    ids = FimEncoder(extended).encode_parts("def f(", "a", "):")
    decoded_bytes = b"".join(tokenizer.token_bytes[id_] for id_ in ids)
    assert decoded_bytes == b"<s><|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>a</s>"


@pytest.mark.parametrize("fim_rate", [0, 1])
def test_shards_contain_each_document_once(fim_rate, extended, tmp_path):
    texts = [text[:150] for text in read_stdlib_documents(30)] + ["  indented\n", "é🫠🧌 = 1"]
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", texts)), "holdout": 0, "clean": False}
    run_pack(extended, tmp_path / "out", source, fim_rate=fim_rate, spm_rate=0)
    token_bytes = load_tokenizer(extended).token_bytes
    rows = PackedDataset(tmp_path / "out")
    decoded_text = b"".join(token_bytes[id_] for row in rows for id_ in row["input_ids"]).decode()
    if fim_rate:
        layout = r"<s><\|fim_prefix\|>(.*?)<\|fim_suffix\|>(.*?)<\|fim_middle\|>(.*?)</s>"
        actual = [a + c + b for a, b, c in re.findall(layout, decoded_text, re.DOTALL)]
    else:  # A non-FIM document gets the same prefix space as at inference.
        actual = re.findall("<s> (.*?)</s>", decoded_text, re.DOTALL)
    assert sorted(actual) == sorted(texts)


@pytest.mark.slow
def test_eval_reports_vocabulary_audit_and_split_keywords(cli, corpus, tmp_path):
    run = cli(
        "eval", get_mistral_path("v1"), "--offline", "--data", corpus, "--out", "out", "--json"
    )
    result = json.loads(run.out)
    assert result["vocabulary"][0]["missing_bytes"] == 0
    assert result["vocabulary"][0]["unreachable"]["count"] == len(
        find_unreachable_tokens(load_mistral())
    )
    processor = load_sentencepiece(get_mistral_path("v1"))
    split_keywords = result["probes"][0]["split_keywords_after_space"]
    assert "nonlocal" in split_keywords
    assert all(processor.piece_to_id(f"▁{word}") == processor.unk_id() for word in split_keywords)


def test_viz_ids_match_sentencepiece(cli):
    run = cli("viz", "--tokenizer", get_mistral_path("v1"), "--text", "def f(): 🫠", "--json")
    assert run.status == 0
    assert str(load_sentencepiece(get_mistral_path("v1")).encode("def f(): 🫠")) in json.dumps(
        json.loads(run.out)
    )


@pytest.mark.slow
def test_verify_passes_on_llama_cpp_sentencepiece_vocabulary(llama):
    result = verify(require_public_file("gguf/ggml-vocab-llama-spm.gguf"), long_runs=False)
    assert result.passed, result.failures
