from tests.tasks.conftest import clock, logs, new_runtime, pytest_generate_tests, rt

__all__ = ["clock", "logs", "new_runtime", "pytest_generate_tests", "rt"]
