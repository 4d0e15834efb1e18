"""Who owns a task, and when it is forgotten. Each edit changes a row in memory, and does no I/O.

`apply` runs one, and then `place` works out the owner and the time to wake from what is left.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tasc.cluster.records import Event, PackedError, Progress, Roster, Row, StoredRequest, in_ms
from tasc.schedules import MAX_INTERIM, Own, changed, checked
from tasc.tasks.task import FROM_CLIENT

KEPT_SECONDS = 7 * 86400.0
"""For a task whose nodes have all gone, or whose `end` has passed."""
MAX_CLOCK_SKEW = 60.0
"""Two hosts' clocks may differ by this much. More is taken for a clock that was set back."""


class Context(NamedTuple):
    session: str
    """The writer's."""
    live: Collection[str]
    """The sessions that have not ended."""
    now: float


Edit = Callable[[Row, Context], object]


def apply(edit: Edit, row: Row, context: Context) -> None:
    """A damaged row can only be stopped, so that nothing of it is lost."""
    if row.damage is None or edit is stop:
        edit(row, context)
    if row.exists:
        place(row, context)


def place(row: Row, context: Context) -> None:
    roster = row.roster
    if roster is None or row.damage:
        row.owner, row.wake = "", None
        return
    holders = tuple(each for each in roster.sessions if each in context.live)
    if holders != roster.sessions:
        row.roster = roster = replace(roster, sessions=holders)
    if holders:
        if row.owner != holders[0]:
            row.owner, row.wake = holders[0], 0
        return
    had_owner, row.owner = bool(row.owner), ""
    if roster.halted:
        row.wake = None if roster.forget_at is None else in_ms(roster.forget_at)
    elif row.is_free:
        row.wake = 0 if had_owner else row.wake
    elif row.is_detached:
        row.wake = None
    elif row.progress is None or _is_forgotten(roster, context):
        _erase(row, Event(row.key, roster.id, "forgotten"))
    else:
        forget_at = roster.forget_at or context.now + KEPT_SECONDS
        row.roster = replace(roster, forget_at=forget_at)
        row.wake, row.plan, row.requests = in_ms(forget_at), "", {}


# Joining and leaving


def join(
    id: Any,
    requests: dict[str, StoredRequest],
    declared: bool | None,
    own: Own | None,
    row: Row,
    context: Context,
) -> None:
    """Make or revive the task, and leave these requests for its owner."""
    if row.roster is None or _is_forgotten(row.roster, context):
        _start_afresh(row, Roster(id))
    roster = _revive(row)
    if declared is not None:
        row.roster = replace(roster, declared=declared)
    if own is not None:
        _set_schedule(row, own, context.now)
    row.requests |= requests


def note_declared_schedule(has_one: bool, row: Row) -> None:
    if row.roster is not None:
        row.roster = replace(row.roster, has_declared_schedule=has_one)


def hold(row: Row, context: Context) -> None:
    """Enter the priority list at the back. The first in it takes the task."""
    if row.roster is None or row.roster.halted:
        return
    if context.session not in row.roster.sessions:
        row.roster = replace(row.roster, sessions=(*row.roster.sessions, context.session))
    _accept_offer(row, context)


def regain(claim: int, row: Row, context: Context) -> None:
    """Go on under a claim of an earlier session, unless another node has taken the task since."""
    if row.roster is not None and not row.roster.halted and row.claim == claim:
        _put_first(context.session, row, row.roster)
        row.owner, row.wake = context.session, None


def take(row: Row, context: Context) -> None:
    """See to a task whose time to wake has come, or that is offered to this node."""
    roster = row.roster
    if roster is None:
        return
    if roster.halted == "expired" and row.planned > context.now + MAX_CLOCK_SKEW:
        roster = _revive(row)  # The clock that passed its end was wrong.
    if roster.halted:
        row.is_erased = _is_forgotten(roster, context)
    elif not row.owner and row.is_free:
        hold(row, context)
    else:
        _accept_offer(row, context)


