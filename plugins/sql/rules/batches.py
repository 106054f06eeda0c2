"""Numbered batches of spawns and sends."""

from typing import Final

import orjson

from perdure.journal.batches import Batch, LatestBatch
from perdure.journal.writes import OK, Answer, Outcome, Refusal, Send, Spawn
from perdure.plugins.sql.rules import clients
from perdure.plugins.sql.rules.registry import NEEDS, Needs, rule
from perdure.plugins.sql.transaction import Transaction

_ADD: Final = """
    INSERT INTO @sources (name, number, key, body) SELECT * FROM [name, number, key, body]
    WHERE true ON CONFLICT"""
_ADD_IF_NEW: Final = f"{_ADD} DO NOTHING"
_REPLACE: Final = f"""{_ADD} (name)
    DO UPDATE SET number = excluded.number, key = excluded.key, body = excluded.body"""
_LATEST: Final = "SELECT number, key, body FROM @sources WHERE name = ? {lock}"


def _needs(needs: Needs, batch: Batch) -> None:
    for write in batch.writes:
        if not isinstance(write, Refusal):
            NEEDS[type(write)](needs, write)


@rule(Batch, _needs)
def batch(tx: Transaction, write: Batch) -> LatestBatch:
    while not (latest := [*tx.db.query(_LATEST, write.source)]):
        tx.db.execute(_ADD_IF_NEW, rows=[(write.source, 0, "", _pack([]))])  # A row to lock.
    [(number, digest, body)] = latest
    if write.number <= number:
        return LatestBatch(number, digest, _unpack(body))
    answers = [_apply(tx, each) for each in write.writes]
    unusual = [(index, answer) for index, answer in enumerate(answers) if answer is not OK]
    tx.db.execute(_REPLACE, rows=[(write.source, write.number, write.digest, _pack(unusual))])
    return LatestBatch(write.number, write.digest, unusual)


def _apply(tx: Transaction, write: Send | Spawn | Refusal) -> Answer:
    if isinstance(write, Spawn):
        return clients.spawn(tx, write)
    return clients.send(tx, write) if isinstance(write, Send) else write


def _pack(answers: list[tuple[int, Answer]]) -> bytes:
    return orjson.dumps(
        [(i, "", a.reason.hex()) if isinstance(a, Refusal) else (i, a, "") for i, a in answers]
    )


def _unpack(body: bytes) -> list[tuple[int, Answer]]:
    return [
        (index, Outcome(outcome) if outcome else Refusal(bytes.fromhex(reason)))
        for index, outcome, reason in orjson.loads(body)
    ]
