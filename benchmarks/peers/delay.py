"""A TCP proxy on loopback that makes each round trip longer, as a network would.

python delay.py PORT SERVER_PORT MILLISECONDS
"""

import asyncio
import selectors
import sys
from contextlib import closing, suppress

HOST = "127.0.0.1"


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, seconds: float) -> None:
    """Each piece is delayed from when it came, so that one piece does not hold up the next."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await source.read(1 << 20):
            if seconds:
                loop.call_later(seconds, sink.write, data)
            else:
                sink.write(data)
    loop.call_later(seconds, sink.close)


async def serve(port: int, server_port: int, milliseconds: float) -> None:
    async def relay(requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        answers, server = await asyncio.open_connection(HOST, server_port)
        await asyncio.gather(
            carry(requests, server, milliseconds / 1000), carry(answers, client, 0)
        )

    await (await asyncio.start_server(relay, HOST, port)).serve_forever()


if __name__ == "__main__":
    # The default selector rounds each wait up to a whole millisecond.
    with closing(asyncio.SelectorEventLoop(selectors.SelectSelector())) as loop:
        loop.run_until_complete(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
