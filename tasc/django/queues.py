"""A backend for `django.tasks`. A queue is a durable pool, and a task is a handler of it."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from concurrent.futures import CancelledError
from datetime import UTC, datetime
from typing import Any

import django
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, signals, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils import timezone
from django.utils.json import normalize_json

from supervisors.lowlevel import summary
from tasc import names
from tasc.client import stored_of
from tasc.context import current
from tasc.django import outbox
from tasc.django.databases import is_under_test, with_fresh_connections
from tasc.django.project import rt
from tasc.durable.job_store import JobStore
from tasc.durable.rows import JobRow, made_at, read_args, read_error, read_job_id, read_result
from tasc.errors import BadResult, InvalidSetting, RemoteError
from tasc.execution.env import is_on_a_loop
from tasc.jobs.lifecycle import DOING, SUCCESS
from tasc.jobs.settings import misfit, sure_signature_of
from tasc.runtime import launcher_of

if django.VERSION < (6,):
    raise ImproperlyConfigured("tasc.django.Backend needs django.tasks; use Django 6 or later")


_tasks: dict[str, Any] = {}
"""Each as it was defined, by its dotted path."""
_defined_at_boot: set[str] = set()


class Backend(BaseTaskBackend):
    """The backend of `django.tasks`. Each queue is a durable pool of the same name."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Django calls it as each task is defined or routed, which is how a node learns of them."""
        super().validate_task(task)
        known = _tasks.get(task.module_path)
        if known is None or known.func is not task.func:
            _tasks[task.module_path] = task
            if not apps.ready:
                _defined_at_boot.add(task.module_path)
        _add_to_queue(task.queue_name, task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        _check_a_node_finds(task)
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        if (problem := misfit(_handler_of(task), len(args), kwargs)) is not None:
            raise InvalidSetting("args", ..., f"give what {task.name} takes ({problem})")
        at = task.run_after and task.run_after.astimezone()
        pool = rt.client.pool(task.queue_name)
        job: Any = pool.queue(task.module_path, args, kwargs, at=at, priority=int(task.priority))
        result = _result(task, job.id, TaskResultStatus.READY, args, kwargs)
        signals.task_enqueued.send_robust(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        return _read_result(result_id, self.alias)


# Which tasks a node runs


def serve_queues() -> None:
    """Have a node run each queue of these backends, and tasks that it has yet to import."""
    ours = [each for each in task_backends.all() if isinstance(each, Backend)]
    if not ours:
        return
    launcher_of(rt).declarations.look_for_job = _look_for_task
    for backend in ours:
        for queue in backend.queues or ["default"]:
            _check_is_durable(queue)
            launcher_of(rt).add_jobs(queue, {})
    if not all(backend.queues for backend in ours):
        outbox.chores.append(_serve_new_queues)


def _serve_new_queues() -> None:
    """With `QUEUES = []` a task may be sent to any queue. Other programs' pools are left alone."""
    store, served = _store(), launcher_of(rt).declarations.whole().pools
    for pool in set(store.pools()) - served.keys():
        for row in store.overview(pool, None, 10):
            with contextlib.suppress(ValueError):
                _look_for_task(pool, row.name)


def _look_for_task(queue: str, path: str) -> None:
    task = _task_at(path)
    if task is not None:
        _add_to_queue(queue, task)


def _task_at(path: str) -> Any:
    """`None` if there is none. Raises `ValueError` if its module is broken."""
    if path in _tasks:
        return _tasks[path]
    module, _, name = path.rpartition(".")
    if not module or not all(word.isidentifier() for word in module.split(".")):
        return None
    if module.endswith("__main__"):  # To import it would be to run a program.
        return None
    try:
        found = getattr(importlib.import_module(module), name, None)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        raise ValueError(f"importing {module} raised {summary(error)}") from None
    return _tasks.get(path) or (found if isinstance(found, Task) else None)


def _check_a_node_finds(task: Any) -> None:
    """It imports each app's `tasks`, and the module of the task's function."""
    named = getattr(sys.modules.get(task.func.__module__), task.name, None)
    if not (isinstance(named, Task) or task.module_path in _defined_at_boot or is_under_test()):
        raise InvalidTask(
            f"a node could not find {task.module_path}, since that name is no task; "
            "put @task on its def, or make the task in an app's tasks module"
        )


def _add_to_queue(queue: str, task: Any) -> None:
    if not launcher_of(rt).declarations.has_job(queue, task.module_path):
        _check_is_durable(queue)
        launcher_of(rt).add_jobs(queue, {task.module_path: _handler_of(task)})


def _check_is_durable(queue: str) -> None:
    if not launcher_of(rt).declarations.would_be_durable(queue):
        raise ImproperlyConfigured(f"the queue {queue!r} needs a store and a durable pool")


def _store() -> JobStore:
    return stored_of(rt.client).jobs


# Running a task


class _Handler(functools.partial[Any]):
    @property
    def __signature__(self) -> inspect.Signature | None:
        """The task's own, so that a node keeps a job whose arguments do not fit it."""
        [path] = self.args
        task = _task_at(path)
        function = functools.partial(task.func, *[None] * task.takes_context)
        return sure_signature_of(function)


def _handler_of(task: Any) -> Any:
    return _handler(task.module_path, inspect.iscoroutinefunction(task.func))


@functools.cache
def _handler(path: str, is_async: bool) -> Any:
    handler = _Handler(_await_task if is_async else _call_task, path)
    names.note(handler, "tasc_on_end", _send_task_finished)
    return handler


def _call_task(path: str, /, *args: Any, **kwargs: Any) -> Any:
    function, result = _begin(path, args, kwargs)
    if result.attempts == 1:
        signals.task_started.send_robust(_sender_of(result), task_result=result)
    return normalize_json(function(*args, **kwargs))


async def _await_task(path: str, /, *args: Any, **kwargs: Any) -> Any:
    function, result = _begin(path, args, kwargs)
    if result.attempts == 1:
        await signals.task_started.asend_robust(_sender_of(result), task_result=result)
    return normalize_json(await function(*args, **kwargs))


def _begin(path: str, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any]:
    """What to call with the arguments, and the result so far."""
    task, call, now = _task_at(path), current(), timezone.now()
    facts = {"started_at": now, "last_attempted_at": now, "worker_ids": [call.node] * call.attempt}
    result = _result(task, call.job_id, TaskResultStatus.RUNNING, args, kwargs, **facts)
    context: list[Any] = [TaskContext(task_result=result)] * task.takes_context
    return functools.partial(task.func, *context), result


def _send_task_finished(id: str, error: BaseException | None) -> None:
    """Only once the store has the end, since a retry or a timeout may overrule an attempt."""
    with with_fresh_connections(None):
        result = _read_result(id, None)
        send = functools.partial(
            signals.task_finished.send_robust, _sender_of(result), task_result=result
        )
        if error is None:
            send()
            return
        try:
            raise error
        except BaseException:  # Receivers find it in `sys.exc_info()`, as with Django's backends.
            send()


def _sender_of(result: Any) -> type:
    backend = result.task.get_backend()
    return type(backend) if isinstance(backend, Backend) else Backend


# Reading results


def _read_result(result_id: str, backend: str | None) -> Any:
    id, store = read_job_id(result_id), _store()
    row = store.find(id)
    if row is None and id is not None and not is_on_a_loop():
        on_its_way = outbox.find(id, store)
        if on_its_way is not None:
            task = _routed(on_its_way, id, backend)
            args, kwargs = read_args(store.terms(on_its_way.pool).codec, on_its_way.args)
            return _result(task, id, TaskResultStatus.READY, args, kwargs)
        row = store.find(id)  # It may have left the outbox just now.
    if row is None:
        raise TaskResultDoesNotExist(result_id)
    return _result_of_row(_routed(row, row.id, backend), row, store)


def _routed(job: Any, id: str, backend: str | None) -> Any:
    task = _task_at(job.handler or "")
    if task is None:  # It is a job of tasc's own.
        raise TaskResultDoesNotExist(id)
    run_after = None if job.at is None else _moment(job.at)
    if backend is None and not isinstance(task.get_backend(), Backend):
        backend = next(each.alias for each in task_backends.all() if isinstance(each, Backend))
    route = {"queue_name": job.pool, "priority": job.priority, "backend": backend}
    return task.using(run_after=run_after, **route)


def _moment(time: float) -> datetime:
    """With a zone or without, as `timezone.now()` is."""
    moment = datetime.fromtimestamp(time, UTC)
    return moment if timezone.is_aware(timezone.now()) else timezone.make_naive(moment)


def _result(task: Any, id: str, status: Any, args: Any, kwargs: Any, **facts: Any) -> Any:
    times = dict.fromkeys(("started_at", "last_attempted_at", "finished_at"))
    facts = {"errors": [], "worker_ids": [], **times, **facts}
    facts["enqueued_at"] = _moment(made_at(id))
    return TaskResult(
        task=task, id=id, status=status, args=args, kwargs=kwargs, backend=task.backend, **facts
    )


def _result_of_row(task: Any, row: JobRow, store: JobStore) -> Any:
    arguments = read_args(store.terms(row.pool).codec, row.args)
    steps = row.steps()
    statuses, times = steps[::2], steps[1::2]
    starts = [at for status, at in zip(statuses, times, strict=True) if status is DOING]
    facts: dict[str, Any] = {"worker_ids": ["tasc"] * row.attempts}
    if starts:
        facts |= {"started_at": _moment(starts[0]), "last_attempted_at": _moment(starts[-1])}
    if row.ended_as is None:
        status = TaskResultStatus.RUNNING if row.status is DOING else TaskResultStatus.READY
        return _result(task, row.id, status, *arguments, **facts)
    facts["finished_at"] = _moment(times[-1])
    value, error = _outcome_of(row, store)
    if error is not None:
        facts["errors"] = [_task_error(error)]
        return _result(task, row.id, TaskResultStatus.FAILED, *arguments, **facts)
    result = _result(task, row.id, TaskResultStatus.SUCCESSFUL, *arguments, **facts)
    object.__setattr__(result, "_return_value", value)  # It is frozen, and Django does so too.
    return result


def _outcome_of(row: JobRow, store: JobStore) -> tuple[Any, BaseException | None]:
    if row.ended_as is not SUCCESS:
        if row.reason is not None or row.error is None:
            return None, CancelledError(f"job {row.id} was cancelled {row.reason}")
        return None, read_error(row.error)
    try:
        return read_result(store.terms(row.pool).codec, row.result or "null"), None
    except BadResult as error:  # To Django, a task without its value has failed.
        return None, error


def _task_error(error: BaseException) -> TaskError:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    if isinstance(error, RemoteError):  # Only its traceback has the module of its class.
        found = re.findall(rf"(?m)^([\w.]+\.)?{re.escape(error.type_name)}(?::|$)", error.traceback)
        module = found[-1] if found else ""
        path = f"{module or 'builtins.'}{error.type_name}"
    return TaskError(exception_class_path=path, traceback=RemoteError.of(error).traceback)
