"""Each tokenizer format, compared with its reference runtime."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from codetok import Hub, InputError, export, load_tokenizer
from codetok.common.pretokenizers import LLAMA3, PRETOKENIZERS, SUPERBPE
from codetok.encoding.encoder import encode_flat
from codetok.tokenizer.files.gguf import write_gguf
from codetok.tokenizer.files.tiktoken import format_ranks
from codetok.tokenizer.pretokenization import PRETOKENIZER_BY_LLAMA_CPP_NAME
from codetok.tokenizer.probes import build_general_probes, flatten_probes, sanitize_probe
from codetok.verification.adapters import run_llama_tokenize
from tests.support.corpora import read_stdlib_documents
from tests.support.directories import (
    build_byte_pair_merges,
    write_test_gguf,
    write_tokenizer_directory,
)
from tests.support.environment import (
    GPT2,
    SMOLLM2,
    require_hub_tokenizer,
    require_library,
    require_public_file,
    skip_missing,
)
from tests.support.pages import AWKWARD_TEXTS, build_boundary_sensitive_tokenizer
from tests.support.sentencepiece_models import create_kernel_encoder

GENERAL_PROBES = flatten_probes(build_general_probes())
TEXTS = [*GENERAL_PROBES, *AWKWARD_TEXTS, *read_stdlib_documents(3)]


def has_same_ids(first, second):
    return first.encode_batch(TEXTS, parse_special=True) == second.encode_batch(
        TEXTS, parse_special=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["starcoder", "deepseek-coder", "llama-spm"])
def test_llama_cpp_vocabularies_encode_to_expected_ids(name):
    path = require_public_file(f"gguf/ggml-vocab-{name}.gguf")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    assert len(texts) == 46
    assert load_tokenizer(path).encode_batch(texts) == expected
    assert encode_flat(create_kernel_encoder(path), texts).tolist() == expected


def test_load_rejects_gguf_with_unknown_pretokenizer(trained, tmp_path):
    unknown = write_test_gguf(trained(), tmp_path / "a.gguf", "falcon")
    with pytest.raises(InputError, match=r"'falcon'.*--against"):
        load_tokenizer(unknown)


@pytest.mark.slow
def test_each_llama_cpp_pretokenizer_name_splits_and_adds_bos_as_in_llama_cpp(tmp_path, llama):
    # No merge produces "qjz", so it is one token only for a name that ignores merges.
    directory = write_tokenizer_directory(
        tmp_path / "t", *build_byte_pair_merges(), "q|j", "j|z", "q|jz"
    )
    full_text, mismatches = "<|pad|>".join([*GENERAL_PROBES[:400], "qjz"]), []
    for pre in PRETOKENIZER_BY_LLAMA_CPP_NAME:
        # DeepSeek's CJK range contains some spaces, which llama.cpp excludes from it.
        text = (
            re.sub("[\u2028\u2029\u3000]", "", full_text) if pre == "deepseek-coder" else full_text
        )
        write_gguf(load_tokenizer(directory), pre, path := tmp_path / "t.gguf")
        if load_tokenizer(path).encode(text, parse_special=True) != run_llama_tokenize(
            llama, path, text
        ):
            mismatches.append(pre)
    assert mismatches == []
    for pre in ("llama-bpe", "tekken", "qwen2"):
        write_test_gguf(directory, path, pre, add_bos_token=None)
        output = subprocess.run([llama, "-m", path, "-p", "a", "--ids"], capture_output=True).stdout
        assert load_tokenizer(path).backend.encode("a").ids == json.loads(output)


def test_gguf_round_trip_preserves_tokenizer_without_reading_weights(trained, tmp_path):
    original = load_tokenizer(trained())
    path = write_test_gguf(original, tmp_path / "model.gguf", tensors=2000)
    os.truncate(path, 10**11)  # The file is sparse, and reading it would take minutes.
    for reloaded in (load_tokenizer(path), load_tokenizer(tmp_path)):
        for attribute in ("vocab", "merges", "special_tokens", "named_tokens", "templates"):
            assert getattr(reloaded, attribute) == getattr(original, attribute)
    assert has_same_ids(reloaded, original)


def test_corrupt_gguf_loads_or_raises_input_error(tmp_path):
    valid_content = write_test_gguf(
        write_tokenizer_directory(tmp_path / "t", "a|b"), tmp_path / "a.gguf"
    ).read_bytes()
    rng, rejected_count = random.Random(0), 0
    for _ in range(300):
        content = bytearray(
            valid_content[
                : rng.choice([len(valid_content)] * 4 + [rng.randrange(len(valid_content))])
            ]
            + b"0"
        )
        content[rng.randrange(len(content))] = rng.randrange(256)
        (tmp_path / "a.gguf").write_bytes(content)
        try:
            load_tokenizer(tmp_path / "a.gguf").encode("ab")
        except InputError as error:
            rejected_count += "a.gguf" in str(error)
    assert rejected_count > 100


@pytest.mark.slow
def test_tekken_matches_mistral_encoder():
    path = Path(require_library("mistral_common").__file__).with_name("data") / "tekken_240718.json"
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    reference, tokenizer = Tekkenizer.from_file(path), load_tokenizer(path)
    texts = [sanitize_probe(text) for text in TEXTS] + ["[INST]"]
    assert tokenizer.encode_batch(texts) == [reference.encode(text, False, False) for text in texts]
    assert tokenizer.backend.encode("a b").ids == reference.encode("a b", bos=True, eos=False)
    assert list(tokenizer.special_tokens) == [reference.id_to_piece(id_) for id_ in range(1000)]
    assert tokenizer.vocab_size == reference.n_words


@pytest.mark.slow
def test_gpt2_vocab_and_merges_match_its_tokenizer_json(tmp_path, caplog):
    gpt2 = require_hub_tokenizer(GPT2)
    for name in ("vocab.json", "merges.txt"):
        text = Hub().download_model_file(GPT2, name).read_text("utf-8")
        (tmp_path / name).write_bytes(("\ufeff" + text.replace("\n", "\r\n") + "\r\n").encode())
    legacy = load_tokenizer(tmp_path)
    assert (legacy.vocab, legacy.merges, legacy.special_tokens) == (
        gpt2.vocab,
        gpt2.merges,
        gpt2.special_tokens,
    )
    assert has_same_ids(legacy, gpt2)
    assert any(r.levelname == "WARNING" and "GPT-2" in r.message for r in caplog.records)


def write_vocab_and_merges(tokenizer, directory, **settings):
    directory.mkdir()
    tokenizer.backend.model.save(str(directory))
    if settings:
        (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_tokenizer_class_selects_pretokenizer_for_vocab_and_merges(tokenizer_class, tmp_path):
    from transformers import AutoTokenizer

    directory = write_vocab_and_merges(
        build_boundary_sensitive_tokenizer(), tmp_path / "t", tokenizer_class=tokenizer_class
    )
    expected = AutoTokenizer.from_pretrained(directory)(GENERAL_PROBES, add_special_tokens=False)[
        "input_ids"
    ]
    assert load_tokenizer(directory / "merges.txt").encode_batch(GENERAL_PROBES) == expected


def test_load_rejects_vocab_and_merges_with_unknown_pretokenizer(trained, tmp_path):
    qwen = load_tokenizer(trained())
    with pytest.raises(InputError, match="GPT-2"):
        load_tokenizer(write_vocab_and_merges(qwen, tmp_path / "a"))
    with pytest.raises(InputError, match="CLIPTokenizer"):
        load_tokenizer(
            write_vocab_and_merges(qwen, tmp_path / "b", tokenizer_class="CLIPTokenizer")
        )
    (tmp_path / "b/merges.txt").unlink()
    with pytest.raises(InputError, match=r"merges\.txt") as error:
        load_tokenizer(tmp_path / "b")
    assert "vocab.json" in str(error.value) and "CLIPTokenizer" not in str(error.value)


def extract_ranks(tokenizer):
    ordinary = tokenizer.ordinary_tokens.values()
    return {tokenizer.token_bytes[id_]: rank for rank, id_ in enumerate(ordinary)}


@pytest.mark.slow
def test_llama_3_model_file_encodes_to_tiktoken_ids(trained, tmp_path):
    ranks = extract_ranks(load_tokenizer(trained("llama3")))
    (tmp_path / "tokenizer.model").write_text(format_ranks(ranks))
    tokenizer, first_special_id = load_tokenizer(tmp_path), len(ranks)
    reference = tiktoken.Encoding(
        "", pat_str=LLAMA3.pattern, mergeable_ranks=ranks, special_tokens={}
    )
    assert tokenizer.encode_batch(GENERAL_PROBES) == list(map(reference.encode, GENERAL_PROBES))
    assert tokenizer.backend.encode("<|eot_id|><|end_of_text|>").ids == [
        first_special_id,
        first_special_id + 9,
        first_special_id + 1,
    ]
    assert tokenizer.vocab_size == first_special_id + 256


def test_load_rejects_model_file_with_unknown_pattern(tmp_path):
    (tmp_path / "tokenizer.model").write_text(
        format_ranks(extract_ranks(build_boundary_sensitive_tokenizer()))
    )
    with pytest.raises(InputError, match=r"Llama 3.*tokenizer\.json"):
        load_tokenizer(tmp_path)


def test_empty_token_reserves_its_rank(tmp_path):
    ranks = format_ranks({bytes([byte]): byte for byte in range(256)})
    (tmp_path / "a.tiktoken").write_text(f"{ranks}= 256\nYWI= 257\n")
    (tmp_path / "a.tiktoken.json").write_text('{"pattern": ".+"}')
    assert load_tokenizer(tmp_path / "a.tiktoken").encode("ab") == [257]


def encode_with_tokenizers_1(paths):
    """Return each file's ids from `tokenizers` 1.0, which also saves the file as NAME.new.json."""
    python = os.environ.get("CODETOK_TOKENIZERS1_PYTHON") or skip_missing("tokenizers 1.0")
    script = """
import json, sys, tokenizers
texts, ids = json.load(sys.stdin), []
for path in sys.argv[1:]:
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.save(path + ".new.json")
    ids.append([list(encoding.ids) for encoding in tokenizer.compile().encode_batch(texts)])
print(json.dumps([tokenizers.__version__, ids]))
"""
    output = subprocess.check_output(
        [python, "-c", script, *paths], input=json.dumps(PORTABLE_TEXTS), text=True
    )
    version, ids = json.loads(output)
    assert version.startswith("1.")
    return ids


