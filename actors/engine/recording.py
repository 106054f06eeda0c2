"""A journal being replayed: its inputs in order, and the commands and decisions to expect."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, itemgetter
from typing import Any

from perdure.journal import codec, errors, events, large, writes
from perdure.journal.details import target_of
from perdure.journal.events import Event, unpack
from perdure.journal.rows import Chunk
from perdure.journal.wording import TO_ACTORS, describe

# Code may add or drop these without breaking replay, so they are looked up rather than matched.
_DECISIONS = frozenset(
    {
        events.PATCHED,
        events.SUGGESTED,
        events.REFUSED,
        events.STATUS,
        events.EMIT,
        events.CLOSE_STREAM,
        events.LABEL,
        events.SKIPPED,
        events.ABANDONED,
    }
)
_turn_of = attrgetter("turn")
_kind_of = itemgetter(0)
_REFUSALS = {
    cls.__name__: cls
    for cls in (
        *(errors.LimitError, errors.PayloadError, errors.UsageError, errors.SendRefused),
        *(errors.MailboxFull, errors.ActorNotFound, errors.ActorEnded, errors.ActorExists),
    )
}


class Recording:
    __slots__ = ("events", "cursor", "refusals", "_all", "_first", "_marks", "_turns")

    def __init__(self, turns: Iterable[list[Event]], first: int) -> None:
        """`turns` begin after the opening event; `first` is their position in the incarnation.

        They are taken one at a time, so a long journal is never all in memory as events.
        """
        self.events: list[Event] = []
        self.cursor = 0
        self.refusals: dict[int, Event] = {}
        self._all: list[Event] = []
        self._first = first
        self._marks: dict[tuple[str, str], tuple[int, int]] = {}
        self._turns = iter(turns)

    def advance(self) -> bool:
        """Move on to the next turn, if there is one."""
        if (turn := next(self._turns, None)) is None:
            return False
        self._first += len(self._all)
        self._all, self.events, self.cursor = turn, turn, 0
        if not _DECISIONS.isdisjoint(map(_kind_of, turn)):
            self._set_decisions_aside()
        return True

    def _set_decisions_aside(self) -> None:
        self.events = []
        for event in self._all:
            if event.kind not in _DECISIONS:
                self.events.append(event)
            elif event.kind == events.REFUSED:
                self.refusals[event.op] = event
            else:
                self._marks.setdefault((event.kind, event.name), (self._first, len(self.events)))

    def decided(self, kind: str, name: str) -> bool:
        """Whether the live run had recorded this decision by the point that replay has reached."""
        mark = self._marks.get((kind, name))
        return mark is not None and mark <= (self._first, self.cursor)

    def is_at(self, kind: str) -> bool:
        """Whether the next event of this turn is of this kind."""
        return self.cursor < len(self.events) and self.events[self.cursor].kind == kind

    def repeat_refusal(self, check: int) -> None:
        refusal = self.refusals[check]
        raise _REFUSALS[refusal.name](refusal.detail)

    def expect(self, command: Event, agree: Callable[[bytes, Event], bool]) -> None:
        """Move past the next event, which must be this command. `agree` judges other payloads."""
        if self.cursor == len(self.events):
            self.advance()
        recorded = self.events[self.cursor] if self.cursor < len(self.events) else None
        self.cursor += 1
        if recorded != command and (recorded is None or not _equivalent(recorded, command, agree)):
            raise errors.JournalMismatch(f"the code gives {describe(command)}")

    def explain(self, problem: str, where: str) -> errors.JournalMismatch:
        """The full account of a mismatch at the event just passed."""
        if self.cursor > len(self.events):
            index, recorded = len(self._all), "nothing more"
        else:
            event = self.events[self.cursor - 1]
            index = next(i for i, other in enumerate(self._all) if other is event)
            recorded = describe(event)
        return errors.JournalMismatch(
            f"at event {self._first + index} the journal has {recorded}, but {problem}{where}. "
            "Restore the old code, guard the change with ctx.patched(...), or give it a new "
            "version. If the code is unchanged, it depends on something outside its journal: use "
            "ctx.now(), ctx.random and ctx.uuid(), and put the rest in an activity"
        )


def read_chunks(chunks: list[Chunk], first: int, last: int) -> list[Event]:
    return [event for turn in read_turns([*chunks], first, last) for event in turn]


def read_turns(chunks: list[Chunk], first: int, last: int) -> Iterator[list[Event]]:
    """The events of each chunk from `first` to `last`, which must all be there.

    It empties `chunks` as it goes, so that replay frees a journal.
    """
    if [*map(_turn_of, chunks)] != [*range(first, last + 1)]:
        raise errors.CorruptJournal(f"the journal lacks some of its rows {first} to {last}")
    chunks.reverse()
    while chunks:
        chunk = chunks.pop()
        try:
            body = codec.require_unsealed(chunk.body)
            if chunk.values:
                body = large.join(body, [*map(codec.require_unsealed, chunk.values)])
            turn = unpack(body)
        except errors.CorruptJournal as error:
            problem = f"row {chunk.turn} of the journal is unreadable: {error}"
            raise errors.CorruptJournal(problem) from None
        yield turn


def latest_run(journal: list[Event]) -> tuple[Event, list[Event]]:
    """The event at which replay begins, and those after it."""
    for index in reversed(range(len(journal))):
        if journal[index].kind in (events.CREATED, events.CHECKPOINT):
            return journal[index], journal[index + 1 :]
    raise errors.CorruptJournal("the journal has no opening event")


def arguments_in(journal: list[Event], earlier: Chunk | None) -> bytes:
    """Those of the latest opening that has any. `earlier` is the chunk to look in next."""
    for event in journal[::-1]:
        if event.payload and event.kind in (events.CREATED, events.CHECKPOINT):
            return event.payload
    if earlier is None:
        raise errors.CorruptJournal("the journal lacks the row that has the actor's arguments")
    return arguments_in(read_chunks([earlier], earlier.turn, earlier.turn), None)


def _equivalent(recorded: Event, command: Event, agree: Callable[[bytes, Event], bool]) -> bool:
    if recorded[:3] != command[:3] or _identity(recorded) != _identity(command):
        return False
    # Ignore an error's payload, because its traceback changes with every edit of the code.
    # Ignore saved state too, because its class may gain a field while a method waits.
    if (
        command.kind in (events.FAILED, events.REJECTED, events.SAVED)
        or command.name == writes.ERROR
    ):
        return True
    return codec.same(recorded.payload, command.payload) or agree(recorded.payload, command)


def _identity(event: Event) -> Any:
    """The part of a command's detail that says what it does, rather than how."""
    if event.kind in (events.TIMER, events.WON):
        return event.detail
    if event.kind in TO_ACTORS or event.kind == events.RELEASED:
        return target_of(event)["id"], target_of(event).get("key")
    return None
