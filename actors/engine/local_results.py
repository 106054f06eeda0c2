"""Results of the jobs that a worker ran for an actor that it also owns."""

from perdure.journal.writes import Finish


class LocalResults:
    """A result is offered, and then either goes into a turn or is queued to be stored.

    A result in a turn goes straight to the actor, which saves a commit. A stored one takes a place
    in the mailbox like any other input. The caller of a `take_` method must commit what it gets.
    """

    __slots__ = ("offered", "in_turn", "queued")

    def __init__(self) -> None:
        self.offered: list[Finish] = []
        self.in_turn: list[Finish] = []
        self.queued: list[Finish] = []

    def roll_back(self, kept: int) -> None:
        """Queue all but the turn's first `kept` results, whose events have been discarded."""
        self.queued[:0], self.in_turn[kept:] = self.in_turn[kept:], ()

    def take_in_turn(self) -> tuple[Finish, ...]:
        taken = tuple(self.in_turn)
        self.in_turn.clear()
        return taken

    def take_queued(self) -> list[Finish]:
        taken, self.queued = self.queued, []
        return taken

    def take_all(self) -> list[Finish]:
        taken = self.in_turn + self.queued + self.offered
        del self.offered[:], self.in_turn[:], self.queued[:]
        return taken
