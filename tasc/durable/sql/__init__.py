"""The SQL of stored jobs, for both databases. `:name` is a parameter, and `{name}` a dialect's.

On PostgreSQL each namespace has one lock for its jobs. A turn that only finishes and claims shares
it. Whatever reads one job to move another takes it alone: settling, limits, rescue and cancelling.
Queueing takes no lock and updates no row, so a caller's open transaction never holds up a node.

The tables are made in `tasc.store.migrations`.

A row of `tasc_job` with no handler is a group, whose `grp` is its own id and whose status is `open`
until it undoes or ends. An undo takes its member's row through `waiting` and `doing` again.

| column | meaning |
|---|---|
| `claim` | Rises whenever an attempt starts or ends. An outcome counts only under its own claim. |
| `owner` | The session that runs the attempt. |
| `deadline` | When a job is cancelled, or when a group stops waiting for abandoned attempts. |
| `outcome`, `ended` | How and when the job itself ended. An undo changes neither. |
| `attempts`, `error` | Of the job, and then of its undo, which moves the former to `own_…`. |
| `lost`, `suspect` | Attempts lost with their node, and whether the job may be what kills nodes. |
| `undo` | 0 if it has none, 1 if its undo needs a result, and 2 if it has `undo_unknown`. |
| `doubt` | 1 if an attempt that gave no result may have had its effect. |
| `abandoned` | The claims of attempts that were cut off and may still run, each as ` 7;`. |
| `unknown` | 1 if its group ended without knowing whether it had its effect. |
| `reason` | Why a job was cancelled. Of a group, the member that failed first. |
| `to_settle` | Its dependants or its group have yet to hear of it: see `settling`. |
| `takes` | The arguments that stand for the results of other jobs. |
| `history` | Each status and its time, as in `waiting@1735689600.5 doing@1735689601`. |
"""
