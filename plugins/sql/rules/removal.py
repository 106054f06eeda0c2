"""The only writes that remove what an actor has recorded."""

import json
from itertools import takewhile
from typing import Final

from perdure.journal.rows import LIVE
from perdure.journal.writes import NOT_FOUND, RUNNING, Delete, Expire, Outcome, Prune
from perdure.plugins.sql import changes, large, schema, session
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import streams
from perdure.plugins.sql.rules.registry import actor_by_id, actor_by_uid, rule
from perdure.plugins.sql.transaction import Transaction

_CHILDREN: Final = """
    SELECT t.uid, status FROM [uid] JOIN @actors AS t ON <<t.parent_uid = v.uid>> {lock}"""
_PARENTS: Final = """SELECT v.uid FROM [uid]
    WHERE (SELECT 1 FROM @actors WHERE parent_uid = v.uid ORDER BY id LIMIT 1) IS NOT NULL"""
# Not jobs: the only ones left are stopped, and their owners have yet to hear so or to finish.
_ERASURES: Final = [session.Delete(t, ("uid =",)) for t in (schema.ACTORS, *schema.OF_ACTORS)]
_LABELLED: Final = """
    SELECT t.uid, labels FROM [uid] JOIN @actors AS t ON <<t.uid = v.uid>> WHERE labels <> ''"""
_RETIRE_UID: Final = """
    INSERT INTO @counters AS t (name, number) VALUES ('deleted_uid', ?)
    ON CONFLICT (name) DO UPDATE SET number = excluded.number WHERE t.number < excluded.number"""
_CHUNKS: Final = """
    SELECT incarnation, turn, time FROM @journal WHERE uid = ? AND incarnation > ?
    ORDER BY incarnation, turn LIMIT ?"""
_BEFORE_BASE: Final = """
    SELECT turn, time FROM @journal WHERE uid = ? AND incarnation = ? AND turn < ?
    ORDER BY turn LIMIT ?"""
_REMOVE_UP_TO: Final = """
    DELETE FROM @journal WHERE uid = ? AND incarnation = ? AND turn <= ? AND turn <> ?"""


@rule(Delete, actor_by_id)
def delete(tx: Transaction, write: Delete) -> list[int] | Outcome:
    root = tx.actor(write.id)
    if root is None or write.uid not in (None, root.uid):
        return NOT_FOUND
    if root.status in LIVE:
        return RUNNING
    tx.save()
    uids: list[tuple[int]] = []
    generation = [(root.uid, root.status)]
    while generation:
        if any(status in LIVE for _, status in generation):
            return RUNNING
        parents = [(uid,) for uid, _ in generation]
        uids += parents
        generation = list(tx.db.query(_CHILDREN, rows=parents))
    if not write.dry_run:
        _erase(tx, uids)
    return [uid for (uid,) in uids]


@rule(Expire, lambda needs, write: needs.actors.extend(write.uids))
def expire(tx: Transaction, write: Expire) -> int:
    tx.save()
    actors = [tx.actor(uid) for uid in dict.fromkeys(write.uids)]
    ended = [(a.uid,) for a in actors if a is not None and a.status not in LIVE and not a.dead]
    parents = set(tx.db.query(_PARENTS, rows=ended)) if ended else ()
    childless = [uid for uid in ended if uid not in parents]
    return _erase(tx, childless) if childless else 0


def _erase(tx: Transaction, uids: list[tuple[int]]) -> int:
    labelled = [(uid, json.loads(text)) for uid, text in tx.db.query(_LABELLED, rows=uids)]
    if labels := [(*label, uid) for uid, its in labelled for label in its.items()]:
        tx.db.change(changes.DROP_LABEL, labels)
    for erasure in _ERASURES:
        tx.db.change(erasure, uids)
    tx.db.execute(_RETIRE_UID, *max(uids))
    for (uid,) in uids:
        tx.drop_actor(uid)
    return len(uids)


@rule(Prune, actor_by_uid)
def prune(tx: Transaction, write: Prune) -> int:
    actor = tx.actor(write.uid)
    if actor is None or not (actor.base or actor.holds & schema.HOLDS_ITEMS):
        return 0
    tx.flush()
    kept, removed = _prune_incarnations(tx, actor, write) if actor.incarnation > 1 else (1, 0)
    if kept == actor.incarnation and removed < write.limit:
        removed += _prune_before_base(tx, actor, write, write.limit - removed)
    if actor.large and removed and not write.dry_run:
        large.drop_unused(tx.db, actor)
    if actor.holds & schema.HOLDS_ITEMS and actor.status in LIVE and removed < write.limit:
        removed += streams.prune(tx, actor, write, write.limit - removed)
    return removed


def _prune_incarnations(tx: Transaction, actor: Actor, write: Prune) -> tuple[int, int]:
    """Returns the oldest incarnation that is left, and the number of chunks removed."""
    chunks = list(tx.db.query(_CHUNKS, actor.uid, 0, write.limit + 1))
    chunks += tx.db.query(_CHUNKS, actor.uid, chunks[-1][0], 1)
    # An incarnation ends in the commit that writes its successor's first chunk.
    kept, oldest, _ = first = chunks[0]
    for incarnation, turn, time in chunks:
        if incarnation > kept:
            if time >= write.before:
                break
            kept, oldest = incarnation, turn
    if kept == first[0]:
        return kept, 0
    spared = first[1] < actor.oldest  # An earlier prune left it, for its arguments.
    removed = oldest - actor.oldest + spared
    if not write.dry_run:
        tx.db.execute("DELETE FROM @journal WHERE uid = ? AND incarnation < ?", actor.uid, kept)
        actor.oldest = oldest
    return kept, removed


def _prune_before_base(tx: Transaction, actor: Actor, write: Prune, limit: int) -> int:
    """The chunk with the arguments is spared, so it alone may lie before `actor.oldest`."""
    place, arguments = (actor.uid, actor.incarnation), actor.base - actor.arguments_back
    chunks = tx.db.query(_BEFORE_BASE, *place, actor.base, limit + 1)
    old = [turn for turn, _ in takewhile(lambda chunk: chunk[1] < write.before, list(chunks))]
    old = old[: limit + (arguments in old)]
    if old and not write.dry_run:
        tx.db.execute(_REMOVE_UP_TO, *place, old[-1], arguments)
        actor.oldest = max(actor.oldest, old[-1] + 1)
    return len(old) - (arguments in old)
