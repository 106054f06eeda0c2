"""The calls that a blocking client makes without its event loop, while no other is under way."""

import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from postgres_server import wait_until

import perdure
from perdure.client.client import host_of


class Threads:
    """Notes the thread of each spawn and send."""

    def __init__(self):
        self.names, self.called = [], threading.Event()

    @perdure.hookimpl
    def perdure_trace(self):
        self.names.append(threading.current_thread().name)
        self.called.set()


def host(client):
    return host_of(client._link._loop.bridge.result()._client)


@contextmanager
def connected(store):
    hook = Threads()
    with (
        ThreadPoolExecutor(2, "caller") as pool,
        perdure.connect_sync(store, plugins=[hook]) as client,
    ):
        wait_until(lambda: host(client).committer.idle, "the client to rest")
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
        wait_until(lambda: host(client).waiters, "the event loop to take over")
        ref.terminate()
        assert isinstance(waiting.exception(), perdure.ActorCancelled)


def test_a_send_does_not_overtake_an_ask_that_timed_out(tmp_path):
    with connected(tmp_path / "store.db") as (client, pool, hook):
        ref = client.spawn("a")
        with locked(tmp_path / "store.db"):
            with pytest.raises(TimeoutError):
                ref.ask("q", "first", timeout=0.2)
            sent = pool.submit(ref.send, "q", "second")
            wait_until(lambda: len(hook.names) == 3, "the send to begin")
        assert sent.result()
        assert [message.value for message in ref.peek()] == ["first", "second"]


def test_closing_ends_a_call_that_waits_for_the_database(tmp_path):
    with connected(tmp_path / "store.db") as (client, pool, hook), locked(tmp_path / "store.db"):
        spawned = pool.submit(client.spawn, "a")
        hook.called.wait()
        client.close()
        assert isinstance(spawned.exception(), perdure.RuntimeClosed)


def test_a_signals_handler_may_raise_in_the_middle_of_a_write(tmp_path):
    def give_up(*_):
        raise TimeoutError("the handler's own")

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with connected(tmp_path / "store.db") as (client, pool, hook):
            with locked(tmp_path / "store.db"), pytest.raises(TimeoutError, match="handler's"):
                pool.submit(lambda: (hook.called.wait(), os.kill(os.getpid(), signal.SIGUSR1)))
                client.spawn("a", id="interrupted")
            assert client.spawn("a", id="next").created
            assert [info.id for info in client.list()] == ["interrupted", "next"]
    finally:
        signal.signal(signal.SIGUSR1, before)
