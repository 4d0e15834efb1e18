"""A backend for `django.tasks`. A queue is a durable pool, and a task is a handler of it."""

import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone
from django.utils.module_loading import import_string

from tasc.client import stored_of
from tasc.context import current
from tasc.django.project import rt
from tasc.errors import InvalidSetting, RemoteError
from tasc.jobs.handlers import misfit, sure_signature_of
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import DOING, SUCCESS
from tasc.runtime import launcher_of

if django.VERSION < (6,):
    raise ImproperlyConfigured("tasc.django.Backend needs django.tasks; use Django 6 or later")

from django.tasks import TaskContext, TaskResult, TaskResultStatus, signals
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils.json import normalize_json


class Backend(BaseTaskBackend):
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Django calls it as each task is defined, which is how a node learns of them."""
        super().validate_task(task)
        launcher, path = launcher_of(rt), task.module_path
        is_async = inspect.iscoroutinefunction(task.func)
        for queue in self.queues or {task.queue_name, *launcher.declarations.base.pools}:
            if not launcher.declarations.would_be_durable(queue):
                raise ImproperlyConfigured(f"the queue {queue!r} needs a store and a durable pool")
            if not launcher.declarations.has_job(queue, path):
                launcher.add_jobs(queue, {path: _handler(path, is_async)})

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        handler = _handler(task.module_path, inspect.iscoroutinefunction(task.func))
        if (problem := misfit(handler, len(args), kwargs)) is not None:  # No node would take it.
            raise InvalidSetting("args", ..., f"give what {task.name} takes ({problem})")
        at = task.run_after and task.run_after.astimezone()
        pool = rt.client.pool(task.queue_name)
        job: Job[Any] = pool.queue(
            task.module_path, args, kwargs, at=at, priority=int(task.priority)
        )
        result = _result(
            task, job.id, TaskResultStatus.READY, args, kwargs, enqueued_at=timezone.now()
        )
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        row = stored_of(rt.client).jobs.find(result_id)
        if row is None or not launcher_of(rt).declarations.has_job(row.pool, row.name):
            raise TaskResultDoesNotExist(result_id)
        try:
            task = import_string(row.name).using(queue_name=row.pool, backend=self.alias)
        except (ImportError, AttributeError):  # It is a job of tasc's own.
            raise TaskResultDoesNotExist(result_id) from None
        return _result_of_job(task, rt.client.pool(row.pool).job(row.id))


class _Handler(functools.partial[Any]):
    @property
    def __signature__(self) -> inspect.Signature | None:
        """The task's own, so that a node keeps a job whose arguments do not fit it."""
        task = import_string(self.args[0])
        function = functools.partial(task.func, *[None] * task.takes_context)
        return sure_signature_of(function)


@functools.cache
def _handler(path: str, is_async: bool) -> Any:
    return _Handler(_await_task if is_async else _call_task, path)


def _call_task(path: str, /, *args: Any, **kwargs: Any) -> Any:
    with _attempt(path, args, kwargs) as (function, result):
        return _succeed(result, function(*args, **kwargs))


async def _await_task(path: str, /, *args: Any, **kwargs: Any) -> Any:
    with _attempt(path, args, kwargs) as (function, result):
        return _succeed(result, await function(*args, **kwargs))


@contextmanager
def _attempt(path: str, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    task, call, now = import_string(path), current(), timezone.now()
    facts = {"started_at": now, "last_attempted_at": now, "worker_ids": [call.node] * call.attempt}
    result = _result(task, call.job_id, TaskResultStatus.RUNNING, args, kwargs, **facts)
    context: list[Any] = [TaskContext(task_result=result)] * task.takes_context
    signals.task_started.send(Backend, task_result=result)
    try:
        yield functools.partial(task.func, *context), result
    except Exception as error:
        result.errors.append(_task_error(error))
        _finish(result, TaskResultStatus.FAILED)
        raise
    _finish(result, TaskResultStatus.SUCCESSFUL)


def _succeed(result: Any, value: object) -> object:
    object.__setattr__(result, "_return_value", value := normalize_json(value))
    return value


def _finish(result: Any, status: object) -> None:
    object.__setattr__(result, "status", status)  # It is frozen, and Django's backends do so too.
    object.__setattr__(result, "finished_at", timezone.now())
    signals.task_finished.send(Backend, task_result=result)


def _result(task: Any, id: str, status: Any, args: Any, kwargs: Any, **facts: Any) -> Any:
    times = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
    facts = {"errors": [], "worker_ids": [], **times, **facts}
    return TaskResult(
        task=task, id=id, status=status, args=args, kwargs=kwargs, backend=task.backend, **facts
    )


def _result_of_job(task: Any, job: Job[Any]) -> Any:
    has_ended, steps = job.done(), job.history
    starts = [step.at for step in steps if step.status is DOING]
    facts: dict[str, Any] = {"enqueued_at": steps[0].at, "worker_ids": ["tasc"] * job.attempts}
    if starts:
        facts |= {"started_at": starts[0], "last_attempted_at": starts[-1]}
    if not has_ended:
        status = TaskResultStatus.RUNNING if job.running() else TaskResultStatus.READY
        return _result(task, job.id, status, job.args, job.kwargs, **facts)
    status = TaskResultStatus.SUCCESSFUL if job.status is SUCCESS else TaskResultStatus.FAILED
    result = _result(task, job.id, status, job.args, job.kwargs, finished_at=steps[-1].at, **facts)
    try:
        _succeed(result, job.result())
    except Exception as error:
        result.errors.append(_task_error(error))
    return result


def _task_error(error: BaseException) -> TaskError:
    remote, path = RemoteError.of(error), f"{type(error).__module__}.{type(error).__qualname__}"
    if isinstance(error, RemoteError):  # Only its traceback has the module of its class.
        found = re.findall(rf"(?m)^([\w.]+\.)?{re.escape(error.type_name)}(?::|$)", error.traceback)
        path = f"{(found and found[-1]) or 'builtins.'}{error.type_name}"
    return TaskError(exception_class_path=path, traceback=remote.traceback)
