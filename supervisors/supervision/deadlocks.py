"""Waits that can never end, as a supervisor finds them while it waits for a child's hook.

A wait for a reply that only the waiter itself could give is refused at once, in `Future`. The rest
is found here, by polling. Only direct waits are seen, and none through a third actor.
"""

from collections.abc import Iterator
from typing import Any

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import Future, blocked_on, loop_deadlock
from supervisors.errors import Deadlock
from supervisors.supervision.child_record import ChildRecord, record_of

POLL_SECONDS = 0.05


def check_starting(cell: ActorCell) -> None:
    _fail_call_that_blocks_its_loop(cell)
    if (reply := _awaited_by(cell)) is not None and _needs_a_waiting_supervisor(reply, cell):
        problem = f"{cell} waits in on_start for {reply.asked}, which can answer only afterwards"
        reply.offer(None, Deadlock(f"{problem}. Use tell(), or start that one earlier"))


def check_stopping(cell: ActorCell) -> None:
    _fail_call_that_blocks_its_loop(cell)
    reply = _awaited_by(cell)
    if reply is None or not isinstance(asked := reply.asked, ChildRecord):
        return
    if any(asked.waits_for(each) for each in _waiting_for(cell)):
        reply.offer(None, pykka.ActorDeadError(f"{asked} is down until {cell} has stopped"))


def _awaited_by(cell: ActorCell) -> Future[Any] | None:
    return blocked_on.get(cell.awaiting or cell.thread)


def _waiting_for(cell: ActorCell) -> Iterator[ActorCell]:
    """Its supervisor, and each one above that is starting or stopping the one below."""
    record = record_of(cell)
    while record is not None:
        yield (supervisor := record.supervisor)
        record = record_of(supervisor)
        if record is not None and record.status == "running":
            is_starting_it = record.supervisor.thread == supervisor.thread
            record = record if is_starting_it else None


def _needs_a_waiting_supervisor(reply: Future[Any], cell: ActorCell) -> bool:
    asked = reply.asked
    return any(
        _is_inbox_of(each, asked) or (isinstance(asked, ChildRecord) and asked.waits_for(each))
        for each in _waiting_for(cell)
    )


def _fail_call_that_blocks_its_loop(cell: ActorCell) -> None:
    """Its hook needs the loop, on which a coroutine blocks for one of its supervisors."""
    reply = None if (step := cell.awaiting) is None else blocked_on.get(step.loop.thread)
    if reply is not None and any(_is_inbox_of(each, reply.asked) for each in _waiting_for(cell)):
        reply.offer(None, loop_deadlock(reply.asked))


def _is_inbox_of(cell: ActorCell, asked: object) -> bool:
    """A ref that follows a child puts its questions into the child's record."""
    return asked is not None and (asked is cell or asked is cell.parent)
