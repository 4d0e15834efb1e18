"""The words of commands: how ids and arguments are spelt, and the rows that replies are made of.

Nothing that is typed is ever evaluated, and a reply holds only plain JSON values.
"""

import ast
import contextlib
import functools
import inspect
import json
import math
import re
import reprlib
import shlex
from collections.abc import Callable, Hashable, Iterable, Mapping
from datetime import UTC, datetime
from threading import current_thread, main_thread
from typing import Any

from supervisors import Node
from supervisors.lowlevel import one_line, safe_repr
from tasc import names, options
from tasc.engine.tree import BRANCHES
from tasc.errors import InvalidSetting, TascError, error_summary
from tasc.jobs.job import JobSummary
from tasc.jobs.settings import sure_signature_of
from tasc.schedules import Own, read_changes, zone_named
from tasc.tasks.behaviour import SchedulerSpec
from tasc.tasks.mail import DeadLetter
from tasc.tasks.stats import Run
from tasc.tasks.views import BROKEN, TaskInfo
from tasc.values.showing import hide_positional, plain, without_secrets

Reply = dict[str, Any]

MAX_ID, MAX_VALUE, MAX_IN_FULL = 4000, 2000, 200_000
ROOT = "runtime"

_LITERAL = re.compile(r"""-?\d+(\.\d+)?(e[-+]?\d+)?|[(\['"].*|b['"].*|True|False|None""")
_BRACKETED = re.compile(r"\[((?:[^]]|]])*)](?=/|\Z)")
_RUNS_OPTION = r"(?:--failed|-n\s*([1-9]\d{0,5}))"
_LEADING_OPTION = re.compile(rf"{_RUNS_OPTION}(?=\s|$)")
_TRAILING_OPTION = re.compile(rf"\s{_RUNS_OPTION}$")
_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|.""", re.DOTALL)
_ARGS_NOT_JSON = 'the args are not JSON ({}); write them as in [1, "a"]'
_MESSAGE_NOT_JSON = 'the message is not JSON ({}); write it as in "socks" or ["add", 2]'
_GAP = "\0"  # Every `repr` here spells it out, so it can only mark what was left out.


# Ids and paths


def spell(id: Hashable) -> str:
    """An id as it is shown and typed. Text is quoted only where it could be misread."""
    if isinstance(id, str) and id.isprintable() and id and id == id.strip() and read_id(id) == id:
        return id
    return safe_repr(id, MAX_ID)


def spell_scheduler(name: str) -> str:
    """As a path has it: in brackets if it could be misread. Quotes would be taken for a shell's."""
    is_clear = "/" not in name and name == name.strip() and not name.startswith(("[", "'", '"'))
    if is_clear and name != ROOT and name not in BRANCHES:
        return name
    return f"[{name.replace(']', ']]')}]"


def spell_child(spelt_id: str) -> str:
    """An id as a step in the middle of a path, where a slash would be taken for the next step."""
    return repr(spelt_id) if "/" in spelt_id and spelt_id[0] not in "'\"" else spelt_id


def task_path(scheduler: str, task_id: Hashable) -> str:
    return f"{spell_scheduler(scheduler)}/{spell(task_id)}"


def split_path(path: str) -> tuple[str, str]:
    """The scheduler's name, which is empty if the path has none, and the id as it is written."""
    path = path.removeprefix("schedulers/")
    if bracketed := _BRACKETED.match(path):
        written, name = bracketed[0], bracketed[1].replace("]]", "]")
    else:
        written = name = path.partition("/")[0]
    id_text = path[len(written) + 1 :]
    return name if spell_scheduler(name) == written else "", id_text


def read_scheduler(text: str) -> str:
    """Where only a scheduler can be meant, its name may be bare, or as a path has it."""
    name, id_text = split_path(text)
    return name if name and not id_text else text


def read_id(text: str) -> Hashable:
    """A number, a quoted text or a tuple if it is written as one, and else the text itself."""
    if len(text) <= MAX_ID and _LITERAL.fullmatch(text):
        with contextlib.suppress(Exception):  # It is text after all, however it failed.
            value: Hashable = _frozen(ast.literal_eval(text))
            hash(value)
            return value
    return text


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


# Arguments


def unquoted(text: str) -> str:
    """The text as a shell would read it, if it is one word there."""
    with contextlib.suppress(ValueError):
        if len(text) <= MAX_ID and len(words := shlex.split(text)) == 1:
            return words[0]
    return text


