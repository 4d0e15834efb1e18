"""A started runtime: its tree, what is in it, and its orderly stop."""
