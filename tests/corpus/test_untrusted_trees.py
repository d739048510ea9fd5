"""Reading a tree runs none of its programs, stays inside it, and ignores what git ignores."""

import os
import subprocess
from pathlib import Path

import pytest

from codetok import Source, documents
from codetok.corpus.read import find_corpus
from tests.support.corpora import make_tree, read_texts, write_jsonl
from tests.support.environment import require_program
from tests.support.shards import build_pack_config


@pytest.fixture
def git(tmp_path, monkeypatch):
    """Return a function that runs git with an empty home directory."""
    executable = require_program("git")
    monkeypatch.setenv("HOME", str(make_tree(tmp_path / "home", {".gitconfig": ""})))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    options = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    options += ["-c", "protocol.file.allow=always"]

    def run_git(directory, *arguments, check=True):
        command = [executable, *options, *map(str, arguments)]
        return subprocess.run(
            command, cwd=directory, capture_output=True, text=True, check=check
        ).stdout

    return run_git


def create_repository(git, directory, files):
    make_tree(directory, files)
    for arguments in (["init"], ["add", "--force", "."], ["commit", "-m", "Initial"]):
        git(directory, *arguments)
    return directory


def list_relative_paths(root):
    return {file.relative_path for file in find_corpus(Source(path=str(root))).listing.files}


def test_sparse_index_does_not_run_the_promisor_remote(git, tmp_path):
    files = {".gitignore": "*.log\n", "a.py": "a", "tracked.log": "b", "hidden/b.py": "c"}
    tree = create_repository(git, tmp_path / "tree", files)
    object_id = git(tree, "rev-parse", "HEAD:hidden").strip()
    git(tree, "sparse-checkout", "set", "--cone", "--sparse-index")
    (tree / ".git/objects" / object_id[:2] / object_id[2:]).unlink()
    marker = tmp_path / "executed"
    for key, value in {
        "remote.origin.url": tmp_path / "absent",
        "remote.origin.promisor": "true",
        "remote.origin.uploadpack": f"touch {marker}; false",
        "protocol.file.allow": "always",
    }.items():
        git(tree, "config", key, value)
    assert list_relative_paths(tree) == {".gitignore", "a.py", "tracked.log"}
    assert not marker.exists()
    git(tree, "ls-files", check=False)
    assert marker.exists(), "The fixture must trigger the command under plain git."


def test_fsmonitor_and_a_git_program_in_the_tree_are_not_run(git, tmp_path, monkeypatch):
    script = f"#!/bin/sh\ntouch {tmp_path / 'executed'}\n"
    tree = create_repository(
        git, tmp_path / "tree", {".gitignore": "*.log\n", "a.log": "a", "git": script}
    )
    (tree / "git").chmod(0o755)
    git(tree, "config", "core.fsmonitor", tree / "git")
    monkeypatch.setenv("PATH", f".{os.pathsep}{os.environ['PATH']}")
    assert "a.log" in list_relative_paths(tree)
    assert not (tmp_path / "executed").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a directory's owner needs root")
def test_safe_directory_applies_to_another_users_repository(git, tmp_path, caplog):
    tree = create_repository(git, tmp_path / "tree", {".gitignore": "*.log\n", "a.log": "a"})
    os.chown(tree, 12345, 12345)
    assert list_relative_paths(tree) == {".gitignore"}
    assert "safe.directory" in caplog.text


@pytest.mark.parametrize("layout", ["worktree", "submodule", "default global", "configured global"])
def test_exclude_files_outside_the_tree_apply_as_in_git(layout, git, tmp_path):
    tree = create_repository(git, tmp_path / "main", {"a.py": "a", "tracked.txt": "b"})
    if layout == "worktree":
        git(tree, "worktree", "add", tmp_path / "linked")
        tree = tmp_path / "linked"
    elif layout == "submodule":
        outer = create_repository(git, tmp_path / "outer", {"b.py": "b"})
        git(outer, "submodule", "add", tree, "inner")
        tree = outer / "inner"
    exclude_file = tree / git(tree, "rev-parse", "--git-path", "info/exclude").strip()
    if layout == "default global":
        exclude_file = Path.home() / ".config/git/ignore"
    elif layout == "configured global":
        exclude_file = Path.home() / "my-ignores"
        git(tree, "config", "--global", "core.excludesFile", "~/my-ignores")
    make_tree(exclude_file.parent, {exclude_file.name: "*.txt\n/private/\n"})
    make_tree(tree, {"notes.txt": "c", "private/c.py": "d", "new.py": "e"})
    expected = set(git(tree, "ls-files", "--cached", "--others", "--exclude-standard").split())
    assert list_relative_paths(tree) == expected == {"a.py", "tracked.txt", "new.py"}


@pytest.mark.parametrize("clean", ["auto", False])
@pytest.mark.parametrize("pattern", ["", "/*"])
def test_symlink_is_filtered_by_its_target(clean, pattern, tmp_path):
    files = {".env": "A=1", "private/b.py": "b", "a.py": "a", "other.txt": "linked"}
    tree = make_tree(tmp_path / "tree", files)
    make_tree(tmp_path, {"outside.py": "outside"})
    links = {
        "out.py": "../outside.py",
        "env.py": ".env",
        "b.py": "private/b.py",
        "ok.py": "other.txt",
    }
    for name, target in links.items():
        (tree / name).symlink_to(target)
    keys = {"path": f"{tree}{pattern}", "include": "*.py", "exclude": "private", "clean": clean}
    assert {d.text for d in documents(build_pack_config(keys), split="all")} == {"a", "linked"}
    listed = find_corpus(Source(**keys), for_training=True).listing.skip_stats.locations
    assert listed["symlink to a file outside the tree"] == [str(tree / "out.py")]


def test_symlinked_data_files_are_read(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in "ab":
        (tmp_path / f"snapshot/{name}.jsonl").symlink_to(write_jsonl(tmp_path / name, [name]))
    assert read_texts(tmp_path / "snapshot") == ["a", "b"]


def test_recursive_glob_does_not_enter_symlinked_directories(tmp_path):
    tree = make_tree(tmp_path / "g", {"a.py": "a", "sub/b.py": "b", ".hidden/c.py": "c"})
    for name in ("first", "second"):
        (tree / name).symlink_to(".")
    assert read_texts(tree / "**/*.py") == ["a", "b"]
