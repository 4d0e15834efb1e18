from tests.store.conftest import clock, logs, nodes, url

__all__ = ["clock", "logs", "nodes", "url"]
