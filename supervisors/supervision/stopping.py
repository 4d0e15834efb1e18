"""Waiting for a child to stop, and killing one that takes too long."""

import math
import time

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import blocked_on
from supervisors.supervision.child_record import ChildRecord, record_of
from supervisors.supervision.starting import POLL_SECONDS, fail_call_that_blocks_its_loop


def await_end(cell: ActorCell, seconds: float | None, supervisor: ActorCell) -> None:
    """Return once `cell` has ended. It is killed after `seconds` of real time."""
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while not cell.wait(min(deadline - time.monotonic(), POLL_SECONDS)):
        if time.monotonic() >= deadline:
            cell.kill()
            cell.wait()  # Only a supervisor takes any time: its children go first.
        else:
            _fail_hopeless_ask(cell, supervisor)
            fail_call_that_blocks_its_loop(cell)


def kill_if_midway(record: ChildRecord, supervisor: ActorCell, starting: bool) -> None:
    """Kill a child that a killed supervisor was starting or stopping: it may be what hung."""
    # Read before `record.supervisor`, or the cell could be one that the successor has started.
    cell = record.mailbox
    midway = starting or record.status != "running"
    if isinstance(cell, ActorCell) and midway and record.supervisor is supervisor:
        cell.kill()


def _fail_hopeless_ask(cell: ActorCell, supervisor: ActorCell) -> None:
    """Fail the `ask` of a stopping child, if the child that it asked restarts only afterwards."""
    reply = blocked_on.get(cell.thread)
    if reply is None or not isinstance(asked := reply.asked, ChildRecord):
        return
    while not asked.waits_for(supervisor):
        record = record_of(supervisor)
        if record is None or record.status == "running":
            return
        supervisor = record.supervisor  # That one is stopping this supervisor, and so waits too.
    reply.offer(None, pykka.ActorDeadError(f"{asked} is down until {cell} has stopped"))
