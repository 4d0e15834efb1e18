"""What a button asks for, as a command of the REPL's."""

import json
import shlex
from collections.abc import Mapping
from typing import Literal

import msgspec

from tasc.admin.commands import AdminRequest, perform
from tasc.admin.replies import Reply
from tasc.admin.sources import Source, source_for
from tasc.admin.words import read_schedule
from tasc.schedules.own import SCHEDULE_KEYS

_ON_A_PATH = ("pause", "resume", "trigger", "stop", "rerun", "reschedule")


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
    if command in _ON_A_PATH:
        source = source_for(source, action.target)
    return str(ask(source, command, " ".join(words))["done"])
