"""Jobs are counted truly and can be found, and an action on them does what it has said."""

import html
import re

import pytest

import tasc
from tasc.admin import job_lists
from tasc.durable import job_store
from tasc.web import job_pages
from tests.jobs.kit import Gate, echo, fail, work
from tests.waiting import eventually
from tests.web.viewer import Viewer

ran, gates = [], []


def send(address, password=None):
    ran.append(address)
    raise ConnectionError(f"{address} refused it\nthe last line")


def charge(card):
    ran.append(card)
    fail()


def block():
    ran.append("began")
    gates[0]()
    ran.append("ended")


def export():
    tasc.current().save_progress((3, 4))
    tasc.current().wait(60)


@pytest.fixture
def rt(new_node):
    ran.clear()
    return new_node("here")


@pytest.fixture
def pool(rt):
    handlers = [send, charge, block, export, echo, fail, work]
    return rt.start_pool("p", durable=True, handlers=handlers)


@pytest.fixture(params=["node", "store"])
def viewer(request, rt, pool):
    return Viewer(rt if request.param == "node" else rt.client)


def listed(viewer, address):
    return re.findall(r'href="/job\?id=([^"]+)"', viewer.page(address))


def counts_on(viewer, address):
    """Each count of jobs, by the address of its list."""
    links = re.findall(r'href="(/jobs\?[^"]*status[^"]*)">(?:[^<:]*: )?(\d+)', viewer.page(address))
    return {html.unescape(link): int(count) for link, count in links}


def failed_saga(pool, **first):
    with pool.group("undo", key=len(pool.jobs())) as group:
        group.queue(fail, after_done=group.queue(**{"function": echo, "undo": fail} | first))
    return group


def test_each_count_is_that_of_its_list_and_a_group_is_not_counted_with_its_step(
    viewer, pool, clock
):
    with pool.group() as group:
        group.queue(fail)
    failed_saga(pool)
    given_up = failed_saga(pool)
    for _ in range(3):
        pool.queue(work, (60,), partition="acme")
    clock.advance(0)
    assert viewer.act("give-up", given_up.id)["ok"]
    counts = counts_on(viewer, "/") | counts_on(viewer, "/jobs")
    assert counts == {address: len(listed(viewer, address)) for address in counts}
    assert counts["/jobs?pool=p&status=waiting&partition=acme"] == 2
    attention = viewer.text("/").partition("Runs")[0]
    assert attention.endswith("1 group undo failed in p 3 error in p ")


def test_the_backlog_counts_jobs_that_no_node_can_run(viewer, rt):
    for _ in range(25):
        rt.client.pool("elsewhere").queue("nobody")
    assert "Backlog 25 now" in viewer.text("/")
    assert "ready jobs of nobody, which no live node can run" in viewer.text("/")


def test_a_job_is_found_by_anything_but_a_secret(viewer, pool, clock):
    job = pool.queue(send, ("ops@example.com",), {"password": "hunter2"}, once="k7", partition="z9")
    pool.queue(charge, ("4242",))
    clock.advance(0)
    for query in (
        "function=send",
        "error=refused",
        *map("search={}".format, ["ops@", "k7", "z9", job.id]),
    ):
        assert listed(viewer, f"/jobs?{query}") == [job.id]
        flag = query.replace("=", " ")
        assert [each["id"] for each in viewer.ask("jobs", f"--{flag}")["jobs"]] == [job.id]
    assert listed(viewer, "/jobs?search=hunter") == []
    assert "ConnectionError: ops@example.com refused it p z9" in viewer.text("/jobs")


def test_a_job_in_memory_is_found_by_anything_but_a_secret(rt):
    job = rt.start_pool("local").queue(send, ("ops@example.com", "hunter2"), delay="1h")
    assert listed(Viewer(rt), "/jobs?search=ops@") == [str(job.id)]
    assert listed(Viewer(rt), "/jobs?search=hunter") == []


def test_a_search_says_how_far_it_has_looked_and_goes_on(viewer, pool, monkeypatch):
    monkeypatch.setattr(job_lists, "MOST_SEARCHED", 4)
    monkeypatch.setattr(job_store, "SEARCHED_AT_ONCE", 2)
    oldest, *_ = (pool.queue(echo, (f"n{n}",), delay="1h") for n in range(7))
    assert "It has looked at 4 jobs, back to" in viewer.text("/jobs?search=n0")
    older = re.search(r'rel="next" href="(.*?)"', viewer.page("/jobs?search=n0"))[1]
    assert listed(viewer, html.unescape(older)) == [oldest.id]
    assert listed(viewer, f"/jobs?search={oldest.id}") == [oldest.id]


