"""The stored messages of one namespace, for any thread of any process, and the wait for a reply."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec

from tasc import options
from tasc.cluster import sql
from tasc.cluster.records import Declaration, in_ms, scheduler_of
from tasc.cluster.store import TaskStore, error_of_row, scheduler_in, task_in_words
from tasc.cluster.tables import TaskTables, new_token
from tasc.errors import InvalidSetting, RemoteError, TascError, UnknownTask
from tasc.execution.env import off_the_loop
from tasc.store.connections import announce
from tasc.store.database import NOTIFY, Rows
from tasc.store.mail import NewMail as NewMail
from tasc.subscriptions import ALL
from tasc.tasks import mail
from tasc.tasks.joins import check_task_id
from tasc.tasks.mail import NO_TASK, STOPPED, DeadLetter, Sending
from tasc.values.codec import to_text
from tasc.values.showing import ShowingCodec, key_part, shown_part

Box = Literal["ready", "parked", "delayed", "dead"]
"""Mail is parked while its task is paused, dormant or halted."""
_WITH_NO_CLASSES = ShowingCodec()


class StoredId(NamedTuple):
    """It stands for the id of a stored task, whose class this process may lack."""

    key: str
    packed: Any

    def __repr__(self) -> str:
        return str(shown_part(self.key.partition("\t")[2]))


class StoredPost:
    def __init__(self, tasks: TaskStore) -> None:
        self._tasks, self.topic = tasks, tasks.topic

    # Sending

    def new_mail(self, scheduler: str, sending: Sending, is_asked: bool = False) -> NewMail:
        """Raises `InvalidSetting`."""
        tasks = self._tasks
        if scheduler in tasks.specs:
            mail.check_takes_mail(tasks.specs[scheduler])
        codec, to = tasks.codec_of(scheduler), sending.task_id
        if not isinstance(to, StoredId):
            check_task_id(to)
            to = StoredId(tasks.key_of(scheduler, to), codec.pack(to))
        try:
            body = to_text(codec.pack_args(sending.message))
        except ValueError as error:
            raise InvalidSetting("message", ..., str(error)) from None
        once = f"ask {new_token()}" if is_asked else None
        if sending.once is not None:
            once = f"once {key_part(options.read_one('once', sending.once, codec.identify))}"
        arrives = in_ms(tasks.now() + sending.delay)
        due = arrives if sending.delay else None
        return NewMail(to.key, to_text(to.packed), body, arrives, due, once)

    def id_of(self, key: str) -> StoredId | None:
        [row], _ = self._tasks.rows([key])
        return None if row.roster is None else StoredId(key, row.roster.id)

    def reply_to(self, asked: NewMail, checks_nodes: bool) -> tuple[Any] | None:
        """`None` if there is none yet. It raises what the message died of."""
        read = partial(TaskTables.read, text=sql.READ_REPLY, key=asked.key, once=asked.once)
        for box, reply, error in self._tasks.use(read):
            if box == "done":
                return (self._unpack(scheduler_in(asked.key), reply),)
            if box == "dead":
                raise _error_of_letter(error)
        if checks_nodes:
            self._check_can_be_answered(asked.key)
        return None

    def _check_can_be_answered(self, key: str) -> None:
        task = task_in_words(key)
        if self._takes_no_mail(scheduler_of(key)):
            raise TascError(f"no live node has an on_receive for {task}; the message waits for one")
        [row], _ = self._tasks.rows([key])
        if row.exists and row.status == "unreadable":
            raise TascError(
                f"no live node can read {task}: {error_of_row(row)}; "
                "the message waits for one that can"
            )

    def check_is_taken(self, scheduler: str) -> None:
        if self._takes_no_mail(key_part(scheduler)):
            raise TascError(f"the tasks of {scheduler!r} take no messages; give them an on_receive")

    def _takes_no_mail(self, name: str) -> bool:
        settings = self._tasks.use(partial(TaskTables.peers, scheduler=name)).settings_of(name)
        declared = [msgspec.json.decode(each, type=Declaration) for each in settings]
        return bool(declared) and not any(each.takes_mail for each in declared)

    # Dead letters

    def dead_letters(self, scheduler: str, task_id: Hashable, limit: int) -> list[DeadLetter]:
        return [
            DeadLetter(
                id=id,
                scheduler=scheduler,
                task_id=self._unpack(scheduler, packed_id),
                message=self._unpack(scheduler, body),
                error=_error_of_letter(error),
                at=datetime.fromtimestamp(died / 1000, UTC),
            )
            for id, packed_id, body, error, died in self._list("dead", scheduler, task_id, limit)
        ]

    def redeliver(self, letter: DeadLetter) -> None:
        if not self._change(sql.REDELIVER, id=letter.id):
            raise mail.no_dead_letter(letter)

    def discard(self, letter: DeadLetter) -> None:
        if not self._change(sql.DISCARD, id=letter.id):
            raise mail.no_dead_letter(letter)

    def settle_among(
        self,
        command: Literal["redeliver", "discard"],
        scheduler: str,
        task_id: Hashable,
        id: int | None,
        most: int,
    ) -> int:
        """The dead letter with this id, or else the first so many. Returns how many there were."""
        statement = sql.REDELIVER_AMONG if command == "redeliver" else sql.DISCARD_AMONG
        among = self._keys_of(scheduler, task_id)
        return self._change(statement, box="dead", id=id or 0, most=most, **among)

    def _change(self, statement: str, **values: object) -> int:
        changed = self._tasks.use(lambda tables: tables.write(statement, NOTIFY, **values))
        announce(self.topic)
        return len(changed)

    # Looking

    def waiting(self, scheduler: str, task_id: Hashable, limit: int) -> list[tuple[Any, bool]]:
        """A task's next messages, each with whether it is delayed."""
        found: list[tuple[Any, bool]] = []
        for box in "parked", "ready", "delayed":
            rows = self._list(box, scheduler, task_id, limit - len(found))
            found += [(self._unpack(scheduler, body), box == "delayed") for _, _, body, *_ in rows]
        return found

    def count(self, box: Box) -> dict[str, int]:
        """By scheduler."""

        def count(tables: TaskTables) -> dict[str, int]:
            names = _with_mail(box, tables)
            return {scheduler_in(n): tables.count(sql.COUNT_MAIL, n, box=box) for n in names}

        return self._tasks.use(count)

    def schedulers(self) -> list[str]:
        """Those that a node has declared, or that have tasks, a history or dead letters."""
        names = self._tasks.use(
            lambda tables: [*tables.peers().last_settings, *_with_mail("dead", tables)]
        )
        return sorted({*map(scheduler_in, names), *self._tasks.schedulers()})

    def problems(self) -> Iterator[str]:
        """What keeps messages from being handled, whichever node is asked."""
        peers = self._tasks.use(TaskTables.peers)
        for scheduler, count in self.count("ready").items():
            if not peers.is_served(key_part(scheduler)) or self._takes_no_mail(key_part(scheduler)):
                yield (
                    f"no live node takes the messages to the scheduler {scheduler!r} "
                    f"({count:,} waiting); start one whose behaviour has on_receive, "
                    "or give them up with client.stop_task(scheduler, task_id)"
                )

    def _list(self, box: Box, scheduler: str, task_id: Hashable, most: int) -> Rows:
        values = {"box": box, "most": most, **self._keys_of(scheduler, task_id)}
        return self._tasks.use(lambda tables: tables.read(sql.LIST_MAIL, **values))

    def _keys_of(self, scheduler: str, task_id: Hashable) -> dict[str, str]:
        if task_id is ALL:
            return {"first": f"{key_part(scheduler)}\t", "last": f"{key_part(scheduler)}\n"}
        if isinstance(task_id, StoredId):
            return {"first": task_id.key, "last": task_id.key}
        return dict.fromkeys(("first", "last"), self._tasks.key_of(scheduler, task_id))

    def _unpack(self, scheduler: str, text: str) -> Any:
        """If a class no longer fits, it has a stand-in, since the text would show its secrets."""
        for codec in self._tasks.codec_of(scheduler), _WITH_NO_CLASSES:
            with contextlib.suppress(ValueError, msgspec.DecodeError):
                return codec.unpack(msgspec.json.decode(text))
        return text


