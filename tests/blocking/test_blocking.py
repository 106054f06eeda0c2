import contextvars
import gc
import inspect
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

import perdure
from perdure import Context

app = perdure.App()


@dataclass
class Total:
    sum: int


@app.actor
async def adder(ctx: Context, total: int = 0) -> Total:
    while (request := await ctx.receive_request("add", int)).value:
        ctx.kv["total"] = total = total + request.value
        request.reply(Total(total))
    return Total(total)


@app.entity
@dataclass
class Counter:
    count: int = 0

    def add(self, ctx: Context, amount: int) -> int:
        self.count += amount
        return self.count


@app.activity
def count_in_a_thread(amount: int) -> int:
    client = perdure.current_activity().client
    assert isinstance(client, perdure.SyncClient)
    return client.entity(Counter, "a").ask(Counter.add, amount)


@app.activity
def leak_client() -> None:
    perdure.current_activity().deps.append(perdure.current_activity().client)


@contextmanager
def worker(store):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(app.open(store)):
        yield


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


def client_threads():
    return {thread for thread in threading.enumerate() if thread.name == "perdure-client"}


def test_it_does_what_the_async_client_does(store_url):
    with worker(store_url), perdure.connect_sync(store_url) as client:
        ref = client.spawn(adder, 1, id="a", send=("add", 2))
        assert ref.created
        assert not client.spawn(adder, id="a", exist_ok=True).created
        with pytest.raises(perdure.ActorExists):
            client.spawn("adder", id="a")
        assert ref.wait_for_kv("total", int) == 3
        assert ref.send_many("add", [3, 4])
        assert ref.ask("add", 5, Total) == Total(15)
        states = ref.watch()
        assert next(states).status == "running"
        ref.send("add", 0)
        assert [*states][-1].status == "completed"
        assert ref.result() == Total(15)
        assert client.ref("a").result() == {"sum": 15}
        assert client.delete("a") == 1

        counter = client.entity(Counter, "a")
        assert counter.tell(Counter.add, 1, key="k")
        assert counter.ask(Counter.add, 2) == 3
        assert counter.state() == Counter(3)
        assert counter.ref.info().name == "Counter"

        assert client.schedule("yearly", adder, 1, cron="0 0 1 1 *")
        assert [schedule.args for schedule in client.schedules()] == [[1]]
        assert client.unschedule("yearly")


@pytest.mark.parametrize(
    ("twin", "original"),
    [
        (perdure.SyncClient, perdure.Client),
        (perdure.SyncRef, perdure.Ref),
        (perdure.SyncEntityRef, perdure.EntityRef),
    ],
)
def test_every_method_has_a_twin(twin, original):
    methods = {name for name, _ in inspect.getmembers(original, inspect.isfunction)}
    assert {name for name in methods - set(dir(twin)) if name[0] != "_"} <= {"copy_to"}


def test_threads_share_commits_and_a_listing_spans_pages(store):
    with perdure.connect_sync(store) as client, ThreadPoolExecutor(16) as threads:
        ids = [f"{number:04}" for number in range(600)]
        assert all(threads.map(lambda id: client.spawn(adder, id=id).created, ids))
        assert [info.id for info in client.list()] == ids
        assert client._link._loop.bridge.result()._client._host.committer.commits < 300


def test_a_wait_times_out_and_leaves_the_actor_alone(store):
    with perdure.connect_sync(store) as client:
        ref = client.spawn(adder)
        for wait in (
            lambda: ref.result(timeout=0.01),
            lambda: ref.wait_for_kv("total", timeout=0),
            lambda: ref.ask("add", 1, timeout=0.2),
            lambda: [*ref.watch(timeout=0.01)],
            lambda: client.entity(Counter, "a").ask(Counter.add, 1, timeout=0.01),
        ):
            with pytest.raises(TimeoutError):
                wait()
        with worker(store):
            assert ref.ask("add", 2, timeout=60) == {"sum": 3}


def test_closing_ends_waits_and_refuses_calls(store):
    before = client_threads()
    with ThreadPoolExecutor(1) as threads:
        with perdure.connect_sync(store) as client:
            ref = client.spawn(adder)
            asking = threads.submit(ref.ask, "add", 1)
            next(info for info in ref.watch() if info.unread)
        assert isinstance(asking.exception(), perdure.RuntimeClosed)
    with pytest.raises(perdure.RuntimeClosed):
        ref.info()
    assert client_threads() <= before


