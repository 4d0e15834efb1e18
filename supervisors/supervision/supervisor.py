"""The supervisor of a fixed, ordered list of children."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from supervisors.errors import ChildRestarting, ChildRunning, InvalidSpec
from supervisors.supervision.base import BaseSupervisor
from supervisors.supervision.child import Child, Sibling, check_child
from supervisors.supervision.child_record import ChildRecord
from supervisors.supervision.policy import AutoShutdown, Strategy, require_choice, restart_group
from supervisors.supervision.starting import start_failed
from supervisors.supervision.supervisor_ref import child_ref


class Supervisor(BaseSupervisor):
    """Starts its children in order, restarts them by a strategy, and stops them in reverse."""

    _keeps_stopped_children = True

    def __init__(
        self,
        children: Iterable[Child] = (),
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 3,
        max_seconds: float = 5,
        auto_shutdown: AutoShutdown = "never",
    ) -> None:
        require_choice("strategy", strategy, ("one_for_one", "one_for_all", "rest_for_one"))
        if not isinstance(children, Iterable):
            raise InvalidSpec(f"children is {children!r}: pass a list of Child")
        self._children = list(children)
        super().__init__(max_restarts, max_seconds, auto_shutdown)
        _check_children(self._children, auto_shutdown)
        self._strategy = strategy

    def initial_children(self) -> Sequence[Child]:
        return self._children

    def restart_child(self, id: Hashable) -> Any:
        record = self._stopped_record(id)
        record.mark_restarting(self._actor_cell)
        if (cause := self._start(record)) is not None:
            record.mark_stopped(self._actor_cell, cause)
            raise start_failed(record.child, cause)
        return child_ref(record)

    def delete_child(self, id: Hashable) -> None:
        self._remove(self._stopped_record(id), "shutdown")

    def _stopped_record(self, id: Hashable) -> ChildRecord:
        record = self._record(id)
        if record.status != "stopped":
            error = ChildRunning if record.status == "running" else ChildRestarting
            raise error(f"child {id!r} is {record.status}: call terminate_child first", id)
        return record

    def _stop_group_of(self, record: ChildRecord) -> None:
        for other in reversed(
            restart_group(self._strategy, list(self._child_records.values()), record)
        ):
            self._stop_one(other)
            self._check_not_superseded()
            if other.child.restart == "temporary":
                self._remove(other, "shutdown")
            else:
                other.mark_restarting(self._actor_cell)

    def _start_waiting(self, record: ChildRecord) -> None:
        if self._strategy == "one_for_one":
            super()._start_waiting(record)
            return
        for each in list(self._child_records.values()):
            if each.status == "restarting" and (
                each.pending is not None or not self._start_again(each)
            ):
                return  # Those after it may depend on it.

    def _stop_all(self, records: Sequence[ChildRecord]) -> None:
        for record in reversed(records):
            self._stop_one(record)


def _check_children(children: list[Child], auto_shutdown: AutoShutdown) -> None:
    ids: set[Hashable] = set()
    for child in children:
        check_child(child, auto_shutdown)
        if child.id in ids:
            raise InvalidSpec(f"two children have the id {child.id!r}: give each its own")
        ids.add(child.id)
    for child in children:
        for argument in (*child.args, *(child.kwargs or {}).values()):
            if type(argument) is Sibling and argument.id not in ids:
                raise InvalidSpec(
                    f"child {child.id!r}: sibling({argument.id!r}) names no child; "
                    f"the ids are {', '.join(repr(each.id) for each in children)}"
                )
