"""`Encoder` is consistent across the kernel and fallback paths, copies and forks."""

import copy
import pickle
import subprocess
import sys

import pytest

from codetok import Encoder, FimEncoder, load_tokenizer
from codetok.common.cache import DiskCache
from codetok.encoding import encoder as encoder_module
from codetok.encoding.tables import load_encoder_tables
from codetok.kernels.native.machine import link_object_code
from tests.support.environment import ROOT

EOS = "<|endoftext|>"
COPY_METHODS = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deep": copy.deepcopy}


@pytest.fixture(params=["kernels", "tokenizers"])
def uses_kernels(request, monkeypatch):
    threshold = 0 if request.param == "kernels" else 10**12
    monkeypatch.setattr(encoder_module, "MIN_BYTES_FOR_KERNELS", threshold)
    monkeypatch.setattr(encoder_module, "_MIN_BYTES_FOR_TABLES", threshold)
    return request.param == "kernels"


@pytest.mark.parametrize("copy_method", COPY_METHODS)
def test_copied_encoder_encodes_special_literals_as_text(copy_method, uses_kernels, trained):
    encoder = Encoder(trained())
    encoder.tokenizer.encode("x")
    expected = encoder.encode(EOS).tolist()
    encoder_copy = COPY_METHODS[copy_method](encoder)
    assert encoder_copy.encode(EOS).tolist() == expected
    assert 0 not in expected and encoder_copy.encode(EOS, parse_special=True).tolist() == [0]
    assert encoder_module.uses_kernels(encoder_copy) == uses_kernels


@pytest.mark.parametrize("copy_method", COPY_METHODS)
def test_copied_tokenizer_and_fim_encoder_encode_special_literals_as_text(
    copy_method, uses_kernels, trained
):
    tokenizer = load_tokenizer(trained())
    text_ids = tokenizer.encode(EOS)
    assert COPY_METHODS[copy_method](tokenizer).encode(EOS) == text_ids != [0]
    fim = FimEncoder(tokenizer, fim_rate=0)
    assert COPY_METHODS[copy_method](fim).encode(EOS) == [*text_ids, 0]


def run_in_subprocess(code, *arguments):
    """Run `code` in a new process, with no kernels loaded, and return its split stdout."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


@pytest.mark.slow
def test_text_over_the_fallback_limit_encodes_consistently(trained):
    code = "import codetok, sys; e = codetok.Encoder(sys.argv[1]);"
    code += "print(*(len(e.encode('中' * 3_500_000)) for _ in range(2)))"
    assert run_in_subprocess(code, trained()) == [str(3 * 3_500_000)] * 2


# The thread pauses in the function named by argv[2], so that the main thread forks during loading.
FORK_SCRIPT = """
import os, signal, sys, threading, time
import codetok

encoder, is_loading = codetok.Encoder(sys.argv[1]), threading.Event()

def pause(frame, event, argument):
    if frame.f_code.co_name == sys.argv[2] and not is_loading.is_set():
        is_loading.set()
        time.sleep(0.5)

threading.settrace(pause)
thread = threading.Thread(target=encoder.encode, args=("x = 1\\n" * 800_000,))
thread.start()
assert is_loading.wait(100)
if not (child := os.fork()):
    signal.alarm(60)
    print(len(encoder.encode("x = 1")), flush=True)
    os._exit(0)
os.waitpid(child, 0)
thread.join()
print(len(encoder.encode("x = 1")))
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", [DiskCache._get_entry_path, load_encoder_tables, link_object_code])
def test_fork_is_safe_while_another_thread_loads_the_kernels(step, trained):
    expected = str(len(load_tokenizer(trained()).encode("x = 1")))
    assert run_in_subprocess(FORK_SCRIPT, trained(), step.__name__) == [expected, expected]
