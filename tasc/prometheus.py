"""A runtime's figures for Prometheus. It needs the `prometheus` extra."""

from tasc.metrics import EngineCollector
from tasc.runtime import Runtime, launcher_of

__all__ = ["Collector"]


class Collector(EngineCollector):
    """For `REGISTRY.register`. It labels by scheduler, pool or function, and never by task."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(lambda: launcher_of(runtime).engine)
