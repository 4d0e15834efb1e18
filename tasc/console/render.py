"""Replies as lines for people. All is built from `Text`, so markup and escapes do nothing.

A command is drawn by its function in `_TABLES` or `_PROSE`, and else as a list of its fields.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from supervisors.lowlevel import one_line, printable
from tasc.admin.commands import AdminRequest
from tasc.admin.words import Reply, counted, shown_status
from tasc.console.control import Transport
from tasc.errors import TascError, error_summary
from tasc.options import format_duration

REFRESH_SECONDS = 1.0
_STATUS_STYLES = {
    status: style
    for style, statuses in {
        "green": "running idle remote doing success emitted ok",
        "yellow": "paused restarting starting retrying undoing undone cancelled lagged closed "
        "skipped expired",
        "bold red": "evicted stuck error undo_failed crashed init_failed unreadable lost timed_out",
    }.items()
    for status in statuses.split()
}
_UUID_WIDTH, _TIME_WIDTH = 36, 25
_ALWAYS_INSPECTED = ("next_due", "last_error", "mailbox", "subscribers", "runs", "shared")


class Screen:
    """Asks, and shows the replies on stdout, to people or as JSON."""

    def __init__(self, ask: Transport, as_json: bool, file: TextIO | None = None) -> None:
        self.ask = ask
        self._as_json = as_json
        self._console = Console(file=file, soft_wrap=True)

    def perform(
        self, request: AdminRequest, should_leave: Callable[[], bool] = lambda: False
    ) -> bool:
        """Ask, and show each reply. Says whether all went well."""
        try:
            with contextlib.closing(self.ask(request)) as replies:
                return self._show_each(replies, should_leave)
        except TascError as error:
            self.show({"ok": False, "command": request.command, "error": str(error)})
            return False

    def _show_each(self, replies: Iterable[Reply | None], should_leave: Callable[[], bool]) -> bool:
        went_well = True
        for reply in replies:
            if reply is not None:
                went_well &= reply["ok"]
                self.show(reply)
            if should_leave():
                break
        return went_well

    def show(self, reply: Reply) -> None:
        # One write each, or under `tasc run --repl` a task's message could land inside a reply.
        if self._as_json:
            self._console.file.write(f"{json.dumps(reply)}\n")
        elif not reply["ok"] and "error" in reply:
            sys.stderr.write(printable(f"error: {reply['error']}\n"))
        else:
            self._console.print(Text("\n").join(draw(reply, self._width)))

    def watch(self, request: AdminRequest) -> bool:
        """Show the reply afresh each second, until it fails or Ctrl-C is pressed."""
        try:
            if self._console.is_terminal and not self._as_json:
                self.show(self._redraw_until_it_fails(request))
            else:
                self._repeat_until_it_fails(request)
        except KeyboardInterrupt:
            return True
        return False

    def _repeat_until_it_fails(self, request: AdminRequest) -> None:
        while self.perform(request):
            time.sleep(REFRESH_SECONDS)
            if not self._as_json:
                self._console.line()

    def _redraw_until_it_fails(self, request: AdminRequest) -> Reply:
        with Live(console=self._console, screen=True, auto_refresh=False) as live:
            while True:
                [reply] = filter(None, self.ask(request))
                if not reply["ok"]:
                    return reply
                lines, room = list(draw(reply, self._width)), self._console.height - 1
                if len(lines) > room + 1:
                    remedy = "`tasc tree PATH --watch` draws one part"
                    lines[room:] = [Text(f"… {len(lines) - room:,} more lines; {remedy}", "dim")]
                live.update(Group(*lines), refresh=True)
                time.sleep(REFRESH_SECONDS)

    @property
    def _width(self) -> int | None:
        """A pipe gets whole lines, unless `COLUMNS` says otherwise."""
        is_limited = self._console.is_terminal or "COLUMNS" in os.environ
        return self._console.width if is_limited else None


def draw(reply: Reply, width: int | None) -> Iterable[Text]:
    """`width` is the room that tables and trees have, if it is limited."""
    command = reply["command"]
    if "done" in reply:
        return [_text(reply["done"])]
    if command == "runs":  # Its table is cut to fit, and its tracebacks are not.
        return _runs(reply, width)
    if command in _TABLES:
        lines = list(_fitted(_TABLES[command](reply, width), width))
        if problem := reply.get("store_problem"):
            lines.append(_text(f"only what this node has loaded is shown, since {problem}", "red"))
        return lines
    return _PROSE.get(command, _facts)(reply)


def _text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        return Text(f"{value:,}", style)
    return Text("-" if value is None else one_line(str(value), 5000), style)


def _status(status: str) -> Text:
    return _text(shown_status(status), _STATUS_STYLES.get(status, "cyan"))


def _counts(counts: dict[str, int]) -> Text:
    return Text(", ").join(Text(f"{n:,} ") + _status(status) for status, n in counts.items())


def _fitted(lines: Iterable[Text], width: int | None) -> Iterator[Text]:
    for line in lines:
        line.rstrip()
        if width is not None:
            line.truncate(width, overflow="ellipsis")
        yield line


def _columns(rows: Sequence[Sequence[Text]], width: int | None, least: int = 10) -> Iterator[Text]:
    """Aligned rows. In little room no column but the last takes over two fifths of it.

    Rich's `Table` has no room for a line between two rows, such as an error, and is much slower.
    """
    widest = 60 if width is None else max(width * 2 // 5, least)
    sizes = [
        min(max(cell.cell_len for cell in column), widest) for column in zip(*rows, strict=True)
    ]
    for row in rows:
        for cell, size in zip(row[:-1], sizes, strict=False):
            if width is not None or cell.cell_len <= size:
                cell.truncate(size, overflow="ellipsis", pad=True)
        yield Text("  ").join(row)


def _table(rows: list[dict[str, Any]], width: int | None, least: int = 10) -> Iterator[Text]:
    """Each row has its cells under their headings."""
    header = [[Text(heading, "bold") for heading in row] for row in rows[:1]]
    return _columns(header + [[*map(_text, row.values())] for row in rows], width, least)


# The tree


def _tree(reply: Reply, width: int | None) -> Iterator[Text]:
    entries = list(_branches(reply["tree"], "", ""))
    aligned = _columns([entry for entry in entries if isinstance(entry, list)], width)
    return (next(aligned) if isinstance(entry, list) else entry for entry in entries)


def _branches(node: Reply, first: str, rest: str) -> Iterator[list[Text] | Text]:
    """Rows to align, with whole lines between. `first` starts its own, and `rest` those below."""
    facts = [
        _text(f"{key} {node[key]:,}", "yellow") for key in ("restarts", "mailbox") if node[key]
    ]
    facts += [_text(node[key], "dim") for key in ("strategy", "detail") if node[key]]
    name = Text.assemble((first, "dim"), _text(node["name"], "bold" if node["strategy"] else ""))
    yield [name, _status(node["status"]), Text("  ").join(facts)]
    children, total = node["children"], sum(node["counts"].values())
    trunk = (rest + ("│  " if children else "   "), "dim")
    if node["last_error"]:
        yield Text.assemble(trunk, _text(node["last_error"], "red"))
    if total > len(children):
        yield Text.assemble(trunk, f"{total:,} in all: ", _counts(node["counts"]))
    for index, child in enumerate(children, 1):
        is_last = index == len(children) and index >= total
        branch, below = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield from _branches(child, rest + branch, rest + below)
    if total > len(children):
        yield Text(f"{rest}└─ … {total - len(children):,} more", "dim")


# Tables


def _tasks(reply: Reply, width: int | None) -> Iterator[Text]:
    tasks = reply["tasks"]
    facts = ("owner", "next_due") if reply.get("is_stored") else ("runs", "crashes", "next_due")
    rows = [
        {"task": task["path"], "status": _status(task["status"])}
        | {fact.replace("_", " "): task[fact] for fact in facts}
        for task in tasks
    ]
    if any("args_text" in task for task in tasks):
        rows = [
            row | {"args": task.get("args_text", "")} for row, task in zip(rows, tasks, strict=True)
        ]
    yield from _with_errors(_table(rows, width), [task["last_error"] for task in tasks])
    total = sum(reply["counts"].values())
    part = f"{len(rows):,} of " if len(rows) < total else ""
    start = Text(f"{part}{counted(total, 'task')}: ")
    yield start + _counts(reply["counts"]) if total else Text("no tasks")
    for name, count in reply.get("looked_at", {}).items():
        yield _text(f"it has looked at only the first {count:,} stored tasks of {name}", "yellow")


def _runs(reply: Reply, width: int | None) -> Iterator[Text]:
    runs = reply["runs"]
    rows = [
        {"task": run["path"], "due": run["due"], "outcome": _status(run["outcome"])}
        | {"try": run["attempt"], "took": _took(run["seconds"]), "node": run["node"]}
        for run in runs
    ]
    table = _fitted(_table(rows, width, least=_TIME_WIDTH), width)
    for line, error in zip(table, [None, *(run["error"] for run in runs)], strict=False):
        yield line
        if error and reply["failed"]:
            yield from _indented(error)
        elif error:
            yield from _fitted([_text(f"  {error_summary(error)}", "red")], width)
    if not runs:
        yield Text("no failed runs" if reply["failed"] else "no runs")


def _dead_letters(reply: Reply, width: int | None) -> Iterator[Text]:
    letters = reply["dead_letters"]
    rows = [
        {"letter": str(each["id"]), "task": each["path"], "at": each["at"]}
        | {"message": each["message_text"]}
        for each in letters
    ]
    table = _table(rows, width, least=_TIME_WIDTH)
    yield from _with_errors(table, [each["error"] for each in letters])
    if reply["has_more"]:
        yield Text("… and more; `dead_letters PATH` lists those of one task", "dim")
    if not letters:
        yield Text("no dead letters")


def _took(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(round(seconds, 3 if seconds < 10 else 0))


def _jobs(reply: Reply, width: int | None) -> Iterator[Text]:
    yield from _job_table(reply["jobs"], width)
    if counts := reply.get("counts"):
        yield _counts(counts)
    elif not reply["jobs"]:
        yield Text("no jobs")
    if (age := reply.get("oldest_waiting")) is not None:
        yield Text(f"the oldest has waited for {format_duration(age)}")
    yield from (_text(f"pool {name} is paused", "yellow") for name in reply.get("paused", ()))
    yield from _way_on(reply.get("in_memory", {}), " in memory")
    yield from _way_on(reply, "")


def _way_on(page: Reply, where: str) -> Iterator[Text]:
    if searched := page.get("searched"):
        how_far = f"{searched['jobs']:,} jobs{where}, back to {searched['back_to']}"
        yield Text(f"it has looked at {how_far}", "yellow")
    if page.get("older"):
        yield Text(f"… for older ones{where}, add --before {page['older']}", "dim")


def _job_table(jobs: list[Reply], width: int | None) -> Iterator[Text]:
    rows = [_job_cells(**job) for job in jobs]
    headings = dict.fromkeys(key for row in rows for key in row)  # Only a stored job has a group.
    for key in ("partition", "progress", "group"):
        if not any(row.get(key) for row in rows):  # 80 characters have no room for an empty column.
            headings.pop(key, None)
    rows = [{key: row.get(key) for key in headings} for row in rows]
    return _with_errors(_table(rows, width, least=_UUID_WIDTH), [job["error"] for job in jobs])


def _job_cells(
    id: object, pool: str, name: str, status: str, attempts: int, share: Any, **rest: object
) -> dict[str, Any]:
    """A field that is added to `JobSummary` becomes a column, under its own name."""
    cells: Reply = {"job": str(id), "pool": pool, "function": name, "status": _status(status)}
    cells |= {"tries": attempts, "progress": share and "{:,} of {:,}".format(*share)}
    return cells | {key.replace("_", " "): rest[key] for key in rest if key not in ("at", "error")}


def _partitions(reply: Reply, width: int | None) -> Iterator[Text]:
    rows = reply["partitions"]
    return _table(rows, width) if rows else iter([Text("no job of a partition is waiting")])


def _with_errors(table: Iterable[Text], errors: list[str | None]) -> Iterator[Text]:
    """Each error goes below its row, since 80 columns leave it no room at the side."""
    for line, error in zip(table, [None, *errors], strict=False):
        yield line
        if error:
            yield _text(f"  {error}", "red")


def _metrics(reply: Reply, width: int | None) -> Iterator[Text]:
    """A column for each scheduler, since there are more figures than would fit across."""
    room = 4 if width is None else max((width - 20) // 16, 1)
    for start in range(0, len(reply["metrics"]), room):
        if start:
            yield Text()
        columns = [dict(_figures(each)) for each in reply["metrics"][start : start + room]]
        rows = [[Text(label), *(column[label] for column in columns)] for label in columns[0]]
        yield from _columns(rows, width)
    if not reply["metrics"]:
        yield Text("no schedulers")


def _figures(metrics: Reply) -> Iterator[tuple[str, Text]]:
    for key, value in metrics.items():
        if key == "scheduler":
            yield "", _text(value, "bold")
        elif isinstance(value, dict):
            for part, seconds in value.items():
                yield f"{key} {part}", Text(format_duration(round(seconds, 5)))
        else:
            yield key, _text(value)


def _nodes(reply: Reply, width: int | None) -> Iterator[Text]:
    rows = [
        {"node": node["name"], "owns": node["owns"], "stands by for": node["stands_by"]}
        | {"": "this node" if node["is_this"] else ""}
        for node in reply["nodes"]
    ]
    if not rows:
        yield Text("no node is up")
        return
    header, *lines = _table(rows, width)
    yield header
    for line, node in zip(lines, reply["nodes"], strict=True):
        yield line
        if names := node["can_run"]["schedulers"]:
            yield _text(f"  schedulers: {', '.join(names)}", "dim")
        for pool, functions in node["can_run"]["pools"].items():
            yield _text(f"  pool {pool}: {', '.join(functions)}".removesuffix(": "), "dim")


def _help(reply: Reply, width: int | None) -> Iterator[Text]:
    for usage, summary in reply["commands"].items():
        yield Text.assemble((f"{usage:<34}", "bold"), summary)
    yield Text("A PATH is a scheduler, scheduler/task, or any path that tree shows.", "dim")
    yield Text(
        "FILTERS are --function, --error, --search and --partition, each with a text.", "dim"
    )
    yield Text("jobs also takes --status STATUS, and --before ID for older ones.", "dim")


_TABLES: dict[str, Callable[[Reply, int | None], Iterator[Text]]] = {
    "tree": _tree,
    "tasks": _tasks,
    "find-tasks": _tasks,
    "dead_letters": _dead_letters,
    "jobs": _jobs,
    "partitions": _partitions,
    "metrics": _metrics,
    "nodes": _nodes,
    "help": _help,
}


# What must not be cut short


def _facts(reply: Reply) -> Iterator[Text]:
    apart = ("ok", "command", "state", "args")
    in_full = [key for key in reply if key.endswith("_in_full")]
    facts = {key: value for key, value in reply.items() if key not in (*apart, *in_full)}
    facts |= facts.pop("settings", {})
    if isinstance(facts.get("interval"), int):  # A task's own, in milliseconds.
        facts["interval"] = format_duration(facts["interval"] / 1000)
    for key, value in facts.items():
        if value or key in _ALWAYS_INSPECTED:
            label = key.removesuffix("_text").replace("_", " ")
            yield Text.assemble((f"{label:<16} ", "bold"), _fact(key, value))
    for key in in_full:
        yield Text(key.replace("_", " "), "bold")
        yield from _indented(reply[key])


def _job(reply: Reply) -> Iterator[Text]:
    apart = {"at", "args", "kwargs", "result", "history", "traceback"}
    apart |= {"members", "edges", "size", "undos", "later", "errors", "progress", "share"}
    yield from _facts({key: value for key, value in reply.items() if key not in apart})
    for index, (status, at) in enumerate(reply.get("history", ())):
        label = "" if index else "history"
        yield Text.assemble((f"{label:<17}", "bold"), (f"{at}  ", "dim"), _status(status))
    for each in reply.get("errors", ()):
        when = f"{each['at']} on {each['node']}  "
        label = f"attempt {each['attempt']}"
        yield Text.assemble((f"{label:<17}", "bold"), _text(when, "dim"), _text(each["error"]))
    yield from _indented(reply.get("traceback", ""))
    yield from _job_table(reply.get("members", []), None)
    if reply.get("later"):
        yield Text(f"… for later steps, add --after {reply['later']}", "dim")


def _fact(key: str, value: Any) -> Text:
    if key == "status":
        return _status(value)
    if isinstance(value, dict):
        return _counts(value)
    if isinstance(value, bool):
        return Text("yes" if value else "no")
    return _text(", ".join(map(str, value)) if isinstance(value, list) else value)


def _indented(text: str) -> Iterator[Text]:
    return (Text(f"  {line}") for line in printable(text).splitlines())


def _crashes(reply: Reply) -> Iterator[Text]:
    if (older := reply["total"] - len(reply["crashes"])) > 0:
        yield Text(f"… {older:,} older", "dim")
    for crash in reply["crashes"]:
        repeats = f"{crash['times']:,} times" if crash["times"] > 1 else ""
        when = ", last at ".join(filter(None, [repeats, crash["at"]]))
        yield Text.assemble(_text(crash["path"], "bold red"), (when and f"  {when}", "dim"))
        yield from _indented(crash["traceback"] or crash["error"])
    if not reply["crashes"]:
        yield Text("no crashes")


def _stack(reply: Reply) -> Iterator[Text]:
    for call in reply["calls"]:
        age = "" if call["seconds"] is None else f" for {format_duration(call['seconds'])}"
        state = "abandoned, and running" if call["abandoned"] else "running"
        yield Text.assemble(_text(call["path"], "bold"), _text(f": {call['call']}, {state}{age}"))
        yield from _indented(call["stack"])
    if (more := reply["total"] - len(reply["calls"])) > 0:
        yield Text(f"… {more:,} more", "dim")
    if not reply["calls"]:
        yield _text(f"{reply['path']} is in no call")


def _tail(reply: Reply) -> Iterator[Text]:
    path = _text(reply["path"], "bold")
    if reply["event"] == "emitted":
        yield Text.assemble(path, (f"  #{reply['seq']}  ", "dim"), _text(reply["message_text"]))
    else:
        detail = f"missed {reply['missed']:,}" if "missed" in reply else reply.get("error", "")
        yield Text.assemble(path, "  ", _status(reply["event"]), _text(detail and f"  {detail}"))


def _ask(reply: Reply) -> Iterator[Text]:
    yield _text(reply["reply_text"])


def _health(reply: Reply) -> Iterator[Text]:
    decision = Text("healthy", "green") if reply["healthy"] else Text("unhealthy", "bold red")
    store = f", store {reply['store']['url']}" if reply["store"] else ""
    if "nodes" in reply:
        subject = f"{counted(len(reply['nodes']), 'node')} up"
    else:
        sizes = f"{counted(reply['schedulers'], 'scheduler')}, {counted(reply['tasks'], 'task')}"
        subject = f"node {reply['node']}, {sizes}"
    yield Text.assemble(decision, _text(f": {subject}{store}"))
    yield from (_text(f"  {problem}") for problem in reply["problems"])
    yield from (_text(f"  {remark}", "yellow") for remark in reply.get("remarks", ()))


_PROSE: dict[str, Callable[[Reply], Iterator[Text]]] = {
    "job": _job,
    "crashes": _crashes,
    "stack": _stack,
    "tail": _tail,
    "ask": _ask,
    "health": _health,
}
