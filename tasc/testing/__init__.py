"""For the tests of a program that uses tasc."""

from tasc.testing.clock import ManualClock
from tasc.testing.helpers import as_current, running

__all__ = ["ManualClock", "as_current", "running"]
