"""Who owns a task, and when it is forgotten: the writes that each intent comes to.

These are plain functions of a dossier and an outlook. Each one that depends on who is in the
roster rewrites it, so that the store refuses the later of two that race.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec.structs import replace

from tasc.cluster.mirror import Dossier, Mirror
from tasc.cluster.records import PROGRESS, REQUEST, ROSTER, Ask, Note, Progress, Roster, to_text
from tasc.store import Write

DORMANT_SECONDS = 7 * 86400.0


class Outlook(NamedTuple):
    mirror: Mirror
    session: str
    now: float


def enrol(
    id: Any, asks: dict[str, Ask], declared: bool | None, dossier: Dossier, outlook: Outlook
) -> list[Write]:
    """Join the priority list at the back, unless this node is in it, and leave these requests."""
    if dossier.damage:
        return []
    members = outlook.mirror.members(dossier)
    roster = replace(
        dossier.roster or Roster(id),
        sessions=tuple(dict.fromkeys([*members, outlook.session])),
        forget_at=None,
        lingers=False,
    )
    if declared is not None:
        roster = replace(roster, declared=declared)
    new = [_put(dossier, REQUEST + t, ask) for t, ask in asks.items() if t not in dossier.asks]
    return [_put(dossier, ROSTER, roster), *new]


def leave(linger: float | None, dossier: Dossier, outlook: Outlook) -> list[Write]:
    """With no `linger`, it is the node that leaves, and not its last subscriber."""
    members = outlook.mirror.members(dossier)
    if dossier.roster is None or outlook.session not in members:
        return []
    members.remove(outlook.session)
    roster = replace(dossier.roster, sessions=tuple(members))
    if members or dossier.is_detached or dossier.damage:
        return [_put(dossier, ROSTER, roster)]
    if linger == 0 or dossier.progress is None:
        return _erase(dossier, Note("forgotten"))
    forget_at = outlook.now + (DORMANT_SECONDS if linger is None else linger)
    roster = replace(roster, forget_at=forget_at, lingers=linger is not None)
    return [_put(dossier, ROSTER, roster), *(_put(dossier, REQUEST + t) for t in dossier.asks)]


def leave_with_session(dossier: Dossier, outlook: Outlook) -> list[Write]:
    """The end of the session is about to hand over all that has a future."""
    if dossier.is_detached or len(outlook.mirror.members(dossier)) > 1:
        return []
    return leave(None, dossier, outlook)


def tidy(dossier: Dossier, outlook: Outlook) -> list[Write]:
    """Give a task that nobody holds a time to be forgotten, or forget it if that has come."""
    roster = dossier.roster
    if roster is None or dossier.damage or dossier.is_detached or outlook.mirror.members(dossier):
        return []
    if dossier.progress is None or (roster.forget_at or outlook.now + 1) <= outlook.now:
        return _erase(dossier, Note("forgotten"))
    if roster.forget_at is not None:
        return []
    return [_put(dossier, ROSTER, replace(roster, forget_at=outlook.now + DORMANT_SECONDS))]


def pause(paused: bool, dossier: Dossier, _: Outlook) -> list[Write]:
    roster = dossier.roster
    return [_put(dossier, ROSTER, replace(roster, paused=paused))] if roster else []


def trigger(ticket: str, due: float, dossier: Dossier, _: Outlook) -> list[Write]:
    if dossier.roster is None or ticket in dossier.asks:
        return []
    return [_put(dossier, ROSTER, dossier.roster), _put(dossier, REQUEST + ticket, Ask(due=due))]


def stop(dossier: Dossier, _: Outlook) -> list[Write]:
    return _erase(dossier, Note("stopped")) if dossier.versions else []


def advance(
    session: str, progress: Progress | None, note: Note, dossier: Dossier, outlook: Outlook
) -> list[Write]:
    """Commit what the owner did under `session`, if that session owns the task still."""
    if session != outlook.session or outlook.mirror.members(dossier)[:1] != [session]:
        return []
    if note.change in ("stopped", "evicted"):
        return _erase(dossier, replace(note, last=progress))
    # A stop on another node deletes both of these, and so fences this commit.
    writes = [] if progress is None else [_put(dossier, PROGRESS, progress)]
    if note.ticket:
        writes.append(_put(dossier, REQUEST + note.ticket))
    if writes:
        writes[0].note = to_text(note)
    return writes


def _put(dossier: Dossier, kind: str, record: object = None) -> Write:
    text = None if record is None else to_text(record)
    return Write(f"{dossier.key}\t{kind}", dossier.versions.get(kind, 0), text)


def _erase(dossier: Dossier, note: Note) -> list[Write]:
    # Only the roster's version counts, or a task that runs without a pause could not be stopped.
    roster = _put(dossier, ROSTER)
    roster.note = to_text(note)
    others = {PROGRESS, *dossier.versions} - {ROSTER}
    return [roster, *(Write(f"{dossier.key}\t{kind}", None, None) for kind in sorted(others))]
