"""This node's copy of the store's records. Only the store thread changes it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tasc.cluster.records import (
    PROGRESS,
    REQUEST,
    SESSION,
    ChangeEvent,
    Membership,
    Progress,
    StoredRequest,
)
from tasc.store import Write
from tasc.store.task_log import MEMBERSHIP
from tasc.values.codec import to_text

_read_membership = msgspec.json.Decoder(Membership).decode
_read_progress = msgspec.json.Decoder(Progress).decode
_read_request = msgspec.json.Decoder(StoredRequest).decode
_read_note = msgspec.json.Decoder(ChangeEvent).decode


@dataclass(slots=True, eq=False)
class StoredTask:
    """All that is stored of one task."""

    key: str
    membership: Membership | None = None
    progress: Progress | None = None
    requests: dict[str, StoredRequest] = field(default_factory=dict)
    """By ticket, the oldest first."""
    versions: dict[str, int] = field(default_factory=dict)
    """Of each record, by kind."""
    damage: str | None = None
    """Why one of the records cannot be read."""

    @property
    def is_detached(self) -> bool:
        if self.progress is not None and self.progress.detached:
            return True
        return any(request.detached for request in self.requests.values())


@dataclass(slots=True)
class StoredChange:
    """What one entry of the log did to one task."""

    stored: StoredTask
    membership_before: Membership | None
    progress_before: Progress | None
    note: ChangeEvent | None = None
    tickets: tuple[str, ...] = ()
    """Of the requests that it added."""


def scheduler_of(key: str) -> str:
    return key.partition("\t")[0]


class Mirror:
    def __init__(self, records: Iterable[Write] = ()) -> None:
        self.nodes: dict[str, str] = {}
        """The name of each live session."""
        self.schedulers: dict[str, dict[str, StoredTask]] = {}
        for record in records:
            for _ in self.apply([record], record.version or 0):
                pass

    def find(self, key: str) -> StoredTask:
        """An empty one, if nothing is stored."""
        return self.schedulers.get(scheduler_of(key), {}).get(key) or StoredTask(key)

    def of(self, scheduler: str) -> list[StoredTask]:
        return list(self.schedulers.get(scheduler, {}).values())

    def members(self, stored: StoredTask) -> list[str]:
        """The live sessions that would run the task, its owner first."""
        membership = stored.membership
        return [each for each in membership.sessions if each in self.nodes] if membership else []

    def would_accept(self, write: Write) -> bool:
        key, _, kind = write.key.rpartition("\t")
        return write.version in (None, self.find(key).versions.get(kind, 0))

    def apply(self, writes: list[Write], rev: int) -> Iterator[StoredChange | str]:
        """Yields each task's change as it is made, and the id of each session that ends."""
        for key, group in itertools.groupby(writes, lambda write: write.key.rpartition("\t")[0]):
            stored = self.find(key)
            change = StoredChange(stored, stored.membership, stored.progress)
            for write in group:
                kind = write.key[len(key) + 1 :]
                if kind != SESSION:
                    _take(change, kind, write, rev)
                elif write.value is not None:
                    self.nodes[key] = write.value
                elif self.nodes.pop(key, None) is not None:
                    yield key
            if stored.versions:
                self.schedulers.setdefault(scheduler_of(key), {})[key] = stored
            elif self.schedulers.get(scheduler_of(key), {}).pop(key, None) is None:
                continue
            yield change


def _take(change: StoredChange, kind: str, write: Write, rev: int) -> None:
    stored, text = change.stored, write.value
    if kind == PROGRESS:
        stored.progress = _read(stored, _read_progress, text)
    elif kind == MEMBERSHIP:
        stored.membership = _read(stored, _read_membership, text)
    elif not kind.startswith(REQUEST):
        return
    elif (request := _read(stored, _read_request, text)) is None:
        stored.requests.pop(kind.removeprefix(REQUEST), None)
    else:
        stored.requests[kind.removeprefix(REQUEST)] = request
        change.tickets += (kind.removeprefix(REQUEST),)
    if text is None:
        stored.versions.pop(kind, None)
    else:
        stored.versions[kind] = rev
    if (note := _read(stored, _read_note, write.note)) is not None:
        change.note = note if note.last is None else _with_progress(stored, note)


def _with_progress(stored: StoredTask, note: ChangeEvent) -> ChangeEvent:
    last = _read(stored, _read_progress, to_text(note.last))
    return msgspec.structs.replace(note, last=last)


def _read(stored: StoredTask, read: Any, text: str | None) -> Any:
    try:
        return None if text is None else read(text)
    except (msgspec.DecodeError, RecursionError) as error:
        stored.damage = f"it is damaged ({error})"
        return None
