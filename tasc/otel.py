"""OpenTelemetry spans for runs and jobs. It needs the `otel` extra."""

import contextlib
import functools
from collections.abc import Iterator

from supervisors.lowlevel import one_line, safe_repr
from tasc.execution import hooks, process
from tasc.execution.call import running_call
from tasc.execution.env import surround_all
from tasc.jobs.next_attempt import Reschedule
from tasc.settings.options import missing_extra

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"tasc.otel: {missing_extra('otel', 'opentelemetry-api')}") from error

__all__ = ["instrument"]

_ATTRIBUTES = {"job": "tasc.job_id", "task_id": "tasc.task_id"}


def instrument(tracer_provider: trace.TracerProvider | None = None) -> None:
    """Give each run and attempt in this process a span. A job's continues the trace that queued it.

    A worker process uses its own global provider, so set that up in the runtime's `setup`.
    """
    surround_all([functools.partial(_span, trace.get_tracer("tasc", None, tracer_provider))])
    hooks.carry_traces(_headers)
    process.preparations["tracing"] = instrument


def _headers() -> dict[str, str]:
    propagate.inject(headers := dict[str, str]())
    return headers


@contextlib.contextmanager
def _span(tracer: trace.Tracer, _current: object) -> Iterator[None]:
    info = running_call.get().info()
    if info.phase not in ("run", "job", "undo"):
        yield
        return
    attributes: dict[str, str | int] = {
        _ATTRIBUTES.get(key, f"tasc.{key}"): _as_text(each) for key, each in info.log_fields.items()
    }
    attributes |= {"tasc.attempt": info.attempt, "tasc.key": info.key, "tasc.node": info.node}
    attributes["tasc.due"] = info.due.isoformat()
    kind = trace.SpanKind.INTERNAL if info.phase == "run" else trace.SpanKind.CONSUMER
    token, put_off = context.attach(propagate.extract(info.trace or {})), None
    try:
        with tracer.start_as_current_span(f"{info.phase} {info.name}", None, kind, attributes):
            try:
                yield
            except Reschedule as request:  # It is no error.
                put_off = request
    finally:
        context.detach(token)
    if put_off is not None:
        raise put_off


def _as_text(value: object) -> str:
    return one_line(value) if isinstance(value, str) else safe_repr(value)
