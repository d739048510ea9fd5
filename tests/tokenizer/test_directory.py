"""A tokenizer directory loads as in transformers, and every command preserves its settings."""

import json
import re

import pytest
from tokenizers import Tokenizer, models

from codetok import (
    FimEncoder,
    Hub,
    InputError,
    evaluate,
    export,
    extend_tokenizer,
    load_tokenizer,
    prune_tokenizer,
    push,
    verify,
)
from codetok.tokenizer.files.gguf_header import read_gguf_file
from codetok.tokenizer.files.gguf_vocabulary import GgufVocabulary
from codetok.verification.compare import compare_tokenizers
from tests.support.corpora import write_jsonl
from tests.support.directories import copy_with_edits
from tests.support.environment import list_warning_codes
from tests.support.model_hub import TOKEN

TEMPLATES = {
    "default": "{% if messages %}{{ messages[0].content }}{% endif %}",
    "tool_use": "{% if messages %}{{ tools }}{% endif %}",
}
DEEPSEEK = {
    "<|fim_prefix|>": "<｜fim▁begin｜>",
    "<|fim_suffix|>": "<｜fim▁hole｜>",
    "<|fim_middle|>": "<｜fim▁end｜>",
}


def load_auto_tokenizer(directory):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(directory)


def create_derived_tokenizers(directory, configure, tmp_path):
    export(directory, "hf", tmp_path / "hf")
    vocab_size = load_tokenizer(directory).vocab_size
    extended = extend_tokenizer(directory, 5, configure()).folder
    return [
        tmp_path / "hf",
        extended,
        prune_tokenizer(directory, vocab_size - 5, configure()).folder,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["tokenizer_config.json", "added_tokens.json"])
def test_config_only_token_keeps_its_id(file_name, trained, configure, tmp_path):
    config_edits = {
        "settings": {"added_tokens_decoder": {"2000": {"content": "<tool>", "special": True}}}
    }
    legacy_edits = {"added_tokens_json": '{"<tool>": 2000}'}
    directory = copy_with_edits(
        trained(), tmp_path / "t", **(config_edits if "config" in file_name else legacy_edits)
    )
    ids = load_tokenizer(directory).encode("a<tool>", parse_special=True)
    assert ids == load_auto_tokenizer(directory)("a<tool>")["input_ids"] and ids[1:] == [2000]
    result = verify(directory, long_runs=False)
    assert result.passed and list_warning_codes(result) == ["config-only-tokens"]
    exported, extended, pruned = create_derived_tokenizers(directory, configure, tmp_path)
    for derived_directory, id_ in ((exported, 2000), (extended, 2000), (pruned, 1995)):
        assert Tokenizer.from_file(str(derived_directory / "tokenizer.json")).encode(
            "<tool>"
        ).ids == [id_]


def test_special_tokens_map_precedence_matches_transformers(trained, tmp_path):
    directory = copy_with_edits(
        trained(), tmp_path / "t", special_tokens_map_json='{"eos_token": "<|im_end|>"}'
    )
    with_decoder = copy_with_edits(directory, tmp_path / "u", settings={"added_tokens_decoder": {}})
    for source in (directory, with_decoder):
        assert (
            load_tokenizer(source).named_tokens["eos_token"]
            == load_auto_tokenizer(source).eos_token
        )


@pytest.mark.parametrize(
    "entries", [[1], {"x": {"content": "a"}}, {"5": {"content": 7}}, {"5": "a"}]
)
def test_load_rejects_malformed_added_tokens_decoder(entries, trained, tmp_path):
    with pytest.raises(InputError, match=r"tokenizer_config\.json.*added_tokens"):
        load_tokenizer(
            copy_with_edits(trained(), tmp_path / "t", settings={"added_tokens_decoder": entries})
        )


@pytest.fixture
def multi_template_directory(trained, tmp_path):
    entries = [{"name": name, "template": source} for name, source in TEMPLATES.items()]
    directory = copy_with_edits(trained(), tmp_path / "two", settings={"chat_template": entries})
    (directory / "chat_template.jinja").unlink()
    return directory


@pytest.mark.slow
def test_named_templates_are_selected_as_in_transformers_and_preserved(
    multi_template_directory, configure, tmp_path, hub
):
    for directory in (
        multi_template_directory,
        *create_derived_tokenizers(multi_template_directory, configure, tmp_path),
    ):
        tokenizer, reference = load_tokenizer(directory), load_auto_tokenizer(directory)
        assert (
            tokenizer.templates
            == reference.chat_template
            == load_tokenizer(reference).templates
            == TEMPLATES
        )
        assert tokenizer.select_chat_template(with_tools=True) == reference.get_chat_template(
            tools=[{}]
        )
    for format in ("tiktoken", "gguf"):
        assert (
            load_tokenizer(export(multi_template_directory, format, tmp_path)[0]).templates
            == TEMPLATES
        )
    push(tmp_path / "hf", "me/t", hub=Hub(token=TOKEN))
    assert load_tokenizer("me/t", hub=Hub(token=TOKEN)).templates == TEMPLATES


def test_compare_reports_missing_named_template(multi_template_directory, tmp_path):
    single_template = copy_with_edits(
        multi_template_directory, tmp_path / "one", chat_template_jinja=TEMPLATES["default"]
    )
    [difference] = compare_tokenizers(
        load_tokenizer(multi_template_directory), load_tokenizer(single_template)
    ).differences
    assert "tool_use" in difference.part and difference.changes_ids