PORTABLE_TEXTS = [*map(sanitize_probe, TEXTS), "it'ſa 'ſt"]


def write_definitions(tokenizers, directory):
    for index, tokenizer in enumerate(tokenizers):
        (directory / f"{index}.json").write_text(tokenizer.definition)
    return [directory / f"{index}.json" for index in range(len(tokenizers))]


@pytest.mark.slow
def test_builtin_pretokenizers_encode_identically_in_tokenizers_1(tmp_path):
    tokenizers = [
        build_boundary_sensitive_tokenizer(pretokenizer)
        for pretokenizer in (*PRETOKENIZERS.values(), SUPERBPE)
    ]
    expected = [
        tokenizer.encode_batch(PORTABLE_TEXTS, parse_special=True) for tokenizer in tokenizers
    ]
    assert encode_with_tokenizers_1(write_definitions(tokenizers, tmp_path)) == expected


@pytest.mark.parametrize("pretokenizer", ["qwen2", "llama3", "gpt2"])
def test_gigatoken_loads_trained_tokenizer_and_encodes_identically(pretokenizer, trained):
    reference = require_library("gigatoken").Tokenizer(
        str(trained(pretokenizer) / "tokenizer.json")
    )
    expected = load_tokenizer(trained(pretokenizer)).encode_batch(
        PORTABLE_TEXTS, parse_special=True
    )
    assert [list(reference.encode(text)) for text in PORTABLE_TEXTS] == expected


