"""Queries and actions on a live runtime. Nothing here knows of a socket or a terminal."""
