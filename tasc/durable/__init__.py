"""Pools whose jobs are rows in a store, so that any process may queue them and any node run them.

`sql` holds the tables and every move of a job between statuses. `JobStore` is what any process
uses to queue, read and steer, and `pool`, `job` and `group` are its public faces. On a node, the
`Runner` claims jobs for each pool's `Consumer`, which calls them and reports their outcomes.
"""
