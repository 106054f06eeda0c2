import json
import math
from contextlib import contextmanager
from datetime import timedelta

import httpx
import pytest
from cli.running import read_until
from examples.launching import launch, load

import perdure

chat = load("chat_service.py")


@contextmanager
def server(folder):
    command = "uvicorn chat_service:api --timeout-graceful-shutdown 1"
    with launch("chat_service.py", command, folder, "--port", "0") as uvicorn:
        url = read_until(uvicorn.stdout, "running on").split("running on ")[1].split()[0]
        with httpx.Client(base_url=f"{url}/chats", timeout=60, trust_env=False) as web:
            yield uvicorn, web


def parse(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "event" in fields:
            yield int(fields["id"]), fields.pop("event"), json.loads(fields["data"])


def upto(events, kind):
    """The events up to the next of this kind."""
    seen = [next(events)]
    while seen[-1][1] != kind:
        seen.append(next(events))
    return seen


def test_a_conversation_under_uvicorn_outlives_a_kill(tmp_path):
    with server(tmp_path) as (uvicorn, web):
        assert web.get("/ada/events").status_code == 404
        for name, text in (("ada", ""), ("%00", "hello"), ("a" * 600, "hello")):
            assert web.post(f"/{name}", json=text).status_code == 422
        assert web.post("/ada", json="search otters").status_code == 202
        with web.stream("GET", "/ada/events") as response:
            events = parse(response)
            assert next(events) == (1, "user", "search otters")
            assert next(events) == (2, "progress", "Read page 1 about otters")
            web.post("/ada", json="publish the report")
            upto(events, "interrupted")
            user, (id, *approval) = next(events), next(events)
            assert user[1:] == ("user", "publish the report")
            assert approval == ["approval", "May I publish the report?"]
            uvicorn.kill()

    with (
        server(tmp_path) as (uvicorn, web),
        web.stream("GET", "/ada/events", headers={"Last-Event-ID": str(id)}) as response,
    ):
        events = parse(response)
        assert next(events)[:2] == (id + 1, "reminder")
        assert web.post(f"/ada/approvals/{id}", json=True).status_code == 202
        *reminders, answer = upto(events, "answer")
        assert {kind for _, kind, _ in reminders} <= {"reminder"}
        assert answer[2] == "Published the report"
        uvicorn.terminate()
        read_until(uvicorn.stdout, "Application shutdown complete")


async def say(rt, text, then=0):
    ref = await rt.spawn(chat.conversation, id="ada", exist_ok=True, send=("inbox", text))
    await rt.advance(then)
    return ref


async def kinds(ref):
    return [event["event"] for event in (await ref.kv()).values()]


@pytest.mark.anyio
async def test_an_interruption_stops_the_running_tool():
    stopped = []

    async def search(topic, page):
        try:
            await perdure.testing.sleep(math.inf if topic == "everything" else 1)
        except BaseException:
            stopped.append(topic)
            raise
        return topic

    async with perdure.testing.open(chat.app, mocks={chat.search: search}) as rt:
        await say(rt, "search everything", then=60)
        ref = await say(rt, "search otters", then=60)
        assert stopped == ["everything"]
        assert await kinds(ref) == ["user", "interrupted", "user", *["progress"] * 20, "answer"]


@pytest.mark.anyio
async def test_reminders_slow_down_and_only_the_right_approval_counts():
    async with perdure.testing.open(chat.app) as rt:
        await say(rt, "publish a draft")
        ref = await say(rt, "publish another", then=timedelta(minutes=1))
        await ref.signal("approval 2", True)
        await ref.signal("approval 5", False)
        await rt.advance(timedelta(days=1))
        asked = ["user", "approval"]
        assert await kinds(ref) == [*asked, "interrupted", *asked, *["reminder"] * 5, "answer"]
        assert [*(await ref.kv()).values()][-1]["data"] == "I have not published it"


@pytest.mark.anyio
async def test_it_goes_on_through_failures_and_incarnations():
    class Eager:
        @perdure.hookimpl
        def perdure_should_continue(self, events):
            return events > 5

    async def publish(text):
        raise OSError("the press is broken")

    mocks = {chat.publish: publish}
    async with perdure.testing.open(chat.app, mocks=mocks, plugins=[Eager()]) as rt:
        ref = await say(rt, "publish this")
        await ref.signal("approval 2", True)
        await rt.advance(0)
        await say(rt, "hello")
        assert await kinds(ref) == ["user", "approval", "failure", "user", "answer"]
        assert (await ref.info()).incarnation == 3
