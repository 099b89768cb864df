"""The dashboard in headless Chromium."""

import concurrent.futures
import os
import re
import shutil
import signal
import time

import pytest

import farhand as fh
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from tests.coordination.harness import TOKEN, Harness, Process, task
from tests.coordination.test_stores import leader_of
from tests.insight import crowd
from tests.insight.browser import chromium
from tests.insight.support import MARKUP, WORKER_0, WORKER_1, base_url, shown
from tests.support import W0, W1, free_port, make_certificates

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def row(page, task):
    short = "worker:" + task.rpartition(":")[2]
    return page.locator("#tasks tbody tr", has=page.get_by_text(short, exact=True))


def dashboard(harness, **settings):
    address = f"127.0.0.1:{free_port()}"
    coordinator = harness.coordinator(dashboard=address, **settings)
    coordinator.dashboard_url = f"http://{address}/#key={auth.view_key(TOKEN)}"
    coordinator.token = TOKEN
    return coordinator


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
        expect(page.locator("#events")).to_contain_text("Died or stopped answering")
        expect(page).to_have_title("(1 down) Farhand")
        cluster.restart(W1)
        expect(row(page, WORKER_1).locator(".pill")).to_have_text("alive")
    expect(page.get_by_role("status")).to_contain_text("The coordinator doesn't answer")
    page.set_viewport_size({"width": 390, "height": 500})
    page.locator("#barriers").scroll_into_view_if_needed()
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)


