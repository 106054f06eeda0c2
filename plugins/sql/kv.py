"""An actor's KV: a base that replay starts from, under a layer of changes."""

from collections.abc import Iterable

from perdure.journal.rows import KvEntry
from perdure.plugins.sql import changes
from perdure.plugins.sql.ledger import Ledger
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.schema import BASE, CHANGES


def change(ledger: Ledger, actor: Actor, entries: Iterable[KvEntry]) -> None:
    actor.kv_changes = 1
    unstored = ledger.kv.setdefault(actor.uid, {})
    for key, value, updated in entries:
        unstored[key] = (actor.uid, CHANGES, key, updated, value)


def settle(ledger: Ledger, actor: Actor, entries: Iterable[KvEntry] = ()) -> None:
    """Merge the layer of changes, and then `entries`, into the base."""
    uid, pending = actor.uid, ledger.pending
    if actor.kv_changes:
        actor.kv_changes = 0
        pending[changes.MERGE_KV][uid] = pending[changes.MERGE_KV_DELETIONS][uid] = (uid,)
        pending[changes.CLEAR_KV_LAYER][uid] = (uid, CHANGES)
        for _, _, key, updated, value in ledger.kv.pop(uid, {}).values():
            _put_base(ledger, uid, key, value, updated)
    for key, value, updated in entries:
        _put_base(ledger, uid, key, value, updated)


def _put_base(ledger: Ledger, uid: int, key: str, value: bytes | None, updated: int) -> None:
    place = (uid, BASE, key)
    if value is None:
        ledger.pending[changes.DROP_KV][place] = place
    else:
        ledger.pending[changes.DROP_KV].pop(place, None)
        ledger.pending[changes.PUT_KV][place] = (*place, updated, value)
