"""`tasc jobs` and `tasc schema`, which need a store and no live node."""

import enum
import functools
from collections.abc import Callable
from typing import Annotated

import typer

from tasc.admin import stored_jobs
from tasc.admin.commands import AdminRequest, replies_of
from tasc.admin.pools import read_status
from tasc.admin.replies import Reply
from tasc.cli.targets import Namespace, Store, open_store
from tasc.console.screen import Screen
from tasc.durable.store import schema_for_postgres
from tasc.jobs.lifecycle import JobStatus
from tasc.settings import options


class Action(enum.StrEnum):
    LIST, SHOW, RETRY, CANCEL = "list", "show", "retry", "cancel"


def jobs(
    store: Store,
    action: Annotated[Action, typer.Argument()] = Action.LIST,
    id: Annotated[str | None, typer.Argument(metavar="ID", help="A job or a group.")] = None,
    status: Annotated[
        str | None, typer.Option("--status", metavar="STATUS", help="List only these.")
    ] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="List only this pool.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**6, help="List so many.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="ID", help="List older ones.")] = None,
    namespace: Namespace = "tasc",
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List a store's newest jobs, or show, retry or cancel one."""
    if (id is None) != (action is Action.LIST):
        raise typer.BadParameter("list takes no ID, and the other actions need one")
    jobs = open_store(store, namespace).jobs
    perform: Callable[[], Reply]
    if id is None:
        chosen = None if status is None else read_status("--status", status, list(JobStatus))
        pool = pool and options.read_one("--pool", pool, options.plain_name)
        perform = functools.partial(stored_jobs.listing, jobs, pool, chosen, limit, before)
    else:
        perform = functools.partial(getattr(stored_jobs, action), jobs, id)
    command = {Action.LIST: "jobs", Action.SHOW: "job"}.get(action, action.value)
    screen = Screen(lambda _: replies_of(command, perform), json)
    raise typer.Exit(0 if screen.perform(AdminRequest(command)) else 1)


def schema() -> None:
    """Print the SQL of a PostgreSQL store's tables, for those who migrate by hand."""
    print(schema_for_postgres())
