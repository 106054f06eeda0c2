"""Results of the jobs that a worker ran for an actor that it also owns."""

from perdure.journal.writes import Finish


class LocalResults:
    """A result is offered, and then either goes into a turn or is queued to be stored.

    In a turn it is given straight to the actor, which saves a commit. Stored, it takes a position
    in the mailbox like any other input. Whoever takes results from here must see them committed.
    """

    __slots__ = ("offered", "in_turn", "queued")

    def __init__(self) -> None:
        self.offered: list[Finish] = []
        self.in_turn: list[Finish] = []
        self.queued: list[Finish] = []

    def roll_back(self, kept: int) -> None:
        """The turn's events have been cut back to when it had so many results."""
        self.queued[:0], self.in_turn[kept:] = self.in_turn[kept:], ()

    def take_in_turn(self) -> list[Finish]:
        taken, self.in_turn = self.in_turn, []
        return taken

    def take_queued(self) -> list[Finish]:
        taken, self.queued = self.queued, []
        return taken

    def take_all(self) -> list[Finish]:
        taken = self.in_turn + self.queued + self.offered
        self.offered, self.in_turn, self.queued = [], [], []
        return taken
