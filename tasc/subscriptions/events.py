"""The records that subscribers are told."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias

if TYPE_CHECKING or sys.version_info < (3, 13):
    from typing_extensions import TypeVar
else:
    from typing import TypeVar

Message = TypeVar("Message", default=Any)


@dataclass(frozen=True, slots=True)
class Emitted(Generic[Message]):
    """A task's message. `seq` counts them from 1."""

    scheduler: str
    task_id: Hashable
    seq: int
    message: Message


@dataclass(frozen=True, slots=True)
class TaskFailed:
    """An `init` failed, or the task crashed. `evicted` says that it will not be restarted."""

    scheduler: str
    task_id: Hashable
    phase: Literal["init", "run"]
    reason: BaseException
    evicted: bool


@dataclass(frozen=True, slots=True)
class Stopped:
    """The task has ended, and no message follows."""

    scheduler: str
    task_id: Hashable


@dataclass(frozen=True, slots=True)
class Lagged:
    """This many messages were lost at this point."""

    missed: int


Event: TypeAlias = Emitted[Message] | TaskFailed | Stopped | Lagged
