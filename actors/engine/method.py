"""The call of an entity's method that is in progress, and what it has yet to commit.

A send or spawn is held: the store only says what it would answer. When the method commits, each is
released in the turn that stores the state, and the store applies all of that turn or none of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from perdure.engine.alarms import Alarms
from perdure.engine.checks import check_delivery
from perdure.engine.kv import KV
from perdure.engine.reads import Listener
from perdure.engine.streams import record_item
from perdure.journal import events
from perdure.journal.details import Target
from perdure.journal.errors import PerdureError
from perdure.journal.held import Held, Prior, Tally

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation

_ABSENT: Final = (b"", 0)


class MethodKV(KV):
    """While a method runs, changes are journaled only when it commits."""

    __slots__ = ("_before",)

    def __init__(self, engine: Incarnation) -> None:
        super().__init__(engine)
        self._before: dict[str, tuple[bytes, int]] = {}  # The entry that each changed key had.

    def _write(self, key: str, payload: bytes) -> None:
        engine = self._engine
        if engine.method is not None:
            self._before.setdefault(key, engine.kv.by_key.get(key, _ABSENT))
        if engine.method is None or engine.rules_version == 1:
            return super()._write(key, payload)
        engine.kv.apply(key, payload, engine.now)

    def commit(self) -> None:
        for key, old in self._before.items() if self._engine.rules_version > 1 else ():
            if (new := self._engine.kv.by_key.get(key, _ABSENT)) is not old:
                super()._write(key, new[0])
        self._before.clear()

    def undo(self) -> None:
        self.forget()
        for key, (payload, time) in self._before.items():
            if self._engine.rules_version > 1:
                self._engine.kv.apply(key, payload, time)
            elif payload or key in self:  # The changes were journaled as they were made.
                super()._write(key, payload)
        self._before.clear()


class Method:
    __slots__ = (
        "alarms",
        "held",
        "items",
        "closing",
        "saved",
        "failed",
        "_engine",
        "_kv",
        "encode_state",
        "_tally",
    )

    encode_state: Callable[[], bytes]

    def __init__(self, engine: Incarnation, alarms: Alarms, kv: MethodKV) -> None:
        self.alarms = alarms
        # By operation: the name, target and payload of its command, and its place in the tally.
        self.held: dict[int, tuple[str, Target, bytes, Held, Prior]] = {}
        self.items: list[tuple[str, bytes]] = []  # For streams. An empty one closes its stream.
        self.closing: tuple[str, ...] = ()  # The streams that `items` closes.
        self.saved = b""  # The state that it has committed on the way, if any.
        self.failed = False  # It has been rolled back, and its tasks are cleaning up.
        self._engine = engine
        self._kv = kv
        self._tally: Tally | None = None

    def hold(self, op: int, kind: str, name: str, target: Target, payload: bytes) -> Target:
        """Keep a send or spawn for the next commit. Returns the detail to journal now."""
        if kind == events.SPAWN:
            held, target = (
                Held(target["id"], name, "send" in target, None),
                target | {"spawn": True},
            )
        else:
            key = target.get("key")
            held = Held(target["id"], target.get("create"), 1, key and (name, key))
        self._tally = self._tally or Tally()
        prior = self._tally.add(held)
        self.held[op] = name, target, payload, held, prior
        trial = target | {"held": True}
        return trial | {"prior": (*prior,)} if any(prior) else trial

    def discard(self, op: int) -> None:
        """The store has said that this send or spawn would do nothing."""
        if op in self.held and self._tally is not None:
            self._tally.remove(*self.held.pop(op)[3:])

    def commit(self) -> None:
        """Journal the KV's changes and release all that is held. The state must follow."""
        engine = self._engine
        if self.held:
            check_delivery(engine, {target["id"] for _, target, *_ in self.held.values()})
        self._kv.commit()
        for op, (name, target, payload, _, _) in self.held.items():
            engine.record(events.RELEASED, op, name, target, payload)
        for item in self.items:
            record_item(engine, *item)
        self.drop_held()

    def drop_held(self) -> None:
        self.held, self.items, self.closing, self._tally = {}, [], (), None

    def save(self) -> PerdureError | None:
        """Commit what the method has so far, or return the reason why that cannot be done."""
        if self.failed:
            self.drop_held()
            return None
        try:
            self._kv.flush()
            state = self.encode_state()
            self.commit()
        except PerdureError as error:
            return error
        self.record_state(state)
        return None

    def record_state(self, state: bytes) -> None:
        """Journal the state as committed, leaving it out if it is what the method began with."""
        changed = state != self._engine.opening.payload
        self._engine.record(events.SAVED, payload=state if changed else b"")
        self.saved = state

    def save_if_waiting(self) -> None:
        """What the method waits for may depend on the messages that it holds, so release them."""
        engine = self._engine
        reading = any(engine.waits.readers.values()) or (engine.groups and engine.groups.open)
        if not (engine.dependencies or reading):
            return
        if next(reversed(self.held)) in engine.open:
            return  # The store's answers come in order, and this is looked at again after the last.
        for number, op in engine.open.items():
            if number in engine.dependencies or (isinstance(op, Listener) and not op.optional):
                if (error := self.save()) is not None:
                    op.stop(False)
                    op.complete(None, error)
                return
