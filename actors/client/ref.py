"""A client's handle on one actor."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any, Generic, cast

from typing_extensions import TypeForm

from perdure.client import reading, repairs, sending, views
from perdure.client.streams import Item, Retraction, batches
from perdure.client.timeline import Redo
from perdure.client.views import Backlog, DeadLetter, Info, Message, PendingActivity, Stream
from perdure.definitions.definition import Raises, exception_classes
from perdure.journal import codec, writes
from perdure.journal.errors import ActorEnded, ActorStalled, UsageError
from perdure.journal.events import Event
from perdure.journal.failures import read_error
from perdure.journal.generics import ANY, R_co, T, V
from perdure.journal.limits import require_whole
from perdure.journal.notices import ActorStopped
from perdure.journal.outcomes import ENDINGS, accepted, error_of, not_found
from perdure.journal.rows import LIVE, ActorRow, Job
from perdure.journal.signature import Signature
from perdure.mailbox.envelope import QUEUE, SIGNAL
from perdure.runtime.host import Host
from perdure.runtime.waiters import RESULT


class Ref(Generic[R_co]):
    """A handle on an actor. Making one reads nothing: the id is looked up at each call."""

    __slots__ = ("id", "created", "_host", "_definition")

    def __init__(
        self, host: Host, id: str, definition: tuple[str, Signature] | None = None
    ) -> None:
        self.id = id
        self.created = False  # Whether the spawn that gave this ref made the actor.
        self._host = host
        self._definition = definition

    def __repr__(self) -> str:
        return f"Ref({self.id!r})"

    # Sending

    async def send(self, queue: str, value: Any, *, key: str | None = None) -> bool:
        """Store a message durably. Returns False if the actor had already accepted this `key`."""
        payload = sending.encode_message(self._host, self.id, "send", queue, value)
        return await sending.send(self._host, self.id, QUEUE + queue, [payload], key)

    async def send_many(self, queue: str, values: Iterable[Any], *, key: str | None = None) -> bool:
        """Store all the messages, in order, or none of them."""
        if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
            raise UsageError(f"send_many takes a list of messages, not {type(values).__name__}")
        host = self._host
        host.limits.check_name(queue, "a queue name")
        trace = host.plugins.trace("send", self.id) if host.plugins.traces else ""
        payloads = [*map(codec.encode, values)]
        for payload in payloads:
            if len(payload) > host.limits.safe_size:
                host.limits.check_payload(payload, "a message")
        if trace:
            payloads = [codec.with_trace(payload, trace) for payload in payloads]
        return await sending.send(host, self.id, QUEUE + queue, payloads, key)

    async def signal(self, name: str, value: Any = None, *, key: str | None = None) -> bool:
        """Answer the actor's `wait_signal`, now or when it next waits."""
        payload = sending.encode_message(self._host, self.id, "signal", name, value)
        return await sending.send(self._host, self.id, SIGNAL + name, [payload], key)

    async def ask(
        self,
        queue: str,
        value: Any,
        type: TypeForm[V] = ANY,
        *,
        key: str | None = None,
        raises: Raises = (),
    ) -> V:
        """Send a message and wait for its reply. A repeat of `key` gets the first one's reply."""
        decode, declared = codec.decoder(type), exception_classes(raises)
        return cast(V, decode(await sending.ask(self._host, self.id, queue, value, key, declared)))

    # Waiting

    async def result(self) -> R_co:
        """Wait for the actor to end. Raises `ActorFailed`, `ActorCancelled` or `ActorStalled`."""
        waiters = self._host.waiters
        self._host.committer.require_usable()
        with waiters.watch(self.id, RESULT) as waiter:
            if self.id not in waiters.local:
                waiters.check(self.id, RESULT)
            stopped: ActorStopped | None = await waiters.wait(waiter)
        if stopped is None:
            raise not_found(self.id)
        if stopped.status == "stalled":
            raise ActorStalled(f"actor {self.id!r} is stalled", *read_error(stopped.result))
        if (error := error_of(self.id, ENDINGS[stopped.status], stopped.result)) is not None:
            raise error
        value: R_co = (await self._result_decoder(stopped.name))(stopped.result)
        return value

    async def _result_decoder(self, name: str) -> Callable[[bytes], Any]:
        versions = self._host.catalog.actors.get(name, {})
        version = next(iter(versions), 0)
        if len(versions) > 1:
            version = (await reading.row(self._host, self.id)).version
        if version in versions:
            return versions[version].signature.decode_result
        if self._definition is not None and self._definition[0] == name:
            return self._definition[1].decode_result
        return codec.untyped

    async def watch(self) -> AsyncIterator[Info]:
        """Yield `info()` now and whenever it changes, until the actor ends. It may skip states."""
        latest = None
        async with aclosing(self._rows()) as rows:
            async for row in rows:
                info = await self._host.read(partial(self._info, row))
                if info != latest:
                    yield (latest := info)

    async def wait_for_kv(self, key: str, type: TypeForm[V] = ANY) -> V:
        """Wait for the key's value. Raises `ActorEnded` or `ActorStalled` if the actor stops."""
        host = self._host
        host.limits.check_name(key, "a KV key")
        async with aclosing(self._rows()) as rows:
            async for row in rows:
                for entry in await host.read(partial(host.store.kv, row.uid, start=key, limit=1)):
                    if entry.key == key:
                        return cast(V, codec.decode(entry.value or b"", type))
                if row.status == "stalled":
                    raise ActorStalled(f"actor {self.id!r} is stalled", *read_error(row.result))
        raise ActorEnded(f"actor {self.id!r} ended without setting {key!r}")

    async def stream(
        self, name: str, type: TypeForm[V] = ANY, *, after: int = 0, follow: bool = True
    ) -> AsyncIterator[Item[V] | Retraction]:
        """The stream's items past the offset `after`, until it is closed or the actor has ended.

        Without `follow` it stops at what is stored.
        """
        async for batch in stream_batches(self, name, type, after, follow):
            for item in batch:
                yield item

    async def _rows(self) -> AsyncGenerator[ActorRow, None]:
        """The actor's row, and again whenever it differs, up to the one that shows its end."""
        self._host.committer.require_usable()
        with self._host.waiters.follow(self.id) as follower:
            latest = None
            while True:
                if (row := await reading.row(self._host, self.id)) != latest:
                    yield (latest := row)
                if row.status not in LIVE:
                    return
                await follower.changed(row)

    # Steering

    async def cancel(self, reason: str = "") -> bool:
        """Raise `Cancelled` in the actor, which may clean up. Returns False if it had ended."""
        return await self._steer(writes.Cancel(self.id, sending.encode_reason(self._host, reason)))

    async def terminate(self, reason: str = "") -> bool:
        """End the actor at once as cancelled, running none of its code. False if it had ended."""
        return await self._steer(sending.termination(self._host, self.id, reason or "terminated"))

    async def resume(self) -> bool:
        """Have a stalled actor try again. Returns False if it was not stalled."""
        return await self._steer(writes.Resume(self.id))

    async def skip(self) -> bool:
        """Make a dead letter of the message that stalls the actor, which then goes on.

        Returns False if the actor was not stalled.
        """
        write = await self._read(partial(sending.skip_write, self._host))
        return write is not None and await self._steer(write)

    async def retry(self, fresh_steps: bool = False, force: bool = False) -> bool:
        """Reopen a failed actor at the step that failed, or raise `CannotRetry`.

        For a running actor it ends its activities' backoff, and returns False if there was none.
        """
        return await repairs.retry(self._host, self.id, fresh_steps, force)

    async def rewind(self, to: int, force: bool = False, dry_run: bool = False) -> list[Redo]:
        """Go back to when `history()` had `to` events, or raise `CannotRetry`.

        Returns the work that has been issued since. If there is any, it needs `force`.
        """
        return await repairs.rewind(self._host, self.id, require_whole(to, "to"), force, dry_run)

    async def redrive(self, to: str | None = None) -> int:
        """Move the dead letters to the back of this actor's mailbox, or another's. Counts them."""
        if to is not None:
            self._host.limits.check_name(to, "an id")
        moved = await self._host.committer.write(writes.Redrive(self.id, to))
        if isinstance(moved, int):
            return moved
        await reading.row(self._host, self.id)  # Raises if the source is the missing actor.
        return accepted(to or self.id, moved)

    async def _steer(self, write: writes.ClientWrite[writes.Outcome]) -> bool:
        outcome = await self._host.committer.write(write)
        return outcome not in (writes.ENDED, writes.RUNNING) and accepted(self.id, outcome)

    # Looking

    async def info(self) -> Info:
        return await self._read(self._info)

    async def kv(
        self, *, start: str = "", limit: int | None = None, exact: bool = False
    ) -> dict[str, Any]:
        """The actor's KV in key order: up to `limit` entries from `start` on.

        The values are plain JSON, or with `exact` what the actor itself would read.
        """
        decode = codec.untyped if exact else codec.plain
        entries = await self._read(
            lambda row: self._host.store.kv(row.uid, start=start, limit=limit)
        )
        return {entry.key: decode(entry.value or b"") for entry in entries}

    async def history(self, incarnation: int | None = None, *, with_kv: bool = True) -> list[Event]:
        """The events of one incarnation, by default the newest. A pruned one lacks some or all.

        `with_kv` includes the KV that replay starts from, which may be large.
        """
        return await self._host.read(
            partial(reading.history, self._host.store, self.id, incarnation, with_kv)
        )

    async def backlog(self) -> list[Backlog]:
        """How much is unread in each queue and signal."""
        unread = await self._read(lambda row: self._host.store.unread(row.uid))
        return [views.backlog_of(*item) for item in sorted(unread.items())]

    async def peek(self, limit: int = 100) -> list[Message]:
        """The oldest unread messages and signals. Nothing is consumed."""
        store = self._host.store

        def read(row: ActorRow) -> list[Message]:
            mail = (store.mail(row.uid, channel, limit) for channel in store.unread(row.uid))
            found: list[Message] = []
            for envelope in sorted((e for page in mail for e in page), key=lambda e: e.last):
                if len(found) < limit:
                    found += (Message(*fields) for fields in views.messages_of(envelope))
            return found[:limit]

        return await self._read(read)

    async def dead_letters(self, limit: int | None = None, *, after: int = 0) -> list[DeadLetter]:
        """Messages and signals that were accepted but never handled, oldest first, with the reason.

        `after` skips those up to this `position`.
        """

        def read(row: ActorRow) -> list[DeadLetter]:
            found: list[DeadLetter] = []
            cursor = after
            while (wanted := 100 if limit is None else min(100, limit - len(found))) > 0 and (
                page := self._host.store.dead_letters(row.uid, cursor, wanted)
            ):
                for dead in page:
                    more = views.reason_of(dead), dead.redrivable
                    letters = (DeadLetter(*m, *more) for m in views.messages_of(dead.envelope))
                    found += (letter for letter in letters if letter.position > after)
                cursor = page[-1].envelope.last
            return found[:limit]

        return await self._read(read)

    async def activities(self, limit: int = 100) -> list[PendingActivity]:
        """The actor's activities that are running or waiting to, with their last errors."""
        store = self._host.store

        def pending(job: Job, workers: set[str]) -> PendingActivity:
            job.owner = job.owner if job.owner in workers else None  # Its worker may have died.
            return views.pending_of(job, store.step_keys(job.address, 20) if job.progress else [])

        def read(row: ActorRow) -> list[PendingActivity]:
            jobs, workers = store.jobs(row.uid, limit), {each.id for each in store.workers()}
            return [pending(job, workers) for job in jobs]

        return await self._read(read)

    async def streams(self, limit: int = 100, *, after: str = "") -> list[Stream]:
        """The actor's streams, in order of name."""
        rows = await self._read(lambda row: self._host.store.streams(row.uid, after, limit))
        return [Stream(*row) for row in rows]

    async def _read(self, function: Callable[[ActorRow], T]) -> T:
        return await self._host.read(lambda: function(reading.find(self._host.store, self.id)))

    def _info(self, row: ActorRow) -> Info:
        store = self._host.store
        if row.status != "running":
            return views.info_of(row, ())
        jobs = store.jobs(row.uid, 100)
        waiting = views.unclaimed(row, jobs, self._host.env.now())
        holdups = store.holdups(waiting) if waiting else ()
        return views.info_of(row, reading.served_routes(store), jobs, holdups)


def stream_batches(
    ref: Ref[Any], name: str, type: Any, after: int, follow: bool
) -> AsyncIterator[list[Item[Any] | Retraction]]:
    ref._host.limits.check_name(name, "a stream's name")
    require_whole(after, "after", 0, 2**62)
    return batches(ref._host, ref.id, name, codec.message_decoder(type), after, follow)