def test_it_opens_at_its_first_call_and_tries_again_after_a_failure(store):
    client = perdure.connect_sync(store, create=False)
    with pytest.raises(perdure.StoreError):
        client.stats()
    with perdure.connect_sync(store), client:
        assert client.stats().unread == 0


def test_a_client_that_is_dropped_closes(store):
    before = client_threads()
    perdure.connect_sync(store).stats()
    gc.collect()
    for thread in client_threads() - before:
        thread.join(30)
        assert not thread.is_alive()


def test_hooks_see_the_context_of_the_calling_thread(store):
    request, seen = contextvars.ContextVar("request"), []

    class Tracer:
        @perdure.hookimpl
        def perdure_trace(self):
            seen.append(request.get())

    with perdure.connect_sync(store, plugins=[Tracer()]) as client:
        request.set("mine")
        client.spawn(adder)
        client.entity(Counter, "a").tell(Counter.add, 1)
    assert seen == ["mine", "mine"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_can_be_called_under_another_event_loop(store, backend):
    async def main():
        assert client.spawn(adder).info().status == "running"
        assert (await anyio.to_thread.run_sync(client.stats)).actors["running"] == 1

    with perdure.connect_sync(store) as client:
        anyio.run(main, backend=backend)


@pytest.mark.anyio
async def test_a_threaded_activity_has_a_blocking_client():
    clients = []
    async with app.open(":memory:", deps=clients) as rt:
        assert await (await rt.spawn(count_in_a_thread, 4)).result() == 4
        await (await rt.spawn(leak_client)).result()
        with pytest.raises(perdure.UsageError, match="would wait for the event loop"):
            clients[0].stats()
    with pytest.raises(perdure.RuntimeClosed):
        clients[0].stats()


def run_script(body, store):
    """In a process of its own, with a global client that it never closes."""
    head = f"""
import os, signal, threading, perdure
client = perdure.connect_sync({str(store)!r})
ref = client.spawn("adder", id="a")

def once_asked():
    next(info for info in ref.watch() if info.unread)
"""
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", "-c", head + body]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_ctrl_c_interrupts_a_blocked_call_and_the_client_goes_on(store):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=lambda: (once_asked(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    ref.ask("add", 1)
except KeyboardInterrupt:
    print(ref.send("add", 2), ref.info().unread)
"""
    assert run_script(script, store) == "True 2\n"


def test_both_sides_of_a_fork_go_on_using_the_client(store_url):
    script = """
child = os.fork()
for number in range(20):
    ref.send("add", number)
if child:
    assert os.waitpid(child, 0)[1] == 0
    print(ref.info().unread, client.check())
"""
    assert run_script(script, store_url) == "40 []\n"


def test_a_fork_during_a_call_gives_the_child_a_connection_of_its_own(store_url):
    script = """
asker = threading.Thread(target=client.entity("Counter", "a").ask, args=("add", 1), daemon=True)
asker.start()
while not client.stats().unread:
    pass
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    print(ref.send("add", 1), ref.info().unread, flush=True)
    os._exit(0)
ref.send("add", 1)
"""
    assert run_script(script, store_url) == "True 2\n"


def test_send_many_reads_its_values_in_the_callers_thread(store):
    with perdure.connect_sync(store) as client, closing(sqlite3.connect(":memory:")) as db:
        ref = client.spawn(adder)
        assert ref.send_many("add", db.execute("VALUES (1), (2)"))
        assert ref.send_many("add", (ref.info().unread for _ in "x"))
        assert [message.value for message in ref.peek()] == [[1], [2], 2]
        with pytest.raises(perdure.UsageError, match="not str"):
            ref.send_many("add", "12")


def test_even_a_timeout_of_zero_gives_what_is_already_there(store):
    with worker(store), perdure.connect_sync(store) as client:
        ref = client.spawn(adder)
        ref.ask("add", 2)
        assert ref.wait_for_kv("total", timeout=0) == 2
        with pytest.raises(TimeoutError):
            ref.wait_for_kv("another", timeout=0)
        with pytest.raises(TimeoutError):
            ref.result(timeout=0)
        ref.send("add", 0)
        assert ref.result() == ref.result(timeout=0) == Total(2)
