"""The only writes that remove what an actor has recorded."""

import json
from collections.abc import Generator
from itertools import takewhile
from typing import Final, TypeAlias

from perdure.journal.generics import T
from perdure.journal.rows import LIVE
from perdure.journal.writes import (
    NOT_FOUND,
    RUNNING,
    Delete,
    DeleteMany,
    Expire,
    Outcome,
    Prune,
    PruneMany,
)
from perdure.plugins.sql import changes, large, schema, session
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.rules import streams
from perdure.plugins.sql.rules.registry import actor_by_id, actor_by_uid, rule
from perdure.plugins.sql.transaction import Transaction

# It yields between sending a query and reading its answer, so that others can send theirs.
_Asking: TypeAlias = Generator[None, None, T]

_CHILDREN: Final = """
    SELECT v.uid, t.uid, status FROM [uid] JOIN @actors AS t ON <<t.parent_uid = v.uid>> {lock}"""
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
    return delete_many(tx, DeleteMany([root.uid], write.dry_run)) or RUNNING


@rule(DeleteMany, lambda needs, write: needs.actors.extend(write.uids))
def delete_many(tx: Transaction, write: DeleteMany) -> list[int]:
    tx.save()
    roots = [a.uid for a in map(tx.actor, write.uids) if a is not None and a.status not in LIVE]
    parents, live = _descendants(tx, roots)
    kept: set[int] = set()
    for uid in live:
        while uid not in kept:
            kept.add(uid)
            uid = parents.get(uid, uid)
    uids = dict.fromkeys(uid for uid in roots if uid not in kept)
    for uid, parent in parents.items():
        if parent in uids:
            uids[uid] = None
    if uids and not write.dry_run:
        _erase(tx, [*zip(uids)])
    return [*uids]


def _descendants(tx: Transaction, roots: list[int]) -> tuple[dict[int, int], list[int]]:
    """The parent of each, a generation at a time, and those at which it stopped, as they live."""
    parents, live, generation, known = dict[int, int](), [], roots, set(roots)
    while generation:
        children, generation = tx.db.query(_CHILDREN, rows=[*zip(generation)]), []
        for parent, uid, status in children:
            parents[uid] = parent
            if status in LIVE:
                live.append(uid)
            elif uid not in known:
                generation.append(uid)
    return parents, live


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
    return prune_many(tx, PruneMany([write]))[0]


@rule(PruneMany, lambda needs, write: needs.actors.extend(each.uid for each in write.prunes))
def prune_many(tx: Transaction, write: PruneMany) -> list[int]:
    counts = [0] * len(write.prunes)
    unfinished = {index: _prune(tx, each) for index, each in enumerate(write.prunes)}
    while unfinished:
        for index, steps in [*unfinished.items()]:
            try:
                next(steps)
            except StopIteration as end:
                counts[index] = end.value
                del unfinished[index]
    return counts


def _prune(tx: Transaction, write: Prune) -> _Asking[int]:
    actor = tx.actor(write.uid)
    if actor is None or not (actor.base or actor.holds & schema.HOLDS_ITEMS):
        return 0
    tx.flush()
    kept, removed = 1, 0
    if actor.incarnation > 1:
        kept, removed = yield from _prune_incarnations(tx, actor, write)
    if kept == actor.incarnation and removed < write.limit:
        removed += yield from _prune_before_base(tx, actor, write, write.limit - removed)
    if actor.large and removed and not write.dry_run:
        large.drop_unused(tx.db, actor)
    if actor.holds & schema.HOLDS_ITEMS and actor.status in LIVE and removed < write.limit:
        removed += streams.prune(tx, actor, write, write.limit - removed)
    return removed


def _prune_incarnations(tx: Transaction, actor: Actor, write: Prune) -> _Asking[tuple[int, int]]:
    """Returns the oldest incarnation that is left, and the number of chunks removed."""
    chunks = yield from _ask(tx, _CHUNKS, actor.uid, 0, write.limit + 1)
    chunks += yield from _ask(tx, _CHUNKS, actor.uid, chunks[-1][0], 1)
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


def _prune_before_base(tx: Transaction, actor: Actor, write: Prune, limit: int) -> _Asking[int]:
    """The chunk with the arguments is spared, so it alone may lie before `actor.oldest`."""
    place, arguments = (actor.uid, actor.incarnation), actor.base - actor.arguments_back
    chunks = yield from _ask(tx, _BEFORE_BASE, *place, actor.base, limit + 1)
    old = [turn for turn, _ in takewhile(lambda chunk: chunk[1] < write.before, chunks)]
    old = old[: limit + (arguments in old)]
    if old and not write.dry_run:
        tx.db.execute(_REMOVE_UP_TO, *place, old[-1], arguments)
        actor.oldest = max(actor.oldest, old[-1] + 1)
    return len(old) - (arguments in old)


def _ask(tx: Transaction, sql: str, *params: int) -> _Asking[list[session.Row]]:
    answer = tx.db.query(sql, *params)
    yield
    return [*answer]
