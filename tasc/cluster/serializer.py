"""A task's progress, to and from its stored form. The caller holds the task's lock."""

import contextlib
import math
from collections.abc import Hashable
from functools import partial
from typing import Any

from tasc.cluster.claim import Claim, TaskCopy
from tasc.cluster.edits import MAX_CLOCK_SKEW
from tasc.cluster.peers import Peers
from tasc.cluster.records import LetterChange, NewRun, Progress, Roster, Row, in_ms, to_raw
from tasc.cluster.store import error_of_row, status_of_row, unreadable
from tasc.errors import BadResult, InvalidSetting, shortened
from tasc.store.mail import purge_time
from tasc.tasks.backend import CommitKind
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.mail import ONCE_SECONDS, Letter
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import MAX_ERROR, RunRecord
from tasc.tasks.task import NO_BACKOFF, Retry, Snapshot, Task
from tasc.values.classes import classes_in
from tasc.values.codec import Codec, to_text
from tasc.values.showing import key_part, shown_part

REPLY_SECONDS = 600.0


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
            *(
                (False, 0)
                if before is None or kind == "ran"
                else (before.is_failing, before.streak)
            ),
        )

    def pack_run(self, claim: Claim, run: RunRecord, keep: int) -> NewRun:
        if run.error is not None:
            name, text, traceback = claim.pack_error(run.error)
            run = run._replace(error=shortened(traceback or f"{name}: {text}", MAX_ERROR))
        body = to_text((claim.packed_id, *run))
        return NewRun(claim.key, run.error is not None, keep, body)

    def pack_letter(self, claim: Claim, letter: Letter) -> int | LetterChange:
        """Raises `BadResult`."""
        if letter.outcome == "handled":
            if letter.kept_for is None:
                return letter.id
            is_asked = letter.kept_for == "ask"
            reply = to_text(self._pack("reply", letter.reply)) if is_asked else ""
            until = self._clock.time() + (REPLY_SECONDS if is_asked else ONCE_SECONDS)
            return LetterChange(letter.id, "done", due=purge_time(until), reply=reply)
        if letter.outcome == "trying":
            return LetterChange(letter.id, None, letter.tries, letter.lost + 1)
        assert letter.error is not None
        change = LetterChange(letter.id, None, letter.tries, letter.lost)
        if letter.outcome == "failed":
            return change
        error = to_text(claim.pack_error(letter.error))
        return change._replace(box="dead", died=in_ms(self._clock.time()), error=error)

    def backoff_end_of(self, task: Task) -> float | None:
        left = task.backoff_ends - self._clock.monotonic()
        return self._clock.time() + left if left > 0 else None

    def restore_backoff(self, task: Task, progress: Progress) -> None:
        task.backoff_ends = NO_BACKOFF
        if progress.backoff_ends is not None:
            longest = self._scheduler.settings.restart_backoff().max_seconds
            left = min(progress.backoff_ends - self._clock.time(), longest)
            task.backoff_ends = self._clock.monotonic() + left

    def follow(self, task: Task, roster: Roster) -> bool:
        """Take the pause and the schedule. Says whether either is new. Raises `ValueError`."""
        state = task.state
        before = state.paused, state.wanted
        rule, since = self._rules.of(roster.schedule), roster.rescheduled_at
        if rule is not state.wanted or since > state.wanted_since:
            interim = tuple((self._rules.of(own), at) for own, at in roster.interim)
            state.want(rule, since, (rule or self._rules.default).terms.interval, interim)
        state.paused = roster.paused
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

    def bare_copy(self, key: str, packed_id: Any) -> TaskCopy:
        """A copy that has only its id, or is unreadable for want of one."""
        try:
            task_id = self.codec.unpack(packed_id)
            hash(task_id)
            if task_id is None and not key.endswith("\tnull"):
                raise ValueError("its id is missing")
        except (ValueError, TypeError) as error:
            copy = TaskCopy(self._scheduler, shown_part(key.partition("\t")[2]), key)
            copy.status = "unreadable"
            copy.stats.note_error(unreadable(error))
            return copy
        return TaskCopy(self._scheduler, task_id, key)

    def copy_of(self, row: Row, peers: Peers) -> TaskCopy:
        copy = self.bare_copy(row.key, row.roster and row.roster.id)
        copy.nodes = peers.names_of(row.holders)
        copy.is_failing = row.progress is not None and row.progress.is_failing
        error = error_of_row(row) or copy.stats.last_error
        if copy.status != "unreadable":
            copy.status = status_of_row(row, peers)
        try:
            if row.roster is not None:
                self.follow(copy, row.roster)
                self.unpack(copy, row.progress)
            if row.progress is None and row.packed_args is not None:
                with contextlib.suppress(ValueError):  # The node that starts it will say so.
                    copy.state.args = self.codec.unpack(row.packed_args)
        except (ValueError, TypeError) as cause:
            copy.status, error = "unreadable", unreadable(cause)
        if error is not None:
            copy.stats.note_error(error)
        if copy.status == "evicted":
            # The node that evicted it has the exception itself, and the counts.
            copy.stats = self._scheduler.table.evicted.get(copy.id, copy).stats
            copy.end_reason = copy.stats.last_error
        return copy

    def _pack(self, name: str, value: object, before: Progress | None = None) -> Any:
        try:
            if before is None:
                return self.codec.pack(value)
            return self.codec.pack_state(value, before.read_state)
        except (ValueError, RuntimeError) as error:  # The latter if a thread changes it meanwhile.
            raise BadResult(f"the {name} cannot be stored: {error}") from None
