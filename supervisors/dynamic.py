"""The supervisor of any number of independent children."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, cast

from supervisors.base import BaseSupervisor
from supervisors.child import Child
from supervisors.errors import SupervisorError, TooManyChildren
from supervisors.policy import require_count
from supervisors.seat import Seat
from supervisors.supervisor_ref import SupervisorRef
from supervisors.system import ActorSystem


class DynamicSupervisor(BaseSupervisor):
    """Starts empty, restarts each child by itself, and forgets those it does not restart."""

    _keeps_stopped_children = False

    def __init__(
        self, *, max_restarts: int = 3, max_seconds: float = 5, max_children: int | None = None
    ) -> None:
        if max_children is not None:
            require_count("max_children", max_children, 0, ", or None")
        super().__init__(max_restarts, max_seconds)
        self._max_children = max_children

    @classmethod
    def start(cls, *args: Any, system: ActorSystem | None = None, **kwargs: Any) -> SupervisorRef:
        """Start the supervisor. The arguments are the constructor's."""
        return cast(SupervisorRef, (system or ActorSystem.default()).start(cls, *args, **kwargs))

    def start_child(self, child: Child) -> Any:
        limit = self._max_children
        if limit is not None and len(self._seats) >= limit:
            id = getattr(child, "id", None)
            if id not in self._seats:
                raise TooManyChildren(
                    f"child {id!r} would pass max_children={limit}: terminate one first", id
                )
        return super().start_child(child)

    def restart_child(self, id: Hashable) -> NoReturn:
        raise SupervisorError("a DynamicSupervisor keeps no stopped children: use start_child")

    def delete_child(self, id: Hashable) -> NoReturn:
        raise SupervisorError("a DynamicSupervisor keeps no stopped children: use terminate_child")

    def _initial_start_failed(self, seat: Seat, cause: BaseException) -> None:
        self._judge(seat, cause, failed_start=True)  # The others do not depend on it.

    def _stop_all(self, seats: Sequence[Seat]) -> None:
        began = time.monotonic()
        stopping = [(seat, self._ask_to_stop(seat)) for seat in seats]
        for seat, cell in sorted(stopping, key=lambda pair: _limit(pair[0])):
            limit = seat.child.shutdown_seconds
            left = None if limit is None else began + limit - time.monotonic()
            self._await_stop(seat, cell, left)


def _limit(seat: Seat) -> float:
    seconds = seat.child.shutdown_seconds
    return math.inf if seconds is None else seconds
