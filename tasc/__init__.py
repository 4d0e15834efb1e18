"""Scheduled tasks as supervised actors."""

from tasc.errors import (
    AlreadyScheduled,
    BadResult,
    ConfigError,
    InitFailed,
    InvalidSetting,
    NotRunning,
    RemoteError,
    Stuck,
    TascError,
    TaskEnded,
    TaskEvicted,
    TimedOut,
    UnknownScheduler,
    UnknownTask,
    WorkerDied,
)
from tasc.execution.call import Current, current
from tasc.runtime import Runtime
from tasc.tasks.behaviour import InitResult, RunResult, TascBehaviour, periodic
from tasc.tasks.events import Emitted, Lagged, Stopped, TaskFailed
from tasc.tasks.subscription import ALL, Subscription
from tasc.tasks.views import Metrics, TaskInfo

__all__ = [
    "ALL",
    "AlreadyScheduled",
    "BadResult",
    "ConfigError",
    "Current",
    "Emitted",
    "InitFailed",
    "InitResult",
    "InvalidSetting",
    "Lagged",
    "Metrics",
    "NotRunning",
    "RemoteError",
    "RunResult",
    "Runtime",
    "Stopped",
    "Stuck",
    "Subscription",
    "TascBehaviour",
    "TascError",
    "TaskEnded",
    "TaskEvicted",
    "TaskFailed",
    "TaskInfo",
    "TimedOut",
    "UnknownScheduler",
    "UnknownTask",
    "WorkerDied",
    "current",
    "periodic",
]
