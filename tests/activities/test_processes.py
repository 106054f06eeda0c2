"""Activities with `process=True`."""

import ctypes
import functools
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from behaviour.harness import until

import perdure
from perdure import Retry, current_activity, testing
from perdure.runtime.processes import cores

pytestmark = pytest.mark.anyio

app = perdure.App()


@dataclass
class Bill:
    total: Decimal


class Declined(Exception):
    def __init__(self, *, code: int):
        super().__init__(f"code {code}")
        self.code = code


class Expired(Declined):
    pass


@app.activity(process=True)
def double(bill: Bill, *, times: int = 2) -> tuple[Bill, int]:
    return Bill(bill.total * times), os.getpid()


def misbehave(how: str):
    activity = current_activity()
    match how:
        case "fail":
            raise perdure.Fail("no")
        case "declared":
            raise Expired(code=7)
        case "group":
            raise ExceptionGroup("both", [OSError(), Declined(code=8)])
        case "mixed":
            raise ExceptionGroup("both", [OSError(), KeyError()])
        case "later" if activity.attempt == 1:
            raise perdure.RetryAfter(timedelta(milliseconds=1))
        case "exit":
            sys.exit(3)
        case "unstorable":
            return object()
        case "later":
            return [activity.attempt, activity.retry.attempts, len(activity.idempotency_key)]
    raise OSError(5, f"attempt {activity.attempt}")


OPTIONS = {"retry": Retry(2, delay=0), "raises": Declined}
in_thread = app.activity(name="in_thread", **OPTIONS)(misbehave)
in_process = app.activity(name="in_process", process=True, **OPTIONS)(misbehave)


@app.actor
async def outcome(ctx, process: bool, how: str):
    try:
        return await ctx.run(in_process if process else in_thread, how)
    except Declined as error:
        return [type(error).__name__, error.code, str(error)]
    except perdure.ActivityFailed as error:
        return [error.type, error.message.replace("in_process", "in_thread"), error.traceback]


@app.activity(process=True, retry=Retry(2, delay=0))
def die(how: str, attempts: int) -> int:
    if current_activity().attempt <= attempts:
        if how == "exit":
            os._exit(3)
        os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else ctypes.string_at(0)
    return current_activity().attempt


@app.activity(process=True)
def hang(folder: str) -> None:
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    for pid in (os.getpid(), sleeper.pid):
        Path(folder, str(pid)).touch()
    time.sleep(60)


@app.activity(process=True)
def meet(folder: str, count: int) -> int:
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return os.getpid()


@app.activity(process=True)
def reach(what: str) -> None:
    getattr(current_activity(), what).anything()


@app.activity(process=True)
def introduce() -> list[str]:
    activity = current_activity()
    logging.getLogger("shop").warning("from %s", activity.name, extra={"order": 7})
    return [activity.name, activity.actor_id, activity.idempotency_key]


@app.actor
async def in_time(ctx, seconds: float, folder: str):
    await ctx.run(hang.options(timeout=seconds), folder)


@app.actor
async def hurried(ctx):
    return (await ctx.run(double.options(timeout=0.5), Bill(Decimal(1))))[0].total


async def run(rt, target, *args, **kwargs):
    return await (await rt.spawn(target, *args, **kwargs)).result()


def is_alive(pid):
    try:
        return not Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return False


async def pids_in(folder, count):
    async def noted():
        return len(names := os.listdir(folder)) >= count and [*map(int, names)]

    return await until(noted)


async def all_end(pids):
    async def ended():
        return not any(map(is_alive, pids))

    await until(ended)


async def test_typed_values_cross_and_the_process_is_kept_until_closing(store_url):
    async with app.open(store_url) as rt:
        bill, pid = await run(rt, double, Bill(Decimal("1.10")))
        assert (bill, pid != os.getpid()) == (Bill(Decimal("2.20")), True)
        assert await run(rt, double, bill) == (Bill(Decimal("4.40")), pid)
    assert not is_alive(pid)


