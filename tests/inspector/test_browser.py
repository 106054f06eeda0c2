"""An operator's jobs, done in headless Chromium against live workers."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product

import httpx
import pytest
import uvicorn
from anyio.from_thread import start_blocking_portal
from browsers import chromium
from fastapi import FastAPI
from inspector import shop
from inspector.inspector_cast import AWKWARD, INTEGERS, populate, reaches, shown
from playwright.sync_api import expect

import perdure
from perdure.inspector import create_app

TOKEN = "0123456789abcdef"
SERVE = """import sys, perdure.inspector
perdure.inspector.serve(sys.argv[1], port=0, token=sys.argv[2], allow_changes=bool(sys.argv[3]))"""
PHONE, DESKTOP = 360, 1280
USUAL = [("sqlite", "served", PHONE), ("postgres", "mounted", DESKTOP)]
MATRIX = [
    pytest.param(*each, marks=() if each in USUAL else pytest.mark.deep)
    for each in product(("sqlite", "postgres"), ("served", "mounted"), (PHONE, DESKTOP))
]
# The narrowest that anything with a long text is, and how far the page and its cards overflow.
MEASURE = """() => [
  Math.min(...[...document.querySelectorAll("pre, td.wide, summary, .notice")]
    .filter(each => each.checkVisibility() && each.innerText.length > 60)
    .map(each => each.clientWidth), 999),
  Math.max(...[document.documentElement, ...document.querySelectorAll(".card")]
    .map(each => each.scrollWidth - each.clientWidth))]"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the session, because Playwright keeps an event loop running in this thread."""
    with chromium() as started:
        yield started


@pytest.fixture
def portal():
    with start_blocking_portal() as portal:
        yield portal


@contextmanager
def served(store, allow_changes=""):
    command = [sys.executable, "-I", "-c", SERVE, store, TOKEN, allow_changes]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@contextmanager
