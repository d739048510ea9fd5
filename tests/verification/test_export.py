import hashlib
import json
import random
import sys

import gguf
import pytest
import tiktoken
from tiktoken.load import load_tiktoken_bpe

from codetok import CodetokError, InputError, load_config, load_tokenizer
from codetok.common.pretokenizers import QWEN2, create_custom_pretokenizer
from codetok.jobs.export import check_exports, export, write_exports
from codetok.tokenizer.audit import audit_tokens
from codetok.tokenizer.files.ranks import derive_merges
from codetok.verification.adapters import run_llama_tokenize
from codetok.verification.fidelity import build_tiktoken_ranks
from tests.support.corpora import read_stdlib_documents
from tests.support.directories import copy_with_edits, write_tokenizer_directory
from tests.support.environment import GPT2, ROOT, require_hub_tokenizer

TEXT = read_stdlib_documents(61)[-1] + "<|fim_prefix|>größe 🙂\r\n\t12345<|im_end|>"


@pytest.mark.slow
def test_tiktoken_loads_export_without_codetok(trained, cli, tmp_path, monkeypatch):
    run = cli("export", trained("starcoder"), "--format", "tiktoken", "--out", "out/a.tiktoken")
    assert run.out.split() == ["out/a.tiktoken", "out/a.tiktoken.json"]
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    sidecar = json.loads((tmp_path / "out/a.tiktoken.json").read_text())
    encoding = tiktoken.Encoding(
        "a",
        pat_str=sidecar["pattern"],
        mergeable_ranks=load_tiktoken_bpe("out/a.tiktoken"),
        special_tokens=sidecar["special_tokens"],
    )
    expected = load_tokenizer(trained("starcoder")).encode(TEXT, parse_special=True)
    assert encoding.encode(TEXT, allowed_special="all") == expected


@pytest.mark.slow
def test_gpt2_export_is_identical_to_r50k_base(tmp_path):
    ranks, _ = export(require_hub_tokenizer(GPT2), "tiktoken", tmp_path)
    expected_digest = (
        "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930"  # r50k_base
    )
    assert hashlib.sha256(ranks.read_bytes()).hexdigest() == expected_digest


def test_tiktoken_export_round_trips_to_hf(trained, tmp_path):
    from transformers import AutoTokenizer

    ranks, _ = export(trained(), "tiktoken", tmp_path)
    export(ranks, "hf", tmp_path / "hf")
    original, reloaded = load_tokenizer(trained()), load_tokenizer(tmp_path / "hf")
    for attribute in ("vocab", "merges", "special_tokens", "named_tokens", "chat_template"):
        assert getattr(reloaded, attribute) == getattr(original, attribute)
    auto_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert auto_tokenizer(TEXT)["input_ids"] == original.encode(TEXT, parse_special=True)


def test_gguf_export_has_all_roles_and_same_ids(trained, tmp_path, llama):
    [path] = export(trained(), "GGUF", tmp_path / "v.gguf")
    tokenizer, fields = load_tokenizer(trained()), gguf.GGUFReader(path).fields
    saved = {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in fields.items()}
    roles = {key[:-9]: value for key, value in saved.items() if key.endswith("_token_id")}
    fim = {"fim_pre": 1, "fim_mid": 2, "fim_suf": 3, "fim_pad": 4, "fim_rep": 5, "fim_sep": 6}
    assert roles == {"bos": 0, "eos": 0, "padding": 7, "eot": 9} | fim
    assert (saved["pre"], saved["add_bos_token"]) == ("qwen2", False)
    assert saved["token_type"] == [3] * 10 + [1] * 1990
    assert saved["tokenizer.chat_template"] == tokenizer.chat_template
    assert run_llama_tokenize(llama, path, TEXT) == tokenizer.encode(TEXT, parse_special=True)


def test_hf_export_drops_class_that_replaces_pretokenizer(trained, tmp_path):
    from transformers import AutoTokenizer

    source = copy_with_edits(
        trained(), tmp_path / "t", settings={"tokenizer_class": "GPT2Tokenizer"}
    )
    export(source, "hf", tmp_path / "hf")
    expected = load_tokenizer(source).encode(TEXT, parse_special=True)
    assert AutoTokenizer.from_pretrained(source)(TEXT)["input_ids"] != expected
    assert AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXT)["input_ids"] == expected


