"""Choosing a live actor's next input: the earliest one that an open operation waits for."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from perdure.engine.incarnation import Incarnation
from perdure.engine.local_results import LocalResults
from perdure.engine.reads import Listener, ReadMany, TryRead
from perdure.engine.work import Timer
from perdure.journal import codec, events
from perdure.journal.details import Batch, Burial
from perdure.journal.events import Event, new_event
from perdure.mailbox.envelope import CANCEL, RESULTS
from perdure.mailbox.groups import Group
from perdure.mailbox.mailbox import Channel, Mailbox
from perdure.mailbox.waits import EARLY, LATE, first_fit

# Time, position, operation, and the group if it is one.
Candidate: TypeAlias = tuple[int, float, int, Group[Listener[Any]] | None]
_Readers: TypeAlias = Iterable[Listener[Any]]

_BATCH_BYTES = 8 << 20  # `receive_many` stops here even if its limit allows more.


class Chooser:
    __slots__ = ("mailbox", "horizon", "synced", "wake", "taking", "results", "_number", "_prefix")

    def __init__(self, mailbox: Mailbox, uid: int, incarnation: int, results: LocalResults) -> None:
        self.results = results
        self._number = incarnation
        self.mailbox = mailbox
        self.horizon = 0  # All mail from before this time is known, as of the latest turn.
        self.synced = 0  # The actor's own time, as of that turn.
        self.wake: int | None = None  # If `choose` gave None, when to try again.
        self.taking: Group[Listener[Any]] | None = None  # A group whose reads are partly answered.
        self._prefix = f"{uid}.{incarnation}."

    def choose(self, engine: Incarnation, now: int, filled: bool = False) -> Event | None:
        """The next input. None if there is none, or `mailbox.missing` must be fetched first.

        With `filled`, no open read is waiting for its batch to fill.
        """
        mailbox = self.mailbox
        if engine.paused:
            if self.taking is None and engine.cancellable and mailbox.unread(CANCEL):
                return self.take_cancel(max(now, engine.now))
            return Event(events.RESUMED, at=engine.now)
        if self.results.offered and (local := self._take_local_result(engine, now)) is not None:
            return local
        if now < engine.now:
            now = engine.now
        if self.taking is not None:
            return self._take_from_group(self.taking, now)
        self.wake = None
        if CANCEL in mailbox.channels and engine.cancellable and mailbox.unread(CANCEL):
            return self.take_cancel(now)
        if engine.has_slow_reads and not filled:
            return self._choose_beside_slow(engine, now)
        while True:
            channel = mailbox.earliest()
            if engine.deadlines or engine.finished or engine.groups:
                other = self._earliest_other(engine, channel)
                if other is not None and not mailbox.missing:
                    return self._choose_other(engine, other, now)
            if channel is None or mailbox.missing:
                return None
            if channel.name != RESULTS:
                readers = engine.waits.readers[channel.name]
                if engine.has_fresh_waits and readers:
                    return self._take(channel, _timely(readers, channel), now, unwanted=EARLY)
                return self._take(channel, readers, now)
            if (result := self._take_result(engine, channel, now)) is not None:
                return result

    def _choose_beside_slow(self, engine: Incarnation, now: int) -> Event | None:
        """Choose as if the reads that wait for their batches to fill were not open.

        Their messages stay in the mailbox meanwhile, so nothing is lost if one is cancelled.
        """
        readers, waiting, ends = engine.waits.readers, {}, []
        for name in [name for name in self.mailbox.channels if readers.get(name)]:
            if (end := self._filled_by(self.mailbox.channels[name], readers[name])) is not None:
                waiting[name] = readers.pop(name)
                ends.append(end)
        event = None if self.mailbox.missing else self.choose(engine, now, filled=True)
        readers.update(waiting)
        for name in waiting:
            self.mailbox.want(name)
        if ends:
            self.wake = min(ends) if self.wake is None else min(self.wake, *ends)
        return event

    def _filled_by(self, channel: Channel, readers: _Readers) -> int | None:
        """When the channel's next read stops waiting for more, if it still is."""
        if not channel.count:
            if channel.paged_out:
                self.mailbox.missing[channel] = None
            return None
        reader = first_fit(readers, channel.lines[-1])
        if type(reader) is not ReadMany or not reader.within or channel.count >= reader.limit:
            return None
        end = channel.envelopes[0].time + reader.within
        if end <= self.horizon or sum(len(e.body) for e in channel.envelopes) >= _BATCH_BYTES:
            return None
        if channel.paged_out:
            self.mailbox.missing[channel] = None
        return end

    def _take_local_result(self, engine: Incarnation, now: int) -> Event | None:
        """Apply a local result directly. If another input could come first, queue it instead."""
        mailbox, results = self.mailbox, self.results
        deadline = engine.deadlines and engine.next_deadline()
        contested = (
            engine.waits.readers
            or (engine.groups and engine.groups.open)
            or engine.finished
            or (engine.races and engine.working > 1)
            or (deadline and deadline[0] <= now)
            or (RESULTS in mailbox.channels and mailbox.unread(RESULTS))
            or (CANCEL in mailbox.channels and engine.cancellable)
        )
        while results.offered:
            result = results.offered.pop(0)
            _, incarnation, op = result.address
            if contested or incarnation != self._number or op not in engine.open:
                results.queued.append(result)
                continue
            results.in_turn.append(result)
            at, body = now if now > engine.now else engine.now, result.body
            return new_event((events.RESULT, op, result.outcome, at, now, mailbox.last, None, body))
        return None

    def take_cancel(self, now: int) -> Event | None:
        channel = self.mailbox.channels[CANCEL]
        if not channel.count:
            self.mailbox.missing[channel] = None
            return None
        # A cancel overtakes earlier mail, so its event has no arrival time to move the frontier.
        position, payload = channel.next, self.mailbox.take(channel)
        return Event(events.CANCEL_REQUESTED, 0, "", now, 0, position, None, payload)

    def _earliest_other(self, engine: Incarnation, channel: Channel | None) -> Candidate | None:
        """The earliest timer, finished task or group, if it comes before the channel's message."""
        deadline = engine.next_deadline()
        other: Candidate | None = deadline and (deadline[0], 0, deadline[1], None)
        for number, (time, position) in engine.finished.items():
            # The task finished after the message at `position`, and before the next.
            other = _earlier(other, (time, position and position + 0.5, number, None))
        if engine.groups and (group := engine.groups.earliest()):
            other = _earlier(other, group)
        if other is None or channel is None:
            return other
        time = channel.envelopes[0].time
        if time != other[0]:
            return other if other[0] < time else None
        if channel.name == RESULTS:
            op = self._op_of(channel)
        else:
            op = next((reader.number for reader in engine.waits.readers[channel.name]), 0)
        return other if _earlier(other, (time, channel.next, op, None)) is other else None

    def _choose_other(self, engine: Incarnation, other: Candidate, now: int) -> Event | None:
        time, _, number, group = other
        if group is not None:
            if group.not_before > max(self.horizon, self.synced):
                self.wake = 0
                return None
            return self._take_from_group(group, now)
        op = engine.open[number]
        if isinstance(op, Timer):
            if time > self.horizon:
                self.wake = time
                return None
            return Event(events.FIRED, number, "", max(now, time), time)
        # A channel has no readers here while its messages are kept for a batch that is filling.
        readers = engine.waits.readers
        if (
            isinstance(op, TryRead)
            and op.channel in readers
            and (channel := self.mailbox.unread(op.channel))
        ):
            if not channel.count:
                self.mailbox.missing[channel] = None
                return None
            return self._take(channel, readers[op.channel], now)
        if time > max(self.horizon, self.synced):
            self.wake = 0
            return None
        if isinstance(op, TryRead):
            return Event(events.EMPTY, number, op.describe()[1], now)
        return Event(events.READY, number, "", now)

    def _take_from_group(self, group: Group[Listener[Any]], now: int) -> Event | None:
        name, readers = next(iter(group.readers.items()))
        channel = self.mailbox.unread(name)
        if channel is None:
            reader = next(iter(readers))
            event: Event | None = Event(events.EMPTY, reader.number, reader.describe()[1], now)
        else:
            event = self._take(channel, readers, now, partial=True)
        last = len(group.readers) == len(readers) == 1 and event and event.op
        self.taking = None if last else group
        return event

    def _take(
        self,
        channel: Channel,
        readers: _Readers,
        now: int,
        partial: bool = False,
        unwanted: str = LATE,
    ) -> Event | None:
        envelope, position, payload = channel.envelopes[0], channel.next, channel.lines[-1]
        time = envelope.time
        if now < time:
            now = time
        if not envelope.body[0]:
            codec.require_unsealed(envelope.body)
        reader = first_fit(readers, payload)
        if reader is None:
            self.mailbox.take(channel)
            misfits = (f"it fits no open read: {reader.misfit}" for reader in readers)
            detail: Burial = {"reason": next(misfits, unwanted), "ticket": envelope.ticket}
            return Event(events.DEAD_LETTER, 0, channel.name, now, time, position, detail, payload)
        if type(reader) is ReadMany:
            return self._take_many(channel, readers, reader, now, partial)
        self.mailbox.take(channel)
        ticket = envelope.ticket or None
        kind, name = reader.answers[0], channel.name[2:]
        return new_event((kind, reader.number, name, now, time, position, ticket, payload))

    def _take_many(
        self, channel: Channel, readers: _Readers, reader: ReadMany[Any], now: int, partial: bool
    ) -> Event | None:
        mailbox = self.mailbox
        wants_more = channel.count < reader.limit and channel.paged_out and not partial
        if wants_more and sum(len(e.body) for e in channel.envelopes) < _BATCH_BYTES:
            mailbox.missing[channel] = None
            return None
        time, size = channel.envelopes[0].time, 0
        payloads: list[bytes] = []
        values: list[Any] = []
        tickets: list[str] = []
        while channel.count and len(values) < reader.limit and size < _BATCH_BYTES:
            if first_fit(readers, channel.lines[-1]) is not reader:
                break
            envelope, position = channel.envelopes[0], channel.next
            if envelope.ticket:
                tickets.append(envelope.ticket)
            values.append(reader.decoded)
            reader.fitted = None  # The next payload may be the same object, but is a new value.
            payloads.append(mailbox.take(channel))
            size += len(payloads[-1])
        reader.values = values
        detail: Batch = {"count": len(values), "tickets": tickets}
        bundle, now = codec.SEPARATOR.join(payloads), max(now, envelope.time)
        name = reader.describe()[1]
        return Event(events.MESSAGES, reader.number, name, now, time, position, detail, bundle)

    def _take_result(self, engine: Incarnation, channel: Channel, now: int) -> Event | None:
        """Take the next stored result. None if its operation is no longer open."""
        envelope, op = channel.envelopes[0], self._op_of(channel)
        payload = self.mailbox.take(channel)
        if op not in engine.open:
            return None
        time, position = envelope.time, envelope.last
        at = now if now > time else time
        return new_event((events.RESULT, op, envelope.outcome, at, time, position, None, payload))

    def _op_of(self, results: Channel) -> int:
        ticket = results.envelopes[0].ticket
        return int(ticket[len(self._prefix) :]) if ticket.startswith(self._prefix) else 0


def _timely(readers: _Readers, channel: Channel) -> _Readers:
    """Those for which the channel's next message did not come too early."""
    return [each for each in readers if not each.is_early(channel.envelopes[0].time, channel.next)]


def _earlier(one: Candidate | None, other: Candidate) -> Candidate:
    """At equal times, positions decide. A timer has none, so then the first listed wins."""
    if one is None:
        return other
    if one[0] != other[0]:
        return one if one[0] < other[0] else other
    if one[1] and other[1] and one[1] != other[1]:
        return one if one[1] < other[1] else other
    return one if one[2] < other[2] else other
