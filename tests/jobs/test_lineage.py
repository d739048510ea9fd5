"""Exclusions and the hold-out apply to the same files in every job, however a path is written."""

import json
import shutil

import pytest
from xxhash import xxh3_64_intdigest

from codetok import (
    Config,
    Hub,
    InputError,
    adapt_model,
    evaluate,
    export,
    extend_tokenizer,
    load_tokenizer,
    prune_tokenizer,
    train_tokenizer,
)
from codetok.eval.suite import Suite
from tests.support.corpora import make_tree, write_jsonl
from tests.support.directories import write_model_directory
from tests.support.runs import build_config, run_training, train_to_directory
from tests.support.shards import build_pack_config, read_chunks, run_pack

SETTINGS = {"exclude": ["/api/private"], "holdout": 0.3}
PRIVATE = "private_text = 1\n"


@pytest.fixture
def company(short_documents, tmp_path, monkeypatch):
    """Create a tree with two projects, and return its texts by path, except the private file."""
    monkeypatch.chdir(tmp_path)
    texts = short_documents[::12][:60]
    files = {
        f"{('api', 'web')[index % 2]}/src/f{index}.py": text for index, text in enumerate(texts)
    }
    make_tree(tmp_path / "company", files | {"api/private/a.py": PRIVATE})
    return files


@pytest.fixture
def tokenizer(company, tmp_path):
    return train_to_directory("company", tmp_path / "tokenizer", SETTINGS, vocab_size=500)


def read_held_out(directory):
    lines = (directory / "heldout.jsonl").read_text().splitlines()
    return {json.loads(line)["text"] for line in lines}


def pack_splits(tokenizer, out, *sources):
    run_pack(tokenizer, out, *sources, seq_len=4096, fim_rate=0)
    loaded = load_tokenizer(tokenizer)
    splits = ("train", "validation")
    return [{text.decode() for text, _ in read_chunks(out, loaded, split)} for split in splits]


@pytest.mark.parametrize(
    ("path", "prefix"),
    [
        ("company/*", ""),
        ("company/**/*.py", ""),
        ("./company/web/..", ""),
        ("link", ""),
        (["company/api", "company/web"], ""),
        ("company/api", "api/"),
        ("company/api/*", "api/"),
    ],
    ids=str,
)
def test_pack_applies_lineage_under_any_path(path, prefix, company, tokenizer, tmp_path):
    (tmp_path / "link").symlink_to("company")
    texts = {text for name, text in company.items() if name.startswith(prefix)}
    held_out = read_held_out(tokenizer) & texts
    assert len(held_out) > 2
    assert pack_splits(tokenizer, tmp_path / "out", {"path": path}) == [texts - held_out, held_out]


@pytest.mark.parametrize("holdout_by", [None, "folder"])
def test_pack_applies_lineage_to_a_subdirectory_of_its_source(holdout_by, company, tmp_path):
    shutil.copytree("company", "all/company")
    make_tree(tmp_path / "all", {"other/a.py": "other = 1\n"})
    settings = SETTINGS | {"holdout_by": holdout_by, "holdout": 0.5}
    if holdout_by:  # This fraction lies between the hashes of the two directories' names.
        settings["holdout"] = (xxh3_64_intdigest(b"api") + xxh3_64_intdigest(b"web")) / 2**65
    directory = train_to_directory("all/company", tmp_path / "tokenizer", settings, vocab_size=500)
    held_out = read_held_out(directory)
    expected = [{*company.values(), "other = 1\n"} - held_out, held_out]
    assert held_out and pack_splits(directory, tmp_path / "out", "all") == expected


