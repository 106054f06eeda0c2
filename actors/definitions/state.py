"""An entity's state as it is stored, and how a class other than its writer's reads it.

The entity's actor has three arguments: the fields, the alarms, and a note about the class that
wrote them. The note has a digest of that class's fields, its version if it is not 1, and the
fields that it `kept` without knowing them.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from zlib import crc32

from perdure.journal import codec
from perdure.journal.errors import PayloadError, UsageError
from perdure.journal.signature import Signature


class Unknown(NamedTuple):
    """Stored fields that this worker's class lacks."""

    paths: list[str]
    payload: bytes  # The state that has them.


class StateSignature(Signature):
    """`decode` gives the state, the alarms and any `Unknown`. `encode` takes the same."""

    def __init__(self, cls: type, name: str, version: int) -> None:
        def entity(state: Any = None, alarms: Any = None) -> None: ...

        entity.__name__, entity.__annotations__ = name, {"state": cls}
        super().__init__(entity)
        self._cls, self._entity, self._version = cls, name, version

    @cached_property
    def _own(self) -> dict[str, Any]:
        digest = crc32(" ".join(sorted(codec.field_paths(self._cls))).encode())
        return {"fields": digest} | ({"version": self._version} if self._version > 1 else {})

    @cached_property
    def _ending(self) -> bytes:
        """How a bundle ends that this class wrote, and that has nothing unknown to it."""
        return codec.SEPARATOR + codec.encode(self._own)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        state, alarms, unknown = (*args, None, None)[:3]
        bundle = super().encode((state, alarms), kwargs)
        if unknown is None:
            return bundle if codec.FORMAT_1.get() and self._version == 1 else bundle + self._ending
        head, payload, tail = bundle.split(codec.SEPARATOR)
        payload = codec.keep_unknown(unknown.payload, payload, self._cls)
        note = codec.encode(self._own | {"kept": unknown.paths})
        return codec.SEPARATOR.join([head, payload, tail, note])

    def decode(self, data: bytes) -> tuple[list[Any], dict[str, Any]]:
        if data.endswith(self._ending):
            return super().decode(data[: -len(self._ending)])
        head, *payloads = data.split(codec.SEPARATOR)
        if not payloads:
            return super().decode(data)
        payload, alarms, noted = (*payloads, b"null", b"null")[:3]
        note = codec.plain(noted) or {}
        payload = self._migrated(payload, version := note.get("version", 1))
        args, _ = super().decode(codec.SEPARATOR.join([head, payload, alarms]))
        if unknown := codec.unknown_fields(payload, self._cls):
            if gone := unknown.difference(note.get("kept", ())):
                self._refuse_rename(gone, payload, codec.encode(args[0], self._cls), version)
            args.append(Unknown(sorted(unknown), payload))
        return args, {}

    def _migrated(self, payload: bytes, version: int) -> bytes:
        if version > self._version:
            raise PayloadError(
                f"the state of this {self._entity} has version {version}, and the class here has "
                f"version {self._version}. Use the newer class"
            )
        migrate = getattr(self._cls, "migrate", None)
        if version == self._version or migrate is None:
            return payload
        state = migrate(codec.to_dict(payload), version)
        if not isinstance(state, dict):
            raise UsageError(
                f"{self._entity}.migrate must return the state as a dict, not {state!r}"
            )
        return codec.encode(state)

    def _refuse_rename(self, gone: set[str], stored: bytes, read: bytes, version: int) -> None:
        names = {path.rpartition(".")[2] for path in codec.field_paths(self._cls)}
        if new := names.intersection(_added(codec.plain(stored), codec.plain(read))):
            found = f"{', '.join(sorted(gone))} and lacks {', '.join(sorted(new))}"
            if version < self._version and hasattr(self._cls, "migrate"):
                raise PayloadError(
                    f"the state that {self._entity}.migrate left has {found}, which looks like a "
                    "rename. Have migrate move or remove the old field"
                )
            raise PayloadError(
                f"the stored {self._entity} has {found}, which looks like a rename. Declare "
                f"@app.entity(version={version + 1}), with a static method "
                "migrate(state, version) that moves or removes the old field"
            )


def _added(old: Any, new: Any) -> Iterator[str]:
    """The keys that objects have in `new` and lack at the same place in `old`."""
    if type(old) is dict and type(new) is dict:
        for key, item in new.items():
            yield from _added(old[key], item) if key in old else (key,)
    elif type(old) is list and type(new) is list:
        for pair in zip(old, new, strict=False):
            yield from _added(*pair)
