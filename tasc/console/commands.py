"""The one table of commands, for the socket, the REPL and the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from supervisors.lowlevel import safe_repr, summary
from tasc.console import acting, health, looking, paths, stacks, tailing
from tasc.console.looking import Reply
from tasc.errors import TascError, suggest
from tasc.execution.call import log

if TYPE_CHECKING:
    from tasc.running import Running


class Request(msgspec.Struct, frozen=True):
    command: str
    argument: str = ""

    @classmethod
    def typed(cls, line: str) -> Request:
        command, *rest = line.strip().split(maxsplit=1) or [""]
        return cls(command.lower(), *rest)


class Command(NamedTuple):
    argument: str
    """As help shows it. What is in brackets may be left out."""
    summary: str
    perform: Callable[[Running, str], Reply | Iterator[Reply | None]]


def _help(_: Running, name: str) -> Reply:
    chosen = {name.lower(): _command(name.lower())} if name else COMMANDS
    usages = {f"{name} {each.argument}".strip(): each.summary for name, each in chosen.items()}
    return {"commands": usages}


COMMANDS = {
    "tree": Command("[PATH]", "draw the supervision tree", looking.tree),
    "tasks": Command("[SCHEDULER]", "list tasks, the troubled ones first", looking.tasks),
    "metrics": Command("[SCHEDULER]", "count runs, crashes and lateness", looking.metrics),
    "inspect": Command("PATH", "show status, state, next run and last error", looking.inspect),
    "crashes": Command("[PATH]", "show the last crashes with tracebacks", looking.crashes),
    "stack": Command("PATH", "show where running or abandoned calls are", stacks.stack),
    "tail": Command("[-n COUNT] PATH", "follow messages and events until Ctrl-C", tailing.tail),
    "jobs": Command("[POOL]", "list unfinished and recent jobs", looking.jobs),
    "nodes": Command("", "list the nodes that share the store", looking.nodes),
    "health": Command("", "say whether the runtime makes progress", health.health),
    "pause": Command("PATH", "start no due run until resume", acting.steer("pause")),
    "resume": Command("PATH", "let a paused task go on", acting.steer("resume")),
    "trigger": Command("PATH", "run a task now", acting.steer("trigger")),
    "stop": Command("PATH", "end a task, or all of a scheduler's", acting.steer("stop")),
    "kill": Command("PATH", "crash it, and let its supervisor react", acting.kill),
    "restart": Command("PATH", "start it afresh; revives an evicted task", acting.restart),
    "schedule": Command("SCHEDULER ID [JSON-ARGS]", "start a detached task", acting.schedule),
    "cancel": Command("JOB", "cancel a job by its id, even if it is running", acting.cancel),
    "help": Command("[COMMAND]", "list the commands", _help),
    "quit": Command("", "leave the REPL", lambda *_: {"done": "goodbye"}),
}
COMPLETE = "(complete line)"
"""Asked by the REPL for the paths that could end a line. With its space, nobody can type it."""


def answer(running: Running, request: Request) -> Generator[Reply | None, None, None]:
    """Perform a request. It never raises: a failure is a reply whose `ok` is false."""
    head = {"ok": True, "command": request.command[:100]}
    try:
        result = _perform(running, request)
        for reply in [result] if isinstance(result, dict) else result:
            yield None if reply is None else head | reply
    except TascError as error:
        yield head | {"ok": False, "error": str(error)}
    except Exception as error:
        log.error("command_failed", command=head["command"], exc_info=error)
        yield head | {"ok": False, "error": f"the command failed with {summary(error)}"}


def _perform(running: Running, request: Request) -> Reply | Iterator[Reply | None]:
    name, argument = request.command, request.argument.strip()
    if name == COMPLETE:
        return _complete(running, request.argument)
    command = _command(name)
    is_optional = re.fullmatch(r"(\[\w+\])?", command.argument)
    if (argument and not command.argument) or not (argument or is_optional):
        raise TascError(f"write it as: {name} {command.argument}".strip())
    return command.perform(running, argument)


def _complete(running: Running, line: str) -> Reply:
    name, _, start = line.lstrip().partition(" ")
    usage, start = _command(name.lower()).argument, start.lstrip()
    if "COUNT" in usage:
        start = tailing.split_count(start)[1]
    if "PATH" in usage:
        return {"start": start, "paths": paths.complete(running, start)}
    names = running.schedulers if "SCHEDULER" in usage else running.pools if "POOL" in usage else ()
    return {"start": start, "paths": [name for name in list(names) if name.startswith(start)]}


def _command(name: str) -> Command:
    if name not in COMMANDS:
        remedy = suggest(name, COMMANDS, "commands")
        raise TascError(f"there is no command {safe_repr(name)}; {remedy}")
    return COMMANDS[name]
