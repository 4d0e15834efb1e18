from tests.tasks.conftest import clock, inbox, logs, new_runtime, pytest_generate_tests, rt

__all__ = ["clock", "inbox", "logs", "new_runtime", "pytest_generate_tests", "rt"]
