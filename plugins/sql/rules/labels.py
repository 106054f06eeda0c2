"""An actor's labels: a JSON object in its row, and a row for each in a table to search."""

from collections.abc import Mapping

import orjson

from perdure.plugins.sql import changes
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.transaction import Transaction


def of(actor: Actor) -> dict[str, str]:
    return orjson.loads(actor.labels) if actor.labels else {}


def change(tx: Transaction, actor: Actor, given: Mapping[str, str | None]) -> None:
    old = of(actor)
    new = {key: value for key, value in (old | dict(given)).items() if value is not None}
    actor.labels = orjson.dumps(new, option=orjson.OPT_SORT_KEYS).decode() if new else ""
    added, dropped = tx.pending[changes.ADD_LABEL], tx.pending[changes.DROP_LABEL]
    for key, value in old.items() - new.items():
        if added.pop(place := (key, value, actor.uid), None) is None:
            dropped[place] = place
    for key, value in sorted(new.items() - old.items()):
        added[key, value, actor.uid] = (key, value, actor.uid, actor.id)
