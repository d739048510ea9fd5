import pytest
import yaml

from codetok import load_config
from codetok.config import Config, Eval, Output, Source, Training
from codetok.errors import InputError
from tests.support.corpora import write_jsonl
from tests.support.environment import ROOT

SOURCE = "dataset:\n  path: a.jsonl\n"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("dataset:\n  path: a.jsnl\n", ["a.jsnl", "a.jsonl"]),
        (SOURCE + "  text_field: body\n", ["body", "code, text", "dataset.kind", "chat"]),
        (SOURCE + "  text_field: {a: b}\n", ["line 3", "dataset.text_field"]),
        (SOURCE + "\tseed: 1\n", ["line 3", "YAML"]),
        (SOURCE + "  path: b\n", ["line 3", "dataset.path", "line 2"]),
        (SOURCE + "  hf_path: a/b\n", ["line 1", "hf_path"]),
        (SOURCE + "  max_bytes: lots\n", ["dataset.max_bytes", "500MB"]),
        (SOURCE + "  vocab_size: 9\n", ["line 3", "training.vocab_size"]),
        (
            SOURCE + "training:\n  vocab_sise: 9\n",
            ["line 4", "training.vocab_sise", "'vocab_size'"],
        ),
        (SOURCE + "training:\n  splitter: gpt4\n", ["training.splitter", "'qwen2'", "'gpt4'"]),
        (SOURCE + "training:\n  vocab_size: 100\n", ["vocab_size", "100", "266"]),
        (SOURCE + "output:\n  hub_token: hf_secret\n", ["--hub-token"]),
        ("training: {}\n", ["config.yaml:", "dataset"]),
        ("- a\n", ["config.yaml", "codetok init"]),
        ("a: &a [*a]\n", ["config.yaml", "alias"]),
    ],
)
def test_invalid_config_reports_a_single_line_error(cli, tmp_path, content, expected):
    write_jsonl(tmp_path / "a.jsonl", [{"code": "a", "text": "b", "messages": []}])
    (tmp_path / "config.yaml").write_text(content)
    result = cli("train", "--offline")
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert [part for part in expected if part not in result.err] == []
    assert "hf_secret" not in result.err


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("train/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_loads_and_has_no_fallback(recipe):
    assert {source.fallback for source in load_config(recipe).sources} == {None}


def test_default_config_lists_every_key_and_its_default():
    documented = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert documented.keys() == Config.model_fields.keys()
    for name, model in (("training", Training), ("eval", Eval), ("output", Output)):
        assert documented[name].keys() == model.model_fields.keys()
        assert model(**documented[name]) == model()
    undocumented_keys = {"path", "name", "weight"}
    assert Source.model_fields.keys() - documented["dataset"].keys() == undocumented_keys


@pytest.mark.parametrize("change", [{"data": "x"}, {"overrides": ["dataset.path=x"]}])
def test_path_override_replaces_the_entire_source(change):
    assert load_config(ROOT / "config.yaml", **change).dataset == Source(path="x")


def test_overrides_are_parsed_by_key_type():
    changes = ["training.regex=[a-z]+", "dataset.subset=no", "dataset.max_bytes=1.5GiB"]
    config = load_config(ROOT / "config.yaml", [*changes, "training.vocab_size=8,192"])
    assert (config.training.regex, config.training.vocab_size) == ("[a-z]+", 8192)
    assert (config.dataset.subset, config.dataset.max_bytes) == ("no", 3 << 29)


def test_load_config_accepts_a_bom_and_crlf(tmp_path):
    content = SOURCE + "  max_samples: 10_000\ntraining:\n"
    (tmp_path / "c.yaml").write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(tmp_path / "c.yaml").dataset.path == "a.jsonl"


@pytest.mark.parametrize("key", ["streaming", "shuffle_buffer"])
def test_load_config_rejects_removed_keys(key):
    with pytest.raises(InputError, match=f"dataset.{key}"):
        load_config(ROOT / "config.yaml", [f"dataset.{key}=1"])
