"""An actor's KV: a base that replay starts from, under a layer of changes."""

from collections.abc import Iterable

from perdure.journal.rows import KvEntry
from perdure.plugins.sql import changes
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.schema import BASE, CHANGES
from perdure.plugins.sql.transaction import Transaction


def change(tx: Transaction, actor: Actor, entries: Iterable[KvEntry]) -> None:
    actor.kv_changes = 1
    unstored = tx.kv.setdefault(actor.uid, {})
    for key, value, updated in entries:
        unstored[key] = (actor.uid, CHANGES, key, updated, value)


def merge_into_base(tx: Transaction, actor: Actor, entries: Iterable[KvEntry] = ()) -> None:
    """Merge the layer of changes, and then `entries`, into the base."""
    uid, pending = actor.uid, tx.pending
    if actor.kv_changes:
        actor.kv_changes = 0
        pending[changes.MERGE_KV][uid] = pending[changes.MERGE_KV_DELETIONS][uid] = (uid,)
        pending[changes.CLEAR_KV_LAYER][uid] = (uid, CHANGES)
        for _, _, key, updated, value in tx.kv.pop(uid, {}).values():
            _put_base(tx, uid, key, value, updated)
    for key, value, updated in entries:
        _put_base(tx, uid, key, value, updated)


def _put_base(tx: Transaction, uid: int, key: str, value: bytes | None, updated: int) -> None:
    place = (uid, BASE, key)
    if value is None:
        tx.pending[changes.DROP_KV][place] = place
    else:
        tx.pending[changes.DROP_KV].pop(place, None)
        tx.pending[changes.PUT_KV][place] = (*place, updated, value)
