"""The one table of commands, for the socket, the REPL and the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import msgspec

from supervisors.lowlevel import safe_repr, summary
from tasc.admin import actions, health, jobs, paths, queries, stacks, tail
from tasc.admin.replies import Reply
from tasc.engine.engine import Engine
from tasc.errors import TascError, suggest
from tasc.log import log


class AdminRequest(msgspec.Struct, frozen=True):
    command: str
    argument: str = ""

    @classmethod
    def typed(cls, line: str) -> AdminRequest:
        command, *rest = line.strip().split(maxsplit=1) or [""]
        return cls(command.lower(), *rest)


class AdminCommand(NamedTuple):
    argument: str
    """As help shows it. What is in brackets may be left out."""
    summary: str
    perform: Callable[[Engine, str], Reply | Iterator[Reply | None]]


def _help(_: Engine, name: str) -> Reply:
    chosen = {name.lower(): _command(name.lower())} if name else COMMANDS
    usages = {f"{name} {each.argument}".strip(): each.summary for name, each in chosen.items()}
    return {"commands": usages}


COMMANDS = {
    "tree": AdminCommand("[PATH]", "draw the supervision tree", queries.tree),
    "tasks": AdminCommand("[SCHEDULER]", "list tasks, the troubled ones first", queries.tasks),
    "metrics": AdminCommand("[SCHEDULER]", "count runs, crashes and lateness", queries.metrics),
    "inspect": AdminCommand("PATH", "show status, state, next run and last error", queries.inspect),
    "crashes": AdminCommand("[PATH]", "show the last crashes with tracebacks", queries.crashes),
    "stack": AdminCommand("PATH", "show where running or abandoned calls are", stacks.stack),
    "tail": AdminCommand("[-n COUNT] PATH", "follow messages and events until Ctrl-C", tail.tail),
    "jobs": AdminCommand("[POOL]", "list unfinished and recent jobs", jobs.jobs),
    "job": AdminCommand("JOB", "show a job's arguments, history and error", jobs.job),
    "nodes": AdminCommand("", "list the nodes that share the store", queries.nodes),
    "health": AdminCommand("", "say whether the runtime makes progress", health.health),
    "pause": AdminCommand("PATH", "start no due run or job until resume", actions.steer("pause")),
    "resume": AdminCommand("PATH", "let a paused task or pool go on", actions.steer("resume")),
    "trigger": AdminCommand("PATH", "run a task now", actions.steer("trigger")),
    "stop": AdminCommand("PATH", "end a task, or all of a scheduler's", actions.steer("stop")),
    "kill": AdminCommand("PATH", "crash it, and let its supervisor react", actions.kill),
    "restart": AdminCommand("PATH", "start it afresh; revives an evicted task", actions.restart),
    "schedule": AdminCommand("SCHEDULER ID [JSON-ARGS]", "start a detached task", actions.schedule),
    "cancel": AdminCommand("JOB", "cancel a job by its id, even if it is running", jobs.cancel),
    "retry": AdminCommand("JOB", "queue a durable job again, or resume an undo", jobs.retry),
    "help": AdminCommand("[COMMAND]", "list the commands", _help),
    "quit": AdminCommand("", "leave the REPL", lambda *_: {"done": "goodbye"}),
}
COMPLETE = "(complete line)"
"""Asked by the REPL for the paths that could end a line. With its space, nobody can type it."""


def answer(engine: Engine, request: AdminRequest) -> Generator[Reply | None, None, None]:
    return replies_of(request.command, lambda: _perform(engine, request))


def replies_of(
    command: str, perform: Callable[[], Reply | Iterator[Reply | None]]
) -> Generator[Reply | None, None, None]:
    """It never raises: a failure is a reply whose `ok` is false."""
    head = {"ok": True, "command": command[:100]}
    try:
        result = perform()
        for reply in [result] if isinstance(result, dict) else result:
            yield None if reply is None else head | reply
    except TascError as error:
        yield head | {"ok": False, "error": str(error)}
    except Exception as error:
        log.error("command_failed", command=head["command"], exc_info=error)
        yield head | {"ok": False, "error": f"the command failed with {summary(error)}"}


def _perform(engine: Engine, request: AdminRequest) -> Reply | Iterator[Reply | None]:
    name, argument = request.command, request.argument.strip()
    if name == COMPLETE:
        return _complete(engine, request.argument)
    command = _command(name)
    is_optional = re.fullmatch(r"(\[\w+\])?", command.argument)
    if (argument and not command.argument) or not (argument or is_optional):
        raise TascError(f"write it as: {name} {command.argument}".strip())
    return command.perform(engine, argument)


def _complete(engine: Engine, line: str) -> Reply:
    name, _, start = line.lstrip().partition(" ")
    usage, start = _command(name.lower()).argument, start.lstrip()
    if "COUNT" in usage:
        start = tail.split_count(start)[1]
    if "PATH" in usage:
        return {"start": start, "paths": paths.complete(engine, start)}
    names = engine.schedulers if "SCHEDULER" in usage else engine.pools if "POOL" in usage else ()
    return {"start": start, "paths": [name for name in list(names) if name.startswith(start)]}


def _command(name: str) -> AdminCommand:
    if name not in COMMANDS:
        remedy = suggest(name, COMMANDS, "commands")
        raise TascError(f"there is no command {safe_repr(name)}; {remedy}")
    return COMMANDS[name]
