"""Users' values as JSON: exactly for a store, and readably for scripts."""

MAX_BYTES = 2**20
"""The most that a store keeps of one value."""