# Each gives the text that breaks a rule.
FAINT = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
    const linear = (v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = Array.from(pen.getImageData(0, 0, 1, 1).data, (v) => linear(v / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const layers = (e) => (e ? [...layers(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  return [...document.querySelectorAll("body *")]
    .filter((e) => [...e.childNodes].some((node) => node.data?.trim()))
    .filter((e) => Math.abs(Math.log(light(layers(e)) / light([getComputedStyle(e).color]))) < Math.log(4.5))
    .map((e) => e.textContent);
}"""  # noqa: E501
CUT_OFF = """() => [...document.querySelectorAll("html, .card")]
  .filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.innerText)"""
BROKEN = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const broken = [], range = new Range();
  for (let node; (node = walker.nextNode()); )
    for (const { 0: word, index } of node.data.matchAll(/[a-z]+/gi)) {
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
      if (range.getClientRects().length > 1) broken.push(word);
    }
  return broken;
}"""


def test_every_ending_leaves_a_trace_that_any_screen_shows(page):
    with fh.LocalCluster(3, dashboard_port=0) as cluster, fh.connect(cluster) as session:
        page.goto(cluster.dashboard_url)
        x = fh.ones(3, device=W0)
        with pytest.raises(fh.errors.LinAlgError):
            fh.linalg.cholesky(-x * fh.eye(3, device=W0)).numpy()
        expect(page.locator("#errors")).to_contain_text(f"{__file__}:")
        cluster.restart(W0)
        assert x.tolist() == [1, 1, 1]
        session.publish("ones", x)
        os.kill(cluster.pid(W1), signal.SIGTERM)
        expect(row(page, WORKER_0)).to_contain_text("restarted")
        expect(row(page, WORKER_1).locator(".pill")).to_have_text("left")
        assert colour(row(page, WORKER_1).locator(".pill")) == "red"
        expect(page).to_have_title("(1 down) Farhand")
        expect(page.locator("#events")).to_contain_text("SIGTERM")
        expect(page.locator("#events")).to_contain_text("The work of")
        expect(page.locator("#errors")).to_contain_text("not positive definite")
        for scheme, width in ("light", 390), ("dark", 390), ("light", 1280), ("dark", 1280):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FAINT) == page.evaluate(BROKEN) == []
            page.wait_for_function(f"() => !({CUT_OFF})().length")  # once the plots are redrawn


def test_a_loss_keeps_its_time_across_a_restart(tmp_path):
    with Harness() as harness:
        coordinator = dashboard(harness, state_dir=str(tmp_path), heartbeat_timeout=2)
        harness.script(coordinator, task(0)).end()
        (before,) = shown(coordinator, lambda state: state["events"])
        harness.agent(coordinator).put("k", "v")  # answered once all before it is stored too
        coordinator.restart()
        (after,) = shown(coordinator, lambda state: state["events"])
    assert after == before


def test_it_works_under_tls(page, tmp_path):
    files = make_certificates(tmp_path)
    tls = fh.TLS(ca=files.ca, cert=files.cert, key=files.key)
    with fh.LocalCluster(1, dashboard_port=0, tls=tls) as cluster, fh.connect(cluster):
        _held = fh.ones(1 << 17, device=W0)
        page.goto(base_url(cluster))
        page.get_by_label("token").fill(cluster.token)
        page.keyboard.press("Enter")
        expect(page.locator("#tensors")).to_contain_text("1 MiB")
        assert page.url.startswith("https://")


@pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")
def test_a_standby_names_the_leader_and_fills_when_it_takes_over(page, tmp_path):
    with Harness() as harness:
        store = f"etcd://127.0.0.1:{harness.etcd(tmp_path).port}"
        first = leader_of([dashboard(harness, store=store, heartbeat_timeout=60)])
        second = dashboard(harness, store=store, heartbeat_timeout=60)
        worker = harness.agent(first, task(0, "worker"), address=Address("127.0.0.1", free_port()))
        worker._close(patience=30)
        shown(first, lambda state: state["events"])
        page.goto(second.dashboard_url)
        expect(page.get_by_role("status")).to_have_text("On standby")
        expect(page.locator("#standby")).to_contain_text(f"process {first.daemon.pid}")
        expect(page.locator("main")).to_be_hidden()
        first.stop()
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.locator("#events")).to_contain_text("worker:0")


@pytest.mark.timeout(300)
def test_among_200_workers_what_is_wrong_is_in_sight(page):
    with Harness() as harness:
        coordinator = dashboard(harness, heartbeat_timeout=120)
        arguments = "200", coordinator.address, TOKEN
        run = f"import runpy; runpy.run_path({crowd.__file__!r}, run_name='__main__')"
        workers = harness._own(Process("-c", run, *arguments))
        assert workers.hear() == "started"
        page.goto(coordinator.dashboard_url)
        expect(page.locator("#total-memory")).to_contain_text("of 12.5 GiB", timeout=120_000)
        workers.tell(150)
        expect(page.locator("#tasks tbody tr").first).to_contain_text("worker:150")
        expect(page.locator("#total-tasks")).to_have_text("199 of 200")
        expect(page.locator("#tasks tbody tr")).to_have_count(16)
        page.get_by_role("button", name="Show all 200").click()
        expect(page.locator("#tasks tbody tr")).to_have_count(200)


def test_it_asks_for_the_token_and_does_not_send_it(page, watched):
    sent = set()
    page.on("request", lambda request: sent.add(request.headers.get("authorization")))
    page.goto(base_url(watched))
    for wrong in ("wrong", "☃"):
        page.get_by_label("token").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this cluster's")
        assert "worker:0" not in page.content()
    page.get_by_label("token").fill(watched.token)
    page.keyboard.press("Enter")
    expect(row(page, WORKER_0)).to_be_visible()
    assert f"Bearer {watched.dashboard_url.partition('#key=')[2]}" in sent
    assert f"Bearer {watched.token}" not in sent


@pytest.mark.parametrize("start", ["http", "#key=", None], ids=["link", "fragment", "key"])
def test_the_form_says_where_to_look_and_takes_a_link_or_a_key(page, watched, start):
    page.goto(base_url(watched))
    expect(page.locator("#login")).to_contain_text("~/.config/farhand/token")
    link = watched.dashboard_url
    page.get_by_label("link").fill(link[link.index(start) :] if start else link[-64:])
    page.keyboard.press("Enter")
    expect(row(page, WORKER_0)).to_be_visible()


def test_in_clear_from_another_machine_it_asks_for_a_link_instead(page, watched):
    page.add_init_script("Object.defineProperty(window, 'isSecureContext', {value: false})")
    page.goto(base_url(watched))
    expect(page.locator("#link-only")).to_be_visible()
    expect(page.get_by_label("token")).to_be_hidden()
    page.goto(watched.dashboard_url)
    expect(row(page, WORKER_0)).to_be_visible()
    expect(page.locator("#link-only")).to_be_hidden()


def test_the_link_loads_nothing_from_elsewhere_and_its_key_is_put_away(page, watched):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(watched.dashboard_url)
    expect(page.locator("#ops polyline")).to_have_count(1)
    expect(page.locator("#bytes polyline")).to_have_count(3)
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
