import pytest

from codetok import load_tokenizer


@pytest.fixture(scope="session")
def base_tokenizer(trained):
    return load_tokenizer(trained())
