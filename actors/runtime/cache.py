"""The actors that this worker owns and keeps in memory, and their share of each commit."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Final

from perdure.engine.activation import Activation
from perdure.engine.incarnation import EngineConfig
from perdure.journal import writes
from perdure.journal.notices import Claimed, Delivered, News, Receipt
from perdure.journal.time import SECOND
from perdure.journal.writes import End, Fetch, Finish, Release, Turn, Write
from perdure.mailbox.mailbox import Channel
from perdure.plugins.hookspecs import CommittedTurn
from perdure.runtime.backend import Isolation
from perdure.runtime.environment import Alarm, Environment
from perdure.runtime.lease import Lease

log = logging.getLogger("perdure")

_ROUND: Final = 6000  # Microseconds of stepping before a commit gives the host's loop a turn.
_SLICE: Final = 500  # The least that an actor gets of a round.
_HOLD: Final = 20_000
_MANY: Final = 200
_BUFFERS: Final = 32 << 20  # Bytes of unread mail to keep in memory, over all actors.


class Resident(Activation):
    __slots__ = ("alarm", "took")

    alarm: Alarm | None
    took: int  # Its latest step.


class ActorCache:
    def __init__(
        self,
        rules: EngineConfig,
        env: Environment,
        lease: Lease,
        capacity: int,
        wake: Callable[[], None],
    ) -> None:
        self.by_uid: OrderedDict[int, Resident] = OrderedDict()  # Least recently run first.
        self.ids: set[str] = set()
        self.ready: OrderedDict[Resident, None] = OrderedDict()
        # Claimed, and yet to get anywhere. Evicting these could keep every actor from progress.
        self.newly_claimed: dict[Resident, int] = {}  # With their crashes.
        self.active: dict[Resident, None] = {}  # Those that have run since the last beat.
        self.held: dict[Resident, int] = {}  # With a turn that can wait, and since when.
        self.surplus: list[Resident] = []  # To be left to other workers.
        self.has_large_write = False  # A turn in flight makes the store move many rows.
        self.capacity = capacity
        self.current: Resident | None = None
        self.turns: list[tuple[Resident, Turn, int]] = []  # In flight, with their index.
        self._fetches: list[tuple[Resident, Channel, int | None, int]] = []
        self._rules = rules
        self._env = env
        self._lease = lease
        self._wake = wake

    # Before a commit

    def step(self, out: list[Write], crowded: bool) -> None:
        """Run ready actors in rotation until the round's time is up.

        While commits are `crowded` with sends, turns that nothing waits for are held back a little,
        so that an actor's messages share one. They are still in its stored mailbox.
        """
        clock, ready, lease = self._env.now, self.ready, self._lease
        now = clock()
        end, share = now + _ROUND, max(_SLICE, _ROUND // (len(ready) or 1))
        stepped = []
        try:
            with Isolation():
                while ready and now <= end:
                    self.current = actor = ready.popitem(last=False)[0]
                    lease.step = (now, actor.uid)
                    actor.step(clock, now + share)
                    began, now = now, clock()
                    actor.took = now - began
                    stepped.append(actor)
        finally:
            with lease.stepping:
                lease.step = None
        held = self.held
        for actor in stepped:
            if crowded and actor.can_wait(now) and actor not in self.newly_claimed:
                held.setdefault(actor, now)
                self.by_uid.move_to_end(actor.uid)
            else:
                held.pop(actor, None)
                self._collect(actor, now, out)
        if held:
            self._release_held(now - _HOLD if crowded else now, now, out)

    def _release_held(self, overdue: int, now: int, out: list[Write]) -> None:
        held = self.held
        for actor in [actor for actor, since in held.items() if not overdue < since <= now]:
            del held[actor]
            actor.busy |= actor in self.ready  # Its turn must not say that it has seen to its mail.
            self._collect(actor, now, out)

    def _collect(self, actor: Resident, now: int, out: list[Write]) -> None:
        if actor.results_to_store:
            out += actor.results_to_store
            actor.results_to_store = []
        crashes = self.newly_claimed.get(actor)
        turn = actor.turn(now, force=bool(crashes))
        if turn is not None:
            self.turns.append((actor, turn, len(out)))
            out.append(turn)
            if turn.settled is not None and len(actor.kv.by_key) > _MANY:
                self.has_large_write = True
            if type(turn.ending) is End:
                self.has_large_write |= actor.unread - turn.read + len(turn.effects) > _MANY
                return self.drop(actor, out)
            if turn.stamp is not None and not turn.stamp[1]:  # It is for newer code.
                return self.evict(actor, out)
        missing = actor.mailbox.missing
        if crashes is not None and (not turn.probing if turn else not (actor.busy or missing)):
            del self.newly_claimed[actor]
        if missing:
            self._fetch(actor, out)
        self.by_uid.move_to_end(actor.uid)
        self.active[actor] = None
        if turn is None:
            self._schedule(actor, now)

    def _fetch(self, actor: Resident, out: list[Write]) -> None:
        mailbox = actor.mailbox
        ahead = mailbox.read_ahead(self._room())
        room = max(self._room() // (len(mailbox.missing) + len(ahead)), 1)
        for channel in (*mailbox.missing, *ahead):
            needed = channel in mailbox.missing
            self._fetches.append((actor, channel, channel.known if needed else None, len(out)))
            span = channel.loaded, channel.known, min(room, channel.page)
            out.append(Fetch(actor.uid, channel.name, *span, needed))
        mailbox.missing.clear()
        actor.busy = True

    def _room(self) -> int:
        return max(8192, min(1 << 20, _BUFFERS // (len(self.by_uid) or 1)))

    def shed(self, out: list[Write]) -> None:
        """Evict what does not fit, and what other workers should have."""
        victims = [actor for actor in self.surplus if self.by_uid.get(actor.uid) is actor]
        self.surplus = []
        for actor in self.by_uid.values():
            if len(self.by_uid) - len(victims) <= self.capacity:
                break
            if actor not in self.newly_claimed:
                victims.append(actor)
        for actor in dict.fromkeys(victims):
            if self.held.pop(actor, None) is not None and actor not in self.ready:
                self._collect(actor, self._env.now(), out)
            # Unless told that it has seen its mail, the store would hand it out again at once.
            idle = actor.dirty and actor not in self.ready and not actor.busy
            if idle and (turn := actor.turn(self._env.now(), force=True)) is not None:
                out.append(turn)
            self.evict(actor, out)

    def evict(self, actor: Resident, out: list[Write]) -> None:
        self.drop(actor, out)
        out.append(Release(actor.uid))

    def drop(self, actor: Resident, out: list[Write]) -> None:
        """Forget it. Results that it was still to be given go to its mailbox instead."""
        if self.by_uid.get(actor.uid) is not actor:
            return
        del self.by_uid[actor.uid]
        self.ids.discard(actor.id)
        self.ready.pop(actor, None)
        self.newly_claimed.pop(actor, None)
        self.active.pop(actor, None)
        self.held.pop(actor, None)
        self._env.cancel(actor.alarm)
        out += actor.results_to_store + actor.results
        actor.results_to_store, actor.results = [], []
        if actor.engine is not None and actor.engine.fibers:
            with Isolation():
                actor.close()

    def drop_all(self, out: list[Write]) -> None:
        """Forget every actor, and any turn that is not known to be committed."""
        for actor in [*(actor for actor, _, _ in self.turns), *self.by_uid.values()]:
            out += actor.applied
            actor.applied = []
            self.drop(actor, out)
        self.turns, self._fetches = [], []

    # After a commit

    def fill(self, receipt: Receipt) -> None:
        for actor, channel, until, index in self._fetches:
            if (page := receipt.outcomes[index]) != writes.FENCED:
                # An empty page that was not needed says only that the mail is too large.
                actor.mailbox.fill(channel, channel.loaded if until is None else until, page)
        self._fetches = []

    def admit(self, claimed: Claimed) -> Resident:
        actor = self.by_uid[claimed.actor.uid] = Resident(claimed, self._rules)
        actor.alarm = None
        self.ids.add(actor.id)
        self.newly_claimed[actor] = claimed.actor.crashes
        self.ready[actor] = None
        return actor

    def deliver(self, notice: Delivered) -> None:
        if (actor := self.by_uid.get(notice.uid)) is not None:
            actor.deliver(notice.envelope, self._room())
            self.ready[actor] = None

    def announce(self, news: News) -> None:
        if (actor := self.by_uid.get(news.uid)) is not None:
            actor.unread, actor.dirty = news.unread, True
            actor.mailbox.announce(news.last, news.channels)
            self.ready[actor] = None

    def hand(self, result: Finish) -> bool:
        """Give a job's result straight to its actor, if that is here."""
        if (actor := self.by_uid.get(result.address.uid)) is None:
            return False
        actor.results.append(result)
        self.ready[actor] = None
        return True

    def settle(
        self, receipt: Receipt, out: list[Write], observed: list[CommittedTurn] | None, asked: int
    ) -> None:
        now = self._env.now()
        for actor, turn, index in self.turns:
            if receipt.outcomes[index] != writes.OK:
                out += actor.applied
                self.drop(actor, out)
                if actor.uid not in self.by_uid:
                    out.append(Release(actor.uid))  # In case the store still counts it as ours.
                continue
            if actor.fault is not None:
                fault, extra = actor.fault, {"actor_id": actor.id}
                log.error("actor %r stalled: %s", actor.id, fault, exc_info=fault, extra=extra)
            if observed is not None and (turn.chunk or turn.ending):
                observed.append(_observation(actor, turn, (now - asked) / SECOND))
            actor.committed(turn, receipt.now)
            if self.by_uid.get(actor.uid) is actor:
                self._schedule(actor, now)
        self.turns, self.has_large_write = [], False

    def _schedule(self, actor: Resident, now: int) -> None:
        wake = actor.chooser.wake
        if actor.busy or (wake is not None and wake <= now):
            self.ready[actor] = None
        elif wake is not None:
            # An alarm that rings too soon costs one idle step, which is less than moving it.
            alarm = actor.alarm
            if alarm is None or alarm[2] is None or wake < alarm[0]:
                self._env.cancel(alarm)
                actor.alarm = self._env.at(wake, partial(self._ring, actor))

    def _ring(self, actor: Resident) -> None:
        self.ready[actor] = None
        self._wake()


def _observation(actor: Resident, turn: Turn, commit_seconds: float) -> CommittedTurn:
    return CommittedTurn(
        actor.id,
        actor.name,
        actor.incarnation,
        turn.ending.status if isinstance(turn.ending, End) else "running",
        list(actor.events),
        actor.unread - turn.read,
        actor.effects.trace if actor.effects else "",
        actor.took / SECOND,
        commit_seconds,
    )
