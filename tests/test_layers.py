"""Imports follow the layer order, only the CLI prints or exits, and `--help` imports little."""

import ast
import csv
import graphlib
import subprocess
import sys

import grimp
import pytest

import codetok
from codetok.engine.streams import read_records
from tests.support.environment import ROOT


def test_import_contracts_pass():
    command = [sys.executable, "-c", "from importlinter.cli import lint_imports_command as c; c()"]
    run = subprocess.run([*command, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_no_import_cycle_exists():
    graph = grimp.build_graph("codetok", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "codetok.jobs.push" in imports["codetok.jobs.train"], "Lazy imports must be included."
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_only_the_command_line_prints_or_exits():
    calls = [
        (path, ast.unparse(node.func))
        for path in (ROOT / "codetok").rglob("*.py")
        if not path.is_relative_to(ROOT / "codetok/cli")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
    ]
    assert [call for call in calls if call[1] in ("print", "sys.exit", "exit", "SystemExit")] == []


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "codetok", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint(
        {"numpy", "numba", "datasets", "pyarrow", "huggingface_hub", "jinja2"}
    )


def test_no_module_shadows_a_public_function():
    assert set(codetok.__all__).isdisjoint(path.stem for path in (ROOT / "codetok").iterdir())


@pytest.mark.slow
def test_dir_and_mypy_expose_the_public_names(tmp_path):
    assert set(codetok.__all__) <= set(dir(codetok))
    uses = "".join(f"reveal_type(codetok.{name})\n" for name in codetok.__all__)
    (tmp_path / "user.py").write_text(f"import codetok\n{uses}codetok.no_such_name\n")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    mypy_output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert mypy_output.count('Revealed type is "def (') == len(codetok.__all__)
    assert 'has no attribute "no_such_name"' in mypy_output


def test_csv_reader_preserves_the_global_field_size_limit(tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,completion\n{'q ' * 100_000},a\n")
    before = csv.field_size_limit()
    [record] = read_records(codetok.Source(path=str(tmp_path / "a.csv")))
    assert len(record.value["prompt"]) > before == csv.field_size_limit()
