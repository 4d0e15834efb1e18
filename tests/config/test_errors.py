import dataclasses
import itertools
import os
import re
import sys
import threading

import pytest

import tasc
from tasc.config.file import MAX_FILE_BYTES
from tasc.jobs.settings import JOB_DEFAULTS, PoolSettings
from tasc.options import RuntimeSettings
from tasc.subscriptions import Delivery
from tasc.tasks.behaviour import Settings
from tests.config.stage import CLEAN, MODULE, changed, refusal

COUNTER = "schedulers.counter"
INTERVAL = 'interval = "1m 30s"'
BEHAVIOUR = 'behaviour = "shop:Counter"'


@pytest.mark.parametrize(
    ("old", "new", "subject", "nearest"),
    [
        ("[pools.mail]", "[pool.mail]", "pool = {'mail': {'size': 5}}", "pools"),
        ("stop_timeout", "stoptimeout", "runtime.stoptimeout = '5s'", "stop_timeout"),
        ("interval", "intervall", f"{COUNTER}.intervall = '1m 30s'", "interval"),
        ("interval", "Interval", f"{COUNTER}.Interval = '1m 30s'", "interval"),
        ("interval", "INTERVAL", f"{COUNTER}.INTERVAL = '1m 30s'", "interval"),
        ("interval", '"interval "', f"{COUNTER}.\"interval \" = '1m 30s'", "interval"),
        ("behaviour", "behavior", f"{COUNTER}.behavior = 'shop:Counter'", "behaviour"),
        ("args = [7]", "arg = [7]", f"{COUNTER}.tasks[0].arg = [7]", "args"),
        ("actor", "actors", "subscribers.log.actors = 'shop:Listener'", "actor"),
        ("size", "sise", "pools.mail.sise = 5", "size"),
    ],
)
def test_an_unknown_key_is_named_with_its_value_and_the_nearest(write, old, new, subject, nearest):
    expected = f"{subject}: there is no such key; did you mean {nearest!r}?"
    assert refusal(write(changed(old, new))) == expected


@pytest.mark.parametrize(
    ("old", "new", "subject", "remedy"),
    [
        ('"5s"', "5", "runtime.stop_timeout = 5", 'write "5s"'),
        ('"1m 30s"', "1.5", f"{COUNTER}.interval = 1.5", 'write "1.5s"'),
        ('"1m 30s"', '"1,5s"', f"{COUNTER}.interval = '1,5s'", "ambiguous"),
        ('"1m 30s"', '"1 month"', f"{COUNTER}.interval = '1 month'", "use ms, s, m, h, d or w"),
        ('"1m 30s"', "true", f"{COUNTER}.interval = True", '"250ms"'),
        ('"1m 30s"', "90", f"{COUNTER}.interval = 90", '"90s" for seconds or "90ms"'),
        ('"b"', '"b", interval = 5000', f"{COUNTER}.tasks[1].interval = 5000", '"5000s"'),
        (BEHAVIOUR, 'function = "shop:greet"', f"{COUNTER}.timeout = 30000", '"30000s"'),
        (INTERVAL, "", f"{COUNTER}.interval", "missing"),
        ("timeout = 30000", "", f"{COUNTER}.timeout", "missing"),
        ("30000", "0", f"{COUNTER}.timeout = 0", "above 0"),
        (INTERVAL, 'cron = "0 0 30 2 *"', f"{COUNTER}.cron = '0 0 30 2 *'", "five fields"),
        ("30000", '30000\ncron = "@daily"', f"{COUNTER}.cron = '@daily'", "keep one"),
        ("30000", '30000\nmode = "rat"', f"{COUNTER}.mode = 'rat'", "did you mean 'rate'"),
        ("30000", '30000\nimmediate = "no"', f"{COUNTER}.immediate = 'no'", "true or false"),
        ("30000", '30000\ntimezone = "berlin"', f"{COUNTER}.timezone = 'berlin'", "Europe/Berlin"),
        (BEHAVIOUR, "", COUNTER, "either behaviour"),
        (BEHAVIOUR, f'{BEHAVIOUR}\nfunction = "shop:greet"', COUNTER, "either behaviour"),
        ("shop:Counter", "shop.Counter", f"{COUNTER}.behaviour = 'shop.Counter'", "module:name"),
        ("shop:Counter", "shp:Counter", f"{COUNTER}.behaviour = 'shp:Counter'", "mean 'shop'"),
        ("shop:Counter", "shop.py:X", f"{COUNTER}.behaviour = 'shop.py:X'", "mean 'shop'"),
        ("shop:Counter", "shop:Countr", f"{COUNTER}.behaviour = 'shop:Countr'", "mean 'Counter'"),
        ("shop:Counter", "shop:greet", f"{COUNTER}.behaviour = 'shop:greet'", "TascBehaviour"),
        ("behaviour", "function", f"{COUNTER}.function = 'shop:Counter'", "a behaviour already"),
        ('"b"', '"a"', f"{COUNTER}.tasks[1].id = 'a'", "another task has this id"),
        ('"b"', "1.5", f"{COUNTER}.tasks[1].id = 1.5", "give an id"),
        ('"b"', "true", f"{COUNTER}.tasks[1].id = True", "give an id"),
        ('"b"', '""', f"{COUNTER}.tasks[1].id = ''", "give an id"),
        ('"b"', "[]", f"{COUNTER}.tasks[1].id = []", "give an id"),
        ('{ id = "b" }', "{}", f"{COUNTER}.tasks[1].id", "give an id"),
        ("shop:Listener", "shop:greet", "subscribers.log.actor = 'shop:greet'", "a subclass of"),
        ('["log"]', "[]", "subscribers.log.args = []", "shop:Listener takes (missing a required"),
        ("counter/a", "countr/a", "subscribers.log.to = 'countr/a'", "mean 'counter'"),
        ('to = ["counter/a"]', "", "subscribers.log.to", "name what it listens to"),
        ('["log"]', '["log"]\nbuffer = 0', "subscribers.log.buffer = 0", "from 1"),
        ("size = 5", "size = 0", "pools.mail.size = 0", "from 1"),
        ("size = 5", 'size = "5"', "pools.mail.size = '5'", "without quotes"),
        ("30000", '30000\nshared = "true"', f"{COUNTER}.shared = 'true'", "without quotes"),
        ("30000", '30000\nmode = "RATE"', f"{COUNTER}.mode = 'RATE'", "did you mean 'rate'"),
        ('"5s"', '"5s"\ncontrol = "false"', "runtime.control = 'false'", "false without quotes"),
        ('"5s"', '"5s"\nlease = "50ms"', "runtime.lease = '50ms'", '"200ms" or more'),
        ("[pools.mail]", "[pools]", "pools.size = 5", "[pools.NAME]"),
        ("[runtime]", "[[runtime]]", "runtime = [{'stop_timeout': '5s'}]", "must be a table"),
    ],
)
def test_a_bad_value_is_named_with_its_path_and_the_remedy(write, old, new, subject, remedy):
    error = refusal(write(changed(old, new)))
    assert error.startswith(f"{subject}: ")
    assert remedy in error


