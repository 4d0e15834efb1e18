"""Who receives from a task: the subscribers that keep it alive, and those that only listen."""

import threading
from collections.abc import Hashable

from supervisors.lowlevel import guarded
from tasc.subscriptions.receiver import Receiver
from tasc.subscriptions.subscription import ALL


class SubscriberSet:
    """Subscriptions, at most one for each subscriber."""

    __slots__ = ("_by_key", "_only")

    def __init__(self) -> None:
        self._only: tuple[Receiver, ...] = ()
        """Most tasks have one at most, and a dict would weigh a tenth of a task."""
        self._by_key: dict[object, Receiver] | None = None

    def __bool__(self) -> bool:
        return bool(self._only or self._by_key)

    def all(self) -> tuple[Receiver, ...]:
        # In this order, since a reader with no lock may race the `add` of a second one.
        return self._only or (*(self._by_key or {}).values(),)

    def by_key(self) -> dict[object, Receiver]:
        return {each.key: each for each in self._only} or (self._by_key or {}).copy()

    def get(self, key: object) -> Receiver | None:
        for only in self._only:
            return only if only.key is key or only.key == key else None
        return (self._by_key or {}).get(key)

    def add(self, receiver: Receiver) -> Receiver:
        """Returns the subscriber's earlier subscription instead, if it has one."""
        if not self:
            self._only = (receiver,)
            return receiver
        if self._by_key is None:
            self._by_key = self.by_key()
            self._only = ()
        return self._by_key.setdefault(receiver.key, receiver)

    def remove(self, receiver: Receiver) -> bool:
        """Says whether it was here."""
        if self.get(receiver.key) is not receiver:
            return False
        if self._by_key is not None and len(self._by_key) > 1:
            del self._by_key[receiver.key]
        else:
            self.clear()
        return True

    def clear(self) -> None:
        self._only, self._by_key = (), None


class Listeners:
    """A scheduler's subscriptions that keep no task alive."""

    def __init__(self) -> None:
        self.by_task: dict[Hashable, SubscriberSet] = {}
        """For each task id that has some, and for `ALL`."""
        # Removing an id's last listener drops its set, which must not lose one added meanwhile.
        self._lock = guarded(threading.Lock())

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
