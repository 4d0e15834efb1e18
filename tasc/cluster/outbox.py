"""The intents that wait for the store: in order for each task, and one in flight for each."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tasc.cluster.edits import EditContext
from tasc.cluster.mirror import StoredTask, scheduler_of
from tasc.store import Write
from tasc.store.task_log import NewRun

MAX_WRITES = 500
MAX_BYTES = 2**20


@dataclass(slots=True, eq=False)
class Intent:
    key: str
    edit: Callable[[StoredTask, EditContext], list[Write]]
    on_settled: Callable[[], object] | None = None
    """Called once it is in the log and has been acted on, or has come to nothing."""
    error: BaseException | None = None
    """What its note tells of. This node's subscribers get the exception itself."""
    runs: Sequence[NewRun] = ()
    """For the task's history, if its writes are committed."""


class Outbox:
    """While the store is down only users' calls add to it, which `check_room` bounds."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[Intent]] = {}
        self.in_flight: dict[str, Intent] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting or self.in_flight)

    def __len__(self) -> int:
        return len(self.in_flight) + sum(map(len, list(self._waiting.values())))

    def keys(self, scheduler: str) -> list[str]:
        return [key for key in (*self._waiting, *self.in_flight) if scheduler_of(key) == scheduler]

    def add(self, intent: Intent) -> None:
        if (line := self._waiting.get(intent.key)) is None:
            line = self._waiting[intent.key] = deque()
        line.append(intent)

    def add_first(self, intent: Intent) -> None:
        self._waiting.setdefault(intent.key, deque()).appendleft(intent)

    def next_batch(self, context: EditContext) -> tuple[list[Write], list[Intent]]:
        """The writes to send, and the intents that came to nothing."""
        batch: list[Write] = []
        void: list[Intent] = []
        size, served = 0, []
        for key, line in self._waiting.items():
            if len(batch) + len(void) >= MAX_WRITES or size >= MAX_BYTES:
                break
            served.append(key)
            intent = line.popleft()
            if writes := intent.edit(context.mirror.find(key), context):
                self.in_flight[key] = intent
                batch += writes
                size += sum(len(run.body) for run in intent.runs) if intent.runs else 0
                size += len(writes[0].value or "") + len(writes[-1].value or writes[0].note or "")
            else:
                void.append(intent)
        for key in served:  # To the back, so that a task with a long line starves no other.
            if line := self._waiting.pop(key):
                self._waiting[key] = line
        return batch, void

    def runs_in_flight(self) -> list[NewRun]:
        return [run for intent in self.in_flight.values() for run in intent.runs]

    def take_back(self) -> None:
        """The batch is not in the log, and never will be."""
        for intent in self.in_flight.values():
            self.add_first(intent)
        self.in_flight = {}
