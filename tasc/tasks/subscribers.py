"""Who receives from a task: the subscribers that keep it alive, and those that only listen."""

import threading
from collections.abc import Hashable

from tasc.subscriptions.receiver import Receiver
from tasc.subscriptions.subscription import ALL


class SubscriberSet:
    """Subscriptions, at most one for each subscriber."""

    __slots__ = ("_by_key",)

    def __init__(self) -> None:
        self._by_key: dict[object, Receiver] = {}

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def all(self) -> tuple[Receiver, ...]:
        return (*self._by_key.values(),)

    def by_key(self) -> dict[object, Receiver]:
        return self._by_key.copy()

    def get(self, key: object) -> Receiver | None:
        return self._by_key.get(key)

    def add(self, receiver: Receiver) -> Receiver:
        """Returns the subscriber's earlier subscription instead, if it has one."""
        return self._by_key.setdefault(receiver.key, receiver)

    def remove(self, receiver: Receiver) -> bool:
        """Says whether it was here."""
        if self._by_key.get(receiver.key) is not receiver:
            return False
        del self._by_key[receiver.key]
        if not self._by_key:
            self.clear()  # Frees the hash table, which `del` keeps.
        return True

    def clear(self) -> None:
        self._by_key.clear()


class Listeners:
    """A scheduler's subscriptions that keep no task alive."""

    def __init__(self) -> None:
        self.by_task: dict[Hashable, SubscriberSet] = {}
        """For each task id that has some, and for `ALL`."""
        # Removing an id's last listener drops its set, which must not lose one added meanwhile.
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self.by_task)

    def add(self, listener: Receiver) -> Receiver:
        with self._lock:
            return self.by_task.setdefault(listener.task_id, SubscriberSet()).add(listener)

    def remove(self, listener: Receiver) -> None:
        with self._lock:
            group = self.by_task.get(listener.task_id)
            if group is not None and group.remove(listener) and not group:
                del self.by_task[listener.task_id]

    def get(self, task_id: Hashable, key: object) -> Receiver | None:
        group = self.by_task.get(task_id)
        return None if group is None else group.get(key)

    def everyone(self) -> list[Receiver]:
        with self._lock:
            return [listener for group in self.by_task.values() for listener in group.all()]

    def of(self, task_id: Hashable) -> dict[object, Receiver]:
        """Who listens to the task, each subscriber once."""
        group = self.by_task.get(ALL)
        audience = {} if group is None else group.by_key()
        if (group := self.by_task.get(task_id)) is not None:
            audience.update(group.by_key())
        return audience

    def with_subscribers(
        self, task_id: Hashable, subscribers: SubscriberSet, is_message: bool = False
    ) -> tuple[Receiver, ...]:
        """All who hear from a task. A subscriber that listens too is there once."""
        audience = self.of(task_id)
        for listener in audience.values() if is_message else ():
            if owed := listener.owed:  # This message is newer than the one to be replayed.
                owed.discard(task_id)
        for each in subscribers.all():
            if each.is_open or each.key not in audience:
                audience[each.key] = each
        return tuple(audience.values())
