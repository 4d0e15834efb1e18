"""Scheduled tasks as supervised actors.

Each name is imported at its first use, so that a worker process or a command loads only its part.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tasc.client import Client
    from tasc.context import Current, current
    from tasc.errors import (
        AlreadyScheduled,
        BacklogFull,
        BadResult,
        ConfigError,
        InitFailed,
        InvalidSetting,
        NotRunning,
        RemoteError,
        StoreError,
        Stuck,
        TascError,
        TaskEnded,
        TaskEvicted,
        TimedOut,
        UnknownJob,
        UnknownPool,
        UnknownScheduler,
        UnknownTask,
        WorkerDied,
    )
    from tasc.jobs.job import FailedAttempt, GroupFailed, Job, Step
    from tasc.jobs.lifecycle import JobStatus, NoRetry, Reschedule
    from tasc.jobs.pool import Group, Pool
    from tasc.jobs.request import gather
    from tasc.options import Duration
    from tasc.runtime import Runtime
    from tasc.schedules import Cron
    from tasc.subscriptions import ALL, Emitted, Lagged, Stopped, Subscription, TaskFailed
    from tasc.tasks.behaviour import InitResult, ReceiveResult, RunResult, TascBehaviour, periodic
    from tasc.tasks.mail import DeadLetter
    from tasc.tasks.stats import Run
    from tasc.tasks.views import Metrics, TaskInfo, Timing

__all__ = [
    "ALL",
    "AlreadyScheduled",
    "BacklogFull",
    "BadResult",
    "Client",
    "ConfigError",
    "Cron",
    "Current",
    "DeadLetter",
    "Duration",
    "Emitted",
    "FailedAttempt",
    "Group",
    "GroupFailed",
    "InitFailed",
    "InitResult",
    "InvalidSetting",
    "Job",
    "JobStatus",
    "Lagged",
    "Metrics",
    "NoRetry",
    "NotRunning",
    "Pool",
    "ReceiveResult",
    "RemoteError",
    "Reschedule",
    "Run",
    "RunResult",
    "Runtime",
    "Step",
    "Stopped",
    "StoreError",
    "Stuck",
    "Subscription",
    "TascBehaviour",
    "TascError",
    "TaskEnded",
    "TaskEvicted",
    "TaskFailed",
    "TaskInfo",
    "TimedOut",
    "Timing",
    "UnknownJob",
    "UnknownPool",
    "UnknownScheduler",
    "UnknownTask",
    "WorkerDied",
    "current",
    "gather",
    "periodic",
]

_MODULES = {
    "tasc.client": ("Client",),
    "tasc.context": ("Current", "current"),
    "tasc.jobs.job": ("FailedAttempt", "GroupFailed", "Job", "Step"),
    "tasc.jobs.lifecycle": ("JobStatus", "NoRetry", "Reschedule"),
    "tasc.jobs.pool": ("Group", "Pool"),
    "tasc.jobs.request": ("gather",),
    "tasc.runtime": ("Runtime",),
    "tasc.schedules": ("Cron",),
    "tasc.options": ("Duration",),
    "tasc.subscriptions": ("ALL", "Emitted", "Lagged", "Stopped", "Subscription", "TaskFailed"),
    "tasc.tasks.behaviour": (
        "InitResult",
        "ReceiveResult",
        "RunResult",
        "TascBehaviour",
        "periodic",
    ),
    "tasc.tasks.mail": ("DeadLetter",),
    "tasc.tasks.stats": ("Run",),
    "tasc.tasks.views": ("Metrics", "TaskInfo", "Timing"),
}

if not TYPE_CHECKING:  # Else a type checker would take any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "errors":  # Tracebacks name it, so people write it.
            return importlib.import_module("tasc.errors")
        if name not in __all__:
            raise AttributeError(f"module 'tasc' has no attribute {name!r}")
        module = next((each for each in _MODULES if name in _MODULES[each]), "tasc.errors")
        globals()[name] = value = getattr(importlib.import_module(module), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
