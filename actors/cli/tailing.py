"""The command that follows a stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import click

import perdure
from perdure.cli.program import Store, store_command
from perdure.describe.text import clock, dumps

_OFFSET = click.IntRange(0, 2**62)


@store_command()
@click.argument("id")
@click.argument("stream")
@click.option("--after", metavar="OFFSET", type=_OFFSET, default=0, help="Start after this offset.")
@click.option("--follow/--no-follow", default=True, help="Wait for more, or stop at the end.")
async def tail(store: Store, id: str, stream: str, after: int, follow: bool, as_json: bool) -> None:
    """Print a stream's items, one to a line, until it is closed or its actor ends."""
    from perdure.client.client import host_of
    from perdure.client.streams import batches
    from perdure.journal.codec import plain

    store.limits.check_name(id, "an id")
    store.limits.check_name(stream, "a stream's name")
    async with store.connect(read_only=True) as client:
        async for batch in batches(host_of(client), id, stream, plain, after, follow):
            print(*map(_json if as_json else _line, batch), sep="\n", flush=True)


def _json(item: perdure.Item[object] | perdure.Retraction) -> str:
    rest = {"value": item.value} if isinstance(item, perdure.Item) else {"retracts": item.offsets}
    return dumps({"offset": item.offset, "time": item.time, **rest})


def _line(item: perdure.Item[object] | perdure.Retraction) -> str:
    """No JSON value can be mistaken for a retraction."""
    if isinstance(item, perdure.Item):
        text = dumps(item.value)
    else:
        text = f"retracted {', '.join(_runs(item.offsets))}"
    return f"{item.offset}  {clock(item.time, 'milliseconds')}  {text}"


def _runs(offsets: Sequence[int]) -> Iterator[str]:
    for _, pairs in groupby(enumerate(offsets), lambda pair: pair[1] - pair[0]):
        run = [offset for _, offset in pairs]
        yield str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}"
