"""The SQL of what all nodes have done lately. Each adds its sample to the row of that time."""

FIELDS = ("slot", "runs", "failures", "timed", "lateness", "waiting", "stored_waiting")
KEPT_SLOTS = 360

_SUMS = ", ".join(f"{each} = tasc_activity.{each} + excluded.{each}" for each in FIELDS[1:-1])
# Every node counts the same stored jobs, so those are not added up.
ADD = f"""INSERT INTO tasc_activity VALUES (:namespace, :{", :".join(FIELDS)})
    ON CONFLICT (namespace, slot) DO UPDATE SET {_SUMS},
    stored_waiting = {{greatest}}(tasc_activity.stored_waiting, excluded.stored_waiting)"""
TRIM = f"""DELETE FROM tasc_activity WHERE namespace = :namespace
    AND slot <= CAST(:slot AS BIGINT) - {KEPT_SLOTS}"""
READ = f"SELECT {', '.join(FIELDS)} FROM tasc_activity WHERE namespace = :namespace ORDER BY slot"