@pytest.mark.parametrize("next_job", ["adapt", "prune", "extend", "export", "counts"])
def test_lineage_is_carried_forward(next_job, company, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.jobs.adapt.verify", lambda *args, **kwargs: None)
    config = build_pack_config({"path": "company", **SETTINGS})
    extended = extend_tokenizer(trained(), 50, config, out=tmp_path / "extended").folder
    result = tmp_path / "result"
    if next_job == "adapt":
        adapt_model(write_model_directory(trained(), tmp_path / "model"), extended, result)
    elif next_job == "prune":
        prune_tokenizer(extended, 1500, build_pack_config("company"), out=result)
    elif next_job == "extend":
        extend_tokenizer(
            extended, special=["<think>"], config=build_pack_config("company"), out=result
        )
    elif next_job == "export":
        export(extended, "hf", result)
    else:
        run_training(extended, result, {"kind": "counts"}, vocab_size=500)
    held_out = read_held_out(extended)
    expected = [set(company.values()) - held_out, held_out]
    assert held_out and pack_splits(result, tmp_path / "out", "company") == expected
    assert next_job != "prune" or read_held_out(result) == held_out
    assert str(tmp_path) not in (result / "lineage.json").read_text()


def test_exclude_accumulates_until_it_is_cleared(company, tokenizer, tmp_path):
    def pack_texts(**settings):
        return set.union(
            *pack_splits(tokenizer, tmp_path / "out", {"path": "company/api", **settings})
        )

    api_texts = {text for name, text in company.items() if name.startswith("api/")}
    assert pack_texts(exclude=["f0.py"]) == api_texts - {company["api/src/f0.py"]}
    assert pack_texts(exclude=[]) == api_texts | {PRIVATE}
    with pytest.raises(InputError, match=r"dataset\.exclude=\[\]"):
        run_pack(tokenizer, tmp_path / "out", "company/api/private")


def test_mixture_sources_that_share_a_root_keep_their_own_files(company, tmp_path):
    sources = [
        {
            "path": "company",
            "name": "api",
            "include": "api/**",
            "exclude": "private",
            "holdout": 0.5,
        },
        {"path": "company", "name": "rest", "exclude": "api", "holdout": 0.2},
    ]
    config = Config(
        **build_config("", tmp_path / "tokenizer", vocab_size=500) | {"dataset": sources}
    )
    directory = train_tokenizer(config).folder
    expected = [set(company.values()) - read_held_out(directory), read_held_out(directory)]
    assert pack_splits(directory, tmp_path / "same", *sources) == expected
    assert pack_splits(directory, tmp_path / "whole", "company") == expected


def test_editing_a_file_keeps_its_split(company, tokenizer, tmp_path):
    held_out = read_held_out(tokenizer)
    make_tree(tmp_path / "company", {name: f"{text}\n" for name, text in company.items()})
    edited = {f"{text}\n" for text in held_out}
    assert len(edited) > 5 and pack_splits(tokenizer, tmp_path / "out", "company")[1] == edited
    run_training("company", tokenizer, SETTINGS, vocab_size=500)
    assert read_held_out(tokenizer) == edited


def test_split_depends_on_repository_not_source_root(company, tmp_path):
    for name in ("api", "web"):
        (tmp_path / f"company/{name}/.git").mkdir()
    root_run = train_to_directory("company", tmp_path / "whole", SETTINGS, vocab_size=400)
    subtree_run = train_to_directory("company/web/src", tmp_path / "part", SETTINGS, vocab_size=400)
    web_texts = {text for name, text in company.items() if name.startswith("web/")}
    assert set() < read_held_out(subtree_run) == read_held_out(root_run) & web_texts


def test_moved_held_out_file_is_excluded_from_training(company, tokenizer, tmp_path):
    (tmp_path / "company/web").rename(tmp_path / "company/site")
    training, _ = pack_splits(tokenizer, tmp_path / "out", "company")
    assert training and training.isdisjoint(read_held_out(tokenizer))


def test_one_data_file_inherits_the_settings_of_its_directory(short_documents, tmp_path):
    rows = [
        {"code": text, "repo": f"r{index % 9}"} for index, text in enumerate(short_documents[:60])
    ]
    write_jsonl(tmp_path / "data/a.jsonl", rows[:30])
    second = write_jsonl(tmp_path / "data/b.jsonl", rows[30:])
    settings = {"text_field": "code", "holdout_by": "repo", "holdout": 0.4}
    directory = train_to_directory(
        tmp_path / "data", tmp_path / "tokenizer", settings, vocab_size=400
    )
    held_out = read_held_out(directory) & set(short_documents[30:60])
    assert held_out and pack_splits(directory, tmp_path / "out", second)[1] == held_out
    other = write_jsonl(tmp_path / "other.jsonl", rows)
    with pytest.raises(InputError, match="holdout_by=repo"):
        run_pack(
            directory, tmp_path / "out", {"path": [str(second), str(other)], "text_field": "code"}
        )


@pytest.mark.parametrize(
    ("path", "document_count", "was_trained_on"),
    [("company/api", 30, True), ("company/api/private", 1, False)],
)
def test_eval_applies_lineage(path, document_count, was_trained_on, tokenizer, tmp_path):
    export(tokenizer, "hf", tmp_path / "copy")
    suite = Suite(datasets=[{"path": path}], baselines=[])
    [dataset] = evaluate(tmp_path / "copy", suite, hub=Hub(offline=True)).datasets
    assert (dataset.documents, dataset.was_trained_on) == (document_count, was_trained_on)


@pytest.mark.parametrize(
    "content", ["{", '{"format_version": 2}', '{"format_version": 1, "jobs": 3}']
)
def test_corrupt_lineage_is_an_input_error(content, tokenizer, tmp_path):
    (tokenizer / "lineage.json").write_text(content)
    with pytest.raises(InputError, match=r"lineage\.json"):
        run_pack(tokenizer, tmp_path / "out", "company")


def test_saved_counts_are_not_reused_after_a_rename(company, tmp_path):
    make_tree(tmp_path / "company", {"web/a.lock": "a"})
    run_training("company", tmp_path / "tokenizer", vocab_size=400)
    (tmp_path / "company/web").rename(tmp_path / "company/www")
    run_training("company", tmp_path / "tokenizer", vocab_size=400)
    assert "company/www/a.lock" in (tmp_path / "tokenizer/left_out.jsonl").read_text()
