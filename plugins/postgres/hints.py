"""Telling other processes what was committed, and hearing the same from them.

NOTIFY takes a lock that would make commits flush one at a time, so it is sent afterwards, from a
connection of its own. A hint that gets lost costs only the time until the next poll.
"""

import select
import socket
import struct
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from threading import Event, Thread
from typing import Final

import psycopg

from perdure.journal.hints import Changes
from perdure.plugins.change_buffer import ChangeBuffer
from perdure.plugins.postgres.session import PostgresSession

_GAP_SECONDS: Final = 0.004  # Commits that come faster than this share a hint.
_GUESS_SECONDS: Final = 0.1
_RECONNECT_SECONDS: Final = 0.5
_MOST_TOPICS: Final = 1400  # In one payload, which must be under 8,000 bytes.


class Hints:
    def __init__(
        self, connect: Callable[[], PostgresSession], channel: str, client: str, closed: Event
    ) -> None:
        self._connect = connect
        self._channel = channel
        self._client = client
        self._closed = closed
        self.heard = ChangeBuffer()
        self._unsent = ChangeBuffer()
        self._cannot_listen = False  # As behind a pooler, or on a standby.
        self._guessed = 0.0
        self._must_notify = False
        self._wake_sender, self._wake_receiver = socket.socketpair()
        self._thread = Thread(
            target=self._run, args=[self._listen()], name="perdure-hints", daemon=True
        )
        self._thread.start()

    def announce(self, changes: Changes) -> None:
        self._unsent.add(changes)
        if changes and not self._must_notify:
            self._must_notify = True
            with suppress(OSError):  # Closed meanwhile.
                self._wake_sender.send(b"!")

    def take(self) -> Changes:
        if self._cannot_listen and (now := time.monotonic()) > self._guessed + _GUESS_SECONDS:
            self._guessed = now
            self.heard.add(True)
        return self.heard.take()

    def close(self) -> None:
        """After `closed` is set. It waits only briefly for the last hint to go out."""
        with suppress(OSError):
            self._wake_sender.shutdown(socket.SHUT_WR)
        self._thread.join(0.25)
        self._wake_sender.close()

    def _listen(self) -> PostgresSession | None:
        db = None
        try:
            db = self._connect()
            self._cannot_listen = db.standby or not db.direct
            if not self._cannot_listen:
                db.query(f'LISTEN "{self._channel}"')
                db.sync()
            return db
        except psycopg.Error:
            if db is not None:
                db.close()
            return None

    def _run(self, db: PostgresSession | None) -> None:
        with self._wake_receiver:
            while True:
                if db is not None:
                    with closing(db), suppress(psycopg.Error):
                        self._relay(db)
                if self._closed.wait(_RECONNECT_SECONDS):
                    return
                db = self._listen()
                self.heard.add(True)  # Anything may have happened meanwhile.

    def _relay(self, db: PostgresSession) -> None:
        pgconn = db.connection.pgconn
        poller = select.poll()
        poller.register(self._wake_receiver, select.POLLIN)
        poller.register(pgconn.socket, select.POLLIN)
        while True:
            closing_down = self._closed.is_set()
            if announced := self._must_notify:
                self._must_notify = False
                self._notify(db)
            pgconn.consume_input()
            while (hint := pgconn.notifies()) is not None:
                sender, _, topics = hint.extra.partition(b" ")
                if sender != self._client.encode():
                    self.heard.add(_decode(topics))
            if closing_down:
                return
            if announced:
                self._closed.wait(_GAP_SECONDS)
            if self._wake_receiver.fileno() in dict(poller.poll(0 if self._must_notify else None)):
                self._wake_receiver.recv(4096)

    def _notify(self, db: PostgresSession) -> None:
        changes = self._unsent.take()
        for topics in _encode(changes):
            db.query("SELECT 1 FROM pg_notify(?, ?)", self._channel, f"{self._client} {topics}")
        try:
            db.sync()
        except psycopg.Error:
            self.announce(changes)  # On the next connection.
            raise


def _encode(changes: Changes) -> Iterator[str]:
    """An empty text stands for anything."""
    if changes is True:
        yield ""
    elif changes:
        topics = list(changes)
        for start in range(0, len(topics), _MOST_TOPICS):
            part = topics[start : start + _MOST_TOPICS]
            yield b64encode(struct.pack(f"!{len(part)}I", *part)).decode()


def _decode(text: bytes) -> Changes:
    try:
        data = b64decode(text)
        return set(struct.unpack(f"!{len(data) // 4}I", data)) or True
    except (ValueError, struct.error):  # Some other program uses the channel.
        return True
