"""Parts of replies, as plain JSON values."""

import inspect
import json
import reprlib
from collections.abc import Callable
from datetime import UTC, datetime
from threading import current_thread, main_thread
from typing import Any

from supervisors.lowlevel import one_line, safe_repr, summary
from tasc.admin.words import task_path
from tasc.jobs.handlers import sure_signature_of
from tasc.jobs.views import JobSummary
from tasc.settings import names
from tasc.tasks.history import Run
from tasc.tasks.views import TaskInfo
from tasc.values.hiding import hide_positional, without_secrets
from tasc.values.jsonable import plain

Reply = dict[str, Any]

MAX_VALUE = 2000
_GAP = "\0"  # Every `repr` here spells it out, so it can only mark what was left out.


class _Abridger(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.fillvalue = _GAP
        self.maxlevel, self.maxstring, self.maxlong = 4, 300, 100
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = 30

    def repr_instance(self, value: object, level: int) -> str:
        return safe_repr(value, MAX_VALUE + 1)


def value_fields(name: str, value: object) -> Reply:
    """A user's value for people, and if it is small for scripts too. Neither sees its secrets."""
    try:
        shown = without_secrets(value)
        draft = _Abridger().repr(shown)
        text = one_line(draft.replace(_GAP, "…"), MAX_VALUE)
        whole = plain(shown) if draft == text else text
    except BaseException as error:  # It changed meanwhile, or its `repr` called `sys.exit`.
        if type(error) is KeyboardInterrupt and current_thread() is main_thread():
            raise  # Under `tasc run --repl` it is the Ctrl-C that ends a `tail`.
        whole = text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    is_small = len(json.dumps(whole)) <= 10 * MAX_VALUE  # A short `repr` can hide a lot.
    return {name: whole if is_small else text, f"{name}_text": text}


def as_arguments(args: Any, function: Callable[..., Any] | None) -> Any:
    """Without those that the function, if it is known, takes under the name of a secret."""
    if function is None or not isinstance(args, list | tuple):
        return args
    try:
        inner = names.innermost(function)
        sure = sure_signature_of(function) if inner is function else None
        signature = sure or inspect.signature(inner)
    except (TypeError, ValueError):  # It is written in C, and does not say.
        return args
    shown = hide_positional(args, signature, sure is not None)
    return shown if isinstance(args, list) else tuple(shown)


def task_row(task: TaskInfo) -> Reply:
    counts = ("runs", "crashes", "timeouts", "abandoned", "subscribers", "detached", "interval")
    next_due, last_success = (
        each and each.isoformat(timespec="seconds") for each in (task.next_due, task.last_success)
    )
    return {
        "path": task_path(task.scheduler, task.task_id),
        "status": task.status,
        "schedule": task.schedule,
        "next_due": next_due,
        "last_success": last_success,
        "owner": task.owner,
        "nodes": list(task.nodes),
        **{name: getattr(task, name) for name in counts},
        "last_error": None if task.last_error is None else summary(task.last_error),
    }


def run_row(scheduler: str, run: Run) -> Reply:
    return {
        "path": task_path(scheduler, run.task_id),
        "due": run.due.isoformat(timespec="seconds"),
        "started": run.started and run.started.isoformat(timespec="milliseconds"),
        **{name: getattr(run, name) for name in ("seconds", "attempt", "node", "outcome", "error")},
    }


def runs_reply(runs: list[tuple[str, Run]], failed: bool, limit: int) -> Reply:
    """`runs` are those of several schedulers, each one's newest first."""
    newest = sorted(runs, key=lambda pair: pair[1].started or pair[1].due, reverse=True)
    return {"runs": [run_row(*pair) for pair in reversed(newest[:limit])], "failed": failed}


def job_row(pool: str, job: JobSummary) -> Reply:
    return {"pool": pool, **job._asdict(), "at": iso_time(job.at)}


def iso_time(time: float | None) -> str | None:
    return None if time is None else datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")
