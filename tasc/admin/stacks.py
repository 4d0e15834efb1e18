"""The `stack` command: where a call is at this moment."""

import sys
import traceback
from collections.abc import Iterator
from types import CoroutineType, FrameType
from typing import Any

from supervisors.lowlevel import lifetime_of
from tasc.admin.sources import Target, above_tasks, resolve
from tasc.admin.words import Reply
from tasc.engine.engine import Engine
from tasc.execution.call import Call

MAX_CALLS = 20
_OURS = ("tasc.", "supervisors.", "threading", "asyncio.")


def stack(engine: Engine, path: str) -> Reply:
    target, now = resolve(engine, path), engine.env.system.clock.monotonic()
    within = [target] if target.task else list(filter(target.contains, above_tasks(engine)))
    calls = sorted(((call, each) for each in within for call in _calls(each)), key=_start_of)
    rows = [
        {
            "path": each.path,
            "call": str(call),
            "abandoned": call.abandoned,
            "seconds": round(now - _start_of((call, each)), 3),
            "stack": _describe(call.place),
        }
        for call, each in calls[:MAX_CALLS]
    ]
    if target.ref is not None and (thread := getattr(lifetime_of(target.ref), "thread", None)):
        row = {"path": target.path, "call": "a handler", "abandoned": False, "seconds": None}
        rows.append(row | {"stack": _describe(thread)})
    return {"path": target.path, "calls": rows, "total": max(len(calls), len(rows))}


def _calls(target: Target) -> list[Call]:
    owner = target.scheduler if target.pool is None else target.pool
    if owner is None:
        return []
    calls: list[Any] = [*owner.executor.abandoned.copy(), *owner.executor.running.copy()]
    # By id, since an abandoned call may belong to an earlier life of the task.
    return [call for call in calls if target.task is None or call.task.id == target.task.id]


def _start_of(pair: tuple[Call, Target]) -> float:
    return pair[0].started or 0.0


def _describe(place: object) -> str:
    if hasattr(place, "get_coro"):
        place = place.get_coro()
    if isinstance(place, CoroutineType):
        frames = list(_awaiting(place))
        if frames and place.cr_running:  # It blocks the loop, and only that stack shows where.
            first, stacks = frames[0], map(_frames_of, sys._current_frames().values())
            frames = next((each[each.index(first) :] for each in stacks if first in each), frames)
    elif isinstance(place, int):
        frames = _frames_of(sys._current_frames().get(place))
    else:
        return "" if place is None else f"  It runs in {place}, whose stack is out of sight.\n"
    while frames and frames[0].f_globals.get("__name__", "").startswith(_OURS):
        del frames[0]
    return "".join(traceback.StackSummary.extract((f, f.f_lineno) for f in frames[-100:]).format())


def _frames_of(top: FrameType | None) -> list[FrameType]:
    return [] if top is None else [frame for frame, _ in traceback.walk_stack(top)][::-1]


def _awaiting(awaited: Any) -> Iterator[FrameType]:
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        yield frame
        awaited = awaited.cr_await
