"""This node's copy of the store's records. Only the link's thread changes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tasc.cluster.records import PROGRESS, REQUEST, ROSTER, SESSION, Ask, Note, Progress, Roster
from tasc.store import Write

_read_roster = msgspec.json.Decoder(Roster).decode
_read_progress = msgspec.json.Decoder(Progress).decode
_read_ask = msgspec.json.Decoder(Ask).decode
_read_note = msgspec.json.Decoder(Note).decode


@dataclass(slots=True, eq=False)
class Dossier:
    """All that is stored of one task."""

    key: str
    roster: Roster | None = None
    progress: Progress | None = None
    asks: dict[str, Ask] = field(default_factory=dict)
    """By ticket, the oldest first."""
    versions: dict[str, int] = field(default_factory=dict)
    """Of each record, by kind."""
    damage: str | None = None
    """Why one of the records cannot be read."""

    @property
    def is_detached(self) -> bool:
        if self.progress is not None and self.progress.detached:
            return True
        return any(ask.detached for ask in self.asks.values())


@dataclass(slots=True)
class Change:
    """What one entry of the log did to one task."""

    dossier: Dossier
    roster_before: Roster | None
    progress_before: Progress | None
    note: Note | None = None
    tickets: tuple[str, ...] = ()
    """Of the requests that it added."""


def scheduler_of(key: str) -> str:
    return key.partition("\t")[0]


class Mirror:
    def __init__(self, records: Iterable[Write] = ()) -> None:
        self.nodes: dict[str, str] = {}
        """The name of each live session."""
        self.schedulers: dict[str, dict[str, Dossier]] = {}
        for record in records:
            for _ in self.apply([record], record.version or 0):
                pass

    def find(self, key: str) -> Dossier:
        """An empty one, if nothing is stored."""
        return self.schedulers.get(scheduler_of(key), {}).get(key) or Dossier(key)

    def of(self, scheduler: str) -> list[Dossier]:
        return list(self.schedulers.get(scheduler, {}).values())

    def members(self, dossier: Dossier) -> list[str]:
        """The live sessions that would run the task, its owner first."""
        roster = dossier.roster
        return [each for each in roster.sessions if each in self.nodes] if roster else []

    def would_accept(self, write: Write) -> bool:
        key, _, kind = write.key.rpartition("\t")
        return write.version in (None, self.find(key).versions.get(kind, 0))

    def apply(self, writes: list[Write], rev: int) -> Iterator[Change | str]:
        """Yields each task's change as it is made, and the id of each session that ends."""
        for key, group in itertools.groupby(writes, lambda write: write.key.rpartition("\t")[0]):
            dossier = self.find(key)
            change = Change(dossier, dossier.roster, dossier.progress)
            for write in group:
                kind = write.key[len(key) + 1 :]
                if kind != SESSION:
                    _take(change, kind, write, rev)
                elif write.value is not None:
                    self.nodes[key] = write.value
                elif self.nodes.pop(key, None) is not None:
                    yield key
            if dossier.versions:
                self.schedulers.setdefault(scheduler_of(key), {})[key] = dossier
            elif self.schedulers.get(scheduler_of(key), {}).pop(key, None) is None:
                continue
            yield change


def _take(change: Change, kind: str, write: Write, rev: int) -> None:
    dossier, text = change.dossier, write.value
    if kind == PROGRESS:
        dossier.progress = _read(dossier, _read_progress, text)
    elif kind == ROSTER:
        dossier.roster = _read(dossier, _read_roster, text)
    elif not kind.startswith(REQUEST):
        return
    elif (ask := _read(dossier, _read_ask, text)) is None:
        dossier.asks.pop(kind.removeprefix(REQUEST), None)
    else:
        dossier.asks[kind.removeprefix(REQUEST)] = ask
        change.tickets += (kind.removeprefix(REQUEST),)
    if text is None:
        dossier.versions.pop(kind, None)
    else:
        dossier.versions[kind] = rev
    change.note = _read(dossier, _read_note, write.note) or change.note


def _read(dossier: Dossier, read: Any, text: str | None) -> Any:
    try:
        return None if text is None else read(text)
    except (msgspec.DecodeError, RecursionError) as error:
        dossier.damage = f"it is damaged ({error})"
        return None
