"""Finding the idempotency keys under which no activity can ever run again."""

from collections.abc import Mapping
from functools import partial

from perdure.client.client import Client, host_of
from perdure.engine.recording import latest_run, read_chunks
from perdure.journal.details import Opening, opening_of
from perdure.journal.errors import CorruptJournal
from perdure.journal.rows import ActorRow, Filter
from perdure.journal.store import Store


async def retired_keys(client: Client, keys: Mapping[str, str]) -> list[str]:
    """Of these idempotency keys, each with its actor's id, those that are of no further use.

    That is so once the actor has been deleted, has continued as new, or has passed a checkpoint.
    Its ending is not enough, as a retry or a rewind can reopen it.
    """
    host = host_of(client)
    return await host.read(partial(_retired, host.store, keys)) if keys else []


def _retired(store: Store, keys: Mapping[str, str]) -> list[str]:
    rows = store.actors(Filter(ids=sorted({*keys.values()}), limit=len(keys)))
    openings = {row.id: _opening(store, row) for row in rows}
    return [key for key, id in keys.items() if id not in openings or _precedes(key, openings[id])]


def _opening(store: Store, row: ActorRow) -> Opening | None:
    """What replay begins with. None if that cannot be read, or has just been pruned."""
    chunks = store.journal(row.uid, row.incarnation, row.base, row.base)
    try:
        return opening_of(latest_run(read_chunks(chunks, row.base, row.base))[0])
    except CorruptJournal:
        return None


def _precedes(key: str, opening: Opening | None) -> bool:
    """A key begins with its incarnation's seed and its operation's number."""
    if opening is None:
        return False
    seed, _, rest = key.partition("-")
    op = rest.partition("-")[0]
    return seed != opening["seed"] or (op.isdigit() and int(op) <= opening.get("ops", 0))
