"""The SQL of run histories and of rates. Nodes of format 1 never read these tables.

A run's `number` counts the failures of its task, or its other runs. `position` orders all runs.
"""

from tasc.store.phrases import NOW, among, each, text, whole

RUNS_IN_A_COMMIT = 2**24

CREATE = (
    """CREATE TABLE IF NOT EXISTS tasc_run (
        namespace TEXT NOT NULL, task TEXT {bytewise} NOT NULL, failed INTEGER NOT NULL,
        number BIGINT NOT NULL, scheduler TEXT {bytewise} NOT NULL, position BIGINT NOT NULL,
        body TEXT NOT NULL, PRIMARY KEY (namespace, task, failed, number))""",
    # Its condition is always true. It keeps the planner from using it to look up one task.
    """CREATE INDEX IF NOT EXISTS tasc_run_newest
        ON tasc_run (namespace, scheduler, failed, position) WHERE position >= 0""",
    """CREATE TABLE IF NOT EXISTS tasc_run_ended (
        namespace TEXT NOT NULL, task TEXT {bytewise} NOT NULL, ended DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (namespace, task))""",
    "CREATE INDEX IF NOT EXISTS tasc_run_oldest ON tasc_run_ended (namespace, ended)",
    """CREATE TABLE IF NOT EXISTS tasc_rate (
        namespace TEXT NOT NULL, scheduler TEXT NOT NULL, booked_until DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (namespace, scheduler))""",
)
ORDER_KEYS = (
    'CREATE INDEX IF NOT EXISTS tasc_record_order ON tasc_record (namespace, key COLLATE "C")'
)
"""For PostgreSQL, whose usual order of text does not keep a task's records together."""

_COMMIT = """(SELECT rev, token FROM tasc_log WHERE namespace = :namespace
    ORDER BY rev DESC LIMIT 1) AS newest"""
_OF_TASK = f"namespace = :namespace AND task = {text(0)} AND failed = {whole(1)}"
_LAST_NUMBER = f"(SELECT number FROM tasc_run WHERE {_OF_TASK} ORDER BY number DESC LIMIT 1)"

# A row is [task, failed, its place among the task's, scheduler, its place in the commit, body].
ADD = f"""INSERT INTO tasc_run SELECT :namespace, {text(0)}, {whole(1)},
    coalesce({_LAST_NUMBER}, 0) + {whole(2)}, {text(3)}, rev * {RUNS_IN_A_COMMIT} + {whole(4)},
    {text(5)} FROM {_COMMIT}, {each("runs")} WHERE token = :token"""
_SURPLUS = f"""SELECT tasc_run.{{row_id}} FROM {each("kept")} CROSS JOIN tasc_run
    WHERE {_OF_TASK} AND number <= {_LAST_NUMBER} - {whole(2)}"""
TRIM = f"DELETE FROM tasc_run WHERE {{row_id}} {among(_SURPLUS)}"

NOTE_ENDED = f"""INSERT INTO tasc_run_ended SELECT :namespace, {text(0)}, {NOW}
    FROM {_COMMIT}, {each("ended")} WHERE token = :token
    AND (SELECT 1 FROM tasc_run WHERE namespace = :namespace AND task = {text(0)} LIMIT 1) = 1
    ON CONFLICT (namespace, task) DO UPDATE SET ended = excluded.ended"""
_EXPIRED = f"""SELECT task FROM tasc_run_ended WHERE namespace = :namespace
    AND ended <= {NOW} - :keep ORDER BY ended LIMIT :most"""
ANY_EXPIRED = f"SELECT 1 FROM ({_EXPIRED}) AS expired LIMIT 1"
PURGE = (
    f"""DELETE FROM tasc_run WHERE namespace = :namespace AND task {among(_EXPIRED)}
    AND (SELECT 1 FROM tasc_record AS r WHERE r.namespace = :namespace
        AND key = (task || :suffix) {{usual_order}}) IS NULL""",
    f"DELETE FROM tasc_run_ended WHERE namespace = :namespace AND task {among(_EXPIRED)}",
)

_RUNS = (
    "SELECT position, task, body FROM tasc_run WHERE namespace = :namespace AND failed = :failed"
)
OF_TASK = f"{_RUNS} AND task = :key ORDER BY number DESC LIMIT :most"
OF_SCHEDULER = f"{_RUNS} AND scheduler = :key AND position >= 0 ORDER BY position DESC LIMIT :most"
NEXT_SCHEDULER = """SELECT scheduler FROM tasc_run WHERE namespace = :namespace
    AND scheduler > :after AND position >= 0 ORDER BY scheduler LIMIT 1"""

# It books `:seconds` of the rate, and says in how many seconds that stretch begins. Only a clock
# that was set back can have booked further ahead than `:horizon`.
BOOK = f"""INSERT INTO tasc_rate VALUES (:namespace, :scheduler, {NOW} + :seconds)
    ON CONFLICT (namespace, scheduler) DO UPDATE SET booked_until = :seconds + CASE
        WHEN tasc_rate.booked_until BETWEEN {NOW} AND {NOW} + :horizon THEN tasc_rate.booked_until
        ELSE {NOW} END
    RETURNING booked_until - :seconds - {NOW}"""
