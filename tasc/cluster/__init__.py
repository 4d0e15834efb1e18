"""Tasks that several nodes share through a store.

Each node mirrors the store's records by reading its log. What the node wants changed is an
intent, which `edits` turns into writes against the mirror. If a version has moved meanwhile the
store refuses them, and they are worked out again. Nothing takes effect, on any node, until it
comes back through the log.
"""
