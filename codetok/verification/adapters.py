"""Adapters that expose each runtime as a function from texts to token ids."""

import json
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

lazy import tiktoken
lazy import transformers

from codetok.common.files import write_atomically
from codetok.common.optional_imports import NotInstalledError, require_library
from codetok.errors import CodetokError, InputError, summarize_error
from codetok.tokenizer.files.gguf import write_gguf
from codetok.tokenizer.files.hf import serialize_hf_files
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.spec import PipelineStage
from codetok.verification import fidelity
from codetok.verification.fidelity import is_tiktoken_failure
from codetok.verification.shrink import BatchEncodeFunction

LLAMA_CPP_TIMEOUT_SECONDS = 300
_SEPARATOR = "\ue000codetok: next text\ue001"


class RuntimeFailure(CodetokError):
    """A runtime crashed or rejected its input."""


@dataclass(frozen=True)
class Runtime:
    detail: str
    encode: BatchEncodeFunction
    # Returns a known cause of mismatched ids.
    find_incompatibility: Callable[[], str | None] = lambda: None
    pre: str | None = None  # llama.cpp's name for the pre-tokenizer in use
    # Like `find_incompatibility`, but the cause might not affect any text.
    find_edge_case: Callable[[], str | None] = lambda: None


def open_tiktoken(tokenizer: LoadedTokenizer) -> Runtime:
    require_library("tiktoken")
    ranks = fidelity.build_tiktoken_ranks(tokenizer)
    try:
        encoding = tiktoken.Encoding(
            "codetok",
            pat_str=ranks.pattern,
            mergeable_ranks=ranks.ranks,
            special_tokens=ranks.special_tokens,
        )
    except ValueError as error:
        raise fidelity.UnsupportedError(f"tiktoken rejects it: {summarize_error(error)}") from error
    allowed = set(ranks.special_tokens)

    def encode(texts: Sequence[str]) -> list[list[int]]:
        try:
            return [
                encoding.encode(text, allowed_special=allowed, disallowed_special=())
                for text in texts
            ]
        except BaseException as error:
            if not is_tiktoken_failure(error):
                raise
            raise RuntimeFailure(summarize_error(error)) from error

    return Runtime(
        version("tiktoken"),
        encode,
        lambda: fidelity.find_tiktoken_incompatibility(tokenizer, ranks),
    )


def find_llama_tokenize(program: str | Path | None) -> str | None:
    if program is None:
        return shutil.which("llama-tokenize")
    path = Path(program).expanduser()
    candidate = path / "llama-tokenize" if path.is_dir() else path
    executable = shutil.which(candidate.absolute()) or shutil.which(program)
    if executable is None:
        raise InputError(f"--llama-tokenize: no executable found at {program}. Check the path.")
    return str(Path(executable).absolute())


def require_llama_tokenize(program: str | None) -> str:
    if program is None:
        raise NotInstalledError(
            "llama-tokenize isn't on PATH. Install llama.cpp (`brew install llama.cpp`, or the "
            "conda package llama.cpp), or pass its path with --llama-tokenize."
        )
    return program


def open_llama_cpp(
    tokenizer: LoadedTokenizer, temp_directory: Path, program: str | None
) -> Runtime:
    """Open llama.cpp on the GGUF vocabulary that `export` would write, plus a separator token."""
    program = require_llama_tokenize(program)
    require_library("gguf")
    pre_name = fidelity.require_gguf_pre(tokenizer)
    file = temp_directory / "vocabulary.gguf"
    write_gguf(tokenizer, pre_name, file, extra_control_token=_SEPARATOR)
    encode = make_llama_cpp_encoder(program, file, _SEPARATOR, tokenizer.vocab_size)
    find_edge_case = partial(fidelity.find_llama_cpp_edge_case, tokenizer, pre_name)
    return Runtime(f"pre-tokenizer {pre_name}", encode, pre=pre_name, find_edge_case=find_edge_case)


