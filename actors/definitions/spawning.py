"""What a client or an actor asks for when it spawns."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, cast

from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import unregistered
from perdure.definitions.flow import placing
from perdure.journal.details import CallOptions, Placing, SpawnOptions
from perdure.journal.errors import UsageError
from perdure.journal.limits import require_labels
from perdure.journal.signature import Signature, encode_arguments
from perdure.journal.time import Duration, micros
from perdure.journal.writes import Send, Spawn

# The name, arguments and detail with which to create an actor, and its signature if known.
SpawnRequest: TypeAlias = tuple[str, bytes, SpawnOptions, Signature | None]

Labels: TypeAlias = Mapping[str, str | None]

_PLACING = Placing.__optional_keys__


class Prepared(NamedTuple):
    """A spawn whose arguments were encoded earlier, by someone who knew their types."""

    name: str
    arguments: bytes
    detail: SpawnOptions


def spawn_request(
    target: object,
    args: tuple[Any, ...],
    group: str | None = None,
    priority: int | None = None,
    labels: Labels | None = None,
    timeout: Duration | None = None,
) -> SpawnRequest:
    if group is not None or priority is not None or labels is not None or timeout is not None:
        name, arguments, plain, signature = spawn_request(target, args)
        placed: Any = placing(group, priority)
        if labels is not None:
            placed["labels"] = require_labels(labels, removing=True)
        if timeout is not None:
            if micros(timeout) <= 0:
                raise UsageError(f"a timeout must be positive, not {timeout!r}")
            placed["timeout"] = micros(timeout)
        return name, arguments, plain | placed, signature
    if isinstance(target, Actor):
        detail: SpawnOptions = {"version": target.version} if target.version > 1 else {}
    elif isinstance(target, str):
        return target, encode_arguments(args), {}, None
    elif isinstance(target, Prepared):
        return *target, None
    elif isinstance(target, Activity):
        options = target.call_options
        detail = _job_detail(options) if options else {}
    else:
        raise unregistered(target, "@app.actor")
    return target.name, target.signature.encode(args, {}), detail, target.signature


def _job_detail(options: CallOptions) -> SpawnOptions:
    """The group and priority go to the job's actor, from which the activity inherits them."""
    detail: Any = {"options": {k: v for k, v in options.items() if k not in _PLACING}}
    detail |= {key: value for key, value in options.items() if key in _PLACING}
    return cast(SpawnOptions, detail)


def spawn_write(
    id: str, name: str, chunk: bytes, detail: SpawnOptions, send: Send | None, exist_ok: bool
) -> Spawn:
    if not detail:
        return Spawn(id, name, chunk, None, send, exist_ok)
    placed = detail.get("group"), detail.get("priority"), detail.get("timeout", 0)
    return Spawn(
        id, name, chunk, detail.get("start"), send, exist_ok, *placed, detail.get("labels")
    )


def automatic_id(name: str, now: int, random_hex: str) -> str:
    """The time precedes the random part, so that new actors share pages of the indexes on id."""
    return f"{name[:64]}-{now // 1000:012x}{random_hex[:20]}"
