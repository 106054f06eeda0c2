"""`Client`, which spawns, lists and removes actors."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Final, Unpack

from perdure.client import listing, reading, repairs, schedules, sending
from perdure.client.entity import EntityRef
from perdure.client.filters import Filters, chosen, filter_of, refuse_empty
from perdure.client.maintenance import copy_store, find_problems
from perdure.client.opening import Opening
from perdure.client.ref import Ref
from perdure.client.repairs import Report
from perdure.client.schedules import Schedule
from perdure.client.views import Info, Page, Worker, info_of, worker_of
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import Spawnable
from perdure.definitions.entity import interface_of
from perdure.definitions.spawning import Labels, automatic_id, spawn_request
from perdure.engine.messaging import first_message
from perdure.journal import events, writes
from perdure.journal.errors import UsageError
from perdure.journal.generics import Ts, V
from perdure.journal.limits import Limits, require_whole
from perdure.journal.outcomes import accepted
from perdure.journal.rows import LIVE, Filter, Stats, Status
from perdure.journal.time import Duration, micros
from perdure.mailbox.envelope import QUEUE
from perdure.runtime.host import Durability, Host, Location, Options

Zone = str | tzinfo

_ENDED: Final[tuple[Status, ...]] = ("completed", "failed", "cancelled")
_STEERED_AT_ONCE: Final = 100  # Each may take a round trip, with all of their rows locked.


class Client:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def spawn(
        self,
        actor: Spawnable[*Ts, V] | str,
        /,
        *args: *Ts,
        id: str | None = None,
        exist_ok: bool = False,
        send: tuple[str, Any] | None = None,
        delay: Duration | None = None,
        key: str | None = None,
        group: str | None = None,
        priority: int | None = None,
        labels: Labels | None = None,
        timeout: Duration | None = None,
    ) -> Ref[V]:
        """Create an actor, or run an activity as a one-step job.

        A taken id raises `ActorExists`, unless `exist_ok`. `send=(queue, value)` is stored in the
        same transaction, for the new actor or the existing one, with this `key`. `timeout`
        cancels the actor that long after it starts.
        """
        host = self._host
        limits = host.limits
        name, arguments, detail, signature = spawn_request(
            actor, args, group, priority, labels, timeout
        )
        if signature is not None:
            host.catalog.require_no_namesake(actor)
        if len(arguments) > limits.safe_size:
            limits.check_payload(arguments, "an actor's argument")
        if id is None:
            id = automatic_id(name, host.env.now(), host.env.token())
        if name is not host.good_name:
            limits.check_name(name, "a name")
            host.good_name = name
        limits.check_name(id, "an id")
        ref: Ref[Any] = Ref(host, id, (name, signature) if signature else None)
        if delay is not None:
            detail["start"] = host.env.now() + micros(delay)
        trace = host.plugins.trace("spawn", id) if host.plugins.traces else ""
        first = None
        if send is not None or key is not None:
            queue, value = first_message(send)
            payload = sending.encode_message(host, id, "send", queue, value)
            scoped = None if key is None else sending.scoped(host, events.SEND, QUEUE + queue, key)
            first = writes.Send(id, QUEUE + queue, [(1, payload)], scoped)
        spawn = sending.spawn_write(host, id, name, arguments, detail, trace, first, exist_ok)
        outcome = await host.committer.write(spawn)
        if not (exist_ok and outcome is writes.EXISTS):
            ref.created = outcome is writes.OK or accepted(id, outcome)
        return ref

    def ref(self, id: str, actor: Actor[..., V] | Activity[..., V] | None = None) -> Ref[V]:
        """A handle on the actor with this id. Naming its function types its result."""
        self._host.limits.check_name(id, "an id")
        return Ref(self._host, id, None if actor is None else (actor.name, actor.signature))

    def entity(self, cls: type[V] | str, key: str) -> EntityRef[V]:
        """A handle on the entity of this class, or name, and key."""
        interface = interface_of(cls)
        self._host.catalog.require_no_namesake(interface)
        return EntityRef(self._host, interface, key)

    async def schedule(
        self, id: str, actor: Spawnable[*Ts, Any] | str, /, *args: *Ts, cron: str, tz: Zone = "UTC"
    ) -> bool:
        """Spawn an actor or activity at each tick of `cron`, but never while its last run lasts.

        It replaces any other schedule with this id. Returns False if the same one was there.
        """
        self._host.catalog.require_no_namesake(actor)
        return await schedules.put(self._host, id, actor, args, cron, tz)

    async def unschedule(self, id: str) -> bool:
        """Remove a schedule, and leave its runs alone. Returns False if there was none."""
        return await schedules.remove(self._host, id)

    def schedules(self) -> AsyncIterator[Schedule]:
        """Every schedule, in order of id."""
        return schedules.every(self._host)

    async def pause_schedule(self, id: str) -> bool:
        """Spawn no more runs until it is resumed. Returns False if it was paused already."""
        return await schedules.set_paused(self._host, id, True)

    async def resume_schedule(self, id: str) -> bool:
        """Go on from its next tick. Returns False if it was not paused."""
        return await schedules.set_paused(self._host, id, False)

    async def run_schedule(self, id: str, at: datetime | None = None) -> Ref[Any]:
        """Spawn a run now: an extra one, or that of the past tick `at` unless it has been run."""
        run_id, run = await schedules.run_of(self._host, id, at)
        return await self.spawn(run, id=run_id, exist_ok=True)

    async def list(
        self,
        *,
        after: str = "",
        limit: int | None = None,
        newest_first: bool = False,
        **filters: Unpack[Filters],
    ) -> AsyncIterator[Info]:
        """The actors that match, in order of id. `older_than` is the time since their last turn."""
        host = self._host
        if after:
            host.limits.check_name(after, "after")
        filter = replace(await filter_of(host, **filters), after=after)
        if newest_first:
            filter.before_uid = (await reading.row(host, after)).uid if after else listing.NEWEST
        served = await host.read(partial(reading.served_routes, host.store))
        async for page in listing.batches(self._host, filter, limit):
            for row in page:
                yield info_of(row, served)

    async def page(
        self,
        *,
        after: str = "",
        before: str = "",
        limit: int = 50,
        scan: int | None = None,
        newest_first: bool = False,
        **filters: Unpack[Filters],
    ) -> Page:
        """One page of `list`. `after` is another page's `next`, and `before` its `previous`.

        With `scan`, it stops once it has looked at about so many actors, even if the page is short.
        """
        if after and before:
            raise UsageError("a page is after one place or before one, not both")
        require_whole(limit, "a limit")
        if scan is not None:
            require_whole(scan, "scan")
        filter = replace(await filter_of(self._host, **filters), backwards=bool(before))
        return await listing.page(self._host, filter, after or before, newest_first, limit, scan)

    async def count(self, *, limit: int | None = None, **filters: Unpack[Filters]) -> int:
        """How many actors match. It stops counting at `limit`."""
        if limit is not None:
            require_whole(limit, "a limit", 0)
        return await listing.count(self._host, await filter_of(self._host, **filters), limit)

    async def workers(self) -> Sequence[Worker]:
        """Each live worker, the oldest first."""
        rows = await self._host.read(self._host.store.workers)
        return [worker_of(row) for row in sorted(rows, key=lambda row: row.started)]

    async def retry(
        self,
        *,
        fresh_steps: bool = False,
        force: bool = False,
        dry_run: bool = False,
        progress: Report | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """`Ref.retry` for each failed actor that matches, or running one if `status` says so.

        Returns how many. `progress` gets each id, with the error if it could not be retried.
        """
        filter = await chosen(self._host, "retry", ("failed", "running"), filters)
        if filters.get("status") is None:
            filter.statuses = ("failed",)
        how = {"force": force, "fresh_steps": fresh_steps}
        return await repairs.retry_all(self._host, filter, dry_run, progress, **how)

    async def resume(
        self, *, dry_run: bool = False, progress: Report | None = None, **filters: Unpack[Filters]
    ) -> int:
        """`Ref.resume` for each stalled actor that matches. Returns how many."""
        filter = await chosen(self._host, "resume", ("stalled",), filters)
        return await self._steer_all(filter, writes.Resume, dry_run, progress)

    async def cancel(
        self,
        *,
        reason: str = "",
        dry_run: bool = False,
        progress: Report | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """`Ref.cancel` for each actor that matches and has not ended. Returns how many."""
        filter = await chosen(self._host, "cancel", LIVE, filters)
        cancel = partial(writes.Cancel, reason=sending.encode_reason(self._host, reason))
        return await self._steer_all(filter, cancel, dry_run, progress)

    async def _steer_all(
        self,
        filter: Filter,
        write: Callable[[str], writes.ClientWrite[writes.Outcome]],
        dry_run: bool,
        progress: Report | None,
    ) -> int:
        total, began = 0, self._host.env.now()
        async for page in listing.batches(self._host, filter):
            listed = [row.id for row in page if row.created <= began]
            for start in range(0, len(listed), _STEERED_AT_ONCE):
                ids = listed[start : start + _STEERED_AT_ONCE]
                done = await self._host.committer.write_all([] if dry_run else [*map(write, ids)])
                total += len(ids) if dry_run else done.count(writes.OK)
                for id in ids if progress is not None else ():
                    progress(id, None)  # type: ignore[misc]
        return total

    async def stats(self) -> Stats:
        return await self._host.read(self._host.store.stats)

    async def check(self) -> Sequence[str]:
        """A sentence for each of the store's invariants that is broken, journals' checksums too."""
        return await self._host.read(partial(find_problems, self._host.store))

    async def copy_to(
        self, target: Client, progress: Callable[[str, int], object] | None = None
    ) -> int:
        """Copy this store, which no worker may be using, into an empty one, and verify the copy.

        `progress` is called in a thread with "copy" or "verify" and a number of further rows.
        """
        stores = self._host.store, target._host.store
        copy = partial(copy_store, *stores, progress or (lambda *_: None))
        with target._host.using_store():
            return await self._host.read(copy)

    async def delete(
        self, id: str | None = None, *, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> int:
        """Remove ended actors, with the children they called, and count them. Their ids come free.

        One that has not ended raises `ActorRunning` if named by `id`, and is otherwise skipped.
        """
        if id is not None:
            refuse_empty(filters)
            return await self._delete_one(id, await filter_of(self._host, **filters), dry_run)
        filter = await chosen(self._host, "delete", _ENDED, filters)
        total, counted = 0, set()  # In a dry run, a child may come with its parent and by itself.
        async for page in listing.batches(self._host, filter):
            delete = writes.DeleteMany([row.uid for row in page], dry_run)
            counted.update(await self._host.committer.write(delete))
            if not dry_run:
                total, counted = total + len(counted), set()
        return total + len(counted)

    async def _delete_one(self, id: str, filter: Filter, dry_run: bool) -> int:
        uid = (await reading.row(self._host, self.ref(id).id)).uid
        if not await self._host.read(partial(self._host.store.actors, replace(filter, ids=[id]))):
            return 0
        removed = await self._host.committer.write(writes.Delete(id, uid, dry_run))
        return len(removed) if isinstance(removed, list) else accepted(id, removed)

    async def prune(
        self, id: str | None = None, *, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> int:
        """Remove history that replay no longer needs and is at least `older_than` old.

        That is the journals of incarnations that continued as new, what came before the newest
        one's last checkpoint, and a live actor's stream items. Returns the number of rows.
        """
        refuse_empty(filters)
        older_than = filters.pop("older_than", None) or 0
        filter = replace(await filter_of(self._host, **filters), prunable=True)
        if id is not None:
            filter.ids = [(await self.ref(id).info()).id]
        before = self._host.env.now() - micros(older_than) + 1
        limit, total = 2**62 if dry_run else 1000, 0
        async for page in listing.batches(self._host, filter):
            uids = [row.uid for row in page if row.base or row.emitted]
            while uids:
                prunes = [writes.Prune(uid, before, limit, dry_run) for uid in uids]
                counts = await self._host.committer.write(writes.PruneMany(prunes))
                total += sum(counts)
                uids = [uid for uid, count in zip(uids, counts, strict=True) if count >= limit]
        return total


def host_of(client: Client) -> Host:
    return client._host


def connect(
    store: Location,
    *,
    plugins: Iterable[object] = (),
    durability: Durability = "full",
    limits: Limits | None = None,
    create: bool = True,
    read_only: bool = False,
) -> Opening[Client]:
    """Open a store to spawn, send and inspect. Some other process runs the actors."""
    return Opening(Options(store, plugins, durability, limits, create, read_only), Client)
