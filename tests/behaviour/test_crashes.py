"""G1, G2 and G11 with processes that really die."""

import random
import signal
import time

import anyio
import pytest
from behaviour.harness import both_stores, endings, on, once, recorded, until

import perdure

pytestmark = pytest.mark.anyio

KILLED = -signal.SIGKILL


async def values_of(ref, kind):
    numbers = range(1, (await ref.info()).incarnation + 1)
    return [event.value for n in numbers for event in await recorded(ref, kind, n)]


@both_stores
async def test_g1_what_was_acknowledged_survives_an_immediate_kill(rig, processes):
    async with rig.connect() as client:
        assert await processes.run("write_and_die") == KILLED
        assert [each.value for each in await client.ref("a").peek()] == ["message", "signal"]


@once
@pytest.mark.parametrize(("options", "level"), [({}, 2), ({"durability": "process"}, 1)])
async def test_g1_commits_are_fsynced_unless_durability_is_process(rig, app, options, level):
    levels = set()

    def look(store, worker, writes):
        receipt = store.commit(worker, writes)
        if any(type(write).__name__ == "Spawn" for write in writes):
            levels.update(store.database.writer.connection.execute("PRAGMA synchronous").fetchone())
        return receipt

    rig.intercept = look
    async with rig.open(app, **options), rig.connect(**options) as client:
        await client.spawn("absent")
    assert levels == {level}


@pytest.mark.parametrize("kills", [6, pytest.param(40, marks=pytest.mark.deep)])
async def test_g2_kills_at_random_moments_lose_and_repeat_nothing(rig, processes, kills):
    chance = random.Random(kills)
    async with rig.connect(patience=10 * kills) as client:
        ref = await client.spawn("consumer", id="consumer")
        for life in range(kills + 1):
            finished, ran = await values_of(ref, "result"), len(processes.notes("ran"))
            if life == kills:
                await ref.send("inbox", "stop")
                assert await processes.run("finish", "consumer") == 0
            else:
                processes.start("stream", life * 1_000_000)
                if life % 3:  # The others are cut while they start and recover.
                    await until(lambda ran=ran: len(processes.notes("ran")) > ran)
                await anyio.sleep(chance.uniform(0, 0.08))
                processes.signal(signal.SIGKILL)
                assert await processes.ended() == KILLED
            assert set(processes.notes("ran")[ran:]).isdisjoint(finished)
        *read, _ = await values_of(ref, "message")
        acknowledged = processes.notes("acknowledged")
        assert read == sorted(set(read)) == await values_of(ref, "result")
        assert acknowledged
        assert set(acknowledged) <= set(read)
        assert len(read) <= len(acknowledged) + kills  # Each kill may cut one acknowledgement.
        assert await client.check() == []


@pytest.mark.parametrize(
    ("setting", "deadly", "error"),
    [
        ("sqlite-asyncio", "deadly_actor", "ActorFailed"),
        ("sqlite-trio", "deadly_activity", "ActivityFailed"),
        ("sqlite-asyncio", "deadly_successor", "ActorFailed"),
        ("postgres-asyncio", "deadly_actor", "ActorFailed"),
        pytest.param("postgres-trio", "deadly_activity", "ActivityFailed", marks=pytest.mark.deep),
        pytest.param("postgres-trio", "deadly_successor", "ActorFailed", marks=pytest.mark.deep),
    ],
    indirect=["setting"],
)
async def test_g11_deadly_work_is_poisoned_after_10_attempts_and_its_neighbours_are_not(
    rig, processes, deadly, error
):
    async with rig.connect() as client:
        neighbours = [await client.spawn("innocent") for _ in range(2)]
        guardian = await client.spawn("guardian", deadly)
        neighbours += [await client.spawn("innocent") for _ in range(2)]
        while code := await processes.run("finish", *(ref.id for ref in [guardian, *neighbours])):
            assert code == KILLED
        assert processes.notes("attempt") == [1] * 10  # A crash spends no retry.
        assert await guardian.result() == [error, "Poisoned"]
        assert [await ref.result() for ref in neighbours] == [None] * 4
        if deadly == "deadly_actor":
            assert [each.value for each in await client.ref("deadly").dead_letters()] == ["trigger"]
        if deadly == "deadly_successor":
            assert await endings(client.ref("deadly")) == [["continued"], ["failed"]]
        assert await client.check() == []


@once
async def test_g11_a_long_activity_outlives_any_number_of_deadly_neighbours(rig, processes):
    async with rig.connect(patience=100) as client:
        long, guardians = await client.spawn("endless"), []
        for _ in range(8):
            guardians.append(await client.spawn("guardian", "deadly_later"))
            for _ in range(2):
                if await processes.run("finish", guardians[-1].id) == 0:
                    break
        while await processes.run("finish", *(ref.id for ref in guardians)):
            pass
        assert [await ref.result() for ref in guardians] == [["ActivityFailed", "Poisoned"]] * 8
        assert (await long.info()).status == "running"


@once
async def test_g11_ordinary_kills_do_not_make_long_activities_restart_slowly(rig, processes):
    async with rig.connect() as client:  # At one a second, this would run out of patience.
        for _ in range(100):
            await client.spawn("endless")
        assert [await processes.run("start_all", 100) for _ in range(3)] == [KILLED] * 3


@once
async def test_g11_progress_clears_the_count_of_crashes(rig, processes):
    async with rig.connect() as client:
        ref = await client.spawn("unlucky", 12, id="unlucky")
        assert [await processes.run("finish_unless", step) for step in range(12)] == [KILLED] * 12
        assert await processes.run("finish", ref.id) == 0


@on("sqlite-asyncio", "postgres-trio")
async def test_g11_an_actor_whose_every_turn_outlives_the_lease_is_poisoned(rig, app, caplog):
    attempts = []

    @app.actor
    async def hog(ctx):
        attempts.append(None)
        while True:
            time.sleep(0.002)

    @app.actor
    async def neighbour(ctx):
        return await ctx.receive("q")

    async with rig.open(app, lease=0.05) as rt:
        other = await rt.spawn(neighbour)
        with pytest.raises(perdure.ActorFailed, match="Poisoned"):
            await (await rt.spawn(hog, id="hog")).result()
        await other.send("q", "spared")
        assert await other.result() == "spared"
    assert len(attempts) == 10
    assert "'hog' ran for longer than the lease" in caplog.text


@on("sqlite-asyncio", "sqlite-trio", "postgres-asyncio")
async def test_sigint_ends_a_process_with_a_stuck_thread_and_the_work_resumes(rig, processes):
    async with rig.connect() as client:
        await client.spawn("sleeper", id="a")
        processes.start("serve_stuck")
        await until(lambda: processes.notes("stuck"))
        processes.signal(signal.SIGINT)
        assert await processes.ended() == 0
        assert (await client.stats()).workers == 0
        assert await processes.run("finish", "a") == 0
    assert processes.notes("stuck") == [1, 1]
