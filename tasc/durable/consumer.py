"""Calls the jobs that the runner has claimed for one pool, and reports what became of them."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from supervisors import ActorSystem
from tasc import names, options
from tasc.durable import in_attempt
from tasc.durable.futures import Watcher, job_from
from tasc.durable.node_sql import LONG_ERROR
from tasc.durable.pace import Pace
from tasc.durable.rows import (
    HOOK_SLOT,
    Unreadable,
    read_args,
    read_job_id,
    read_options,
    read_progress,
    read_result,
    read_slots,
    unstorable_because,
    write_error,
    write_progress,
    write_result,
)
from tasc.errors import BadResult, InvalidSetting, StoreError, Stuck, TascError, UnknownJob
from tasc.execution.call import UNFINISHED, Aborted, Call
from tasc.execution.env import ExecutionEnv, forbid_blocking
from tasc.execution.executor import MAX_ABANDONED, MAX_ABANDONED_EACH, Executor
from tasc.jobs.attempt import Attempt, JobCall, JobOwner
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import (
    ENDS,
    ERROR,
    RESCHEDULE,
    RETRYING,
    SUCCESS,
    UNDONE,
    WAITING,
    JobStatus,
    Verdict,
    after_failure,
    leaves_doubt,
)
from tasc.jobs.settings import KEEP_SECONDS, MAX_LOST, JobSettings, PoolSpec, check_fit
from tasc.log import log
from tasc.store.connections import longer_pause
from tasc.store.database import Rows
from tasc.values.codec import to_text

KEPT_SETTINGS = 256
MAX_UNREADABLE_WAIT = 60.0
MIN_RESCHEDULE = 0.001
"""With no wait at all, a manual clock would never get past a job that always reschedules."""
NO_GROUP = -1
SHORT_MESSAGE, SHORT_TRACEBACK = 300, 1000
OPEN_TOO_LONG_SECONDS = 0.5
_OPEN = "it has returned, and the transaction in which it called finish() is still open"
_NOT_COMMITTED = "the transaction in which it called finish() was not committed"


class Consumer(JobOwner):
    """`held` and `ended` are written by the runner's thread alone."""

    def __init__(
        self,
        spec: PoolSpec,
        env: ExecutionEnv,
        watcher: Watcher,
        report: Callable[[Outcome | Effect], object],
        wake_runner: Callable[[], object],
    ) -> None:
        super().__init__(spec, Executor(env, spec.settings.size), key_prefix=spec.name)
        self.held: dict[str, Claim] = {}
        """The claims whose outcome the store does not have yet."""
        self._watcher, self._store, self.topic = watcher, watcher.store, watcher.store.topic
        self.ended = Counter[JobStatus]()
        self.is_paused = self._is_claiming = False
        self.is_cut_off = False
        """Once a stop has run out of time, whatever is claimed is given back."""
        self._tellings: set[Callable[[], object]] = set()
        settings, terms = spec.settings, self._store.terms(spec.name)
        keep = KEEP_SECONDS if settings.keep is None else settings.keep
        self.keep = max(keep, spec.plain_job.retention or 0)
        self.max_lost = MAX_LOST if settings.max_lost is None else settings.max_lost
        self._report, self._codec, self._handlers = report, terms.codec, terms.handlers
        hook = spec.plain_job.on_failure
        self.hook = hook and options.read_one("on_failure", hook, terms.handlers.enlist)
        """The name of the pool's `on_failure`."""
        self._settings_of = functools.lru_cache(KEPT_SETTINGS)(
            functools.partial(read_options, defaults=spec.plain_job, handlers=terms.handlers)
        )
        self._wake_runner = self.executor.on_lend = wake_runner
        self._functions: frozenset[str] = frozenset()
        self._has_new_functions = True
        self._found: set[str] = set()
        """Names of waiting jobs that turned out to mean one of its handlers."""
        self._sought_at: dict[str, float] = {}
        self._pace = Pace()
        # With no loss allowed, the store must know of each job that may have started.
        self._may_claim_ahead = self.max_lost > 0 and self._store.clock is None
        self._hung: set[str] = set()
        """The functions that it leaves to other nodes, since too many of its calls hang."""
        self._handlers.on_add(self._note_new_function)

    # Which jobs it can run

    def functions(self) -> frozenset[str]:
        """The names that it declares. It is the same object for as long as they are the same."""
        if self._hung or len(self.executor.abandoned) >= MAX_ABANDONED:
            self._update_hung()
        if self._has_new_functions:
            self._has_new_functions = False
            known = self._handlers.usual_spellings() | self._found
            self._functions = frozenset(known - self._hung)
            self._sought_at = dict.fromkeys(self._sought_at, -math.inf)
        return self._functions

    def _update_hung(self) -> None:
        calls: list[Any] = list(self.executor.abandoned)
        hung = {call.job.name for call in calls} if len(calls) >= MAX_ABANDONED else set()
        if hung != self._hung:
            self._hung, self._has_new_functions = hung, True

    def seek(self, name: str, job: str) -> None:
        """Find out if it can run this waiting job. That may import, so a worker does it."""
        if name in self._hung:
            return
        sought_at = self._sought_at.get(name)
        if sought_at is None or time.monotonic() > sought_at + MAX_UNREADABLE_WAIT:
            self._sought_at[name] = time.monotonic()
            self.env.system.workers.submit(lambda: self._seek(name, job, sought_at is None))

    def _seek(self, name: str, job: str, is_first_time: bool) -> None:
        try:
            self._handlers.find(name)
        except Exception as error:
            if is_first_time:
                self.log(logging.WARNING, "job_unreadable", job, name, error=str(error))
        else:
            self._found.add(name)
            self._note_new_function()

    def _note_new_function(self) -> None:
        self._has_new_functions = True
        self._wake_runner()

    # For the runner

    def jobs_ahead(self, have_run: int) -> int:
        """How many more it would claim than it has free workers, now that some more have run."""
        self._pace.note_ends(have_run, time.monotonic())
        return self._pace.jobs_ahead() if self._may_claim_ahead and not self.is_closed else 0

    def _is_too_late_for(self, claim: Claim) -> bool:
        """One that was claimed ahead starts soon or not at all: the store may be out of reach."""
        if claim.start_by is None:
            return False
        return self.is_closed or self.is_paused or time.monotonic() > claim.start_by

    def give_back_unstarted(self) -> list[Outcome]:
        """Those that were claimed ahead, if the jobs before them have turned out to be slow."""
        backlog: Any = self.executor.backlog
        given_back = []
        with contextlib.suppress(IndexError):  # A worker has taken the last one.
            if self._is_too_late_for(backlog[0].job):
                self._pace.start_afresh()
                while True:
                    claim = backlog.pop().job
                    claim.call = None
                    given_back.append(release_of(claim, has_begun=False, is_over=True))
        return given_back

    def begin_claiming(self, ending: int) -> int:
        """Its workers, less the jobs that it holds beside `ending`. `end_claiming` must follow."""
        self._is_claiming = True  # Before reading `is_closed`: a stop must wait for this claim.
        room = self.spec.settings.size + self.executor.slots.lent - len(self.held) + ending
        if self.is_closed:  # But an attempt that waits for another job could never end.
            waiting = 0 if self.is_cut_off else self.executor.slots.lent
            room = min(room, waiting - (len(self.held) - ending - waiting))
        return room

    def end_claiming(self) -> None:
        self._is_claiming = False
        self.check_idle()

    def waiting(self) -> list[tuple[str, int]]:
        """The claims whose attempts wait for another job, as rows."""
        slots = self.executor.slots
        claims = self.held.values() if slots.lent else ()
        return [(claim.id, claim.token) for claim in claims if slots.is_lent_by(claim.call)]

    def busy_with(self) -> list[str]:
        """The ids of the jobs whose calls run here, be they abandoned or not."""
        abandoned: list[Any] = list(self.executor.abandoned)
        return [*self.held, *(call.job.id for call in abandoned if not call.has_returned)]

    def runs_suspect(self) -> bool:
        """One that waits does not count, since it may be waiting for another suspect."""
        is_lent_by = self.executor.slots.is_lent_by
        return any(each.is_suspect and not is_lent_by(each.call) for each in self.held.values())

    def start(self, claim: Claim, results: dict[str, str | None]) -> None:
        if (deposed := self.held.get(claim.id)) is not None:
            self.cut_off(deposed)
        claim.owner, claim.results = self, results
        claim.attempts -= 1  # The store counts the attempt that is about to be made.
        self.held[claim.id] = claim
        if self.is_cut_off:
            self._report(release_of(claim, has_begun=False, is_over=True))
            return
        try:
            claim.settings = self._settings_of(claim.options)
        except ValueError as error:
            self._put_back(claim, Unreadable(str(error)))
        else:
            is_undo = claim.own_outcome is not None
            claim.call = call = Attempt(claim, not is_undo, is_undo)
            self.executor.submit(call)

    def forget(self, claim: Claim, status: JobStatus | None) -> None:
        """The store has its outcome, or with no status has taken the claim away."""
        if status in ENDS:  # First, so that a stop sees either the claim or its telling.
            self.note_end(claim.id, claim.name, status, claim.error)
        if self.held.get(claim.id) is claim:
            del self.held[claim.id]
        claim.call = None  # Else each job would be a cycle, and wait for the collector.

    def note_end(self, id: str, name: str, status: JobStatus, error: BaseException | None) -> None:
        """The store has the job's end. A handler may have asked to hear of that."""
        self.ended[status] += 1
        on_end = names.noted(self._handlers.get(name), "tasc_on_end")
        if on_end is not None:
            tell = functools.partial(on_end, id, error)
            self._tellings.add(tell)
            self.env.system.workers.submit(functools.partial(self._tell, id, tell))

    def _tell(self, id: str, tell: Callable[[], object], last_pause: float = 0.0) -> None:
        try:
            tell()
        except BaseException as error:
            if isinstance(error, StoreError) and not self.is_cut_off:  # It reads the ended job.
                self._try_later(functools.partial(self._tell, id, tell), last_pause)
                return
            log.error("job_callback_failed", pool=self.name, job=id, exc_info=error)
        self._tellings.remove(tell)
        self.check_idle()

    def _try_later(self, work: Callable[[float], None], last_pause: float) -> None:
        system, pause = ActorSystem.default(), longer_pause(last_pause)  # Its clock is real.
        system.timers.after(pause, system.workers.submit, functools.partial(work, pause))

    def keep_only(self, in_store: Mapping[str, int]) -> list[Outcome]:
        """Square `held` with the claims that the store has for it. Returns those to give back."""
        for claim in [each for each in self.held.values() if in_store.get(each.id) != each.token]:
            self.cut_off(claim)
            self.forget(claim, None)
        return [never_received(id, token) for id, token in in_store.items() if id not in self.held]

    # For a stop

    def is_idle(self) -> bool:
        return not self._is_claiming and not self.held and not self._tellings

    def cut_off(self, claim: Claim) -> None:
        """End its attempt as at a timeout."""
        claim.is_cut_off = True
        if claim.call is not None:
            self.executor.cancel(claim.call)

    # For the calls, on their workers

    def begin(self, call: Attempt) -> Any:
        claim: Claim = call.job
        if self._is_too_late_for(claim):
            claim.is_cut_off = True
            return None
        try:
            work = self._undo_of(claim) if call.is_undo else self._work_of(claim)
        except ValueError as error:
            raise Unreadable(str(error)) from None
        # Set before the check: a timeout either sees it, or is seen and the call is not made.
        call.has_begun = True
        if call.abandoned or claim.is_cut_off:
            call.has_begun = False
            return None
        return work

    def refuse(self, call: Attempt, refusal: Stuck) -> None:
        """A job is given back, unless it is its own calls that hang."""
        if self.executor.abandoned_by_subject[call.subject] >= MAX_ABANDONED_EACH:
            raise refusal
        call.has_begun, call.job.is_cut_off = False, True

    def on_outcome(self, call: Attempt, error: BaseException | None) -> None:
        claim: Claim = call.job
        if claim.is_finishing:
            self.env.system.workers.submit(functools.partial(self._await_fate, call, error))
        else:
            self._report_outcome(call, error)

    def _report_outcome(self, call: Attempt, error: BaseException | None) -> None:
        claim: Claim = call.job
        if error is None and call.has_begun and not call.abandoned:
            self._report(success_of(claim, self._result_of(call), self.keep))
        elif isinstance(error, Unreadable) and not call.has_begun:
            self._put_back(claim, error)
        elif error is not None and error is not UNFINISHED:
            self._fail(call, error)
        elif claim.is_cut_off:
            self._report(release_of(claim, call.has_begun, not call.abandoned))
        elif call.value:  # `reschedule_if` said yes.
            self._report(rescheduling_of(claim, claim.settings.first_wait))
        else:  # An async `reschedule_if` said no on the event loop, and the job needs a worker.
            claim.call = call = Attempt(claim, asks=False)
            self.executor.submit(call)

    def on_late_return(self, call: Attempt) -> None:
        claim: Claim = call.job
        if claim.may_need_undo:
            result = self._result_of(call) if call.has_begun and call.error is None else None
            doubt = call.has_begun and leaves_doubt(claim.settings, call.error)
            self._report(Effect(claim.id, claim.token, result, int(doubt)))
        self._wake_runner()  # The job may have been retried, and wait for this call.

    def _work_of(self, claim: Claim, function: Any = None) -> Any:
        function = function or self._handlers.find(claim.name)
        args, kwargs = read_args(self._codec, claim.args)
        check_fit(function, len(args), kwargs)  # Newer or older code may have queued it.
        for slot, ids in read_slots(claim.takes) if claim.takes else ():
            arguments: Any = kwargs if isinstance(slot, str) else args
            if slot is None:
                args = [self._failed_job(ids)]
            elif isinstance(ids, str):
                arguments[slot] = self._taken_result(claim, ids)
            else:
                arguments[slot] = [self._taken_result(claim, id) for id in ids]
        return function, args, kwargs

    def _taken_result(self, claim: Claim, id: str) -> Any:
        result = (claim.results or {}).get(id)
        if result is None:
            raise BadResult(f"it takes the result of job {id}, which has been purged")
        return read_result(self._codec, result)

    def _failed_job(self, id: object) -> Job[Any]:
        try:
            row = self._store.find(id)
        except StoreError as error:  # The hook is put back, and spends no attempt.
            raise ValueError(str(error)) from None
        if row is None:
            raise UnknownJob(f"it is the hook of job {id}, which has been purged")
        return job_from(self._watcher, row)

    def _undo_of(self, claim: Claim) -> Any:
        undo, undo_unknown = claim.settings.undo, claim.settings.undo_unknown
        result = claim.own_result
        if result and undo and not (undo_unknown and unstorable_because(result)):
            return undo, [read_result(self._codec, result)], {}
        if undo_unknown is None:
            raise ValueError("it is damaged (it has no undo)")
        return self._work_of(claim, undo_unknown)

    def _result_of(self, call: Attempt) -> str:
        if call.value is None or call.is_undo:
            return "null"
        result = write_result(self._codec, call.value)
        if (why := unstorable_because(result)) is not None:
            self.log(logging.ERROR, "job_result_not_stored", call.job.id, call.job.name, error=why)
        return result

    def _put_back(self, claim: Claim, error: Unreadable) -> None:
        self.log(logging.WARNING, "job_unreadable", claim.id, claim.name, error=str(error))
        self._report(putting_back(claim, error))

    def _fail(self, call: Attempt, error: BaseException) -> None:
        claim: Claim = call.job
        claim.error = error
        verdict = after_failure(claim.settings, error, call.number, call.is_undo)
        if verdict.status is RESCHEDULE:
            self._report(rescheduling_of(claim, verdict.delay))
        else:
            self.log(verdict.level, verdict.event, claim.id, claim.name, **verdict.fields)
            self._report(failure_of(call, error, verdict))

    # What a job asks through `tasc.current()`

    def progress_of(self, call: JobCall) -> Any:
        return read_progress(self._codec, call.job.progress)

    def save_progress(self, call: JobCall, value: object) -> None:
        claim: Claim = call.job
        forbid_blocking("save_progress()", "await tasc.current().asave_progress()")
        text = options.read_one("value", value, functools.partial(write_progress, self._codec))
        if call.abandoned:
            return
        if claim.is_finishing and self._fate_of(claim) == "open":
            raise TascError("save_progress() would wait for the transaction of finish(); end that")
        in_attempt.save_progress(self._store, id=claim.id, token=claim.token, progress=text)
        claim.progress = text

    def prepare_finish(self, call: JobCall, result: object) -> object:
        claim: Claim = call.job
        if self._store.url.file is not None:
            return super().prepare_finish(call, result)
        text = write_result(self._codec, result)
        if (why := unstorable_because(text)) is not None:
            raise InvalidSetting("result", ..., why)
        values = {"id": claim.id, "token": claim.token, "keep": _kept_for(claim, self.keep)}
        return in_attempt.prepare(self._store, result=text, **values)

    def check_leads_home(self, call: JobCall, address: object, identity: Rows) -> None:
        self._store.check_leads_home(address, identity, "return the result instead")

    def begin_finish(self, call: JobCall) -> None:
        # Set before the check: a timeout either sees it, or is seen and nothing is written.
        call.job.is_finishing = True
        if call.abandoned or call not in self.executor.running:
            raise Aborted(in_attempt.NO_LONGER_THE_JOBS)

    def _fate_of(self, claim: Claim) -> in_attempt.Fate:
        return in_attempt.fate_in(self._store.read(in_attempt.FATE, id=claim.id, token=claim.token))

    def _await_fate(self, call: Attempt, error: BaseException | None, pause: float = 0.0) -> None:
        """No report goes out while the transaction is open, since the turn would wait for it."""
        claim: Claim = call.job
        ask_again = functools.partial(self._await_fate, call, error)
        try:
            fate = self._fate_of(claim)
        except StoreError:
            if not self.is_cut_off:
                self._try_later(ask_again, pause)
                return
            fate = "lost"
        if fate == "open":
            if pause < OPEN_TOO_LONG_SECONDS <= longer_pause(pause):
                self.log(logging.WARNING, "job_finish_undecided", claim.id, claim.name, why=_OPEN)
            self._try_later(ask_again, pause)
        elif fate == "committed":
            if error is not None and error is not UNFINISHED:
                self.log(
                    logging.WARNING, "job_failed_after_finish", claim.id, claim.name, error=error
                )
            self._report(Outcome(claim, SUCCESS, row=()))
        elif error is None and not call.abandoned:
            self._fail(call, TascError(_NOT_COMMITTED))
        else:
            self._report_outcome(call, error)