@pytest.mark.parametrize(
    ("function", "line", "subject", "remedy"),
    [
        ("greet", "tasks = [1, { id = 2, args = 5 }]", "tasks[1].args = 5", "such as [5]"),
        ("greet", "tasks = [{ id = 1, args = [1, 2] }]", "tasks[0].args = [1, 2]", "too many"),
        ("greet", "tasks = [{ id = 1, args = { x = 1 } }]", "tasks[0].args = {'x': 1}", "'x'"),
        ("Listener", "", "tasks[0].args", "shop:Listener takes (missing a required"),
        ("greet", 'factory = "shop:in_tens"', "factory = 'shop:in_tens'", "give a behaviour"),
    ],
)
def test_what_a_function_cannot_take_is_named_where_it_stands(
    write, function, line, subject, remedy
):
    config = f'[schedulers.f]\nfunction = "shop:{function}"\ninterval = 0\ntimeout = "1s"\n{line}'
    error = refusal(write(config))
    assert error.startswith(f"schedulers.f.{subject}: ")
    assert remedy in error


def test_args_that_the_store_cannot_keep_are_refused_before_the_start(write):
    config = changed("[7]", f'["{"x" * 2**21}"]')
    stored = config.replace("[runtime]", '[runtime]\nstore = "sqlite:///tasc.db"')
    error = refusal(write(stored))
    assert error.startswith(f"{COUNTER}.tasks[0].args = ")
    assert "at most 1 MiB" in error
    for in_memory in config, stored.replace(INTERVAL, f"{INTERVAL}\nshared = false"):
        tasc.Runtime.from_config(write(in_memory))


TABLES = {
    "runtime": (RuntimeSettings, ""),
    COUNTER: (Settings, "behaviour function factory tasks"),
    "subscribers.log": (Delivery, "actor args to"),
    "pools.mail": (PoolSettings, " ".join(JOB_DEFAULTS)),
}
ODD_VALUES = [
    *("true", "0", "-1", "1.5", "nan", "inf", "9" * 30, "07:30:00", "2025-01-01"),
    *('""', '"x"', '"a:b"', '"\\u0000"', "[]", "[[]]", "[{}]", '[1, "x"]', "{}", "{ a = 1 }"),
]


@pytest.mark.parametrize("table", TABLES)
def test_any_kind_of_value_at_any_key_is_read_or_refused(write, table):
    schema, more_keys = TABLES[table]
    keys = [field.name for field in dataclasses.fields(schema)] + more_keys.split()
    for key, value in itertools.product(keys, ODD_VALUES):
        without_key = rf"(?ms)(^\[{table}\]\n(?:\w[^\n]*\n)*?){key} = [^\n]*\n"
        config = re.sub(without_key, r"\1", CLEAN)
        path = write(config.replace(f"[{table}]", f"[{table}]\n{key} = {value}"))
        try:
            tasc.Runtime.from_config(path)
        except tasc.ConfigError as error:
            problem = str(error)
            assert problem.startswith(f"{path}: ")
            assert "not valid TOML" not in problem


