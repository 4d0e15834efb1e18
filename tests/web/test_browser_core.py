"""What the script must get right in each browser, behind a proxy with a path and a login."""

import os
import shutil
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import report_missing
from tests.waiting import PATIENCE
from tests.web.serving import Gate, serving

pytestmark = pytest.mark.slow

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module", params=["chromium", "firefox-esr"])
def browser(request):
    package = request.param
    if (path := shutil.which(package) or shutil.which(package.removesuffix("-esr"))) is None:
        report_missing(f"a browser was not found; install the {package} package")
    with sync_playwright() as playwright:
        if package == "chromium":
            yield playwright.chromium.launch(executable_path=path)
        else:  # This channel drives a Firefox that Playwright has not patched.
            offline = {"MOZ_REMOTE_SETTINGS_DISABLED": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
            env = os.environ | offline
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path, env=env)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('web')}/tasc.db"
    with serving("mounted", store, "--root-path", Gate.PREFIX) as site:
        yield site


@pytest.fixture
def gate(site):
    with Gate(site) as gate:
        yield gate


@pytest.fixture
def page(browser, gate):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{gate.url}/")
        sign_in(page)
        yield page
        assert errors == []


def sign_in(page):
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("navigation", name="Views")).to_be_visible()


def open_task(page, gate):
    id = f"t{uuid.uuid4().hex}"
    gate.site.do(lambda client: client.schedule("count", id))
    gate.site.shows(path := f"/task?path=count/{id}", "Run now")
    page.goto(gate.url + path)
    return id


def button(page, label, within="main"):
    return page.locator(within).get_by_role("button", name=label, exact=True)


def test_a_double_click_acts_once_even_on_a_button_that_was_redrawn_meanwhile(page, gate):
    open_task(page, gate)
    button(page, "Run now").dblclick()
    expect(page.locator("#messages")).to_contain_text("said 1")
    button(page, "Pause").click()
    expect(page.locator("#outcome")).to_contain_text("paused")
    expect(page.locator("body.acting")).to_have_count(0)
    button(page, "Resume").dispatch_event("click", {"detail": 2})  # The second half of a slow one.
    page.get_by_text("Edit the schedule").click()
    page.get_by_label("Interval").fill("2h")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("#outcome")).to_contain_text("rescheduled")
    button(page, "Stop").dblclick()
    button(page, "Stop", "dialog").dblclick()
    expect(page.locator("#outcome")).to_contain_text("stopped")
    assert gate.actions == ["trigger", "pause", "reschedule", "stop"]


def test_an_open_traceback_stays_until_it_is_closed_though_newer_failures_push_it_off(page, site):
    first, *later = (f"t{uuid.uuid4().hex}" for _ in range(12))
    site.do(lambda client: client.schedule("doomed", first, [1]))
    row = page.locator("#failures tr", has_text=first)
    row.locator("summary").click()
    site.do(lambda client: [client.schedule("doomed", id, [1]) for id in later])
    expect(row).to_have_attribute("data-gone", "")
    expect(row.locator("pre")).to_be_visible()
    expect(page.locator("#failures tr").last).to_contain_text(first)
    row.locator("summary").click()
    expect(row).to_have_count(0)


def test_the_page_says_that_the_server_hangs_and_is_back_before_the_lost_request_ends(page, gate):
    id = open_task(page, gate)
    page.get_by_text("Edit the schedule").click()
    gate.is_hung = True
    page.get_by_label("Cron line").fill("0 6 ")
    expect(page.get_by_role("alert")).to_contain_text("the server does not answer")
    gate.site.do(lambda client: client.trigger("count", id))
    gate.is_hung = False
    expect(page.locator("#messages")).to_contain_text("said 1", timeout=12_000)
    expect(page.locator("#connection")).to_be_hidden()
    expect(page.get_by_label("Cron line")).to_have_value("0 6 ")


def test_an_expired_sign_in_reads_as_that_however_the_proxy_says_it(page, gate):
    open_task(page, gate)
    for gate.refusal in (401, 403, 200, 302):
        gate.sessions.clear()
        button(page, "Pause").click()
        expect(page.locator("#outcome")).to_contain_text("sign-in has expired, so nothing was done")
        expect(page.get_by_role("alert")).to_contain_text("your sign-in has expired")
        page.get_by_role("link", name="Sign in again").click()
        sign_in(page)
        open_task(page, gate)
    assert gate.actions == []