# A job that this node has claimed, and what the store is told of its attempt


@dataclass(slots=True, eq=False)
class Claim:
    """The first fields are a row of `READ_CLAIMED`."""

    id: str
    token: int
    """The value of the column `claim` under which this attempt runs."""
    pool: str
    name: str
    attempts: int
    first_due: float
    is_suspect: int
    undo: int
    """As in the table, or `NO_GROUP`."""
    retention: float | None
    options: str | None
    args: str | None
    takes: str | None
    own_outcome: str | None
    """How the job itself ended. If it has, this claim is for its undo."""
    own_result: str | None
    partition: str | None
    progress: str | None
    on_failure: str | None
    owner: Any = None
    """Its `Consumer`."""
    settings: JobSettings = JobSettings()  # noqa: RUF009  # It is frozen.
    results: dict[str, str | None] | None = None
    """Of the jobs among its arguments."""
    call: Call | None = None
    error: BaseException | None = None
    start_by: float | None = None
    """On the monotonic clock, if it was claimed ahead."""
    is_cut_off: bool = False
    is_finishing: bool = False
    """True once the attempt has called `finish`."""

    @property
    def is_hook(self) -> bool:
        return self.takes is not None and self.takes.startswith(HOOK_SLOT)

    @property
    def hook(self) -> str | None:
        """The name of the function that hears of its failure."""
        return (self.owner.hook if self.on_failure is None else self.on_failure) or None

    @property
    def may_need_undo(self) -> bool:
        return self.undo > 0 and self.own_outcome is None


