"""An executor's limit on calls at once, which leaves out those that wait for another call."""

import threading
from collections.abc import Callable, Container

from supervisors.lowlevel import Waiters, wake_all
from tasc.execution.call import Call


class Slots:
    def __init__(self, limit: int, running: Container[Call]) -> None:
        self.free = [None] * limit
        """To pop from it is to take a slot."""
        self._limit = limit
        self._running = running
        self._waits: dict[Call, int] = {}
        """The calls that have lent their slot. A coroutine can be in several waits at once."""
        self._reclaiming: dict[Call, Waiters] = {}
        self._lock = threading.Lock()  # A call may time out while it lends or reclaims its slot.

    @property
    def lent(self) -> int:
        return len(self._waits)

    def are_all_free(self) -> bool:
        return len(self.free) == self._limit and not self._waits

    def give_back(self, call: Call | None) -> None:
        """Free the slot of a call that has left `running`, unless the call had lent it."""
        if self._waits and call is not None:
            with self._lock:
                if self._waits.pop(call, None) is not None:
                    wake_all(self._reclaiming.pop(call, None))
                    return
        self.free.append(None)
        if self._reclaiming:
            self._hand_over()

    def lend(self, call: Call) -> bool:
        """Begin a wait. Says whether that freed a slot."""
        with self._lock:
            had_slot = call not in self._waits
            self._waits[call] = self._waits.get(call, 0) + 1
            # Read after marking: `give_back` looks at the marks only once the call has left.
            if had_slot and call not in self._running:
                del self._waits[call]
                return False
            wake_all(self._reclaiming.pop(call, None))
        if had_slot:
            self.give_back(None)
        return had_slot

    def reclaim(self, call: Call) -> tuple[Waiters, Callable[[], bool]]:
        """End a wait. Returns what to `block` on until the call gets a slot, before the backlog."""
        waiters: Waiters = []
        with self._lock:
            if call in self._waits:
                self._waits[call] -= 1
                if not self._waits[call]:
                    self._reclaiming[call] = waiters
        self._hand_over()
        return waiters, lambda: self._reclaiming.get(call) is not waiters

    def _hand_over(self) -> None:
        with self._lock:
            for call in list(self._reclaiming)[: len(self.free)]:
                try:
                    self.free.pop()
                except IndexError:  # A worker took it for the backlog, and will give it back.
                    return
                del self._waits[call]
                wake_all(self._reclaiming.pop(call))
