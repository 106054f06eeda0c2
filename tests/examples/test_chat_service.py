import asyncio
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from browsers import chromium
from cli.running import read_until
from examples.launching import ENVIRONMENT, EXAMPLES, launch, load
from playwright.sync_api import expect

import perdure

CLOSING = "That is all I have for now, but do ask me about anything else."


def address(uvicorn):
    return read_until(uvicorn.stdout, "running on").split("running on ")[1].split()[0]


@contextmanager
def killed_in_the_end(store, printed, port="0", **settings):
    command = [sys.executable, "-m", "uvicorn", "watched_chat:api", "--port", port]
    settings |= {"CHAT_STORE": store, "CHAT_LEASE": "2", "PYTHONPATH": str(EXAMPLES)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    folder = Path(__file__).parent
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT | settings, **options) as uvicorn:
        try:
            yield address(uvicorn)
        finally:
            uvicorn.kill()
            printed += uvicorn.stdout.read().splitlines()


def test_a_page_ends_with_the_right_text_when_the_server_is_killed(store_url, tmp_path):
    topic, printed, said = "<img src=x onerror=alert(1)> &amp; otters", [], []

    def say(text):
        page.fill("#text", text)
        page.press("#text", "Enter")

    def shows(*paragraphs):
        script = "[...document.querySelectorAll('#log p:not(:empty)')].map(p => p.textContent)"
        wanted = [*said, *paragraphs]
        try:
            page.wait_for_function(f"wanted => `${{{script}}}` == `${{wanted}}`", arg=wanted)
        finally:
            assert page.evaluate(script) == wanted

    with chromium() as browser:
        page, errors = browser.new_page(viewport={"width": 760, "height": 620}), []
        page.on("pageerror", errors.append)
        first = f"I will search {topic}. "
        second = f"There are three articles about {topic}. {CLOSING}"
        with killed_in_the_end(store_url, printed, HANG_AT=" all") as url:
            page.goto(url)
            say(f"search {topic}")
            said.append(f"search {topic}")
            shows(first + second.partition(" all")[0])
            before = page.locator("#log span").first.get_attribute("id")
        expect(page.locator("#status")).to_have_text("Reconnecting…")
        say("publish this")  # While there is no server.

        port = url.rpartition(":")[2]
        with killed_in_the_end(store_url, printed, port):
            said += [first + second, "publish this", "I will publish this. "]
            said.append('May I run publish {"topic":"this"}?')
            shows()
            assert page.locator(f"#{before}").count() == page.locator("#log img").count() == 0
            page.screenshot(path=tmp_path / "page.png")

        with killed_in_the_end(store_url, printed, port, HANG_AT=" forever"):
            page.click("#approve")
            said += ["Approved", f"I have published this. {CLOSING}"]
            say("talk forever")
            shows("talk forever", "You said: talk")
            page.click("#stop")
            said += ["talk forever", "You said: talk", "Stopped"]
            shows()
            page.reload()
            shows()
            expect(page.locator("button:visible")).to_have_text(["Send"])
    assert errors == []
    work = ("model finished", "searching", "publishing", "Traceback")
    assert [line.partition(" with the key")[0] for line in printed if line.startswith(work)] == [
        f"model finished: {first}",
        f"searching for {topic!r}",
        f"model finished: {second}",
        "model finished: I will publish this. ",
        "publishing 'this'",
        f"model finished: I have published this. {CLOSING}",
    ]


def parse(response):
    blocks = re.finditer(r"data: (.*)\nid: (\d+)\n", read_to_the_end_event(response))
    return [(int(block[2]), json.loads(block[1])) for block in blocks]


def read_to_the_end_event(response):
    text = ""
    for chunk in response.iter_text():
        if '"end"' in (text := text + chunk) and text.endswith("\n\n"):
            return text
    raise AssertionError(text)


