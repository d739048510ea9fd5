import json
import re
import shlex
import sys

import pytest
import yaml

from codetok import Hub, InputError, load_tokenizer
from codetok.jobs.export import write_exports
from codetok.publish.upload import check_push
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.directories import (
    copy_with_edits,
    write_model_directory,
    write_tokenizer_directory,
)
from tests.support.model_hub import TOKEN

PUSH_FLAGS = ("--repo", "me/t", "--hub-token", TOKEN)
CORE_FILES = ["README.md", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]


def build_manifest_json(**fields):
    return json.dumps({"format_version": 1, "made_by": "train", "splitter": "qwen2"} | fields)


@pytest.fixture
def small_tokenizer(tmp_path, monkeypatch):
    """A small tokenizer. For speed, tiktoken and llama.cpp are unavailable to `verify`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    return write_tokenizer_directory(tmp_path / "my tokenizer", "a|b")


def test_push_uploads_only_listed_files_and_they_load(trained, hub, cli, tmp_path):
    secret = tmp_path / "secret-project"
    sources = [{"name": str(secret)}, {"name": "x", "hf_path": "org/code", "revision": "b" * 40}]
    directory = copy_with_edits(
        trained("gpt2"),
        tmp_path / "out",
        settings={"name_or_path": str(secret)},
        manifest_json=build_manifest_json(sources=sources, base="secret-project/base"),
        counts_parquet="secret-project",
        report_html="secret-project",
    )
    write_exports(directory, ["tiktoken", "gguf"])
    for name in ("tokenizer.json", "chat_template.jinja"):  # Make the exports stale.
        (directory / name).write_bytes((trained() / name).read_bytes())
    (directory / "previous").mkdir()
    (directory / "report.html").unlink()  # The evaluation below would refuse to overwrite it.
    write_jsonl(
        directory / "heldout.jsonl", [{"source": str(secret), "text": "secret-project = 1"}]
    )
    data = write_jsonl(secret / "secret-project.jsonl", ["secret_project = 1\n"] * 3)
    baseline = write_tokenizer_directory(secret / "baseline", "a|b")
    assert (
        cli(
            "eval",
            directory,
            "--data",
            data,
            "--baseline",
            baseline,
            "--out",
            directory,
            "--offline",
        ).status
        == 0
    )

    run = cli("push", directory, *PUSH_FLAGS)
    files = hub.models["me/t"]
    assert run.status == 0 and hub.commit_count == 1 and hub.private["me/t"]
    exports = ["tokenizer.gguf", "tokenizer.tiktoken", "tokenizer.tiktoken.json"]
    assert sorted(files) == sorted(CORE_FILES + exports)
    for content in (*files.values(), (run.out + run.err).encode()):
        assert b"secret-project" not in content and TOKEN.encode() not in content
    assert not any(str(tmp_path).encode() in content for content in files.values())
    card, evaluation = (
        files["README.md"].decode(),
        json.loads((directory / "eval.json").read_text()),
    )
    assert yaml.safe_load(card.split("---")[1])["datasets"] == ["org/code"]
    assert f"| {evaluation['compression'][0]['bytes_per_token']:.2f} |" in card

    text, original = read_stdlib_documents()[0], load_tokenizer(trained())
    reloaded = load_tokenizer("me/t")
    assert (
        reloaded.encode(text) == original.encode(text)
        and reloaded.chat_template == original.chat_template
    )
    for name in exports:
        (tmp_path / name).write_bytes(files[name])
    assert load_tokenizer(tmp_path / "tokenizer.tiktoken").encode(text) == original.encode(text)


def test_card_omits_evaluation_of_another_tokenizer(small_tokenizer, cli):
    other = {"name": "t", "label": "t", "role": "ours", "vocab_size": 1, "sha256": "0"}
    metrics = {"format_version": 1, "tokenizers": [other], "datasets": [], "compression": []}
    before = cli("push", small_tokenizer, "--repo", "me/t", "--dry-run", "--offline")
    (small_tokenizer / "eval.json").write_text(json.dumps(metrics))
    run = cli("push", small_tokenizer, "--repo", "me/t", "--dry-run", "--offline")
    assert run.status == 0 and run.out == before.out
    assert "eval.json" in run.err and "eval.json" not in before.err


def test_dry_run_needs_no_token_and_sends_no_requests(small_tokenizer, hub, cli):
    run = cli("push", small_tokenizer, "--set", "output.hub_repo_id=me/t", "--dry-run")
    assert run.status == 0 and "tokenizer_config.json" in run.out and "(private)" in run.out
    assert "| llama.cpp |  | not checked |" in run.out and r"`<\|endoftext\|>`" in run.out
    assert hub.requests == []


@pytest.mark.parametrize(
    ("edits", "reason", "card"),
    [
        ({"manifest_json": build_manifest_json(demonstration=True)}, "--data", rb"\*\*.*Python"),
        ({"spec": {"normalizer": {"type": "NFKC"}}}, "[lossy]", rb"\*\*.*verification"),
        ({"settings": {"pad_token": "<nothing>"}}, "transformers", rb"\*\*.*verification"),
    ],
)
def test_blocked_push_requires_force(edits, reason, card, small_tokenizer, hub, cli, tmp_path):
    directory = copy_with_edits(small_tokenizer, tmp_path / "t", **edits)
    run = cli("push", directory, *PUSH_FLAGS)
    assert (
        run.status == 1
        and reason in run.err
        and re.search("--force$|--allow [a-z-]+$", run.err)
        and hub.models == {}
    )
    assert cli("push", directory, *PUSH_FLAGS, "--force").status == 0
    assert re.search(card, hub.models["me/t"]["README.md"])


@pytest.mark.slow
@pytest.mark.parametrize("failure", [429, 500, "drop"])
@pytest.mark.parametrize("step", ["whoami", "repos/create", "/commit/"])
def test_push_retries_transient_errors(failure, step, small_tokenizer, hub, cli):
    failures = [failure, failure]
    hub.inject_failure = lambda request: (
        failures.pop() if failures and step in request.path else None
    )
    assert cli("push", small_tokenizer, *PUSH_FLAGS).status == 0
    assert failures == [] and hub.commit_count == 1 and len(hub.waits) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (401, "HTTP 401"),
        (403, "HTTP 403"),
        (429, "429"),
        (500, "500"),
        ("drop", "connection"),
    ],
)
def test_persistent_error_prints_retry_command(
    failure, message, small_tokenizer, hub, cli, monkeypatch
):
    before = {path: path.read_bytes() for path in small_tokenizer.iterdir()}
    hub.inject_failure = lambda request: failure if "/commit/" in request.path else None
    run = cli("push", small_tokenizer, *PUSH_FLAGS, "--public")
    assert run.status == 1 and message in run.err and TOKEN not in run.err
    assert {path: path.read_bytes() for path in small_tokenizer.iterdir()} == before
    hub.inject_failure = lambda request: None
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert cli(*shlex.split(run.err[run.err.rindex("codetok push") :])[1:]).status == 0
    assert "tokenizer.json" in hub.models["me/t"] and not hub.private["me/t"]


def test_check_push_retries_after_timeout(hub, monkeypatch):
    monkeypatch.setattr("codetok.publish.upload.TIMEOUT_SECONDS", 0.5)
    failures = ["hang"]
    hub.inject_failure = lambda request: (
        failures.pop() if failures and "whoami" in request.path else None
    )
    assert check_push("t", Hub(token=TOKEN)).repo_id == "me/t" and hub.waits


def test_check_push_uses_cached_token(hub, tmp_path):
    with pytest.raises(InputError, match="HF_TOKEN"):
        check_push("team/t", Hub())
    (tmp_path / "hf-home").mkdir()
    (tmp_path / "hf-home" / "token").write_text(TOKEN + "\n")
    assert check_push("team/t", Hub()).repo_id == "team/t"
    assert {request.method for request in hub.requests} <= {"GET", "HEAD"}


@pytest.mark.parametrize(
    ("repo", "role", "message"),
    [
        (None, "write", "output.hub_repo_id"),
        ("me/a b", "write", "me/a b.*your-name/"),
        ("me/a/b", "write", "me/a/b.*your-name/"),
        ("other/t", "write", "'other'.*me, team"),
        ("Club/t", "write", "read.*'Club'|'Club'.*read"),
        ("me/t", "read", "read.*HF_TOKEN"),
        ("me/open", "write", "me/open.*--public"),
    ],
)
def test_check_push_rejects_invalid_target(repo, role, message, hub):
    hub.role, hub.models["me/open"], hub.private["me/open"] = role, {}, False
    with pytest.raises(InputError, match=message):
        check_push(repo, Hub(token=TOKEN))


def test_push_reports_invalid_token_and_offline_mode(small_tokenizer, hub, cli):
    run = cli("push", small_tokenizer, *PUSH_FLAGS, "--offline")
    assert run.status == 1 and "offline" in run.err and hub.requests == []
    run = cli("push", small_tokenizer, "--repo", "me/t", "--hub-token", "hf_wrong")
    assert run.status == 1 and "HTTP 401" in run.err and "hf_wrong" not in run.err


def test_push_warns_about_stale_repository_files(small_tokenizer, hub, cli):
    hub.models["me/t"], hub.private["me/t"] = {"tokenizer.gguf": b"", "config.json": b""}, True
    stderr = cli("push", small_tokenizer, *PUSH_FLAGS).err
    assert "tokenizer.gguf" in stderr and "codetok verify me/t" in stderr


def test_push_replaces_only_unedited_generated_card(small_tokenizer, hub, cli, tmp_path):
    cli("push", small_tokenizer, *PUSH_FLAGS)
    generated = hub.models["me/t"]["README.md"]
    without_checksum = generated.partition(b"\n<!--")[0]
    licensed = generated.replace(b"tags:", b"license: mit\ntags:")
    other = write_tokenizer_directory(tmp_path / "other", "c|d")
    for card, is_kept in (
        (generated, False),
        (without_checksum, True),
        (licensed, True),
        (generated.replace(b"\n# ", b"\n# My "), True),
        (b"# Mine", True),
    ):
        hub.models["me/t"]["README.md"] = card
        run = cli("push", other, *PUSH_FLAGS)
        assert run.status == 0
        assert (hub.models["me/t"]["README.md"] == card) == ("model card" in run.err) == is_kept


def test_push_to_mismatched_model_requires_force(small_tokenizer, hub, cli, tmp_path):
    model = write_model_directory(small_tokenizer, tmp_path / "model")
    hub.models["me/t"], hub.private["me/t"] = (
        {p.name: p.read_bytes() for p in model.iterdir()},
        True,
    )
    hub.models["me/t"]["additional_chat_templates/rag.jinja"] = b"{{ 1 }}"
    run = cli("push", write_tokenizer_directory(tmp_path / "other", "c|d"), *PUSH_FLAGS)
    assert run.status == 1 and re.search("vocabulary.*--force$", run.err) and hub.commit_count == 0
    with pytest.raises(InputError, match=r"me/t.*weights"):
        check_push("me/t", Hub(token=TOKEN))
    run = cli("push", tmp_path / "other", *PUSH_FLAGS, "--force")
    assert run.status == 0 and "additional_chat_templates/rag.jinja" in run.err
    del hub.models["me/t"]["additional_chat_templates/rag.jinja"]
    assert cli("push", tmp_path / "other", *PUSH_FLAGS).status == 0


def test_push_waits_for_rate_limit_reset(small_tokenizer, hub, cli):
    failures = [(429, {"RateLimit": '"api";r=0;t=25'}, {"error": "slow down"})]
    hub.inject_failure = lambda request: (
        failures.pop() if failures and "/commit/" in request.path else None
    )
    assert cli("push", small_tokenizer, *PUSH_FLAGS).status == 0
    assert hub.commit_count == 1 and max(hub.waits) >= 25


def test_push_retries_gateway_error_during_card_validation(small_tokenizer, hub, cli):
    route, pages = hub.route, [(502, {}, b"<html>Bad gateway</html>")]
    hub.route = lambda request: pages.pop() if pages and "yaml" in request.path else route(request)
    assert cli("push", small_tokenizer, *PUSH_FLAGS).status == 0 and pages == []


def test_push_strips_hub_token_from_tokenizer_config(small_tokenizer, hub, cli, tmp_path):
    secret = "hf_" + "ab12" * 9
    directory = copy_with_edits(
        small_tokenizer, tmp_path / "t", settings={"token": secret, "use_auth_token": secret}
    )
    assert cli("push", directory, *PUSH_FLAGS).status == 0
    assert not any(secret.encode() in content for content in hub.models["me/t"].values())
