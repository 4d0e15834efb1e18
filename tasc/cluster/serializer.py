"""A task's progress, to and from its stored form. The caller holds the task's lock."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

from tasc.cluster.claim import Claim, TaskCopy
from tasc.cluster.describing import unreadable
from tasc.cluster.mirror import StoredTask
from tasc.cluster.records import Membership, Progress, to_raw
from tasc.errors import BadResult, InvalidSetting, shortened
from tasc.store.task_log import NewRun
from tasc.tasks.backend import CommitKind
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import MAX_ERROR, RunRecord
from tasc.tasks.task import NO_BACKOFF, Retry, Snapshot, Task
from tasc.values.classes import classes_in
from tasc.values.codec import Codec, to_text
from tasc.values.showing import key_part, shown_part

MAX_CLOCK_SKEW = 60.0
"""Two hosts' clocks may differ by this much. More is taken for a clock that was set back."""


class TaskSerializer:
    def __init__(self, scheduler: Scheduler) -> None:
        settings = scheduler.settings
        self.name = key_part(scheduler.name)
        annotated = partial(classes_in, scheduler.spec.behaviour)
        self.codec = Codec(settings.types or (), more=annotated, carries=True)
        self._scheduler, self._rules = scheduler, scheduler.rules
        self._clock = scheduler.execution.system.clock

    def key_of(self, task_id: Hashable) -> str:
        try:
            return f"{self.name}\t{key_part(self.codec.identify(task_id))}"
        except ValueError as error:
            raise InvalidSetting("task_id", task_id, str(error)) from None

    def pack_args(self, args: object) -> Any:
        try:
            return self.codec.pack_args(args)
        except ValueError as error:
            raise InvalidSetting("args", ..., str(error)) from None

    def pack(self, task: Task, before: Progress | None, kind: CommitKind) -> Progress | None:
        """Raises `BadResult`."""
        state = task.state
        if state.due is None:
            return None
        if before is None:
            args, value, message = self._pack("args", state.args), to_raw(None), None
        else:
            args, value, message = before.args, before.state, before.message
        if kind != "moved":
            # A join can be answered during a run, which may be changing the value in place.
            if kind != "joined" or task.actor is None or task.actor.run_status is None:
                value = to_raw(self._pack("state", state.value, before))
            if before is not None and kind == "joined":
                args = self._pack("args", state.args)
            if before is not None and state.seq != before.seq:
                message = self._pack("message", state.message)
        rule, now = state.rule or self._rules.default, self._clock.time()
        due = None if state.due == math.inf else rule.schedule.to_wall(state.due)
        as_of = state.planned_after if state.interval is None else now
        return Progress(
            *(state.epoch, rule.text, due, state.interval, args, value),
            *(state.number, state.seq, message, state.detached, state.retry, rule.own),
            *(None if as_of == -math.inf else as_of, state.owed, state.started, state.lost),
            state.succeeded_at,
            None if task.backoff_ends is NO_BACKOFF else self.backoff_end_of(task),
            before is not None and before.is_failing and kind != "ran",
        )

    def pack_run(self, claim: Claim, run: RunRecord, keep: int) -> NewRun:
        if run.error is not None:
            name, text, traceback = claim.pack_error(run.error)
            run = run._replace(error=shortened(traceback or f"{name}: {text}", MAX_ERROR))
        body = to_text((self.codec.pack(claim.task.id), *run))
        return NewRun(claim.key, run.error is not None, keep, body)

    def backoff_end_of(self, task: Task) -> float | None:
        left = task.backoff_ends - self._clock.monotonic()
        return self._clock.time() + left if left > 0 else None

    def restore_backoff(self, task: Task, progress: Progress) -> None:
        task.backoff_ends = NO_BACKOFF
        if progress.backoff_ends is not None:
            longest = self._scheduler.settings.restart_backoff().max_seconds
            left = min(progress.backoff_ends - self._clock.time(), longest)
            task.backoff_ends = self._clock.monotonic() + left

    def follow(self, task: Task, membership: Membership | None) -> bool:
        """Take the pause and the schedule. Says whether either is new. Raises `ValueError`."""
        state = task.state
        before = state.paused, state.wanted
        if membership is not None:
            rule, since = self._rules.of(membership.schedule), membership.rescheduled_at
            if rule is not state.wanted or since > state.wanted_since:
                interim = tuple((self._rules.of(own), at) for own, at in membership.interim)
                state.want(rule, since, (rule or self._rules.default).terms.interval, interim)
            state.paused = membership.paused
        return before != (state.paused, state.wanted)

    def unpack(self, task: Task, progress: Progress | None) -> None:
        """Raises `ValueError`, having changed nothing."""
        state, unpack = task.state, self.codec.unpack
        if progress is None:
            if state.due is not None:
                epoch, rule = self._scheduler.table.new_state().epoch, state.wanted
                interval = (rule or self._rules.default).terms.interval
                state.load(
                    Snapshot(epoch, interval, state.args, detached=state.detached, rule=rule)
                )
            return
        rule = self._rules.of(progress.own, progress.schedule)
        schedule, due = (rule or self._rules.default).schedule, math.inf
        if progress.due is not None:
            due = schedule.from_wall(progress.due - self.step_back_since(progress))
        is_planned = progress.interval is None and progress.as_of is not None
        snapshot = Snapshot(
            *(progress.epoch, progress.interval, unpack(progress.args)),
            unpack(progress.read_state()),
            *(due, None if progress.retry is None else Retry(*progress.retry)),
            *(progress.number, progress.seq, self.message_of(progress)),
            detached=progress.detached,
            rule=rule,
            planned_after=(progress.as_of or 0.0) if is_planned else -math.inf,
            owed=progress.owed,
            started=progress.started,
            lost=progress.lost,
            succeeded_at=progress.succeeded_at,
        )
        state.load(snapshot)

    def step_back_since(self, progress: Progress) -> float:
        """How far the clock has been set back since an interval was stored, if that is far."""
        if progress.interval is None or progress.as_of is None:
            return 0.0
        ahead = progress.as_of - self._clock.time()
        return ahead if ahead > MAX_CLOCK_SKEW else 0.0

    def message_of(self, progress: Progress) -> Any:
        return self.codec.unpack(progress.message) if progress.seq else NOTHING

    def snapshot(
        self,
        stored: StoredTask,
        membership: Membership | None = None,
        progress: Progress | None = None,
    ) -> TaskCopy:
        membership = membership or stored.membership
        problem: object = stored.damage or (None if membership else "its list of nodes is missing")
        task_id = shown_part(stored.key.partition("\t")[2])
        try:
            if membership is not None:
                hash(unpacked := self.codec.unpack(membership.id))
                task_id = unpacked
        except (ValueError, TypeError) as error:
            problem = error
        task = TaskCopy(self._scheduler, task_id, self._scheduler.table.new_state(), stored.key)
        task.state.paused = membership is not None and membership.paused
        try:
            if problem is None:
                self.follow(task, membership)
                self.unpack(task, progress or stored.progress)
        except (ValueError, TypeError) as error:
            problem = error
        if problem is not None:
            task.stats.note_error(unreadable(problem))
        return task

    def _pack(self, name: str, value: object, before: Progress | None = None) -> Any:
        try:
            if before is None:
                return self.codec.pack(value)
            return self.codec.pack_state(value, before.read_state)
        except (ValueError, RuntimeError) as error:  # The latter if a thread changes it meanwhile.
            raise BadResult(f"the {name} cannot be stored: {error}") from None
