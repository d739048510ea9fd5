"""Verification passes, warns or fails according to each diagnostic's impact."""

import json
import sys

import pytest
from tokenizers import AddedToken

from codetok import (
    CodetokError,
    export,
    load_tokenizer,
    push,
    verify,
)
from codetok.chat.diagnostics import diagnose_template
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from tests.support.directories import (
    build_word_merges,
    copy_with_edits,
    write_model_directory,
    write_test_gguf,
    write_tokenizer_directory,
)
from tests.support.environment import (
    SMOLLM2,
    require_hub_tokenizer,
    require_package_file,
    require_public_file,
)

TURNS = "{% for m in messages %}TURN{% endfor %}"
NO_PROMPT = TURNS.replace("TURN", "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n")
ZEPHYR = TURNS.replace("TURN", "<|{{ m.role }}|>\n{{ m.content + eos_token }}\n")
ZEPHYR += "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
MISTRAL = TURNS.replace(
    "TURN",
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content + eos_token }}{% endif %}",
)


@pytest.fixture(autouse=True)
def disable_long_runs(monkeypatch):
    monkeypatch.setattr("codetok.verification.parity.LONG_RUNS", {})


@pytest.fixture
def only_tiktoken(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "transformers", None)


def get_levels_by_code(result):
    return {diagnostic.code: diagnostic.level for diagnostic in result.faults}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("eos", "stop_id", "template", "expected_code"),
    [
        ("<|im_end|>", 0, BUILT_IN_TEMPLATES["chatml"], "does-not-stop"),
        ("<|im_end|>", 9, BUILT_IN_TEMPLATES["llama3"], "end-is-no-token"),
        ("<|im_end|>", 9, NO_PROMPT, "no-generation-prompt"),
        ("<|im_end|>", 0, NO_PROMPT, "does-not-stop"),
        ("<|endoftext|>", 0, BUILT_IN_TEMPLATES["chatml"], None),
        ("<|endoftext|>", 0, ZEPHYR, None),
        ("<|endoftext|>", 0, MISTRAL, None),
    ],
    ids=[
        "different stop id",
        "no token",
        "no prompt",
        "two diagnostics",
        "base",
        "Zephyr",
        "Mistral",
    ],
)
def test_verify_fails_only_broken_chat_configurations(
    eos, stop_id, template, expected_code, trained, cli, tmp_path, only_tiktoken
):
    changes = {"settings": {"eos_token": eos}, "chat_template_jinja": template}
    source = copy_with_edits(trained(), tmp_path / "t", **changes)
    run = cli("verify", write_model_directory(source, tmp_path / "m", eos_token_id=stop_id))
    status_line = run.out.splitlines()[-1]
    assert run.status == bool(expected_code)
    assert (
        status_line.startswith("FAILED" if expected_code else "OK")
        and f"[{expected_code or ''}" in status_line
    )


@pytest.mark.slow
def test_real_templates_have_no_false_positive_diagnostics(trained):
    tokenizer = load_tokenizer(trained())
    paths = list(require_package_file("trl", "chat_templates").glob("*.jinja"))
    assert len(paths) > 20
    for path in sorted(path for path in paths if "training" not in path.name):
        tokenizer.chat_template = path.read_text()
        codes = {diagnostic.code for diagnostic in diagnose_template(tokenizer)}
        assert not codes & {"no-generation-prompt", "broken-template"}, path.name


@pytest.mark.slow
def test_smollm2_passes_with_missing_bytes_warning(tmp_path, llama):
    export(require_hub_tokenizer(SMOLLM2), "hf", tmp_path)
    result = verify(tmp_path)
    assert (
        result.verdict == "OK"
        and {"rare-loss", "missing-bytes"} <= get_levels_by_code(result).keys()
    )


