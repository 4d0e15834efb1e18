"""The logger of all of tasc's events."""

from supervisors.lowlevel import Log

log = Log("tasc")