async def test_errors_are_as_in_a_thread():
    hows = "fail", "declared", "group", "mixed", "later", "exit", "unstorable", "other"
    async with app.open(":memory:") as rt:
        got = {how: await run(rt, outcome, True, how) for how in hows}
        for how in hows:
            assert got[how][:2] == (await run(rt, outcome, False, how))[:2]
    assert got["declared"] == ["Expired", 7, "code 7"]
    assert got["later"][0] == 2
    assert got["other"][:2] == ["OSError", "[Errno 5] attempt 2"]
    assert got["other"][2].splitlines()[1].endswith("in misbehave")


@pytest.mark.parametrize(
    ("how", "cause"),
    [("exit", "exited with status 3"), ("kill", "by SIGKILL"), ("segfault", "by SIGSEGV")],
)
async def test_a_process_that_dies_fails_only_its_attempt(how, cause):
    async with app.open(":memory:") as rt:
        with pytest.raises(perdure.ActorFailed, match=f"ProcessDied.*{cause}"):
            await run(rt, die, how, 2)
        assert await run(rt, die, how, 1) == 2


async def test_an_idle_process_that_died_is_replaced():
    async with app.open(":memory:") as rt:
        _, pid = await run(rt, double, Bill(Decimal(1)))
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert (await run(rt, double, Bill(Decimal(1))))[1] != pid


async def test_there_is_one_process_for_each_core(tmp_path):
    async with app.open(":memory:") as rt:
        refs = [await rt.spawn(meet, str(tmp_path), cores()) for _ in range(2 * cores())]
        assert len({await ref.result() for ref in refs}) == cores()


@pytest.mark.parametrize("how", ["timeout", "cancel", "close"])
async def test_stopping_kills_the_process_and_what_it_started(how, tmp_path):
    async with app.open(":memory:", grace=0) as rt:
        ref = await rt.spawn(in_time, 1 if how == "timeout" else 60, str(tmp_path))
        pids = await pids_in(tmp_path, 2)
        if how == "cancel":
            await ref.cancel()
            with pytest.raises(perdure.ActorCancelled):
                await ref.result()
        elif how == "timeout":
            with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
                await ref.result()
        if how != "close":
            await all_end(pids)
    await all_end(pids)


async def test_a_job_that_waits_for_a_process_can_be_cancelled_and_does_not_time_out(tmp_path):
    async with app.open(":memory:", grace=0) as rt:
        hogs = [await rt.spawn(hang, str(tmp_path)) for _ in range(cores())]
        await pids_in(tmp_path, 2 * cores())
        unwanted, waiting = await rt.spawn(hang, str(tmp_path)), await rt.spawn(hurried)
        await run(rt, nap, 0.7)
        await unwanted.cancel()
        with pytest.raises(perdure.ActorCancelled):
            await unwanted.result()
        await hogs[0].cancel()
        assert await waiting.result() == 2
        assert len(os.listdir(tmp_path)) == 2 * cores()


@app.actor
async def nap(ctx, seconds: float):
    await ctx.sleep(seconds)


class Watching:
    def __init__(self):
        self.seen = []

    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return data[::-1]

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return data[::-1]

    @perdure.hookimpl
    @contextmanager
    def perdure_around_activity(self, activity):
        try:
            yield
            self.seen.append([activity.name, activity.actor_id, activity.idempotency_key])
        except Exception as error:
            self.seen.append(error)
            raise


async def test_plugins_and_logging_see_the_attempt(caplog):
    plugin = Watching()
    async with app.open(":memory:", plugins=[plugin]) as rt:
        assert [await run(rt, introduce)] == plugin.seen
        await run(rt, outcome, True, "other")
    assert (type(plugin.seen[-1]), plugin.seen[-1].errno) == (OSError, 5)
    [record] = [each for each in caplog.records if each.name == "shop"]
    assert (record.getMessage(), record.order) == ("from introduce", 7)


async def test_what_belongs_to_the_worker_is_refused_by_name():
    async with app.open(":memory:", deps={}) as rt:
        for what in ("client", "deps"):
            with pytest.raises(perdure.ActorFailed, match=rf"\(\)\.{what} is an object of the"):
                await run(rt, reach, what)


