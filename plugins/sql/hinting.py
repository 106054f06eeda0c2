"""Noting which actors a commit changes, and which workers it leaves something to do."""

from typing import Any, Final

from perdure.journal.hints import ANY_WORKER, Changes, topic, topics_of
from perdure.plugins.sql import changes, records
from perdure.plugins.sql.transaction import Transaction

_SAVES: Final = {changes.SAVE_HOT, changes.SAVE_STAMP, changes.SAVE_COMMON, changes.SAVE_ACTOR}


class HintingTransaction(Transaction):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._topics: set[int] = set()
        self._stored: list[records.Actor | None] = []  # None for one that has since been deleted.
        self._changed_unloaded_rows = False

    def changed(self) -> Changes:
        """After `end`."""
        stored, topics = self._stored, self._topics
        topics.update(topics_of([actor.id for actor in stored if actor]))
        if owners := {a.owner for a in stored if a and a.due is not None and a.owner}:
            topics.update(topics_of(owners))
        return self._changed_unloaded_rows or topics

    def flush(self) -> None:
        self._stored += self.created
        for statement, rows in self.pending.items():
            if statement in _SAVES:
                self._stored += map(self.found.get, rows)
            elif statement is changes.PUT_REQUEST:  # A reply may leave its actor's row as it was.
                self._stored += [self.found.get(uid) for uid, _ in rows]
            elif statement is changes.ADD_LOST:
                self._topics.update(topic(owner) for owner, _ in rows.values())
        super().flush()

    def note_due(self, time: int) -> None:
        self._topics.add(ANY_WORKER)
        super().note_due(time)

    def save_job(self, job: records.JobState) -> None:
        if job.due is not None:
            self._topics.add(ANY_WORKER if job.owner is None else topic(job.owner))
        super().save_job(job)

    def drop_actor(self, uid: int) -> None:
        if (actor := self.found.get(uid)) is not None:
            self._topics.add(topic(actor.id))
        super().drop_actor(uid)

    def clear_rows(self) -> None:
        self._changed_unloaded_rows = True
        super().clear_rows()
