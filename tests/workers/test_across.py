"""Clients, actors and activities that are each in a different process, also through PgBouncer.

Each app has a worker of its own, so every call between them crosses processes.
"""

from contextlib import closing, nullcontext

import anyio
import pytest
from postgres_server import pgbouncer
from store_tools import in_thread
from workers.fleet import FOR_EVER, Fleet
from workers.inside import here, note

import perdure

front, back, far = perdure.App(), perdure.App(), perdure.App()


class Declined(Exception):
    pass


@far.activity(tag="far", raises=Declined)
async def far_away(id: str, how: str) -> str:
    note("started", id=id)
    if how == "decline":
        raise Declined("no")
    if how == "hang":
        try:
            await anyio.sleep_forever()
        finally:
            note("stopped", id=id)
    return here()


front.include(far)


@front.actor
async def employer(ctx, how: str) -> str:
    try:
        return await ctx.run(far_away, ctx.id, how)
    except Declined:
        return "declined"
    finally:
        ctx.kv["cleaned up"] = True


@front.actor
async def stages(ctx) -> int:
    for stage in range(3):
        ctx.set_status(stage)
        ctx.kv[f"stage {stage}"] = await ctx.receive("next")
    return await ctx.wait_signal("done")


@front.actor
async def parent(ctx, how: str):
    try:
        return await ctx.call("child", how, id=f"{ctx.id}/child")
    except (perdure.ActorFailed, perdure.ActorCancelled) as error:
        return type(error).__name__


@back.actor
async def child(ctx, how: str) -> str:
    ctx.kv["started"] = True
    if how == "fail":
        raise perdure.Fail("on purpose")
    if how == "stall":
        raise ValueError("a bug")
    if how == "hang":
        await ctx.receive("never")
    if how == "continue":
        ctx.continue_as_new("return")
    return "from the child"


@back.actor
async def collector(ctx):
    seen = ctx.kv["seen"] = []
    while (request := await ctx.receive_request("in")).value != "report":
        seen = ctx.kv["seen"] = [*seen, request.value]
    request.reply(seen)
    await ctx.signal(await ctx.wait_signal("reply to"), "thanks", len(seen))
    await ctx.receive("never")


@front.actor
async def talker(ctx, count: int):
    other = await ctx.spawn("collector")
    for number in range(count):
        await ctx.send(other, "in", number)
    reported = await ctx.ask(other, "in", "report")
    await ctx.signal(other, "reply to", ctx.id)
    return reported, await ctx.wait_signal("thanks"), await ctx.kv_of(other)


@pytest.fixture(scope="module", params=["sqlite", "postgres", "pgbouncer"])
def url(request, tmp_path_factory):
    if request.param == "sqlite":
        yield str(tmp_path_factory.mktemp("store") / "store.db")
        return
    server = request.getfixturevalue("postgres_server")
    route = pgbouncer(server) if request.param == "pgbouncer" else nullcontext(server)
    with route as endpoint, endpoint.fresh_store() as url:
        yield url


@pytest.fixture(scope="module")
def fleet(url, request, tmp_path_factory):
    with closing(Fleet(url, tmp_path_factory.mktemp("fleet"), request.module)) as fleet:
        fleet.start(front, lease=FOR_EVER)
        fleet.start(back, lease=FOR_EVER)
        fleet.start(far, lease=FOR_EVER, tags=["far"])
        fleet.await_notes("ready", 3)
        yield fleet


def test_results_and_errors_of_activities(fleet):
    refs = [fleet.client.spawn(employer, how) for how in ("work", "decline")]
    assert [ref.result() for ref in refs] == [fleet.members[2].name, "declined"]


def test_a_client_hears_of_a_failure_and_a_stall(fleet):
    failing, stalling = (fleet.client.spawn(child, how) for how in ("fail", "stall"))
    with pytest.raises(perdure.ActorFailed, match="on purpose"):
        failing.result()
    with pytest.raises(perdure.ActorStalled, match="a bug"):
        stalling.result()


def test_watch_and_wait_for_kv_follow_an_actor(fleet):
    ref = fleet.client.spawn(stages)
    waiting = in_thread(ref.wait_for_kv, "stage 1")
    seen = []
    for info in ref.watch():
        if (state := (info.status, info.custom_status)) not in seen and state[1] is not None:
            seen.append(state)
            if info.status == "running":
                ref.send("next", f"after {info.custom_status}")
                ref.signal("done", 7, key="once")
    assert seen == [("running", 0), ("running", 1), ("running", 2), ("completed", 2)]
    assert (waiting.result(), ref.result()) == ("after 1", 7)


def test_an_asker_gets_its_reply_or_hears_of_the_end(fleet):
    ref = fleet.client.spawn(collector, send=("in", "first"))
    assert ref.ask("in", "report", key="k") == ref.ask("in", "report", key="k") == ["first"]
    unanswered = in_thread(ref.ask, "in", "unread")
    fleet.until(lambda: ref.info().unread, "the request is stored")
    ref.terminate()
    assert isinstance(unanswered.exception(), perdure.ActorEnded)


@pytest.mark.parametrize(("how", "kv"), [("cancel", {"cleaned up": True}), ("terminate", {})])
def test_ending_an_actor_stops_its_activity_on_another_worker(fleet, how, kv):
    ref = fleet.client.spawn(employer, "hang")
    fleet.await_notes("started", id=ref.id)
    assert getattr(ref, how)("enough")
    with pytest.raises(perdure.ActorCancelled, match="enough"):
        ref.result()
    fleet.await_notes("stopped", id=ref.id)
    fleet.until(lambda: not ref.activities(), "its job is gone")
    assert ref.kv() == kv


def test_a_parent_hears_how_its_child_ended(fleet):
    refs = [fleet.client.spawn(parent, how) for how in ("return", "continue", "fail")]
    assert [ref.result() for ref in refs] == ["from the child", "from the child", "ActorFailed"]


def hanging_family(fleet):
    ref = fleet.client.spawn(parent, "hang")
    fleet.until(lambda: list(fleet.client.list(prefix=f"{ref.id}/")), "the child exists")
    called = fleet.client.ref(f"{ref.id}/child")
    called.wait_for_kv("started")
    return ref, called


@pytest.mark.parametrize("how", ["cancel", "terminate"])
def test_ending_a_parent_cancels_its_child(fleet, how):
    ref, called = hanging_family(fleet)
    getattr(ref, how)()
    with pytest.raises(perdure.ActorCancelled):
        called.result()


def test_terminating_a_child_tells_its_parent(fleet):
    ref, called = hanging_family(fleet)
    called.terminate()
    assert ref.result() == "ActorCancelled"


def test_actors_send_ask_signal_and_read_kv(fleet):
    numbers = list(range(20))
    assert fleet.client.spawn(talker, 20).result() == [numbers, 20, {"seen": numbers}]
