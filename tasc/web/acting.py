"""What a button asks for, as a command of the REPL's."""

import json
import shlex
from collections.abc import Mapping
from typing import Literal

import msgspec

from supervisors.lowlevel import safe_repr
from tasc.admin import pools
from tasc.admin.commands import AdminRequest, perform
from tasc.admin.replies import Reply
from tasc.admin.sources import Source, source_for
from tasc.admin.words import read_schedule
from tasc.errors import UnknownTask
from tasc.schedules.own import SCHEDULE_KEYS

_ON_A_TASK = ("pause", "resume", "trigger", "stop", "rerun", "reschedule")


class Action(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    command: Literal[
        "pause", "resume", "trigger", "stop", "rerun", "reschedule",
        "kill", "restart", "cancel", "retry", "cancel-all", "retry-all",
    ]  # fmt: skip
    target: str
    """A path, a job's id, or for those on all jobs a pool if any."""
    fields: dict[str, str] = {}


def ask(source: Source, command: str, argument: str = "") -> Reply:
    reply = perform(source, AdminRequest(command, argument))
    assert isinstance(reply, dict)
    return reply


def quoted(path: str) -> str:
    return path and shlex.quote(path)


def inspect_exactly(source: Source, path: str, must_be_task: bool) -> Reply:
    """The REPL forgives a near miss. Here that would turn a stale button on something else."""
    found = ask(source, "inspect", quoted(path))
    if found["path"] != path or (must_be_task and "schedule" not in found):
        raise UnknownTask(f"{safe_repr(path)} is no task, or has ended")
    return found


def schedule_in(fields: Mapping[str, str]) -> dict[str, str | None]:
    """The form has the task's whole own schedule, so an empty field takes that part away."""
    return {key: fields.get(key, "").strip() or None for key in SCHEDULE_KEYS}


def act(source: Source, action: Action) -> str:
    """Returns what it did, in words."""
    command, words = action.command, [quoted(action.target)]
    if command == "rerun":
        words.append(action.fields.get("due", ""))
    elif command == "reschedule":
        read_schedule(schedule := schedule_in(action.fields))  # So that an error names its field.
        words.append(json.dumps(schedule))
    elif command.endswith("-all"):
        words.insert(0, quoted(action.fields.get("status", "")))
    if command in _ON_A_TASK:
        source = source_for(source, action.target)
    if command in ("pause", "resume") and action.fields.get("of") == "pool":
        pools.check_pool(source, action.target.removeprefix("pools/"))
    elif command in (*_ON_A_TASK, "kill", "restart"):
        inspect_exactly(source, action.target, must_be_task=command in _ON_A_TASK)
    return str(ask(source, command, " ".join(words))["done"])
