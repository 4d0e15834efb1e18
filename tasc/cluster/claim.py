"""What a shared task has on this node besides its record. The task's lock guards it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tasc.cluster.records import Progress, StoredRequest
from tasc.errors import RemoteError, shortened
from tasc.store.task_log import NewRun
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Join, Task, TaskState


@dataclass(slots=True, eq=False)
class Claim:
    task: Task
    key: str
    joins: dict[str, Join] = field(default_factory=dict)
    """Made on this node and not yet answered, by ticket."""
    stored: dict[str, StoredRequest] = field(default_factory=dict)
    """Those of them that have reached the store."""
    session: str = ""
    """The session under which this node last became the owner."""
    latest: Progress | None = None
    """What was last committed, or sent to be."""
    tenure: object = None
    """Marks the commits that still count. It outlasts a session that is cut off and regained."""
    unstarted: tuple[str, float] | None = None
    """The stored start of a run that this node called off before it began."""
    is_cut_off: bool = False
    """The session has ended during a run or its commit, and no other node is known to own it."""
    is_enrolling: bool = False
    is_untried: bool = False
    """No run has ended here since it was taken over."""
    heir: str | None = None
    """The session that is to own it once this node is between runs."""
    _runs: tuple[NewRun, ...] = ()
    _unconfirmed: int = 0
    _packed: tuple[BaseException, tuple[str, str, str]] | None = None

    def own(self, session: str, progress: Progress | None) -> None:
        self.session, self.latest, self.tenure = session, progress, object()
        self.is_untried = progress is not None

    def disown(self) -> None:
        self.tenure, self.is_cut_off, self.heir, self._runs = None, False, None, ()

    def note_unstarted(self, started: tuple[str, float] | None) -> None:
        self.unstarted = started

    def cut_off(self) -> None:
        self.is_cut_off = True

    def go_on(self, session: str) -> None:
        self.session, self.is_cut_off = session, False

    def set_enrolling(self, is_enrolling: bool) -> None:
        self.is_enrolling = is_enrolling

    def set_heir(self, session: str | None) -> None:
        self.heir = session

    def note_tried(self) -> None:
        self.is_untried = False

    def add_run(self, run: NewRun) -> None:
        self._runs += (run,)

    def take_runs(self) -> tuple[NewRun, ...]:
        runs, self._runs = self._runs, ()
        return runs

    def take_join(self, ticket: str) -> Join | None:
        self.stored.pop(ticket, None)
        return self.joins.pop(ticket, None)

    def begin_commit(self, progress: Progress | None) -> None:
        self.latest = progress
        self._unconfirmed += 1
        self.task.commit_pending = True

    def end_commit(self) -> None:
        with (task := self.task).lock:
            self._unconfirmed -= 1
            if not self._unconfirmed:
                task.commit_pending = False
                if task.actor is not None or task.requests:  # Else it is waiting out a backoff.
                    task.wake()

    def pack_error(self, error: BaseException) -> tuple[str, str, str]:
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

    __slots__ = ("key",)

    def __init__(self, scheduler: Scheduler, id: Hashable, state: TaskState, key: str) -> None:
        super().__init__(scheduler, id, state)
        self.key = key

    @property
    def is_unreadable(self) -> bool:
        return self.stats.last_error is not None
