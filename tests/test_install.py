"""Installation outside the checkout, with no config file in the working directory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from codetok.artefact.provenance import FALLBACK_NOTICE
from tests.support.environment import ROOT, require_program

pytestmark = pytest.mark.slow

UV = [sys.executable, "-m", "uv", "-q"]


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Copy the working tree, without ignored files, into a new git repository."""
    git, directory = require_program("git"), tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "config.yaml", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    for name in ("codetok", "train", "eval"):
        shutil.copytree(ROOT / name, directory / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run_command(git, *arguments, cwd=directory)
    return directory


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_train_and_init_run_from_an_installed_package(origin, repository, tmp_path):
    package = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run_command(
            *UV, "build", "--wheel", "--python", sys.executable, "-o", tmp_path / "dist", repository
        )
        (package,) = (tmp_path / "dist").glob("*.whl")
    site, home = tmp_path / "site", tmp_path / "home"
    run_command(
        *UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, package
    )
    home.mkdir()
    process_options = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run_command(
        sys.executable, "-c", "import codetok; print(codetok.__file__)", **process_options
    )
    assert {path.name for path in site.glob("*/") if "." not in path.name} == {"bin", "codetok"}

    command = [site / "bin/codetok", "train", "--run-eval", "--offline"]
    output = run_command(*command, "--set", "dataset.max_samples=150", **process_options)
    assert FALLBACK_NOTICE in " ".join(output.split())  # The summary wraps long lines.
    assert json.loads((home / "artefacts/manifest.json").read_text())["demonstration"]
    rows = json.loads((home / "artefacts/eval.json").read_text())["compression"]
    assert rows[0]["bytes_per_token"] == pytest.approx(rows[0]["bytes"] / rows[0]["tokens"])

    (home / "config.yaml").write_text("mine")
    run_command(site / "bin/codetok", "init", **process_options)
    assert (home / "config.yaml").read_text() == "mine"
    for default in (*repository.glob("train/*.yaml"), *repository.glob("eval/*.yaml")):
        assert (home / default.relative_to(repository)).read_bytes() == default.read_bytes()
