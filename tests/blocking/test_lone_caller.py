"""The calls that a blocking client makes without its event loop, while no other is under way."""

import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace

import pytest
from postgres_server import wait_until

import perdure
from perdure.client.client import host_of


class Threads:
    """Notes the thread of each spawn and send."""

    def __init__(self):
        self.names, self.called = [], threading.Event()
        self.before = lambda: None

    @perdure.hookimpl
    def perdure_trace(self):
        self.names.append(threading.current_thread().name)
        self.called.set()
        self.before()


def bridge(client):
    return client._link._loop.bridge.result()


def host(client):
    return host_of(bridge(client)._client)


@contextmanager
def connected(store, *plugins):
    hook = Threads()
    with (
        ThreadPoolExecutor(2, "caller") as pool,
        perdure.connect_sync(store, plugins=[hook, *plugins]) as client,
    ):
        wait_until(lambda: host(client).committer.idle, "the client rests")
        yield client, pool, hook


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None, timeout=60)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def test_a_thread_makes_its_own_calls_but_the_main_thread_does_not(store_url):
    def work(id):
        ref = client.spawn("a", id=id)
        assert ref.created and ref.send("q", 1, key="k") and not ref.send("q", 1, key="k")
        assert ref.info().unread == 1
        with pytest.raises(perdure.ActorExists):
            client.spawn("a", id=id)
        assert ref.terminate("enough")
        with pytest.raises(perdure.ActorCancelled, match="enough"):
            ref.result()
        with pytest.raises(perdure.ActorNotFound):
            client.ref("nobody").result()

    with connected(store_url) as (client, pool, hook):
        work("main")
        pool.submit(work, "other").result()
        assert hook.names == ["perdure-store"] * 4 + ["caller_0"] * 4
        assert host(client).committer.commits == 0


def test_a_result_that_is_not_there_yet_is_waited_for(store_url):
    with connected(store_url) as (client, pool, _):
        ref = client.spawn("a")
        waiting = pool.submit(ref.result)
        wait_until(lambda: host(client).waiters, "the event loop has taken over")
        ref.terminate()
        assert isinstance(waiting.exception(), perdure.ActorCancelled)


def test_a_send_does_not_overtake_an_ask_that_timed_out(tmp_path):
    with connected(tmp_path / "store.db") as (client, pool, hook):
        ref = client.spawn("a")
        with locked(tmp_path / "store.db"):
            with pytest.raises(TimeoutError):
                ref.ask("q", "first", timeout=0.2)
            sent = pool.submit(ref.send, "q", "second")
            wait_until(lambda: len(hook.names) == 3, "the send has begun")
        assert sent.result()
        assert [message.value for message in ref.peek()] == ["first", "second"]


def test_closing_lets_a_write_finish(tmp_path):
    with connected(tmp_path / "store.db") as (client, pool, hook):
        stopping = client._link._loop._stopping
        with locked(tmp_path / "store.db"):
            spawned = pool.submit(client.spawn, "a")
            hook.called.wait()
            closed = pool.submit(client.close)
            stopping.result()
            assert not wait([spawned, closed], 0.2).done
        assert spawned.result().created


def test_closing_ends_a_call_that_waits_past_the_grace(tmp_path):
    with connected(tmp_path / "store.db") as (client, pool, hook), locked(tmp_path / "store.db"):
        host(client).options = replace(host(client).options, grace=0)
        spawned = pool.submit(client.spawn, "a")
        hook.called.wait()
        client.close()
        assert isinstance(spawned.exception(), perdure.RuntimeClosed)


def test_other_calls_go_on_while_a_lone_one_is_held_up(store_url):
    def hold_up():
        hook.before = lambda: None
        others = [pool.submit(client.spawn, "a", "x" * 100_000) for _ in range(20)]
        assert not wait(others, 30).not_done

    with connected(store_url) as (client, pool, hook):
        hook.before = hold_up
        client.spawn("a")
        assert client.count() == 21


def test_a_hook_in_a_commit_never_sees_its_callers_variables(tmp_path):
    tenant, seen = ContextVar("tenant", default=None), []

    class Admission:
        @perdure.hookimpl
        def perdure_admit(self):
            seen.append(tenant.get())

    with connected(tmp_path / "store.db", Admission()) as (client, _, _):
        tenant.set("mine")
        client.spawn("a").send("q", 1)
    assert seen == [None]


def test_a_send_that_a_signal_interrupts_keeps_its_place(store_url):
    def give_up(*_):
        raise TimeoutError("the handler's own")

    def interrupt():
        hook.before = lambda: None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        wait_until(lambda: len(bridge(client)._unfinished) == 2, "the next send has begun")
        time.sleep(0.05)  # A chance for it to overtake.

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with connected(store_url) as (client, _, hook):
            ref, hook.before = client.spawn("a"), interrupt
            with pytest.raises(TimeoutError, match="handler's"):
                ref.send("q", "interrupted")
            ref.send("q", "next")
            assert [message.value for message in ref.peek()] == ["interrupted", "next"]
    finally:
        signal.signal(signal.SIGUSR1, before)
