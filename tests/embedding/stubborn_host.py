"""A program whose work never ends by itself. Its arguments are a store and an event loop."""

import asyncio
import signal
import sys
import threading

import anyio

import perdure

app = perdure.App()


def reached() -> None:
    perdure.current_activity().deps.release()


@app.activity
async def stuck_task() -> None:
    reached()
    await anyio.sleep_forever()


@app.activity
def stuck_thread() -> None:
    reached()
    threading.Event().wait()


@app.actor
async def busy(ctx) -> None:
    await ctx.sleep(0)
    ctx.continue_as_new()


async def main(store):
    running = threading.Semaphore(0)
    async with app.open(store, deps=running, grace=0.2, lease=3600) as rt:
        for work in (stuck_task, stuck_thread, busy):
            await rt.spawn(work)
        for _ in range(2):
            await anyio.to_thread.run_sync(running.acquire)
        print("ready", flush=True)
        await rt.serve()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    store, loop = sys.argv[1:]
    run = asyncio.run if loop == "asyncio" else __import__(loop).run
    try:
        run(main, store) if loop == "trio" else run(main(store))
    except KeyboardInterrupt:
        print("interrupted")
