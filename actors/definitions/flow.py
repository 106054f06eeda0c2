"""Checking the options of flow control."""

from perdure.journal.details import Placing
from perdure.journal.errors import UsageError
from perdure.journal.limits import MAX_NAME, require_name, require_whole
from perdure.journal.writes import Quota

_LONGEST_GROUP = MAX_NAME // 2  # It shares an index entry with a route.
_MOST_PRIORITY = 2**31 - 1


def placing(group: str | None, priority: int | None) -> Placing:
    given: Placing = {}
    if group is not None:
        if len(require_name(group, "a group").encode()) > _LONGEST_GROUP:
            raise UsageError(f"a group takes at most {_LONGEST_GROUP} bytes, unlike {group[:40]!r}")
        given["group"] = str.__str__(group)
    if priority is not None:
        if not isinstance(priority, int) or priority is True or priority is False:
            raise UsageError(f"a priority is a whole number, not {priority!r}")
        if abs(priority) > _MOST_PRIORITY:
            raise UsageError(f"a priority is at most {_MOST_PRIORITY:,} either side of 0")
        given["priority"] = int(priority)
    return given


def quota_of(
    name: str,
    concurrency: int | None,
    group_concurrency: int | None,
    rate: float | None = None,
    group_rate: float | None = None,
) -> Quota | None:
    for what, most in (("concurrency", concurrency), ("group_concurrency", group_concurrency)):
        if most is not None:
            require_whole(most, what)
    for what, each in (("rate", rate), ("group_rate", group_rate)):
        number = isinstance(each, int | float) and not isinstance(each, bool)
        if each is not None and not (number and each > 0):
            raise UsageError(f"{what} is a positive number of starts per second, not {each!r}")
    limits = concurrency, rate, group_concurrency, group_rate
    return Quota(name, *limits) if any(limits) else None