async def test_on_virtual_time_it_runs_in_a_process_and_its_mock_does_not():
    async with testing.open(app, patience=60) as rt:
        began = rt.now()
        assert await run(rt, hurried) == 2
        assert rt.now() == began
        assert await run(rt, die, "exit", 1) == 2
        await rt.restart(mocks={double: lambda bill: (bill, os.getpid())})
        assert (await run(rt, double, Bill(Decimal(1))))[1] == os.getpid()


async def test_on_virtual_time_a_timeout_kills_the_process(tmp_path):
    async with testing.open(app, patience=0.05) as rt:
        with pytest.raises(perdure.ActorFailed, match="TimeoutError"):
            await run(rt, in_time, 3600, str(tmp_path))


async def coroutine():
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args: function(*args))


def enclosing():
    def inner():
        pass

    return inner


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (coroutine, "is an `async def`"),
        (wrapped(coroutine), "is an `async def`"),
        (lambda: 1, "is a lambda"),
        (enclosing(), "is defined inside another function"),
        (functools.partial(misbehave, "fail"), "is bound"),
        (Watching().perdure_encode_payload, "is bound"),
        (wrapped(misbehave), "was wrapped after its definition"),
    ],
)
def test_what_cannot_be_imported_is_refused_at_registration(function, reason):
    with pytest.raises(perdure.UsageError, match=reason):
        perdure.App().activity(name="it", process=True)(function)


SCRIPT = """
import os, re, sys, time
from dataclasses import dataclass
import anyio, perdure

app = perdure.App()

class Declined(Exception): pass
class Expired(Declined): pass

@dataclass
class Point:
    x: int

@app.activity(process=True, raises=Declined)
def work(point: "Point") -> Point:
    if point.x < 0:
        raise Expired
    if point.x == 0:
        open(f"pids/{os.getpid()}", "w").close()
        re.match("(a*)*b", "a" * 99)  # Keeps the GIL.
    return Point(point.x + 1)

@app.actor
async def both(ctx, x: int) -> list[str]:
    try:
        await ctx.run(work, Point(-1))
    except Expired:
        return [repr(await ctx.run(work, Point(x)))]

async def main():
    async with app.open("store.db") as rt:
        print("opened", flush=True)
        print(*await (await rt.spawn(both, int(sys.argv[1]))).result())
"""
GUARDED = 'if __name__ == "__main__":\n    anyio.run(main)'


def script(folder, ending, *command):
    (folder / "shop.py").write_text(SCRIPT + ending)
    (folder / "pids").mkdir()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *command], cwd=folder, **pipes)


@pytest.mark.parametrize("command", ["shop.py", "-m shop"])
def test_a_guarded_script_runs_once(command, tmp_path):
    assert script(tmp_path, GUARDED, *command.split(), "1").communicate() == (
        "opened\nPoint(x=2)\n",
        "",
    )


@pytest.mark.parametrize("ending", ["print('top')\nanyio.run(main)", "anyio.run(main)  # __main__"])
def test_an_unguarded_script_gets_an_error_and_does_not_run_again(ending, tmp_path):
    out, errors = script(tmp_path, ending, "shop.py", "1").communicate()
    assert (out.count("opened"), out.count("top")) == (1, ending.count("top"))
    assert 'under `if __name__ == "__main__":`' in errors.splitlines()[-1]


def test_a_function_with_no_file_is_refused(tmp_path):
    assert "is not defined in a file" in script(tmp_path, "", "-c", SCRIPT).communicate()[1]


async def test_a_process_of_perdure_worker_dies_when_that_is_killed(anyio_backend, tmp_path):
    command = "-m", "perdure", "worker", "store.db", "shop:app", f"--backend={anyio_backend}"
    with script(tmp_path, "", *command) as worker:
        try:
            async with perdure.connect(tmp_path / "store.db") as client:
                assert await run(client, "both", 1) == ["Point(x=2)"]
                await client.spawn("both", 0)
            pids = await pids_in(tmp_path / "pids", 1)
        finally:
            worker.kill()
        await all_end(pids)
