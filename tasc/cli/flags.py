"""The commands and their flags. Each imports its own work, so that `--help` is quick.

One that the REPL has too only passes its words to `asking.show`, as `tree` does.
"""

import enum
import itertools
import re
from pathlib import Path
from typing import Annotated

import typer

DASHBOARD_ADDRESS = "127.0.0.1:8421"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(enum.StrEnum):
    TEXT, JSON = "text", "json"


class Level(enum.StrEnum):
    DEBUG, INFO, WARNING, ERROR = "debug", "info", "warning", "error"


class JobAction(enum.StrEnum):
    LIST, SHOW, RETRY, CANCEL = "list", "show", "retry", "cancel"


Target = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file, or MODULE:RUNTIME.")]
LogFormat = Annotated[Format, typer.Option(case_sensitive=False, help="Of each log line.")]
LogLevel = Annotated[Level, typer.Option(case_sensitive=False, help="The least to log.")]
ControlPath = Annotated[Path | None, typer.Option(metavar="PATH", help="The control socket.")]
StoreUrl = Annotated[str | None, typer.Option(metavar="URL", help="Ask a store, and no node.")]
Store = Annotated[
    str, typer.Option(metavar="URL", envvar="TASC_STORE", help="The store, or its CONFIG.")
]
Namespace = Annotated[str, typer.Option(metavar="NAME", help="The store's, as the nodes have it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


def with_bare_flags_filled(words: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, as that of `--web` may."""
    pairs = itertools.zip_longest(words, words[1:], fillvalue="")
    return [
        f"--web={DASHBOARD_ADDRESS}"
        if word == "--web" and not re.fullmatch(r"(.*:)?\d+", following)
        else word
        for word, following in pairs
    ]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"tasc {metadata.version('tasc-otp')}")
        raise typer.Exit


@app.callback()
def _tasc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Run scheduled tasks as supervised actors."""


@app.command()
def run(
    config: Target,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Stop after, say, 5s.")
    ] = None,
    json: AsJson = False,
    repl: Annotated[bool, typer.Option("--repl", help="Take commands while it runs.")] = False,
    control: ControlPath = None,
    dashboard: Annotated[
        str | None, typer.Option("--web", metavar="[HOST:PORT]", help="Serve the dashboard.")
    ] = None,
    pools: Annotated[
        str | None, typer.Option(metavar="A,B", help="Run only these durable pools.")
    ] = None,
    no_schedulers: Annotated[bool, typer.Option("--no-schedulers", help="Run no task.")] = False,
    drain: Annotated[
        bool, typer.Option("--drain", help="Stop once no job is ready or running.")
    ] = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Start again when a source file changes.")
    ] = False,
    log_format: LogFormat = Format.TEXT,
    log_level: LogLevel = Level.INFO,
) -> None:
    """Run a config file or a module's runtime. Messages go to stdout, and logs to stderr."""
    from tasc.cli import serving

    logs_as_json = log_format is Format.JSON
    serving.log_to_stderr(logs_as_json, log_level.name)
    how = serving.How(
        duration, json, repl, control, dashboard, logs_as_json, pools, no_schedulers, drain, reload
    )
    raise typer.Exit(serving.serve(config, how))


@app.command()
def check(config: Target) -> None:
    """Check a config file or a module's runtime, and show what would run and when."""
    from tasc.cli import asking

    asking.check(config)


@app.command("next")
def next_times(
    cron: Annotated[str, typer.Argument(metavar="CRON", help='A line such as "0 6 * * mon-fri".')],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="An IANA zone.")] = "UTC",
    after: Annotated[
        str | None, typer.Option(metavar="ISO", help="Start here, and not now.")
    ] = None,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="How many to print.")] = 5,
) -> None:
    """Print the next due times of a cron line."""
    from tasc.cli import asking

    asking.print_next_times(cron, timezone, after, count)


@app.command()
def repl(
    control: ControlPath = None,
    store: StoreUrl = None,
    namespace: Namespace = "tasc",
    json: AsJson = False,
) -> None:
    """Attach to a live runtime, or to a store. It reads commands from a pipe too."""
    from tasc.cli import asking

    _exit(asking.converse(asking.transport(control, store, namespace), json))


@app.command()
def runs(
    path: Annotated[str, typer.Argument(help="A scheduler, or scheduler/task.")] = "",
    failed: Annotated[bool, typer.Option("--failed", help="Only failures, in full.")] = False,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=1, max=999_999, help="How many.")
    ] = 20,
    control: ControlPath = None,
    store: StoreUrl = None,
    namespace: Namespace = "tasc",
    json: AsJson = False,
) -> None:
    """List past runs, from a live runtime or from a store."""
    from tasc.cli import asking

    argument = f"-n {limit} --failed {path}" if failed else f"-n {limit} {path}"
    _exit(asking.show(asking.transport(control, store, namespace), "runs", argument, json))


@app.command()
def tree(
    path: Annotated[str, typer.Argument(help="Draw only this part.")] = "",
    watch: Annotated[bool, typer.Option("--watch", help="Redraw it each second.")] = False,
    control: ControlPath = None,
    json: AsJson = False,
) -> None:
    """Draw a live runtime's supervision tree."""
    from tasc.cli import asking

    _exit(asking.show(asking.transport(control), "tree", path, json, watch))


@app.command()
def health(
    control: ControlPath = None,
    store: StoreUrl = None,
    namespace: Namespace = "tasc",
    json: AsJson = False,
) -> None:
    """Exit with 0 only while a live runtime makes progress, or a store's work has nodes."""
    from tasc.cli import asking

    _exit(asking.show_health(control, store, namespace, json))


@app.command()
def jobs(
    store: Store,
    action: Annotated[JobAction, typer.Argument()] = JobAction.LIST,
    id: Annotated[str | None, typer.Argument(metavar="ID", help="A job or a group.")] = None,
    status: Annotated[
        str | None, typer.Option("--status", metavar="STATUS", help="List only these.")
    ] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="List only this pool.")] = None,
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="List only its jobs.")
    ] = None,
    error: Annotated[
        str | None, typer.Option(metavar="TEXT", help="List those whose error has it.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="List only this partition.")
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="An id, key, partition or text in the arguments."),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**6, help="List so many.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="ID", help="List older ones.")] = None,
    namespace: Namespace = "tasc",
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List a store's newest jobs, or show, retry or cancel one."""
    from tasc.cli import asking
    from tasc.cli.serving import open_store
    from tasc.jobs.request import read_filter

    if (id is None) != (action is JobAction.LIST):
        raise typer.BadParameter("list takes no ID, and the other actions need one")
    wanted = read_filter("--", function=function, error=error, partition=partition, search=search)
    stored = open_store(store, namespace)
    if id is None:
        _exit(asking.list_jobs(stored, pool, status, limit, before, wanted, json))
    else:
        _exit(asking.on_job(stored, action.value, id, json))


@app.command()
def schema() -> None:
    """Print the SQL that creates or migrates a PostgreSQL store, for applying by hand."""
    from tasc.durable.job_store import schema_for_postgres

    print(schema_for_postgres())


@app.command()
def web(
    store: Store,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve it.")
    ] = DASHBOARD_ADDRESS,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no action.")] = False,
    namespace: Namespace = "tasc",
) -> None:
    """Serve the dashboard of a store. It needs no live node."""
    from tasc.cli.serving import serve_store

    serve_store(store, namespace, listen, read_only)


def _exit(is_ok: bool) -> None:
    raise typer.Exit(0 if is_ok else 1)
