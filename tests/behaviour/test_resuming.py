"""A job that is cut short, in each kind of activity: what runs again, and what readers see."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import anyio
import anyio.to_thread
import pytest
from behaviour import exporter
from behaviour.exporter import KINDS, STUCK_AT, TEXT, Reader, calls, job, release
from behaviour.harness import both_stores, once, together
from behaviour.test_payload_plugins import Scramble, at_rest

import perdure

pytestmark = pytest.mark.anyio
each_kind = pytest.mark.parametrize("kind", KINDS)


@contextmanager
def doomed_worker(url, backend):
    with subprocess.Popen([sys.executable, exporter.__file__, url, backend]) as worker:
        try:
            yield
        finally:
            worker.kill()


async def check_resumed(ref, reader, folder):
    assert await reader.follow(ref) == TEXT
    assert reader.retracted == TEXT[1:STUCK_AT]
    assert await ref.result() == "4.40"
    later = [item async for item in ref.stream("out", str)]
    assert {item.offset: item.value for item in later} == reader.items
    names, keys = zip(*calls(folder), strict=True)
    assert names == ("0", "1", "2", "2", "3")
    assert keys[2] == keys[3] and len(set(keys)) == 4


@each_kind
async def test_a_retry_repeats_only_the_step_that_failed(rig, tmp_path, kind):
    async with rig.open(exporter.app) as rt:
        ref, reader = await rt.spawn(job, kind, str(tmp_path)), Reader()
        await reader.follow(ref, STUCK_AT)
        [pending] = await ref.activities()
        assert [step.key for step in pending.steps] == ["page-0", "page-1"]
        release(tmp_path)
        await check_resumed(ref, reader, tmp_path)


@both_stores
@each_kind
async def test_a_killed_worker_repeats_only_the_step_that_it_was_in(
    rig, anyio_backend, tmp_path, kind
):
    async with rig.connect() as client:
        ref, reader = await client.spawn(job, kind, str(tmp_path)), Reader()
        with doomed_worker(rig.url, anyio_backend):
            await reader.follow(ref, STUCK_AT)
        async with rig.open(exporter.app):
            await check_resumed(ref, reader, tmp_path)


@both_stores
@each_kind
@pytest.mark.parametrize("how", ["killed", "closed"])
async def test_an_activity_that_fails_on_a_crash_is_not_run_again(
    rig, anyio_backend, tmp_path, kind, how
):
    async with rig.connect() as client:
        ref = await client.spawn(job, f"{kind}_once", str(tmp_path))
        if how == "killed":
            with doomed_worker(rig.url, anyio_backend):
                await Reader().follow(ref, STUCK_AT)
        else:
            async with rig.open(exporter.app, grace=0):
                await Reader().follow(ref, STUCK_AT)
            release(tmp_path)  # For the thread that was left behind.
        async with rig.open(exporter.app):
            assert await ref.result() == "Interrupted"
        assert [name for name, _ in calls(tmp_path)] == ["0", "1", "2"]
        assert await Reader().follow(ref) == TEXT[:STUCK_AT]


@once
async def test_an_activity_that_fails_on_a_crash_is_still_retried_for_an_error(rig, tmp_path):
    release(tmp_path)
    async with rig.open(exporter.app) as rt:
        assert await (await rt.spawn(job, "on_loop_once", str(tmp_path))).result() == "4.40"


def die(folder: str):
    exporter.is_first_call(folder, "die")
    os.kill(os.getpid(), signal.SIGKILL)


@once
async def test_the_death_of_its_process_is_a_crash(rig, app, tmp_path):
    mortal = app.activity(process=True, on_crash="fail", retry=perdure.Retry(3, delay=0))(die)
    async with rig.open(app) as rt:
        with pytest.raises(perdure.ActorFailed, match=r"Interrupted.*SIGKILL"):
            await (await rt.spawn(mortal, str(tmp_path))).result()
    assert len(calls(tmp_path)) == 1


@both_stores
async def test_what_has_not_begun_or_ends_within_the_grace_is_not_interrupted(rig, app):
    begun, ran = anyio.Event(), []

    @app.activity(on_crash="fail")
    async def pay(n: int) -> int:
        ran.append(n)
        begun.set()
        await anyio.sleep(0.05)
        return n

    @app.actor
    async def payer(ctx):
        return await ctx.gather(*(ctx.run(pay, n) for n in range(3)))

    async with rig.open(app, max_activities=1, grace=30) as rt:
        await rt.spawn(payer, id="payer")
        await begun.wait()
    assert len(ran) < 3
    async with rig.open(app) as rt:
        assert await rt.ref("payer").result() == sorted(ran) == [0, 1, 2]


@both_stores
async def test_the_blocking_client_follows_through_a_retry(rig, tmp_path):
    def follow():
        reader = Reader()
        with perdure.connect_sync(rig.url) as client:
            ref = client.spawn("job", "in_thread", str(tmp_path))
            with pytest.raises(TimeoutError):
                next(ref.stream("other", timeout=0.01))
            for item in ref.stream("out", str, timeout=30):
                reader.take(item)
                if len(reader.items) == STUCK_AT:
                    release(tmp_path)
            rest = ref.stream("out", after=[*reader.items][-3], follow=False)
            assert [item.value for item in rest if isinstance(item, perdure.Item)] == TEXT[-2:]
            assert ref.streams() == [perdure.Stream("out", reader.offset, False)]
        return reader

    async with rig.open(exporter.app):
        reader = await anyio.to_thread.run_sync(follow)
    assert (reader.values, reader.retracted) == (TEXT, TEXT[1:STUCK_AT])


@both_stores
async def test_items_and_results_go_through_payload_plugins(rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    async with rig.open(exporter.app, [Scramble()]) as rt:
        ref, reader = await rt.spawn(job, "on_loop", str(folder)), Reader()
        await reader.follow(ref, STUCK_AT)
        stored = at_rest(rig.url)
        assert b"page-1" in stored
        for secret in (b"inside 1", b"before 1", b'"begin"', b'"1.10"'):
            assert secret not in stored and secret.hex().encode() not in stored
        async with rig.connect() as client:
            [error] = await together(Reader().follow(client.ref(ref.id)))
            assert isinstance(error, perdure.CorruptJournal)
        release(folder)
        await check_resumed(ref, reader, folder)


@both_stores
async def test_a_prune_spares_what_a_later_attempt_must_retract_or_restore(rig, tmp_path):
    async with rig.open(exporter.app) as rt:
        ref, reader = await rt.spawn(job, "on_loop", str(tmp_path)), Reader()
        await reader.follow(ref, STUCK_AT)
        assert await rt.prune() == 1
        release(tmp_path)
        assert await reader.follow(ref) == TEXT
        assert await Reader().follow(ref) == TEXT[1:]