def take_or_park(row: Row, context: Context) -> None:
    """For a task that has mail. If it cannot take any now, that goes out of the way of looks."""
    if row.status == "active":
        take(row, context)
    else:
        row.moves_mail_to = "parked"


def make(id: Any, progress: Progress, row: Row, context: Context) -> None:
    """A message makes its task."""
    if not row.exists:
        _start_afresh(row, Roster(id))
        _set_progress(row, progress)
    take_or_park(row, context)


def replan(plan: str, row: Row, context: Context) -> None:
    take(row, context)
    row.plan, row.planned = plan, context.now  # For one that stays expired.


def try_again(row: Row, context: Context) -> None:
    """This node may have the classes that others lacked."""
    if row.status == "unreadable" and row.roster is not None:
        _revive(row)
        take(row, context)


def leave(linger: float | None, row: Row, context: Context) -> None:
    """With no `linger`, it is the node that leaves, and not its last subscriber."""
    if row.roster is None or context.session not in row.roster.sessions:
        return
    others = _others(row.roster, context)
    row.roster = replace(row.roster, sessions=others)
    if linger is not None and not others and not row.is_detached:
        row.roster = replace(row.roster, forget_at=context.now + linger, lingers=True)
    if row.owner == context.session and row.wake is None:
        row.claim = 0  # So the next owner knows that nothing was lost.
        if row.progress and row.progress.started:  # A run that is cut short is tried again.
            _set_progress(row, replace(row.progress, started=None))


def unload(
    claim: int, seen: Roster, wake: int | None, plan: str, row: Row, context: Context
) -> None:
    """Leave a task that has nothing to do until `wake`, unless it has been steered meanwhile."""
    is_alone = row.roster == replace(seen, sessions=(context.session,))
    may_rest = is_alone and _is_claimed(claim, row, context) and not row.requests
    leave(None, row, context)
    if may_rest:
        row.owner, row.wake, row.plan, row.planned = "", wake, plan, context.now


def hand_over(heir: str, stays: bool, row: Row, context: Context) -> None:
    if row.roster is not None and row.owner == context.session and heir in context.live:
        _put_first(heir, row, row.roster)
        if not stays:
            leave(None, row, context)


def pass_on(error: PackedError, declarers: Sequence[str], row: Row, context: Context) -> None:
    """This node cannot read the task. It goes to the next that might, or else it is halted."""
    leave(None, row, context)
    roster = row.roster
    if roster is None or roster.halted or _others(roster, context):
        return
    tried = (context.session, *(each for each in roster.unread_by if each in context.live))
    untried = [each for each in declarers if each in context.live and each not in tried]
    if untried and row.is_free:
        row.roster = replace(roster, sessions=(untried[0],), unread_by=tried)
    else:
        row.roster = replace(roster, halted="unreadable", error=error, unread_by=())


# Commands


def pause(row: Row, _: Context) -> None:
    if row.roster is not None:
        row.roster = replace(row.roster, paused=True)


def resume(row: Row, _: Context) -> None:
    if row.roster is not None:
        roster = _revive(row) if row.roster.halted else row.roster
        row.roster = replace(roster, paused=False)
        _wake_soon(row)


def trigger(ticket: str, due: float, row: Row, _: Context) -> None:
    if row.roster is not None and not row.roster.halted:
        row.requests[ticket] = StoredRequest(due=due)
        _wake_soon(row)


def reschedule(changes: Own, row: Row, context: Context) -> None:
    """Raises `InvalidSetting`."""
    if row.roster is not None:
        _set_schedule(row, checked(changed(row.roster.schedule, changes)), context.now)
        if row.roster.halted == "expired":
            _revive(row)
        _wake_soon(row)


def stop(row: Row, _: Context) -> None:
    if row.exists:
        _erase(row, Event(row.key, row.roster and row.roster.id, "stopped"))
        row.moves_mail_to = "dead"


def nothing(_row: Row, _: Context) -> None:
    """Once it is stored, so are the task's earlier edits."""


