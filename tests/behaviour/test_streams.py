"""Streams: what readers see, when they end, and what writers may add."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import anyio
import pytest
from behaviour.exporter import Reader
from behaviour.harness import both_backends, both_stores, once, stalled, together, until, waiting

import perdure
from perdure import Item, Limits, Retry, current_activity
from perdure.journal.progress import Progress

pytestmark = pytest.mark.anyio


@dataclass
class Line:
    price: Decimal


@pytest.fixture
def app():
    app = perdure.App()

    @app.actor
    async def scribe(ctx):
        while True:
            match await ctx.receive("do"):
                case ["emit", stream, *values]:
                    for value in values:
                        ctx.emit(stream, value)
                case ["close", stream]:
                    ctx.close_stream(stream)
                case ["continue"]:
                    ctx.continue_as_new()
                case ["checkpoint"]:
                    ctx.checkpoint()
                case ["end"]:
                    return

    return app


async def tell(ref, *orders):
    await ref.send_many("do", [order.split() for order in orders])


async def stored(ref, name="out", **options):
    return await Reader().follow(ref, name=name, follow=False, **options)


class Reads:
    """A plugin that notes which streams are read."""

    def __init__(self):
        self.streams = []

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self):
        store = yield
        read = store.stream

        def stream(id, name, after):
            page = read(id, name, after)
            self.streams.append(name)
            return page

        store.stream = stream
        return store


def readers_waiting(client):
    return sum(map(len, client._host.waiters._shared.values()))


# Reading


async def test_a_stream_lasts_across_restarts_and_the_end_and_goes_with_its_actor(rig, app):
    async with rig.open(app) as rt:
        ref = await rt.spawn("scribe", id="a")
        await tell(ref, "emit out a b", "emit other x", "continue", "emit out c", "checkpoint")
        await tell(ref, "emit out d")
        await Reader().follow(ref, 4)
    async with rig.open(app) as rt:
        await tell(ref := rt.ref("a"), "emit out e", "end")
        items = [item async for item in ref.stream("out")]
        assert [item.value for item in items] == [*"abcde"]
        assert all(abs(datetime.now(UTC) - item.time).total_seconds() < 600 for item in items)
        for index, item in enumerate(items):
            assert [each async for each in ref.stream("out", after=item.offset)] == items[
                index + 1 :
            ]
        assert [each.name for each in await ref.streams()] == ["other", "out"]
        assert await ref.streams(after="other") == [perdure.Stream("out", items[-1].offset, False)]
        await rt.delete("a")
        with pytest.raises(perdure.ActorNotFound):
            await stored(ref)
        assert await stored(await rt.spawn("scribe", id="a")) == []


@pytest.mark.parametrize("ending", ["close out", "end", "terminate"])
async def test_readers_wait_for_a_stream_to_begin_and_end_with_it(rig, app, ending):
    async def write():
        await until(lambda: readers_waiting(rt) and readers_waiting(client))
        await tell(ref, "emit out a")
        await until(lambda: here.items and there.items)
        await (ref.terminate() if ending == "terminate" else tell(ref, ending))

    async with rig.open(app) as rt, rig.connect() as client:
        ref, here, there = await rt.spawn("scribe"), Reader(), Reader()
        assert await stored(ref) == []
        found = await together(here.follow(ref), there.follow(client.ref(ref.id)), write())
        assert found == [["a"], ["a"], None]
        assert await Reader().follow(ref) == ["a"]
        assert [each.closed for each in await ref.streams()] == [ending == "close out"]


@once
async def test_a_reader_of_a_deleted_actor_never_reads_its_successor(rig, app):
    async with rig.open(app) as rt:
        await tell(ref := await rt.spawn("scribe", id="a"), "emit out old")
        stream = ref.stream("out")
        await anext(stream)
        await ref.terminate()
        await rt.delete("a")
        await tell(await rt.spawn("scribe", id="a"), "emit out new newer")
        with pytest.raises(perdure.ActorNotFound):
            await anext(stream)


@both_backends
async def test_closing_ends_the_waiting_readers(rig, app):
    async def read(ref):
        with pytest.raises(perdure.RuntimeClosed):
            await Reader().follow(ref)

    async with anyio.create_task_group() as group, rig.open(app) as rt:
        ref = await rt.spawn("scribe")
        for _ in range(3):
            group.start_soon(read, ref)
        await until(lambda: readers_waiting(rt) == 3)


@once
async def test_items_are_typed_and_a_misfit_is_named_after_those_before_it(rig, app):
    @app.actor
    async def till(ctx):
        for value in (Line(Decimal("1.10")), "two\nlines", Line(Decimal(3))):
            ctx.emit("out", value)

    async with rig.open(app) as rt:
        stream = (ref := await rt.spawn(till)).stream("out", Line)
        assert (await anext(stream)).value == Line(Decimal("1.10"))
        with pytest.raises(perdure.PayloadError, match="offset 2 of 'out'"):
            await anext(stream)
        assert (await stored(ref))[:2] == [{"price": Decimal("1.10")}, "two\nlines"]
        for name, after in (("", 0), (1, 0), ("out", -1), ("out", "1")):
            with pytest.raises((perdure.UsageError, perdure.LimitError)):
                await anext(ref.stream(name, after=after))


@both_stores
async def test_a_change_is_read_once_and_only_for_the_stream_that_it_concerns(rig, app):
    reads, readers = Reads(), [Reader() for _ in range(20)]
    async with rig.open(app, [reads]) as rt, anyio.create_task_group() as group:
        ref = await rt.spawn("scribe")
        for n, reader in enumerate(readers):
            group.start_soon(reader.follow, ref)
            group.start_soon(Reader().follow, ref, None, f"idle-{n}")
        await until(lambda: readers_waiting(rt) == 40)
        reads.streams.clear()
        await tell(ref, "emit unread x", "close unread", "continue")
        await tell(ref, "close idle-0")
        await until(lambda: readers_waiting(rt) == 39)
        await tell(ref, "emit out a")
        await until(lambda: all(each.items for each in readers))
        assert reads.streams == ["idle-0", "out"]
        await tell(ref, "end")
    waiters = rt._host.waiters
    assert not (waiters or waiters._shared or waiters._readers or waiters._followed)


@once
async def test_readers_sleep_through_the_other_streams_of_a_busy_actor(rig, app):
    reads = Reads()
    async with rig.open(app, [reads]) as rt, anyio.create_task_group() as group:
        ref, shared = await rt.spawn("scribe"), rt._host.waiters._shared
        for _ in range(5):
            group.start_soon(Reader().follow, ref)
        await until(lambda: readers_waiting(rt) == 5)
        [asleep] = map(list, shared.values())
        await tell(ref, "emit other x")
        await until(lambda: len(reads.streams) > 5)
        await ref.info()
        assert [*map(list, shared.values())] == [asleep]
        await tell(ref, "end")


@both_backends
async def test_readers_at_one_place_outlast_those_who_came_before(rig, app):
    async def read(scope):
        with scope:
            found.append(await Reader().follow(ref))

    found, scopes = [], [anyio.CancelScope() for _ in range(4)]
    async with rig.open(app) as rt, anyio.create_task_group() as group:
        ref = await rt.spawn("scribe")
        for count, scope in enumerate(scopes, 1):
            group.start_soon(read, scope)
            await until(lambda count=count: readers_waiting(rt) == count)
        scopes[0].cancel(), scopes[1].cancel()
        await tell(ref, "emit out a", "end")
    assert found == [["a"], ["a"]]


@both_stores
async def test_a_long_stream_is_read_a_page_at_a_time(rig, app):
    @app.activity(retry=Retry(2, delay=0))
    async def flood():
        for n in range(25_000):
            await current_activity().emit("out", f"{n:100}")
        if current_activity().attempt == 1:
            await seen.wait()
            raise ConnectionError

    reads, seen, reader = Reads(), anyio.Event(), Reader()
    async with rig.open(app, [reads]) as rt:
        await reader.follow(ref := await rt.spawn(flood), 25_000)
        seen.set()
        assert await reader.follow(ref) == reader.retracted == [f"{n:100}" for n in range(25_000)]
        reads.streams.clear()
        assert await stored(ref) == reader.values
        assert len(reads.streams) == 3


# Pruning


@both_stores
async def test_a_reader_is_told_if_what_follows_its_offset_has_been_pruned(rig, app):
    async with rig.open(app) as rt:
        ref, behind, abreast = await rt.spawn("scribe"), Reader(), Reader()
        await tell(ref, "emit out a b")
        await behind.follow(ref, 1), await abreast.follow(ref, 2)
        assert await rt.prune(older_than=3600) == 0
        assert await rt.prune(dry_run=True) == await rt.prune() == 1
        assert await ref.streams() == [perdure.Stream("out", abreast.offset, False)]
        await tell(ref, "emit out c", "end")
        await ref.result()
        assert await rt.prune() == 0
        with pytest.raises(perdure.StreamPruned, match="up to offset 2"):
            await behind.follow(ref)
        assert await abreast.follow(ref) == [*"abc"]
        assert await Reader().follow(ref) == ["c"]


# Writing


@both_stores
async def test_a_deploy_may_add_or_drop_emits_and_replay_repeats_none(rig):
    for values in (["a"], ["x", "y"], []):
        app = perdure.App()

        @app.actor
        async def talker(ctx):
            while True:
                request = await ctx.receive_request("say")
                for value in values:  # noqa: B023
                    ctx.emit("out", value)
                request.reply()

        async with rig.open(app) as rt:
            await (ref := await rt.spawn(talker, id="a", exist_ok=True)).ask("say", None)
            found = await stored(ref)
    assert found == [*"axy"]


@once
@pytest.mark.parametrize("between", ["emit other x", "continue", "checkpoint"])
async def test_an_actor_cannot_emit_to_a_closed_stream(rig, app, between):
    async with rig.open(app) as rt:
        await tell(ref := await rt.spawn("scribe"), "close out", "close out", between, "emit out a")
        assert "'out' has been closed" in (await stalled(ref)).message
        assert await stored(ref) == []


@both_stores
async def test_an_activity_that_emits_to_a_closed_stream_fails_with_no_retry(rig, app):
    attempts = []

    @app.activity(retry=Retry(3, delay=0))
    async def late():
        attempts.append(await current_activity().emit("out", "late"))

    @app.actor
    async def closer(ctx):
        ctx.close_stream("out")
        await ctx.run(late)

    async with rig.open(app) as rt:
        with pytest.raises(perdure.ActorFailed, match=r"UsageError.*'out' has been closed"):
            await (ref := await rt.spawn(closer)).result()
        assert (await stored(ref), len(attempts)) == ([], 1)


@pytest.mark.parametrize("how", ["race", "abandon", "wait", "end"])
async def test_nothing_is_added_once_the_actor_has_stopped_waiting(rig, app, how):
    @app.activity
    def stubborn():
        activity = current_activity()
        activity.emit("out", "early")
        while not activity.cancelled:
            threading.Event().wait(0.002)
        activity.emit("out", "clean-up")

    @app.actor
    async def impatient(ctx):
        run = ctx.run(stubborn.options(on_cancel="abandon" if how == "abandon" else "wait"))
        if how == "race":
            await ctx.race(run, ctx.receive("do"))
        else:
            task = ctx.task(run)
            await ctx.receive("do")
            if how == "end":
                return
            task.cancel()
            await ctx.gather(task, return_exceptions=True)
        ctx.emit("out", "after")
        await ctx.receive("never")

    async def is_idle():
        return not (await rt.stats()).activities

    async with rig.open(app) as rt:
        await Reader().follow(ref := await rt.spawn(impatient), 1)
        await tell(ref, "stop")
        await (ref.result() if how == "end" else waiting(ref, "message", "never"))
        await until(is_idle)
        rest = {"wait": ["clean-up", "after"], "end": []}.get(how, ["after"])
        assert await stored(ref) == ["early", *rest]


@once
async def test_a_thread_that_has_timed_out_adds_nothing_and_a_last_failure_stays(rig, app):
    second, done = threading.Event(), threading.Event()

    @app.activity(timeout=1, retry=Retry(2, delay=0))
    def slow():
        activity = current_activity()
        if activity.attempt == 1:
            second.wait()
            activity.emit("out", "stale")
            return done.set()
        second.set(), done.wait()
        activity.emit("out", "last")
        raise ConnectionError

    async with rig.open(app) as rt:
        with pytest.raises(perdure.ActorFailed, match="ConnectionError"):
            await (ref := await rt.spawn(slow)).result()
        assert await stored(ref) == ["last"]


@both_stores
async def test_a_retry_retracts_only_its_own_items_in_each_stream(rig, app):
    @app.activity(retry=Retry(2, delay=0))
    async def writer(name: str):
        activity = current_activity()
        for stream in ("out", "log"):
            await activity.emit(stream, f"{name} {activity.attempt}")
        if (name, activity.attempt) == ("0", 1):
            await anyio.sleep(0.02)
            raise ConnectionError

    @app.actor
    async def crowd(ctx):
        await ctx.gather(*(ctx.run(writer, str(n)) for n in range(12)))

    async with rig.open(app) as rt:
        ref = await rt.spawn(crowd)
        for found in await together(*(Reader().follow(ref, name=n) for n in ("out", "log"))):
            assert sorted(found) == sorted(["0 2", *(f"{n} 1" for n in range(1, 12))])


@once
async def test_the_items_of_many_threads_keep_each_threads_order(rig, app):
    @app.activity
    def threads():
        emit = current_activity().emit

        def run(name):
            for n in range(3000):
                emit("out", [name, n])

        started = [threading.Thread(target=run, args=[name]) for name in "abc"]
        for method in ("start", "join"):
            [getattr(each, method)() for each in started]

    async with rig.open(app) as rt:
        found = await Reader().follow(await rt.spawn(threads))
    for name in "abc":
        assert [n for each, n in found if each == name] == [*range(3000)]


@both_backends
async def test_emit_waits_only_once_much_is_unstored_and_readers_see_none_of_that(rig, app):
    emitted, blocked, may_commit = [], threading.Event(), threading.Event()

    def intercept(store, worker, writes):
        if any(isinstance(write, Progress) for write in writes):
            blocked.set(), may_commit.wait()
        return store.commit(worker, writes)

    @app.activity
    async def flood():
        for n in range(1000):
            await current_activity().emit("out", f"{n:1000}")
            emitted.append(n)

    rig.intercept = intercept
    async with rig.open(app) as rt:
        ref = await rt.spawn(flood)
        await until(blocked.is_set)
        try:
            assert await stored(ref) == []
            assert 200 < len(emitted) < 256
        finally:
            may_commit.set()
        await ref.result()
        assert len(await stored(ref)) == 1000


@both_stores
@pytest.mark.parametrize("was_stored", [False, True])
async def test_a_commit_of_unknown_fate_loses_and_doubles_nothing(rig, app, was_stored):
    numbers, ran = set(), []

    def intercept(store, worker, writes):
        if new := {each.number for each in writes if isinstance(each, Progress)} - numbers:
            numbers.update(new)
            if was_stored:
                store.commit(worker, writes)
            raise perdure.StoreError("the connection broke", uncertain=True)
        return store.commit(worker, writes)

    async def part(n):
        ran.append(n)
        await current_activity().emit("out", n)

    @app.activity(on_crash="fail")
    async def parts():
        for n in range(3):
            await current_activity().step(str(n), part, n)
        await current_activity().emit("out", 3)

    rig.intercept = intercept
    async with rig.open(app) as rt:
        await (ref := await rt.spawn(parts)).result()
        assert [item async for item in ref.stream("out") if not isinstance(item, Item)] == []
        assert (await stored(ref), ran) == ([0, 1, 2, 3], [0, 1, 2])


@once
async def test_nothing_is_stored_after_an_item_that_a_plugin_rejects(rig, app):
    rejecting, may_reject = threading.Event(), threading.Event()

    class Picky:
        @perdure.hookimpl
        def perdure_encode_payload(self, data):
            if data == b'"bad"':
                rejecting.set(), may_reject.wait()
                raise ValueError("not that")

        @perdure.hookimpl
        def perdure_decode_payload(self, data):
            return None

    @app.activity(retry=Retry(3, delay=0))
    def writer():
        current_activity().emit("out", "bad")
        rejecting.wait()
        current_activity().emit("out", "next")
        may_reject.set()

    async with rig.open(app, [Picky()]) as rt:
        with pytest.raises(perdure.ActorFailed, match=r"WriteRejected.*not that"):
            await (ref := await rt.spawn(writer)).result()
        assert await stored(ref) == []


@once
@pytest.mark.parametrize(
    ("stream", "value", "error"),
    [
        ("out", "x" * 2000, "PayloadError.*an item takes 2,002 bytes"),
        ("out", threading.Lock(), "PayloadError"),
        ("x" * 600, 1, "LimitError.*a stream's name"),
        ("", 1, "LimitError.*empty"),
        (None, 1, "UsageError.*a stream's name"),
    ],
    ids=["large", "unstorable", "long name", "empty name", "no name"],
)
async def test_a_bad_item_is_refused_where_it_is_emitted(rig, app, stream, value, error):
    @app.activity
    async def activity():
        await current_activity().emit(stream, value)

    @app.actor
    async def actor(ctx):
        ctx.emit(stream, value)

    async with rig.open(app, limits=Limits(payload=1000)) as rt:
        for writer in (activity, actor):
            with pytest.raises((perdure.ActorFailed, perdure.ActorStalled), match=error):
                await (ref := await rt.spawn(writer)).result()
            assert await ref.streams() == []


@once
async def test_an_attempt_may_emit_only_so_many_items(rig, app):
    @app.activity
    def endless():
        while True:
            current_activity().emit("out", 1)

    async with rig.open(app, limits=Limits(items=5)) as rt:
        with pytest.raises(perdure.ActorFailed, match=r"LimitError.*limit of 5 items"):
            await (ref := await rt.spawn(endless)).result()
        assert await stored(ref) == [1] * 5
