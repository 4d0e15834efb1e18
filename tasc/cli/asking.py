"""The commands that put a question to a node or a store. Each says whether all went well."""

import functools
from collections.abc import Callable
from pathlib import Path

import typer

from tasc.admin import stored_jobs
from tasc.admin.commands import AdminRequest, answer, replies_of
from tasc.admin.pools import read_status
from tasc.admin.replies import Reply
from tasc.cli.targets import open_working_store
from tasc.console.client import Replies, Transport, over_socket
from tasc.console.screen import Screen
from tasc.engine.stored import Stored
from tasc.jobs.lifecycle import JobStatus
from tasc.settings import options

HEALTH_TIMEOUT = 5.0


def transport(control: Path | None, store: str | None = None, namespace: str = "") -> Transport:
    if store is None:
        return over_socket(control)
    if control is not None:
        raise typer.BadParameter("give --control or --store, and not both")
    return functools.partial(answer, open_working_store(store, namespace))


def converse(ask: Transport, as_json: bool) -> bool:
    from tasc.console import repl

    list(ask(AdminRequest("help")))  # So that a wrong path is refused before the first prompt.
    return repl.converse(Screen(ask, as_json))


def show(ask: Transport, command: str, argument: str, as_json: bool, watch: bool = False) -> bool:
    screen = Screen(ask, as_json)
    return (screen.watch if watch else screen.perform)(AdminRequest(command, argument))


def show_health(control: Path | None, as_json: bool) -> bool:
    def ask(request: AdminRequest) -> Replies:  # With --json, finding no runtime is JSON too.
        return over_socket(control, HEALTH_TIMEOUT)(request)

    return show(ask, "health", "", as_json)


def list_jobs(
    stored: Stored, pool: str | None, status: str | None, limit: int, before: str | None, json: bool
) -> bool:
    chosen = None if status is None else read_status("--status", status, list(JobStatus))
    pool = pool and options.read_one("--pool", pool, options.plain_name)
    return _show_reply(
        "jobs", lambda: stored_jobs.listing(stored.jobs, pool, chosen, limit, before), json
    )


def on_job(stored: Stored, action: str, id: str, as_json: bool) -> bool:
    perform = functools.partial(getattr(stored_jobs, action), stored.jobs, id)
    return _show_reply("job" if action == "show" else action, perform, as_json)


def _show_reply(command: str, perform: Callable[[], Reply], as_json: bool) -> bool:
    return show(lambda _: replies_of(command, perform), command, "", as_json)
