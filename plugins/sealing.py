"""Pass users' bytes through the payload hooks on their way into and out of any store."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from perdure.journal.codec import SEALED
from perdure.journal.errors import WriteRejected
from perdure.journal.generics import T
from perdure.journal.notices import Receipt
from perdure.journal.store import Store
from perdure.journal.writes import Write

Step: TypeAlias = Callable[[bytes], object]

log = logging.getLogger("perdure")


class Sealer:
    """Sealed bytes are `SEALED`, the number of plugins that changed them, and the last's output.

    The number shows when one of several plugins is missing, so that no half-decoded bytes get out.
    """

    def __init__(self, encoders: Sequence[Step], decoders: Sequence[Step]) -> None:
        self._encoders = encoders
        self._decoders = decoders

    def seal(self, value: T) -> T:
        """A copy of `value` with all its bytes sealed."""
        sealed: T = _map_bytes(value, self._seal)
        return sealed

    def unseal(self, value: T) -> T:
        """A copy of `value` with all its bytes unsealed, but for any that cannot be."""
        unsealed: T = _map_bytes(value, self._unseal)
        return unsealed

    def _seal(self, data: bytes) -> bytes:
        if not data or data.startswith(SEALED):  # What could not be unsealed goes back as it came.
            return data
        try:
            encoded, layers = _chain(self._encoders, data)
        except Exception as error:
            raise WriteRejected(f"perdure_encode_payload failed: {error!r}") from error
        return b"%b%c%b" % (SEALED, layers, encoded) if layers else data

    def _unseal(self, data: bytes) -> bytes:
        if not data.startswith(SEALED):  # Written before the plugin was installed.
            return data
        try:
            decoded, layers = _chain(self._decoders, data[2:])
            if layers < data[1]:
                raise LookupError(f"{data[1]} plugins encoded it, and {layers} decoded it")
        except Exception:
            log.exception("perdure_decode_payload failed, so a value stays unreadable")
            return data
        return decoded


def _chain(steps: Sequence[Step], data: bytes) -> tuple[bytes, int]:
    """The last step's output, and how many steps changed their input."""
    changes = 0
    for step in steps:
        result = step(data)
        if result is not None and result != data:
            if not isinstance(result, bytes):
                raise TypeError(f"the hook must return bytes or None, not {type(result).__name__}")
            data, changes = result, changes + 1
    return data, changes


def _map_bytes(value: Any, change: Callable[[bytes], bytes]) -> Any:
    """In the store's contract, every `bytes` is users' data, and none is inside a dict or a set."""
    cls: Any = type(value)
    if cls is bytes:
        return change(value)
    if cls is list or cls is tuple:
        return cls([_map_bytes(item, change) for item in value])
    if names := _field_names(cls):
        return cls(*[_map_bytes(getattr(value, name), change) for name in names])
    return value


@cache
def _field_names(cls: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ())


class SealedStore:
    """A `Store` around another, which sees only sealed bytes.

    A dump stays sealed, so that a backup is as private as the store.
    """

    def __init__(self, store: Store, sealer: Sealer) -> None:
        self._store = store
        self._sealer = sealer

    def commit(self, worker: str | None, writes: Sequence[Write[Any]]) -> Receipt:
        return self._sealer.unseal(self._store.commit(worker, self._sealer.seal(list(writes))))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(Store):  # Any other way to write would bypass the sealing.
            raise AttributeError(name)
        method = getattr(self._store, name)
        if name == "dump":
            return method
        return lambda *args, **options: self._sealer.unseal(method(*args, **options))
