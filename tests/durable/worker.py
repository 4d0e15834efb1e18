"""A node with a durable pool, as a program. It reports as `tests/cluster/node.py` does."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import tasc
from tasc.durable import node_sql, pace, turns

OPTIONS = json.loads(sys.argv[1])


def report(kind, task=None, **fields):
    os.write(1, json.dumps({"kind": kind, "task": task, **fields}).encode() + b"\n")


def await_file(name):
    report("began", name)
    while not Path(OPTIONS["folder"], name).exists():
        time.sleep(0.005)
    return OPTIONS["node"]


def die():
    time.sleep(0.05)  # Its neighbours start meanwhile.
    os.kill(os.getpid(), signal.SIGKILL)


def bystand():
    time.sleep(0.15)


def step(name, fails):
    time.sleep(random.uniform(0, 0.15))
    if fails:
        raise tasc.NoRetry
    report("did", name)
    return name


def undo(name, *_):
    time.sleep(random.uniform(0, 0.05))
    report("undid", name)


def deliver(customer, number, attempts):
    time.sleep(random.uniform(0, 0.03))
    if tasc.current().attempt < attempts:
        raise ConnectionError


def reindex(version):
    time.sleep(random.uniform(0, 0.1))
    return version


def tick(number):
    report("ticked", number)


def mourn(job):
    report("mourned", job.id)


def pay(number):
    import psycopg

    with psycopg.connect(OPTIONS["url"], connect_timeout=2) as connection:
        connection.execute("INSERT INTO paid VALUES (%s)", [number])
        time.sleep(random.uniform(0, 0.1))
        tasc.current().finish(number, connection=connection)
        time.sleep(random.uniform(0, 0.1))


def remove_fence():
    for name in ("REPORT_SUCCESS", "REPORT_OTHER"):
        statement, fence = getattr(node_sql, name), " AND claim = given.token"
        assert fence in statement
        setattr(node_sql, name, statement.replace(fence, ""))


if "jobs_ahead" in OPTIONS:
    pace.Pace.jobs_ahead = lambda _: OPTIONS["jobs_ahead"]
    turns.GIVE_BACK_SECONDS = 0.3
if OPTIONS.get("has_no_fence"):
    remove_fence()
with tasc.Runtime(OPTIONS["url"], node=OPTIONS["node"], lease=OPTIONS["lease"]) as rt:
    handlers = [await_file, die, bystand, step, undo, deliver, reindex, mourn, pay, tick]
    report("ready")
    rt.start_pool("p", durable=True, handlers=handlers, **OPTIONS.get("pool", {}))
    sys.stdin.read()
