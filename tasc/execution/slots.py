"""An executor's limit on calls at once, which leaves out those that wait for another call."""

import threading
from collections.abc import Container

from supervisors.lowlevel import guarded
from tasc.execution.call import Call


class Slots:
    def __init__(self, limit: int, running: Container[Call]) -> None:
        self.free = [None] * limit
        """To pop from it is to take a slot."""
        self._limit = limit
        self._running = running
        self._waits: dict[Call, int] = {}
        """The calls that have lent their slot. A coroutine can be in several waits at once."""
        self._owed = 0
        """How many calls went on after a wait though no slot was free."""
        # A call may time out while it lends or reclaims its slot.
        self._lock = guarded(threading.Lock())

    @property
    def lent(self) -> int:
        return len(self._waits)

    def are_all_free(self) -> bool:
        return len(self.free) - self._owed == self._limit and not self._waits

    def resize(self, limit: int) -> None:
        """For calls that lend their slots, since only those pay what is owed as they end."""
        with self._lock:
            more, self._limit = limit - self._limit, limit
            for _ in range(-more):
                self._take_or_owe()
        for _ in range(more):
            self.give_back(None)

    def give_back(self, call: Call | None) -> None:
        """Free the slot of a call that has left `running`, unless the call had lent it."""
        if self._waits or self._owed:
            with self._lock:
                if call is not None and self._waits.pop(call, None) is not None:
                    return
                if self._owed:
                    self._owed -= 1
                    return
        self.free.append(None)

    def lend(self, call: Call) -> bool:
        """Begin a wait. Says whether that freed a slot."""
        with self._lock:
            had_slot = call not in self._waits
            self._waits[call] = self._waits.get(call, 0) + 1
            # Read after marking: `give_back` looks at the marks only once the call has left.
            if had_slot and call not in self._running:
                del self._waits[call]
                return False
        if had_slot:
            self.give_back(None)
        return had_slot

    def reclaim(self, call: Call) -> None:
        """End a wait. It never blocks: the calls that have the slots may need this one's locks."""
        with self._lock:
            if self._waits.get(call, 0) > 1:
                self._waits[call] -= 1
            elif call in self._waits:
                self._take_or_owe()
                del self._waits[call]

    def _take_or_owe(self) -> None:
        try:
            self.free.pop()
        except IndexError:
            self._owed += 1
