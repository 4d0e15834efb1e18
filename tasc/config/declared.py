"""The checked parts of a runtime. `written` is what a file said of one, to compare at a reload."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from supervisors import Child
from tasc.jobs.settings import PoolSpec
from tasc.settings.runtime import RuntimeSettings
from tasc.subscriptions.subscription import ALL
from tasc.tasks.settings import SchedulerSpec

Source = tuple[str, Hashable]
"""A scheduler's name, and a task id or `ALL`."""


@dataclass(frozen=True, slots=True)
class DeclaredScheduler:
    spec: SchedulerSpec
    tasks: Mapping[Hashable, Any]
    """The args of each task, by id."""
    schedules: Mapping[Hashable, Mapping[str, object]] = field(default_factory=dict)
    """Of those that have their own."""
    written: Mapping[str, object] | None = None
    """Without its tasks."""

    @property
    def is_decorated(self) -> bool:
        return self.written is None


@dataclass(frozen=True, slots=True)
class DeclaredSubscriber:
    child: Child
    sources: tuple[Source, ...] | None
    """`None` stands for every declared scheduler."""
    delivery: Mapping[str, Any]
    written: Mapping[str, object] | None = None
    """Without what it listens to."""


@dataclass(frozen=True, slots=True)
class DeclaredPool:
    spec: PoolSpec
    written: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Config:
    runtime: RuntimeSettings
    schedulers: Mapping[str, DeclaredScheduler] = field(default_factory=dict)
    subscribers: Mapping[str, DeclaredSubscriber] = field(default_factory=dict)
    pools: Mapping[str, DeclaredPool] = field(default_factory=dict)
    path: Path | None = None
    store_override: Any = ...
    """What `from_config` was given in place of the file's store, if anything."""

    def sources_of(self, subscriber: DeclaredSubscriber) -> tuple[Source, ...]:
        every = ((name, ALL) for name in self.schedulers)
        return tuple(every) if subscriber.sources is None else subscriber.sources
