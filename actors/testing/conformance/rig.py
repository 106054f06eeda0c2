"""A store on virtual time, with a client and two workers that each have it open."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Final, TypeAlias, TypeVar

from perdure.journal import writes as w
from perdure.journal.notices import Receipt
from perdure.journal.rows import ActorRow, Address, Filter, Job
from perdure.journal.store import Admit, Store, StoreOptions
from perdure.journal.time import SECOND
from perdure.mailbox.envelope import RESULTS, Envelope

N = TypeVar("N")
Opener: TypeAlias = Callable[[str, StoreOptions], Store]

LEASE: Final = 10 * SECOND
INBOX: Final = "q:inbox"


def message(id: str, *bodies: bytes, channel: str = INBOX, **more: Any) -> w.Send:
    """Each body is one envelope, with a message to a line."""
    parts = [(body.count(b"\n") + 1, body) for body in bodies or [b"hello"]]
    return w.Send(id, channel, parts, **more)


class Party:
    """A worker, or with no id a client."""

    def __init__(self, store: Store, id: str | None) -> None:
        self.store = store
        self.id = id
        self.receipt = Receipt(0, [], [], None)

    def commit(self, *writes: w.Write[Any]) -> list[Any]:
        self.receipt = self.store.commit(self.id, writes)
        assert len(self.receipt.outcomes) == len(writes)
        return self.receipt.outcomes

    def do(self, write: w.Write[Any]) -> Any:
        return self.commit(write)[0]

    def claiming(self, *writes: w.Write[Any], jobs: int = 100) -> list[Any]:
        """Commit with room for the actors, and for so many of the jobs, that the writes create."""
        room = w.Poll(
            frozenset(["actor", "parent"]), {"job": None}, 0, jobs, False, 0, False, 10_000, jobs
        )
        return self.commit(*writes, room)[:-1] if self.id else self.commit(*writes)

    def heard(self, kind: type[N]) -> list[N]:
        """The last commit's notices of one kind."""
        return [notice for notice in self.receipt.notices if isinstance(notice, kind)]

    def row(self, id: str) -> ActorRow:
        [row] = self.store.actors(Filter(ids=[id]))
        return row

    def spawn(self, id: str, name: str = "actor", **more: Any) -> int:
        """A worker claims what it spawns."""
        assert self.claiming(w.Spawn(id, name, b"start", **more)) == [w.OK]
        return self.row(id).uid

    def turn_of(self, id: str, *effects: w.Effect, **fields: Any) -> w.Turn:
        """The actor's next turn, having seen all its mail."""
        row = self.row(id)
        defaults = {"after": row.turn, "seen": row.last, "wake": None, "chunk": b"events"}
        return w.Turn(row.uid, effects=list(effects), **{**defaults, **fields})

    def turn(self, id: str, *effects: w.Effect, claim: int = 0, **fields: Any) -> None:
        """The worker claims the children that the turn calls, and so many of its jobs."""
        turn = self.turn_of(id, *effects, **fields)
        claims = claim or any(isinstance(each, w.Launch) and each.child for each in effects)
        assert (self.claiming(turn, jobs=claim) if claims else self.commit(turn)) == [w.OK]

    def end(self, id: str, status: Any = "completed", result: bytes = b"result") -> None:
        self.turn(id, ending=w.End(status, result))

    def poll(self, **fields: Any) -> Any:
        """Returns when more is due."""
        plain = w.Poll(frozenset(["actor"]), {"job": None}, 100, 100, False)
        self.due = self.do(replace(plain, **fields)).due
        return self.due

    def claim_jobs(self, **fields: Any) -> list[Job]:
        self.poll(actors=0, **fields)
        return self.heard(Job)

    def join(self) -> None:
        assert self.do(w.Join(["actor", "job"], LEASE)) == w.OK

    def beat(self) -> Any:
        return self.do(w.Beat(LEASE, 0))


class Rig:
    def __init__(self, opener: Opener) -> None:
        self.now = 1_700_000_000 * SECOND
        self.admit: Admit = lambda actor, envelope: None
        self._opener = opener
        self._stores = ExitStack()
        self.store = self.open()
        self.client = Party(self.store, None)

    def open(self, name: str = "main", **options: Any) -> Store:
        defaults: dict[str, Any] = {
            "clock": lambda: self.now,
            "admit": lambda actor, envelope: self.admit(actor, envelope),
        }
        store = self._opener(name, StoreOptions(**{**defaults, **options}))
        return self._stores.enter_context(closing(store))

    def close(self) -> None:
        self._stores.close()

    def _worker(self, id: str) -> Party:
        worker = Party(self.open(), id)
        worker.join()
        return worker

    @cached_property
    def a(self) -> Party:
        """It joins when first used."""
        return self._worker("a")

    @cached_property
    def b(self) -> Party:
        return self._worker("b")

    def row(self, id: str) -> ActorRow:
        return self.client.row(id)

    def mail(self, id: str, channel: str = INBOX) -> list[Envelope]:
        return self.store.mail(self.row(id).uid, channel, 10_000)

    def results(self, id: str) -> list[tuple[int, str, bytes]]:
        """The operation, outcome and body of each unread result."""
        return [
            (Address(*map(int, result.ticket.split("."))).op, result.outcome, result.body)
            for result in self.mail(id, RESULTS)
        ]

    def jobs(self, id: str) -> list[Job]:
        return self.store.jobs(self.row(id).uid, 10_000)

    def outlive(self, reaper: Party) -> None:
        """Let every other lease run out, and have `reaper` free the work."""
        self.now += LEASE + 1
        reaper.beat()
        reaper.beat()
