"""Answers that are slow to work out, such as a count of all tasks, shared among all tabs."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from supervisors.lowlevel import guarded

T = TypeVar("T")

MAX_ANSWERS = 32
WAIT_SECONDS = 0.15
"""For all the slow parts of one page together."""
REST_FACTOR = 9
"""An answer is kept this many times as long as it took, so it costs a tenth of a core at most."""


@dataclasses.dataclass(slots=True)
class Answer:
    latest: Future[Any] | None = None
    renewed: threading.Event | None = None
    """While it is being worked out again."""
    begun_at: float = -math.inf
    """That of `latest`."""
    seconds: float = 0.0

    def renew(self, work: Callable[[], object]) -> None:
        renewed = self.renewed = threading.Event()

        def work_it_out() -> None:
            begun_at, outcome = time.monotonic(), Future[Any]()
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            # A failure is not kept, or a store that timed out would seem down long after.
            seconds = 0.0 if outcome.exception() else time.monotonic() - begun_at
            self.begun_at, self.seconds = begun_at, seconds
            self.latest, self.renewed = outcome, None
            renewed.set()

        threading.Thread(target=work_it_out, name="tasc-dashboard", daemon=True).start()


class Cache:
    def __init__(self) -> None:
        self._answers: dict[Hashable, Answer] = {}
        self._changed_at = -math.inf
        self._lock = guarded(threading.Lock())  # Two tabs must not both start on one answer.

    def note_change(self) -> None:
        """All that was begun before now is out of date."""
        self._changed_at = time.monotonic()

    def ask(self, key: Hashable, work: Callable[[], object]) -> Answer:
        """Begins to renew it if it is old."""
        with self._lock:
            answer = self._answers[key] = self._answers.pop(key, Answer())  # Now it is the last.
            if len(self._answers) > MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
            is_old = time.monotonic() > answer.begun_at + answer.seconds * (1 + REST_FACTOR)
            if answer.renewed is None and (is_old or answer.begun_at < self._changed_at):
                answer.renew(work)
            return answer


class Reading:
    """One page's use of the cache."""

    def __init__(self, cache: Cache, source: Hashable) -> None:
        self._cache, self._source = cache, source
        self._deadline = time.monotonic() + WAIT_SECONDS
        self.is_partial = False
        self.age = 0.0
        """Of the oldest answer that the page shows, in seconds."""

    def get(self, key: Hashable, work: Callable[[], T]) -> T | None:
        """The latest answer, or `None` until there is one. Raises what `work` raised."""
        answer = self._cache.ask((self._source, key), work)
        if (renewed := answer.renewed) is not None and answer.seconds < WAIT_SECONDS:
            renewed.wait(self._deadline - time.monotonic())
        if (latest := answer.latest) is None:
            self.is_partial = True
            return None
        self.age = max(self.age, time.monotonic() - answer.begun_at)
        if (error := latest.exception()) is not None:
            raise error.with_traceback(None)  # Else each raise would make its traceback longer.
        value: T = latest.result()
        return value
