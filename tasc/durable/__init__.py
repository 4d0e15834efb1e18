"""Pools whose jobs are rows in a store, so that any process may queue them and any node run them.

`durable_pool` turns calls into `rows`, and the `JobStore` writes, reads and steers those with
`client_sql`. On a node the `Runner` claims them with `node_sql`, for each pool's `Consumer`, which
calls them and reports their outcomes. `futures` keeps the callers' handles fresh.
"""
