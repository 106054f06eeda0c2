"""What work costs, counted rather than timed."""

import anyio
import pytest
from behaviour.harness import both_stores, once, together, undisturbed, waiting

pytestmark = pytest.mark.anyio


@pytest.fixture
def commits(rig):
    """The commits that stored something: an idle worker's polls and heartbeats store nothing."""
    commits = []

    def count(store, worker, writes):
        if any(type(write).__name__ not in ("Poll", "Beat") for write in writes):
            commits.append(writes)
        return store.commit(worker, writes)

    rig.intercept = count
    return commits


@undisturbed
async def test_a_sequential_activity_costs_one_commit(rig, app, commits):
    @app.activity
    async def step():
        pass

    @app.actor
    async def walker(ctx):
        for _ in range(50):
            await ctx.run(step)

    async with rig.open(app) as rt:
        commits.clear()
        await (await rt.spawn(walker)).result()
        assert len(commits) == 1 + 1 + 50  # The spawn, the start, and each result.


@undisturbed
@pytest.mark.parametrize("actors", [1, 64])
async def test_64_concurrent_sends_share_one_commit(rig, app, commits, actors):
    async with rig.open(app) as rt:
        refs = await together(*(rt.spawn("absent") for _ in range(actors)))
        commits.clear()
        assert await together(*(refs[n % actors].send("q", n) for n in range(64))) == [True] * 64
        assert len(commits) == 1


@undisturbed
async def test_one_refused_write_does_not_fail_the_commit_that_it_shares(rig, app, commits):
    async with rig.open(app) as rt:
        ref = await rt.spawn("absent", id="a")
        await anyio.wait_all_tasks_blocked()
        commits.clear()
        writes = rt.ref("nobody").send("q", 1), ref.send("q", 2), rt.spawn("absent", id="a")
        kinds = [type(outcome).__name__ for outcome in await together(*writes)]
        assert (kinds, len(commits)) == (["ActorNotFound", "bool", "ActorExists"], 1)


@once
async def test_an_ask_costs_two_commits(rig, app, commits):
    @app.actor
    async def echo(ctx):
        while True:
            (await ctx.receive_request("q")).reply()

    async with rig.open(app) as rt:
        await waiting(ref := await rt.spawn(echo), "message")
        commits.clear()
        for _ in range(20):
            await ref.ask("q", None)
        assert len(commits) == 2 * 20


async def assert_linear(processes, total, factor):
    for size in (total // factor, total):
        assert await processes.run("drain", size) == 0
    small, large = processes.notes("drained")
    assert large["fetched"] == total
    # Turns are cut by time, so a loaded machine makes more commits, each with its own fixed cost.
    growth = max(factor, large["commits"] / small["commits"])
    assert large["instructions"] <= 1.5 * growth * small["instructions"]
    return large


@once
async def test_g7_a_backlog_is_fetched_once_and_drains_at_a_linear_cost(processes):
    await assert_linear(processes, 40_000, factor=8)


@both_stores
@pytest.mark.deep
@pytest.mark.timeout(900)
async def test_g7_a_million_unread_drain_at_a_linear_cost_in_under_150_mb(processes):
    assert (await assert_linear(processes, 1_000_000, factor=10))["bytes"] < 150e6


@once
async def test_automatic_ids_sort_by_age_so_that_new_actors_share_index_pages(rig, app):
    ids = []
    for _ in range(8):
        rig.skip(1)
        async with rig.connect() as client:
            ids.append((await client.spawn("absent")).id)
    assert ids == sorted(ids)
