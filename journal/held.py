"""Counting sends and spawns that are held back, so that each is judged after those before it."""

from collections import Counter
from typing import NamedTuple


class Prior(NamedTuple):
    """What the earlier held writes would have done to one actor id."""

    name: str | None = None  # Created an actor of this name.
    messages: int = 0
    repeat: bool = False  # Used this write's key.


class Held(NamedTuple):
    id: str
    creates: str | None  # The name to spawn under.
    messages: int
    key: object


class Tally:
    __slots__ = ("_names", "_messages", "_keys")

    def __init__(self) -> None:
        self._names: dict[str, str | None] = {}
        self._messages: Counter[str] = Counter()
        self._keys: set[tuple[str, object]] = set()

    def add(self, held: Held) -> Prior:
        id, creates, messages, key = held
        prior = Prior(self._names.get(id), self._messages[id], (id, key) in self._keys)
        self._names[id] = prior.name or creates
        self._messages[id] += messages
        if key is not None:
            self._keys.add((id, key))
        return prior

    def remove(self, held: Held, prior: Prior) -> None:
        """Undo the `add` that gave `prior`."""
        if held.creates and not prior.name:
            self._names[held.id] = None
        self._messages[held.id] -= held.messages
        if not prior.repeat:
            self._keys.discard((held.id, held.key))
