"""A trio server that keeps an entity for each device, and notices when one falls silent.

From this folder, with trio installed:

    python telemetry.py

A device sends lines of a name and a number, and each is answered once it is on disk:

    echo boiler 61.5 | nc localhost 9000

The alarms are durable too. Stop the server, and it reports on its return who went silent meanwhile.
"""

import argparse
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio

import perdure
from perdure import Context

LONGEST_LINE = 256

app = perdure.App()


@app.activity(retry=perdure.Retry(attempts=10))
async def notify(text: str) -> None:
    """Stands in for a pager."""
    print(text, flush=True)


@app.entity
@dataclass
class Device:
    readings: int = 0
    mean: float = 0.0
    silent: bool = False

    async def record(self, ctx: Context, value: float, patience: float) -> None:
        self.readings += 1
        self.mean += (value - self.mean) / self.readings
        ctx.alarm("silence", patience, Device.fall_silent)  # It replaces the last one.
        if self.silent:
            self.silent = False
            await ctx.run(notify, f"{ctx.key} is back")

    async def fall_silent(self, ctx: Context) -> None:
        self.silent = True
        await ctx.run(notify, f"{ctx.key} is silent (readings: {self.readings}, mean: {self.mean})")


async def lines(stream: trio.SocketStream) -> AsyncIterator[bytes]:
    rest = b""
    while len(rest) <= LONGEST_LINE and (data := await stream.receive_some()):
        *complete, rest = (rest + data).split(b"\n")
        for line in complete:
            yield line


async def collect(rt: perdure.Runtime, patience: float, stream: trio.SocketStream) -> None:
    with suppress(trio.BrokenResourceError):
        async for line in lines(stream):
            try:
                name, value = line.decode("ascii").split()
                if not name.isprintable() or not math.isfinite(float(value)):
                    raise ValueError(line)
                await rt.entity(Device, name).tell(Device.record, float(value), patience)
            except ValueError:
                await stream.send_all(b"expected NAME NUMBER\n")
            except perdure.PerdureError as error:  # Uncaught, it would stop the whole server.
                await stream.send_all(f"not recorded: {type(error).__name__}\n".encode())
            else:
                await stream.send_all(b"ok\n")


async def main(port: int, patience: float) -> None:
    async with app.open("telemetry.db") as rt, trio.open_nursery() as nursery:
        serve = partial(trio.serve_tcp, partial(collect, rt, patience), port, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        print(f"listening on port {listener.socket.getsockname()[1]}", flush=True)
        await rt.serve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=9000)
    parser.add_argument("--patience", type=float, default=10, help="seconds of silence to allow")
    options = parser.parse_args()
    with suppress(KeyboardInterrupt):
        trio.run(main, options.port, options.patience)
