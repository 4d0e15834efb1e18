"""Making one incarnation of a child, and waiting for its `on_start`."""

import threading
from collections.abc import Callable
from typing import Any

from supervisors.actors import threaded
from supervisors.actors.actor import Actor, cell_of
from supervisors.actors.cell import ActorCell
from supervisors.actors.workers import OwnThread
from supervisors.errors import StartFailed
from supervisors.supervision.child import Child, Sibling
from supervisors.supervision.child_record import ChildRecord, record_of
from supervisors.text import summary


def construct(record: ChildRecord, resolve: Callable[[ChildRecord, Sibling], object]) -> ActorCell:
    """A new incarnation that is ready to `begin`. Raises whatever its constructor does."""
    child, system = record.child, record.supervisor.system
    args = [resolve(record, arg) if type(arg) is Sibling else arg for arg in child.args]
    if child.kwargs:
        pairs = child.kwargs.items()
        kwargs = {k: resolve(record, arg) if type(arg) is Sibling else arg for k, arg in pairs}
        actor: Any = child.actor_class(*args, **kwargs)
    else:
        actor = child.actor_class(*args)
    pooled = isinstance(actor, Actor)
    cell = cell_of(actor) if pooled else threaded.adopt(actor, system)
    runner = system.workers if pooled else OwnThread(system.workers, type(actor).__name__)
    cell.prepare(system, runner, record)
    return cell


def begin(cell: ActorCell) -> BaseException | None:
    """Run `on_start`, and return what it raised. A pooled child's runs on this thread."""
    thread = cell.runner
    if not isinstance(thread, OwnThread):
        return cell.begin()
    waiting, above = [], cell
    while (record := record_of(above)) and (above := record.supervisor).runs_on_this_thread():
        waiting.append(above)
    errors: list[BaseException | None] = [None]
    over, own_thread = threading.Event(), threading.get_ident()
    # Deadlock detection treats the child's thread as its waiting supervisors' thread. The lock
    # stops a killed child from taking that role once they no longer wait.
    lending = threading.Lock()

    def run_on(ident: int) -> None:
        with lending:
            if not over.is_set():
                for supervisor in waiting:
                    supervisor.lend_to(ident)
            if ident == own_thread:
                over.set()

    def run() -> None:
        run_on(threading.get_ident())
        errors[0] = cell.begin()
        run_on(own_thread)

    def wake_unless_it_raised(reason: object) -> None:
        if not isinstance(reason, BaseException):
            run_on(own_thread)

    cell.watch(over, wake_unless_it_raised)
    thread.submit(run)
    over.wait()
    cell.unwatch(over)
    return errors[0]


def start_failed(child: Child, cause: BaseException) -> StartFailed:
    error = StartFailed(f"child {child.id!r} failed to start: {summary(cause)}", child.id)
    error.__cause__ = cause
    return error