def mounted(portal, rt):
    api = FastAPI()
    api.mount("/ops/perdure", create_app(rt, token=TOKEN, allow_changes=True))
    server = uvicorn.Server(uvicorn.Config(api, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = portal.start_task_soon(server.serve, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/ops/perdure/"
        finally:
            server.should_exit = True
            serving.result()


@contextmanager
def visiting(browser, url, width=DESKTOP):
    login, size = {"username": "anyone", "password": TOKEN}, {"width": width, "height": 800}
    with browser.new_context(http_credentials=login, viewport=size) as context:
        page = context.new_page()
        page.set_default_timeout(30_000)
        complaints, requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page, complaints
        assert all(request.startswith((url, "data:")) for request in requests)


class Operator:
    def __init__(self, page, portal, rt):
        self.page, self.portal, self.rt = page, portal, rt

    def call(self, function, *args, **options):
        return self.portal.call(partial(function, *args, **options))

    def awaits(self, id, status):
        self.call(reaches, self.rt.ref(id), lambda info: info.status == status)

    def click(self, selector):
        with self.page.expect_navigation():
            self.page.locator(selector).first.click()
        narrowest, overflow = self.page.evaluate(MEASURE)
        assert narrowest > 250 and overflow == 0, self.page.url

    def sees(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def search(self, text):
        self.page.fill("header.top input", text)
        with self.page.expect_navigation():
            self.page.press("header.top input", "Enter")

    def repair(self, name, outcome, /, **fields):
        self.click(f".button:text-is('{name}…')")
        for field, value in fields.items():
            self.page.fill(f".confirm [name={field}]", value)
        self.click(".confirm button")
        self.sees("#report", outcome)


@pytest.mark.parametrize(("store_url", "how", "width"), MATRIX, indirect=["store_url"])
def test_an_operator_notices_problems_and_repairs_them(browser, portal, store_url, how, width):
    shop.faults.update({"carrier", "pricing"})
    shop.charges.clear()
    with ExitStack() as stack:
        opening = shop.app.open(store_url, durability="process")
        rt = stack.enter_context(portal.wrap_async_context_manager(opening))
        url = stack.enter_context(
            served(store_url, "1") if how == "served" else mounted(portal, rt)
        )
        page, complaints = stack.enter_context(visiting(browser, url, width))
        operator = Operator(page, portal, rt)
        retry_failed_orders(operator)
        free_the_parent_of_a_stalled_child(operator)
        rewind_and_finish_the_checkout(operator)
        give_up_work_that_nothing_can_run(operator)
        assert complaints == []  # Such as a breach of the content security policy.


def retry_failed_orders(operator):
    operator.sees("#verdict", "All is well")
    operator.page.fill("header.top input", "half typed")
    for amount, plan in ((1, "pro"), (2, "pro"), (3, "free"), (4, "pro")):
        id = f"order-{amount}"
        operator.call(operator.rt.spawn, shop.order, amount, id=id, labels={"plan": plan})
        operator.awaits(id, "failed")
    operator.sees("#verdict", "4 failed")  # With no reload.
    assert operator.page.input_value("header.top input") == "half typed"
    operator.click("#faults a:text('4 actors')")
    operator.click("tbody a")
    operator.sees("#error", "refused the connection")
    shop.faults.remove("carrier")
    operator.repair("Retry", "has been retried")
    operator.sees("h1", "order-4 completed")
    operator.sees("#repaired", "Retried")
    operator.click("#labels a")
    operator.click(".tabs a:text('Failed')")
    operator.repair("Retry all that match", "Retried 2 actors")
    for id, status in (("order-1", "completed"), ("order-2", "completed"), ("order-3", "failed")):
        operator.awaits(id, status)
    assert shop.charges == [1, 2, 3, 4]


def free_the_parent_of_a_stalled_child(operator):
    parent = operator.call(operator.rt.spawn, shop.checkout, id="checkout-7731-eu")
    operator.call(reaches, parent, lambda info: info.waiting_for)
    basket = operator.rt.ref("checkout-7731-eu/basket")
    operator.call(basket.send_many, "items", [{"price": 10}, {"prize": 5}, {"cost": 5}])
    operator.awaits(basket.id, "stalled")
    operator.search("7731")
    operator.click("tbody a")
    operator.sees("#diagnosis", "held up by checkout-7731-eu/basket, which is stalled")
    operator.click("#diagnosis .button:text('Open')")
    operator.page.click("#error summary")
    operator.sees("#error pre", 'item["price"]')
    assert operator.page.evaluate(MEASURE)[0] > 250
    operator.repair("Skip", "without that message")
    operator.call(reaches, basket, lambda info: info.error and info.dead_letters)
    shop.faults.remove("pricing")
    operator.click(".brand")
    operator.click(".tile.stalled")
    operator.repair("Resume all that match", "Resumed 1 actor")
    operator.search(f"{basket.id} ")
    operator.repair("Redrive", "Moved 1 dead letter")
    operator.call(
        reaches, basket, lambda info: not info.unread and "items" in str(info.waiting_for)
    )
    assert shop.charges[4:] == [10, 10, 10]


def rewind_and_finish_the_checkout(operator):
    operator.page.reload()
    operator.click(".rewind >> nth=-2")
    operator.sees("#dry-run", "activity 'charge'")
    operator.sees(".confirm", "cannot be undone")
    operator.click(".confirm button")
    operator.sees("#timeline .operator", "rewound")
    operator.repair("Send", "has been sent", value="null")
    operator.awaits("checkout-7731-eu/basket", "completed")
    assert shop.charges[4:] == [10, 10, 10, 10]
    operator.click("#parent a")
    operator.sees("#children", "1 completed")
    operator.repair("Signal", "has been sent", name="approve")
    assert operator.call(operator.rt.ref("checkout-7731-eu").result) == 10


def give_up_work_that_nothing_can_run(operator):
    operator.call(operator.rt.spawn, "odrer", id="typo")
    operator.call(operator.rt.spawn, shop.basket, id="unwanted")
    operator.click(".brand")
    operator.sees("#unserved", "odrer")
    operator.click("#unserved a")
    operator.click("tbody a")
    operator.sees("#diagnosis", "No running worker has registered odrer")
    operator.repair("Terminate", "has been terminated", reason="a typo")
    operator.sees("#error", "a typo")
    operator.search("unwanted")
    operator.repair("Cancel", "asked to stop")
    operator.awaits("unwanted", "cancelled")


def test_an_onlooker_finds_their_way_around(browser, portal, tmp_path):
    store = tmp_path / "store.db"
    portal.call(populate, store)
    with served(store) as url, visiting(browser, url) as (page, complaints):
        assert httpx.get(url, trust_env=False).status_code == 401
        filter_and_go_back(page)
        read_the_timeline(page)
        check_both_themes(page)
        follow_awkward_ids(page, url)
        assert complaints == []

        with page.expect_console_message(lambda message: "Security Policy" in message.text):
            page.evaluate("document.body.innerHTML = '<img src=data: onerror=window.ran=1>'")
        assert page.evaluate("window.ran") is None
        replace_the_store(page, url, portal, store)


def filter_and_go_back(page):
    page.click(".tile.stalled")
    page.fill("[name=contains]", "100%")
    page.click("button")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(len(AWKWARD))
    assert page.input_value("[name=contains]") == ""


def replace_the_store(page, url, portal, store):
    async def make():
        async with perdure.connect(store) as client:
            await client.spawn("fresh", id="the only one")

    page.goto(url)
    for file in store.parent.glob("store.db*"):
        file.unlink()
    expect(page.locator("#stale")).to_be_visible()
    portal.call(make)
    expect(page.locator("#unserved")).to_contain_text("fresh")
    expect(page.locator("#stale")).to_be_hidden()


def read_the_timeline(page):
    page.fill("header.top input", "order ")
    page.press("header.top input", "Enter")
    page.wait_for_selector("#timeline")
    timer, signal_ = (page.locator(f"#i1 .mark.{kind}").first for kind in ("timer", "signal"))
    column = page.locator("#i1 th[scope=col]").nth(2).bounding_box()
    for mark in (timer, signal_):
        box = mark.bounding_box()
        assert column["x"] < box["x"] < box["x"] + box["width"] < column["x"] + column["width"]
    assert (style(timer, "borderTopStyle"), style(signal_, "borderTopStyle")) == ("dashed", "solid")
    page.click("#i1 .mark.call")
    assert page.inner_text("h1 .id") == "parcel"
    page.click("#parent a")
    page.click("#i1 .mark.signal")
    assert page.inner_text("tr:target").split()[-3:] == ["signal", "approve", "null"]
    page.click("h1 a")
    page.wait_for_selector("#timeline")


def check_both_themes(page):
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(style(page.locator("body"), "backgroundColor"))
    assert backgrounds == ["rgb(244, 245, 248)", "rgb(14, 17, 23)"]


def follow_awkward_ids(page, url):
    page.goto(f"{url}actors?name=awkward")
    links = page.eval_on_selector_all(
        "tbody td:first-child a", "all => all.map(a => [a.innerText, a.href])"
    )
    assert [text for text, _ in links] == [shown(text) for text in sorted(AWKWARD)]
    for (_, href), text in zip(links, sorted(AWKWARD), strict=True):
        page.goto(href)
        page.fill(
            "#kv input[name=key]", text[0].strip()
        )  # The form must send the id back as it is.
        with page.expect_navigation():
            page.press("#kv input[name=key]", "Enter")
        seen = page.eval_on_selector_all(
            "h1 .id, #kv .id, #kv .value, main script, img",
            "all => all.map(each => each.innerText)",
        )
        assert seen == [shown(text), shown(text), shown(json.dumps(text, ensure_ascii=False))]
    page.click("#i1 .mark.message")
    page.click("tr:target .value")
    assert json.loads(page.inner_text("pre")) == INTEGERS


def style(locator, name):
    return locator.evaluate(f"element => getComputedStyle(element).{name}")
