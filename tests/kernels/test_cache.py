"""The kernel cache runs only machine code that this user compiled from the loaded source.

Loading kernels relies on Numba's calling convention, so these also test each new Numba version.
"""

import json
import os
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

from codetok.common.cache import DiskCache
from codetok.kernels.jit import kernel
from codetok.kernels.native import fingerprint
from tests.support.environment import ROOT

MODULE = """
from codetok.kernels.jit import inlined, kernel

OFFSET = {offset}

@inlined
def shift(value):
    return value + OFFSET

@kernel
def compute(value):
    return shift(value)
"""
SCRIPT = """
import json, pathlib, sys
import sample
{after_import}
print(json.dumps([sample.compute(0), "numba" in sys.modules]))
"""


@pytest.fixture
def run_sample(tmp_path, monkeypatch):
    """Return a function that calls a kernel in a new process and returns [result, compiled]."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "sample.py").write_text(MODULE.format(offset=1))

    def run(after_import=""):
        command = [sys.executable, "-B", "-c", SCRIPT.format(after_import=after_import)]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT))

    return run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = DiskCache("sample")
    cache.store("key", "cached")
    return cache


def load_entry(cache):
    return cache.load_or_compute("key", str, lambda: "computed")


def test_second_process_loads_a_kernel_without_numba(run_sample, tmp_path):
    assert [run_sample(), run_sample()] == [[1, True], [1, False]]
    entry = max(tmp_path.glob("cache/codetok/kernels/*"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [run_sample(), run_sample()] == [[1, True], [1, False]]


def test_edit_between_import_and_first_call_leaves_no_stale_code(run_sample):
    edit = f"pathlib.Path('sample.py').write_text({MODULE.format(offset=2)!r})"
    assert [run_sample(edit), run_sample()] == [[1, True], [2, True]]


def test_fingerprint_covers_the_numba_version(monkeypatch):
    fingerprints = set()
    for version in ("0.68.0", "0.68.1"):
        monkeypatch.setattr(fingerprint, "version", lambda name, version=version: version)
        fingerprint._describe_toolchain.cache_clear()
        fingerprints.add(fingerprint.compute_fingerprint(load_entry))
    fingerprint._describe_toolchain.cache_clear()
    assert len(fingerprints) == 2


def test_every_kernel_has_the_same_fingerprint_in_each_process():
    script = """
import importlib, pkgutil, codetok.kernels as package
from codetok.kernels.jit import Kernel
for module in pkgutil.iter_modules(package.__path__, "codetok.kernels."):
    values = vars(importlib.import_module(module.name)).values()
    print(*(value._fingerprint for value in values if isinstance(value, Kernel)))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second and len(set(first.split())) >= 20


def test_result_is_not_cached_once_its_sources_have_changed(cache, monkeypatch):
    monkeypatch.setattr("codetok.common.cache.IMPORT_TIME_NS", 0)
    DiskCache("stale", sources="cli/output").store("key", "stale")
    assert not DiskCache("stale", sources="cli/output").contains("key")


def test_cache_is_created_private(cache):
    [entry] = cache.directory.iterdir()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:2])]
    assert modes == [0o600, 0o700, 0o700] and load_entry(cache) == "cached"


@pytest.mark.parametrize("depth", range(3), ids=["entry", "directory", "root"])
@pytest.mark.parametrize("write_bit", [stat.S_IWGRP, stat.S_IWOTH])
def test_entry_that_others_could_write_is_ignored(depth, write_bit, cache):
    [entry] = cache.directory.iterdir()
    path = [entry, *entry.parents][depth]
    path.chmod(path.stat().st_mode | write_bit)
    assert load_entry(cache) == "computed"
    assert not path.stat().st_mode & write_bit and cache.contains("key")


def test_another_users_cache_is_neither_read_nor_written(cache, monkeypatch):
    [entry] = cache.directory.iterdir()
    content, other_user = entry.read_bytes(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert load_entry(cache) == "computed" and entry.read_bytes() == content


def test_entry_renamed_to_another_key_is_ignored(cache):
    [entry] = cache.directory.iterdir()
    cache.store("other", "wrong")
    [other] = set(cache.directory.iterdir()) - {entry}
    other.replace(entry)
    assert load_entry(cache) == "computed"


def test_idle_and_excess_entries_are_evicted(cache, monkeypatch):
    [entry] = cache.directory.iterdir()
    os.utime(entry, (0, time.time() - 31 * 24 * 3600))
    monkeypatch.setattr("codetok.common.cache._MAX_DIRECTORY_BYTES", 300_000)
    for key in "ab":
        cache.store(key, bytes(200_000))
        time.sleep(0.02)  # The order of eviction depends on distinct modification times.
    assert [cache.contains(key) for key in ("key", "a", "b")] == [False, False, True]


def multiply(values, factor=3):
    return np.int32(values[0] * factor)


def test_kernel_sign_extends_its_result_and_binds_keywords():
    compiled, values = kernel(multiply), np.array([-1])
    assert [compiled(values, 1), compiled(values, factor=2), compiled(values)] == [-1, -2, -3]
    with pytest.raises(TypeError, match="scale"):
        compiled(values, scale=2)


@pytest.mark.parametrize(("name", "value"), [("NUMBA_DISABLE_JIT", "1"), ("NUMBA_OPT", "0")])
def test_unsupported_numba_setting_is_an_input_error(name, value, run_sample, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_sample()
    _, exception_type, message = failure.value.output.decode().rpartition("InputError: ")
    assert exception_type and name in message
