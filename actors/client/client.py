"""`Client`, which spawns, lists and removes actors."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from typing import Any, Final, TypedDict, Unpack, get_args

from perdure.client import reading, schedules, sending
from perdure.client.entity import EntityRef
from perdure.client.maintenance import copy_store, find_problems
from perdure.client.opening import Opening
from perdure.client.ref import Ref
from perdure.client.schedules import Schedule
from perdure.client.views import Info, info_of
from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import Spawnable
from perdure.definitions.entity import interface_of
from perdure.definitions.spawning import automatic_id, spawn_request
from perdure.engine.messaging import first_message
from perdure.journal import events, writes
from perdure.journal.errors import UsageError
from perdure.journal.generics import Ts, V
from perdure.journal.limits import Limits, require_whole
from perdure.journal.outcomes import accepted
from perdure.journal.rows import Filter, Stats, Status
from perdure.journal.time import Duration, micros
from perdure.mailbox.envelope import QUEUE
from perdure.runtime.host import Durability, Host, Location, Options

Statuses = Status | Iterable[Status] | None
Zone = str | tzinfo

_ENDED: Final[tuple[Status, ...]] = ("completed", "failed", "cancelled")


class Filters(TypedDict, total=False):
    name: str | None
    version: int | None
    status: Statuses
    prefix: str | None
    older_than: Duration | None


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
        timeout: Duration | None = None,
    ) -> Ref[V]:
        """Create an actor, or run an activity as a one-step job.

        A taken id raises `ActorExists`, unless `exist_ok`. `send=(queue, value)` is stored in the
        same transaction, for the new actor or the existing one, with this `key`. `timeout`
        cancels the actor that long after it starts.
        """
        host = self._host
        limits = host.limits
        name, arguments, detail, signature = spawn_request(actor, args, group, priority, timeout)
        host.catalog.require_no_namesake(actor)
        limits.check_payload(arguments, "an actor's argument")
        if id is None:
            id = automatic_id(name, host.env.now(), host.env.token())
        limits.check_name(name, "a name")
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
        ref.created = not (exist_ok and outcome is writes.EXISTS) and accepted(id, outcome)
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

    async def list(
        self, *, after: str = "", limit: int | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[Info]:
        """The actors that match, in order of id. `older_than` is the time since their last turn."""
        host = self._host
        if after:
            host.limits.check_name(after, "after")
        filter = replace(self._filter(**filters), after=after)
        served = await host.read(partial(reading.served_routes, host.store))
        async for page in reading.pages(self._host, filter, limit):
            for row in page:
                yield info_of(row, served)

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
        _refuse_empty(filters.get("prefix"))
        filter = self._filter(**filters)
        if id is not None:
            return await self._delete_one(id, filter, dry_run)
        if filter == Filter():
            raise UsageError("say what to delete: an id, or a filter such as older_than=0")
        statuses = _ENDED if filter.statuses is None else filter.statuses
        filter.statuses = tuple(each for each in statuses if each in _ENDED)
        total, counted = 0, set()  # In a dry run, a child may come with its parent and by itself.
        async for page in reading.pages(self._host, filter):
            deletes = [writes.Delete(row.id, row.uid, dry_run) for row in page]
            for uids in await self._host.committer.write_all(deletes):
                if isinstance(uids, list):
                    counted.update(uids)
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
        _refuse_empty(filters.get("prefix"))
        older_than = filters.pop("older_than", None) or 0
        filter = replace(self._filter(**filters), prunable=True)
        if id is not None:
            filter.ids = [(await self.ref(id).info()).id]
        before = self._host.env.now() - micros(older_than) + 1
        limit, total = 2**62 if dry_run else 1000, 0
        async for page in reading.pages(self._host, filter):
            uids = [row.uid for row in page if row.base or row.emitted]
            while uids:
                prunes = [writes.Prune(uid, before, limit, dry_run) for uid in uids]
                counts = await self._host.committer.write_all(prunes)
                total += sum(counts)
                uids = [uid for uid, count in zip(uids, counts, strict=True) if count >= limit]
        return total

    def _filter(
        self,
        name: str | None = None,
        version: int | None = None,
        status: Statuses = None,
        prefix: str | None = None,
        older_than: Duration | None = None,
    ) -> Filter:
        statuses = None if status is None else (status,) if isinstance(status, str) else (*status,)
        for each in statuses or ():
            if each not in get_args(Status):
                raise UsageError(f"a status is one of {', '.join(get_args(Status))}, not {each!r}")
        if name is not None:
            self._host.limits.check_name(name, "a name")
        if version is not None:
            require_whole(version, "a version", most=2**63 - 1)
        if prefix not in (None, ""):
            self._host.limits.check_name(prefix, "a prefix")
        before = None if older_than is None else self._host.env.now() - micros(older_than) + 1
        return Filter(None, name, version, statuses, prefix or None, before)


def _refuse_empty(prefix: str | None) -> None:
    if prefix == "":
        raise UsageError("an empty prefix would match every actor; leave prefix= out for that")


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
