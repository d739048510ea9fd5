import json
import os
import re
import subprocess
import sys
from itertools import product

import pytest
import tiktoken

from codetok import load_tokenizer
from codetok.common.pretokenizers import PRETOKENIZERS, SUPERBPE, create_custom_pretokenizer
from codetok.tokenizer.files.gguf import write_gguf
from codetok.tokenizer.pretokenization import KNOWN_PRETOKENIZERS, find_llama_cpp_name
from codetok.tokenizer.probes import (
    build_general_probes,
    flatten_probes,
    load_unicode_14_ranges,
    sanitize_probe,
)
from codetok.tokenizer.special_tokens import PROMOTED_LITERALS
from codetok.verification import adapters, probes
from codetok.verification.diagnosis import diagnose_tokenizer
from codetok.verification.parity import ReferenceEncoding, check_runtime
from codetok.verification.shrink import shrink_text
from codetok.verification.verify import verify
from tests.support.corpora import write_jsonl
from tests.support.directories import (
    build_byte_pair_merges,
    build_word_merges,
    copy_with_edits,
    write_tokenizer_directory,
)
from tests.support.environment import (
    GPT2,
    SMOLLM2,
    list_warning_codes,
    require_hub_tokenizer,
    skip_missing,
)

GENERAL_PROBES = flatten_probes(build_general_probes())


def run_verify(directory, **options):
    result = verify(directory, long_runs=False, **options)
    return result, {check.runtime: check for check in result.runtimes}


def diagnose_by_code(directory):
    tokenizer = load_tokenizer(directory)
    return {
        f.code: f.message for f in diagnose_tokenizer(tokenizer, find_llama_cpp_name(tokenizer))
    }


@pytest.mark.slow
@pytest.mark.parametrize("pretokenizer_name", [name for name in PRETOKENIZERS if name != "editor"])
def test_runtimes_agree_on_trained_tokenizer(pretokenizer_name, trained, llama):
    result, by_name = run_verify(trained(pretokenizer_name), require=["transformers", "llama.cpp"])
    tiktoken_status = "unsupported" if pretokenizer_name == "deepseek" else "passed"
    assert [c.status for c in by_name.values()] == ["passed", "passed", tiktoken_status, "passed"]
    assert result.llama_cpp_name == PRETOKENIZERS[pretokenizer_name].llama_cpp_name
    assert result.warnings == []


def test_superwords_agree_in_every_runtime(tmp_path, llama):
    merges = ["i|n", " |in", "x| in", " |x in", ":|\n", "1|2", "12|3"]
    directory = write_tokenizer_directory(tmp_path / "t", *merges, pretokenizer=SUPERBPE)
    assert len(load_tokenizer(directory).encode(" x in")) == 1
    result, _ = run_verify(directory, require=["all"])
    assert (result.failures, result.llama_cpp_name) == ([], "superbpe")


@pytest.mark.slow
@pytest.mark.parametrize(
    "pretokenizer", KNOWN_PRETOKENIZERS, ids=lambda pretokenizer: pretokenizer.name
)
def test_known_pretokenizers_match_llama_cpp_and_tiktoken(pretokenizer, tmp_path, llama):
    tokenizer = load_tokenizer(
        write_tokenizer_directory(
            tmp_path / "t", *build_byte_pair_merges(), pretokenizer=pretokenizer
        )
    )
    write_gguf(tokenizer, pretokenizer.llama_cpp_name, tmp_path / "t.gguf")
    text = "<|pad|>".join(GENERAL_PROBES)
    expected = tokenizer.encode(text, parse_special=True)
    assert adapters.run_llama_tokenize(llama, tmp_path / "t.gguf", text) == expected
    assert adapters.open_tiktoken(tokenizer).encode([text]) == [expected]


@pytest.mark.slow
def test_saved_tokenizer_loads_in_transformers_4(trained, tmp_path):
    python = os.environ.get("CODETOK_TRANSFORMERS4_PYTHON") or skip_missing("transformers 4")
    directories = [
        *map(trained, PRETOKENIZERS),
        write_tokenizer_directory(tmp_path / "s", "a| ", pretokenizer=SUPERBPE),
    ]
    script = """
import json, sys, transformers
texts = json.load(sys.stdin)
loaded = map(transformers.AutoTokenizer.from_pretrained, sys.argv[1:])
print(json.dumps([transformers.__version__, [t(texts)["input_ids"] for t in loaded]]))
"""
    texts = [*GENERAL_PROBES, "<|fim_prefix|>a<|im_end|>"]
    process = subprocess.run(
        [python, "-c", script, *directories],
        input=json.dumps(texts),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    version, ids = json.loads(process.stdout)
    assert version.startswith("4.")
    assert ids == [load_tokenizer(f).encode_batch(texts, parse_special=True) for f in directories]


@pytest.mark.slow
def test_gpt2_with_merges_after_its_special_token_passes(tmp_path, llama):
    gpt2 = require_hub_tokenizer(GPT2)
    model = json.loads(gpt2.definition)["model"] | {
        "merges": [*json.loads(gpt2.definition)["model"]["merges"], "Ġ Ġ", "ĠĠ ĠĠ"]
    }
    model["vocab"] = model["vocab"] | {"ĠĠ": 50257, "ĠĠĠĠ": 50258}
    directory = copy_with_edits(gpt2.directory, tmp_path / "extended", {"model": model})
    (directory / "config.json").unlink(missing_ok=True)  # It describes the unextended model.
    result, _ = run_verify(directory, require=["all"])
    assert (result.failures, result.llama_cpp_name) == ([], "gpt-2")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"settings": {"tokenizer_class": "GPT2Tokenizer"}}, "tokenizer_class"),
        ({"config_json": '{"model_type": "qwen2"}'}, "model_type"),
    ],
)
def test_verify_reports_why_auto_tokenizer_replaced_pretokenizer(changes, cause, trained, tmp_path):
    result, by_name = run_verify(copy_with_edits(trained("llama3"), tmp_path / "t", **changes))
    check = by_name["transformers"]
    assert not result.passed and by_name["tiktoken"].status == "passed"
    assert check.status == "failed" and cause in check.reason and "pre_tokenizer" in check.reason
    assert len(check.example.text) <= 4
    assert check.example.expected.ids != check.example.found.ids