def _with_mail(box: Box, tables: TaskTables) -> Iterator[str]:
    after = ""
    while rows := tables.read(sql.NEXT_WITH_MAIL, box=box, after=after):
        name = scheduler_of(rows[0][0])
        yield name
        after = f"{name}\n"


def _error_of_letter(text: str) -> BaseException:
    error = RemoteError(*msgspec.json.decode(text))
    return UnknownTask(error.text) if error.text in (NO_TASK, STOPPED) else error


class Question:
    """An `ask`. `send` must stay out of a framework's transaction, or it would hang."""

    _FIRST_PAUSE, _LONGEST_PAUSE = 0.0003, 0.05
    _CHECKS_NODES_AFTER = 0.1

    def __init__(
        self,
        post: StoredPost,
        scheduler: str,
        sending: Sending,
        timeout: float | None,
        send: Callable[[NewMail], None],
    ) -> None:
        self._post, self._timeout, self._send = post, timeout, send
        self._address = post.topic, scheduler, sending.task_id
        self._mail = post.new_mail(scheduler, sending, is_asked=True)
        self._began, self._has_checked_nodes = time.monotonic(), False

    def ask(self) -> Any:
        with mail.asking(self._address):
            self._send(self._mail)
            return self._wait()

    async def aask(self) -> Any:
        with mail.asking(self._address):
            await off_the_loop(partial(self._send, self._mail))
            return await self._await()

    def _wait(self) -> Any:
        while (reply := self._poll()) is None:
            time.sleep(self._pause())
        return reply[0]

    async def _await(self) -> Any:
        import asyncio

        while (reply := await off_the_loop(self._poll)) is None:
            await asyncio.sleep(self._pause())
        return reply[0]

    def _poll(self) -> tuple[Any] | None:
        is_slow = time.monotonic() - self._began > self._CHECKS_NODES_AFTER
        checks_nodes, self._has_checked_nodes = is_slow and not self._has_checked_nodes, is_slow
        return self._post.reply_to(self._mail, checks_nodes)

    def _pause(self) -> float:
        """Until the next poll. Raises `TimeoutError`."""
        waited = time.monotonic() - self._began
        left = math.inf if self._timeout is None else self._timeout - waited
        if left <= 0:
            raise mail.no_reply(self._address, self._timeout)
        return min(max(waited / 8, self._FIRST_PAUSE), self._LONGEST_PAUSE, left)
