"""Scheduled tasks: their behaviours, due times, actors and subscribers."""