@pytest.mark.slow
def test_verify_reports_unreachable_token(tmp_path, cli):
    run = cli(
        "verify", write_tokenizer_directory(tmp_path / "t", "y|z", "x|y", "xy|z"), "--offline"
    )
    assert re.search(r"tiktoken \(0\..*passed.*'xyz'", run.out) and "'x' 'yz'" in run.out
    assert re.search(r"\[unreachable-tokens\].*'xyz'", run.out)
    assert re.search(r"\[rare-other-ids\].*tiktoken.*'xyz'", run.out)


def test_lossy_normalizer_fails_round_trip(tmp_path):
    result, by_name = run_verify(
        write_tokenizer_directory(tmp_path / "t", "a|b", normalizer="nfkc")
    )
    assert not result.passed and by_name["tokenizers"].status == "failed"
    assert "lossy" in [diagnostic.code for diagnostic in result.faults]
    assert len(by_name["tokenizers"].example.text) <= 2
    assert by_name["tiktoken"].status == "unsupported"
    assert list_warning_codes(result) == ["lossy-normaliser"]


def test_missing_runtime_fails_only_if_required(tmp_path, monkeypatch, cli):
    directory = write_tokenizer_directory(tmp_path / "t", "a|b")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    monkeypatch.setattr("codetok.verification.parity.LONG_RUNS", {})
    run = cli("verify", directory, "--json")
    by_name = {check["runtime"]: check for check in json.loads(run.out)["runtimes"]}
    assert run.status == 0
    assert by_name["llama.cpp"]["status"] == by_name["tiktoken"]["status"] == "not checked"
    assert "pip install tiktoken" in by_name["tiktoken"]["reason"]
    run = cli("verify", directory, "--require", "Llama.cpp")
    assert run.status == 1 and re.search(r"\[required-runtime\].*llama\.cpp", run.out)
    assert cli("verify", directory, "--require", "tiktokn").status == 2
    assert cli("verify", directory, "--llama-tokenize", "nowhere").status == 2


def test_llama_tokenize_error_fails_verification(tmp_path):
    program = tmp_path / "llama-tokenize"
    program.write_text("#!/bin/sh\necho 'error: unknown pre-tokenizer' >&2\nexit 1\n")
    program.chmod(0o755)
    result, by_name = run_verify(
        write_tokenizer_directory(tmp_path / "t", "a|b"), llama_tokenize=program
    )
    assert not result.passed and "unknown pre-tokenizer" in by_name["llama.cpp"].reason


@pytest.mark.slow
def test_crashes_on_long_runs_are_limitations(tmp_path, llama):
    gpt4o_pretokenizer = next(
        pretokenizer for pretokenizer in KNOWN_PRETOKENIZERS if pretokenizer.name == "gpt-4o"
    )
    result = verify(
        write_tokenizer_directory(tmp_path / "t", "q|q", pretokenizer=gpt4o_pretokenizer)
    )
    limits = {check.runtime: "\n".join(check.limits) for check in result.runtimes}
    letters, spaces, _ = probes.LONG_RUNS
    assert result.passed
    assert re.search(f"{re.escape(letters)}.*crash", limits["llama.cpp"])
    assert spaces in limits["tiktoken"]


def test_case_folding_and_new_characters_are_limitations(tmp_path, llama):
    merges = [(b"\xbf", b"a"), (b"a", b"\xe1")]
    tokenizer = load_tokenizer(write_tokenizer_directory(tmp_path / "t", *merges))
    reference = ReferenceEncoding(tokenizer, probes.build_parity_probes(tokenizer))
    check = check_runtime(
        "", lambda: adapters.open_llama_cpp(tokenizer, tmp_path, llama), reference
    )
    assert check.status == "passed"
    assert any("'ſ" in limit for limit in check.limits)


