"""An actor's key-value state."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, MutableMapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from perdure.engine.checks import check_kv_entry
from perdure.journal import codec, events
from perdure.journal.errors import LimitError
from perdure.journal.limits import Limits
from perdure.journal.rows import KvEntry
from perdure.journal.time import from_datetime

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation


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

    def remove(self, key: str) -> None:
        self.size -= len(self.by_key.pop(key)[0])
        if self._order is not None:
            del self._reorder(self._order)[bisect_left(self._order, key)]


class KV(MutableMapping[str, Any]):
    """A mapping in key order. Reads return copies: assign a value again to change it."""

    __slots__ = ("_engine", "_entries")

    def __init__(self, engine: Incarnation) -> None:
        self._engine = engine
        self._entries = engine.kv

    def __getitem__(self, key: str) -> Any:
        return codec.plain(self._entries.by_key[key][0])

    def get(self, key: str, default: Any = None, type: Any = Any) -> Any:
        """The value as `type`, or as plain JSON if none is given."""
        entry = self._entries.by_key.get(key)
        return default if entry is None else codec.decode(entry[0], type)

    def __setitem__(self, key: str, value: Any) -> None:
        engine = self._engine
        payload = codec.encode(value)
        check_kv_entry(engine, key, payload)
        engine.record(events.KV_SET, 0, key, None, payload)
        self._entries.put(key, payload, engine.now)

    def __delitem__(self, key: str) -> None:
        self._engine.require_running()
        self._entries.remove(key)
        self._engine.record(events.KV_DELETE, 0, key)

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
        cutoff, by_key = from_datetime(updated_before), self._entries.by_key
        stale = [key for key in self if by_key[key][1] < cutoff]
        self._delete_all(stale)
        return stale