@pytest.mark.slow
def test_file_saved_by_tokenizers_1_loads_with_same_ids(trained, tmp_path):
    with_prefix_space = build_boundary_sensitive_tokenizer(normalizer="nfc").create_backend()
    with_prefix_space.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    with_prefix_space.post_processor = processors.RobertaProcessing(
        ("<|endoftext|>", 0), ("<|pad|>", 7)
    )
    unigram = Tokenizer(models.Unigram([("?", 0), ("▁", -3), ("▁a", -1), ("e", -2)], 0))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    originals = [
        load_tokenizer(t)
        for t in (trained(), require_hub_tokenizer(SMOLLM2), with_prefix_space, unigram)
    ]
    paths = write_definitions(originals, tmp_path)
    encode_with_tokenizers_1(paths)
    for original, path in zip(originals, paths, strict=True):
        assert json.loads(Path(f"{path}.new.json").read_text())["version"] == "2.0"
        reloaded = load_tokenizer(f"{path}.new.json")
        assert has_same_ids(reloaded, original) and reloaded.bos_eos_ids == original.bos_eos_ids
    export(f"{paths[0]}.new.json", "hf", tmp_path / "hf")
    assert (
        Tokenizer.from_file(str(tmp_path / "hf/tokenizer.json")).get_vocab() == originals[0].vocab
    )


@pytest.mark.parametrize("line_count", [0, 800])
def test_load_rejects_truncated_merges_file(line_count, trained, tmp_path):
    load_tokenizer(trained("gpt2")).backend.model.save(str(tmp_path))
    lines = (tmp_path / "merges.txt").read_text().splitlines(keepends=True)
    (tmp_path / "merges.txt").write_text("".join(lines[:line_count]))
    with pytest.raises(InputError, match=r"merges\.txt.*\b2,000\b"):
        load_tokenizer(tmp_path)
