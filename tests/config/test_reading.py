import sys

import pytest

import tasc
from tests.config.stage import CLEAN, MODULE, changed, heard_within

TWO_RUNS = [("log", ("a", 7)), ("log", ("a", 8))]

SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "both": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "no last newline": CLEAN.rstrip(),
    "tabs and comments": CLEAN.replace("\n", "\t# größe 大小 🙂\n\t"),
    "single quotes": CLEAN.replace('"', "'"),
    "spaces in a reference": changed("shop:Counter", " shop : Counter "),
    "one source, not a list": changed('["counter/a"]', '"counter/a"'),
    "named args": changed('["log"]', '{ label = "log" }'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_however_the_file_is_saved_it_does_the_same(write, form):
    assert heard_within("3m", write(SAVED_AS[form])) == TWO_RUNS


@pytest.mark.parametrize(
    "interval", ["90000", '"90S"', '"1M30S"', '" 1 Minute, 30 SECONDS "', '"1.5 min"', '"90\xa0s"']
)
def test_a_duration_reads_the_same_in_any_case_and_spacing(write, interval):
    with tasc.Runtime.from_config(write(changed('"1m 30s"', interval))) as rt:
        assert rt.task("counter", "a").interval == 90_000


@pytest.mark.parametrize(
    "name", ["zähler", "счётчик", "计数器", "عداد", "my counter", "a.b", "a/b"]
)
def test_names_ids_and_folders_may_be_in_any_script(write, name):
    config = changed("schedulers.counter", f'schedulers."{name}"')
    config = config.replace('"a"', f'"{name}"').replace("counter/a", f"{name}/{name}")
    path = write(config, folder=f"{name.replace('/', '')} (copy) [2]")
    assert heard_within("3m", path) == [("log", (name, 7)), ("log", (name, 8))]


def test_a_module_may_have_an_accent_in_its_name(write):
    path = write(changed("shop:Counter", "café:Zähler"))
    path.with_name("café.py").write_text("from shop import Counter as Zähler", "utf-8")
    assert heard_within("3m", path) == TWO_RUNS


def test_modules_come_from_the_folder_of_the_file_before_any_other(write, monkeypatch):
    other = write(CLEAN, "other", MODULE.replace("step=1", "step=100"))
    assert heard_within("3m", other)[-1] == ("log", ("a", 107))
    write(CLEAN, "ours")
    monkeypatch.chdir(other.parent)
    assert heard_within("3m", "../ours/tasc.toml") == TWO_RUNS


def test_nothing_is_built_until_the_runtime_starts(write):
    runtime = tasc.Runtime.from_config(write(CLEAN))
    assert sys.modules["shop"].built == []
    with runtime as rt:
        assert [task.task_id for task in rt.tasks("counter")] == ["a", "b"]
        assert rt.pool("mail").submit(sum, [1, 2]).result() == 3


def test_an_empty_file_declares_an_empty_runtime(write):
    with tasc.Runtime.from_config(write("")) as rt:
        assert not any(branch.children for branch in rt.tree().children)


def test_a_factory_builds_the_instances(write):
    path = write(changed("timeout = 30000", 'timeout = 30000\nfactory = "shop:in_tens"'))
    assert heard_within("3m", path)[-1] == ("log", ("a", 17))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [("", "hello world"), ('tasks = [{ id = 1, args = { name = "you" } }]', "hello you")],
)
def test_a_function_has_the_tasks_listed_or_else_one(write, tasks, message):
    config = f"""
    subscribers.log = {{ actor = "shop:Listener", args = ["log"], to = "greet" }}
    [schedulers.greet]
    function = "shop:greet"
    cron = "0 6 * * *"
    timeout = "1m"
    {tasks}
    """
    assert heard_within("1d", write(config)) == [("log", message)]


@pytest.mark.parametrize(("written", "id"), [("5", 5), ('["eu", 5]', ("eu", 5))])
def test_an_id_may_be_a_number_or_a_list(write, written, id):
    config = changed('"a"', written).replace("counter/a", f"counter/{id}")
    assert heard_within("90s", write(config)) == [("log", (id, 7))]


def test_a_subscriber_takes_delivery_options(write):
    path = write(changed('["log"]', '["log"]\nevents = true'))
    assert heard_within("90s", path)[0] == ("log", tasc.Emitted("counter", "a", 1, ("a", 7)))


def test_the_environment_overrides_the_node(write, monkeypatch):
    path = write(changed("[runtime]", '[runtime]\nnode = "written"'))
    for variable, node in [("", "written"), ("given", "given")]:
        monkeypatch.setenv("TASC_NODE", variable)
        with tasc.Runtime.from_config(path) as rt:
            assert rt.pool("mail").submit(lambda: tasc.current().node).result() == node


def test_a_relative_path_starts_at_the_folder_of_the_file(write):
    path = write(changed("[runtime]", '[runtime]\ncontrol = "c.sock"'))
    with tasc.Runtime.from_config(path):
        assert path.with_name("c.sock").is_socket()


def test_a_relative_store_lies_beside_the_file_unless_the_environment_names_another(
    write, monkeypatch
):
    path = write(changed("[runtime]", '[runtime]\nstore = "sqlite:///written.db"'))
    monkeypatch.setenv("TASC_STORE", "sqlite:///given.db")
    tasc.Runtime.from_config(path).start().stop()
    assert [each.name for each in path.parent.glob("*.db")] == ["given.db"]
    monkeypatch.delenv("TASC_STORE")
    tasc.Runtime.from_config(path).start().stop()
    assert path.with_name("written.db").exists()


def test_args_that_are_taken_out_of_the_file_are_not_kept_by_the_store(write):
    config = """
    runtime.store = "sqlite:///tasc.db"
    subscribers.log = { actor = "shop:Listener", args = ["log"], to = "greet" }
    [schedulers.greet]
    function = "shop:greet"
    interval = "1m"
    timeout = "1m"
    tasks = [{ id = 1, args = ["you"] }]
    """
    assert heard_within("1m", write(config))[-1] == ("log", "hello you")
    without = config.replace(', args = ["you"]', "")
    assert heard_within("2m", write(without))[-1] == ("log", "hello world")
