"""Scheduled tasks as supervised actors."""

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
from tasc.jobs.errors import GroupFailed
from tasc.jobs.group import Group
from tasc.jobs.job import Job, Step
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.next_attempt import NoRetry, Reschedule
from tasc.jobs.pool import Pool
from tasc.runtime import Runtime
from tasc.schedules.public import Cron
from tasc.settings.durations import Duration
from tasc.subscriptions.events import Emitted, Lagged, Stopped, TaskFailed
from tasc.subscriptions.subscription import ALL, Subscription
from tasc.tasks.behaviour import InitResult, RunResult, TascBehaviour, periodic
from tasc.tasks.history import Run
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
    "Duration",
    "Emitted",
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
    "periodic",
]
