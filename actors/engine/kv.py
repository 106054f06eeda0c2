"""An actor's key-value state."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, MutableMapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final

from perdure.engine.checks import check_kv_entry
from perdure.engine.watching import SCALARS, Watch
from perdure.journal import codec, events
from perdure.journal.errors import LimitError, PayloadError, UsageError
from perdure.journal.limits import Limits
from perdure.journal.rows import KvEntry
from perdure.journal.time import from_datetime

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation

_KEPT: Final = 8  # Keys whose decoded values are kept for the next read.


class Entries:
    """The encoded entries, which pass from one incarnation to the next."""

    __slots__ = ("by_key", "size", "_order", "_loops")

    def __init__(self, entries: Iterable[KvEntry] = ()) -> None:
        self.by_key: dict[str, tuple[bytes, int]] = {}
        self.size = 0
        self._order: list[str] | None = None  # The keys, once someone has asked for their order.
        self._loops = 0  # Over that very list.
        for key, value, updated in entries:
            self.put(key, value or b"", updated)

    def ordered(self) -> Iterator[str]:
        """The keys as they were when the loop began, so it may write to the KV."""
        if self._order is None:
            self._order = sorted(self.by_key)
        order = self._order
        self._loops += 1
        try:
            yield from order
        finally:
            self._loops -= order is self._order

    def forget_order(self) -> None:
        self._order, self._loops = None, 0

    def _reorder(self, order: list[str]) -> list[str]:
        if self._loops:
            self._order, self._loops = (order := order.copy()), 0
        return order

    def require_room(self, key: str, value: bytes, limits: Limits) -> None:
        old = self.by_key.get(key)
        if old is None and len(self.by_key) >= limits.kv_keys:
            raise LimitError(f"the KV is at its limit of {limits.kv_keys:,} keys")
        growth = len(value) - (len(old[0]) if old else 0)
        if growth > 0 and self.size + growth > limits.kv_bytes:
            raise LimitError(
                f"the KV would hold {self.size + growth:,} bytes; its limit is {limits.kv_bytes:,}"
            )

    def put(self, key: str, value: bytes, now: int) -> None:
        if (old := self.by_key.get(key)) is None and self._order is not None:
            insort(self._reorder(self._order), key)
        self.size += len(value) - (len(old[0]) if old else 0)
        self.by_key[key] = (value, now)

    def apply(self, key: str, value: bytes, now: int) -> None:
        """Set a key, or with no value delete it."""
        if value:
            self.put(key, value, now)
        elif key in self.by_key:
            self.remove(key)

    def remove(self, key: str) -> None:
        self.size -= len(self.by_key.pop(key)[0])
        if self._order is not None:
            del self._reorder(self._order)[bisect_left(self._order, key)]


class KV(MutableMapping[str, Any]):
    """A mapping in key order. A change made in place to a value that it gave is stored."""

    __slots__ = ("_engine", "_entries", "_given", "_watched")

    def __init__(self, engine: Incarnation) -> None:
        self._engine = engine
        self._entries = engine.kv
        self._given: dict[str, list[Watch]] = {}  # For each key, one for each type it was read as.
        self._watched: set[str] = set()  # The keys whose values the actor's code may still hold.

    def __getitem__(self, key: str) -> Any:
        return self._read(key, Any)

    def get(self, key: str, default: Any = None, type: Any = Any) -> Any:
        """The value, as `type` if one is given."""
        return self._read(key, type) if key in self._entries.by_key else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self[key]
        self[key] = default
        return default if self._engine.rules_version == 1 else self[key]

    def _read(self, key: str, hint: Any) -> Any:
        engine = self._engine
        if key in self._given:
            if any(watch.hint != hint and watch.changed() for watch in self._given[key]):
                self._store_changes(key)
            for watch in self._given[key]:
                if watch.hint == hint:
                    return self._watch(key, watch)
        read = codec.decode if engine.rules_version == 1 else codec.editable
        value = read(self._entries.by_key[key][0], hint)
        if type(value) in SCALARS or engine.rules_version == 1 or not engine.running:
            return value
        self._given.setdefault(key, []).append(watch := Watch(value, hint))
        return self._watch(key, watch)

    def _watch(self, key: str, watch: Watch) -> Any:
        self._watched.add(key)
        self._engine.flush_kv = self.flush
        return watch.value

    def flush(self) -> None:
        """Assign each value that was changed in place. The engine does so after every input."""
        for key in sorted(self._watched):
            self._store_changes(key)
            watches = self._given[key]
            # This saves work and memory, and makes no difference that the actor could see.
            if not any(watch.reachable() for watch in watches):
                self._watched.remove(key)
                if len(self._given) > _KEPT and not any(watch.edited for watch in watches):
                    del self._given[key]
        if not self._watched:
            self._engine.flush_kv = None

    def forget(self) -> None:
        """Drop the changes that have not been flushed, and follow no value given so far."""
        self._given.clear()
        self._watched.clear()

    def _store_changes(self, key: str) -> None:
        changed = [watch for watch in self._given[key] if watch.changed()]
        if len(changed) > 1:
            raise UsageError(f"ctx.kv[{key!r}] was changed in place as two types; read it as one")
        for watch in changed:
            try:
                self[key] = watch.value
            except (LimitError, PayloadError) as error:
                raise type(error)(f"ctx.kv[{key!r}] was changed in place: {error}") from None

    def __setitem__(self, key: str, value: Any) -> None:
        engine = self._engine
        payload = codec.encode(value)
        if engine.rules_version == 1:
            payload = codec.without_note(payload)
        check_kv_entry(engine, key, payload)
        self._write(key, payload)
        if key in self._given:
            self._replace(key, value)

    def _write(self, key: str, payload: bytes) -> None:
        """Set a key, or with no payload delete it."""
        engine = self._engine
        self._entries.apply(key, payload, engine.now)
        engine.record(events.KV_SET if payload else events.KV_DELETE, 0, key, None, payload)

    def _replace(self, key: str, value: Any) -> None:
        """The values given so far are no longer the key's, except for `value`."""
        self._watched.discard(key)
        for watch in self._given.pop(key, ()):
            if watch.value is value:
                watch.edited = watch.edited or watch.changed()
                watch.remember()
                self._given[key] = [watch]
                self._watch(key, watch)

    def __delitem__(self, key: str) -> None:
        self._engine.require_running()
        if key not in self:
            raise KeyError(key)
        self._write(key, b"")
        self._replace(key, None)

    def __contains__(self, key: object) -> bool:
        return key in self._entries.by_key

    def __iter__(self) -> Iterator[str]:
        return self._entries.ordered()

    def __len__(self) -> int:
        return len(self._entries.by_key)

    def __repr__(self) -> str:
        return f"KV({dict(self)!r})"

    def clear(self) -> None:
        self._delete_all(list(self))

    def _delete_all(self, keys: list[str]) -> None:
        self._entries.forget_order()  # Sorting again is cheaper than so many deletions from it.
        for key in keys:
            del self[key]

    def prune(self, updated_before: datetime) -> list[str]:
        """Delete the keys that were last set before this time, and return them."""
        self.flush()
        cutoff, by_key = from_datetime(updated_before), self._entries.by_key
        stale = [key for key in self if by_key[key][1] < cutoff]
        self._delete_all(stale)
        return stale
