"""Users' values as JSON: exactly for a store, and readably for scripts."""
