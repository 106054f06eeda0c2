"""What an activity's code can learn about its own attempt."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from perdure.journal.errors import UsageError
from perdure.plugins.hookspecs import Attempt


@dataclass(slots=True)
class ActivityContext(Attempt):
    """What `current_activity()` gives."""

    client: Any = None  # A `Client`, or in a plain `def` a `SyncClient`.
    deps: Any = None
    cancelled: bool = False  # A thread cannot be stopped, so a long one should poll this.
    _now: Callable[[], int] = int


CURRENT: ContextVar[ActivityContext] = ContextVar("perdure_activity")


def current_activity() -> ActivityContext:
    try:
        return CURRENT.get()
    except LookupError:
        raise UsageError("current_activity() works only inside a running activity") from None


def store_time() -> int:
    """In an activity: the time by the store's clock."""
    return current_activity()._now()
