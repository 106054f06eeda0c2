"""A program whose work never ends by itself. It takes a store, a loop and a moment."""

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


class Interrupter:
    """Ctrl-C can come at any line. This one is inside the runtime's own task."""

    armed = False

    @perdure.hookimpl
    def perdure_committed(self):
        if self.armed:
            self.armed = False
            signal.raise_signal(signal.SIGINT)


async def main(store, moment):
    running, interrupter = threading.Semaphore(0), Interrupter()
    async with app.open(store, deps=running, plugins=[interrupter], grace=0.2, lease=3600) as rt:
        for work in (stuck_task, stuck_thread, busy):
            await rt.spawn(work)
        for _ in range(2):
            await anyio.to_thread.run_sync(running.acquire)
        print("ready", flush=True)
        interrupter.armed = moment == "after a commit"
        await rt.serve()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    store, loop, moment = sys.argv[1:]
    run = asyncio.run if loop == "asyncio" else __import__(loop).run
    try:
        run(main, store, moment) if loop == "trio" else run(main(store, moment))
    except KeyboardInterrupt:
        sys.exit(130)
