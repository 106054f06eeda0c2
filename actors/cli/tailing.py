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
    async with store.connect(read_only=True) as client:
        async for item in client.ref(id).stream(stream, after=after, follow=follow):
            print(_json(item) if as_json else _line(item), flush=True)


def _json(item: perdure.Item[object] | perdure.Retraction) -> str:
    if isinstance(item, perdure.Item):
        return dumps({"offset": item.offset, "time": item.time, "value": _plain(item.value)})
    return dumps({"offset": item.offset, "time": item.time, "retracts": item.offsets})


def _line(item: perdure.Item[object] | perdure.Retraction) -> str:
    """No JSON value can be mistaken for a retraction."""
    if isinstance(item, perdure.Item):
        text = dumps(_plain(item.value))
    else:
        text = f"retracted {', '.join(_runs(item.offsets))}"
    return f"{item.offset}  {clock(item.time, 'milliseconds')}  {text}"


def _plain(value: object) -> object:
    from perdure.journal import codec

    return codec.plain(codec.encode(value))


def _runs(offsets: Sequence[int]) -> Iterator[str]:
    for _, pairs in groupby(enumerate(offsets), lambda pair: pair[1] - pair[0]):
        run = [offset for _, offset in pairs]
        yield str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}"
