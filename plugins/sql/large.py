"""Large values, each compressed and kept once for an actor however many of its rows carry it.

Such a row's body is a mark, a listing of the values' ids, and the rest of what was written.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Final

import zstandard
from blake3 import blake3

from perdure.journal import large
from perdure.journal.codec import SEALED
from perdure.journal.rows import Chunk, Job
from perdure.mailbox.envelope import Envelope
from perdure.plugins.sql import schema
from perdure.plugins.sql.records import Actor
from perdure.plugins.sql.session import Delete, Insert, Row, Session

# The marks. The second is for what came framed, and goes back framed.
_REFERS: Final = b"\0\0refers"
_PLAIN: Final = _REFERS + b" "
_FRAMED: Final = _REFERS + b"!"

_CARRIERS: Final = (schema.MAIL, schema.DEAD, schema.JOBS)  # `large_uses` lists the journal's.

ADD_VALUE: Final = Insert(schema.LARGE_VALUES)
_ADD_USE: Final = Insert(schema.LARGE_USES)
_DROP_VALUE: Final = Delete(schema.LARGE_VALUES, ("uid =", "id ="))
_NAMED: Final = "FROM [uid, id] JOIN @large_values AS t ON <<t.uid = v.uid AND t.id = v.id>>"
_UNJOURNALED: Final = """
    SELECT id FROM @large_values WHERE uid = ? EXCEPT SELECT id FROM @large_uses WHERE uid = ?"""
# A prune may have spared one chunk from before the oldest, for its arguments.
_DROP_PRUNED: Final = """
    DELETE FROM @large_uses WHERE uid = ? AND turn < ? AND turn <> (
        SELECT turn FROM @journal WHERE uid = ? ORDER BY incarnation, turn LIMIT 1)"""
_REFERRING: Final = f"""
    SELECT t.body FROM [uid, value] JOIN @{{}} AS t ON <<t.uid = v.uid>>
    WHERE substr(t.body, 1, {len(_REFERS)}) = v.value"""
_COPY: Final = f"""
    INSERT INTO @large_values (uid, id, body) SELECT ?, t.id, t.body {_NAMED}
    WHERE true ON CONFLICT DO NOTHING"""


class NewValues:
    """The large values that one commit has taken out of its rows, and has yet to store."""

    def __init__(self) -> None:
        self._values: dict[Row, bytes] = {}  # By uid and id.
        self._uses: list[Row] = []

    def take_from(self, actor: Actor, body: bytes, turn: int | None = None) -> bytes:
        """What to store in place of `body`. `turn` is its number, if it is a chunk."""
        if body.startswith(large.FRAMED):
            mark, (rest, named) = _FRAMED, large.unframe(body)
            values = [(_id(actor, name.encode()), value) for name, value in named]
        elif body.startswith(SEALED):
            return body
        else:
            mark, (rest, values) = _PLAIN, self._split(actor, body)
        if not values:
            return body
        actor.large = 1
        for id, value in values:
            self._values[actor.uid, id] = value
            if turn is not None:
                self._uses.append((actor.uid, turn, id))
        return mark + large.listing(values) + rest

    def _split(self, actor: Actor, body: bytes) -> tuple[bytes, list[large.Named]]:
        """A value that both an event and its job carry is copied and hashed only once."""
        latest = islice(reversed(self._values.items()), 8)
        known = [(id, value) for (uid, id), value in latest if uid == actor.uid]
        rest, values = large.split(body, [value for _, value in known])
        return rest, [
            next((each for each in known if each[1] is value), None) or (_id(actor, value), value)
            for value in values
        ]

    def store(self, db: Session) -> None:
        values = self._values
        for key in db.query(f"SELECT t.uid, t.id {_NAMED}", rows=[*values]):
            del values[key]
        if values:
            compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
            db.change(ADD_VALUE, [(*key, compress(value)) for key, value in values.items()])
        if self._uses:
            db.change(_ADD_USE, self._uses)


def _id(actor: Actor, content: bytes) -> str:
    """Equal values of different actors get unrelated ids."""
    return blake3(b"%d %d " % (actor.uid, actor.created)).update(content).hexdigest(16)


# Reading


def _listed(body: bytes) -> tuple[list[tuple[str, int]], int]:
    return large.read_listing(body, len(_PLAIN)) if body.startswith(_REFERS) else ([], 0)


def size_of(body: bytes) -> int:
    """How long a stored body is once it has been filled in."""
    return len(body) + (sum(size for _, size in _listed(body)[0]) if body[:1] == SEALED else 0)


def apart(body: bytes) -> tuple[bytes, list[int]]:
    """A stored body less its listing, and the length of each value that it refers to."""
    listed, start = _listed(body)
    return body[start:], [size for _, size in listed]


def _read(db: Session, keys: Sequence[Row]) -> dict[Row, bytes]:
    """The values of these uids and ids, but for any that are missing or damaged."""
    values: dict[Row, bytes] = {}
    for uid, id, body in db.query(f"SELECT t.uid, t.id, t.body {_NAMED}", rows=keys):
        with suppress(zstandard.ZstdError):
            values[uid, id] = zstandard.decompress(body)
    return values


def fill_in(db: Session, rows: Iterable[tuple[int, Chunk | Job | Envelope]]) -> None:
    """Give each row, which comes with its actor's uid, the values that it refers to."""
    referring = [(uid, row, *_listed(row.body)) for uid, row in rows if row.body[:1] == SEALED]
    wanted = {(uid, id) for uid, _, listed, _ in referring for id, _ in listed}
    if not wanted:
        return
    values = _read(db, sorted(wanted))
    for uid, row, listed, start in referring:
        if not listed or any((uid, id) not in values for id, _ in listed):
            continue  # With a value missing it stays unreadable, and `check` reports it.
        rest, named = row.body[start:], [(id, values[uid, id]) for id, _ in listed]
        if isinstance(row, Chunk):
            row.body, row.values = rest, tuple(value for _, value in named)
        elif row.body.startswith(_FRAMED):
            row.body = large.frame(rest, named)
        else:
            row.body = large.join(rest, [value for _, value in named])


def filled(db: Session, uid: int, rows: Iterable[Row]) -> list[Envelope]:
    envelopes = [Envelope(*row) for row in rows]
    fill_in(db, ((uid, envelope) for envelope in envelopes))
    return envelopes


# Upkeep. The commit's pending rows must have been stored.


def _ids_in(db: Session, uid: int, tables: Sequence[schema.Table]) -> set[str]:
    answers = [db.query(_REFERRING.format(t.name), rows=[(uid, _REFERS)]) for t in tables]
    return {id for rows in answers for (body,) in rows for id, _ in _listed(body)[0]}


def copy_for_redrive(db: Session, source: Actor, target: Actor) -> None:
    if ids := _ids_in(db, source.uid, [schema.DEAD]):
        target.large = 1
        db.execute(_COPY, target.uid, rows=[(source.uid, id) for id in sorted(ids)])


def drop_unused(db: Session, actor: Actor) -> None:
    db.execute(_DROP_PRUNED, actor.uid, actor.oldest, actor.uid)
    unused = {id for (id,) in db.query(_UNJOURNALED, actor.uid, actor.uid)}
    if unused and (unused := unused - _ids_in(db, actor.uid, _CARRIERS)):
        db.change(_DROP_VALUE, [(actor.uid, id) for id in sorted(unused)])


def missing(db: Session, uid: int) -> bool:
    """Whether a row of the actor refers to a value that is not there, or is damaged."""
    return not all(_read(db, [(uid, id)]) for id in _ids_in(db, uid, (schema.JOURNAL, *_CARRIERS)))
