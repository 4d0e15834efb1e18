"""Supervisors, and the links and monitors between actors."""
