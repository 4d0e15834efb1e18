"""The mirror, the outbox, and the schedulers that follow them. It does no I/O."""

import threading
from typing import Protocol

from supervisors.lowlevel import guarded
from tasc.cluster.edits import EditContext
from tasc.cluster.mirror import Mirror, StoredChange, scheduler_of
from tasc.cluster.outbox import Intent, Outbox
from tasc.store import Entry, Position, Write
from tasc.store.task_log import new_token


class ChangeListener(Protocol):
    """One scheduler's `Follower`."""

    def on_new_session(self) -> None: ...
    def on_lost_session(self) -> None: ...
    def on_peer_gone(self, session: str) -> None: ...
    def on_change(self, change: StoredChange, intent: Intent | None) -> None: ...
    def on_reload(self, before: Mirror, is_rewound: bool) -> None: ...


class Replica:
    """Any thread may read it, or add a listener. Only the store thread calls the rest."""

    def __init__(self) -> None:
        self.mirror, self.outbox = Mirror(), Outbox()
        self.followers: dict[str, ChangeListener] = {}
        self.position: Position | None = None
        self.session: str | None = None
        self.token = ""
        """Marks the batch in flight."""
        self.is_in_doubt = False
        """True if the mirror may differ from the store in a way that the log will not mend."""
        # A replay must not fall between a change and its delivery.
        self.lock = guarded(threading.RLock())

    def add_listener(self, scheduler: str, listener: ChangeListener) -> None:
        with self.lock:
            self.followers[scheduler] = listener

    def remove_listener(self, scheduler: str, listener: ChangeListener) -> None:
        with self.lock:
            if self.followers.get(scheduler) is listener:  # Else it has been started anew.
                del self.followers[scheduler]

    def doubt(self) -> None:
        self.is_in_doubt = True

    def begin(self, session: str) -> None:
        self.outbox.take_back()
        self.session = session
        for follower in list(self.followers.values()):
            follower.on_new_session()

    def end(self) -> None:
        if self.session is not None:
            self.session = None
            for follower in list(self.followers.values()):
                follower.on_lost_session()

    def next_batch(self, context: EditContext) -> list[Write]:
        writes, void = self.outbox.next_batch(context)
        if writes:
            self.token = new_token()
        for intent in void:
            _settle(intent)
        return writes

    def take(self, entry: Entry) -> None:
        own = self.outbox.in_flight if entry.position.token == self.token else {}
        with self.lock:
            self.position, self.is_in_doubt = entry.position, True  # In case this raises halfway.
            for change in self.mirror.apply(entry.writes, entry.position.rev):
                if isinstance(change, str):
                    if change == self.session:
                        self.end()
                    for each in list(self.followers.values()):
                        each.on_peer_gone(change)
                    continue
                key = change.stored.key
                if (follower := self.followers.get(scheduler_of(key))) is not None:
                    follower.on_change(change, own.get(key))
                _settle(own.pop(key, None))
            self.is_in_doubt = False

    def reload(self, position: Position, records: list[Write], is_rewound: bool) -> None:
        with self.lock:
            before, is_first = self.mirror, self.position is None
            self.mirror, self.position, self.is_in_doubt = Mirror(records), position, False
            for follower in list(self.followers.values()) if not is_first else ():
                follower.on_reload(before, is_rewound)


def _settle(intent: Intent | None) -> None:
    if intent is not None and intent.on_settled is not None:
        intent.on_settled()
