"""What a client or an actor asks for when it spawns."""

from typing import Any, NamedTuple

from perdure.definitions.activity import Activity
from perdure.definitions.actor import Actor
from perdure.definitions.definition import unregistered
from perdure.journal.details import SpawnOptions
from perdure.journal.signature import Signature, encode_arguments


class Prepared(NamedTuple):
    """A spawn whose arguments were encoded earlier, by someone who knew their types."""

    name: str
    arguments: bytes
    detail: SpawnOptions


def spawn_request(
    target: object, args: tuple[Any, ...]
) -> tuple[str, bytes, SpawnOptions, Signature | None]:
    """The name, arguments and detail with which to create an actor, and its signature if known."""
    if isinstance(target, str):
        return target, encode_arguments(args), {}, None
    if isinstance(target, Prepared):
        return *target, None
    if isinstance(target, Actor):
        detail: SpawnOptions = {"version": target.version} if target.version > 1 else {}
    elif isinstance(target, Activity):
        detail = {"options": target.call_options} if target.call_options else {}
    else:
        raise unregistered(target, "@app.actor")
    return target.name, target.signature.encode(args, {}), detail, target.signature


def automatic_id(name: str, now: int, random_hex: str) -> str:
    """The time precedes the random part, so that new actors share pages of the indexes on id."""
    return f"{name[:64]}-{now // 1000:012x}{random_hex[:20]}"