def make_llama_cpp_encoder(
    program: str, file: Path, separator: str, separator_id: int
) -> BatchEncodeFunction:
    """Return an encoder that joins texts with `separator`, so that `file` loads once per batch."""

    def encode(texts: Sequence[str]) -> list[list[int]]:
        ids = run_llama_tokenize(program, file, separator.join(texts))
        separator_indices = [
            -1,
            *(index for index, id_ in enumerate(ids) if id_ == separator_id),
            len(ids),
        ]
        # A text may itself contain the separator.
        text_boundaries = list(accumulate((1 + text.count(separator) for text in texts), initial=0))
        if text_boundaries[-1] != len(separator_indices) - 1:
            raise RuntimeFailure(
                f"it returned ids for {len(separator_indices) - 1} texts, expected "
                f"{text_boundaries[-1]}"
            )
        return [
            ids[separator_indices[first] + 1 : separator_indices[last]]
            for first, last in pairwise(text_boundaries)
        ]

    return encode


def run_llama_tokenize(program: str, file: Path, text: str) -> list[int]:
    flags = ["--stdin", "--ids", "--no-bos", "--no-escape"]
    try:
        process = subprocess.run(
            [program, "-m", str(file.absolute()), *flags],
            input=text.encode(),
            capture_output=True,
            timeout=LLAMA_CPP_TIMEOUT_SECONDS,
            cwd=tempfile.gettempdir(),  # keeps core dumps out of the working directory
        )
    except subprocess.TimeoutExpired as error:
        raise RuntimeFailure(f"it timed out after {LLAMA_CPP_TIMEOUT_SECONDS} s") from error
    except OSError as error:
        raise RuntimeFailure(f"it can't be started: {error.strerror}") from error
    if process.returncode < 0:
        raise RuntimeFailure(f"it crashed ({signal.strsignal(-process.returncode)})")
    if process.returncode:
        lines = process.stderr.decode(errors="replace").strip().splitlines() or [""]
        reason = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise RuntimeFailure(f"it exited with status {process.returncode}: {reason[:300]}")
    try:
        return [int(id_) for id_ in json.loads(process.stdout)]
    except (ValueError, TypeError) as error:
        raise RuntimeFailure("its output is not a list of ids") from error


def open_transformers(tokenizer: LoadedTokenizer, temp_directory: Path) -> Runtime:
    """Open AutoTokenizer on the tokenizer's directory, or on an export if that has no HF files."""
    require_library("transformers")
    directory = tokenizer.directory
    if directory is None or not any(directory.glob("tokenizer*.json")):
        directory = temp_directory / "hf"
        for name, content in serialize_hf_files(tokenizer).items():
            write_atomically(directory / name, content)
    try:
        auto_tokenizer = transformers.AutoTokenizer.from_pretrained(
            str(directory), local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # transformers has no common exception class.
        raise RuntimeFailure(
            f"AutoTokenizer can't load the directory: {summarize_error(error)}"
        ) from error

    def encode(texts: Sequence[str]) -> list[list[int]]:
        try:
            return list(
                auto_tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
            )
        except Exception as error:
            raise RuntimeFailure(summarize_error(error)) from error

    detail = f"{transformers.__version__}, {type(auto_tokenizer).__name__}"
    return Runtime(
        detail, encode, lambda: _describe_transformers_changes(tokenizer, directory, auto_tokenizer)
    )


def _describe_transformers_changes(
    tokenizer: LoadedTokenizer, directory: Path, auto_tokenizer: Any
) -> str | None:
    if not hasattr(auto_tokenizer, "backend_tokenizer"):
        return f"{type(auto_tokenizer).__name__} doesn't read tokenizer.json"
    # Serialise both again, so that explicit and omitted defaults compare equal.
    original, reloaded = (
        LoadedTokenizer("", b.to_str())
        for b in (tokenizer.backend, auto_tokenizer.backend_tokenizer)
    )
    stages: tuple[PipelineStage, ...] = ("normalizer", "pre_tokenizer")
    changed: list[str] = [
        s for s in stages if not original.structure.has_same_stage(reloaded.structure, s)
    ]
    if original.structure.added_tokens != reloaded.structure.added_tokens:
        changed.append("added_tokens")
    if not changed:
        return None
    tokenizer_class = tokenizer.settings.get("tokenizer_class")
    if changed == ["added_tokens"]:
        cause = "the special tokens in tokenizer_config.json"
    elif (
        tokenizer_class in (None, "PreTrainedTokenizerFast")
        and (directory / "config.json").is_file()
    ):
        cause = "the model_type in config.json"
    else:
        cause = f"tokenizer_class {tokenizer_class} in tokenizer_config.json"
    return (
        f"AutoTokenizer created a {type(auto_tokenizer).__name__} and replaced tokenizer.json's "
        f"{' and '.join(changed)}, because of {cause}"
    )
