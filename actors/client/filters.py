"""The filters that select actors, for listing and for every call in bulk."""

from collections.abc import Iterable, Mapping
from typing import TypedDict, Unpack, get_args

from perdure.client import reading
from perdure.journal.errors import UsageError
from perdure.journal.limits import require_labels, require_whole
from perdure.journal.rows import Filter, Status
from perdure.journal.time import Duration, micros
from perdure.runtime.host import Host


class Filters(TypedDict, total=False):
    name: str | None
    version: int | None
    status: Status | Iterable[Status] | None
    prefix: str | None
    older_than: Duration | None
    labels: Mapping[str, str] | None
    parent: str | None
    contains: str | None


async def filter_of(host: Host, **given: Unpack[Filters]) -> Filter:
    if unknown := sorted(given.keys() - Filters.__optional_keys__):
        raise UsageError(
            f"{unknown[0]} is no filter. They are {', '.join(Filters.__annotations__)}"
        )
    filter, check_name = Filter(), host.limits.check_name
    if (status := given.get("status")) is not None:
        filter.statuses = (status,) if isinstance(status, str) else (*status,)
    for each in filter.statuses or ():
        if each not in get_args(Status):
            raise UsageError(f"a status is one of {', '.join(get_args(Status))}, not {each!r}")
    if (name := given.get("name")) is not None:
        check_name(name, "a name")
        filter.name = name
    if (version := given.get("version")) is not None:
        filter.version = require_whole(version, "a version", most=2**63 - 1)
    if (prefix := given.get("prefix")) not in (None, ""):
        check_name(prefix, "a prefix")
        filter.prefix = prefix
    if (contains := given.get("contains")) not in (None, ""):
        check_name(contains, "contains")
        filter.contains = contains
    if (age := given.get("older_than")) is not None:
        filter.updated_before = host.env.now() - micros(age) + 1
    if (labels := given.get("labels")) is not None:
        filter.labels = require_labels(labels, removing=False) or None
    if (parent := given.get("parent")) is not None:
        check_name(parent, "a parent's id")
        filter.parent = (await reading.row(host, parent)).uid
    return filter


def refuse_empty(given: Filters) -> None:
    """For a call that changes things, where an empty value is likely a mistake."""
    for name in ("prefix", "contains", "labels"):
        if given.get(name) in ("", {}):
            raise UsageError(f"an empty {name} would match every actor; leave {name}= out for that")


async def chosen(host: Host, verb: str, statuses: tuple[Status, ...], given: Filters) -> Filter:
    """The filter of a call in bulk, which can act only on actors of these statuses."""
    refuse_empty(given)
    if (filter := await filter_of(host, **given)) == Filter():
        raise UsageError(f"say what to {verb}, with a filter such as status={statuses[0]!r}")
    wanted = statuses if filter.statuses is None else filter.statuses
    filter.statuses = tuple(each for each in wanted if each in statuses)
    return filter
