"""The steps of stopping a scheduler, in their order. Deadlines are on `time.monotonic()`."""

import time

from tasc.log import log
from tasc.tasks.callbacks import TaskCall
from tasc.tasks.scheduler import Scheduler


def start_no_more(scheduler: Scheduler) -> None:
    """Refuse new tasks and runs, and close the instances that are idle."""
    scheduler.warn_if_never_used()
    scheduler.close()
    for task in list(scheduler.table.live.values()):
        if (actor := task.actor) is not None and actor.has_instance_to_close:
            actor.wake()


def name_unfinished(scheduler: Scheduler) -> None:
    for call in list(scheduler.executor.running):
        assert isinstance(call, TaskCall)
        scheduler.stats.warn("call_cancelled_at_stop", call.task.id, callback=call.phase)


def end_tasks(scheduler: Scheduler, deadline: float) -> None:
    """Once the actors have stopped: hand the tasks over, and release their subscribers."""
    scheduler.backend.close(deadline)
    for task in list(scheduler.table.live.values()):
        with task.lock:
            scheduler.joins.end(task, "shutdown")
    for listener in scheduler.joins.listeners.everyone():
        scheduler.joins.unsubscribe(listener)
    log.info("scheduler_stopped", scheduler=scheduler.name)


def await_terminates(schedulers: list[Scheduler], deadline: float, grace: float) -> None:
    """Wait for `terminate`, which for a cancelled call comes once that call has returned."""
    overdue = []
    for scheduler in schedulers:
        scheduler.executor.wait_for_cancelled(grace)
        if not scheduler.executor.wait_until_idle(max(deadline, grace)):
            name_unfinished(scheduler)
            scheduler.executor.cancel_all()
            overdue.append(scheduler)
    grace = time.monotonic() + 0.1
    for scheduler in overdue:
        scheduler.executor.wait_for_cancelled(grace)
    for scheduler in schedulers:
        scheduler.executor.close()
        if scheduler.processes is not None:
            scheduler.processes.close()
        scheduler.stats.flush()
