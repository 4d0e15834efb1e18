"""Each view and action in a real browser, which must have nothing to complain of."""

import http.server
import re
import shutil
import signal
import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import report_missing
from tests.waiting import PATIENCE, eventually
from tests.web.serving import TOKEN, serving

pytestmark = pytest.mark.slow

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        report_missing("Chromium was not found; install the chromium package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module", params=["standalone", "mounted"])
def site(request, tmp_path_factory):
    with serving(request.param, f"sqlite:///{tmp_path_factory.mktemp('web')}/tasc.db") as site:
        yield site


@pytest.fixture
def page(browser, site):
    with browser.new_context(timezone_id="Asia/Tokyo", locale="en-GB") as context:
        name, _, value = site.cookie.partition("=")
        context.add_cookies([{"name": name, "value": value, "url": site.url}])
        page = context.new_page()
        page.complaints = []
        page.on("console", lambda message: page.complaints.append(message.text))
        page.on("pageerror", lambda error: page.complaints.append(str(error)))
        page.on("dialog", lambda dialog: page.complaints.append(dialog.message))
        yield page
        assert page.complaints == []


def press(page, label, said, within="main", confirms=False):
    page.locator(within).get_by_role("button", name=label, exact=True).first.click()
    if confirms:
        page.get_by_role("dialog").get_by_role("button", name=label).click()
    expect(page.locator("#outcome")).to_contain_text(said)


def open_task(page, site, id, scheduler="count"):
    site.do(lambda client: client.schedule(scheduler, id, [1]))
    site.shows(path := f"/task?path={scheduler}/{quote(id)}", "Stop")
    page.goto(site.url + path)


def test_the_overview_puts_what_is_wrong_first_and_leads_to_it(page, site):
    open_task(page, site, "seen", "doomed")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("main section").first).to_contain_text("KeyError: 'no luck'")
    expect(page.locator(".chart h2")).to_have_text(["Runs", "Failures", "Lateness", "Backlog"])
    expect(page.locator("#nodes")).to_contain_text("(this one)")
    page.locator("#failures summary", has_text="no luck").first.click()
    expect(page.locator("#failures [open] pre")).to_contain_text("in doomed")
    page.get_by_role("link", name="1 evicted task").click()
    page.get_by_role("link", name="doomed/seen").click()
    press(page, "Revive", "revived doomed/seen")


def test_the_tree_folds_and_its_nodes_are_restarted_and_killed(page, site):
    page.goto(f"{site.url}/tree")
    pool, ear = page.locator("[data-key='pools/mail']"), "[data-key='subscribers/ear']"
    page.locator("[data-key=pools] summary strong").click()
    press(page, "Restart", "restarted subscribers/ear", ear, confirms=True)
    press(page, "Kill", "killed subscribers/ear", ear, confirms=True)
    expect(page.locator(ear)).to_contain_text("2 restarts")
    expect(page.locator("#crashes")).to_contain_text("subscribers/ear")
    expect(pool).to_be_hidden()


def test_tasks_are_searched_filtered_and_paged_by_keyboard_with_a_url_for_each(page, site):
    site.do(lambda client: [client.schedule("count", f"many {n:02}") for n in range(60)])
    site.do(lambda client: client.pause("count", "many 07"))
    page.goto(f"{site.url}/tasks")
    page.keyboard.type("/MANY ")
    expect(page.locator(".pages")).to_contain_text("60 tasks, page 1 of 2")
    page.get_by_role("link", name="Next").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(10)
    page.get_by_label("Status").select_option("paused")
    expect(page.locator("tbody a")).to_have_text(["count/many 07"])
    expect(page).to_have_url(f"{site.url}/tasks?q=MANY+&status=paused")
    page.get_by_label("Search").fill("nobody")
    expect(page.locator(".empty")).to_contain_text("No task matches")


def test_a_task_is_run_rerun_paused_resumed_and_stopped_only_once_confirmed(page, site):
    open_task(page, site, "it's 42")
    press(page, "Run now", "triggered count/it's 42")
    expect(page.locator("#messages")).to_contain_text("said 1")
    press(page, "Rerun", "triggered count/it's 42 for ")
    expect(page.locator("#messages code")).to_have_text(["'said 2'", "'said 1'"])
    expect(page.locator("#state")).to_have_text("2")
    expect(page.locator(".strip a")).to_have_count(2)
    page.get_by_role("button", name="Stop").click()
    page.keyboard.press("Escape")
    press(page, "Pause", "paused")
    press(page, "Resume", "resumed")
    press(page, "Stop", "stopped", confirms=True)
    expect(page.locator("h1")).to_contain_text("ended")


