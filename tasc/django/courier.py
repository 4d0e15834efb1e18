"""What a node of a Django project sees to each second, on a thread with its own connections."""

import functools
import threading
from collections.abc import Callable

from django.db import connections

from supervisors import Actor, Child
from tasc.django import outbox
from tasc.engine.engine import Engine
from tasc.log import log

ROUND_SECONDS = 1.0

chores: list[Callable[[], object]] = []
"""What it does besides emptying the outboxes."""


class Courier:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_closed = threading.Event()
        self._failing: set[object] = set()
        self._overdue: dict[str, set[str]] = {}
        self._thread = threading.Thread(target=self._serve, name="tasc-outbox", daemon=True)

    def child_spec(self) -> Child:
        self._thread.start()
        return Child("outbox", CourierNode)

    def close(self) -> None:
        self._is_closed.set()

    def _serve(self) -> None:
        while not self._is_closed.is_set() and not self._engine.is_stopping:
            self._make_round()
            self._is_closed.wait(ROUND_SECONDS)
        connections.close_all()

    def _make_round(self) -> None:
        for alias in outbox.aliases_with_outbox(self._engine.stored().jobs.url):
            self._try(alias, functools.partial(self._move_jobs, alias))
        for chore in chores:
            self._try(chore, chore)

    def _move_jobs(self, alias: str) -> None:
        store, namespace = self._engine.stored().jobs, self._engine.settings.namespace
        overdue = self._overdue.get(alias, set())
        self._overdue[alias] = outbox.move_jobs(alias, namespace, store, overdue)

    def _try(self, subject: object, work: Callable[[], object]) -> None:
        """It logs only the first failure of an outage."""
        try:
            work()
            self._failing.discard(subject)
        except Exception as error:
            if subject not in self._failing:
                log.error("outbox_failed", error=error, exc_info=error)
            self._failing.add(subject)
            connections.close_all()


class CourierNode(Actor):
    """Its place in the tree."""

    registered = False
