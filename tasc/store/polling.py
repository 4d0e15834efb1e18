"""What the threads that keep asking a store share: that for tasks, and that for jobs."""

import math
import time
from collections import deque

from supervisors import ActorSystem
from supervisors.lowlevel import summary
from tasc.errors import StoreError
from tasc.log import log
from tasc.settings.store_url import StoreUrl

BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 0.02, 0.1
MAX_RETRY_SECONDS = 1.0
MAX_IO_TIMEOUT = 3600.0  # Linux refuses a TCP keepalive of over about nine hours.
COMPLAIN_EVERY_SECONDS = 30.0


def poll_pause(seconds_since_news: float) -> float:
    return BUSY_POLL_SECONDS if seconds_since_news < 1 else IDLE_POLL_SECONDS


def longer_pause(pause: float) -> float:
    """Before the next try to connect."""
    return min(pause * 2 + 0.02, MAX_RETRY_SECONDS)


def in_words(error: Exception) -> str:
    return str(error) if _is_expected(error) else summary(error)


def _is_expected(error: Exception) -> bool:
    return isinstance(error, OSError | StoreError)


class Complaints:
    """Logs the first failure of an outage, and then one now and then."""

    def __init__(self, event: str, url: StoreUrl) -> None:
        self._event, self._url, self._logged_at = event, url, -math.inf

    @property
    def has_logged(self) -> bool:
        return self._logged_at > -math.inf

    def add(self, error: Exception) -> None:
        if time.monotonic() - self._logged_at >= COMPLAIN_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            details = {} if _is_expected(error) else {"exc_info": error}
            log.error(self._event, store=str(self._url), error=in_words(error), **details)

    def clear(self) -> None:
        self._logged_at = -math.inf


class BusyTokens:
    """A manual clock must not move on while the store owes an answer. Each wake-up adds one."""

    def __init__(self, system: ActorSystem) -> None:
        self._system, self._tokens = system, deque[object]()

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self) -> None:
        if self._system.timers.driven:
            self._system.workers.hold(token := object())
            self._tokens.append(token)

    def release(self, count: int) -> None:
        """The oldest ones. Any added since they were counted stand for work that is yet to come."""
        for _ in range(count):
            self._system.workers.release(self._tokens.popleft())