@pytest.mark.slow
def test_deepseek_coder_passes_with_rare_loss_warning(llama):
    result = verify(require_public_file("gguf/ggml-vocab-deepseek-coder.gguf"))
    assert (result.verdict, get_levels_by_code(result)["rare-loss"]) == ("OK", "warning")


@pytest.mark.slow
def test_standalone_sentencepiece_gguf_passes(llama):
    result = verify(require_public_file("gguf/ggml-vocab-llama-spm.gguf"))
    assert result.verdict == "OK" and result.gguf_files[0].status == "passed"


def test_rare_id_mismatch_fails_only_if_trained_by_codetok(tmp_path, llama):
    directory = write_tokenizer_directory(tmp_path / "t", *build_word_merges("</s>"))
    result = verify(directory)
    assert result.passed and get_levels_by_code(result)["rare-other-ids"] == "warning"
    (directory / "manifest.json").write_text('{"format_version": 1, "made_by": "train"}')
    assert get_levels_by_code(verify(directory))["other-ids"] == "failure"
    with pytest.raises(CodetokError, match="other-ids"):
        push(directory, "me/t", dry_run=True)
    pushed = push(directory, "me/t", dry_run=True, allow=["other-ids"])
    [allowed] = [
        diagnostic for diagnostic in pushed.verification.faults if diagnostic.code == "other-ids"
    ]
    assert allowed.harm in pushed.card and "manifest.json" not in pushed.files


def test_replaced_pretokenizer_fails_although_runtimes_agree(trained, tmp_path, only_tiktoken):
    gpt2_pretokenizer = json.loads(load_tokenizer(trained("gpt2")).definition)["pre_tokenizer"]
    directory = copy_with_edits(trained(), tmp_path / "t", {"pre_tokenizer": gpt2_pretokenizer})
    assert verify(directory).faults[0].code == "wrong-splitter"


def test_verify_and_push_report_not_verified_without_runtimes(
    trained, cli, only_tiktoken, monkeypatch
):
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    run = cli("verify", trained(), "--json")
    assert run.status == 1
    assert json.loads(run.out).items() >= {"passed": False, "verdict": "NOT VERIFIED"}.items()
    run = cli("verify", trained(), "--allow", "not-verified")
    assert run.status == 0 and run.out.splitlines()[-1].startswith("NOT VERIFIED")
    run = cli("push", trained(), "--repo", "me/t", "--dry-run")
    assert run.status == 0 and "not verified" in run.out.lower() and "[not-verified]" in run.err
    assert cli("push", trained(), "--repo", "me/t", "--dry-run", "--strict").status == 1


@pytest.mark.slow
def test_strict_fails_on_warnings_and_allow_accepts_listed_codes(trained, cli, tmp_path, llama):
    directory = copy_with_edits(trained(), tmp_path / "t", settings={"pad_token": "<|endoftext|>"})
    assert cli("verify", trained(), "--strict").status == 0
    assert "[pad-is-eos]" in cli("verify", directory).out.splitlines()[-1]
    assert cli("verify", directory, "--strict").status == 1
    run = cli("verify", directory, "--strict", "--allow", "PAD_IS_EOS, double-bos")
    assert run.status == 0 and "pad-is-eos" in run.out.splitlines()[-1]
    run = cli("verify", directory, "--allow", "pad-is-eso")
    assert run.status == 2 and "pad-is-eos" in run.err
    model = write_model_directory(directory, tmp_path / "m")
    assert cli("adapt", model, directory, "--out", "a", "--strict").status == 1
    gguf_flags = ("--format", "gguf", "--out", "v.gguf", "--strict")
    assert cli("export", trained(), *gguf_flags).status == 0
    nfc = copy_with_edits(trained(), tmp_path / "nfc", {"normalizer": {"type": "NFC"}})
    assert "[lossy-normaliser]" in cli("export", nfc, *gguf_flags).err
    assert cli("export", nfc, *gguf_flags, "--allow", "lossy-normaliser").status == 0


