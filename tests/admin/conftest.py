from tests.console.conftest import clock, folder, gate, operator, rt, served

__all__ = ["clock", "folder", "gate", "operator", "rt", "served"]
