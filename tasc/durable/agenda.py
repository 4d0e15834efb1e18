"""What a look at the store says there is to do. Nothing here reads a clock or the store."""

import math
from typing import NamedTuple

from tasc.execution.gate import TOKEN_TOLERANCE


class Agenda(NamedTuple):
    """A row of `AGENDA`. The times are the store's."""

    now: float
    next_due: float | None
    next_deadline: float | None
    next_purge: float | None
    mark: int | None

    def has_come(self, time: float | None) -> bool:
        return time is not None and time <= self.now


class Owner(NamedTuple):
    """A row of `OWNERS`."""

    session: str
    running: int
    is_alive: bool


class PoolAgenda(NamedTuple):
    """A row of `POOL_AGENDA`, and then how many of the pool's jobs run on all nodes."""

    has_waiting: int | None = None
    has_suspect: int | None = None
    is_paused: int = 0
    cluster_size: int | None = None
    rate: float | None = None
    tokens: float | None = None
    running: int = 0

    @property
    def has_limits(self) -> bool:
        return self.cluster_size is not None or self.rate is not None

    def seconds_until_claim(self) -> float:
        """It is endless if nothing waits, or if the wait is for something other than time."""
        is_full = self.cluster_size is not None and self.running >= self.cluster_size
        if not (self.has_waiting or self.has_suspect) or self.is_paused or is_full:
            return math.inf
        if self.rate is None or self.tokens is None or self.tokens >= 1 - TOKEN_TOLERANCE:
            return 0
        return (1 - self.tokens) / self.rate


class Absences:
    """How long each session that owns running jobs has been seen to be gone, without a break."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def longer_than(self, seconds: float, absent: set[str], now: float) -> set[str]:
        self._since = {session: self._since.get(session, now) for session in absent}
        return {session for session, since in self._since.items() if now - since >= seconds}