@pytest.mark.slow
def test_eval_and_verify_report_same_diagnostic_message(trained, cli, tmp_path, only_tiktoken):
    directory = copy_with_edits(trained(), tmp_path / "t", chat_template_jinja=NO_PROMPT)
    run = cli("eval", directory, "--offline", "--json", "--out", "report")
    diagnostics = {f["code"]: f for f in json.loads(run.out)["verdict"]["findings"]}
    assert diagnostics["no_generation_prompt"]["message"] == verify(directory).failures[0]
    assert diagnostics["no_generation_prompt"]["level"] == "defect"


def test_eval_detects_replaced_pretokenizer(trained, cli, tmp_path):
    gpt2_pretokenizer = json.loads(load_tokenizer(trained("gpt2")).definition)["pre_tokenizer"]
    directory = copy_with_edits(trained(), tmp_path / "t", {"pre_tokenizer": gpt2_pretokenizer})
    (directory / "manifest.json").unlink(missing_ok=True)
    run = cli("eval", directory, "--offline", "--baseline", "none", "--out", "report")
    assert "[wrong-splitter]" in run.out.splitlines()[-1]


def test_eval_exit_status_follows_strict_and_allow(cli, tmp_path):
    directory = write_tokenizer_directory(tmp_path / "t", "a|b")
    command = ("eval", directory, "--offline", "--baseline", "none", "--out", "report")
    run = cli(*command)
    assert run.status == 0 and "[no-whitespace-merges]" in run.out.splitlines()[-1]
    run = cli(*command, "--strict", "--allow", "only_bundled,split-keywords")
    status_line = run.out.splitlines()[-2]
    assert run.status == 1 and status_line.startswith("FAILED")
    assert "no-whitespace-merges" in status_line and "split-keywords" not in status_line
    run = cli(*command, "--strict", "--allow", "only-bundled,split-keywords,no-whitespace-merges")
    assert run.status == 0 and "[no-whitespace-merges]" in run.out
    assert not any(line.split()[:1] == ["ok"] for line in run.out.lower().splitlines())
    conclusion = json.loads((tmp_path / "report/eval.json").read_text())["verdict"]
    diagnostics = {diagnostic["code"]: diagnostic for diagnostic in conclusion["findings"]}
    assert (
        diagnostics["no_whitespace_merges"]["level"]
        == diagnostics["only_bundled"]["level"]
        == "note"
    )
    assert conclusion["doubts"] and all(caveat in run.out for caveat in conclusion["doubts"])
    assert cli(*command, "--allow", "nothing").status == 2


def test_unsupported_by_tiktoken_does_not_fail_verification(trained, tmp_path, only_tiktoken):
    """Pythia has added tokens for indentation, where one is a prefix of another."""
    backend = load_tokenizer(trained()).create_backend()
    backend.add_tokens([AddedToken(" " * width, normalized=False) for width in range(2, 25)])
    directory = copy_with_edits(trained(), tmp_path / "t", tokenizer_json=backend.to_str())
    result = verify(directory)
    assert result.verdict != "FAILED" and result.runtimes[2].status == "unsupported"
    with pytest.raises(CodetokError, match=r"' {2,}'.*' {2,}'"):
        export(directory, "tiktoken", tmp_path / "t.tiktoken")


def test_suggested_hf_export_fixes_model_with_processor(trained, tmp_path, monkeypatch):
    """SmolVLM declares GPT-2's tokenizer class, which drops its digit splitting."""
    monkeypatch.setenv("PATH", "")
    settings = {"tokenizer_class": "GPT2Tokenizer", "processor_class": "Idefics3Processor"}
    directory = copy_with_edits(trained(), tmp_path / "t", settings=settings)
    assert "export --format hf" in verify(directory).failures[0]
    export(directory, "hf", tmp_path / "fixed")
    assert verify(tmp_path / "fixed").passed
    export(
        copy_with_edits(trained("gpt2"), tmp_path / "compatible", settings=settings),
        "hf",
        tmp_path / "kept",
    )
    assert load_tokenizer(tmp_path / "kept").settings.items() >= settings.items()


