"""The intents that wait for the store, and the turn that some of them come to. It does no I/O."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from tasc.cluster import edits
from tasc.cluster.records import Event, LetterChange, NewRun, Progress, Row, scheduler_of
from tasc.store.mail import NewMail
from tasc.tasks.task import FROM_CLIENT
from tasc.values.codec import to_text

if TYPE_CHECKING:
    from tasc.cluster.claim import Claim

MAX_TASKS = 500
MAX_BYTES = 2**20


@dataclass(slots=True, eq=False)
class Commit:
    """What an owner has done. It counts only while `tenure` is still its claim's, and the row's."""

    claim: Claim
    tenure: int
    progress: Progress | None
    event: Event
    error: BaseException | None
    """This node's subscribers get the exception itself."""
    runs: Sequence[NewRun]
    sent: Sequence[NewMail] = ()
    letter: int | LetterChange | None = None
    """The id of one to delete, or else what becomes of it."""
    failures: int = 0
    has_returned: bool = False
    """It is for a run or a message that did not fail."""


@dataclass(slots=True, eq=False)
class Intent:
    """An edit needs its row read first. A commit needs no reading, unless it ends the task."""

    key: str
    edit: edits.Edit | None
    on_settled: Callable[[], object] | None = None
    """Called once it is in the store, or has come to nothing."""
    commit: Commit | None = None
    row: Row | None = None
    """As it is thought to be, for a first try that reads nothing."""


class Step(NamedTuple):
    """What a turn does to one task."""

    intents: Sequence[Intent]
    commit: Commit | None
    """One that counts."""
    row: Row | None
    """As the turn leaves it, if it was edited or refused a commit."""


class Outbox:
    """While the store is down only users' calls add to it, which `check_room` bounds."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[Intent]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def count_awaited(self) -> int:
        """All but those that another node would find for itself."""
        intents = itertools.chain.from_iterable(map(list, list(self._lines.values())))
        return sum(intent.edit is not edits.take for intent in intents)

    def has_any_of(self, scheduler: str) -> bool:
        return any(scheduler_of(key) == scheduler for key in self._lines)

    def add(self, intent: Intent) -> None:
        line = self._lines.get(intent.key)
        if line is None:
            line = self._lines[intent.key] = deque()
        line.append(intent)

    def add_first(self, intent: Intent) -> None:
        self._lines.setdefault(intent.key, deque()).appendleft(intent)

    def add_edits(self, keys: Iterable[str], edit: edits.Edit) -> None:
        """For what a look has found. A key that has intents already is left to a later look."""
        for key in keys:
            if key not in self._lines:
                self.add(Intent(key, edit))

    def front(self, most_edited: int) -> list[deque[Intent]]:
        """The lines for the next turn. They stay here until it is known to have landed."""
        lines = []
        for line in itertools.islice(self._lines.values(), MAX_TASKS):
            most_edited -= line[0].edit is not None
            if most_edited < 0:
                break
            lines.append(line)
        return lines

    def remove(self, intents: Sequence[Intent]) -> None:
        key = intents[0].key
        line = self._lines.pop(key)
        for _ in intents:
            line.popleft()
        if line:  # To the back, so that a task with a long line starves no other.
            self._lines[key] = line


class Turn:
    """What one transaction writes."""

    def __init__(self, context: edits.Context) -> None:
        self.context = context
        self.steps: list[Step] = []
        self.commits: list[tuple[str, int, int, str | None]] = []
        self.edited: list[Row] = []
        self.answered: list[tuple[str, str]] = []
        """The key and the ticket of each request that a commit answers."""
        self.runs: list[NewRun] = []
        self.returned = self.failed = 0
        self.sent: list[NewMail] = []
        self.handled: list[tuple[int]] = []
        self.letters: dict[int, LetterChange] = {}
        self.changes: list[Event] = []
        """For every node."""
        self.messages: list[Event] = []
        """For the nodes that listen."""
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= MAX_BYTES

    def add(self, line: Sequence[Intent], row: Row | None) -> None:
        """Take the edits from the front of the line, or else the commits."""
        if line[0].edit is not None:
            assert row is not None
            self.add_edits(itertools.islice(line, MAX_TASKS), row)
            return
        last = None
        for intent in line:
            commit = intent.commit
            if intent.edit is not None or commit is None:
                break
            if commit.tenure != commit.claim.tenure:
                self.steps.append(Step([intent], None, None))
            elif row and (row.owner, row.claim) != (self.context.session, commit.tenure):
                self.steps.append(Step([intent], None, row))
            else:
                self.steps.append(Step([intent], commit, None))
                if last is not None:  # Only the last one's progress need be written.
                    self._add_commit(last, None)
                last = commit
        if last is not None:
            progress = last.progress
            text = None if progress is None else to_text(progress)
            is_failing = progress is not None and progress.is_failing
            self.commits.append((last.event.key, last.tenure, int(is_failing), text))
            self._size += len(text or "")
            self._add_commit(last, text)

    def _add_commit(self, commit: Commit, progress: str | None) -> None:
        event = commit.event
        self._add_effects(commit)
        if event.ticket:
            self.answered.append((event.key, event.ticket))
        if commit.claim.is_shared or _answers_another_node(commit):
            self.changes.append(replace(event, progress=progress))
        elif event.emitted or event.error:
            self.messages.append(event)

    def add_edits(self, line: Iterable[Intent], row: Row) -> None:
        holders, applied = set(row.holders), []
        for intent in line:
            if intent.edit is None or row.end or row.is_erased:
                break
            applied.append(intent)
            if intent.commit is None or intent.commit.tenure == intent.commit.claim.tenure:
                edits.apply(intent.edit, row, self.context)
        commit = applied[-1].commit
        if commit is not None and commit.event is not row.end:
            commit = None
        if commit is not None:
            self._add_effects(commit)
        self.steps.append(Step(applied, commit, row))
        if row.exists or row.stored.edition:
            self.edited.append(row)
        added = {t: each for t, each in row.requests.items() if t not in row.stored_tickets}
        self._size += len(to_text(added)) if added else 0
        if row.end is not None:
            self.changes.append(row.end)
        elif holders.union(row.holders) - {self.context.session} and row.roster is not None:
            event = Event(row.key, row.roster.id, "edited", roster=row.roster, requests=added)
            self.changes.append(event)

    def _add_effects(self, commit: Commit) -> None:
        """What stands or falls with it."""
        self.returned += commit.has_returned
        self.failed += commit.failures
        if commit.runs:
            self.runs += commit.runs
            self._size += sum(len(run.body) for run in commit.runs)
        if commit.sent:
            self.sent += commit.sent
            self._size += sum(len(mail.body) for mail in commit.sent)
        if isinstance(commit.letter, int):
            self.handled.append((commit.letter,))
        elif commit.letter is not None:
            self.letters[commit.letter.id] = commit.letter


def _answers_another_node(commit: Commit) -> bool:
    """That node may be between two sessions, and so in no priority list."""
    event = commit.event
    is_from_node = event.change == "joined" and not event.ticket.startswith(FROM_CLIENT)
    return is_from_node and event.ticket not in commit.claim.joins