def test_a_schedule_is_previewed_in_the_viewers_zone_and_saved(page, site):
    open_task(page, site, "edited")
    page.get_by_text("Edit the schedule").click()
    page.get_by_label("Cron line").fill("0 25 * * *")
    expect(page.locator("#preview")).to_contain_text("hour (0-23)")
    page.get_by_label("Cron line").fill("0 6 * * *")
    page.get_by_label("Start").fill("2090-01-01T12:00")
    expect(page.locator("#preview li").first).to_contain_text("1 Jan 2090, 15:00:00")
    press(page, "Save", "rescheduled count/edited")
    expect(page.locator("#schedule")).to_contain_text("1 Jan 2090, 15:00:00")
    page.reload()
    expect(page.locator("[name=start]")).to_have_value("2090-01-01T12:00")
    page.get_by_text("Run a past time").click()
    page.get_by_label("Due at").fill("2020-01-01T09:00")
    press(page, "Run it", "for 1 Jan 2020, 09:00:00")
    page.get_by_text("Edit the schedule").click()
    page.get_by_label("End").fill("2020-01-01T09:00")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("dialog")).to_contain_text("That end has passed")


def test_an_update_keeps_the_scrolling_a_selection_and_half_typed_text(page, site):
    page.set_viewport_size({"width": 800, "height": 300})
    open_task(page, site, "steady")
    page.get_by_text("Edit the schedule").click()
    page.get_by_label("Cron line").press_sequentially("0 6 ")
    site.do(lambda client: client.trigger("count", "steady"))
    expect(page.locator("#messages")).to_contain_text("said 1")
    page.keyboard.type("* * *")
    expect(page.get_by_label("Cron line")).to_have_value("0 6 * * *")
    expect(page.locator("#preview li")).to_have_count(5)
    page.locator("#state").select_text()
    top = page.locator("#state").bounding_box()["y"]
    site.do(lambda client: client.trigger("count", "steady"))
    expect(page.locator("#messages")).to_contain_text("said 2")
    assert page.evaluate("[getSelection().toString(), scrollY > 0]") == ["1", True]
    assert page.locator("#state").bounding_box()["y"] == top


def test_a_job_shows_its_values_and_is_retried_or_cancelled(page, site, tmp_path):
    job = site.do(lambda client: client.pool("mail").queue("needs_file", (f"{tmp_path}/a",)))
    page.goto(f"{site.url}/jobs?pool=mail&status=error")
    page.get_by_role("link", name=job.id[-8:]).click()
    expect(page.locator("#facts")).to_contain_text(f"{tmp_path}/a")
    expect(page.locator("#error pre")).to_contain_text("FileNotFoundError")
    (tmp_path / "a").write_text("found it")
    press(page, "Retry", "queued again")
    expect(page.locator("#facts")).to_contain_text("'found it'")
    page.goto(f"{site.url}/jobs?pool=local")
    page.get_by_role("link", name="nothing").click()
    expect(page.locator("#facts")).to_contain_text("kept in memory")
    press(page, "Cancel", "cancelled", confirms=True)


def test_all_that_match_are_retried_or_cancelled_and_a_pool_is_paused(page, site):
    site.do(lambda client: [client.pool("bulk").queue("needs_file", ("",)) for _ in range(3)])
    bystander = site.do(lambda client: client.pool("held").queue("nothing", delay="1h"))
    page.goto(f"{site.url}/jobs")
    page.get_by_role("link", name="3 error").click()
    press(page, "Pause", "paused pools/bulk", "[data-key='True bulk']")
    press(page, "Retry all that match", "retried 3 jobs", confirms=True)
    page.get_by_role("link", name="3 waiting").click()
    press(page, "Cancel all that match", "cancelled 3 jobs", confirms=True)
    press(page, "Resume", "resumed pools/bulk", "[data-key='True bulk']")
    assert site.do(lambda client: client.pool("held").job(bystander.id).status) == "delayed"


def test_a_group_shows_how_far_its_undo_has_come_and_is_resumed(page, site, tmp_path):
    (tmp_path / "name").write_text(f"{tmp_path}/a")  # The result, which its undo is given.

    def order(client):
        with client.pool("saga").group(on_error="undo") as group:
            first = group.queue("needs_file", (f"{tmp_path}/name",), undo="needs_file")
            second = group.queue("nothing", after=first, undo="nothing")
            group.queue("needs_file", ("",), after=[first, second])
        return group.id

    page.goto(f"{site.url}/job?id={site.do(order)}")
    expect(page.locator("#graph .status")).to_have_text(["undo failed", "undone", "error"])
    expect(page.locator("#graph")).to_contain_text("1 of 2 steps undone")
    expect(page.locator("#graph .arrow")).to_have_count(3)
    (tmp_path / "a").touch()
    press(page, "Resume the undo", "resumed the undo")
    expect(page.locator("#graph")).to_contain_text("2 of 2 steps undone")


