"""Which function a job means, and whose its key is."""

import importlib
import sys
import textwrap

import pytest

import tasc
from tasc.testing import running
from tests.cli.programs import run
from tests.jobs.kit import events


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes modules and imports them."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source=None):
        source = source or f"def cleanup(days=0):\n    return {name!r}\n"
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write
    for name in names:
        del sys.modules[name]


@pytest.fixture
def durable(sqlite_url):
    return tasc.Runtime(sqlite_url)


def test_functions_of_one_name_in_two_modules_are_two_jobs(rt, modules):
    billing, users = (rt.job(modules(name).cleanup) for name in ("billing", "users"))
    with running(rt) as clock:
        jobs = [each.using(key="nightly").queue() for each in (billing, users)]
        clock.advance()
        assert [(job.name, job.result(0)) for job in jobs] == [
            ("billing.cleanup", "billing"),
            ("users.cleanup", "users"),
        ]


def test_a_namesake_never_runs_in_a_functions_place(durable, sqlite_url, modules, logs):
    durable.job(modules("billing").cleanup)
    with running(durable) as clock, tasc.Client(sqlite_url) as client:
        job = client.pool("default").queue(modules("users").cleanup)
        clock.advance()
        assert job.status == "waiting"
    [complaint] = events(logs, "job_unreadable")
    assert "moved to billing.cleanup, give that name='users.cleanup'" in complaint["error"]


def test_a_bare_name_means_the_only_function_that_has_it(durable, sqlite_url, modules):
    durable.job(modules("billing").cleanup)
    with running(durable) as clock, tasc.Client(sqlite_url) as client:
        job = client.pool("default").queue("cleanup")
        clock.advance()
        assert job.result(0) == "billing"
        durable.job(modules("users").cleanup)
        with pytest.raises(tasc.InvalidSetting, match=r"'billing\.cleanup' or 'users\.cleanup'"):
            durable.pool("default").queue("cleanup")
        job = client.pool("default").queue("cleanup")
        clock.advance()
        assert job.status == "waiting"


@pytest.mark.parametrize("way", ["name", "import"])
def test_jobs_follow_a_function_to_another_module(durable, sqlite_url, modules, way):
    durable.job(name="before.cleanup" if way == "name" else None)(modules("after").cleanup)
    if way == "import":
        modules("before", "from after import cleanup")
    with running(durable) as clock, tasc.Client(sqlite_url) as client:
        jobs = [client.pool("default").queue(name) for name in ("before.cleanup", "cleanup")]
        clock.advance()
        assert [job.result(0) for job in jobs] == ["after", "after"]


def test_a_given_name_is_the_whole_name(durable, modules):
    purge = durable.job(name="purge")(modules("billing").cleanup)
    with running(durable):
        assert purge.queue().name == "purge"
        with pytest.raises(tasc.InvalidSetting, match="no handler 'cleanup'"):
            durable.pool("default").queue("cleanup")


@pytest.mark.parametrize("is_package", [True, False])
@pytest.mark.parametrize("words", [["shop/work.py"], ["-m", "shop.work"]], ids=["file", "module"])
def test_a_script_and_its_import_mean_one_function(tmp_path, words, is_package):
    (tmp_path / "shop").mkdir()
    if is_package:
        (tmp_path / "shop/__init__.py").touch()
    source = """
        import tasc
        rt = tasc.Runtime("sqlite:///tasc.db")
        @rt.job
        def send(): return "sent"
        if __name__ == "__main__":
            print(send.queue().id)
    """
    (tmp_path / "shop/work.py").write_text(textwrap.dedent(source))
    id = run(sys.executable, *words, cwd=tmp_path).stdout.strip()
    worker = f"from shop.work import rt; job = rt.start().pool('default').job({id!r})"
    done = run(sys.executable, "-c", f"{worker}; print(job.result(20))", cwd=tmp_path)
    assert done.stdout == "sent\n"


def test_a_key_is_shared_by_every_spelling_of_its_function(durable, sqlite_url, modules):
    cleanup = durable.job(modules("billing").cleanup)
    with running(durable), tasc.Client(sqlite_url) as client:
        by_text = client.pool("default")
        for key, first, second in ("a", "cleanup", cleanup), ("b", cleanup, "cleanup"):
            held = by_text.queue(first, key=key, delay="1h")
            assert by_text.queue(second, key=key) == held
            assert by_text.queue("billing.cleanup", key=key) == held


def test_a_whole_name_shares_no_key_with_its_namesake(durable, modules):
    old = durable.job(name="cleanup")(modules("billing").cleanup)
    new = durable.job(modules("users").cleanup)
    with running(durable):
        assert len({each.using(key="a", delay="1h").queue().id for each in (old, new)}) == 2


def test_a_job_that_queues_under_its_own_key_hands_the_key_on(rt):
    ran = []

    @rt.job(key="purge", delay="1m")
    def purge(left):
        ran.append(left)
        if left:
            assert purge.queue(left - 1).id == purge.queue("a repeat").id

    with running(rt) as clock:
        purge.queue(2)
        clock.advance("1m")
        purge.queue("a repeat")
        clock.advance("1h")
    assert ran == [2, 1, 0]


def test_once_holds_for_as_long_as_the_job_is_kept(rt):
    charges = []

    @rt.job(once=lambda order, amount=1: order)
    def charge(order, amount=1):
        charges.append(order)
        charge.queue(order)

    with running(rt) as clock:
        first = charge.queue("a")
        clock.advance("23h")
        assert charge.queue(order="a", amount=2).id == first.id
        charge.queue("b")
        clock.advance("2h")
        assert charges == ["a", "b"]
        charge.queue("a")
        clock.advance()
    assert charges == ["a", "b", "a"]


def test_once_and_key_are_apart_and_cannot_be_given_together(rt):
    note = rt.job(lambda: None)
    with running(rt):
        later = note.using(delay="1h")
        assert later.using(key="a").queue().id != later.using(once="a").queue().id
        with pytest.raises(tasc.InvalidSetting, match="once: key is set too"):
            note.using(key="a", once="a").queue()


def test_a_pool_that_is_not_declared_is_refused_with_the_nearest_name():
    rt = tasc.Runtime(pools={"mail": {"size": 1}})
    with pytest.raises(tasc.InvalidSetting, match=r"pool = 'mial'.*did you mean 'mail'"):
        rt.job(pool="mial")(lambda: None)
    with rt:
        rt.start_pool("started by hand")
        for pool in "default", "mail", "started by hand":
            assert rt.job(pool=pool, name=pool)(lambda: 7).queue().result(20) == 7


def test_a_durable_pool_has_ten_workers(sqlite_url):
    rt = tasc.Runtime(sqlite_url, pools={"listed": {}, "local": {"durable": False}})
    rt.job(lambda: None)
    with rt:
        rt.start_pool("started", durable=True, handlers=[])
        tree = str(rt.tree())
    assert (tree.count("durable, size 10"), tree.count("size 100")) == (3, 1)


def test_two_lambdas_in_memory_share_no_key():
    with tasc.Pool() as pool:
        pool.pause()
        same = [pool.queue(lambda: 1, key="k") for _ in range(2)]
        assert same[0] is same[1] is not pool.queue(lambda: 2, key="k")
        pool.resume()
