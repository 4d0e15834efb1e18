"""OpenTelemetry spans for runs and jobs. It needs the `otel` extra."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

from supervisors.lowlevel import formattable, one_line, safe_repr, summary
from tasc.errors import TimedOut
from tasc.execution import process
from tasc.execution.call import Call, CallInfo, running_call
from tasc.execution.env import surround_all, tracing
from tasc.jobs.lifecycle import Reschedule
from tasc.options import format_duration, missing_extra

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"tasc.otel: {missing_extra('otel', 'opentelemetry-api')}") from error

__all__ = ["instrument"]

_TRACED_PHASES = ("run", "on_receive", "job", "undo")
_ATTRIBUTES = {"job": "tasc.job_id", "task_id": "tasc.task_id"}


def instrument(tracer_provider: trace.TracerProvider | None = None) -> None:
    """Give each run and attempt in this process a span. A job's continues the trace that queued it.

    A worker process uses its own global provider, so set that up in the runtime's `setup`.
    """
    tracer = trace.get_tracer("tasc", None, tracer_provider)
    surround_all([functools.partial(_span, tracer)])
    process.death_watchers["tracing"] = functools.partial(_report_death, tracer)
    tracing.read_headers = _headers
    process.preparations["tracing"] = instrument


def _headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


@contextlib.contextmanager
def _span(tracer: trace.Tracer, _current: object) -> Iterator[None]:
    call = running_call.get()
    info = call.info()
    if info.phase not in _TRACED_PHASES:
        yield
        return
    token = context.attach(propagate.extract(info.trace or {}))
    span = _CallSpan(_start_span(tracer, info), call)
    call.watch(span.end_if_timed_out)  # A thread that hangs would never report it.
    try:
        with trace.use_span(span.span, record_exception=False, set_status_on_exception=False):
            yield
    except BaseException as error:
        is_failure = isinstance(error, Exception) and not isinstance(error, Reschedule)
        span.end(error if is_failure else None)
        raise
    else:
        span.end(None)
    finally:
        call.unwatch(span.end_if_timed_out)
        context.detach(token)


def _report_death(tracer: trace.Tracer, call: Call, death: BaseException) -> None:
    """The span that the worker began has died with it, so this one takes its place."""
    info = call.info()
    if info.phase not in _TRACED_PHASES:
        return
    now = call.executor.env.system.clock.monotonic()
    began = time.time_ns() - round((now - (call.started or now)) * 1e9)
    token = context.attach(propagate.extract(info.trace or {}))
    try:
        was_cancelled = call.abandoned  # A timeout is still reported as one.
        _CallSpan(_start_span(tracer, info, began), call).end(None if was_cancelled else death)
    finally:
        context.detach(token)


def _start_span(tracer: trace.Tracer, info: CallInfo, start_time: int | None = None) -> trace.Span:
    attributes: dict[str, str | int] = {
        _ATTRIBUTES.get(key, f"tasc.{key}"): _as_text(each) for key, each in info.log_fields.items()
    }
    attributes |= {"tasc.attempt": info.attempt, "tasc.key": info.key, "tasc.node": info.node}
    attributes["tasc.due"] = info.due.isoformat()
    kind = trace.SpanKind.INTERNAL if info.phase == "run" else trace.SpanKind.CONSUMER
    name = f"{info.phase} {info.name}"
    return tracer.start_span(name, None, kind, attributes, start_time=start_time)


class _CallSpan:
    """It ends once: as its call returns, or at the timeout, which comes on another thread."""

    def __init__(self, span: trace.Span, call: Call) -> None:
        self.span, self._call = span, call
        self._first_to_end = threading.Lock()

    def end_if_timed_out(self) -> None:
        if self._has_timed_out():
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        if not self._first_to_end.acquire(blocking=False):
            return
        if self._has_timed_out():
            error = TimedOut(f"it ran past its timeout of {format_duration(self._call.timeout)}")
        if error is not None:
            self.span.record_exception(formattable(error))
            self.span.set_status(trace.Status(trace.StatusCode.ERROR, summary(error)))
        self.span.end()

    def _has_timed_out(self) -> bool:
        was_cancelled = self._call.executor.abandoned.get(self._call)
        return was_cancelled is False


def _as_text(value: object) -> str:
    return one_line(value) if isinstance(value, str) else safe_repr(value)
