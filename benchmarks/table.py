"""The rows of the benchmark: what is measured, and what it stands beside."""

from __future__ import annotations

from typing import NamedTuple

SQLITE, POSTGRES = "a new SQLite file", "a new PostgreSQL database"
APS, PYKKA, THREADS = "APScheduler", "pykka", "ThreadPoolExecutor"
PROCESSES = "ProcessPoolExecutor"
PGQUEUER, HUEY, DBOS, PROCRASTINATE = "PgQueuer", "huey", "DBOS", "procrastinate"
PEERS = {APS, PYKKA, THREADS, PROCESSES, PGQUEUER, HUEY, DBOS, PROCRASTINATE}
LAST_RELEASE, LAST_RELEASE_COMMIT = "tasc 0.2", "1180675"

Measurement = tuple[object, ...]
"""The name of a function, and its arguments. `LAST_RELEASE` before them runs it on that code."""


class Row(NamedTuple):
    work: str
    unit: str
    figure: str
    ours: Measurement
    beside: str = ""
    theirs: Measurement = ()
    their_figure: str = ""


def _beside_apscheduler(name: str, ours: Measurement, *rows: tuple[str, str, str]) -> list[Row]:
    theirs = (f"peer.{name}", *ours)
    return [Row(*row, (f"tasks.{name}", *ours), APS, theirs) for row in rows]


def _beside_last_release(work: str, unit: str, figure: str, *ours: object) -> Row:
    return Row(work, unit, figure, ours, LAST_RELEASE, (LAST_RELEASE, *ours))


def _stored_before(name: str, store: str) -> list[Row]:
    return [
        _beside_last_release(f"{name}: committed runs", "runs/s", "rate", "tasks.flat_out", store),
        _beside_last_release(
            "… durable jobs, a pool of 100", "/s", "rate", "durable.drain", store, 100
        ),
    ]


def _scheduling(work: str, has_init: bool, paused: bool) -> Row:
    ours, theirs = ("tasks.idle", 100_000, has_init), ("peer.idle", 100_000, paused)
    return Row(work, "s", "schedule_s", ours, APS, theirs)


def _fan(work: str, big: tuple[int, int], small: tuple[int, int]) -> list[Row]:
    return [
        Row(f"{work}: {step}", "s", step, ("tasks.fan", *big), "a tenth", ("tasks.fan", *small))
        for step in ("join", "deliver", "leave")
    ]


def _waiting(work: str, *args: object) -> list[Row]:
    return [
        Row(work, "runs/s", "rate", ("tasks.waiting", *args)),
        Row("… a neighbour's p99 lateness", "ms", "neighbour_p99_ms", ("tasks.waiting", *args)),
    ]


def _pair(work: str, unit: str, figure: str, function: str, peer: str) -> Row:
    return Row(work, unit, figure, (function, True), peer, (function, False))


