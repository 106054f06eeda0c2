"""Pass users' bytes through the payload hooks on their way into and out of any store."""

import dataclasses
import hmac
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Final, TypeAlias

from perdure.journal import large
from perdure.journal import writes as w
from perdure.journal.codec import SEALED
from perdure.journal.errors import WriteRejected
from perdure.journal.generics import T
from perdure.journal.notices import Receipt
from perdure.journal.store import Store
from perdure.mailbox.envelope import Envelope

Step: TypeAlias = Callable[[bytes], object]
Change: TypeAlias = Callable[[bytes], bytes]

_SHARED_FROM: Final = 64  # A large value may have been compressed to very little.
# The field of each class that becomes a chunk, an envelope or a job.
_CARRIERS: Final[dict[type, str]] = {
    **dict.fromkeys((w.Spawn, w.Turn, w.Continue, w.Terminate), "chunk"),
    **dict.fromkeys((w.Schedule, w.Finish, Envelope), "body"),
    w.Send: "parts",
}

log = logging.getLogger("perdure")


class Sealer:
    """Sealed bytes are `SEALED`, the number of plugins that changed them, and the last's output.

    The number shows when one of several plugins is missing, so that no half-decoded bytes get out.
    """

    def __init__(self, encoders: Sequence[Step], decoders: Sequence[Step]) -> None:
        self._encoders = encoders
        self._decoders = decoders

    def seal(self, value: T, name: Callable[[bytes], str] | None = None) -> T:
        """A copy of `value` with all its bytes sealed.

        With `name`, each large value that a store can keep once is sealed by itself and named.
        Any other is not, as its name would be stored, and show who else has the same value.
        """

        def seal_parts(data: bytes) -> bytes:
            if name is None or len(data) < large.LARGE or data.startswith(SEALED):
                return self._seal(data)
            rest, values = large.split(data)
            if not values:
                return self._seal(data)
            parts = [self._seal(part) for part in (rest, *values)]
            if not any(part.startswith(SEALED) for part in parts):  # It needs no plugin to read.
                return data
            return large.frame(parts[0], [*zip(map(name, values), parts[1:], strict=True)])

        sealed: T = _map_bytes(value, self._seal, seal_parts)
        return sealed

    def unseal(self, value: T) -> T:
        """A copy of `value` with all its bytes unsealed, but for any that cannot be."""
        shared: dict[int, bytes] = {}  # By identity, as many chunks may hold one large value.

        def unseal_once(data: bytes) -> bytes:
            if len(data) < _SHARED_FROM:
                return self._unseal(data)
            return shared.get(id(data)) or shared.setdefault(id(data), self._unseal(data))

        unsealed: T = _map_bytes(value, unseal_once, unseal_once)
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
        if data.startswith(large.FRAMED):
            rest, values = large.unframe(data)
            parts = [self._unseal(rest), *(self._unseal(value) for _, value in values)]
            unreadable = any(part.startswith(SEALED) for part in parts)
            return data if unreadable else large.join(parts[0], parts[1:])
        if data[1:2] == b"\0":  # It has no layers: the store has not filled in its large values.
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


def _map_bytes(value: Any, change: Change, change_carried: Change) -> Any:
    """In the store's contract, every `bytes` is users' data, and none is inside a dict or a set."""
    cls: Any = type(value)
    if cls is bytes:
        return change(value)
    if cls is list or cls is tuple:
        return cls([_map_bytes(item, change, change_carried) for item in value])
    if names := _field_names(cls):
        fields = []
        for name in names:
            own = change_carried if name == _CARRIERS.get(cls) else change
            fields.append(_map_bytes(getattr(value, name), own, change_carried))
        return cls(*fields)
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
        self._secret = b""

    def commit(self, worker: str | None, writes: Sequence[w.Write[Any]]) -> Receipt:
        sealed = self._sealer.seal(list(writes), self._name)
        return self._sealer.unseal(self._store.commit(worker, sealed))

    def _name(self, value: bytes) -> str:
        """A digest that nobody can test a guess against, unless they can unseal the secret."""
        if not self._secret:
            proposal = secrets.token_hex().encode()
            [stored] = self.commit(None, [w.Secret(proposal)]).outcomes
            self._secret = proposal if stored.startswith(SEALED) else stored
        return hmac.new(self._secret, value, "sha256").hexdigest()

    def __getattr__(self, name: str) -> Any:
        if name not in vars(Store):  # Any other way to write would bypass the sealing.
            raise AttributeError(name)
        method = getattr(self._store, name)
        if name == "dump":
            return method
        return lambda *args, **options: self._sealer.unseal(method(*args, **options))
