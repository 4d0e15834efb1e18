import urllib.request

import pytest

import tasc
from tasc.runtime import launcher_of
from tests.waiting import PATIENCE

SCHEDULER = '[schedulers.s]\nfunction = "builtins:str"\ntimeout = "1m"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "tasc.toml").write_text(text)
        return tasc.Runtime.from_config(tmp_path / "tasc.toml")

    return load


def test_a_variable_is_read_as_what_its_setting_takes_and_args_stay_as_written(load):
    text = f"""{SCHEDULER}
        interval = {{ env = "EVERY" }}
        immediate = {{ env = "NOW" }}
        retries = {{ env = "EMPTY", default = "3" }}
        tasks = [{{ id = "a", args = [{{ env = "EVERY" }}] }}]
        [pools.p]
        size = {{ env = "SIZE" }}
        [runtime]
        node = {{ env = "SIZE" }}
    """
    with load(text, EVERY="90s", NOW="True", EMPTY="", SIZE="7") as rt:
        assert rt.subscribe("s", replay=True).get(PATIENCE) == "{'env': 'EVERY'}"
        assert (rt.task("s", "a").interval, rt.task("s", "a").owner) == (90_000, "7")
        assert "size 7" in repr(rt.pool("p"))


def test_the_control_socket_and_a_subscribers_delivery_may_come_from_variables(load):
    text = f"""{SCHEDULER}
        interval = "1h"
        [runtime]
        control = {{ env = "OFF" }}
        [subscribers.log]
        actor = "supervisors:Actor"
        to = "s"
        events = {{ env = "ON" }}
        buffer = {{ env = "SIZE" }}
    """
    config = launcher_of(load(text, OFF="0", ON="true", SIZE="7")).declarations.base
    assert config.runtime.control is False
    assert config.subscribers["log"].delivery == {"events": True, "buffer": 7}


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ('{ env = "UNSET" }', "schedulers.s.interval: the variable UNSET is not set"),
        ('{ env = "EMPTY" }', "the variable EMPTY is empty"),
        ('{ env = "EVERY" }', """{ env = "EVERY" }, which is '300': it needs a unit"""),
        ('{ env = "EVERY", defualt = "1s" }', 'write { env = "NAME" }'),
        ('{ env = "API_TOKEN" }', '{ env = "API_TOKEN" }: its value does not fit'),
        ('{ env = "BROKER" }', "may be a secret"),
        ('"1s"\n[runtime]\nstore = { env = "BROKER" }', "it names no store"),
    ],
)
def test_an_error_names_the_key_and_the_variable_and_no_secret(load, setting, problem):
    variables = {"EMPTY": "", "EVERY": "300", "API_TOKEN": "1hunter", "BROKER": "x://u:hunter@h"}
    with pytest.raises(tasc.ConfigError) as caught:
        load(f"{SCHEDULER}interval = {setting}", **variables)
    assert problem in str(caught.value)
    assert "hunter" not in str(caught.value)


def test_setup_comes_before_the_files_imports(load, tmp_path):
    (tmp_path / "boot.py").write_text("def go():\n    global is_up\n    is_up = True\n")
    (tmp_path / "late.py").write_text("from boot import is_up\nfrom contextlib import nullcontext")
    with load('[runtime]\nsetup = "boot:go"\naround = ["late:nullcontext"]') as rt:
        assert rt.start_pool("p").submit(abs, -1).result(PATIENCE) == 1


def test_metrics_are_served_until_the_stop_and_a_taken_port_is_named(load):
    with load(f'{SCHEDULER}interval = "1h"\n[runtime]\nmetrics = "127.0.0.1:0"') as rt:
        [url] = [node.detail for node in rt.tree().children if node.id == "metrics"]
        with urllib.request.urlopen(url, timeout=PATIENCE) as response:
            assert 'tasc_tasks{scheduler="s"} 1.0' in response.read().decode()
        second = tasc.Runtime(metrics=url.split("/")[2])
        with pytest.raises(tasc.TascError, match="name a free port"):
            second.start()
    with second:
        assert second.tree().children[-1].detail == url
