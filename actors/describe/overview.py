"""Whether all is well with a store. Every read is bounded, and says when it was cut short."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any, Final, NamedTuple

from perdure.client import reading, views
from perdure.client.client import Client, host_of
from perdure.client.views import Info, PendingActivity, Wait
from perdure.definitions.routes import Route
from perdure.journal import survey
from perdure.journal.errors import PayloadError
from perdure.journal.failures import ErrorInfo, read_error
from perdure.journal.rows import Filter, Job, Status
from perdure.journal.store import Store
from perdure.journal.survey import Holder, Page, Queue, Window
from perdure.journal.time import to_datetime

_COUNT_ONLY: Final = Window()
# How the error of an actor begins, if another actor's failure has ended it.
_PASSED_ON: Final = re.compile(r"""(?:ActorFailed: actor (['"])(?:\\.|[^\\])*?\1 failed: )+""")


class Waiting(NamedTuple):
    """Work of one kind that cannot start."""

    queue: Queue
    code: str  # Such as "order v2".
    work: Page[Any]  # Only its total.
    limit: Wait | None = None


class Activity(NamedTuple):
    actor_id: str
    op: int
    pending: PendingActivity
    is_orphan: bool  # Its worker has died, and no other has freed it yet.


class Retrying(NamedTuple):
    route: str
    activities: Page[Activity]  # With one for an example.


class Failure(NamedTuple):
    id: str
    time: datetime
    error: ErrorInfo


class Fault(NamedTuple):
    """The actors of one name that stalled, or failed, with one type of error."""

    status: Status
    name: str
    type: str
    failures: list[Failure]  # The latest first.
    is_cut: bool


def code_of(route: str) -> str:
    try:
        return str(Route.parse(route))
    except ValueError:  # It came from a mistyped link.
        return route


def _workers(store: Store) -> frozenset[str]:
    return frozenset(worker.id for worker in store.workers())


def _work(store: Store, queue: Queue, workers: frozenset[str]) -> Page[Any]:
    if queue.is_job:
        return store.survey(survey.QueuedJobs(queue, workers, _COUNT_ONLY))
    return store.survey(survey.QueuedActors(queue, workers, _COUNT_ONLY))


async def unserved(client: Client) -> Page[Waiting]:
    """Work that no running worker has the code for, or whose arguments none of them takes."""
    store = (host := host_of(client)).store

    def read() -> Page[Waiting]:
        workers, served = _workers(store), reading.served_routes(store)
        queues = store.survey(survey.Queues(workers))
        stuck = (each for each in queues if (each.route in served) == (each.state == "declined"))
        found = [Waiting(each, code_of(each.route), _work(store, each, workers)) for each in stuck]
        found.sort(key=lambda waiting: waiting.work.total, reverse=True)
        return Page(found, len(found))

    return await host.read(read)


async def limited(client: Client, most_groups: int) -> Page[Waiting]:
    """Work that waits because its name or its group is at a limit."""
    store = (host := host_of(client)).store

    def held(queue: Queue, name: str, groups: list[str]) -> Iterator[Waiting]:
        now = to_datetime(host.env.now())
        holdups = store.holdups([(name, group, not queue.is_job) for group in groups])
        for _, option, value, group in dict.fromkeys(holdups):
            limit = Wait("limit", name, now, limit=f"{option}={value:g}", group=group)
            its = queue._replace(group=group)
            yield Waiting(its, code_of(queue.route), _work(store, its, frozenset()), limit)

    def read() -> Page[Waiting]:
        found: list[Waiting] = []
        queues, is_cut = store.survey(survey.Queues(_workers(store))), False
        for queue in dict.fromkeys(each._replace(state="new") for each in queues):
            name = Route.parse(queue.route).name
            if groups := store.survey(survey.Groups(queue, name, most_groups + 1)):
                found += held(queue, name, groups[:most_groups])
                is_cut |= len(groups) > most_groups
        found.sort(key=lambda waiting: waiting.work.total, reverse=True)
        return Page(found, len(found), is_cut)

    return await host.read(read)


async def queued_actors(client: Client, queue: Queue, window: Window) -> Page[Info]:
    store = (host := host_of(client)).store

    def read() -> Page[Info]:
        page = store.survey(survey.QueuedActors(queue, _workers(store), window))
        rows = store.actors(Filter(ids=page.rows)) if page.rows else []
        served = reading.served_routes(store)
        return Page([views.info_of(row, served) for row in rows], *page[1:])

    return await host.read(read)


def _activities(store: Store, question: survey.Question[Page[Job]]) -> Page[Activity]:
    page, workers = store.survey(question), _workers(store)

    def activity(job: Job) -> Activity:
        if is_orphan := job.owner is not None and job.owner not in workers:
            job.owner = None
        return Activity(job.actor_id, job.address.op, views.pending_of(job), is_orphan)

    return page.map(activity)


async def queued_activities(client: Client, queue: Queue, window: Window) -> Page[Activity]:
    store = (host := host_of(client)).store
    return await host.read(
        lambda: _activities(store, survey.QueuedJobs(queue, _workers(store), window))
    )


async def activities(
    client: Client, window: Window, *, of: str | None = None, retrying: str | None = None
) -> Page[Activity]:
    """All that are pending, those of the actor `of`, or those that are `retrying` on a route."""
    store = (host := host_of(client)).store

    def read() -> Page[Activity]:
        uid = None if of is None else reading.find(store, of).uid
        return _activities(store, survey.Jobs(window, uid, retrying))

    return await host.read(read)


async def retrying(client: Client) -> Page[Retrying]:
    store = (host := host_of(client)).store

    def read() -> Page[Retrying]:
        routes = store.survey(survey.RetryingRoutes())
        pages = (_activities(store, survey.Jobs(Window(0, 1), None, route)) for route in routes)
        found = [each for each in map(Retrying, routes, pages) if each.activities.rows]
        found.sort(key=lambda each: each.activities.total, reverse=True)
        return Page(found, len(found))

    return await host.read(read)


async def holders(client: Client, *, dead: bool) -> Page[Holder]:
    host = host_of(client)
    return await host.read(partial(host.store.survey, survey.Holders(dead)))


async def faults(client: Client, status: Status) -> Page[Fault]:
    """The latest stalls, or failures, grouped. The group with the latest of all comes first."""
    host = host_of(client)

    def read() -> Page[Fault]:
        page = host.store.survey(survey.Troubles(status))
        groups: dict[tuple[str, str], list[Failure]] = {}
        for id, name, updated, payload in page.rows:
            try:
                error = read_error(payload)
            except PayloadError as unreadable:
                error = ErrorInfo("PayloadError", str(unreadable), "")
            failure = Failure(id, to_datetime(updated), error)
            groups.setdefault((name, _type_of(error)), []).append(failure)
        found = [Fault(status, *key, each, page.is_cut) for key, each in groups.items()]
        return Page(found, len(found), page.is_cut)

    return await host.read(read)


def _type_of(error: ErrorInfo) -> str:
    """All failures of an activity, or of another actor, have one type, so their causes decide."""
    kind, message, where = error.type, error.message, ""
    if passed_on := _PASSED_ON.match(text := f"{kind}: {message}"):
        (kind, _, message), where = text[passed_on.end() :].partition(": "), " via another actor"
    match kind, message.split(": ", 2):
        case "ActivityFailed", [activity, cause, *_]:
            return f"{cause} from {activity}{where}"
    return kind + where


def now(client: Client) -> int:
    """In microseconds, by the clock that `older_than` goes by."""
    return host_of(client).env.now()


async def known_names(client: Client) -> set[str]:
    """Of the running workers' code, and of the oldest and newest actors."""
    store = (host := host_of(client)).store

    def read() -> set[str]:
        served = {Route.parse(route).name for route in reading.served_routes(store)}
        return {*served, *store.survey(survey.Names())}

    return await host.read(read)
