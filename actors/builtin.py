"""The actors and activities that every app has."""

from typing import Any

from perdure.definitions import Activity, Actor
from perdure.journal.errors import ActorNotFound, RetryAfter, StoreError
from perdure.runtime.activities import current_activity
from perdure.schedules.actor import FIND_TICK, SCHEDULE


async def kv_of(id: str) -> dict[str, Any]:
    try:
        kv: dict[str, Any] = await current_activity().client.ref(id).kv()
    except StoreError as error:
        raise RetryAfter(1) from error
    return kv


BUILT_IN: list[Actor[..., Any] | Activity[..., Any]] = [
    Activity(kv_of, "perdure.kv_of", raises=ActorNotFound),
    FIND_TICK,
    SCHEDULE,
]
