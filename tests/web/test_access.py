"""Who gets in, and what bad requests are told."""

import asyncio
import copy
import os
import socket
import sys
import uuid
from functools import partial
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tasc
import tasc.web
from tests.cli.programs import EXAMPLES, TASC, Program, run
from tests.cluster.proxy import Proxy
from tests.waiting import eventually
from tests.web.serving import TOKEN, Site, serving

PAGES = ["/", "/tree", "/tasks", "/task?path=count/a", "/jobs"]
FILTERS = ["path", "q", "status", "scheduler", "page", "pool", "before", "id", "cron", "timezone"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving("standalone", f"sqlite:///{tmp_path_factory.mktemp('web')}/tasc.db") as site:
        site.client.schedule("count", "a")
        site.shows("/task?path=count/a", "idle")
        yield site


def test_the_token_is_needed_and_is_traded_for_a_cookie(site):
    for path in [*PAGES, "/?token=wrong", "/?token=", "/nowhere"]:
        assert site.request(path, Cookie="").status == 403
    assert site.act("pause", "count/a", Cookie=site.cookie + "0").status == 403
    entry = site.request(f"//tasks?q=a&token={quote(TOKEN)}", Cookie="")
    assert (entry.status, entry.headers["Location"]) == (
        303,
        f"{urlsplit(site.url).path}/tasks?q=a",
    )
    assert "HttpOnly" in entry.headers["Set-Cookie"]
    assert quote(TOKEN) not in entry.headers["Set-Cookie"]
    assert "default-src 'none'" in site.request("/").headers["Content-Security-Policy"]


def test_only_the_token_leads_to_the_secret_path_and_the_cookie_works_nowhere_else(site):
    root, outside = urlsplit(site.url).path, copy.copy(site)
    outside.url = site.origin
    entry = outside.request(f"//jobs?token={quote(TOKEN)}", Cookie="")
    assert entry.headers["Location"] == f"{root}/jobs"
    assert f"Path={root};" in entry.headers["Set-Cookie"]
    assert len(root) > 32
    for path in [*PAGES, "/?token=wrong", "/%ff", f"{root[:-1]}/"]:
        page = outside.request(path)
        assert (page.status, root in f"{page.headers}{page.text}") == (403, False)
    assert outside.act("pause", "count/a").status == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "127.0.0.1.evil.example"},
        {"Host": "[:::]"},
        {"Origin": "http://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "same-site"},
        {"X_Tasc_Action": ""},
    ],
)
def test_a_forged_request_changes_nothing(site, headers):
    assert site.act("pause", "count/a", **headers).status == 403
    assert site.client.task("count", "a").status != "paused"
    if headers.keys() & {"Host", "Origin"}:
        assert site.request("/", **headers).status == 403


def test_only_a_small_post_of_a_known_action_acts_and_it_is_logged(site):
    assert site.request("/action?command=pause&target=count/a").status == 404
    assert site.request("/tasks", "{}").status == 405
    assert site.act("schedule", "count b").status == 400
    assert site.act("pause", "x" * 20_000).status == 413
    assert site.request("/action", b"\xff{", X_Tasc_Action="1").status == 400
    assert "hour (0-23)" in site.act("reschedule", "count/a", {"cron": "0 25 * * *"}).text
    for near_miss in ("", "count", "count//", "count/a/", "schedulers/count/a"):
        assert site.act("stop", near_miss).status == 409
    assert site.act("resume", "count/a").status == 200
    site.program.says("command=resume target=count/a")


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/nowhere", 404, "no such page"),
        ("/task", 400, "missing from the address"),
        ("/task?path=cuont/a", 404, "did you mean"),
        ("/task?path=count", 404, "is no task"),
        ("/tree?path=nowhere", 404, "there is no path"),
        ("/tasks?status=idel", 400, "idle"),
        ("/tasks?scheduler=cuont", 404, "did you mean"),
        ("/tasks?page=-1", 400, "a whole number"),
        ("/tasks?page=999", 200, "count/a"),
        ("/jobs?pool=mial", 404, "did you mean"),
        ("/jobs?status=eror", 400, "error"),
        ("/jobs?before=x", 400, "before"),
        ("/job?id=0", 404, "there is no job"),
    ],
)
def test_an_unknown_id_or_a_bad_filter_gives_a_page_that_says_so(site, path, status, said):
    site.shows(path, said)
    assert site.request(path).status == status


@settings(max_examples=150)
@given(
    st.sampled_from(["/tree", "/tasks", "/task", "/jobs", "/job", "/task?path=count/a&preview=1"]),
    st.sampled_from(
        [
            "path",
            "q",
            "status",
            "scheduler",
            "page",
            "pool",
            "before",
            "id",
            "cron",
            "interval",
            "timezone",
        ]
    ),
    st.text() | st.text("count/a'\"(-1e9\0 ,*"),
)
def test_no_filter_makes_a_page_fail(site, page, name, value):
    path = f"{page}{'&' if '?' in page else '?'}{name}={quote(value)}"
    assert site.request(path).status in (200, 400, 404)


def test_the_overview_names_a_job_that_no_node_can_run(site):
    job = site.client.pool("mail").queue("of_a_later_release")
    site.shows("/", "pool mail has ready jobs of of_a_later_release, which no live node can run")
    job.abort()


