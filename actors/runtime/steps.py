"""One step of an activity: how it is named, and how its result is stored and read back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

import orjson

from perdure.journal import codec
from perdure.journal.errors import Fail, PayloadError, UsageError
from perdure.journal.limits import Limits
from perdure.journal.signature import Signature

STEP: ContextVar["Step | None"] = ContextVar("perdure_step", default=None)


class UnstorableResult(PayloadError, Fail):
    """It is not retried, as that would only repeat the step's effects."""


class Step:
    def __init__(
        self, key: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if not callable(function):
            raise UsageError(
                f"step takes a function and then its arguments, not {type(function).__name__}"
            )
        outer = STEP.get()
        self.key, self.digest = key, _digest(key.encode())
        self.path: str = (outer.path if outer else "") + self.digest
        self.in_thread = False  # Its function is a plain `def` that an `async def` awaits.
        self._encode, self._decode = Signature(function).result_codec()
        given = {**{str(index): each for index, each in enumerate(args, 1)}, **kwargs}
        self._arguments = {name: _fingerprint(value) for name, value in given.items()}

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = STEP.set(self)
        try:
            yield
        finally:
            STEP.reset(token)

    def record_of(self, value: Any, limits: Limits) -> bytes:
        try:
            limits.check_payload(payload := self._encode(value), "its result")
        except PayloadError as error:
            raise UnstorableResult(f"step {self.key!r}: {error}") from None
        return b"%b\n%b" % (orjson.dumps(self._arguments), payload)

    def result_in(self, record: bytes) -> Any:
        header, _, payload = record.partition(b"\n")
        old, new = orjson.loads(header), self._arguments
        for name in sorted(old.keys() | new.keys()):
            if name not in old or name not in new or "" != old[name] != new[name] != "":
                raise UsageError(
                    f"step {self.key!r} has a stored result, but its argument {name} differs from "
                    "that call's. Give it a key that covers its arguments, and make anything that "
                    "varies, such as the time, a step of its own"
                )
        return self._decode(payload)


def _fingerprint(value: Any) -> str:
    """Empty for what cannot be stored."""
    try:
        plain = codec.plain(codec.encode(value))
    except PayloadError:
        return ""
    return _digest(orjson.dumps(plain, option=orjson.OPT_SORT_KEYS))


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()
