"""Matching a command with its record when a class in its arguments has gained or lost a field."""

from contextlib import suppress
from typing import Any

from perdure.definitions.actor import Actor
from perdure.definitions.catalog import Catalog
from perdure.definitions.entity import interface_of
from perdure.journal import codec, events
from perdure.journal.details import target_of
from perdure.journal.errors import PayloadError, UsageError
from perdure.journal.events import Event


def payloads_agree(catalog: Catalog, own: Actor[..., Any], recorded: bytes, command: Event) -> bool:
    """Only annotations tell a record from a dict, so a payload that has none never agrees here."""
    kind, name, given = command.kind, command.name, command.payload
    with suppress(KeyError, PayloadError, UsageError):
        if kind == events.COMPLETED:
            return own.signature.results_agree(recorded, given)
        if kind in (events.SEND, events.ASK, events.RELEASED) and "create" in target_of(command):
            interface = interface_of(catalog.newest(target_of(command)["create"]).origin)
            old, new = (interface.read(codec.untyped(each)) for each in (recorded, given))
            return old[0] == new[0] and new[1].arguments_agree(old[2], new[2])
        if kind in (events.ACTIVITY, events.SPAWN, events.CALL):
            return catalog.newest(name).signature.arguments_agree(recorded, given)
        if kind == events.CONTINUED:
            return catalog.newest(own.name).signature.arguments_agree(recorded, given)
    return False