class Effect(NamedTuple):
    """What is known of an attempt that is over. It counts even if the attempt's claim is gone."""

    id: str
    claim: int
    result: str | None
    doubt: int


class Report(NamedTuple):
    """A row of `REPORT_OTHER`."""

    id: str
    claim: int
    status: JobStatus
    delay: float | None = 0.0
    """With none, it keeps its place among the waiting jobs."""
    refunded_attempts: int = 0
    error: str | None = None
    doubt: int = 0
    late_return_wait: float | None = None
    """Given if the attempt may still be running."""
    short_error: str | None = None
    hook: str | None = None


class Outcome(NamedTuple):
    claim: Claim | None
    status: JobStatus
    row: tuple[Any, ...]
    """It is empty if the job has stored its own success, by `finish`."""
    effect: Effect | None = None
    size: int = 0


def success_of(claim: Claim, result: str, keep: float) -> Outcome:
    if claim.own_outcome is not None:
        return _other(claim, UNDONE)
    kept = _kept_for(claim, keep)
    effect = Effect(claim.id, claim.token, result, 0) if claim.undo > 0 else None
    return Outcome(claim, SUCCESS, (claim.id, claim.token, result, kept), effect, len(result))


def _kept_for(claim: Claim, keep: float) -> float | None:
    """A member stays for as long as its group."""
    return max(keep, claim.retention or 0) if claim.undo == NO_GROUP else None


