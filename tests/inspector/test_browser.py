"""`serve` in a process of its own, seen through headless Chromium."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import anyio
import httpx
import pytest
from inspector.inspector_cast import AWKWARD, INTEGERS, populate, shown
from playwright.sync_api import sync_playwright

TOKEN = "0123456789abcdef"
SERVE = """import sys, perdure.inspector
perdure.inspector.serve(sys.argv[1], port=0, token=sys.argv[2] or None)"""


@contextmanager
def served(store, token=""):
    command = [sys.executable, "-I", "-c", SERVE, store, token]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@contextmanager
def chromium():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on PATH. On Debian: apt-get install chromium")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[offline, "--disable-gpu"])


def test_an_operator_finds_their_way_around(tmp_path):
    """One test, because starting a browser costs more than all that it is then asked to do."""
    store = tmp_path / "store.db"
    anyio.run(populate, store)
    with chromium() as browser, served(store, TOKEN) as url:
        assert url.startswith("http://127.0.0.1:")
        assert httpx.get(url, trust_env=False).status_code == 401
        page = browser.new_page(http_credentials={"username": "anyone", "password": TOKEN})
        page.set_default_timeout(15_000)
        complaints, requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: requests.append(request.url))

        follow_a_stall(page, url)
        read_the_timeline(page)
        check_both_themes_and_a_phone(page)
        follow_awkward_ids(page, url)
        assert complaints == []  # Such as a breach of the content security policy.
        assert all(request.startswith((url, "data:")) for request in requests)

        with page.expect_console_message(lambda message: "Security Policy" in message.text):
            page.evaluate("document.body.innerHTML = '<img src=data: onerror=window.ran=1>'")
        assert page.evaluate("window.ran") is None


def follow_a_stall(page, url):
    page.goto(url)
    page.click(".tile.stalled")
    assert page.locator("tbody tr").count() == len(AWKWARD)
    page.fill("[name=prefix]", "100%")
    page.click("button")
    page.wait_for_url("**/*prefix=100*")
    page.click("tbody a")
    assert "raise KeyError(text)" in page.inner_text("#error pre")


def read_the_timeline(page):
    page.fill("header.top input", "order")
    page.press("header.top input", "Enter")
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


def check_both_themes_and_a_phone(page):
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(style(page.locator("body"), "backgroundColor"))
    assert backgrounds == ["rgb(244, 245, 248)", "rgb(14, 17, 23)"]
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def follow_awkward_ids(page, url):
    page.goto(f"{url}actors?name=awkward")
    links = page.eval_on_selector_all("tbody a", "all => all.map(a => [a.innerText, a.href])")
    assert [text for text, _ in links] == [shown(text) for text in sorted(AWKWARD)]
    for (_, href), text in zip(links, sorted(AWKWARD), strict=True):
        page.goto(href)
        seen = page.eval_on_selector_all(
            "h1 .id, #kv .id, #kv .value, script, img", "all => all.map(each => each.innerText)"
        )
        assert seen == [shown(text), shown(text), shown(json.dumps(text, ensure_ascii=False))]
    page.click("#i1 .mark.message")
    page.click("tr:target .value")
    assert json.loads(page.inner_text("pre")) == INTEGERS


def style(locator, name):
    return locator.evaluate(f"element => getComputedStyle(element).{name}")
