"""Which actors a worker should evict, when it has too many or they take too much memory.

The one that ran longest ago goes first. Alone, that rule would evict every actor of a rotation that
is a little too large, just before its turn. So an actor that was evicted, and returns after all the
others have run, is only a visitor: it goes first instead. If it returns sooner, it stays.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import Final

from perdure.journal.limits import MIB
from perdure.runtime.plan import Resident

MOST_BYTES: Final = 96 * MIB  # Over all actors, beyond each one's allowance.
_ALLOWANCE: Final = 8192  # An actor that holds no more than this is bounded by the count alone.
_UNWEIGHED: Final = 2048  # An actor within its allowance is weighed after so many new bytes.
_REMEMBERED: Final = 4  # Evicted actors for each place.


class Residency:
    def __init__(self, capacity: int) -> None:
        self.by_uid: OrderedDict[int, Resident] = OrderedDict()  # Least recently run first.
        self.capacity = capacity
        self.spare_bytes = MOST_BYTES
        # No actor is charged more, so one that is larger than the bound can stay beside others.
        self._largest_charge = MOST_BYTES * 3 // 8
        self._charges: OrderedDict[Resident, int] = OrderedDict()  # In the order of `by_uid`.
        self._visitors: dict[Resident, None] = {}
        self._evicted: OrderedDict[int, int] = OrderedDict()  # Each one's `last_run`, by uid.
        self._runs = 0

    def add(self, actor: Resident) -> None:
        if (last_run := self._evicted.pop(actor.uid, None)) is not None:
            full = len(self.by_uid) >= self.capacity
            oldest = next(iter(self.by_uid.values() if full else self._charges), None)
            if oldest is not None and last_run < oldest.last_run:
                self._visitors[actor] = None
        self.by_uid[actor.uid] = actor
        actor.last_run = self._runs

    def note_run(self, actor: Resident) -> None:
        self.by_uid.move_to_end(actor.uid)
        self._runs = actor.last_run = self._runs + 1
        if actor in self._charges:
            self.spare_bytes += self._charges.pop(actor)
        elif actor.unweighed + actor.mailbox.size < _UNWEIGHED:
            return
        if (charge := actor.weigh() - _ALLOWANCE) > 0:
            self._charges[actor] = charge = min(charge, self._largest_charge)
            self.spare_bytes -= charge

    def remove(self, actor: Resident) -> None:
        del self.by_uid[actor.uid]
        self._visitors.pop(actor, None)
        self.spare_bytes += self._charges.pop(actor, 0)

    def choose(self, leaving: Iterable[Resident], kept: Container[Resident]) -> list[Resident]:
        """The actors to evict: those `leaving` anyway, and enough others for the rest to fit."""
        chosen, charges = dict.fromkeys(leaving), self._charges
        for actor in self._candidates(self.by_uid.values()):
            if len(self.by_uid) - len(chosen) <= self.capacity:
                break
            if actor not in kept:
                chosen[actor] = None
        spare = self.spare_bytes + sum(charges.get(actor, 0) for actor in chosen)
        for actor in self._candidates(charges):
            if spare >= 0:
                break
            if actor in charges and actor not in kept and actor not in chosen:
                chosen[actor] = None
                spare += charges[actor]
        self._evicted.update((actor.uid, actor.last_run) for actor in chosen)
        while len(self._evicted) > _REMEMBERED * self.capacity:
            self._evicted.popitem(last=False)
        return [*chosen]

    def _candidates(self, by_age: Iterable[Resident]) -> Iterator[Resident]:
        """A visitor is not hurried out while it is the newest, or in the middle of something."""
        newest = next(reversed(self._visitors), None)
        return chain((a for a in self._visitors if a is not newest and a.is_idle()), by_age)