def test_every_page_keeps_text_as_text_and_fits_a_phone_in_the_dark(page, site):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    open_task(page, site, id := 'bad"><script>alert(1)</script>&#')
    press(page, "Run now", id)
    expect(page.locator("#runs")).to_contain_text('<img src=x onerror="alert(1)">\\u202e\\ud800')
    job = site.do(lambda client: client.pool("held").queue("nothing", (id * 9,), delay="1h"))
    for path in [page.url.removeprefix(site.url), "/", "/tree", "/tasks", f"/job?id={job.id}"]:
        page.goto(site.url + path)
        expect(page.locator("main")).to_contain_text(id)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 20, 26)"


def test_long_names_wrap_on_a_phone_where_a_reader_is_told_so(browser, sqlite_url):
    name = "LongName" * 12
    with serving("mounted", sqlite_url) as site, browser.new_context() as context:
        site.do(lambda client: client.schedule(name, name, [1]))
        site.do(lambda client: client.trigger(name, name))
        job = site.do(lambda client: client.pool(name).queue(name))
        site.shows("/tasks?status=evicted", "KeyError")
        context.add_cookies([{"name": "role", "value": "support", "url": site.url}])
        page = context.new_page()
        page.set_viewport_size({"width": 320, "height": 640})
        for path in ["", "tree", "tasks", f"task?path={name}/{name}", "jobs", f"job?id={job.id}"]:
            page.goto(f"{site.url}/{path}")
            expect(page.locator("main")).to_contain_text(name)
            expect(page.locator("[aria-busy]")).to_have_count(0)
            expect(page.get_by_text("Read only")).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") <= 320, path


def test_ticks_stay_with_their_rows_and_an_action_does_only_what_was_confirmed(page, site):
    def queue(count):
        return site.do(
            lambda c: [c.pool("ticks").queue("nothing", delay="1h").id for _ in range(count)]
        )

    first, spared, last = queue(3)
    page.goto(f"{site.url}/jobs?pool=ticks&status=delayed")
    cancel, dialog = (
        page.get_by_role("button", name="Cancel the ticked"),
        page.get_by_role("dialog"),
    )
    expect(cancel).to_be_disabled()
    page.get_by_label("Tick all").check()
    page.get_by_label(spared[-8:]).uncheck()
    [new] = queue(1)
    expect(page.get_by_label(new[-8:])).not_to_be_checked()
    expect(page.get_by_label("Tick all")).to_be_checked(indeterminate=True)
    cancel.click()
    expect(dialog).to_contain_text("This will cancel 2 jobs: 2 of nothing.")
    dialog.get_by_role("button", name="Go back").click()
    press(page, "Cancel the ticked", "cancelled 2 jobs", confirms=True)
    expect(page.locator("[data-tick]:checked")).to_have_count(0)
    cancelled = site.do(lambda client: [job.id for job in client.pool("ticks").jobs("cancelled")])
    assert cancelled == [first, last]


def test_jobs_are_searched_as_one_types(page, site):
    job = site.do(lambda client: client.pool("held").queue("nothing", ("a needle",), delay="1h"))
    page.goto(f"{site.url}/jobs")
    page.keyboard.type("/needle")
    expect(page.locator(".list tbody a")).to_have_text([f"nothing {job.id[-8:]}"])
    page.get_by_label("Function").fill("other")
    expect(page.locator(".empty")).to_contain_text("No job matches")


def test_a_page_says_when_the_connection_is_lost_and_keeps_what_it_had(page):
    with serving("standalone", None) as own:
        page.goto(f"{own.origin}/?token={quote(TOKEN)}")
        expect(page).to_have_url(f"{own.url}/")
        page.context.set_offline(True)
        expect(page.get_by_role("alert")).to_contain_text("the connection is lost")
        page.context.set_offline(False)
        expect(page.locator("#connection")).to_be_hidden()
        own.program.signal(signal.SIGTERM)
        assert own.program.wait() == 0
        eventually(page.locator("#connection").is_visible)
        expect(page.locator("#nodes")).to_be_visible()
        page.close()
    page.complaints[:] = [each for each in page.complaints if not re.search("net::|503", each)]


def test_a_browser_that_has_signed_in_sends_no_cookie_to_another_port(browser):
    heard = []

    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers.get("Cookie"))
            self.send_error(404)

    with (
        serving("standalone", None) as site,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour,
        browser.new_context() as context,
    ):
        threading.Thread(target=neighbour.serve_forever).start()
        try:
            page = context.new_page()
            page.goto(f"{site.origin}/?token={quote(TOKEN)}")
            page.get_by_role("link", name="Tree").click()
            expect(page.locator("main")).to_contain_text("schedulers")
            page.goto(f"http://127.0.0.1:{neighbour.server_port}/")
        finally:
            neighbour.shutdown()
    assert set(heard) == {None}
