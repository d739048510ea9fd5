"""The manual's commands run verbatim, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from codetok.artefact.manifest import read_manifest
from codetok.cli import COMMANDS
from tests.support.environment import (
    ROOT,
    SMOLLM2,
    require_hub_tokenizer,
    require_library,
    require_program,
)

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Regular expressions for the output that each page documents.
EXPECTED = {
    "README.md": [r"bits per byte\D*\d\.\d+", r"\nOK"],
    "docs/api.md": [re.escape("['if x:', '<|endoftext|>'] one text")],
    "docs/guides/pretraining.md": [
        r"(?i)padding\D*\d+\.\d%",
        r"\brich\b.*\d\.\d\d bytes",
        r"metadata[^,\n]*model\.gguf|model\.gguf[^,\n]*metadata",
    ],
    "docs/guides/extending.md": [
        r"\d% fewer",
        r"Instruct writes: from codetok\.tokenizer\.loaded import LoadedTokenizer",
        r"\d chat .*sft\.jsonl",
        r"tensors[^,\n]*tuned\.gguf|tuned\.gguf[^,\n]*tensors",
    ],
    "docs/guides/diagnosing.md": [
        "GPT2Tokenizer",
        r"metadata[^,\n]*given\.gguf|given\.gguf[^,\n]*metadata",
        "MAX_SEQ_LENGTH",
    ],
}


def iter_script_blocks(page):
    """Yield the page's code blocks as shell commands, except for those that install packages."""
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield f"python <<'END'\nimport codetok\n{block}END"
        elif not block.startswith("pip install"):
            yield re.sub(
                r"(?m)^(.*?) +# exit status (\d)$", r"s=0; \1 || s=$?; test $s = \2", block
            )


@pytest.mark.parametrize("name", EXPECTED)
def test_manual_commands_run_verbatim(name, tmp_path):
    require_library("torch"), require_program("llama-tokenize"), require_hub_tokenizer(SMOLLM2)
    for directory in ("codetok", "examples", "eval", "train"):
        shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("main.py", "config.yaml"):
        shutil.copy(ROOT / file, tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.run(
        ["bash", "-e", "-c", "\n".join(iter_script_blocks(ROOT / name))],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "COLUMNS": "400", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:]
    assert [pattern for pattern in EXPECTED[name] if not re.search(pattern, run.stdout)] == []
    if name == "docs/guides/pretraining.md":  # `train` reuses the counts that `sweep` saved.
        manifest = read_manifest(tmp_path / "tokenizer")
        assert manifest.bytes_read == 0 < manifest.bytes_reused
    assert "adapted writes: from codetok.tokenizer.loaded import LoadedTokenizer" not in run.stdout


def read_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_manual_links_resolve_to_a_page_and_an_anchor():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text())
    ]
    targets = [
        (page.name, page.parent / file if file else page, anchor) for page, file, anchor in links
    ]
    broken = [t for t in targets if not t[1].exists() or (t[2] and t[2] not in read_anchors(t[1]))]
    assert len(links) > 100 and broken == []


def test_help_groups_every_command_by_category(cli):
    sections = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", cli("--help").out)
    listed = {
        category: tuple(re.findall(r"(?m)^  (\w+)", rows))
        for category, rows in sections
        if category != "Options"
    }
    modules = {path.stem for path in (ROOT / "codetok/cli/commands").glob("[a-z]*.py")}
    assert listed == COMMANDS and {name for names in listed.values() for name in names} == modules
