"""One step of an activity: how it is named, and how its result is stored and read back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

import orjson

from perdure.journal import codec
from perdure.journal.codec import notes
from perdure.journal.errors import Fail, PayloadError, UsageError
from perdure.journal.limits import Limits
from perdure.journal.progress import STEP_DIGITS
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
            if name not in old or name not in new or not _agree(old[name], new[name]):
                raise UsageError(
                    f"step {self.key!r} has a stored result, but its argument {name} differs from "
                    "that call's. Give it a key that covers its arguments, and make anything that "
                    "varies, such as the time, a step of its own"
                )
        return self._decode(payload)


def _fingerprint(value: Any) -> dict[str, str]:
    """A digest of the value and of each field of its records. Empty if it cannot be stored."""
    try:
        data, note = notes.split(codec.encode(value))
    except (PayloadError, UsageError):
        return {}
    fields: defaultdict[str, list[Any]] = defaultdict(list)
    fields[""].append(_take_fields(data, note, "", fields))
    return {
        path: _digest(orjson.dumps(values, option=orjson.OPT_SORT_KEYS))
        for path, values in fields.items()
    }


def _take_fields(
    data: Any, note: notes.Note | None, path: str, fields: defaultdict[str, list[Any]]
) -> Any:
    """The data with its records emptied. Their values go to `fields`, by path."""
    if note is None or type(data) not in (list, dict):
        return data
    if type(data) is list:
        return [_take_fields(v, notes.note_at(note, n), path, fields) for n, v in enumerate(data)]
    if "class" not in note:
        return {
            k: _take_fields(data[k], notes.note_at(note, k), path, fields) for k in sorted(data)
        }
    for name, value in data.items():
        inner = f"{path}.{name}"
        fields[inner].append(_take_fields(value, notes.note_at(note, name), inner, fields))
    return {}


def _agree(old: dict[str, str], new: dict[str, str]) -> bool:
    """A deploy may add fields to a class, or drop some."""
    return old.items() <= new.items() or new.items() <= old.items()


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=STEP_DIGITS // 2).hexdigest()
