import pytest

from codetok import verify
from codetok.verification.parity import RuntimeCheck
from tests.support.environment import require_library


@pytest.fixture(scope="session")
def torch():
    """Return torch limited to one thread, because its threads spin-wait on a busy machine."""
    (module := require_library("torch")).set_num_threads(1)
    return module


@pytest.fixture
def no_runtimes(monkeypatch):
    """Skip the comparison of ids in other runtimes, which is slow and has tests of its own."""
    passing_check = RuntimeCheck("transformers", "passed")
    monkeypatch.setattr(
        "codetok.verification.verify._check_runtimes", lambda *arguments: [passing_check]
    )
    monkeypatch.setattr("codetok.jobs.export._Exporter._check_parity", lambda *arguments: None)


@pytest.fixture
def run_verify(no_runtimes):
    """Return a function that returns `verify`'s result, joined failures and warnings by code."""

    def verify_tokenizer(tokenizer, **options):
        result = verify(tokenizer, long_runs=False, **options)
        return (
            result,
            " ".join(result.failures),
            {warning.code: warning.message for warning in result.warnings},
        )

    return verify_tokenizer
