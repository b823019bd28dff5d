"""Trying again when a server or a network fails for a while."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tenacity

from lmprep.progress import warn

Result = TypeVar("Result")


def retry(
    action: Callable[[], Result],
    *,
    is_temporary: Callable[[Exception], bool],
    describe: Callable[[Exception], str],
    pause: Callable[[tenacity.RetryCallState], float],
    attempts: float = float("inf"),
    seconds: float = float("inf"),
) -> Result:
    """The result of `action`, or its last error. `seconds` count from the first failure."""
    deadline = float("inf")

    def is_over(state: tenacity.RetryCallState) -> bool:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + seconds)
        out_of_time = time.monotonic() + state.upcoming_sleep > deadline
        return out_of_time or state.attempt_number >= attempts

    def announce(state: Any) -> None:
        warn(f"{describe(state.outcome.exception())}; trying again in {state.upcoming_sleep:g} s")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and is_temporary(e)),
        wait=pause,
        stop=is_over,
        before_sleep=announce,
        sleep=time.sleep,
        reraise=True,
    )(action)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    """The failing HTTP status behind an error of aiohttp, botocore or huggingface_hub."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return status
    return None


def is_temporary_status(status: int) -> bool:
    return status in (408, 429) or status >= 500
