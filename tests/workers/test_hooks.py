"""Every hook, through a real runtime on each store."""

import threading
from contextlib import contextmanager

import anyio
import pytest
from store_tools import open_store

import perdure
from perdure.plugins import postgres, sqlite

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.activity
async def flaky(failures: int) -> int:
    if (attempt := perdure.current_activity().attempt) <= failures:
        raise OSError(f"attempt {attempt}")
    return attempt


@app.activity
def shout(text: str) -> tuple[str, int]:
    return text.upper(), threading.get_ident()


@app.actor
async def scribe(ctx, greeting: str):
    while not ctx.should_continue:
        request = await ctx.receive_request("in", str)
        ctx.kv["last"] = loud = (await ctx.run(shout, request.value))[0]
        ctx.set_status(loud)
        request.reply(f"{greeting} {loud} {ctx.incarnation}")
    ctx.continue_as_new(greeting)


@app.actor
async def meddler(ctx, id: str) -> str:
    try:
        await ctx.send(id, "private", "hello")
    except perdure.SendRefused as refusal:
        return str(refusal)
    return "accepted"


def plugin(function):
    return type("Plugin", (), {function.__name__: staticmethod(perdure.hookimpl(function))})()


async def test_open_store_serves_a_url_of_its_own(store_url):
    @plugin
    def perdure_open_store(url, options):
        if url == "mine://store":
            opener = postgres if "://" in store_url else sqlite
            return opener.perdure_open_store(store_url, options)

    async with app.open("mine://store", plugins=[perdure_open_store]) as runtime:
        assert await (await runtime.spawn(flaky, 0, id="job")).result() == 1
    async with perdure.connect(store_url) as client:
        assert await client.ref("job").result() == 1


class Hex:
    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return data.hex().encode()

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return bytes.fromhex(data.decode())


async def test_payloads_are_encoded_at_rest_and_replayed(store_url):
    for word in ("secret one", "secret two"):
        async with app.open(store_url, plugins=[Hex()]) as runtime:
            ref = await runtime.spawn(scribe, "secret", id="scribe", exist_ok=True)
            await ref.send("unread", word)
            assert await ref.ask("in", word, key=word) == f"secret {word.upper()} 1"
            assert (await ref.kv())["last"] == (await ref.info()).custom_status == word.upper()
    with open_store(store_url) as store:
        at_rest = repr(list(store.dump())).lower()
    assert "secret" not in at_rest and b"secret two".hex() in at_rest


async def test_admit_refuses_clients_and_actors(store_url):
    @plugin
    def perdure_admit(actor, envelope):
        if envelope.name == "private":
            raise perdure.SendRefused(f"{actor.name} takes no {envelope.payloads()[0].decode()}")

    async with app.open(store_url, plugins=[perdure_admit]) as runtime:
        ref = await runtime.spawn(scribe, "hi")
        with pytest.raises(perdure.SendRefused, match="scribe takes no 7"):
            await ref.send("private", 7)
        assert 'takes no "hello"' in await (await runtime.spawn(meddler, ref.id)).result()
        await ref.send("public", 7)
        assert (await ref.info()).unread == 1


async def test_retry_delay_retries_and_gives_up(store_url):
    asked = []

    @plugin
    def perdure_retry_delay(activity, attempt, error):
        asked.append((activity.name, attempt, str(error)))
        return 0 if attempt < 3 else False

    async with app.open(store_url, plugins=[perdure_retry_delay]) as runtime:
        assert await (await runtime.spawn(flaky, 2)).result() == 3
        assert asked == [("flaky", 1, "attempt 1"), ("flaky", 2, "attempt 2")]
        with pytest.raises(perdure.ActorFailed, match="attempt 3"):
            await (await runtime.spawn(flaky, 5)).result()


async def test_should_continue_rolls_over_and_replay_does_not_ask(store_url):
    @plugin
    def perdure_should_continue(actor, events, size):
        return actor == "scribe" and events > 3 and size > 0

    async with app.open(store_url) as runtime:
        ref = await runtime.spawn(scribe, "hi", id="scribe")
        assert [await ref.ask("in", text) for text in "ab"] == ["hi A 1", "hi B 1"]
    async with app.open(store_url, plugins=[perdure_should_continue]) as runtime:
        ref = runtime.ref("scribe")
        assert [await ref.ask("in", text) for text in "cde"] == ["hi C 1", "hi D 2", "hi E 3"]


async def test_retention_removes_only_what_it_says(store_url):
    @plugin
    def perdure_retention(actor):
        return 0 if actor.id == "fleeting" else None

    async with app.open(store_url, plugins=[perdure_retention]) as runtime:
        await (await runtime.spawn(flaky, 0, id="kept")).result()
        await runtime.spawn(flaky, 0, id="fleeting")
        with anyio.fail_after(60):
            while [info.id async for info in runtime.list()] != ["kept"]:
                await anyio.sleep(0.01)


async def test_around_activity_runs_in_the_attempts_thread_and_sees_its_error(store_url):
    seen = []

    @plugin
    @contextmanager
    def perdure_around_activity(activity):
        try:
            yield
            seen.append((activity.name, threading.get_ident()))
        except OSError as error:
            seen.append((activity.name, str(error)))  # Swallowing it does not save the attempt.

    async with app.open(store_url, plugins=[perdure_around_activity]) as runtime:
        _, thread = await (await runtime.spawn(shout, "a")).result()
        with pytest.raises(perdure.ActorFailed):
            await (await runtime.spawn(flaky, 1)).result()
    assert seen == [("shout", thread), ("flaky", "attempt 1")]


async def test_committed_sees_each_event_once_with_its_trace_and_may_raise(store_url, caplog):
    seen, traces = [], set()

    @plugin
    def perdure_trace(action, actor_id):
        return f"{action} {actor_id}"

    @plugin
    def perdure_committed(turns):
        seen.extend(event.kind for turn in turns for event in turn.events)
        traces.update(turn.trace for turn in turns)
        raise RuntimeError("a broken observer")

    for text in "ab":
        async with app.open(store_url, plugins=[perdure_trace, perdure_committed]) as runtime:
            ref = await runtime.spawn(scribe, "hi", id="scribe", exist_ok=True)
            assert await ref.ask("in", text) == f"hi {text.upper()} 1"
            history = await ref.history()
    assert ["created", *seen] == [event.kind for event in history]
    assert "ask scribe" in traces and "a broken observer" in caplog.text
