"""What a supervisor decides. Nothing here touches a thread or reads a clock."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from supervisors.errors import InvalidSpec

T = TypeVar("T")

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
Restart = Literal["permanent", "transient", "temporary"]
EvictAfter = int | Literal["never"] | None
AutoShutdown = Literal["never", "any_significant", "all_significant"]
Decision = Literal["restart", "leave", "evict", "give_up"]


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidSpec(f"{name} is {value!r}: use one of {', '.join(map(repr, choices))}")


def require_count(name: str, value: object, least: int, otherwise: str = "") -> None:
    if type(value) is not int or value < least:
        raise InvalidSpec(f"{name} is {value!r}: use a whole number of {least} or more{otherwise}")


def require_seconds(name: str, value: object, *, zero: bool, otherwise: str = "") -> None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not is_number or not (0 < value < math.inf or (zero and value == 0)):  # type: ignore[operator]
        bound = "0 or more" if zero else "above 0"
        raise InvalidSpec(f"{name} is {value!r}: use a number of seconds, {bound}{otherwise}")


@dataclass(frozen=True, slots=True)
class Backoff:
    """A delay that starts at `seconds` and doubles with each failure, up to `max_seconds`."""

    seconds: float
    max_seconds: float = 30.0

    def __post_init__(self) -> None:
        require_seconds("backoff", self.seconds, zero=True)
        require_seconds("the backoff's max_seconds", self.max_seconds, zero=True)

    def delay(self, failures: int) -> float:
        """The wait after this many failures in a row."""
        doublings = min(max(failures - 1, 0), 64)
        return min(self.seconds * 2.0**doublings, max(self.max_seconds, self.seconds))


class RestartIntensity:
    """At most `max_restarts` in any window of `max_seconds`, both ends included."""

    def __init__(self, max_restarts: int, max_seconds: float) -> None:
        require_count("max_restarts", max_restarts, 0)
        require_seconds("max_seconds", max_seconds, zero=False)
        self.max_restarts = max_restarts
        self.max_seconds = max_seconds
        self._times: deque[float] = deque()

    def spend(self, now: float) -> bool:
        """Take one restart, if one is left."""
        while self._times and now - self._times[0] > self.max_seconds:
            self._times.popleft()
        if len(self._times) >= self.max_restarts:
            return False
        self._times.append(now)
        return True


def decide_restart(
    restart: Restart,
    evict_after: EvictAfter,
    crashed: bool,
    streak: int,
    intensity: RestartIntensity,
    now: float,
) -> Decision:
    """What to do about a child's exit. `streak` already counts this one."""
    if restart == "temporary" or (restart == "transient" and not crashed):
        return "leave"
    if evict_after is None:
        return "restart" if intensity.spend(now) else "give_up"
    if crashed and evict_after != "never" and streak >= evict_after:
        return "evict"
    return "restart"


def shuts_down(auto_shutdown: AutoShutdown, is_each_significant: Iterable[bool]) -> bool:
    """Once a significant child has ended for good. The rest are the children that go on."""
    if auto_shutdown == "all_significant":
        return not any(is_each_significant)
    return auto_shutdown == "any_significant"


def restart_group(strategy: Strategy, children: Sequence[T], dead: T) -> Sequence[T]:
    """The children that restart along with `dead`, itself included, in start order."""
    if strategy == "one_for_all":
        return children
    if strategy == "rest_for_one":
        return children[children.index(dead) :]
    return [dead]
