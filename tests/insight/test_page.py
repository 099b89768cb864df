"""The dashboard in headless Chromium."""

import concurrent.futures
import os
import re
import signal
import time

import pytest

import farhand as fh
from tests.insight.browser import chromium
from tests.insight.support import MARKUP, WORKER_0, WORKER_1, base_url
from tests.support import W0, W1

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def row(page, task):
    return page.locator("#tasks tbody tr", has=page.get_by_text(task, exact=True))


def colour(locator):
    text = locator.evaluate("element => getComputedStyle(element).color")
    red, green, blue = map(int, re.findall(r"\d+", text))
    return "red" if red > 2 * max(green, blue) else "green" if green > 2 * red else text


@pytest.mark.final_losses
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_worker_turns_red_within_the_heartbeat_timeout(page, how):
    timeout = 10
    with fh.LocalCluster(
        2, dashboard_port=0, heartbeat_timeout=timeout, auto_restart=False
    ) as cluster:
        page.goto(cluster.dashboard_url)
        expect(row(page, WORKER_1)).to_contain_text("0 B of")
        assert colour(row(page, WORKER_1).locator(".pill")) == "green"
        os.kill(cluster.pid(W1), how)
        died = time.monotonic()
        page.wait_for_function("() => document.querySelector('tr.down')")
        assert time.monotonic() - died < timeout
        assert colour(row(page, WORKER_1).locator(".pill")) == "red"
        assert colour(row(page, WORKER_0).locator(".pill")) == "green"
        expect(row(page, WORKER_1).locator(".pill")).to_have_text("lost")
        expect(page.locator("#errors")).to_contain_text("WorkerLostError")
        expect(page).to_have_title("(1 down) Farhand")
        cluster.restart(W1)
        expect(row(page, WORKER_1).locator(".pill")).to_have_text("alive")
    expect(page.get_by_role("status")).to_have_text("The coordinator doesn't answer")


def test_it_asks_for_the_token_and_does_not_send_it(page, watched):
    sent = set()
    page.on("request", lambda request: sent.add(request.headers.get("authorization")))
    page.goto(base_url(watched))
    for wrong in ("wrong", "☃"):
        page.get_by_label("token").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this cluster's")
        assert WORKER_0 not in page.content()
    page.get_by_label("token").fill(watched.token)
    page.keyboard.press("Enter")
    expect(row(page, WORKER_0)).to_be_visible()
    assert f"Bearer {watched.dashboard_url.partition('#key=')[2]}" in sent
    assert f"Bearer {watched.token}" not in sent


def test_in_clear_from_another_machine_it_asks_for_a_link_instead(page, watched):
    page.add_init_script("Object.defineProperty(window, 'isSecureContext', {value: false})")
    page.goto(base_url(watched))
    expect(page.get_by_text("farhand view-key")).to_be_visible()
    expect(page.get_by_label("token")).to_be_hidden()
    page.goto(watched.dashboard_url)
    expect(row(page, WORKER_0)).to_be_visible()
    expect(page.get_by_text("farhand view-key")).to_be_hidden()


def test_the_link_loads_nothing_from_elsewhere_and_its_key_is_put_away(page, watched):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(watched.dashboard_url)
    expect(page.locator("#ops polyline")).to_have_count(1)
    expect(page.locator("#bytes polyline")).to_have_count(2)
    assert page.url == base_url(watched)
    assert all(url.startswith(base_url(watched)) for url in requested)
    page.reload()
    expect(row(page, WORKER_0)).to_be_visible()


def test_names_and_errors_are_shown_as_text(page, watched, monkeypatch):
    monkeypatch.setattr("sys.argv", [MARKUP.replace("/", "")])
    with (
        fh.connect(watched, task="/job:client/task:0") as first,
        fh.connect(watched, task="/job:client/task:1") as second,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        fh.device(W0),
    ):
        waiting = thread.submit(first.manager.coordination_agent.barrier, MARKUP, timeout=60)
        variable = fh.Variable(fh.ones(3), shared_name=MARKUP)
        with pytest.raises(ValueError):
            fh.apply_op("complain", variable.read(), text=MARKUP).numpy()
        page.goto(watched.dashboard_url)
        for table in ("#errors", "#tensors"):
            expect(page.locator(table)).to_contain_text(MARKUP)
        for table in ("#barriers", "#sessions"):
            expect(page.locator(table)).to_contain_text("<img src=x onerror=")
        assert page.locator("main img, main b").count() == 0
        assert page.title() == "Farhand"
        second.manager.coordination_agent.barrier(MARKUP)
        waiting.result()
        variable.delete()
