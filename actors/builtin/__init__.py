"""The actors and activities that every app has. They, and entities, are ordinary actors."""

from typing import Any

from perdure.builtin.schedules import FIND_TICK, SCHEDULE
from perdure.definitions.activity import Activity
from perdure.definitions.catalog import Runnable
from perdure.journal.errors import ActorNotFound, RetryAfter, StoreError
from perdure.runtime.current import current_activity


async def kv_of(id: str) -> dict[str, Any]:
    try:
        kv: dict[str, Any] = await current_activity().client.ref(id).kv(exact=True)
    except StoreError as error:
        raise RetryAfter(1) from error
    return kv


BUILT_IN: list[Runnable] = [
    Activity(kv_of, "perdure.kv_of", raises=ActorNotFound),
    FIND_TICK,
    SCHEDULE,
]
