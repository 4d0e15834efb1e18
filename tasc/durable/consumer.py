"""Calls the jobs that the runner has claimed for one pool, and reports what became of them."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from supervisors.lowlevel import Throttle, Waiters, block, wake_all
from tasc.durable import outcomes, values
from tasc.durable.ids import read_id
from tasc.durable.outcomes import Claim, Effect, Outcome, Unreadable
from tasc.durable.store import JobStore
from tasc.errors import BadResult
from tasc.execution.call import UNFINISHED
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.jobs.attempt import Attempt
from tasc.jobs.handlers import check_fit
from tasc.jobs.lifecycle import ENDS, ERROR, RETRYING, UNDO_FAILED, JobStatus
from tasc.jobs.next_attempt import leaves_doubt
from tasc.jobs.settings import KEEP_SECONDS, MAX_LOST, PoolSpec
from tasc.log import log
from tasc.settings import names

KEPT_SETTINGS = 256


class Consumer:
    """`held` and `ended` are written by the runner's thread alone."""

    def __init__(
        self,
        spec: PoolSpec,
        env: ExecutionEnv,
        store: JobStore,
        report: Callable[[Outcome | Effect], object],
    ) -> None:
        self.spec, self.name, self.key_prefix = spec, spec.name, spec.name
        self.executor = Executor(env, spec.settings.size)
        self.processes = spec.settings.new_processes()
        self.throttle = Throttle(log, env.system.timers, pool=spec.name)
        self.held: dict[str, Claim] = {}
        """The claims whose outcome the store does not have yet."""
        self.ended = Counter[JobStatus]()
        self.is_closed = self.is_paused = self._is_claiming = self._is_cut_off = False
        self.idlers: Waiters = []
        self._tellings: set[Callable[[], object]] = set()
        settings, terms = spec.settings, store.terms(spec.name)
        keep = KEEP_SECONDS if settings.keep is None else settings.keep
        self.keep = max(keep, spec.plain_job.retention or 0)
        self.max_lost = MAX_LOST if settings.max_lost is None else settings.max_lost
        self._report, self._codec, self._handlers = report, terms.codec, terms.handlers
        self._settings_of = functools.lru_cache(KEPT_SETTINGS)(
            functools.partial(values.read_options, defaults=spec.plain_job, handlers=terms.handlers)
        )

    def log(self, level: int, event: str, id: str, name: str, **fields: object) -> None:
        self.throttle.emit(level, event, job=id, function=name, **fields)

    def resize(self, spec: PoolSpec) -> None:
        self.spec = spec
        self.executor.resize(spec.settings.size)

    # For the runner

    def begin_claiming(self, ending: int) -> int:
        """How many jobs it can take once `ending` are reported. `end_claiming` must follow."""
        self._is_claiming = True  # Before reading `is_closed`: a stop must wait for this claim.
        room = self.spec.settings.size + self.executor.slots.lent - len(self.held) + ending
        if self.is_closed:  # But an attempt that waits for another job could never end.
            waiting = 0 if self._is_cut_off else self.executor.slots.lent
            room = min(room, waiting - (len(self.held) - ending - waiting))
        return max(room, 0)

    def end_claiming(self) -> None:
        self._is_claiming = False
        self._wake_idlers()

    def _wake_idlers(self) -> None:
        if self.idlers and self.is_idle():
            wake_all(self.idlers)

    def start(self, claim: Claim, results: dict[str, str | None]) -> None:
        if (deposed := self.held.get(claim.id)) is not None:
            self.cut_off(deposed)
        claim.begin(self, results)
        self.held[claim.id] = claim
        if self._is_cut_off:
            self._report(outcomes.released(claim, has_begun=False, is_over=True))
            return
        try:
            claim.use(self._settings_of(claim.options))
        except ValueError as error:
            self._put_back(claim, Unreadable(str(error)))
        else:
            is_undo = claim.own_outcome is not None
            self.executor.submit(claim.make(Attempt(claim, not is_undo, is_undo)))

    def forget(self, claim: Claim, status: JobStatus | None) -> None:
        """The store has its outcome, or with no status has taken the claim away."""
        if status in ENDS:  # First, so that a stop sees either the claim or its telling.
            self.note_end(claim.id, claim.name, status, claim.error)
        if self.held.get(claim.id) is claim:
            del self.held[claim.id]

    def note_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def note_end(self, id: str, name: str, status: JobStatus, error: BaseException | None) -> None:
        """The store has the job's end. A handler may have asked to hear of that."""
        self.ended[status] += 1
        on_end = names.noted(self._handlers.get(name), "tasc_on_end")
        if on_end is not None:
            tell = functools.partial(on_end, id, error)
            self._tellings.add(tell)
            self.executor.env.system.workers.submit(functools.partial(self._tell, tell))

    def _tell(self, tell: Callable[[], object]) -> None:
        try:
            tell()
        except Exception as error:
            log.error("job_callback_failed", pool=self.name, exc_info=error)
        finally:
            self._tellings.remove(tell)
            self._wake_idlers()

    def keep_only(self, in_store: Mapping[str, int]) -> list[Outcome]:
        """Square `held` with the claims that the store has for it. Returns those to give back."""
        for claim in [each for each in self.held.values() if in_store.get(each.id) != each.token]:
            self.cut_off(claim)
            self.forget(claim, None)
        extra = ((id, token) for id, token in in_store.items() if id not in self.held)
        return [outcomes.never_received(*each) for each in extra]

    # For a stop

    def close(self) -> None:
        self.is_closed = True

    def start_no_more(self) -> None:
        self._is_cut_off = True

    def is_idle(self) -> bool:
        return not self._is_claiming and not self.held and not self._tellings

    def wait_until_idle(self, seconds: float) -> bool:
        return block(self.idlers, self.is_idle, seconds)

    def cut_off(self, claim: Claim) -> None:
        """End its attempt as at a timeout."""
        claim.cut_off()
        if claim.call is not None:
            self.executor.cancel(claim.call)

    # For the calls, on their workers

    def begin(self, call: Attempt) -> Any:
        claim: Claim = call.job
        try:
            work = self._undo_of(claim) if call.is_undo else self._work_of(claim)
        except ValueError as error:
            raise Unreadable(str(error)) from None
        # Set before the check: a timeout either sees it, or is seen and the call is not made.
        call.begin()
        if call.abandoned or claim.is_cut_off:
            call.begin(False)
            return None
        return work

    def on_outcome(self, call: Attempt, error: BaseException | None) -> None:
        claim: Claim = call.job
        if error is None and call.has_begun and not call.abandoned:
            self._report(outcomes.succeeded(claim, self._result_of(call), self.keep))
        elif isinstance(error, Unreadable) and not call.has_begun:
            self._put_back(claim, error)
        elif error is not None and error is not UNFINISHED:
            self._fail(call, error)
        elif claim.is_cut_off:
            self._report(outcomes.released(claim, call.has_begun, not call.abandoned))
        elif call.value:  # `reschedule_if` said yes.
            self._report(outcomes.rescheduled(claim, claim.settings.first_wait))
        else:  # An async `reschedule_if` said no on the event loop, and the job needs a worker.
            self.executor.submit(claim.make(Attempt(claim, asks=False)))

    def on_late_return(self, call: Attempt) -> None:
        if (claim := call.job).may_need_undo:
            result = self._result_of(call) if call.has_begun and call.error is None else None
            doubt = call.has_begun and leaves_doubt(claim.settings, call.error)
            self._report(Effect(claim.id, claim.token, result, int(doubt)))

    def _work_of(self, claim: Claim, function: Any = None) -> Any:
        function = function or self._handlers.find(claim.name)
        args, kwargs = values.read_args(self._codec, claim.args)
        check_fit(function, len(args), kwargs)  # Newer or older code may have queued it.
        for slot, id in values.read_slots(claim.takes) if claim.takes else ():
            if (result := (claim.results or {}).get(id)) is None:
                raise BadResult(f"it takes the result of job {id}, which has been purged")
            arguments: Any = kwargs if isinstance(slot, str) else args
            arguments[slot] = values.read_result(self._codec, result)
        return function, args, kwargs

    def _undo_of(self, claim: Claim) -> Any:
        undo, undo_unknown = claim.settings.undo, claim.settings.undo_unknown
        result = claim.own_result
        if result and undo and not (undo_unknown and values.unstorable_because(result)):
            return undo, [values.read_result(self._codec, result)], {}
        if undo_unknown is None:
            raise ValueError("it is damaged (it has no undo)")
        return self._work_of(claim, undo_unknown)

    def _result_of(self, call: Attempt) -> str:
        if call.value is None or call.is_undo:
            return "null"
        result = values.write_result(self._codec, call.value)
        if (why := values.unstorable_because(result)) is not None:
            self.log(logging.ERROR, "job_result_not_stored", call.job.id, call.job.name, error=why)
        return result

    def _put_back(self, claim: Claim, error: Unreadable) -> None:
        self.log(logging.WARNING, "job_unreadable", claim.id, claim.name, error=str(error))
        self._report(outcomes.unreadable(claim, error))

    def _fail(self, call: Attempt, error: BaseException) -> None:
        claim: Claim = call.job
        claim.error = error
        outcome = outcomes.failed(claim, error, call.has_begun, call.abandoned)
        if outcome.status is RETRYING:
            event = "undo_attempt_failed" if call.is_undo else "job_attempt_failed"
            self.log(logging.WARNING, event, claim.id, claim.name, attempt=call.number, error=error)
        elif outcome.status in (ERROR, UNDO_FAILED):
            fields = {"attempts": call.number, "error": error, "exc_info": error}
            event = "undo_failed" if call.is_undo else "job_failed"
            self.log(logging.ERROR, event, claim.id, claim.name, **fields)
        self._report(outcome)


def results_needed(claims: Iterable[Claim]) -> list[list[str]]:
    """The ids of the jobs whose results these take as arguments, as rows."""
    needed = set[str]()
    for claim in claims:
        if claim.takes is not None:
            with contextlib.suppress(ValueError):  # Its attempt will find it unreadable.
                needed.update(
                    filter(None, (read_id(id) for _, id in values.read_slots(claim.takes)))
                )
    return [[id] for id in needed]
