"""External test dependencies. Under CI, a missing program or download fails the test."""

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from codetok import UnavailableError, load_tokenizer

ROOT = Path(__file__).parents[2]
PUBLIC_DATA = Path(os.environ.get("CODETOK_TEST_DATA", ROOT.parent / "shared" / "data"))

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"


def skip_missing(dependency):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{dependency} is not available")


def require_program(name):
    return shutil.which(name) or skip_missing(name)


def require_library(name):
    """Import a reference library that is too large for the `dev` extra."""
    return import_module(name) if find_spec(name) else skip_missing(name)


def require_package_file(package, relative_path):
    """Return the path of a file in an installed `package`, without importing the package."""
    spec = find_spec(package) or skip_missing(package)
    return Path(spec.origin).parent / relative_path


def require_public_file(relative_path):
    """Return the path of a file in CODETOK_TEST_DATA, or skip the test if it is missing."""
    path = PUBLIC_DATA / relative_path
    if not path.exists():
        pytest.skip(f"{relative_path} is not in CODETOK_TEST_DATA")
    return path


@cache
def require_hub_tokenizer(repo_id):
    try:
        return load_tokenizer(repo_id)
    except UnavailableError:
        skip_missing(repo_id)


def list_warning_codes(verification):
    """Return the codes of the warnings, except the one for an optional runtime that is missing."""
    return [warning.code for warning in verification.warnings if warning.code != "not-checked"]
