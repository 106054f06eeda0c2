"""A worker or a client, for the tests to run on the source of the release that wrote format 1."""

import logging
import sys
from pathlib import Path

import anyio

import perdure
from perdure.plugins.sql.schema import FORMAT

app = perdure.App()


@app.activity
async def wait_for(path: str) -> str:
    print("waiting", flush=True)
    while not Path(path).exists():
        await anyio.sleep(0.005)
    return f"done under format {FORMAT}"


@app.actor
async def waiter(ctx: perdure.Context, path: str) -> str:
    return await ctx.run(wait_for.options(affinity="key"), path)


@app.actor
async def echo(ctx: perdure.Context, value):
    return value


async def work(store, path, lease):
    logging.basicConfig(stream=sys.stdout)
    async with app.open(store, lease=float(lease), durability="process") as rt:
        await rt.spawn(waiter, path, id="waiter")
        await rt.serve()


def obey(store):
    """Evaluate each line of input, and print one line about how it went."""
    with perdure.connect_sync(store, durability="process") as client:
        for line in sys.stdin:
            try:
                eval(line, {"client": client, "ref": client.ref})
                print("done", flush=True)
            except perdure.PerdureError as error:
                print(repr(error), flush=True)


if __name__ == "__main__":
    assert FORMAT == 1
    if sys.argv[1] == "worker":
        anyio.run(work, *sys.argv[2:])
    else:
        obey(sys.argv[2])