def test_a_mounted_app_asks_authorize_and_a_reader_can_change_nothing(sqlite_url):
    with serving("mounted", sqlite_url) as site:
        site.client.schedule("count", "a")
        site.shows("/task?path=count/a", "data-command")
        for path in PAGES:
            assert site.request(path, Cookie="role=guest").status == 403
            page = site.request(path, Cookie="role=support")
            assert (page.status, "data-command" in page.text) == (200, False)
        for headers in [{"Cookie": "role=support"}, {"Cookie": ""}, {"Origin": "http://a.example"}]:
            assert site.act("stop", "count/a", **headers).status == 403
        assert site.client.task("count", "a")


def test_an_http_exception_from_authorize_gives_its_own_status_and_headers(sqlite_url):
    with serving("mounted", sqlite_url) as site:
        for send in (partial(site.request, "/tasks"), partial(site.act, "pause", "count/a")):
            expired, stranger = send(Cookie="role=expired"), send(Cookie="role=stranger")
            assert (expired.status, expired.headers["WWW-Authenticate"]) == (401, "Bearer")
            assert "it has run out" in expired.text
            assert (stranger.status, stranger.headers["Location"]) == (303, "/login")


def test_a_store_alone_is_shown_and_steered_unless_it_is_read_only(sqlite_url):
    with serving("standalone", sqlite_url) as node:
        node.client.schedule("count", "a")
        node.client.trigger("count", "a")
        node.shows("/task?path=count/a", "said 1")
        node.program.process.terminate()
        node.program.wait()
    with serving("store", sqlite_url) as site, serving("store", sqlite_url, "--read-only") as look:
        site.shows("/", "no node is up")
        site.shows("/tree", "/task?path=count/a")
        site.shows("/task?path=count/a", "said 1")
        assert look.act("pause", "count/a").status == 403
        assert site.act("pause", "count/a").status == 200
        assert site.act("pause", "pools/mail", {"of": "pool"}).status == 200
        site.client.schedule("count", id := uuid.uuid4())
        site.shows(f"/task?path={quote(f'count/{id!r}')}", "Edit the schedule")
        look.shows("/tasks?status=paused", "count/a")
        look.shows("/jobs", "paused")


def test_a_store_that_is_down_gives_a_page_that_says_so_until_it_is_back(postgres):
    with (
        Proxy(postgres, postgres.new_database()) as proxy,
        serving("standalone", proxy.url) as site,
    ):
        site.shows("/jobs", "mail")
        proxy.hang_up()
        site.shows("/", "Needs attention")
        site.shows("/jobs", "Only what this node has loaded")
        site.shows("/tree", "schedulers")
        assert site.act("pause", "pools/mail", {"of": "pool"}).status == 503
        proxy.heal()
        site.shows("/jobs", "pools/mail")


class Count(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", "ran", state)


def get(app, path, query=""):
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "headers": []}
    scope["query_string"] = query.encode()
    asyncio.run(app(scope, None, send))
    return sent[0]["status"], sent[1]["body"].decode()


def test_an_empty_or_idle_runtime_says_what_to_do_and_its_charts_count_what_ran():
    app = tasc.web.app(rt := tasc.Runtime(), authorize=lambda _: "read")
    assert "is not running in this process" in get(app, "/")[1]
    with rt:
        for path in ("/", "/tasks", "/jobs"):
            eventually(lambda: "Decorate a function" in get(app, path)[1])  # noqa: B023
        jobs = [rt.start_pool("p").submit(abs, 1), rt.pool("p").submit(abs, 1)]
        assert [job.result(20) for job in jobs] == [1, 1]
        eventually(lambda: "2 success" in get(app, "/")[1])
        rt.start_scheduler(Count, name="count", interval="1h", timeout="1m")
        with rt.schedule("count", "a") as said:
            for _ in range(2):
                rt.trigger("count", "a")
                said.get(20)
        eventually(lambda: "<strong>2</strong>" in get(app, "/")[1])


def test_authorize_is_required_and_an_answer_of_true_is_no_right():
    with pytest.raises(tasc.InvalidSetting, match="authorize"):
        tasc.web.app(tasc.Runtime(), authorize=None)
    assert get(tasc.web.app(tasc.Runtime(), authorize=lambda _: True), "/")[0] == 403


def test_a_taken_port_or_a_short_token_stops_the_start():
    command = (*TASC, "run", EXAMPLES / "tasc.toml", "--web")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "name a free port" in run(*command, str(taken.getsockname()[1])).stderr
    assert "at least 16" in run(*command, env={**os.environ, "TASC_WEB_TOKEN": "1"}).stderr


def test_the_example_has_something_to_look_at(tmp_path):
    command = (*TASC, "run", f"{EXAMPLES}/showcase.py:rt", "--web", "0")
    with Program(*command, env={**os.environ, "TMPDIR": str(tmp_path)}) as program:
        site = Site(program, None)
        site.shows("/", "the warehouse did not answer")
        site.shows("/tasks", "Asia/Tokyo")
        site.shows("/jobs", "group of")


def test_a_mounted_dashboard_needs_no_uvicorn():
    program = "import sys; sys.modules['uvicorn'] = None; import tasc.web as web, tasc\n"
    program += "web.app(tasc.Runtime(), authorize=lambda _: 'read')"
    assert run(sys.executable, "-c", program).returncode == 0