def test_it_runs_as_its_docstring_says_and_refuses_bad_input(tmp_path):
    shutil.copy(EXAMPLES / "chat_service.html", tmp_path)
    command = "uvicorn chat_service:api --timeout-graceful-shutdown 1"
    with (
        launch("chat_service.py", command, tmp_path, "--port", "0") as uvicorn,
        httpx.Client(base_url=address(uvicorn), timeout=60, trust_env=False) as web,
    ):
        assert "Stop generating" in web.get("/").text
        chat = "/chats/acme/ada"
        assert web.get(f"{chat}/events").status_code == 404
        assert web.put(chat).status_code == 204
        assert web.post("/chats/other/ada/messages", json="hello").status_code == 404
        as_json = {"Content-Type": "application/json"}
        refused = [
            *(web.put(f"/chats/acme/{name}") for name in ("%00", "a" * 600, "a%0A")),
            *(web.post(f"{chat}/messages", json=text) for text in ("", "a" * 10_001, 5)),
            web.post(f"{chat}/messages", content=rb'"\ud800"', headers=as_json),
            web.post(f"{chat}/approvals/1", json=True),
            *(web.get(f"{chat}/events", headers={"Last-Event-ID": id}) for id in ("-1", "9" * 30)),
        ]
        assert [response.status_code for response in refused] == [422] * len(refused)
        assert web.post(f"{chat}/answers/{uuid4()}/stop").status_code == 202

        text = "a\n\ndata: b\x00"
        web.post(f"{chat}/messages", json=text)
        with web.stream("GET", f"{chat}/events") as response:
            events = parse(response)
        assert "".join(event["text"] for _, event in events) == f"{text}You said: {text}"
        resume = {"Last-Event-ID": str(events[1][0])}
        with web.stream("GET", f"{chat}/events", headers=resume) as response:
            assert parse(response) == events[2:]
        uvicorn.terminate()
        read_until(uvicorn.stdout, "Application shutdown complete")


def test_it_passes_a_strict_type_check():
    command = [sys.executable, "-m", "mypy", "--strict", EXAMPLES / "chat_service.py"]
    ran = subprocess.run(command, cwd=EXAMPLES.parent, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def chat():
    return load("chat_service.py")


async def until(events, kind):
    async for item in events:
        if getattr(getattr(item, "value", None), "kind", None) == kind:
            return item.value
    raise AssertionError(f"the stream ended with no {kind}")


@pytest.mark.anyio
async def test_a_tenant_at_its_limit_holds_up_no_other(chat):
    begun = asyncio.Queue()

    async def endless(messages, info):
        begun.put_nowait(perdure.current_activity().actor_id)
        await asyncio.Event().wait()
        yield ""

    chat.agent.model.stream_function = endless
    async with chat.app.open(":memory:", grace=0.05) as rt:

        async def say(id):
            group, message = id.partition("/")[0], ("inbox", "hello")
            return await rt.spawn(chat.conversation, id=id, group=group, send=message)

        for id in ("acme/1", "acme/2"):
            ref = await say(id)
            assert await begun.get() == id
        await until((await say("acme/3")).stream("chat", str | chat.Event), "user")
        await say("other/1")
        assert await begun.get() == "other/1"
        assert [job.running for job in await rt.ref("acme/3").activities()] == [False]
        await ref.signal(f"stop {(await until(ref.stream('chat', str | chat.Event), 'user')).id}")
        assert await begun.get() == "acme/3"


@pytest.mark.anyio
async def test_it_goes_on_through_refusals_stops_failures_and_incarnations(chat, capsys):
    class Eager:
        @perdure.hookimpl
        def perdure_should_continue(self, events):
            return events > 3

    heard = []

    async def model(messages, info):
        parts = [part for message in messages for part in message.parts]
        heard[:] = [part.content for part in parts if isinstance(part, chat.UserPromptPart)]
        if parts[-1].content == "break":
            raise OSError("the model is down")
        publish = {0: chat.DeltaToolCall("publish", '{"topic": "it"}')}
        yield publish if parts[-1].content.startswith("publish") else "fine"

    chat.agent.model.stream_function = model
    async with perdure.testing.open(chat.app, plugins=[Eager()], patience=30) as rt:
        ref = await rt.spawn(chat.conversation)
        await ref.send_many("inbox", ["publish this", "publish that", "break", "hello"])
        events = ref.stream("chat", str | chat.Event)
        await ref.signal(f"approval {(await until(events, 'approval')).id}", False)
        assert (await until(events, "end")).text == ""
        answer, _ = await until(events, "user"), await until(events, "approval")
        await ref.signal(f"stop {answer.id}")
        ends = [(await until(events, "end")).text for _ in range(3)]
        assert ends == ["Stopped", "Something went wrong", ""]
        assert (await ref.info()).incarnation > 2
    assert heard == ["publish this", "hello"]
    assert "publishing" not in capsys.readouterr().out