POSSESSIVE_PRETOKENIZER = create_custom_pretokenizer(
    QWEN2.pattern.replace(r"|\p{N}|", r"|\p{N}{1,3}+|")
)


@pytest.mark.parametrize(
    ("format", "merges", "options", "reason"),
    [
        ("tiktoken", ["y|z", "x|y", "xy|z"], {}, "'xyz'"),
        ("tiktoken", ["a|b"], {"pretokenizer": POSSESSIVE_PRETOKENIZER}, "dialect"),
        ("tiktoken", ["a|b"], {"pretokenizer": create_custom_pretokenizer("[a-z]+")}, "unmatched"),
        ("tiktoken", ["a|b"], {"normalizer": "nfd"}, "NFD"),
        ("gguf", ["a|b"], {"normalizer": "nfkc"}, "NFKC"),
        ("gguf", ["a|b"], {"pretokenizer": POSSESSIVE_PRETOKENIZER}, r"llama\.cpp.*qwen2"),
    ],
)
def test_export_rejects_incompatible_tokenizer(format, merges, options, reason, tmp_path):
    with pytest.raises(CodetokError, match=reason):
        export(
            write_tokenizer_directory(tmp_path / "t", *merges, **options),
            format,
            tmp_path / "out" / "file",
        )
    assert not (tmp_path / "out").exists()


def test_audit_passes_exactly_when_tiktoken_ids_match(tmp_path):
    rng, outcomes = random.Random(0), set()
    for index in range(60):
        tokens, merges = [b"a", b"b", b"c"], []
        while len(merges) < 5:
            if b"".join(pair := (rng.choice(tokens), rng.choice(tokens))) not in tokens:
                tokens.append(b"".join(pair))
                merges.append(pair)
        tokenizer = load_tokenizer(write_tokenizer_directory(tmp_path / str(index), *merges))
        ranks = build_tiktoken_ranks(tokenizer).ranks
        encoding = tiktoken.Encoding("", pat_str=".+", mergeable_ranks=ranks, special_tokens={})
        texts = [b"".join(rng.choices(tokens, k=4)).decode() for _ in range(50)]
        texts += [token.decode() for token in tokens]
        agrees = list(map(encoding.encode, texts)) == tokenizer.encode_batch(texts)
        assert agrees == (not audit_tokens(tokenizer).unreachable)
        assert not agrees or derive_merges(ranks) == merges
        outcomes.add(agrees)
    assert outcomes == {True, False}


def test_export_does_not_overwrite_unrelated_files(trained, tmp_path):
    directory = copy_with_edits(trained(), tmp_path / "t")
    model = tmp_path / "model.gguf"
    model.write_bytes(b"GGUF\3\0\0\0\7" + bytes(99))
    for format, out in (
        ("tiktoken", directory / "tokenizer.json"),
        ("hf", directory),
        ("gguf", model),
    ):
        with pytest.raises(InputError):
            export(trained("gpt2"), format, out)
    assert (directory / "tokenizer.json").read_bytes() == (
        trained() / "tokenizer.json"
    ).read_bytes()


def test_write_exports_writes_to_exports_directory(trained, tmp_path):
    paths = write_exports(copy_with_edits(trained(), tmp_path / "t"), ("tiktoken", "gguf"))
    names = ["tokenizer.tiktoken", "tokenizer.tiktoken.json", "tokenizer.gguf"]
    assert paths == [tmp_path / "t" / "exports" / name for name in names] and all(
        p.is_file() for p in paths
    )


@pytest.mark.parametrize(
    ("format", "setting", "reason"),
    [
        ("gguf", "normalizer=nfkc", "training.normalizer"),
        ("gguf", r"regex=\w+|\W", "llama.cpp"),
        ("tiktoken", "regex=[a-z]+", "unmatched"),
        ("tiktoken", r"regex=\p{N}{1,3}+|\P{N}+", "dialect"),
    ],
)
def test_check_exports_rejects_incompatible_settings(format, setting, reason):
    settings = [f"output.exports={format}", f"training.regex={QWEN2.pattern}"]
    check_exports(load_config(ROOT / "config.yaml", settings))
    with pytest.raises(InputError, match=reason):
        check_exports(load_config(ROOT / "config.yaml", [*settings, f"training.{setting}"]))


def test_check_exports_names_missing_dependency(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match="pip install gguf"):
        check_exports(load_config(ROOT / "config.yaml", ["output.exports=gguf"]))
