"""What a page is given, and what the open tabs share: slow readings, and followed messages."""

import contextlib
import dataclasses
import itertools
import math
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from supervisors import ActorSystem
from supervisors.lowlevel import guarded
from tasc.admin import census, job_lists, queries
from tasc.admin.commands import AdminRequest, perform
from tasc.admin.sources import Source
from tasc.admin.words import Reply
from tasc.engine.engine import Engine
from tasc.errors import InvalidSetting, TaskEnded, TaskEvicted
from tasc.subscriptions import Event

ROWS_IN_A_PAGE = 50

T = TypeVar("T")

MAX_ANSWERS = 32
WAIT_SECONDS = 0.15
"""For all the slow parts of one page together."""
REST_FACTOR = 9
"""An answer is kept this many times as long as it took, so it costs a tenth of a core at most."""
MAX_FOLLOWED, KEPT_MESSAGES = 20, 30
IDLE_SECONDS = 15.0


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
    """Answers that are slow to work out, such as a count of all tasks."""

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


class _Followed:
    def __init__(self, engine: Engine, path: str) -> None:
        self._path, self.subscription = queries.listen(engine, path, replay=True)
        self._rows: deque[Reply] = deque(maxlen=KEPT_MESSAGES)
        self._numbers = itertools.count()
        self.read_at = time.monotonic()
        self.has_ended = False

    def read(self) -> list[Reply]:
        self.read_at = time.monotonic()
        events = deque[Event](maxlen=KEPT_MESSAGES)
        try:
            with contextlib.suppress(TimeoutError):
                for _ in range(queries.TAIL_BUFFER):
                    events.append(self.subscription.get(0))
        except (TaskEnded, TaskEvicted):
            self.has_ended = True
        for event in events:
            self._rows.appendleft(queries.event_row(event, self._path) | {"n": next(self._numbers)})
        return list(self._rows)


class Following:
    """The messages of the tasks whose pages are open. All tabs on one share a subscription."""

    def __init__(self) -> None:
        self._followed: dict[tuple[Engine, str], _Followed] = {}
        self._is_sweep_due = False
        # Tabs and the sweep must not read or close one at once.
        self._lock = guarded(threading.Lock())

    def messages(self, engine: Engine, path: str) -> list[Reply]:
        """The newest first."""
        with self._lock:
            followed = self._followed.pop((engine, path), None) or _Followed(engine, path)
            self._followed[engine, path] = followed
            if len(self._followed) > MAX_FOLLOWED:
                self._close(next(iter(self._followed)))
            self._sweep_later()
            rows = followed.read()
            if followed.has_ended:
                self._close((engine, path))
            return rows

    def _close(self, key: tuple[Engine, str]) -> None:
        self._followed.pop(key).subscription.close()

    def _sweep_later(self) -> None:
        if self._followed and not self._is_sweep_due:
            self._is_sweep_due = True
            system = ActorSystem.default()
            system.timers.after(IDLE_SECONDS, system.workers.submit, self._sweep)

    def _sweep(self) -> None:
        with self._lock:
            self._is_sweep_due = False
            for key, followed in list(self._followed.items()):
                if time.monotonic() - followed.read_at >= IDLE_SECONDS:
                    self._close(key)
            self._sweep_later()


@dataclasses.dataclass(frozen=True)
class Visit:
    """What a page is given: the source, the query of its address, and what the tabs share."""

    source: Source
    query: Mapping[str, str]
    slow: Reading
    following: Following

    def tasks(self) -> census.Census | None:
        return self.slow.get("census", lambda: census.take(self.source))

    def pools(self) -> list[Reply] | None:
        return self.slow.get("pools", lambda: job_lists.pool_rows(self.source))

    def required(self, name: str) -> str:
        if not (value := self.query.get(name)):
            raise InvalidSetting(name, ..., "it is missing from the address; follow a link to here")
        return value


def whole_number(name: str, text: str) -> int:
    with contextlib.suppress(ValueError):
        if (number := int(text[:30])) > 0:
            return number
    raise InvalidSetting(name, text, "use a whole number from 1 up")


# Pages and buttons use the commands of the REPL


class Preview(NamedTuple):
    """What an action would do, in words, and the token that comes back once that is confirmed."""

    text: str
    token: str


def ask(source: Source, command: str, argument: str = "") -> Reply:
    reply = perform(source, AdminRequest(command, argument))
    if not isinstance(reply, dict):  # It is at work on all of a scheduler's tasks.
        [reply] = filter(None, reply)
    return reply


def quoted(path: str) -> str:
    return path and shlex.quote(path)
