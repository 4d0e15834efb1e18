"""A line that can no longer be given, and that a store already holds."""

import pytest

import tasc
from tasc import schedules as forms
from tests.tasks.kit import start


def test_a_stored_wide_step_runs_is_shown_and_outlasts_an_edit(sqlite_url, clock, monkeypatch):
    with monkeypatch.context() as patch, tasc.Runtime(sqlite_url, clock=clock) as earlier:
        patch.setattr(forms, "check_steps", lambda _line: None)
        start(earlier)
        earlier.schedule("job", "a", cron="*/90 * * * *", detached=True)
        clock.advance()
    with tasc.Runtime(sqlite_url, clock=clock, lease="1m") as rt:
        start(rt)
        clock.advance("2h")
        assert rt.task("job", "a").state == 2
        rt.client.reschedule("job", "a", timezone="Asia/Tokyo")
        clock.advance("1h")
        words = f"{tasc.Cron('@hourly').describe()} (Asia/Tokyo)"
        assert rt.task("job", "a").schedule == rt.client.task("job", "a").schedule == words
        assert rt.task("job", "a").state == 3
        with pytest.raises(tasc.InvalidSetting, match="wider than"):
            rt.client.reschedule("job", "a", cron="*/91 * * * *")