def test_a_search_in_memory_says_how_far_it_has_looked_and_goes_on(rt, monkeypatch):
    monkeypatch.setattr(job_lists, "MOST_SEARCHED", 4)
    viewer, pool = Viewer(rt), rt.start_pool("local")
    ids = [str(pool.queue(echo, (word,), delay="1h").id) for word in "aabbbab"]
    assert "It has looked at 4 jobs, back to" in viewer.text("/jobs?search=a")
    assert listed(viewer, "/jobs?search=a") == [ids[5]]
    older = re.search(r'rel="next" href="(.*?)"', viewer.page("/jobs?search=a"))[1]
    assert listed(viewer, html.unescape(older)) == [ids[1], ids[0]]
    assert listed(viewer, f"/jobs?search={ids[0]}") == [ids[0]]


def test_a_job_shows_each_attempt_all_its_keys_and_its_progress(viewer, pool, clock):
    failed = pool.queue(charge, ({f"k{n}": n for n in range(40)},), retries=1, backoff="1s")
    running = pool.queue(export)
    clock.advance("5s")
    assert viewer.act("retry", failed.id)["ok"]
    clock.advance("5s")
    text = viewer.text(f"/job?id={failed.id}")
    assert "Attempts 4, 2 before it was retried" in text
    assert len(re.findall(r"Attempt \d ValueError: out of stock", text)) == 4
    assert "'k39': 39" in text
    assert "Runs on here Progress 3 of 4" in viewer.text(f"/job?id={running.id}")
    assert '<progress value="3" max="4"' in viewer.page("/jobs")
    assert "pool p " in viewer.text("/")
    assert "test_jobs.export" in viewer.text("/").partition("Can run")[2]


def test_a_group_has_a_name_and_all_its_steps_can_be_reached(viewer, pool):
    with pool.group(key="order 7") as group:
        steps = [group.queue(each, (1,), delay="1h").id for each in [echo, charge] * 60]
    assert (
        listed(viewer, "/jobs?search=order+7") == listed(viewer, "/jobs?kind=groups") == [group.id]
    )
    assert "group order 7 of echo, charge" in viewer.text("/jobs?kind=groups")
    later = viewer.ask("job", group.id)["later"]
    assert later == steps[99]
    assert set(listed(viewer, f"/job?id={group.id}&after={later}")) >= set(steps[100:])


def test_a_bulk_retry_says_what_it_will_touch_and_touches_only_that_once(viewer, pool, clock):
    for function, argument in (send, "a"), (send, "b"), (charge, "card"):
        pool.queue(function, (argument,))
    clock.advance("1s")
    said = viewer.act("retry-all", status="error")["text"]
    assert re.fullmatch(r"This will retry 3 jobs: 2 of \S+send, 1 of \S+charge\.", said)
    assert "it would retry 3 jobs" in viewer.ask("retry-all", "error p --dry-run")["done"]
    mails = {"status": "error", "function": "send"}
    token = viewer.act("retry-all", **mails)["token"]
    clock.advance("1s")
    pool.queue(send, ("unseen",))
    clock.advance("1s")
    ran.clear()
    for count in 2, 0:
        assert f"retried {count} jobs" in viewer.act("retry-all", **mails, token=token)["text"]
        clock.advance("1s")
    assert sorted(ran) == ["a", "b"]


def test_a_bulk_action_that_is_cut_short_leaves_the_older_jobs(viewer, pool, monkeypatch):
    monkeypatch.setattr(job_pages, "MOST_STEERED", 2)
    jobs = [pool.queue(echo, delay="1h") for _ in range(4)]
    preview = viewer.act("cancel-all", status="delayed")
    assert "These are the newest" in preview["text"]
    jobs[3].cancel()
    assert (
        "cancelled 1 job:"
        in viewer.act("cancel-all", status="delayed", token=preview["token"])["text"]
    )
    assert [pool.job(job.id).status for job in jobs] == ["delayed"] * 2 + ["cancelled"] * 2


def test_an_undo_that_was_given_up_leaves_a_trace_and_is_left_alone(viewer, pool, clock):
    given_up, _ = failed_saga(pool), failed_saga(pool)
    clock.advance(0)
    assert viewer.buttons(f"/job?id={given_up.id}") == ["Resume the undo", "Give up"]
    assert viewer.act("give-up", given_up.id)["ok"]
    assert "Undo given up 20" in viewer.text(f"/job?id={given_up.id}")
    assert viewer.buttons(f"/job?id={given_up.id}") == ["Resume the undo"]
    assert viewer.ask("retry-all", "undo_failed")["count"] == 1
    assert viewer.ask("job", given_up.id)["status"] == "undo_failed"


def test_a_retry_waits_for_the_thread_that_a_cancel_could_not_end(url):
    gates[:], ran[:] = [Gate()], []
    with tasc.Runtime(url, node="here", namespace="real") as rt:
        viewer, pool = Viewer(rt), rt.start_pool("p", durable=True, handlers=[block, echo])
        job = pool.queue(block)
        gates[0].await_entry()
        assert "one on a thread goes on" in viewer.act("cancel", job.id)["text"]
        assert "still runs on here" in viewer.text(f"/job?id={job.id}")
        assert "once its aborted call on here has returned" in viewer.act("retry", job.id)["text"]
        eventually(lambda: pool.job(job.id).status == "blocked")
        gates[0].open()
        eventually(lambda: pool.job(job.id).status == "success")
    assert ran == ["began", "ended"] * 2


