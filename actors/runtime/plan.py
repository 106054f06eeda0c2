"""A worker's share of one commit."""

from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

from perdure.definitions.definition import Definition
from perdure.engine.activation import LOADING, REPLAYING, Activation
from perdure.engine.incarnation import EngineConfig, Incarnation
from perdure.engine.kv import Entries
from perdure.journal.notices import Claimed
from perdure.journal.writes import Fetch, Finish, Poll, Reschedule, Turn, WorkerWrite
from perdure.mailbox.mailbox import Channel, Mailbox
from perdure.runtime.environment import Alarm
from perdure.runtime.footprint import footprint
from perdure.runtime.lease import Heartbeat

_MEASURED_FROM: Final = 4096  # Bytes of journal. The values of less are not worth measuring.
_MEASURED_EVERY: Final = 256 << 10  # Bytes of journal, once an actor has read so many.
_MOST_EXPANSION: Final = 20  # Anything beyond is taken to be shared, such as a global table.
_PER_KEY: Final = 200  # What a KV entry takes besides its value.
_NOT_VALUES: Final = (Incarnation, Entries, Mailbox, Channel, Definition)


class Resident(Activation):
    """An activation that a worker keeps in memory."""

    __slots__ = (
        "alarm", "step_time", "first_run", "last_run", "claimed_bytes", "unweighed",
        "_read", "_changed", "_measure_at", "_expansion",
    )  # fmt: skip

    step_time: int  # How long its latest step took.
    first_run: int  # When, on this worker.
    last_run: int  # On a count of the runs of all actors.

    def __init__(self, claimed: Claimed, config: EngineConfig) -> None:
        Activation.__init__(self, claimed, config)
        self.alarm: Alarm | None = None
        size = 0
        values: dict[int, int] = {}  # The sizes of those that chunks share, by identity.
        for chunk in (claimed.arguments, *claimed.chunks) if claimed.arguments else claimed.chunks:
            size += len(chunk.body)
            if chunk.values:
                values.update((id(value), len(value)) for value in chunk.values)
        if values:
            size += sum(values.values())
        for entry in claimed.kv:
            size += len(entry.value or b"") + _PER_KEY
        self.claimed_bytes = size  # Of journal and KV. 0 once the journal has been replayed.
        self.unweighed = size  # Those, and the bytes of its turns, since it was last weighed.
        # Its journal's size when last weighed, and the sum of the changes in that size.
        self._read = self._changed = self._measure_at = 0
        self._expansion = 1.0  # Bytes of live values for each byte of journal.

    def weigh(self) -> int:
        """About how many bytes the actor holds.

        An actor may keep all that it reads, or none of it. So its values are measured, ever more
        seldom, as its journal since the last checkpoint changes in size, and scaled in between.
        """
        if self.claimed_bytes:
            if self.phase is LOADING or self.phase is REPLAYING:
                return self.claimed_bytes
            self.claimed_bytes = 0
        self.unweighed = 0
        arguments, kv, engine = len(self.opening.payload), self.kv, self.engine
        read = arguments + self.buffer.size - self.size_before
        weight = arguments + kv.size + _PER_KEY * len(kv.by_key) + self.mailbox.size
        if read < _MEASURED_FROM:
            return weight
        self._read, self._changed = read, self._changed + abs(read - self._read)
        if engine is not None and self._changed >= self._measure_at:
            held = footprint((fiber.coroutine for fiber in engine.fibers), _NOT_VALUES)
            self._expansion = min(held / read, _MOST_EXPANSION)
            self._measure_at = self._changed + max(read // 4, min(self._changed, _MEASURED_EVERY))
        return weight + int(read * self._expansion)

    def discard(self, engine: Incarnation) -> None:
        """Unwind the actor, and free what is large: the engine waits for a garbage collection."""
        engine.close()
        engine.opening, engine.recording = engine.opening._replace(payload=b""), None
        self.kv.by_key.clear()
        self.mailbox.channels.clear()

    def is_idle(self) -> bool:
        """Whether it waits only for messages and timers."""
        return not (self.busy or self.dirty or (self.engine is not None and self.engine.working))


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
