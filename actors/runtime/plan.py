"""A worker's share of one commit."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from perdure.engine.activation import Activation
from perdure.journal.writes import Fetch, Finish, Poll, Reschedule, Turn, WorkerWrite
from perdure.mailbox.mailbox import Channel
from perdure.runtime.environment import Alarm
from perdure.runtime.lease import Heartbeat


class Resident(Activation):
    """An activation that a worker keeps in memory."""

    __slots__ = ("alarm", "step_time")

    alarm: Alarm | None
    step_time: int  # How long its latest step took.


# With the results of local jobs that it holds. If the turn fails, they are stored by themselves.
PlannedTurn: TypeAlias = tuple[Resident, Turn, tuple[Finish, ...]]


@dataclass(slots=True)
class Plan:
    writes: list[WorkerWrite[Any]] = field(default_factory=list)
    turns: list[PlannedTurn] = field(default_factory=list)
    fetches: list[tuple[Resident, Channel, Fetch]] = field(default_factory=list)
    poll: Poll | None = None  # It follows all other writes, the clients' too.
    has_large_write: bool = False  # A turn makes the store move many rows.
    earlier_beats: list[Heartbeat] = field(default_factory=list)  # Made just before the commit.

    def job_endings(self) -> list[WorkerWrite[Any]]:
        """The outcomes of jobs, which replay could not make again if this plan were lost."""
        endings = [write for write in self.writes if isinstance(write, Finish | Reschedule)]
        return [*endings, *(result for *_, results in self.turns for result in results)]
