"""What a stored job writes while it runs: its progress, and its end in a transaction of its own.

`finish` runs where the job's connection is, which may be a worker process. So the job's pool only
prepares the statement, and afterwards asks the store whether it was committed.
"""

import functools
from typing import Literal, NamedTuple

from tasc.durable.job_store import JobStore, driver_for, in_schema
from tasc.execution.call import Aborted, Call
from tasc.execution.env import off_the_loop
from tasc.store.connections import announce
from tasc.store.database import NOW, Rows, Statement

NO_LONGER_THE_JOBS = (
    "this attempt is no longer the job's: it has finished already, or it was aborted, "
    "timed out or was lost with its node; let the transaction roll back"
)

_IS_CLAIMED = "id = CAST(:id AS UUID) AND claim = :token"

SAVE_PROGRESS = f"""
    UPDATE tasc_job SET progress = :progress, saves = coalesce(saves, 0) + 1 WHERE {_IS_CLAIMED}"""

# It always leaves a mark, since the job may gain a dependant before the commit.
FINISH = f"""
    UPDATE tasc_job SET status = 'success', history = history || ' success@' || {NOW},
        claim = claim + 1, owner = NULL, outcome = 'success', to_settle = 1, result = :result,
        error = NULL, ended = {NOW}, purge_at = {NOW} + CAST(:keep AS DOUBLE PRECISION)
    WHERE {_IS_CLAIMED} RETURNING 1"""

# It never waits for the transaction, and there is no row once the job has been purged.
FATE = """
    SELECT coalesce((
        SELECT CASE WHEN claim = :token THEN 'rolled back'
            WHEN outcome = 'success' THEN 'committed' ELSE 'lost' END
        FROM tasc_job WHERE id = CAST(:id AS UUID) FOR UPDATE SKIP LOCKED), 'open')
    FROM tasc_job WHERE id = CAST(:id AS UUID)"""

Fate = Literal["open", "committed", "rolled back", "lost"]
"""Of the transaction in which an attempt has called `finish`."""


def fate_in(rows: Rows) -> Fate:
    return rows[0][0] if rows else "committed"


def save_progress(store: JobStore, **values: object) -> None:
    """Under the shared lock, or a rescue or an abort might take its row's lock for a `finish`."""
    statement = SAVE_PROGRESS, store.values(**values)
    store.connections.use(lambda database: database.write([statement], store.lock(is_shared=True)))
    if store.clock is not None:  # In real time, those who watch the job poll.
        announce(store.topic)


class Finishing(NamedTuple):
    """It can be sent to a worker process."""

    statement: Statement
    identifying: str
    """Asks a connection where it leads, which is needless if it has one of the `addresses`."""
    addresses: frozenset[object]


def prepare(store: JobStore, **values: object) -> Finishing:
    home = store.find_home()
    statement = in_schema(FINISH, home.schema), store.values(**values)
    return Finishing(statement, home.identifying, frozenset(home.addresses))


def finish(call: Call, result: object, connection: object) -> None:
    finishing: Finishing = call.ask_pool("prepare_finish", result)
    driver = driver_for(connection, False, "`await afinish`")
    address = driver.address()
    if address not in finishing.addresses:
        call.ask_pool("check_leads_home", address, driver.run(finishing.identifying, {}))
    call.ask_pool("begin_finish")
    _check_was_claimed(driver.run(*finishing.statement))


async def afinish(call: Call, result: object, connection: object) -> None:
    preparing = functools.partial(call.ask_pool, "prepare_finish", result)
    finishing: Finishing = await off_the_loop(preparing)
    driver = driver_for(connection, True, "`finish`")
    address = await driver.address()
    if address not in finishing.addresses:
        identity = await driver.run(finishing.identifying, {})
        await off_the_loop(functools.partial(call.ask_pool, "check_leads_home", address, identity))
    call.ask_pool("begin_finish")
    _check_was_claimed(await driver.run(*finishing.statement))


def _check_was_claimed(finished: Rows) -> None:
    if not finished:
        raise Aborted(NO_LONGER_THE_JOBS)
