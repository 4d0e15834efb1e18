"""The HTTP server of the setting `metrics`."""

import dataclasses
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from supervisors import Actor, Child, Node
from supervisors.lowlevel import Described
from tasc.engine.engine import Engine
from tasc.errors import TascError
from tasc.log import log
from tasc.metrics.collecting import EngineCollector
from tasc.settings.options import Address


class MetricsServer:
    def __init__(self, engine: Engine, address: Address) -> None:
        self.address, self._registry = address, CollectorRegistry()
        self._registry.register(EngineCollector(lambda: engine))
        ProcessCollector(registry=self._registry)
        self._server: Any = None

    def child_spec(self) -> Child:
        return Child("metrics", MetricsNode, (self,), evict_after="never")

    def open(self) -> None:
        self.close()
        host, port = self.address
        try:
            self._server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            problem = f"metrics cannot be served at {self.address} ({error.strerror})"
            raise TascError(f"{problem}; name a free port of this host") from None
        self.address = Address(host, self._server.server_port)
        log.info("metrics_served", url=f"http://{self.address}/metrics")

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.shutdown()
            server.server_close()


class MetricsNode(Actor, Described):
    """Opens the port afresh at each start."""

    registered = False

    def __init__(self, server: MetricsServer) -> None:
        super().__init__()
        self._server = server

    def on_start(self) -> None:
        self._server.open()

    def describe(self, node: Node, limit: int | None) -> Node:
        return dataclasses.replace(node, detail=f"http://{self._server.address}/metrics")
