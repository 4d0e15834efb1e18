"""Waiting for a child to stop, and killing one that takes too long."""

import math
import time

from supervisors.actors.cell import ActorCell
from supervisors.supervision.child_record import ChildRecord
from supervisors.supervision.deadlocks import POLL_SECONDS, check_stopping


def await_end(cell: ActorCell, seconds: float | None) -> None:
    """Return once `cell` has ended. It is killed after `seconds` of real time."""
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while not cell.wait(min(deadline - time.monotonic(), POLL_SECONDS)):
        if time.monotonic() >= deadline:
            cell.kill()
            cell.wait()  # Only a supervisor takes any time: its children go first.
        else:
            check_stopping(cell)


def kill_if_midway(record: ChildRecord, supervisor: ActorCell, starting: bool) -> None:
    """Kill a child that a killed supervisor was starting or stopping: it may be what hung."""
    # Read before `record.supervisor`, or the cell could be one that the successor has started.
    cell = record.mailbox
    midway = starting or record.status != "running"
    if isinstance(cell, ActorCell) and midway and record.supervisor is supervisor:
        cell.kill()