def test_whitespace_stripping_is_a_limitation_but_other_loss_fails(trained, tmp_path, llama):
    """Phi-3 and Phi-4 were trained with special tokens that strip adjacent whitespace."""
    backend = load_tokenizer(trained()).create_backend()
    markers = ("<|im_start|>", "<|im_end|>")
    backend.add_special_tokens([AddedToken(marker, lstrip=True, rstrip=True) for marker in markers])
    directory = copy_with_edits(trained(), tmp_path / "t", tokenizer_json=backend.to_str())
    (directory / "manifest.json").unlink(missing_ok=True)
    result = verify(directory)
    assert result.passed and not result.faults
    assert [check.status for check in result.runtimes[2:]] == ["unsupported"] * 2
    assert any("whitespace" in limit for limit in result.runtimes[0].limits)
    lossy = copy_with_edits(directory, tmp_path / "lossy", {"normalizer": {"type": "Lowercase"}})
    assert get_levels_by_code(verify(lossy))["lossy"] == "failure"


@pytest.mark.parametrize(
    ("architecture", "code"), [("BertModel", "lossy-encoder"), ("LlamaForCausalLM", "lossy")]
)
def test_lossy_tokenizer_fails_only_generative_model(architecture, code, trained, tmp_path):
    source = copy_with_edits(trained(), tmp_path / "t", {"normalizer": {"type": "Lowercase"}})
    result = verify(write_model_directory(source, tmp_path / "m", architectures=[architecture]))
    assert code in get_levels_by_code(result) and result.passed == (code == "lossy-encoder")


@pytest.mark.parametrize(
    ("last_token", "architecture", "expected_code"),
    [
        ("<mask>", "BartForConditionalGeneration", "mask-has-no-row"),
        ("<mask>", "RobertaForMaskedLM", "too-few-rows"),
        ("<pad>", "BartForConditionalGeneration", "too-few-rows"),
    ],
)
def test_only_masked_lm_requires_mask_embedding_row(
    last_token, architecture, expected_code, trained, cli, tmp_path, only_tiktoken
):
    assert cli("extend", trained(), "--special", last_token, "--out", tmp_path / "t").status == 0
    model = write_model_directory(
        tmp_path / "t", tmp_path / "m", 2000, architectures=[architecture]
    )
    result = verify(model)
    assert get_levels_by_code(result).keys() - {"not-checked"} == {expected_code}
    assert result.passed == (expected_code == "mask-has-no-row")


@pytest.mark.parametrize("row_count", [1998, 2048])
def test_gguf_fails_if_row_count_differs_from_token_count(row_count, trained, tmp_path, llama):
    result = verify(write_test_gguf(trained(), tmp_path / "m.gguf", tensors=row_count))
    assert result.faults[0].code == "sizes-disagree" and f"{row_count:,}" in result.failures[0]


def test_gguf_only_repository_is_read_from_headers(trained, hub, tmp_path, llama):
    file = write_test_gguf(trained(), tmp_path / "m.gguf", tensors=2000)
    hub.models["me/m"] = {"mmproj.gguf": b"GGUF\3" + bytes(19), "m.gguf": file.read_bytes()}
    assert load_tokenizer("me/m").vocab == load_tokenizer(trained()).vocab
    result = verify("me/m")
    assert result.passed and any("tensor" in item and "m.gguf" in item for item in result.compared)
    assert hub.bytes_sent < file.stat().st_size


def test_verify_accepts_versioned_mistral_model_file():
    path = require_package_file("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")
    result = verify(path)
    assert result.verdict == "OK" and any("transformers" in item for item in result.compared)
    assert (
        get_levels_by_code(result)["rare-loss"] == "warning"
    )  # As in Gemma, a literal ▁ becomes a space.
