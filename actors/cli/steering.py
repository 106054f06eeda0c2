"""Commands that start, message and steer one actor."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

import click

from perdure.cli.arguments import DURATION, JSON, label_option
from perdure.cli.output import print_json, report, warn
from perdure.cli.program import Store, store_command
from perdure.describe.text import count, label

_id = click.argument("id")
_key = click.option("--key", help="Ignore a repeat of this key within 7 days.")
reason_option = click.option("--reason", default="", help="Why, for the actor's record.")
_timeout = click.option("--timeout", type=DURATION, help="Give up after this long.")


@store_command()
@click.argument("name")
@click.argument("arguments", type=JSON, nargs=-1, metavar="[JSON]...")
@click.option("--id", help="The actor's id. By default a new, random one.")
@click.option("--exist-ok", is_flag=True, help="A taken id is not an error.")
@click.option(
    "--send", type=(str, JSON), metavar="QUEUE JSON", help="Send this in the same transaction."
)
@click.option("--delay", type=DURATION, help="Start it after this long.")
@click.option("--key", help="With --send, ignore a repeat of this key within 7 days.")
@label_option("A label to find it by.")
@click.option("--group", help="Its group for limits and fair turns, such as a tenant.")
@click.option("--priority", type=int, help="The higher goes first.")
@click.option("--timeout", type=DURATION, help="Cancel it this long after it starts.")
async def spawn(
    store: Store, name: str, arguments: tuple[Any, ...], as_json: bool, **options: Any
) -> None:
    """Create an actor, and print its id.

    Each JSON is one argument: JSON text, @FILE, or - for standard input. The store is created if
    it does not exist.
    """
    async with store.connect(create=True) as client:
        ref = await client.spawn(name, *arguments, **options)
        report(as_json, label(ref.id), id=ref.id, created=ref.created)
        for wait in (await ref.info()).waiting_for:
            if wait.kind == "worker":
                warn(f"It waits for {wait}.")


@store_command()
@_id
@click.argument("queue")
@click.argument("value", type=JSON, metavar="JSON")
@click.option("--many", is_flag=True, help="JSON is an array of messages: send all or none.")
@_key
async def send(
    store: Store, id: str, queue: str, value: Any, many: bool, key: str | None, as_json: bool
) -> None:
    """Put a message in one of an actor's queues.

    JSON is JSON text, @FILE, or - for standard input.
    """
    if many and not isinstance(value, list):
        raise click.UsageError("with --many, JSON must be an array")
    values = value if many else [value]
    async with store.connect() as client:
        sent = await client.ref(id).send_many(queue, values, key=key)
    _report_sent(as_json, id, sent, count(len(values), "message"))


@store_command()
@_id
@click.argument("name")
@click.argument("value", type=JSON, metavar="[JSON]", default="null")
@_key
async def signal(store: Store, id: str, name: str, as_json: bool, **options: Any) -> None:
    """Answer an actor's wait for a signal.

    JSON is JSON text, @FILE, or - for standard input. By default it is null.
    """
    async with store.connect() as client:
        sent = await client.ref(id).signal(name, **options)
    _report_sent(as_json, id, sent, f"the signal {label(name)}")


def _report_sent(as_json: bool, id: str, sent: bool, what: str) -> None:
    repeat = f"Sent nothing: {label(id)} has already accepted this key."
    report(as_json, f"Sent {what} to {label(id)}." if sent else repeat, id=id, sent=sent)


@store_command()
@_id
@click.argument("queue")
@click.argument("value", type=JSON, metavar="JSON")
@_key
@_timeout
async def ask(store: Store, id: str, timeout: float | None, as_json: bool, **request: Any) -> None:
    """Send a request, and print the reply as JSON.

    JSON is JSON text, @FILE, or - for standard input.
    """
    async with store.connect() as client:
        late = f"actor {id!r} has not replied, though it may yet read the request"
        await _print_within(timeout, client.ref(id).ask(**request), late)


@store_command()
@_id
@_timeout
async def result(store: Store, id: str, timeout: float | None, as_json: bool) -> None:
    """Wait for an actor to end, and print its result as JSON.

    It is an error if the actor fails, stalls or is cancelled.
    """
    async with store.connect(read_only=True) as client:
        ref = client.ref(id)
        running = (await ref.info()).status == "running"
        late = f"actor {id!r} is still running; perdure show says what it waits for"
        await _print_within(timeout if running else None, ref.result(), late)


async def _print_within(timeout: float | None, answer: Awaitable[Any], late: str) -> None:
    import anyio

    with anyio.move_on_after(timeout):
        return print_json(await answer)
    raise click.ClickException(f"after {timeout:g} s, {late}")


@store_command()
@_id
@reason_option
async def terminate(store: Store, **options: Any) -> None:
    """End an actor at once, running none of its code."""
    await steer(store, "terminate", "has been terminated", "had already ended", **options)


@store_command()
@_id
async def skip(store: Store, **options: Any) -> None:
    """Make a dead letter of the message that stalls an actor."""
    await steer(store, "skip", "will go on without that message", "is not stalled", **options)


async def steer(
    store: Store, method: str, yes: str, no: str, id: str, as_json: bool, **arguments: Any
) -> None:
    async with store.connect() as client:
        changed = await getattr(client.ref(id), method)(**arguments)
    outcome = yes if changed else f"{no}, so nothing changed"
    report(as_json, f"{label(id)} {outcome}.", id=id, changed=changed)


@store_command()
@_id
@click.option("--to", metavar="ID", help="Give them to this actor instead.")
async def redrive(store: Store, id: str, to: str | None, as_json: bool) -> None:
    """Move an actor's dead letters back into a mailbox."""
    async with store.connect() as client:
        moved = await client.ref(id).redrive(to)
    to = to or id
    sentence = f"Moved {count(moved, 'dead letter')} to the mailbox of {label(to)}."
    report(as_json, sentence, id=id, to=to, moved=moved)