def failure_of(call: Attempt, error: BaseException, verdict: Verdict) -> Outcome:
    claim: Claim = call.job
    is_over, matters = not call.abandoned, call.has_begun and claim.may_need_undo
    return _other(
        claim,
        verdict.status,
        verdict.delay,
        error=write_error(error),
        doubt=matters and is_over and leaves_doubt(claim.settings, error),
        late_return_wait=claim.settings.late_return_timeout if matters and not is_over else None,
        is_over=is_over,
    )


def rescheduling_of(claim: Claim, delay: float) -> Outcome:
    return _other(claim, RESCHEDULE, max(delay, MIN_RESCHEDULE), is_refunded=True)


def putting_back(claim: Claim, error: Unreadable) -> Outcome:
    wait = min(2.0 ** min(claim.token // 2, 10), MAX_UNREADABLE_WAIT)  # A try adds 2 to the token.
    text = write_error(error.with_traceback(None))
    return _other(claim, RESCHEDULE, wait, is_refunded=True, error=text)


def release_of(claim: Claim, has_begun: bool, is_over: bool) -> Outcome:
    """The node is stopping or has lost the claim, which is no fault of the job's."""
    if not has_begun:
        return _other(claim, WAITING, delay=None, is_refunded=True, is_over=is_over)
    may_still_act = not is_over and claim.may_need_undo
    wait = claim.settings.late_return_timeout if may_still_act else None
    return _other(
        claim, RETRYING, is_refunded=True, doubt=True, late_return_wait=wait, is_over=is_over
    )


def never_received(id: str, token: int) -> Outcome:
    """For a claim that was committed, though the answer did not reach this node."""
    return Outcome(None, RETRYING, Report(id, token, RETRYING, refunded_attempts=1))


def _other(
    claim: Claim,
    status: JobStatus,
    delay: float | None = 0.0,
    *,
    is_refunded: bool = False,
    error: str | None = None,
    doubt: bool = False,
    late_return_wait: float | None = None,
    is_over: bool = True,
) -> Outcome:
    id, token = claim.id, claim.token
    refund, short = int(is_refunded), _shortened(error)
    hook = claim.hook if status is ERROR else None
    row = Report(id, token, status, delay, refund, error, int(doubt), late_return_wait, short, hook)
    effect = Effect(id, token, None, int(doubt)) if is_over and claim.may_need_undo else None
    return Outcome(claim, status, row, effect, len(error or ""))


def _shortened(error: str | None) -> str | None:
    """What each of a job's dependants gets in place of a long stored error."""
    if error is None or len(error) <= LONG_ERROR:
        return None
    name, message, traceback = json.loads(error)
    if len(message) > SHORT_MESSAGE:
        message = message[:SHORT_MESSAGE] + "…"
    return to_text([name, message, "…" + traceback[-SHORT_TRACEBACK:]])


def results_needed(claims: Iterable[Claim]) -> list[list[str]]:
    """The ids of the jobs whose results these take as arguments, as rows."""
    needed = set[str]()
    for claim in claims:
        if claim.takes is not None:
            with contextlib.suppress(ValueError):  # Its attempt will find it unreadable.
                for _, ids in read_slots(claim.takes):
                    named = [ids] if isinstance(ids, str) else ids
                    needed.update(filter(None, map(read_job_id, named)))
    return [[id] for id in needed]
