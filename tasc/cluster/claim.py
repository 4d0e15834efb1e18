"""What a shared task has on this node besides its record. The task's lock guards it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tasc.cluster.records import NewRun, PackedError, Progress, Roster, StoredRequest
from tasc.errors import RemoteError, shortened
from tasc.store.mail import NewMail
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Task


@dataclass(slots=True, eq=False)
class Claim:
    task: Task
    key: str
    packed_id: Any
    joins: dict[str, Join] = field(default_factory=dict)
    """Made on this node and not yet answered, by ticket."""
    stored: dict[str, StoredRequest] = field(default_factory=dict)
    """Those of them that have reached the store."""
    roster: Roster | None = None
    """As of the last event. `None` until this node has entered the priority list."""
    committed: Progress | None = None
    """As of the last event that had it."""
    heard: tuple[int, int] = (0, 0)
    """The epoch and number of the last message that its subscribers got, or were told they lost."""
    is_enrolling: bool = False

    # While this node owns it
    tenure: int = 0
    """The row's claim. It outlasts a session that is cut off and regained."""
    latest: Progress | None = None
    """What was last committed, or sent to be."""
    tickets: dict[str, None] = field(default_factory=dict)
    """Of the stored requests that the task has been given, until their answers are committed."""
    earlier_crashes: int = 0
    """The streak with which it was loaded, until a run returns."""
    unstarted: tuple[str, float] | None = None
    """The stored start of a run that this node called off before it began."""
    is_cut_off: bool = False
    """The session has ended during a run or its commit, and no other node is known to own it."""
    is_edited: bool = False
    """The row's edition has moved on from its claim."""
    is_untried: bool = False
    """No run has ended here since it was taken over."""
    heir: str | None = None
    """The session that is to own it once this node is between runs."""
    runs: tuple[NewRun, ...] = ()
    """For its history, with the next commit."""
    failures: int = 0
    """The failed runs that the next commit counts, be they kept in a history or not."""
    sent: Sequence[NewMail] = ()
    """To other tasks, with the next commit."""
    may_have_mail: bool = False
    """Beyond that in its mailbox."""
    was_seized: bool = False
    """Its last owner did not give it up, and its mail has not been read since."""
    is_crash_excused: bool = False
    unconfirmed: int = 0
    """Its commits that are on their way to the store."""
    _awaited: int = 0
    """Those of them that its next callback waits for."""
    _packed: tuple[BaseException, PackedError] | None = None

    @property
    def is_shared(self) -> bool:
        return self.roster is not None and len(self.roster.sessions) > 1

    @property
    def is_wanted_here(self) -> bool:
        """Else this node may drop it, and any other run it."""
        task = self.task
        return bool(task.subscribers or self.joins) or task.id in task.scheduler.declared

    def own(self, tenure: int) -> None:
        self.tenure, self.latest, self.is_edited = tenure, self.committed, False
        self.is_untried = self.committed is not None

    def disown(self) -> None:
        self.tenure, self.is_cut_off, self.heir, self.runs = 0, False, None, ()
        self.tickets.clear()
        self.task.mailbox, self.may_have_mail = (), False

    def take_join(self, ticket: str) -> Join | None:
        self.stored.pop(ticket, None)
        return self.joins.pop(ticket, None)

    def begin_commit(self, progress: Progress | None) -> None:
        self.latest = progress
        self.unconfirmed += 1
        self._awaited += 1
        self.task.commit_pending = True

    def end_commit(self) -> None:
        task = self.task
        with task.lock:
            self.unconfirmed -= 1
            self._awaited -= 1
            if not self._awaited:
                task.commit_pending = False
                if task.actor is not None or task.requests:  # Else it is waiting out a backoff.
                    task.wake()

    def begin_unawaited_commit(self, progress: Progress | None) -> None:
        """That of a message, so that one turn can cover many. If it is refused, all later are."""
        self.latest = progress
        self.unconfirmed += 1

    def end_unawaited_commit(self) -> None:
        with self.task.lock:
            self.unconfirmed -= 1

    def pack_error(self, error: BaseException) -> PackedError:
        """The last result is remembered, so that it can be worked out before taking the lock."""
        packed = self._packed
        if packed is None or packed[0] is not error:
            remote = RemoteError.of(error)
            name, text, traceback = (
                shortened(part).encode(errors="backslashreplace").decode()
                for part in (remote.type_name, remote.text, remote.traceback)
            )
            self._packed = packed = error, (name, text, traceback)
        return packed[1]


class TaskCopy(Task):
    """A stored task that is in no table, to look at and to deliver from."""

    __slots__ = ("is_failing", "key", "nodes", "status")

    def __init__(self, scheduler: Scheduler, id: Hashable, key: str) -> None:
        super().__init__(scheduler, id, scheduler.table.new_state())
        self.key, self.status, self.is_failing = key, "remote", False
        self.nodes: tuple[str, ...] = ()