def test_user_data_reveals_mismatch_that_probes_miss(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("codetok.verification.parity.LONG_RUNS", {})
    pretokenizer = create_custom_pretokenizer(r"^begin_here|" + PRETOKENIZERS["qwen2"].pattern)
    directory = write_tokenizer_directory(tmp_path / "t", "n|_", pretokenizer=pretokenizer)
    assert run_verify(directory)[0].passed
    rows = [{"code": "x = 1\n" * 500 + "begin_here = 2\n"}, {"code": "\u1c89" + "q" * 5000}]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    run = cli("verify", directory, "--data", data, "--text-field", "code", "--json")
    check = next(c for c in json.loads(run.out)["runtimes"] if c["runtime"] == "tiktoken")
    assert run.status == 1 and check["mismatches"]["your data"] == 1
    assert check["example"]["text"] == "\nbegin_here"
    assert "1 document" in run.err and "Unicode 14" in run.err


def test_general_probes_contain_only_unicode_14():
    ranks = {bytes([byte]): byte for byte in range(256)}
    unicode_14_encoding = tiktoken.Encoding(
        "", pat_str=r"\p{Age=14.0}", mergeable_ranks=ranks, special_tokens={}
    )
    boundary_characters = (
        chr(code_point)
        for first, last in load_unicode_14_ranges()
        for code_point in (first, last, last + 1)
    )
    text = "".join(GENERAL_PROBES) + sanitize_probe("".join(boundary_characters))
    assert (
        unicode_14_encoding.decode(unicode_14_encoding.encode(text)) == text
    )  # The pattern drops anything newer.


@pytest.mark.parametrize(("before", "after"), list(product((0, 7, 30_000), repeat=2)))
def test_shrink_text_finds_shortest_mismatch(before, after):
    text = "ab " * before + "x=yz" + " c" * after
    assert shrink_text(text, lambda texts: ["x=yz" in text for text in texts]) == "x=yz"


def test_llama_cpp_promotes_only_listed_literals(tmp_path, llama):
    promoted = ["</s>", "<eos>", "[EOS]", "<PRE>", "[PAD]", "<|start|>", "<|end|>", "<REPO>"]
    ordinary = ["<s>", "<div>", "[0]", "<EOS>", "<pad>", "<unk>", "[SEP]", "<think>"]
    assert set(promoted) <= PROMOTED_LITERALS and not PROMOTED_LITERALS.intersection(ordinary)
    spec = json.loads(
        load_tokenizer(
            write_tokenizer_directory(tmp_path / "a", *build_word_merges(*promoted, *ordinary))
        )
        .definition.replace("<|fim_", "<|f_")
        .replace("<|repo_", "<|r_")
    )
    tokenizer = load_tokenizer(
        copy_with_edits(tmp_path / "a", tmp_path / "b", spec, {"additional_special_tokens": []})
    )
    write_gguf(tokenizer, "qwen2", tmp_path / "t.gguf")
    ids = adapters.run_llama_tokenize(llama, tmp_path / "t.gguf", " ".join(promoted + ordinary))
    assert [word for word in promoted + ordinary if tokenizer.vocab[word] in ids] == promoted
    assert "'</s>'" in diagnose_by_code(tmp_path / "b")["promoted-tokens"]


def test_saved_settings_are_reported_and_change_no_probe(trained, tmp_path):
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 7, "pad_type_id": 0, "pad_token": "<|pad|>"}
    spec, settings = {"truncation": truncation, "padding": padding}, {"pad_token": "<|endoftext|>"}
    result, _ = run_verify(copy_with_edits(trained(), tmp_path / "t", spec, settings))
    assert result.passed
    assert list_warning_codes(result) == ["saved-truncation", "saved-padding", "pad-is-eos"]


def test_double_bos_is_reported(trained, tmp_path):
    from tokenizers import processors

    backend = load_tokenizer(trained()).create_backend()
    backend.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    spec, template = json.loads(backend.to_str()), "{{ bos_token }}{{ messages[0].content }}"
    assert diagnose_by_code(copy_with_edits(trained(), tmp_path / "once", spec)) == {}
    double_bos_directory = copy_with_edits(
        trained(), tmp_path / "twice", spec, chat_template_jinja=template
    )
    assert list(diagnose_by_code(double_bos_directory)) == ["double-bos"]


def test_broken_template_and_unknown_pretokenizer_are_reported(tmp_path):
    pretokenizer = create_custom_pretokenizer(r"\w+|\W")
    messages = diagnose_by_code(
        write_tokenizer_directory(
            tmp_path / "t", "a|b", pretokenizer=pretokenizer, template="{% if %}"
        )
    )
    assert list(messages) == ["broken-template", "no-llama-cpp-name"]


def test_smollm2_llama_cpp_name_and_missing_bytes_are_detected():
    smollm2 = require_hub_tokenizer(SMOLLM2)
    assert find_llama_cpp_name(smollm2) == "smollm"
    messages = diagnose_by_code(smollm2)
    assert "0x04" in messages["missing-bytes"] and "pad-is-eos" in messages
