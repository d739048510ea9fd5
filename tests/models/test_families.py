"""Real vocabularies of the major model families, checked against llama.cpp."""

import gguf
import pytest
from tokenizers import processors

from codetok import adapt_model, export, extend_tokenizer, load_tokenizer, verify
from codetok.common.pretokenizers import QWEN2
from codetok.tokenizer.files.ranks import TiktokenEncoding, convert_tiktoken_encoding
from codetok.tokenizer.files.tiktoken import parse_ranks
from codetok.verification.adapters import run_llama_tokenize
from tests.support.directories import copy_with_edits
from tests.support.environment import require_package_file
from tests.support.models import (
    change_json,
    generate_greedy,
    load_hf_model,
    save_random_model,
    start_llama_server,
)

pytestmark = pytest.mark.slow

QWEN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>")


@pytest.fixture(scope="module")
def qwen(trained, tmp_path_factory):
    """Qwen's real ranks, saved with the settings of Qwen3."""
    path = require_package_file("dashscope", "resources/qwen.tiktoken")
    ranks = parse_ranks(path.read_text(), path)
    special = {token: id_ for id_, token in enumerate(QWEN_TOKENS, len(ranks))}
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer = convert_tiktoken_encoding(
        "qwen", TiktokenEncoding(ranks, QWEN2.pattern, special, named)
    )
    root = tmp_path_factory.mktemp("qwen")
    backend = tokenizer.create_backend()
    backend.model.ignore_merges = False
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    directory = copy_with_edits(trained(), root / "bare")
    (directory / "tokenizer_config.json").write_text("{}")
    change_json(directory / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", **named)
    backend.save(str(directory / "tokenizer.json"))
    return copy_with_edits(directory, root / "qwen3", {"normalizer": {"type": "NFC"}})


def matches_llama_cpp_ids(tokenizer, file, llama, texts):
    text = "\n".join(text for text in texts if "</s>" not in text)
    assert len(text) > 100_000
    return run_llama_tokenize(llama, file, text) == tokenizer.encode(text, parse_special=True)


def test_qwen3_generates_as_in_transformers_after_extend_adapt_and_export(
    qwen, configure, unseen, llama, cli, tmp_path, torch
):
    ids = {"bos_token_id": 151643, "eos_token_id": 151645}
    dimensions = {"vocab_size": 151936, "head_dim": 32, "tie_word_embeddings": True}
    model = save_random_model(qwen, tmp_path / "model", "qwen3", "bfloat16", **ids, **dimensions)
    change_json(model / "config.json", rope_scaling=None, max_window_layers=28)
    extended = extend_tokenizer(model, 400, configure()).folder
    adapted = adapt_model(model, extended, tmp_path / "adapted", pad_to_multiple_of=64)
    result = adapted.verification
    assert result.verdict == "OK" and any("llama.cpp" in entry for entry in result.compared)
    assert {"promoted-tokens", "rare-other-ids"} <= {
        diagnostic.code for diagnostic in result.warnings
    }
    assert "wrong-splitter" not in {diagnostic.code for diagnostic in result.faults}

    run = cli("export", adapted.folder, "--format", "gguf", "--with-weights", "--out", "q.gguf")
    assert run.status == 0 and "[rare-other-ids]" in run.err and "'</s>'" in run.err
    tokenizer = load_tokenizer(adapted.folder)
    assert matches_llama_cpp_ids(tokenizer, tmp_path / "q.gguf", llama, unseen)
    prompt = next(t[:400] for t in unseen if max(tokenizer.encode(t[:400])) >= adapted.new_ids[0])
    # The server rejects a completion that is not valid UTF-8, which a random model can generate.
    banned_ids = [id_ for id_, token in enumerate(tokenizer.token_bytes) if not token.isascii()]
    options = {
        "temperature": 0,
        "return_tokens": True,
        "logit_bias": [[i, False] for i in banned_ids],
    }
    with start_llama_server(tmp_path / "q.gguf") as post:
        response = post("/completion", prompt=prompt, n_predict=8, **options)
    reference = load_hf_model(adapted.folder)
    assert response["tokens"] == generate_greedy(
        reference, tokenizer.encode(prompt), 8, suppress_tokens=banned_ids
    )


@pytest.mark.parametrize(
    ("package", "name", "pre"),
    [
        ("mistral_common", "data/tekken_240718.json", "tekken"),
        ("llama_models", "llama4/tokenizer.model", "gpt-4o"),
    ],
)
def test_real_vocabulary_exports_with_its_family_pretokenizer_name(
    package, name, pre, unseen, llama, tmp_path, caplog
):
    tokenizer = load_tokenizer(require_package_file(package, name))
    [file] = export(tokenizer, "gguf", tmp_path)
    assert any(record.levelname == "WARNING" and pre in record.args for record in caplog.records)
    assert matches_llama_cpp_ids(tokenizer, file, llama, unseen)


def test_deepseek_pretokenizer_exports_as_deepseek_v3(trained, unseen, llama, tmp_path):
    [file] = export(trained("deepseek"), "gguf", tmp_path)
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == "deepseek-v3"
    without_tildes = [text.replace("~", "") for text in unseen]
    assert matches_llama_cpp_ids(load_tokenizer(trained("deepseek")), file, llama, without_tildes)
    assert verify(trained("deepseek"), against=file, long_runs=False).passed


def test_llama_4_ranks_match_reference_tokenizer(unseen):
    path = require_package_file("llama_models", "llama4/tokenizer.model")
    from llama_models.llama4.tokenizer import Tokenizer

    tokenizer, reference = load_tokenizer(path), Tokenizer(path)
    assert tokenizer.special_tokens == reference.special_tokens
    assert tokenizer.encode(unseen[0]) == reference.encode(unseen[0], bos=False, eos=False)
