"""Retries with backoff for network calls that fail transiently."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Sequence

lazy import httpx2
lazy import tenacity
lazy from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from codetok.errors import UnavailableError, UnreachableError
from codetok.hub import find_http_response, get_http_status

logger = logging.getLogger(__name__)

INITIAL_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 15
MAX_RATE_LIMIT_WAITS = 5
_MAX_REQUESTED_DELAY_SECONDS = 300
_MIN_LOGGED_DELAY_SECONDS = 1
_LOG_LOCK = threading.Lock()
_rate_limit_logged_at = -math.inf


class NonRetryableError(UnavailableError):
    """A failure that an immediate retry won't fix."""

    status: int | None = None
    had_token: bool = False


def call_with_retries[T](
    attempt: Callable[[], T],
    action: str,
    explain: Callable[[Exception], str],
    *,
    retry_seconds: float = math.inf,
    delays: Sequence[float] = (),
    extra_exceptions: tuple[type[Exception], ...] = (),
) -> T:
    """Call `attempt`, retrying transient errors until `retry_seconds` or `delays` is exhausted.

    A rate limit with a known reset time extends the deadline, up to MAX_RATE_LIMIT_WAITS times.
    Error messages read "Can't ACTION: REASON", where `explain(error)` returns the reason.
    """
    caught_types: tuple[type[Exception], ...] = (httpx2.HTTPError, OSError, *extra_exceptions)
    deadline = _RetryDeadline(retry_seconds)
    backoff = tenacity.wait_exponential(INITIAL_DELAY_SECONDS, max=MAX_DELAY_SECONDS)

    def compute_delay(state: tenacity.RetryCallState) -> float:
        error = _get_error(state)
        deadline.record_failure(error)
        if delays:
            delay = delays[min(state.attempt_number, len(delays)) - 1]
        else:  # Jitter keeps many connections from retrying at once.
            delay = backoff(state) * random.uniform(0.5, 1)
        return min(deadline.remaining_seconds, max(delay, _get_requested_delay(error)))

    def should_stop(state: tenacity.RetryCallState) -> bool:
        return deadline.remaining_seconds <= 0 or 0 < len(delays) < state.attempt_number

    def log_delay(state: tenacity.RetryCallState) -> None:
        error = _get_error(state)
        _log_delay(
            f"Can't {action}: {explain(error)}", state.upcoming_sleep, get_http_status(error)
        )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda e: isinstance(e, caught_types) and _is_temporary(e)
        ),
        before=lambda state: deadline.start_attempt(),
        wait=compute_delay,
        stop=should_stop,
        before_sleep=log_delay,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except caught_types as error:
        failure = f"Can't {action}: {explain(error)}"
        if not _is_temporary(error):
            raise _create_non_retryable_error(f"{failure}.", error) from None
        retry_summary = (
            f"{len(delays) + 1} attempts" if delays else f"{retry_seconds:g} s of retries"
        )
        retry_summary = (
            f"waiting {deadline.extension_count} times"
            if deadline.extension_count
            else retry_summary
        )
        message = f"{failure}, even after {retry_summary}. Run the command again"
        if get_http_status(error) == 429:
            raise _create_non_retryable_error(f"{message} later.", error) from None
        raise UnreachableError(f"{message} once the server is reachable.") from None


class _RetryDeadline:
    """The time budget of one call. It starts at the first failure, and a rate limit extends it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._attempt_start = 0.0
        self._deadline: float | None = None
        self.extension_count = 0
        self.remaining_seconds = seconds  # at the last failure

    def start_attempt(self) -> None:
        self._attempt_start = time.monotonic()

    def record_failure(self, error: BaseException) -> None:
        now = time.monotonic()
        # A request that timed out has been failing since it was sent.
        failing_since = self._attempt_start if isinstance(error, httpx2.TimeoutException) else now
        self._deadline = self._deadline or failing_since + self._seconds
        delay = _get_requested_delay(error) if get_http_status(error) == 429 else 0
        if delay and self._seconds and self.extension_count < MAX_RATE_LIMIT_WAITS:
            self._deadline = max(self._deadline, now + 1) + delay
            self.extension_count += 1
        self.remaining_seconds = self._deadline - now


def _get_error(state: tenacity.RetryCallState) -> Exception:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, Exception)
    return error


def _log_delay(failure: str, seconds: float, status: int | None) -> None:
    """Log a retry delay. A rate limit affects every connection, so only the first logs it."""
    global _rate_limit_logged_at
    if seconds < _MIN_LOGGED_DELAY_SECONDS:
        return
    if status == 429:
        with _LOG_LOCK:
            if time.monotonic() - _rate_limit_logged_at < _MIN_LOGGED_DELAY_SECONDS:
                return
            _rate_limit_logged_at = time.monotonic()
    logger.warning("%s. Retrying in %.0f s.", failure, seconds)


def _create_non_retryable_error(message: str, error: Exception) -> NonRetryableError:
    non_retryable = NonRetryableError(message)
    response = find_http_response(error)
    if response is not None:
        non_retryable.status = response.status_code
        non_retryable.had_token = "Authorization" in response.request.headers
    return non_retryable


def _is_temporary(error: BaseException) -> bool:
    if status := get_http_status(error):
        return status >= 500 or status in (408, 429)
    return not isinstance(error, FileNotFoundError | PermissionError | ValueError | RuntimeError)


def _get_requested_delay(error: BaseException) -> int:
    """Return the delay in seconds from the `Retry-After` or `RateLimit` header, or 0."""
    response = find_http_response(error)
    if response is None:
        return 0
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return min(int(retry_after), _MAX_REQUESTED_DELAY_SECONDS)
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    # The Hub rounds down, so the window may last one second longer than reported.
    return min(limit.reset_in_seconds, _MAX_REQUESTED_DELAY_SECONDS) + 1 if limit else 0
