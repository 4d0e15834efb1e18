"""The supervisor of any number of independent children."""

import math
import time
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from supervisors.errors import SupervisorError, TooManyChildren
from supervisors.supervision.base import BaseSupervisor
from supervisors.supervision.child import Child
from supervisors.supervision.child_record import ChildRecord
from supervisors.supervision.policy import AutoShutdown, require_count


class DynamicSupervisor(BaseSupervisor):
    """Starts empty, restarts each child by itself, and forgets those it does not restart."""

    _keeps_stopped_children = False

    def __init__(
        self,
        *,
        max_restarts: int = 3,
        max_seconds: float = 5,
        max_children: int | None = None,
        auto_shutdown: AutoShutdown = "never",
    ) -> None:
        if max_children is not None:
            require_count("max_children", max_children, 0, ", or None")
        super().__init__(max_restarts, max_seconds, auto_shutdown)
        self._max_children = max_children

    def start_child(self, child: Child) -> Any:
        limit = self._max_children
        if limit is not None and len(self._child_records) >= limit:
            id = getattr(child, "id", None)
            if id not in self._child_records:
                raise TooManyChildren(
                    f"child {id!r} would pass max_children={limit}: terminate one first", id
                )
        return super().start_child(child)

    def restart_child(self, id: Hashable) -> NoReturn:
        raise SupervisorError("a DynamicSupervisor keeps no stopped children: use start_child")

    def delete_child(self, id: Hashable) -> NoReturn:
        raise SupervisorError("a DynamicSupervisor keeps no stopped children: use terminate_child")

    def _initial_start_failed(self, record: ChildRecord, cause: BaseException) -> None:
        self._decide_about_exit(record, cause, failed_start=True)  # The others do not depend on it.

    def _stop_all(self, records: Sequence[ChildRecord]) -> None:
        began = time.monotonic()
        stopping = [(record, self._ask_to_stop(record)) for record in records]
        for record, cell in sorted(stopping, key=lambda pair: _limit(pair[0])):
            limit = record.child.shutdown_seconds
            left = None if limit is None else began + limit - time.monotonic()
            self._await_stop(record, cell, left)


def _limit(record: ChildRecord) -> float:
    seconds = record.child.shutdown_seconds
    return math.inf if seconds is None else seconds
