from itertools import count

import pytest

from codetok import load_tokenizer
from tests.support.corpora import write_jsonl


@pytest.fixture(scope="session")
def tokenizer(trained):
    return load_tokenizer(trained())


@pytest.fixture
def write_dataset(tmp_path):
    """Return a function that writes its row arguments to a new JSONL file and returns the path."""
    file_numbers = count()
    return lambda *rows: write_jsonl(tmp_path / f"rows{next(file_numbers)}.jsonl", rows)


@pytest.fixture
def write_template(tmp_path):
    def write_source(source):
        (tmp_path / "template.jinja").write_text(source)
        return tmp_path / "template.jinja"

    return write_source
