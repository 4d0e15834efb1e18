"""Declaring a child, and what a supervisor decides about it. Nothing here touches a thread."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import pykka

from supervisors.actors.actor import Actor
from supervisors.actors.cell import is_supervisor
from supervisors.errors import InvalidSpec

T = TypeVar("T")

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
Restart = Literal["permanent", "transient", "temporary"]
EvictAfter = int | Literal["never"] | None
AutoShutdown = Literal["never", "any_significant", "all_significant"]
Decision = Literal["restart", "leave", "evict", "give_up"]

_BY_KIND: Any = object()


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


@dataclass(frozen=True, slots=True)
class Sibling:
    id: Hashable
    is_proxy: bool = False

    def proxy(self) -> Any:
        return Sibling(self.id, is_proxy=True)


def sibling(id: Hashable) -> Any:
    """In a child's `args` or `kwargs`, stands for that child's ref. It has `.proxy()` too."""
    return Sibling(id)


class Child:
    """A recipe for one supervised actor.

    `shutdown_seconds` is how long it may take to stop before it is killed: 5 by default, and no
    limit (`None`) for a supervisor. With `evict_after` it spends none of its supervisor's
    restarts, and is removed at that many crashes in a row. `backoff` delays each restart.
    `start_seconds` limits its constructor and `on_start`. The end of a `significant` child can
    end its supervisor, as that one's `auto_shutdown` says.
    """

    __slots__ = (
        "actor_class",
        "args",
        "backoff",
        "evict_after",
        "id",
        "kwargs",
        "restart",
        "shutdown_seconds",
        "significant",
        "start_seconds",
    )

    def __init__(
        self,
        id: Hashable,
        actor_class: type[pykka.Actor],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        restart: Restart = "permanent",
        shutdown_seconds: float | None = _BY_KIND,
        evict_after: EvictAfter = None,
        backoff: float | Backoff | None = None,
        start_seconds: float | None = None,
        significant: bool = False,
    ) -> None:
        self.id = id
        self.actor_class = actor_class
        self.args = args
        self.kwargs = kwargs
        self.restart = restart
        if shutdown_seconds is _BY_KIND:
            shutdown_seconds = None if self.is_supervisor else 5
        self.shutdown_seconds = shutdown_seconds
        self.evict_after = evict_after
        self.start_seconds = start_seconds
        self.significant = significant
        try:
            self.backoff = backoff if isinstance(backoff, Backoff | None) else Backoff(backoff)
            self._check()
        except InvalidSpec as error:
            raise InvalidSpec(f"child {id!r}: {error}") from None

    def __repr__(self) -> str:
        return f"Child({self.id!r}, {self.actor_class.__name__}, restart={self.restart!r})"

    @property
    def is_supervisor(self) -> bool:
        """True if its class supervises children of its own."""
        return is_supervisor(self.actor_class)

    def like(self, id: Hashable, args: Sequence[Any]) -> Self:
        """The same recipe under another id, with other arguments."""
        twin = object.__new__(type(self))
        twin.id, twin.args = id, args
        twin.actor_class, twin.kwargs, twin.restart = self.actor_class, self.kwargs, self.restart
        twin.shutdown_seconds, twin.backoff = self.shutdown_seconds, self.backoff
        twin.evict_after, twin.start_seconds = self.evict_after, self.start_seconds
        twin.significant = self.significant
        return twin

    def _check(self) -> None:
        try:
            hash(self.id)
        except TypeError:
            raise InvalidSpec("the id is not hashable: use text, a number or a tuple") from None
        kinds = (Actor, pykka.ThreadingActor)
        if not (isinstance(self.actor_class, type) and issubclass(self.actor_class, kinds)):
            raise InvalidSpec(
                f"actor_class is {self.actor_class!r}: pass a subclass of supervisors.Actor or "
                "pykka.ThreadingActor, not an instance or a ref"
            )
        if not isinstance(self.args, (tuple, list)):
            raise InvalidSpec(f"args is {self.args!r}: pass a tuple, such as ({self.args!r},)")
        if not isinstance(self.kwargs, Mapping | None):
            raise InvalidSpec(f"kwargs is {self.kwargs!r}: pass a dict")
        require_choice("restart", self.restart, ("permanent", "transient", "temporary"))
        if self.shutdown_seconds is not None:
            require_seconds(
                "shutdown_seconds", self.shutdown_seconds, zero=True, otherwise=", or None"
            )
        if self.start_seconds is not None:
            require_seconds("start_seconds", self.start_seconds, zero=False, otherwise=", or None")
        if type(self.significant) is not bool:
            raise InvalidSpec(f"significant is {self.significant!r}: use True or False")
        if self.significant and self.restart == "permanent":
            raise InvalidSpec('a significant child must be able to end: use restart="transient"')
        if self.evict_after not in (None, "never"):
            require_count("evict_after", self.evict_after, 1, ', or "never"')


def check_child(child: object, auto_shutdown: AutoShutdown) -> None:
    if not isinstance(child, Child):
        raise InvalidSpec(f"{child!r} is not a Child: write Child(id, actor_class, args)")
    if child.significant and auto_shutdown == "never":
        remedy = 'give its supervisor auto_shutdown="any_significant" or "all_significant"'
        raise InvalidSpec(f"child {child.id!r} is significant: {remedy}")
    actor_class = child.actor_class
    if child.is_supervisor and actor_class.__init__.__module__.startswith("supervisors."):
        kwargs = child.kwargs or {}
        if any(isinstance(argument, Iterator) for argument in (*child.args, *kwargs.values())):
            raise InvalidSpec(
                f"child {child.id!r}: an iterator would be empty at a restart: pass a list"
            )
        # These constructors only check their arguments, so a nested mistake is found up front.
        try:
            actor_class(*child.args, **kwargs)
        except (InvalidSpec, TypeError) as error:
            raise InvalidSpec(f"child {child.id!r}: {error}") from None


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


# What a supervisor decides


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
