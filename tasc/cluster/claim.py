"""What a shared task has on this node besides its record. The task's lock guards it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tasc.cluster.records import Progress, StoredRequest
from tasc.errors import RemoteError
from tasc.tasks.state import TaskState
from tasc.tasks.task import Join, Spawner, Task

MAX_TRACEBACK = 20_000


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
    _unconfirmed: int = 0
    _packed: tuple[BaseException, tuple[str, str, str]] | None = None

    def own(self, session: str, progress: Progress | None) -> None:
        self.session, self.latest = session, progress

    def take_join(self, ticket: str) -> Join | None:
        self.stored.pop(ticket, None)
        return self.joins.pop(ticket, None)

    def begin_commit(self, progress: Progress | None) -> None:
        self.latest = progress
        self._unconfirmed += 1
        self.task.set_commit_pending(True)

    def end_commit(self) -> None:
        with (task := self.task).lock:
            self._unconfirmed -= 1
            if not self._unconfirmed:
                task.set_commit_pending(False)
                if task.actor is not None or task.requests:  # Else it is waiting out a backoff.
                    task.wake()

    def pack_error(self, error: BaseException) -> tuple[str, str, str]:
        """The last result is remembered, so that it can be worked out before taking the lock."""
        packed = self._packed
        if packed is None or packed[0] is not error:
            remote = RemoteError.of(error)
            name, text, traceback = (
                part[-MAX_TRACEBACK:].encode(errors="backslashreplace").decode()
                for part in (remote.type_name, remote.text, remote.traceback)
            )
            self._packed = packed = error, (name, text, traceback)
        return packed[1]


class TaskCopy(Task):
    """A stored task that is in no table, to look at and to deliver from."""

    __slots__ = ("key",)

    def __init__(self, spawner: Spawner, id: Hashable, state: TaskState, key: str) -> None:
        super().__init__(spawner, id, state)
        self.key = key

    @property
    def is_unreadable(self) -> bool:
        return self.stats.last_error is not None
