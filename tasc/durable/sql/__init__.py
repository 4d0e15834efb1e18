"""The SQL of stored jobs, for both databases. `:name` is a parameter, and `{name}` a dialect's.

On PostgreSQL each namespace has one lock for its jobs. A turn that only finishes and claims shares
it. Whatever reads one job to move another takes it alone: settling, limits, rescue and cancelling.
Queueing takes no lock and updates no row, so a caller's open transaction never holds up a node.
"""
