"""What follows an attempt that raised, and what a job raises to have a say in that."""

import random
from typing import NamedTuple

from tasc.errors import TascError, WorkerDied
from tasc.jobs.lifecycle import ERROR, RESCHEDULE, RETRYING, UNDO_FAILED, JobStatus
from tasc.jobs.settings import ErrorKinds, JobSettings
from tasc.settings import names, options
from tasc.settings.durations import Duration, format_duration, to_seconds

_random = random.SystemRandom()  # Neither reads nor disturbs the application's seed.


class Reschedule(TascError):
    """Raise it in a job to run it again after `delay`, or its `backoff`. It spends no attempt."""

    def __init__(self, delay: Duration | None = None) -> None:
        super().__init__(delay)
        self.seconds = None if delay is None else options.read_one("delay", delay, to_seconds)

    def __str__(self) -> str:
        return "" if self.seconds is None else f"after {format_duration(self.seconds)}"


class NoRetry(TascError):
    """Raise it in a job to fail it for good, whatever retries remain."""


class Next(NamedTuple):
    status: JobStatus
    delay: float = 0.0


def after_failure(settings: JobSettings, error: BaseException, attempt: int) -> Next:
    is_retried = attempt <= settings.retries and _is_among(error, settings.retry_on)
    return _next(settings, error, attempt, is_retried) or Next(ERROR)


def after_failed_undo(settings: JobSettings, error: BaseException, attempt: int) -> Next:
    retries = settings.retries if settings.undo_retries is None else settings.undo_retries
    is_retried = attempt <= retries and isinstance(error, Exception)
    return _next(settings, error, attempt, is_retried) or Next(UNDO_FAILED)


def leaves_doubt(settings: JobSettings, error: BaseException | None) -> bool:
    """May an attempt that ended so have had its effect?"""
    if error is None:
        return False
    # A killed process or a cancelled coroutine may have been half way through.
    if isinstance(error, WorkerDied) or not isinstance(error, Exception):
        return True
    if settings.doubt_on is None:
        return settings.undo_unknown is not None and isinstance(error, TimeoutError)
    return _is_among(error, settings.doubt_on)


def _next(settings: JobSettings, error: object, attempt: int, is_retried: bool) -> Next | None:
    if isinstance(error, Reschedule):
        return Next(RESCHEDULE, settings.first_wait if error.seconds is None else error.seconds)
    if is_retried and not isinstance(error, NoRetry):
        longest = settings.retry_backoff().delay(attempt)
        return Next(RETRYING, longest * (1 - _random.uniform(0, settings.JITTER)))
    return None


def _is_among(error: BaseException, kinds: ErrorKinds) -> bool:
    return any(_is_of_kind(error, kind) for kind in kinds)


def _is_of_kind(error: BaseException, kind: type[BaseException] | str) -> bool:
    if not isinstance(kind, str):
        return isinstance(error, kind)
    # Jobs of format 1 name a class without its module.
    return any(kind in (names.dotted_path(each), each.__name__) for each in type(error).__mro__)
