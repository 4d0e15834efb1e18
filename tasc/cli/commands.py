"""The commands and their flags."""

import functools
import itertools
import re
import time
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from tasc.admin.commands import AdminRequest, answer
from tasc.cli import checking, jobs, logs, serving, web
from tasc.cli.targets import Namespace, open_runtime, open_store
from tasc.console.client import Replies, Transport, over_socket
from tasc.console.screen import Screen
from tasc.runtime import launcher_of
from tasc.schedules.cron import Cron, read_line
from tasc.schedules.zones import read_zone
from tasc.settings import options
from tasc.settings.durations import to_seconds

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Target = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file, or MODULE:RUNTIME.")]
LogFormat = Annotated[logs.Format, typer.Option(case_sensitive=False, help="Of each log line.")]
LogLevel = Annotated[logs.Level, typer.Option(case_sensitive=False, help="The least to log.")]
ControlPath = Annotated[Path | None, typer.Option(metavar="PATH", help="The control socket.")]
StoreUrl = Annotated[str | None, typer.Option(metavar="URL", help="Ask a store, and no node.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]

HEALTH_TIMEOUT = 5.0


def _print_version(wanted: bool) -> None:
    if wanted:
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
    log_format: LogFormat = logs.Format.TEXT,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Run a config file or a module's runtime. Messages go to stdout, and logs to stderr."""
    seconds = None if duration is None else options.read_one("--for", duration, to_seconds)
    logs.send_to_stderr(log_format, log_level)
    how = serving.How(seconds, json, repl, control, dashboard, log_format is logs.Format.JSON)
    raise typer.Exit(serving.serve(config, how))


@app.command()
def check(config: Target) -> None:
    """Check a config file or a module's runtime, and show what would run and when."""
    logs.send_to_stderr()
    whole = launcher_of(open_runtime(config)).check()
    print("\n".join(checking.describe(config, whole, time.time())))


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
    zone = options.read_one("--timezone", timezone, read_zone)
    line = options.read_one("cron", cron, read_line)
    start = datetime.now(zone) if after is None else options.read_one("--after", after, _read_time)
    start = start if start.tzinfo else start.replace(tzinfo=zone)
    for due in itertools.islice(Cron(line, zone).times_after(start.timestamp()), count):
        print(datetime.fromtimestamp(due, zone).isoformat())


@app.command()
def repl(
    control: ControlPath = None,
    store: StoreUrl = None,
    namespace: Namespace = "tasc",
    json: AsJson = False,
) -> None:
    """Attach to a live runtime, or to a store. It reads commands from a pipe too."""
    from tasc.console.repl import converse

    ask = _transport(control, store, namespace)
    list(ask(AdminRequest("help")))  # So that a wrong path is refused before the first prompt.
    raise typer.Exit(0 if converse(Screen(ask, json)) else 1)


@app.command()
def runs(
    path: Annotated[str, typer.Argument(help="A scheduler, or scheduler/task.")] = "",
    failed: Annotated[bool, typer.Option("--failed", help="Only failures, in full.")] = False,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=999_999, help="How many.")] = 20,
    control: ControlPath = None,
    store: StoreUrl = None,
    namespace: Namespace = "tasc",
    json: AsJson = False,
) -> None:
    """List past runs, from a live runtime or from a store."""
    request = AdminRequest("runs", f"-n {limit} {'--failed ' * failed}{path}")
    raise typer.Exit(
        0 if Screen(_transport(control, store, namespace), json).perform(request) else 1
    )


@app.command()
def tree(
    path: Annotated[str, typer.Argument(help="Draw only this part.")] = "",
    watch: Annotated[bool, typer.Option("--watch", help="Redraw it each second.")] = False,
    control: ControlPath = None,
    json: AsJson = False,
) -> None:
    """Draw a live runtime's supervision tree."""
    screen = Screen(over_socket(control), json)
    raise typer.Exit(
        0 if (screen.watch if watch else screen.perform)(AdminRequest("tree", path)) else 1
    )


@app.command()
def health(control: ControlPath = None, json: AsJson = False) -> None:
    """Exit with 0 only while a live runtime makes progress."""

    def ask(request: AdminRequest) -> Replies:  # With --json, finding no runtime is JSON too.
        return over_socket(control, HEALTH_TIMEOUT)(request)

    raise typer.Exit(0 if Screen(ask, json).perform(AdminRequest("health")) else 1)


app.command()(jobs.jobs)
app.command()(jobs.schema)
app.command()(web.web)


def with_bare_flags_filled(words: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, as that of `--web` may."""
    pairs = itertools.zip_longest(words, words[1:], fillvalue="")
    return [
        f"--web={web.DEFAULT_ADDRESS}"
        if word == "--web" and not re.fullmatch(r"(.*:)?\d+", following)
        else word
        for word, following in pairs
    ]


def _transport(control: Path | None, store: str | None, namespace: str) -> Transport:
    if store is None:
        return over_socket(control)
    if control is not None:
        raise typer.BadParameter("give --control or --store, and not both")
    stored = open_store(store, namespace)
    stored.tasks.nodes()  # So that a store that fails is refused at once.
    return functools.partial(answer, stored)


def _read_time(text: str) -> datetime:
    moment = options.iso_time(text)
    if not 1970 <= moment.year < 9000:
        raise ValueError("use a year from 1970 to 8999")
    return moment
