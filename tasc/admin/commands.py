"""The one table of commands, for the socket, the REPL, the command line and the dashboard."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import msgspec

from supervisors.lowlevel import safe_repr, summary
from tasc.admin import actions, census, health, jobs, pools, queries, stacks, stored_jobs, tail
from tasc.admin import store_commands as store
from tasc.admin.sources import Source, complete, is_only_stored
from tasc.admin.words import Reply
from tasc.engine.engine import Engine
from tasc.engine.stored import Stored
from tasc.errors import TascError, suggest
from tasc.log import log
from tasc.tasks.backend import TaskCommand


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
    on_node: Callable[[Engine, str], Reply | Iterator[Reply | None]]
    on_store: Callable[[Stored, str], Reply] | None = None


def _help(source: Source, name: str) -> Reply:
    chosen = {name.lower(): _command(name.lower())} if name else COMMANDS
    usable = {n: each for n, each in chosen.items() if each.on_store or isinstance(source, Engine)}
    return {
        "commands": {f"{n} {each.argument}".strip(): each.summary for n, each in usable.items()}
    }


def _quit(*_: object) -> Reply:
    return {"done": "goodbye"}


def _steering(command: TaskCommand, summary: str) -> AdminCommand:
    return AdminCommand("PATH", summary, actions.steer(command), store.steer(command))


# fmt: off
COMMANDS = {
    "tree": AdminCommand("[PATH]", "draw the supervision tree", queries.tree, store.tree),
    "tasks": AdminCommand(
        "[SCHEDULER]", "list tasks, the troubled ones first", queries.tasks, store.tasks),
    "metrics": AdminCommand("[SCHEDULER]", "count runs, crashes and lateness", queries.metrics),
    "inspect": AdminCommand(
        "PATH", "show status, state, next run and last error", queries.inspect, store.inspect),
    "runs": AdminCommand(
        "[PATH] [--failed] [-n COUNT]", "list past runs, or why they failed",
        queries.runs, store.runs),
    "crashes": AdminCommand("[PATH]", "show the last crashes with tracebacks", queries.crashes),
    "stack": AdminCommand("PATH", "show where running or abandoned calls are", stacks.stack),
    "tail": AdminCommand("[-n COUNT] PATH", "follow messages and events until Ctrl-C", tail.tail),
    "jobs": AdminCommand("[POOL]", "list unfinished and recent jobs", jobs.jobs, store.jobs),
    "job": AdminCommand(
        "JOB", "show a job's arguments, history and error",
        jobs.job, store.on_job(stored_jobs.show)),
    "nodes": AdminCommand("", "list the nodes that share the store", census.nodes, census.nodes),
    "health": AdminCommand("", "say whether the runtime makes progress", health.health),
    "pause": _steering("pause", "start no due run or job until resume"),
    "resume": _steering("resume", "let a paused task or pool go on"),
    "trigger": _steering("trigger", "run a task now"),
    "rerun": AdminCommand("PATH TIME", "run a past due time again", actions.rerun, store.rerun),
    "stop": _steering("stop", "end a task, or all of a scheduler's"),
    "kill": AdminCommand("PATH", "crash it, and let its supervisor react", actions.kill),
    "restart": AdminCommand("PATH", "start it afresh; revives an evicted task", actions.restart),
    "schedule": AdminCommand(
        "SCHEDULER ID [JSON-ARGS]", "start a detached task", actions.schedule, store.schedule),
    "reschedule": AdminCommand(
        "PATH [JSON]", 'change its schedule, as in {"cron": "@daily"}',
        actions.reschedule, store.reschedule),
    "cancel": AdminCommand(
        "JOB", "cancel a job by its id, even if it is running",
        jobs.cancel, store.on_job(stored_jobs.cancel)),
    "retry": AdminCommand(
        "JOB", "queue a durable job again, or resume an undo",
        jobs.retry, store.on_job(stored_jobs.retry)),
    "cancel-all": AdminCommand(
        "STATUS [POOL]", "cancel each job in this status", pools.cancel_all, pools.cancel_all),
    "retry-all": AdminCommand(
        "STATUS [POOL]", "retry durable jobs in this status", pools.retry_all, pools.retry_all),
    "reload": AdminCommand("", "apply the edited config file", actions.reload),
    "help": AdminCommand("[COMMAND]", "list the commands", _help, _help),
    "quit": AdminCommand("", "leave the REPL", _quit, _quit),
}
# fmt: on
COMPLETE = "(complete line)"
"""Asked by the REPL for the paths that could end a line. With its space, nobody can type it."""


def answer(source: Source, request: AdminRequest) -> Generator[Reply | None, None, None]:
    return replies_of(request.command, lambda: perform(source, request))


def replies_of(
    command: str, work: Callable[[], Reply | Iterator[Reply | None]]
) -> Generator[Reply | None, None, None]:
    """It never raises: a failure is a reply whose `ok` is false."""
    head = {"ok": True, "command": command[:100]}
    try:
        result = work()
        for reply in [result] if isinstance(result, dict) else result:
            yield None if reply is None else head | reply
    except TascError as error:
        yield head | {"ok": False, "error": str(error)}
    except Exception as error:
        log.error("command_failed", command=head["command"], exc_info=error)
        yield head | {"ok": False, "error": f"the command failed with {summary(error)}"}


def perform(source: Source, request: AdminRequest) -> Reply | Iterator[Reply | None]:
    name, argument = request.command, request.argument.strip()
    if name == COMPLETE:
        return _complete(source, request.argument)
    command = _command(name)
    is_optional = re.fullmatch(r"(\[[^]]+\] ?)*", command.argument)
    if (argument and not command.argument) or not (argument or is_optional):
        raise TascError(f"write it as: {name} {command.argument}".strip())
    if isinstance(source, Engine):
        try:
            return command.on_node(source, argument)
        except TascError:
            if command.on_store is None or not is_only_stored(source, argument):
                raise
        return command.on_store(source.stored(), argument)
    if command.on_store is None:
        raise TascError(f"{name} needs a live node; run `tasc repl` on its host, without --store")
    return command.on_store(source, argument)


def _complete(source: Source, line: str) -> Reply:
    name, _, start = line.lstrip().partition(" ")
    usage, start = _command(name.lower()).argument, start.lstrip()
    if "COUNT" in usage:
        start = tail.split_count(start)[1]
    if isinstance(source, Stored):
        is_path = "PATH" in usage or "SCHEDULER" in usage
        return {"start": start, "paths": store.complete(source, start) if is_path else []}
    if "PATH" in usage:
        return {"start": start, "paths": complete(source, start)}
    names = source.schedulers if "SCHEDULER" in usage else source.pools if "POOL" in usage else ()
    return {"start": start, "paths": [name for name in list(names) if name.startswith(start)]}


def _command(name: str) -> AdminCommand:
    if name not in COMMANDS:
        remedy = suggest(name, COMMANDS, "commands")
        raise TascError(f"there is no command {safe_repr(name)}; {remedy}")
    return COMMANDS[name]