def split_word(text: str) -> tuple[str, str]:
    """The first word and the rest. A space within quotes or brackets does not end a word."""
    text, depth = text.strip(), 0
    for piece in _PIECE.finditer(text, 0, MAX_ID):
        depth += (piece[0] in ("(", "[")) - (piece[0] in (")", "]"))
        if piece[0].isspace() and depth <= 0:
            return text[: piece.start()], text[piece.end() :].lstrip()
    return text, ""


def read_json(text: str, refusal: str = _ARGS_NOT_JSON) -> Any:
    try:
        return json.loads(unquoted(text) if text.startswith("'") else text)
    except (ValueError, RecursionError) as error:
        raise TascError(refusal.format(error)) from None


def read_runs(text: str) -> tuple[str, bool, int]:
    """The path of `[PATH] [--failed] [-n COUNT]`, whether only failures count, and how many."""
    failed, limit = False, 20
    while option := _LEADING_OPTION.match(text) or _TRAILING_OPTION.search(text):
        if option[1] is None:
            failed = True
        else:
            limit = int(option[1])
        text = (text[: option.start()] + text[option.end() :]).strip()
    return text, failed, limit


def read_count(text: str) -> tuple[str, float]:
    """The path of `[-n COUNT] PATH`, and the count, which is endless if it is left out."""
    option = re.match(r"-n\s*(\d{1,9})\s+", text)
    return (text[option.end() :], int(option[1])) if option else (text, math.inf)


def read_rerun(text: str) -> tuple[str, float]:
    """The path of `PATH TIME`, and the wall time."""
    path, _, time = text.rpartition(" ")
    if not path:
        raise TascError("write it as: rerun PATH TIME")
    return path.strip(), _read_time("TIME", time).timestamp()


def read_rescheduling(text: str) -> tuple[str, Own]:
    """The path of `PATH [JSON-SCHEDULE]`, and the changes."""
    path, brace, rest = text.rpartition(" {")
    if not brace:
        return text.strip(), {}
    return path.strip(), read_schedule(read_json(brace + rest))


def read_schedule(values: Mapping[str, object]) -> Own:
    """Changes to a task's schedule, with times as text."""
    read: dict[str, object] = {
        name: _read_time(name, values[name]) for name in ("start", "end") if values.get(name)
    }
    if isinstance(zone := values.get("timezone"), str):  # It may be an offset, as it is shown.
        read["timezone"] = options.read_one("timezone", zone, lambda _: zone_named(zone))
    return read_changes({**values, **read})


def read_scheduling(text: str) -> tuple[str, Hashable, Any]:
    """The scheduler, id and args of `SCHEDULER ID [JSON-ARGS]`."""
    name, rest = split_word(text)
    id_text, args_text = split_word(rest)
    if not id_text:
        raise TascError("it needs an id; write schedule SCHEDULER ID [JSON-ARGS]")
    args = read_json(args_text) if args_text else ()
    return read_scheduler(unquoted(name)), read_id(id_text), args


def read_telling(command: str, text: str) -> tuple[str, Any]:
    """The path and the message of `PATH JSON`."""
    path, message = split_word(text)
    if not message:
        raise TascError(f"it needs a message; write {command} PATH JSON")
    return path, read_json(message, _MESSAGE_NOT_JSON)


def read_letter(command: str, text: str) -> tuple[str, int | None]:
    """The path of `PATH LETTER`, and the letter's number, which is `None` for all."""
    path, _, letter = text.rpartition(" ")
    if not path or not re.fullmatch(r"all|[1-9][0-9]{0,17}", letter):
        raise TascError(f"write {command} PATH, and then the number of a dead letter, or all")
    return path.strip(), None if letter == "all" else int(letter)


def _read_time(name: str, text: object) -> datetime:
    moment = options.read_one(name, str(text), options.iso_time)
    if moment.tzinfo is None:
        raise InvalidSetting(name, text, "add its offset, as in 2025-03-30T06:00+02:00 or …Z")
    return moment


# Replies


