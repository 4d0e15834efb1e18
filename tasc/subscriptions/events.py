"""The records that subscribers are told."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Emitted:
    """A task's message. `seq` counts them from 1."""

    scheduler: str
    task_id: Hashable
    seq: int
    message: Any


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
