"""The SQL of run histories and of rates.

A run's `number` counts the failures of its task, or its other runs. `position` orders all runs.
"""

from tasc.store.phrases import NOW, among, each, text, whole

RUNS_IN_A_COMMIT = 2**24

_COMMIT = """(SELECT rev, token FROM tasc_log WHERE namespace = :namespace
    ORDER BY rev DESC LIMIT 1) AS newest"""
_OF_TASK = "namespace = :namespace AND task = its_task AND failed = its_kind"
_LAST_NUMBER = f"(SELECT number FROM tasc_run WHERE {_OF_TASK} ORDER BY number DESC LIMIT 1)"


def _rows(parameter: str, *columns: str) -> str:
    # Each `LIMIT` makes SQLite work a value out once, and not at each use.
    values = f"(SELECT w.value FROM {each(parameter)} LIMIT {RUNS_IN_A_COMMIT}) AS w"
    columns = (f"{text(0)} AS its_task", f"{whole(1)} AS its_kind", *columns)
    return f"(SELECT {', '.join(columns)} FROM {values} LIMIT {RUNS_IN_A_COMMIT}) AS given"


_NEW = _rows(
    "runs",
    f"{whole(2)} AS place_in_task",
    f"{text(3)} AS its_scheduler",
    f"{whole(4)} AS place_in_commit",
    f"{text(5)} AS its_body",
)
ADD = f"""INSERT INTO tasc_run SELECT :namespace, its_task, its_kind,
    coalesce({_LAST_NUMBER}, 0) + place_in_task, its_scheduler,
    rev * {RUNS_IN_A_COMMIT} + place_in_commit, its_body
    FROM {_NEW} CROSS JOIN {_COMMIT} WHERE token = :token"""
_SURPLUS = f"""SELECT tasc_run.{{row_id}} FROM {_rows("kept", f"{whole(2)} AS keep")}
    CROSS JOIN tasc_run WHERE {_OF_TASK} AND number <= {_LAST_NUMBER} - keep"""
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
