"""Noting which actors a commit changes, and which workers it leaves something to do."""

from functools import cached_property
from typing import Final

from perdure.journal.hints import ANY_WORKER, Changes, topic
from perdure.journal.notices import Answered
from perdure.plugins.sql import changes, records
from perdure.plugins.sql.transaction import Transaction

_SAVES: Final = (changes.SAVE_HOT, changes.SAVE_STAMP, changes.SAVE_ACTOR)


class HintingTransaction(Transaction):
    _changed_unloaded_rows = False

    @cached_property
    def _topics(self) -> set[int]:
        return set()

    def changed(self) -> Changes:
        """After `end`."""
        for notice in self.notices:
            if type(notice) is Answered:  # A reply may leave its actor's row as it was.
                self._topics.add(topic(notice.id))
        return self._changed_unloaded_rows or self._topics

    def flush(self) -> None:
        pending, topics = self.pending, self._topics
        for actor in self.created:
            topics.add(topic(actor.id))
        if pending:
            for statement in _SAVES:
                for uid in pending.get(statement, ()):
                    if (saved := self.found[uid]) is not None:
                        topics.add(topic(saved.id))
                        if saved.due is not None and saved.owner is not None:
                            topics.add(topic(saved.owner))
            if changes.ADD_LOST in pending:
                topics.update(topic(owner) for owner, _ in pending[changes.ADD_LOST].values())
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