def _tenfold(work: str, unit: str, figure: str, function: str, count: int) -> Row:
    return Row(work, unit, figure, (function, count), "a tenth", (function, count // 10))


def _on_store(name: str, store: str) -> list[Row]:
    killed = ("nodes.killed", store)
    return [
        *_beside_apscheduler("flat_out", (store,), (f"{name}: committed runs", "runs/s", "rate")),
        Row(f"{name}: 3 nodes share 5,000 tasks at 1 s", "runs/s", "rate", killed),
        Row("… first takeover after `kill -9`", "s", "first_s", killed),
        Row("… until all its tasks have run again", "s", "last_s", killed),
        Row("… an idle node's CPU", "%", "idle_percent", killed),
    ]


def _growth(name: str, store: str, stretch: str) -> Row:
    work, measurement = (
        f"{name}: size with 5,000 busy tasks, after 2 x {stretch}",
        ("nodes.growth", store),
    )
    return Row(work, "MB", "second_mb", measurement, f"after {stretch}", measurement, "first_mb")


def _durable(name: str, store: str, peer: str) -> list[Row]:
    queueing = ("durable.queueing", store), peer, (f"queues.{peer.lower()}_queueing", store)
    awaited = "calls.queueing_in_a_coroutine", store
    drains = {size: ("durable.drain", store, size) for size in (100, 10)}
    theirs = {size: ("queues.pgqueuer_drain", store, size) for size in drains}
    idle = (peer, ("queues.pgqueuer_idle_start", store))
    best = [
        Row("… a pool of 10, beside batches of 100", "/s", "rate", drains[10], peer, theirs[100])
    ]
    if peer == HUEY:
        theirs, idle, best = dict.fromkeys(drains, ("queues.huey_drain", store)), (), []
    return [
        Row(f"{name}: durable jobs, a pool of 100", "/s", "rate", drains[100], peer, theirs[100]),
        Row("… a pool of 10", "/s", "rate", drains[10], peer, theirs[10]),
        *best,
        Row("… queued one at a time", "/s", "singly", *queueing),
        Row("… by `aqueue`", "/s", "singly", awaited, *queueing[1:]),
        Row("… queued in bulk", "/s", "in_bulk", *queueing),
        Row("… until an idle node starts one", "ms", "ms", ("durable.idle_start", store), *idle),
    ]


def _backlog(name: str, store: str) -> list[Row]:
    drain = ("durable.drain", store, 100)
    million = (*drain, 10**6), "30,000 waiting", drain
    rescue = ("durable.rescue", store)
    return [
        Row(f"{name}: drained with a million waiting", "/s", "rate", *million),
        Row("… the node's memory then", "MB", "megabytes", *million),
        Row("… run again after `kill -9`, lease 5 s", "s", "seconds", rescue),
    ]


def _partitions() -> list[Row]:
    drain, small = ("partitions.drain", POSTGRES), ("partitions.small_start", POSTGRES)
    peer_drain = PROCRASTINATE, ("partitions.procrastinate_drain", POSTGRES)
    return [
        Row("PostgreSQL: 10,000 partitions drain", "/s", "rate", drain, "none", (*drain, 0)),
        Row("… beside locks", "/s", "rate", drain, *peer_drain),
        Row("… a small customer's job starts beside another's million", "ms", "ms", small),
        Row("… at worst", "ms", "worst_ms", small),
    ]


def _waiting_for_jobs(name: str, store: str) -> list[Row]:
    waits = ("calls.waiting_for_jobs", store)
    result = f"{name}: a client's `submit().result()`", "ms", "result_ms"
    return [
        Row(*result, waits, "three commits", waits, "three_commits_ms"),
        Row("… one step of a chain", "ms", "step_ms", waits, "one commit", waits, "commit_ms"),
    ]


def _calls() -> list[Row]:
    main = ("calls.main_thread",)
    slowest = "The call that the main thread slows most", "µs", "worst_us"
    clock = "A manual clock runs 10 days on SQLite", "ms", "ms", ("calls.manual_clock", SQLITE)
    return [
        _pair(
            "`map` of 200,000 in chunks, 2 processes", "ms", "ms", "calls.chunked_map", PROCESSES
        ),
        _pair("`tell` to an `async def` actor", "µs", "tell_us", "calls.actor_messages", "plain"),
        _pair("… `ask`", "µs", "ask_us", "calls.actor_messages", "plain"),
        Row(*clock, "in memory", ("calls.manual_clock", None)),
        Row(*slowest, main, "another thread", main, "elsewhere_us"),
        *_waiting_for_jobs("SQLite", SQLITE),
        *_waiting_for_jobs("PostgreSQL", POSTGRES),
    ]


def _million(name: str, store: str) -> list[Row]:
    idle = ("dashboard.large_node", store)
    return [
        Row(f"{name}: a client stores 1,000,000 own cron lines", "/s", "stored", idle),
        Row("… a node calls each one's `init`", "/s", "planned", idle),
        Row("… its memory meanwhile", "MB", "busy_megabytes", idle),
        Row("… the next node starts", "s", "start_s", idle),
        Row("… its memory", "MB", "megabytes", idle),
        *_dashboard(f"{name}, dashboard", store),
        Row(
            f"{name}: 100,000 fall due together", "s", "seconds", ("million.burst", store, 100_000)
        ),
    ]


def _crowd() -> list[Row]:
    crowd = ("million.crowd", POSTGRES, 40)
    return [
        Row("PostgreSQL: 40 idle nodes, connections of each", "", "connections", crowd),
        Row("… transactions of each", "/s", "rate", crowd),
    ]


def _messages(name: str, store: str) -> list[Row]:
    backlog = ("messages.backlog", store, 300_000, 1000)
    asks, backlogs = [("messages.ask", store)], [backlog]
    if store == POSTGRES:
        asks += [DBOS, ("dbos_peer.ask", store)]
        backlogs += [DBOS, ("dbos_peer.backlog", store, 20_000, 1000)]
    return [
        Row(f"{name}: `ask` from another process", "ms", "ms", *asks),
        Row("… `tell`, one at a time", "/s", "singly", *asks),
        Row("… `tell`, in batches", "/s", "sent", *backlogs),
        Row("… a backlog over 1,000 actors is handled", "/s", "rate", *backlogs),
    ]


def _actors(name: str, store: str) -> list[Row]:
    million = ("messages.backlog", store, 1_000_000, 1_000_000)
    return [
        Row(f"{name}: 1,000,000 actors are made by their messages", "/s", "rate", million),
        Row("… the node's memory, at most", "MB", "megabytes", million),
    ]


def _customers(name: str, store: str) -> list[Row]:
    many = ("customers.own_lines", store, 100_000)
    tenfold = many, "a tenth", ("customers.own_lines", store, 10_000)
    shared = ("customers.shared", store)
    return [
        Row(f"{name}: schedule 100,000 own cron lines", "s", "schedule_s", *tenfold),
        Row("… memory", "MB", "megabytes", *tenfold),
        Row("… a client's edit", "ms", "edit_ms", *tenfold),
        Row("… until it is in force, at worst", "s", "in_force_s", many),
        Row("… reading a task's history", "ms", "history_ms", *tenfold),
        Row(
            f"{name}: `spread`, the busiest of 3",
            "tasks",
            "busiest",
            shared,
            "a third",
            shared,
            "share",
        ),
        Row("… under a `rate`", "runs/s", "rate", shared, "allowed", shared, "allowed"),
    ]


def _history(name: str, store: str) -> Row:
    kept, none = (("tasks.flat_out", store, history) for history in (20, 0))
    return Row(f"{name}: runs, each in the history", "runs/s", "rate", kept, "with none", none)


def _dashboard(name: str, store: str | None) -> list[Row]:
    node = ("dashboard.large_node", store)
    late = "… a neighbour's p99 lateness", "ms", "neighbour_p99_ms"
    return [
        Row(f"{name}: the slowest page's median", "ms", "median_ms", node),
        Row("… the slowest answer of all", "ms", "worst_ms", node),
        Row("… until the first counts are in", "s", "whole_s", node),
        Row(*late, node, "no tab", node, "alone_p99_ms"),
    ]


GROUPS = {
    "throughput": _beside_apscheduler("flat_out", (), ("1,000 tasks flat out", "runs/s", "rate")),
    "release": [
        _beside_last_release("1,000 tasks flat out", "runs/s", "rate", "tasks.flat_out"),
        _beside_last_release("Stopping 100,000 tasks", "s", "stop_s", "tasks.idle", 100_000),
        _beside_last_release(
            "SQLite: runs that store 10 KB each", "runs/s", "rate", "tasks.large_states", SQLITE
        ),
    ],
    "release-stored": [*_stored_before("SQLite", SQLITE), *_stored_before("PostgreSQL", POSTGRES)],
    "calls": _calls(),
    "steady": _beside_apscheduler(
        "steady",
        (),
        ("10,000 tasks each second", "runs/s", "rate"),
        ("… p99 lateness", "ms", "p99_ms"),
        ("… CPU for each run", "µs", "cpu_us"),
    ),
    "idle": [
        *_beside_apscheduler(
            "idle",
            (100_000, False),
            ("100,000 tasks: schedule until ready", "s", "schedule_s"),
            ("… memory for each", "B", "bytes_each"),
            ("… CPU while idle", "%", "cpu_percent"),
            ("… threads", "", "threads"),
            ("… stop", "s", "stop_s"),
        ),
        _scheduling("… schedule, beside a paused peer", has_init=False, paused=True),
        _scheduling("… schedule, with `__init__` and `init`", has_init=True, paused=False),
    ],
    "tuned": [
        Row(
            work,
            "s",
            "schedule_s",
            ("tasks.idle", 10**5, False, True),
            APS,
            ("peer.idle", 10**5, paused, True),
        )
        for work, paused in [
            ("100,000 tasks: schedule, both collectors tuned", False),
            ("… beside a paused peer", True),
        ]
    ],
    "slim": [
        Row(
            "A task with an `init` and a subscriber", "B", "bytes_each", ("tasks.subscribed", 10**5)
        )
    ],
    "large": _beside_apscheduler(
        "large_states", (SQLITE,), ("SQLite: runs that store 10 KB each", "runs/s", "rate")
    ),
    "pollers": _beside_apscheduler(
        "pollers",
        (),
        ("5,000 coroutine pollers", "runs/s", "rate"),
        ("… p99 lateness", "ms", "p99_ms"),
    ),
    "processes": [
        *(
            Row(*row, ("crunch.ours",), APS, ("crunch.theirs",))
            for row in [
                ("200 tasks compute 20 ms in `process_pool`", "s", "all_s"),
                ("… until each process has given a result", "s", "boot_s"),
                ("… the processes' memory", "MB", "megabytes"),
            ]
        ),
        Row("… timeouts, at 500 ms", "", "timeouts", ("crunch.ours",)),
    ],
    "million": [
        _tenfold("1,000,000 tasks: schedule until ready", "s", "schedule_s", "tasks.idle", 10**6),
        _tenfold("… memory", "MB", "megabytes", "tasks.idle", 10**6),
    ],
    "fan": [
        *_fan("1 task, 10,000 subscribers", (1, 10_000), (1, 1000)),
        *_fan("100,000 tasks, 1 subscriber", (100_000, 1), (10_000, 1)),
    ],
    "waiting": [
        *_waiting("5,000 coroutines wait 100 ms each second", 5000, 0.1, True),
        *_waiting("1,000 tasks block 50 ms each second", 1000, 0.05, False),
    ],
    "tree": [
        Row("`tasc tree` over 100,000 tasks", "s", "seconds", ("tasks.tree",)),
        Row("… a neighbour's worst lateness", "ms", "neighbour_worst_ms", ("tasks.tree",)),
    ],
    "actors": [
        _pair("Actor `tell`", "/s", "tell", "actors.messages", PYKKA),
        _pair("Actor `ask`", "/s", "ask", "actors.messages", PYKKA),
        _tenfold("Start and stop 100,000 children", "s", "seconds", "actors.start_and_stop", 10**5),
    ],
    "registry": [
        _tenfold("Register 100,000 names", "s", "names_s", "actors.registry", 10**5),
        _tenfold("… publish to them all", "s", "publish_s", "actors.registry", 10**5),
        _tenfold("… objects left once they have ended", "", "left", "actors.registry", 10**5),
        Row(
            *("10,000 async actors wait", "threads", "threads", ("actors.waiting", 10_000)),
            *("10", ("actors.waiting", 10)),
        ),
    ],
    "jobs": [
        _pair("No-op jobs, all submitted first", "/s", "together", "jobs.no_ops", THREADS),
        _pair("No-op jobs, one at a time", "/s", "singly", "jobs.no_ops", THREADS),
        _pair(
            "A million waiting jobs: memory for each", "B", "bytes_each", "jobs.backlog", THREADS
        ),
        _tenfold("A chain of 100,000 jobs", "s", "seconds", "jobs.chain", 100_000),
    ],
    "import": [
        Row(
            *("`from tasc import *`", "ms", "ms", ("measure.import_time", "from tasc import *")),
            *(APS, ("measure.import_time", "import apscheduler.schedulers.background")),
        ),
        Row(
            *("`tasc --help`", "ms", "ms", ("measure.command_time", "-m", "tasc", "--help")),
            *("`import typer`", ("measure.command_time", "-c", "import typer")),
        ),
    ],
    "sqlite": _on_store("SQLite", SQLITE),
    "postgres": _on_store("PostgreSQL", POSTGRES),
    "sqlite-schedules": _customers("SQLite", SQLITE),
    "postgres-schedules": _customers("PostgreSQL", POSTGRES),
    "sqlite-million": _million("SQLite", SQLITE),
    "postgres-million": [*_million("PostgreSQL", POSTGRES), *_crowd()],
    "messages": [*_messages("SQLite", SQLITE), *_messages("PostgreSQL", POSTGRES)],
    "million-actors": [*_actors("SQLite", SQLITE), *_actors("PostgreSQL", POSTGRES)],
    "history": [_history("SQLite", SQLITE), _history("PostgreSQL", POSTGRES)],
    "sqlite-jobs": _durable("SQLite", SQLITE, HUEY),
    "postgres-jobs": _durable("PostgreSQL", POSTGRES, PGQUEUER),
    "backlog": [*_backlog("SQLite", SQLITE), *_backlog("PostgreSQL", POSTGRES)],
    "partitions": _partitions(),
    "dashboard": _dashboard("In memory", None),
    "growth": [_growth("SQLite", SQLITE, "15 s"), _growth("PostgreSQL", POSTGRES, "125 s")],
}
RUN_ONCE = {
    *("growth", "million", "million-actors", "backlog", "partitions"),
    *("sqlite-million", "postgres-million"),
}
"""These take minutes."""
QUICK = ["throughput", "release", "calls", "actors", "jobs", "sqlite-jobs", "postgres-jobs"]
