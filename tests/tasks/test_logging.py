from tests.tasks.kit import count, fail, named, play, run_program, start

CRASHING = """
    import tasc

    def divide():
        return 1 / 0

    with tasc.Runtime() as rt:
        name = rt.start_scheduler(
            tasc.periodic(divide), interval=0, timeout="1m", evict_after=1
        )
        for subscription in [rt.schedule(name, f"task-{{n}}") for n in range({tasks})]:
            try:
                subscription.get()
            except tasc.TaskEvicted:
                pass
"""


def test_each_change_in_the_life_of_a_task_is_one_event_and_a_run_is_none(logs, rt, clock):
    start(rt, play(count, count, count, "stop"))
    rt.schedule("job", "a")
    clock.advance("2s")
    for command in (rt.pause, rt.trigger, rt.resume):
        command("job", "a")
        clock.advance()
    clock.advance("1s")
    rt.stop()
    logs = [entry for entry in logs if entry["event"] != "store_connected"]
    assert [entry["event"] for entry in logs] == [
        "runtime_starting",
        "runtime_started",
        "scheduler_started",
        "task_started",
        "task_paused",
        "task_triggered",
        "task_resumed",
        "task_stopped",
        "runtime_stopping",
        "scheduler_stopped",
        "runtime_stopped",
    ]
    assert {(entry["scheduler"], entry["task_id"]) for entry in logs[3:8]} == {("job", "a")}


def test_crashes_evictions_and_failed_inits_are_errors_that_name_the_task(logs, rt, clock):
    start(rt, fail, init=play(fail, "nochange"), evict_after=2)
    for _ in range(2):
        rt.schedule("job", "a")
    clock.advance("2s")
    errors = [entry for entry in logs if entry["log_level"] == "error"]
    events = ["init_failed", "task_crashed", "task_crashed", "task_evicted"]
    assert [entry["event"] for entry in errors] == events
    assert {(entry["task_id"], entry["error"]) for entry in errors} == {("a", "ValueError: boom")}
    assert (errors[1]["streak"], errors[1]["backoff"]) == (1, "100ms")
    assert isinstance(errors[1]["exc_info"], ValueError)


def test_crashes_beyond_the_first_ten_in_a_window_are_only_counted(logs, rt, clock):
    start(rt, fail, interval="1m")
    for task_id in range(25):
        rt.schedule("job", task_id)
    clock.advance("70s")
    [entry] = named(logs, "log_events_suppressed")
    assert (len(named(logs, "task_crashed")), entry["count"]) == (10, 15)


def test_with_no_logging_set_up_a_crash_shows_its_task_and_traceback_on_stderr_once():
    program = run_program(CRASHING.format(tasks=1))
    assert program.stdout == ""
    assert "task_crashed scheduler='divide' task_id='task-0'" in program.stderr
    assert program.stderr.count("Traceback") == program.stderr.count("in divide") == 1


def test_a_thousand_tasks_that_crash_together_do_not_flood_stderr():
    program = run_program(CRASHING.format(tasks=1000))
    assert 0 < program.stderr.count("Traceback") <= 20
    assert "log_events_suppressed" in program.stderr