class _Abridger(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.fillvalue = _GAP
        self.maxlevel, self.maxstring, self.maxlong = 4, 300, 100
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = 30

    def repr_instance(self, value: object, level: int) -> str:
        return safe_repr(value, MAX_VALUE + 1)


def value_fields(name: str, value: object, in_full: bool = False) -> Reply:
    """A user's value for people, and if it is small for scripts too. Neither sees its secrets.

    With `in_full`, one that is abridged also comes with an item on each line.
    """
    full = {}
    try:
        shown = without_secrets(value)
        draft = _Abridger().repr(shown)
        text = one_line(draft.replace(_GAP, "…"), MAX_VALUE)
        whole = plain(shown) if draft == text else text
        if in_full and draft != text:
            full = {f"{name}_in_full": _in_full(shown)}
    except BaseException as error:  # It changed meanwhile, or its `repr` called `sys.exit`.
        if type(error) is KeyboardInterrupt and current_thread() is main_thread():
            raise  # Under `tasc run --repl` it is the Ctrl-C that ends a `tail`.
        whole = text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    is_small = len(json.dumps(whole)) <= 10 * MAX_VALUE  # A short `repr` can hide a lot.
    return {name: whole if is_small else text, f"{name}_text": text, **full}


def _in_full(shown: object) -> str:
    show = functools.partial(safe_repr, limit=MAX_IN_FULL)
    if isinstance(shown, dict):
        lines = (f"{show(key)}: {show(each)}" for key, each in shown.items())
    else:
        lines = (show(each) for each in (shown if isinstance(shown, list | tuple) else [shown]))
    text = "\n".join(lines)
    return text if len(text) <= MAX_IN_FULL else f"{text[:MAX_IN_FULL]}…"


def args_fields(args: Any, spec: SchedulerSpec | None) -> Reply:
    """Of a task, if it has any. `spec` is that of its scheduler, if this process knows it."""
    if args is None or (type(args) in (tuple, list) and not args):
        return {}
    return value_fields("args", as_arguments(args, function_of(spec)))


def function_of(spec: SchedulerSpec | None) -> Callable[..., Any] | None:
    return None if spec is None else getattr(spec.behaviour, "function", None)


def shown_status(status: str) -> str:
    """To a person, a task that is well is no more remote than any other."""
    return "active" if status == "remote" else status


def as_arguments(args: Any, function: Callable[..., Any] | None) -> Any:
    """Without those that the function, if it is known, takes under the name of a secret."""
    if function is None or not isinstance(args, list | tuple):
        return args
    try:
        inner = names.innermost(function)
        sure = sure_signature_of(function) if inner is function else None
        signature = sure or inspect.signature(inner)
    except (TypeError, ValueError):  # It is written in C, and does not say.
        return args
    shown = hide_positional(args, signature, sure is not None)
    return shown if isinstance(args, list) else tuple(shown)


def task_row(task: TaskInfo) -> Reply:
    counts = ("runs", "crashes", "timeouts", "abandoned", "subscribers", "detached", "interval")
    return {
        "path": task_path(task.scheduler, task.task_id),
        "status": task.status,
        "schedule": task.schedule,
        "next_due": task.next_due and task.next_due.isoformat(timespec="seconds"),
        "last_success": task.last_success and task.last_success.isoformat(timespec="seconds"),
        "owner": task.owner,
        "nodes": list(task.nodes),
        **{name: getattr(task, name) for name in counts},
        "last_error": None if task.last_error is None else error_summary(task.last_error),
    }


def run_row(scheduler: str, run: Run) -> Reply:
    return {
        "path": task_path(scheduler, run.task_id),
        "due": run.due.isoformat(timespec="seconds"),
        "started": run.started and run.started.isoformat(timespec="milliseconds"),
        **{name: getattr(run, name) for name in ("seconds", "attempt", "node", "outcome", "error")},
    }


def letter_row(letter: DeadLetter) -> Reply:
    return {
        "id": letter.id,
        "path": task_path(letter.scheduler, letter.task_id),
        "at": letter.at.isoformat(timespec="seconds"),
        "error": error_summary(letter.error),
        **value_fields("message", letter.message),
    }


def node_row(node: Node) -> Reply:
    children = [node_row(child) for child in node.children]
    if node.kind == "scheduler":  # Elsewhere the order is that of starting, which matters.
        children.sort(key=_calm)
    return {
        "name": spell_scheduler(str(node.id)) if node.kind == "scheduler" else spell(node.id),
        "kind": node.kind,
        "status": node.status,
        "strategy": node.strategy,
        "detail": node.detail,
        "restarts": node.restarts,
        "mailbox": node.mailbox,
        "last_error": node.last_error,
        "counts": dict(node.counts),
        "children": children,
    }


def _calm(task: Reply) -> tuple[bool, bool]:
    return task["status"] not in BROKEN, task["last_error"] is None


def job_row(pool: str, job: JobSummary) -> Reply:
    share = job.share and list(job.share)
    return {"pool": pool, **job._asdict(), "at": iso_time(job.at), "share": share}


def job_table(found: Iterable[tuple[str, JobSummary]]) -> list[Reply]:
    return [job_row(pool, job) for pool, job in found]


def caveat(store_problem: str | None) -> Reply:
    return {"store_problem": store_problem} if store_problem else {}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def iso_time(time: float | None) -> str | None:
    return None if time is None else datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")
