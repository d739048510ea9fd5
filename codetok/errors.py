"""codetok's exception types. Each message names the location of the problem and its fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_PANIC_CAUSES = {
    "retry-limit": (
        "The pre-tokenizer's regex (training.regex) backtracks exponentially. Remove its nested "
        "repetition, or make it possessive."
    ),
    "AddedVocabulary": (
        "The normalizer deletes an added token or user-defined symbol, such as a line break. "
        "Remove that token, or train the model with normalization_rule_name=identity."
    ),
}


class CodetokError(Exception):
    """The base class of codetok's errors: a run or a check failed (exit status 1)."""

    exit_status = 1


class InputError(CodetokError):
    """A file, flag or setting is invalid (exit status 2)."""

    exit_status = 2


class UnavailableError(CodetokError):
    """A Hub repository or a URL can't be opened (exit status 1)."""


class UnreachableError(UnavailableError):
    """The server doesn't respond, or returns only server errors."""


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for a message, or "" if no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[matches[0]]}'?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the truncated first line of `error`, to quote in another message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


@contextmanager
def wrap_as_input_error(problem: str, fix: str) -> Iterator[None]:
    """Convert errors to InputError, as `tokenizers` raises plain `Exception` for bad input."""
    with translate_panics(problem):
        try:
            yield
        except Exception as error:
            raise InputError(f"{problem}: {summarize_error(error)}. {fix}") from error


@contextmanager
def translate_panics(problem: str = "The tokenizer can't process this text") -> Iterator[None]:
    """Raise InputError for a Rust panic, which PyO3 raises as a BaseException subclass."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Each extension module defines its own.
            raise
        causes = (cause for keyword, cause in _PANIC_CAUSES.items() if keyword in str(error))
        cause = next(causes, "Check the tokenizer's normalizer, pattern and added tokens.")
        raise InputError(f"{problem}: {summarize_error(error)}. {cause}") from None