COMMANDS: dict[str, Edit] = {"pause": pause, "resume": resume, "stop": stop}


# Ends that the owner commits. Its claim must still be the row's.


def end(claim: int, progress: Progress | None, event: Event, row: Row, context: Context) -> None:
    """The task has stopped itself, or been evicted."""
    if row.roster is None or not _is_claimed(claim, row, context):
        return
    if event.change == "evicted" and progress is not None and progress.detached:
        _halt(row, replace(row.roster, halted="evicted", error=event.error), progress, event)
    elif joins := _joins_of_clients(row):
        _start_afresh(row, Roster(row.roster.id, schedule=row.roster.schedule))
        row.requests, row.end = joins, event
    else:
        _erase(row, event)


def expire(
    claim: int,
    progress: Progress | None,
    event: Event,
    own: Own | None,
    plan: str,
    row: Row,
    context: Context,
) -> None:
    """It is kept, since nobody can know yet whether the clock that passed its end is right."""
    roster = row.roster
    if roster is not None and roster.schedule == own and _is_claimed(claim, row, context):
        forget_at = context.now + KEPT_SECONDS
        _halt(row, replace(roster, halted="expired", forget_at=forget_at), progress, event)
        row.plan, row.planned = plan, context.now


def _halt(row: Row, roster: Roster, progress: Progress | None, event: Event) -> None:
    row.roster, row.end, row.plan = replace(roster, sessions=()), event, ""
    _set_progress(row, progress and replace(progress, streak=0))
    row.requests = _joins_of_clients(row)
    if row.requests:
        _revive(row)


def _joins_of_clients(row: Row) -> dict[str, StoredRequest]:
    """After an end, a node makes its own waiting joins again. Nobody would make a client's."""
    return {
        ticket: request
        for ticket, request in row.requests.items()
        if ticket.startswith(FROM_CLIENT) and request.due is None
    }


def _accept_offer(row: Row, context: Context) -> None:
    place(row, context)
    if row.owner == context.session and row.wake is not None:
        row.claim, row.wake, row.plan = row.edition, None, ""


def _is_claimed(claim: int, row: Row, context: Context) -> bool:
    """A task that is only offered to this node has the claim 0, as has a node that stands by."""
    return row.owner == context.session and row.claim == claim != 0


def _is_forgotten(roster: Roster, context: Context) -> bool:
    return roster.forget_at is not None and in_ms(roster.forget_at) <= in_ms(context.now)


def _others(roster: Roster, context: Context) -> tuple[str, ...]:
    return tuple(s for s in roster.sessions if s != context.session and s in context.live)


def _put_first(session: str, row: Row, roster: Roster) -> None:
    row.roster = replace(roster, sessions=tuple(dict.fromkeys([session, *roster.sessions])))


def _revive(row: Row) -> Roster:
    roster = row.roster
    assert roster is not None
    if roster.halted or roster.forget_at is not None:
        row.roster = roster = replace(roster, halted="", error=None, forget_at=None, lingers=False)
    _wake_soon(row)
    return roster


def _wake_soon(row: Row) -> None:
    if not row.owner:
        row.wake = 0


def _set_schedule(row: Row, own: Own | None, now: float) -> None:
    roster = row.roster
    assert roster is not None
    if own != roster.schedule:
        is_applied = row.progress is None or row.progress.own == roster.schedule
        waiting = (*roster.interim, (roster.schedule, roster.rescheduled_at))
        interim = () if is_applied else waiting[-MAX_INTERIM:]
        row.roster = replace(roster, schedule=own, rescheduled_at=now, interim=interim)


def _set_progress(row: Row, progress: Progress | None) -> None:
    row.progress, row.has_new_progress = progress, True


def _start_afresh(row: Row, roster: Roster) -> None:
    row.roster, row.requests, row.claim = roster, {}, 0
    _set_progress(row, None)


def _erase(row: Row, event: Event) -> None:
    row.is_erased, row.end = True, event
