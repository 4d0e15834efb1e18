"""The one table of commands, for the socket, the REPL, the command line and the dashboard.

A command is a function of a source and of the text after its name, and returns a reply. To add
one, write it in the module of its subject, and give it a line in `COMMANDS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from supervisors.lowlevel import safe_repr, summary
from tasc.admin import actions, census, job_actions, job_facts, job_lists, queries
from tasc.admin.sources import Source, complete, is_only_stored
from tasc.admin.words import Reply, read_count
from tasc.engine.engine import Engine
from tasc.errors import TascError, suggest
from tasc.log import log

Replies = Generator[Reply | None, None, None]
"""`None` is a sign of life from a command that is still at work."""


class AdminRequest(msgspec.Struct, frozen=True):
    command: str
    argument: str = ""

    @classmethod
    def typed(cls, line: str) -> AdminRequest:
        command, *rest = line.strip().split(maxsplit=1) or [""]
        return cls(command.lower(), *rest)


class Command(NamedTuple):
    argument: str
    """As help shows it. What is in brackets may be left out."""
    summary: str
    function: Callable[[Any, str], Reply | Iterator[Reply | None]]
    needs_node: bool = False
    """Its function takes only an `Engine`. The others take any `Source`."""


def _help(source: Source, name: str) -> Reply:
    lines = {}
    for each in [name.lower()] if name else COMMANDS:
        command = _command(each)
        if isinstance(source, Engine) or not command.needs_node:
            lines[f"{each} {command.argument}".strip()] = command.summary
    return {"commands": lines}


# fmt: off
COMMANDS = {
    "tree": Command("[PATH]", "draw the supervision tree", queries.tree),
    "tasks": Command("[SCHEDULER]", "list tasks, the troubled ones first", census.tasks),
    "find-tasks": Command("TEXT", "find tasks by path or arguments", census.find_tasks),
    "metrics": Command(
        "[SCHEDULER]", "count runs, crashes and lateness", queries.metrics, needs_node=True),
    "inspect": Command(
        "PATH [--full]", "show status, state, next run and last error", queries.inspect),
    "runs": Command(
        "[PATH] [--failed] [-n COUNT]", "list past runs, or why they failed", queries.runs),
    "crashes": Command(
        "[PATH]", "show the last crashes with tracebacks", queries.crashes, needs_node=True),
    "stack": Command(
        "PATH", "show where running or abandoned calls are", queries.stack, needs_node=True),
    "tail": Command(
        "[-n COUNT] PATH", "follow messages and events until Ctrl-C", queries.tail,
        needs_node=True),
    "dead_letters": Command("[PATH]", "list messages that were not handled", queries.dead_letters),
    "jobs": Command("[POOL] [FILTERS]", "list or find jobs", job_lists.jobs),
    "job": Command("JOB [--after STEP]", "show a job's values, history and errors", job_facts.job),
    "partitions": Command("[POOL]", "list those with most waiting jobs", job_lists.partitions),
    "nodes": Command("", "list the nodes that share the store", queries.nodes),
    "health": Command("", "say whether the node, or the cluster, can work", queries.health),
    "pause": Command(
        "PATH", "start no due run or job until resume", partial(actions.steer, "pause")),
    "resume": Command("PATH", "let a paused task or pool go on", partial(actions.steer, "resume")),
    "trigger": Command("PATH", "run a task now", partial(actions.steer, "trigger")),
    "rerun": Command("PATH TIME", "run a past due time again", actions.rerun),
    "stop": Command("PATH", "end a task, or all of a scheduler's", partial(actions.steer, "stop")),
    "kill": Command(
        "PATH", "crash it, and let its supervisor react", actions.kill, needs_node=True),
    "restart": Command("PATH", "start it afresh; revives an evicted task", actions.restart),
    "schedule": Command("SCHEDULER ID [JSON-ARGS]", "start a detached task", actions.schedule),
    "reschedule": Command(
        "PATH [JSON]", 'change its schedule, as in {"cron": "@daily"}', actions.reschedule),
    "tell": Command("PATH JSON", "send a task a message", actions.tell),
    "ask": Command("PATH JSON", "send a message, and show the reply", actions.ask),
    "redeliver": Command(
        "PATH LETTER", "send a dead letter again, or all",
        partial(actions.settle_letters, "redeliver")),
    "discard": Command(
        "PATH LETTER", "delete a dead letter, or all", partial(actions.settle_letters, "discard")),
    "cancel": Command(
        "JOB", "cancel a job by its id, even if it is running", job_actions.cancel_or_give_up),
    "retry": Command("JOB", "queue a durable job again, or resume an undo", job_actions.retry),
    "settle": Command("JOB", "say that a step in doubt has left no effect", job_actions.settle),
    "cancel-all": Command(
        "STATUS [POOL] [FILTERS]", "cancel each job that matches",
        partial(job_actions.steer_all, "cancel")),
    "retry-all": Command(
        "STATUS [POOL] [FILTERS]", "retry each durable job that matches",
        partial(job_actions.steer_all, "retry")),
    "reload": Command("", "apply the edited config file", actions.reload, needs_node=True),
    "help": Command("[COMMAND]", "list the commands", _help),
    "quit": Command("", "leave the REPL", lambda *_: {"done": "goodbye"}),
}
# fmt: on
COMPLETE = "(complete line)"
"""Asked by the REPL for the paths that could end a line. With its space, nobody can type it."""


def answer(source: Source, request: AdminRequest) -> Replies:
    return replies_of(request.command, lambda: perform(source, request))


def replies_of(command: str, work: Callable[[], Reply | Iterator[Reply | None]]) -> Replies:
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
    if command.needs_node and not isinstance(source, Engine):
        raise TascError(f"{name} needs a live node; run `tasc repl` on its host, without --store")
    try:
        return command.function(source, argument)
    except TascError:
        if command.needs_node or not (
            isinstance(source, Engine) and is_only_stored(source, argument)
        ):
            raise
    return command.function(source.stored(), argument)


def _complete(source: Source, line: str) -> Reply:
    name, _, start = line.lstrip().partition(" ")
    usage, start = _command(name.lower()).argument, start.lstrip()
    if "COUNT" in usage:
        start, _ = read_count(start)
    paths: list[str] = []
    if "PATH" in usage:
        paths = complete(source, start)
    elif "SCHEDULER" in usage:
        paths = list(source.schedulers) if isinstance(source, Engine) else complete(source, start)
    elif "POOL" in usage and isinstance(source, Engine):
        paths = list(source.pools)
    return {"start": start, "paths": [path for path in paths if path.startswith(start)]}


def _command(name: str) -> Command:
    if name not in COMMANDS:
        remedy = suggest(name, COMMANDS, "commands")
        raise TascError(f"there is no command {safe_repr(name)}; {remedy}")
    return COMMANDS[name]
