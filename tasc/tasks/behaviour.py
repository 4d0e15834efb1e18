"""What users write: a behaviour, or a plain function."""

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeAlias

from supervisors.lowlevel import is_coroutine
from tasc.errors import InvalidSetting
from tasc.execution.deferred import check_has_run, check_not_generator, may_be_deferred
from tasc.settings import options
from tasc.subscriptions.events import Message

if TYPE_CHECKING or sys.version_info < (3, 13):
    from typing_extensions import TypeVar
else:
    from typing import TypeVar

State = TypeVar("State", default=Any)

Interval: TypeAlias = int | timedelta | str
"""A whole number of milliseconds, a `timedelta`, or text such as `"1.5s"`."""

InitResult: TypeAlias = (
    tuple[Literal["ok"], State]
    | tuple[Literal["reschedule"], State, Interval]
    | tuple[Literal["nochange"]]
    | Literal["nochange"]
)
RunResult: TypeAlias = (
    tuple[Literal["continue"], State]
    | tuple[Literal["continue"], Message, State]
    | tuple[Literal["reschedule"], State, Interval]
    | tuple[Literal["reschedule"], Message, State, Interval]
    | tuple[Literal["stop"], Message]
    | tuple[Literal["stop"]]
    | Literal["stop"]
)


class TascBehaviour(Generic[State, Message]):
    """What a scheduler's tasks do. Any callback may be `async def`.

    Each task has its own instance, made afresh at each restart: keep resources on `self`, and
    what must outlast a crash in the state. One task's callbacks never overlap, unless one has
    been abandoned at its timeout.
    """

    def init(
        self, task_id: Any, args: Any, state: State | None, interval: int | None
    ) -> InitResult[State] | Awaitable[InitResult[State]]:
        """Called once for each `schedule`, and not at a restart.

        `state` is `None` the first time. `interval` is in milliseconds, or `None` with `cron`.
        """
        return "nochange"

    def run(
        self, task_id: Any, state: State
    ) -> RunResult[State, Message] | Awaitable[RunResult[State, Message]]:
        """Called at each due time."""
        raise NotImplementedError

    def setup(self, task_id: Any) -> Awaitable[None] | None:
        """Open this instance's resources. If it raises, `terminate` is not called."""
        return None

    def terminate(self, task_id: Any, state: State, reason: Any) -> Awaitable[None] | None:
        """Close them. `reason` is `"normal"`, `"shutdown"` or the exception of a crash."""
        return None


class _Periodic(TascBehaviour):
    """Its state is the task's arguments."""

    function: ClassVar[Callable[..., Any]]
    due_call: ClassVar[Callable[..., Any]]
    """What a run calls: the function, or a decorator's stand-in for it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tasc.")
        hides_its_function = "function" in vars(type(self)) and _is_named(type(self))
        if args or kwargs or (hides_its_function and not is_ours):
            name = type(self).__name__
            remedy = f"call {name}.function, or use @rt.every"
            raise TypeError(f"{name} is a behaviour now, and this would not run it; {remedy}")

    def init(self, task_id: Any, args: Any, state: Any, interval: int | None) -> InitResult:
        if not isinstance(args, list | tuple | Mapping):
            raise InvalidSetting("args", args, f"pass a list or a dict, such as [{args!r}]")
        is_given = args != ()  # An empty list is given, and clears the args.
        return ("ok", args) if is_given or state is None else "nochange"

    def run(self, task_id: Any, state: Any) -> Any:
        result = self._call(state)
        if result is None:
            return ("continue", state)
        if may_be_deferred(result):
            if is_coroutine(result):
                return self._finish(result, state)
            check_has_run(result)
        return ("continue", result, state)

    def _call(self, args: Any) -> Any:
        function = type(self).due_call
        return function(*args) if isinstance(args, list | tuple) else function(**args)

    async def _finish(self, result: Any, state: Any) -> RunResult:
        while is_coroutine(result):
            result = await result
        if may_be_deferred(result):
            check_has_run(result)
        return ("continue", state) if result is None else ("continue", result, state)


class _AsyncPeriodic(_Periodic):
    async def run(self, task_id: Any, state: Any) -> RunResult:
        return await self._finish(self._call(state), state)


def periodic(function: Callable[..., Any]) -> type[TascBehaviour]:
    """A behaviour that calls `function` with the task's `args`, and emits any result but `None`."""
    return periodic_through(function, function)


def periodic_through(
    function: Callable[..., Any], due_call: Callable[..., Any]
) -> type[TascBehaviour]:
    if not callable(function):
        raise InvalidSetting("function", function, "pass a function, without calling it")
    options.read_one("function", function, check_not_generator)
    if isinstance(function, type) and issubclass(function, TascBehaviour):
        raise InvalidSetting("function", function, "it is a behaviour already; give it as one")
    named: Any = function
    while isinstance(named, functools.partial):
        named = named.func
    name = getattr(named, "__name__", type(named).__name__)
    body = {
        "function": staticmethod(function),
        "due_call": staticmethod(due_call),
        "__module__": getattr(named, "__module__", __name__),
        "__qualname__": getattr(named, "__qualname__", name),
        "__doc__": named.__doc__,
    }
    return type(
        name, (_AsyncPeriodic if inspect.iscoroutinefunction(function) else _Periodic,), body
    )


BUILTIN_INITS = (TascBehaviour.init, _Periodic.init)
"""Given a plain list, tuple or dict, these run no user code and cannot fail."""


BUILTIN_CONSTRUCTORS = (object.__init__, _Periodic.__init__)


def keys_of(behaviour: type[TascBehaviour]) -> list[Any]:
    """What stands for a scheduler of it, besides the name: the class, and any function."""
    function = behaviour.function if issubclass(behaviour, _Periodic) else None
    return [behaviour, function] if inspect.isroutine(function) else [behaviour]


def portable_factory(behaviour: type[TascBehaviour]) -> Callable[[], TascBehaviour]:
    """A factory that another process can load. A class from `periodic` has no name to go by."""
    if issubclass(behaviour, _Periodic) and not _is_named(behaviour):
        return functools.partial(_new_periodic, behaviour.due_call)
    return behaviour


def _is_named(behaviour: type[TascBehaviour]) -> bool:
    return getattr(sys.modules.get(behaviour.__module__), behaviour.__name__, None) is behaviour


def _new_periodic(function: Callable[..., Any]) -> TascBehaviour:
    return periodic(function)()