def test_a_file_with_a_fault_in_its_last_line_starts_nothing(write):
    before = set(threading.enumerate())
    assert refusal(write(changed("size = 5", "size = 0"))).startswith("pools.mail.size")
    assert sys.modules["shop"].built == []
    assert set(threading.enumerate()) <= before


def test_a_subscriber_that_cannot_start_stops_the_runtime_before_any_task(write):
    path = write(CLEAN, module=MODULE.replace("self.label = label", "raise OSError('no disk')"))
    runtime = tasc.Runtime.from_config(path)
    with pytest.raises(tasc.TascError, match=r"'log'.*OSError: no disk"):
        runtime.start()
    assert runtime.wait(0)
    assert sys.modules["shop"].built == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n1 / 0", "ZeroDivisionError"),
        ("\nimport not_installed", "No module named 'not_installed'"),
        ("\nraise SystemExit(0)", "SystemExit"),
        ("\ndef (", "SyntaxError"),
    ],
)
def test_a_module_that_fails_to_import_is_named_with_its_line(write, source, cause):
    error = refusal(write(CLEAN, module=source))
    assert error.startswith(f"{COUNTER}.behaviour = 'shop:Counter': importing shop raised ")
    assert cause in error
    assert "shop.py, line 2" in error


def test_a_module_that_would_hide_a_standard_one_is_refused(write):
    path = write(changed("shop:Counter", "json:Counter"))
    path.with_name("json.py").write_text(MODULE)
    assert "json.py would hide the module 'json'; rename" in refusal(path)
    assert str(path.parent) not in sys.path


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("interval = 90s", "'interval = 90s'"),
        ("interval = \u201c90s\u201d", "'interval = \u201c90s\u201d'"),
        ('interval =\xa0"90s"', "'interval =\\xa0\"90s\"'"),
        ('behaviour = "again"', "'behaviour = \"again\"'"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_line_that_is_no_toml_is_shown_with_its_number(write, line, shown, newline):
    error = refusal(write(changed(INTERVAL, line).replace("\n", newline)))
    assert error.startswith("it is not valid TOML: ")
    assert "at line 6," in error
    assert error.endswith(f"the line is {shown}")


def test_a_file_that_is_cut_short_is_refused(write):
    assert "end of document" in refusal(write(CLEAN[: CLEAN.index("30s")]))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_remedy(write, encoding):
    assert "save it as UTF-8" in refusal(write(f"# café\n{CLEAN}".encode(encoding)))


def test_a_path_that_is_no_file_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.toml")
    assert "cannot be read" in refusal(tmp_path)


def test_control_characters_in_an_error_are_spelt_out(write):
    error = refusal(write(changed("size = 5", '"\\u001b[2J" = "\\u0007\\n"')))
    assert error.isprintable()
    assert "\\x07\\n" in error


def test_a_file_over_the_size_limit_is_refused_without_being_read_whole(write):
    path = write(CLEAN)
    os.truncate(path, 2**38)  # Sparse, and more than would fit in memory.
    assert "over 16 MiB" in refusal(path)


def test_the_size_limit_counts_bytes(write):
    assert "over 16 MiB" in refusal(write("#" + "é" * (MAX_FILE_BYTES // 2)))


@pytest.mark.parametrize("depth", [200, 100_000])
def test_deep_nesting_is_refused(write, depth):
    assert "nested more than 100 deep" in refusal(write(changed("[7]", "[" * depth + "]" * depth)))


@pytest.mark.parametrize("form", ["{} = 1", "[{}]"])
def test_a_deep_key_is_refused_without_being_parsed(write, form):
    content = form.format(".".join("a" * 200)) + "\nthe parser would refuse this line"
    assert "nested more than 100 deep" in refusal(write(content))


def test_an_id_may_have_a_thousand_characters_and_the_error_for_more_is_short(write):
    with tasc.Runtime.from_config(write(changed('"b"', f'"{"b" * 1000}"'))) as rt:
        assert rt.task("counter", "b" * 1000).task_id == "b" * 1000
    error = refusal(write(changed('"b"', f'"{"b" * 1001}"')))
    assert error.endswith("use at most 1000 characters")
    assert len(error) < 300


def test_a_bad_variable_is_blamed_and_not_the_file(write, monkeypatch):
    monkeypatch.setenv("TASC_STORE", "mysql://me:hunter2@db/name")
    with pytest.raises(tasc.ConfigError, match=r"^the variable TASC_STORE: .*me:\*\*\*@db"):
        tasc.Runtime.from_config(write(CLEAN))


def test_a_line_that_is_not_toml_is_not_quoted_if_it_may_hold_a_password(write):
    path = write(changed("[runtime]", "[runtime]\nstore = postgresql://me:hunter2@db/name"))
    with pytest.raises(tasc.ConfigError, match="at line") as caught:
        tasc.Runtime.from_config(path)
    assert "hunter2" not in str(caught.value)
