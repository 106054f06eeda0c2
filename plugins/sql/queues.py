"""Choosing which due work a poll claims. Actors and jobs are chosen alike.

Work that is due is in one index, by route and pin (a *queue*), priority, group, lane and time. A
poll hops from one group to the next in that index, so it reads nothing of a group that is at its
limit, and no more groups than it has room for. It begins after the one that was served last.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, zip_longest
from operator import itemgetter
from typing import Any, ClassVar, Final, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from perdure.journal.generics import T
from perdure.journal.time import SECOND
from perdure.journal.writes import Poll, Quota
from perdure.plugins.sql.quotas import Allowance
from perdure.plugins.sql.schema import ALONE, NEW, NOT_READY, READY, SUSPECT, WAITED
from perdure.plugins.sql.session import Row
from perdure.plugins.sql.transaction import Transaction

RETRY_LOCKED: Final = 20_000  # When to look again at due work that another commit was holding.
FOR_ENDS: Final = 1  # In place of the time until which a group waits: until some of its work ends.

_MOST_PROMOTED: Final = 1000  # Of one queue's work that time has made due, in one poll.
_MOST_ROUNDS: Final = 24  # Of reading, for one priority.
_MOST_NOTES: Final = 20_000  # In `Poll.turns`.
_SUSPECTS_READ: Final = 32
_LANES_AT_ONCE: Final = 4  # Among several lanes, each gets this part of the room at a time.
_PAGE: Final = 32  # The fewest groups that are read at once.
_SHORT: Final = 64  # A group with no more work than this can be put off as a whole.
_LONG: Final = "long"  # Marks the note on any other group that is at its limit.
_MOST_PUT_OFF: Final = 256  # Groups of one queue, in one poll.
_MOST_PASSED: Final = 2000  # Likewise.
_LONGEST_PUT_OFF: Final = 300 * SECOND  # A deploy may raise the rate meanwhile.


class Work(Protocol):
    lane: int | None
    due: int | None
    size: int
    crashes: int
    group_name: str


W = TypeVar("W", bound=Work)


class Statements:
    def __init__(self, table: str, columns: str, order: str) -> None:
        def first(column: str, where: str, direction: str = "") -> str:
            order = f"{column} {direction}"
            return f"(SELECT {column} FROM @{table} WHERE {where} ORDER BY {order} LIMIT 1)"

        queue = "route = v.route AND pin = v.pin"
        level = f"route = c.route AND pin = c.pin AND priority = c.priority AND {READY}"
        lower = level.replace("priority =", "priority <")
        group = f"{level} AND group_name = c.group_name"
        select = f"SELECT {columns} FROM @{table} AS t WHERE route = ? AND pin = ?"
        self.table = table
        # Empty queues are left out, as sqlite3 gives up the GIL for each row that it returns.
        self.heads = f"""SELECT * FROM (
                SELECT v.route, v.pin, {first("priority", f"{queue} AND {READY}", "DESC")} AS top,
                    {first("due", f"{queue} AND {NOT_READY}")} AS later,
                    {first("due", f"{queue} AND {SUSPECT}")} AS suspect
                FROM [route, pin]
            ) AS heads WHERE coalesce(top, later, suspect) IS NOT NULL"""
        self.promote = f"""UPDATE @{table} SET lane = {WAITED} WHERE rowid IN <<
            SELECT rowid FROM @{table} WHERE route = ? AND pin = ? AND {NOT_READY} AND due <= ?
            ORDER BY due LIMIT {_MOST_PROMOTED} {{skip}}>>"""
        self.groups = f"""
            WITH RECURSIVE c (route, pin, priority, group_name, number) AS (
                SELECT route, pin, priority,
                    {first("group_name", f"{level} AND group_name >= c.group_name")}, number
                FROM (SELECT * FROM [route, pin, priority, group_name, number]) AS c
                UNION ALL
                SELECT route, pin, priority,
                    {first("group_name", f"{level} AND group_name > c.group_name")}, number - 1
                FROM c WHERE group_name IS NOT NULL AND number > 1
            )
            SELECT group_name, {first("lane", group)}, {first("lane", f"{group} AND lane > 0")},
                {first("lane", group, "DESC")}, {first("group_name", level, "DESC")},
                {first("priority", lower, "DESC")}
            FROM c ORDER BY number DESC"""
        self.ready = f"""{select} AND priority = ? AND group_name = ? AND lane > ? AND lane <= ?
            AND {READY} ORDER BY lane, {order} LIMIT ? {{skip}}"""
        self.suspects = f"""{select} AND {SUSPECT} AND due <= ?
            ORDER BY crashes DESC, {order} LIMIT {_SUSPECTS_READ} {{skip}}"""


@dataclass(slots=True, eq=False)
class Queue:
    route: str
    pin: str
    priority: int | None  # The highest of its work that is ready.
    later: int | None  # When the first of the rest is due.
    suspect: int | None  # When its first suspect is due.
    allowance: Allowance | None = None


class _Round(NamedTuple):
    """What is left of a round of groups or lanes. Its end is fixed, so it always comes."""

    after: Any
    until: Any
    is_last: bool = False  # Of groups: a search that began in an earlier poll ends with it.


class _Group(NamedTuple):
    name: str
    lowest: int  # Of its lanes.
    first: int | None  # Of its lanes other than ALONE.
    last: int
    until: str  # The end of the round in which it was found.


@dataclass(slots=True, eq=False)
class _Lanes:
    """Of one group, the lane ALONE or all the others. These two take turns."""

    queue: Queue
    priority: int
    group: _Group
    whole: _Round
    round: _Round
    dry: bool = False


# Work, with where it is from and the end of the round in which it was found.
_Offer: TypeAlias = tuple[_Lanes, W, int]


@dataclass(eq=False)
class Claimer(ABC, Generic[W]):
    """One poll's claims of one kind of work."""

    tx: Transaction
    poll: Poll
    sql: Statements
    queues: Sequence[tuple[str, str]]  # The route and pin of each.
    room: int
    bytes: int
    patience: int = 0
    times: list[int] = field(default_factory=list)  # At which more may be claimed.
    has_backlog: bool = True  # Until a search shows that no due work is left.
    _heads: Iterable[Row] = ()
    _changed: bool = False  # Since `_heads` was read.
    _allowances: dict[str, Allowance] = field(default_factory=dict)
    _held_back: set[tuple[str, str]] = field(default_factory=set)  # Queues, by a limit or patience.

    # So many groups that wait for some of their work to end are passed, rather than hidden.
    most_full: ClassVar[int]

    @abstractmethod
    def _quota(self, queue: Queue) -> Quota | None: ...

    @abstractmethod
    def _read(self, rows: Iterable[Row]) -> Sequence[W]: ...

    @abstractmethod
    def _take(self, chosen: list[tuple[Queue, W]]) -> Iterable[tuple[Queue, W]]:
        """Claim the work. Returns any that belongs to another worker."""

    @abstractmethod
    def _put_off(self, allowance: Allowance, groups: list[tuple[Sequence[W], int]]) -> None:
        """Hide all the work of these groups, each of which waits until that time."""

    @property
    def is_full(self) -> bool:
        return self.room <= 0 or self.bytes <= 0

    def look(self) -> None:
        """Ask for the head of each queue, without waiting for the answer."""
        self._heads = self.tx.db.query(self.sql.heads, rows=self.queues) if self.queues else ()
        self._changed = False

    def _queues(self) -> list[Queue]:
        if self._changed:
            self.tx.save()
            self.look()
        return [Queue(*row) for row in self._heads]

    def _limited(self, queues: list[Queue]) -> list[Queue]:
        quotas = [(quota, queue) for queue in queues if (quota := self._quota(queue))]
        for quota, queue in sorted(quotas, key=lambda pair: pair[0].name):
            if quota.name not in self._allowances:
                self._allowances[quota.name] = Allowance(self.tx, self.sql.table, quota)
            queue.allowance = self._allowances[quota.name]
        return queues

    def claim_suspect(self) -> bool:
        cutoff, found = self.tx.now - self.patience, []
        due = [q for q in self._queues() if q.suspect is not None and q.suspect <= cutoff]
        for queue in self._limited(due):
            suspects = self._read(
                self.tx.db.query(self.sql.suspects, queue.route, queue.pin, cutoff)
            )
            if queue.allowance is not None:
                queue.allowance.load(work.group_name for work in suspects)
            found += [(queue, work) for work in suspects]
        for queue, work in sorted(found, key=lambda pair: (-pair[1].crashes, pair[1].due)):
            if self._has_room(queue, work.group_name):
                self._spend(queue, work, 1)
                if not self._settle([(queue, work)]):
                    return True
        return False

    def claim(self) -> None:
        tx = self.tx
        for queue in self._queues():
            if queue.later is not None and queue.later <= tx.now:
                tx.db.execute(self.sql.promote, queue.route, queue.pin, tx.now)
                self._changed = True
        queues = self._limited([queue for queue in self._queues() if queue.priority is not None])
        while not self.is_full and (queues := [q for q in queues if q.priority is not None]):
            top = max(queue.priority or 0 for queue in queues)
            self._share([self._open_groups(q, top) for q in queues if q.priority == top])

    def finish(self, ordinary: bool, suspects: bool, has_suspect: bool) -> None:
        """Work out `times` and `has_backlog`, for the kinds of work that the poll had room for."""
        now, waiting = self.tx.now, False
        for allowance in self._allowances.values():
            allowance.save()
        for queue in self._queues():
            held_back = (queue.route, queue.pin) in self._held_back
            due = [queue.later] if ordinary else []
            due += [queue.suspect] if suspects and not held_back else []
            times = [time + self.patience for time in due if time is not None]
            if ordinary and queue.priority is not None:
                waiting = True
                times += [] if held_back else [now]
            waiting |= ordinary and queue.later is not None and queue.later <= now
            soon = now if self.is_full or has_suspect else now + RETRY_LOCKED
            self.times += (time if time > now else soon for time in times)
        if ordinary:
            self.has_backlog = self.is_full and waiting

    # Limits

    def _has_room(self, queue: Queue, group: str | None) -> bool:
        if queue.allowance is None or queue.allowance.room(group):
            return True
        self._hold_back(queue, queue.allowance.next_time(group))
        return False

    def _hold_back(self, queue: Queue, until: int | None) -> None:
        self._held_back.add((queue.route, queue.pin))
        self.times += [] if until is None else [until]

    def _spend(self, queue: Queue, work: W, claims: int) -> None:
        self.room -= claims
        self.bytes -= claims * work.size
        if queue.allowance is not None:
            queue.allowance.spend(work.group_name, claims)

    def _settle(self, chosen: list[tuple[Queue, W]]) -> int:
        """Returns how many could not be claimed after all."""
        self._changed, refused = True, [*self._take(chosen)]
        for queue, work in refused:
            self._spend(queue, work, -1)
        return len(refused)

    # Finding the groups whose turn it is

    def _open_groups(self, queue: Queue, priority: int) -> list[list[_Lanes]]:
        """As many groups as may be served. The queue moves on to its next priority."""
        groups: list[list[_Lanes]] = []
        queue.priority, allowance, passed = None, queue.allowance, []
        for_ends = FOR_ENDS if queue.pin in ("", NEW) else None  # HELD takes the place of the pin.
        wanted = min(self.room, allowance.room()) if allowance else self.room
        for group in self._groups(queue, priority) if self._has_room(queue, None) else ():
            if self._has_room(queue, group.name):
                groups.append(self._lanes_of(queue, priority, group))
                if len(groups) == wanted:
                    break
            elif allowance and (time := allowance.next_time(group.name) or for_ends):
                if self.poll.turns.get((queue.route, queue.pin, group.name, _LONG)) != time:
                    passed.append((group, time))
                if len(passed) == _MOST_PUT_OFF:
                    self._leave_to_next_poll(queue)
                    break
        if len(passed) <= self.most_full:
            passed = [(group, time) for group, time in passed if time != FOR_ENDS]
        if allowance and len(passed) > _PAGE:
            self._put_off(allowance, [*self._short_groups(queue, priority, passed)])
            self._changed = True
        return groups

    def _short_groups(
        self, queue: Queue, priority: int, ends: list[tuple[_Group, int]]
    ) -> Iterator[tuple[Sequence[W], int]]:
        """The work to hide while its groups are at their limits, or every poll would pass them.

        A long queue would take too long to hide, so it is only noted, and not read again.
        """
        level, query = (queue.route, queue.pin, priority), self.tx.db.query
        asked = [query(self.sql.ready, *level, g.name, -1, g.last, _SHORT + 1) for g, _ in ends]
        for (group, time), rows in zip(ends, asked, strict=True):
            if len(work := self._read(rows)) <= _SHORT:
                yield work, min(time, self.tx.now + _LONGEST_PUT_OFF)
            else:
                self.poll.turns[queue.route, queue.pin, group.name, _LONG] = time

    def _groups(self, queue: Queue, priority: int) -> Iterator[_Group]:
        """Each group once: the rest of the current round, and then a new round.

        If very many are passed, the next polls go on from there, to the end of that new round.
        """
        level, size = (queue.route, queue.pin, priority), max(min(self.room, 1000), _PAGE)
        turns, seen = self.poll.turns, set[str]()
        current = turns.get(level)
        spans = (
            [] if current is None else [(current.after + "\x01", current.until, current.is_last)]
        )
        if current is not None and current.is_last:
            del turns[level]
            self.times.append(self.tx.now + SECOND)  # A group that was passed may be free by now.
        else:
            spans.append(("", None, True))
        for start, until, is_last in spans:
            while True:
                rows = [*self.tx.db.query(self.sql.groups, rows=[(*level, start, size)])]
                *_, newest, queue.priority = rows[0]
                until = newest if until is None else until
                found = (_Group._make((*row[:4], until)) for row in rows if row[0] is not None)
                page = [group for group in found if group.name <= until]
                if queue.allowance is not None:
                    queue.allowance.load(group.name for group in page)
                yield from [group for group in page if group.name not in seen]
                seen.update(group.name for group in page)
                if len(page) < size:
                    break
                if len(seen) >= _MOST_PASSED:
                    turns[level] = _Round(page[-1].name, until, is_last)
                    return self._leave_to_next_poll(queue)
                start, size = page[-1].name + "\x01", min(2 * size, 1000)

    def _leave_to_next_poll(self, queue: Queue) -> None:
        queue.priority = None  # No lower priority may go first.
        self.times.append(self.tx.now)

    def _lanes_of(self, queue: Queue, priority: int, group: _Group) -> list[_Lanes]:
        alone, others = _Round(-1, ALONE), _Round(ALONE, group.last)
        found = [_Lanes(queue, priority, group, alone, alone)] if group.lowest == ALONE else []
        if group.first is not None:
            round, went_last = self.poll.turns.get((queue.route, queue.pin, group.name), (None, 0))
            found.insert(went_last, _Lanes(queue, priority, group, others, round or others))
        return found

    # Sharing the room among them

    def _share(self, queues: list[list[list[_Lanes]]]) -> None:
        most_of_one = max(_LANES_AT_ONCE, self.room // _LANES_AT_ONCE)
        for _ in range(_MOST_ROUNDS):
            queues = _filled([_filled([self._open(each) for each in groups]) for groups in queues])
            if self.is_full or not queues:
                return
            if self._changed:
                self.tx.save()
            share = _part(self.room, queues)
            offers = _filled([self._offers(groups, share, most_of_one) for groups in queues])
            chosen = self._choose(_interleave(sorted(offers, key=self._seniority)))
            if chosen and self._settle(chosen):  # Its place is free for work that was passed over.
                for lanes, _, _ in chain.from_iterable(offers):
                    lanes.dry = False
        self.times.append(self.tx.now)

    def _choose(self, offers: list[_Offer[W]]) -> list[tuple[Queue, W]]:
        chosen = []
        for lanes, run in groupby(offers, itemgetter(0)):
            queue, last = lanes.queue, None
            for _, work, until in run:
                if self.room <= 0 or self.bytes <= 0:
                    break
                if self.patience and (time := (work.due or 0) + self.patience) > self.tx.now:
                    self._hold_back(queue, time)
                    lanes.dry = True
                elif queue.allowance is None or self._has_room(queue, lanes.group.name):
                    self._spend(queue, work, 1)
                    chosen.append((queue, work))
                    last = work.lane or ALONE, until
            if last is not None:
                self._note_turn(lanes, *last)
        return chosen

    def _open(self, group: list[_Lanes]) -> list[_Lanes]:
        return [
            each for each in group if not each.dry and self._has_room(each.queue, each.group[0])
        ]

    def _offers(self, groups: list[list[_Lanes]], share: int, most_of_one: int) -> list[_Offer[W]]:
        """About `share` of one queue's work, in the order of its turns."""
        sizes = [(group, _part(_part(share, groups), group)) for group in groups[:share]]
        asked = [[(each, *self._ask(each, size)) for each in group] for group, size in sizes]
        return _interleave(
            [_interleave([self._offer(*each, most_of_one) for each in group]) for group in asked]
        )

    def _ask(self, lanes: _Lanes, size: int) -> tuple[int, Iterable[Row]]:
        queue, group = lanes.queue, lanes.group.name
        size = min(size, queue.allowance.room(group)) if queue.allowance else size
        span = queue.route, queue.pin, lanes.priority, group, *lanes.round[:2], size
        return size, self.tx.db.query(self.sql.ready, *span)

    def _offer(self, lanes: _Lanes, size: int, rows: Iterable[Row], most: int) -> list[_Offer[W]]:
        found = offered = self._read(rows)
        if not found and lanes.round != lanes.whole:
            lanes.round = lanes.whole
            return self._offer(lanes, *self._ask(lanes, size), most)
        if lanes.whole.until != ALONE and lanes.group.first != lanes.group.last:
            offered = [w for i, w in enumerate(found) if i < most or found[i - most].lane != w.lane]
        lanes.dry = len(offered) == len(found) < size and lanes.round == lanes.whole
        return [(lanes, work, lanes.round.until) for work in offered]

    def _seniority(self, offers: list[_Offer[W]]) -> tuple[int, int]:
        lanes, work, _ = offers[0]
        return self.poll.turns.get((lanes.queue.route, lanes.queue.pin), 0), work.due or 0

    def _note_turn(self, lanes: _Lanes, lane: int, until: int) -> None:
        turns, queue, group = self.poll.turns, (lanes.queue.route, lanes.queue.pin), lanes.group
        if len(turns) > _MOST_NOTES:
            turns.clear()
        turns[queue] = turns[None] = turns.get(None, 0) + 1
        if group.name < group.until:
            turns[*queue, lanes.priority] = _Round(group.name, group.until)
        else:
            turns.pop((*queue, lanes.priority), None)
        if lane != ALONE:
            rest = _Round(lane, until) if lane < until else None
            lanes.round, turns[*queue, group.name] = rest or lanes.whole, (rest, 1)
        elif group.first is not None:
            turns[*queue, group.name] = turns.get((*queue, group.name), (None, 0))[0], 0


def _part(whole: int, among: Sequence[object]) -> int:
    return -(-whole // len(among))


def _filled(lists: list[list[T]]) -> list[list[T]]:
    return [each for each in lists if each]


def _interleave(lists: list[list[T]]) -> list[T]:
    if len(lists) == 1:
        return lists[0]
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]