def test_load_rejects_path_traversal_in_template_name(multi_template_directory, tmp_path):
    entries = [{"name": "../../x", "template": "a"}]
    with pytest.raises(InputError, match=re.escape("../../x")):
        load_tokenizer(
            copy_with_edits(
                multi_template_directory, tmp_path / "t", settings={"chat_template": entries}
            )
        )


@pytest.fixture
def deepseek_style_tokenizer(trained, tmp_path):
    """A tokenizer whose FIM tokens have DeepSeek-Coder's literals and are not marked special."""
    spec = json.loads(load_tokenizer(trained()).definition)
    spec["model"]["vocab"] = {DEEPSEEK.get(t, t): id_ for t, id_ in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"][1:4]:
        token.update(content=DEEPSEEK[token["content"]], special=False)
    return copy_with_edits(
        trained(), tmp_path / "deepseek", spec, {"additional_special_tokens": []}
    )


def test_deepseek_fim_tokens_are_recognised_by_eval_fim_extend_and_export(
    deepseek_style_tokenizer, configure, tmp_path
):
    evaluation = evaluate(deepseek_style_tokenizer, "code", baselines=[], hub=Hub(offline=True))
    assert [
        diagnostic.code for diagnostic in evaluation.verdict.findings if "fim" in diagnostic.code
    ] == []
    assert list(FimEncoder(deepseek_style_tokenizer).encode_parts("", "", "")) == [1, 3, 2, 0]
    extended = extend_tokenizer(deepseek_style_tokenizer, 5, configure(), fim=True).folder
    assert (
        load_tokenizer(extended).added_tokens
        == load_tokenizer(deepseek_style_tokenizer).added_tokens
    )
    [path] = export(extended, "gguf", tmp_path)
    ids = GgufVocabulary.from_header(read_gguf_file(path)).role_ids
    assert [ids[f"fim_{role}"] for role in ("pre", "mid", "suf")] == [1, 2, 3]


def test_fim_encoder_encodes_non_special_fim_literal_as_text(deepseek_style_tokenizer):
    code, tokenizer = "s = '<｜fim▁end｜>'", load_tokenizer(deepseek_style_tokenizer)
    ids = FimEncoder(tokenizer).encode_parts(code, "", "")
    assert ids.count(2) == 1 and tokenizer.decode(ids[1:-3]) == code
    assert 2 in tokenizer.encode(code, parse_special=True)


def test_saved_truncation_is_cleared_with_warning(trained, configure, tmp_path, caplog):
    backend = load_tokenizer(trained()).create_backend()
    backend.enable_truncation(4)
    directory = copy_with_edits(trained(), tmp_path / "t", json.loads(backend.to_str()))
    for derived_directory in create_derived_tokenizers(directory, configure, tmp_path):
        assert (
            len(
                Tokenizer.from_file(str(derived_directory / "tokenizer.json")).encode("1234567").ids
            )
            == 7
        )
    assert [r.levelname for r in caplog.records if "truncation" in r.args] == ["WARNING"] * 3


@pytest.mark.slow
def test_nfc_normalizer_is_reported_as_limit_and_does_not_block_push(
    trained, configure, tmp_path, hub, llama, caplog
):
    qwen = copy_with_edits(trained(), tmp_path / "t", {"normalizer": {"type": "NFC"}})
    directory = extend_tokenizer(qwen, 20, configure()).folder
    result = verify(directory, require=["all"], long_runs=False)
    limits = {check.runtime: " ".join(check.limits) for check in result.runtimes}
    assert result.passed and [name for name in limits if "NFC" not in limits[name]] == [
        "transformers"
    ]
    ranks, *_ = (export(directory, format, tmp_path)[0] for format in ("tiktoken", "gguf"))
    assert caplog.text.count("[lossy-normaliser]") == 2
    assert load_tokenizer(ranks).encode("e\u0301") == load_tokenizer(directory).encode("é")
    assert push(directory, "me/t", hub=Hub(token=TOKEN)).commit_url


def test_unusable_tokenizers_and_plain_paths_cause_no_traceback(trained, cli, tmp_path):
    Tokenizer(models.BPE()).save("empty.json")
    run = cli("eval", "empty.json", "--offline")
    assert run.status == 2 and re.search(r"empty\.json.*\b(tokens|vocabulary)\b", run.err)
    Tokenizer(models.WordLevel({"a": 0}, "?")).save("words.json")
    dataset = write_jsonl(tmp_path / "chat.jsonl", [{"prompt": "Q", "completion": "A"}])
    run = cli("scan", dataset, "--tokenizer", "words.json", "--offline")
    assert run.status == 2 and "words.json" in run.err and "encode" in run.err
    (tmp_path / "code").mkdir()
    (tmp_path / "code/a.py").write_text("x = 1\n")
    assert verify(trained(), data=["code"], long_runs=False).probes["your data"] == 1


def test_missing_directory_is_not_looked_up_on_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"artefacts.*codetok train"):
        load_tokenizer("artefacts")
    assert hub.requests == []


def test_repository_with_only_vocab_and_merges_loads_online_and_offline(trained, hub, tmp_path):
    gpt2 = load_tokenizer(trained("gpt2"))
    gpt2.backend.model.save(str(tmp_path))
    hub.models["me/old"] = {
        name: (tmp_path / name).read_bytes() for name in ("vocab.json", "merges.txt")
    }
    for offline in (False, True):
        assert load_tokenizer("me/old", hub=Hub(offline)).merges == gpt2.merges