def test_a_cancel_warns_of_an_undo_and_of_dependants(viewer, pool):
    with pool.group("undo") as group:
        first = group.queue(echo, delay="1h", undo=echo)
        group.queue(echo, after=first)
    assert "Its group then undoes" in viewer.page(f"/job?id={group.id}")
    assert "also cancels 1 job waiting for it" in viewer.page(f"/job?id={first.id}")
    assert "its group then undoes" in viewer.ask("cancel", first.id)["done"]


def test_a_retry_tells_of_a_delay_and_is_not_offered_behind_a_cancelled_job(viewer, pool, clock):
    first = pool.queue(echo, delay="1h")
    second = pool.queue(echo, after=first)
    clock.advance(0)
    first.cancel()
    clock.advance(0)
    assert viewer.buttons(f"/job?id={second.id}") == []
    assert "retry that one first" in viewer.ask("retry", second.id)["error"]
    said = viewer.ask("retry", first.id)["done"]
    assert "it runs now, and not at" in said
    assert "does not retry the 1 job cancelled with it" in said
    assert viewer.ask("retry", second.id)["ok"]
    clock.advance(0)
    assert pool.job(second.id).status == "success"


def test_a_saga_with_a_step_in_doubt_ends_once_that_is_settled(viewer, pool, clock):
    group = failed_saga(pool, function=fail, undo=echo, doubt_on=ValueError)
    clock.advance(0)
    assert viewer.buttons(f"/job?id={group.id}") == ["Give up", "Settle"]
    [step] = viewer.ask("job", group.id)["unknown"]
    assert "ends as undone" in viewer.act("settle", step)["text"]
    clock.advance(0)
    assert viewer.ask("job", group.id)["status"] == "undone"
    assert "Settled by hand" in viewer.text(f"/job?id={step}")
    assert "is not in doubt" in viewer.ask("settle", step)["error"]


def test_a_cancel_that_comes_too_late_does_not_give_up_an_undo(viewer, pool, clock):
    group = failed_saga(pool)
    clock.advance(0)
    assert "has already ended: undo_failed" in viewer.act("cancel", group.id)["text"]
    assert viewer.ask("job", group.id)["given_up"] is None


@pytest.mark.parametrize("is_durable", [False, True])
def test_a_bulk_cancel_counts_the_jobs_that_wait_for_those_that_match(rt, pool, is_durable):
    pool = pool if is_durable else rt.start_pool("in memory")
    first, second = (pool.queue(echo, delay="1h") for _ in range(2))
    pool.queue(charge, (first,), after=second)
    pool.queue(charge, ("card",), after_done=first)
    said = Viewer(rt).act("cancel-all", status="delayed")["text"]
    assert said.endswith(
        "\n1 more that wait for these are cancelled too, and so is all that follows them."
    )


def test_a_bulk_action_asks_again_if_more_match_than_it_has_said(viewer, pool, clock):
    jobs = [pool.queue(echo, delay="1h")]
    token = viewer.act("cancel-all", status="delayed")["token"]
    jobs.append(pool.queue(echo, delay="1h"))  # The clock stands, as if it was committed late.
    clock.advance("1s")
    pool.queue(echo, delay="1h")
    again = viewer.act("cancel-all", status="delayed", token=token)
    assert "This will cancel 2 jobs" in again["text"]
    assert [pool.job(job.id).status for job in jobs] == ["delayed"] * 2
    assert "cancelled 2" in viewer.act("cancel-all", status="delayed", token=again["token"])["text"]


def test_a_step_whose_undo_runs_is_counted_as_it_is_listed(viewer, pool, clock):
    with pool.group("undo") as group:
        group.queue(fail, after_done=group.queue(echo, (60,), undo=work))
    clock.advance(0)
    counts = counts_on(viewer, "/jobs")
    assert counts["/jobs?pool=p&status=undoing&kind=jobs"] == 1
    assert counts == {address: len(listed(viewer, address)) for address in counts}
    assert not any("Retry" in label for label in viewer.buttons("/jobs?status=error"))


def test_a_job_is_found_by_the_short_id_that_a_list_shows_and_by_its_status(viewer, pool, clock):
    job, other = pool.queue(echo, delay="1h"), pool.queue(fail)
    clock.advance(0)
    assert listed(viewer, f"/jobs?search={job.id[-8:]}") == [job.id]
    assert [each["id"] for each in viewer.ask("jobs", "--status error")["jobs"]] == [other.id]


def test_a_node_lists_each_of_its_functions_once(viewer):
    assert len(re.findall(r"\bcharge\b", viewer.text("/"))) == 1
