"""Restate: one server node, handlers served by Granian, ingress called with aiohttp."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import aiohttp
import harness
import restate
import servers
from harness import Job, Message, RaceResult, Reader, Setup
from servers import HOST

CONFIG = """\
disable-telemetry = true
disable-prometheus = true
log-filter = "error"
base-dir = "restate-data"
default-num-partitions = 1
listen-mode = "tcp"
bind-ip = "{host}"
advertised-host = "{host}"
bind-address = "{host}:{node}"
advertised-address = "http://{host}:{node}/"

[admin]
bind-address = "{host}:{admin}"
disable-web-ui = true

[ingress]
bind-address = "{host}:{ingress}"
"""

mailbox = restate.VirtualObject("mailbox")
counter = restate.VirtualObject("counter")
relay = restate.Service("relay")
steps, fanout, race = (restate.Workflow(name) for name in ("steps", "fanout", "race"))


async def echo(value: int) -> int:
    return value


@mailbox.handler()
async def add(ctx: restate.ObjectContext, message: Message) -> None:
    ctx.set("total", (await ctx.get("total", type_hint=int) or 0) + message["i"])


@mailbox.handler()
async def total(ctx: restate.ObjectContext) -> int:
    """Exclusive, so it queues behind every `add` acknowledged so far."""
    return await ctx.get("total", type_hint=int) or 0


@steps.main(name="run")
async def run_steps(ctx: restate.WorkflowContext, count: int) -> int:
    return sum([await ctx.run_typed("echo", echo, value=i + 1) for i in range(count)])


@fanout.main(name="run")
async def run_fanout(ctx: restate.WorkflowContext, count: int) -> int:
    done = await restate.gather(*(ctx.run_typed("echo", echo, value=i + 1) for i in range(count)))
    return sum([await future for future in done])


@race.main(name="run")
async def run_race(ctx: restate.WorkflowContext, count: int) -> RaceResult:
    outcome: RaceResult = {"seen": [], "timer_wins": 0}
    timeout = timedelta(milliseconds=harness.RACE_TIMER_MS)
    while len(outcome["seen"]) < count:
        # A read cannot be withdrawn, so the one that loses a race enters the next.
        read: restate.RestateDurableFuture[Message] = ctx.signal("inbox")
        while (await restate.select(read=read, timer=ctx.sleep(timeout)))[0] == "timer":
            outcome["timer_wins"] += 1
        outcome["seen"].append((await read)["i"])
    return outcome


@relay.handler()
async def signal(ctx: restate.Context, request: dict[str, Any]) -> None:
    ctx.resolve_signal(request["invocation"], "inbox", request["message"])


@counter.handler()
async def increase(ctx: restate.ObjectContext, amount: int) -> int:
    value = (await ctx.get("total", type_hint=int) or 0) + amount
    ctx.set("total", value)
    return value


async def extend(text: str) -> str:
    return text + "."


@relay.handler()
async def carry(ctx: restate.Context, text: str) -> int:
    for _ in range(3):
        text = await ctx.run_typed("extend", extend, text=text)
    return len(text)


app = restate.app([mailbox, counter, relay, steps, fanout, race])


@dataclass
class Restate:
    http: aiohttp.ClientSession
    races: dict[str, str] = field(default_factory=dict)  # Key to invocation id.

    async def call(self, path: str, body: object = None, method: str = "POST") -> Any:
        skip = ["Content-Type"] if body is None else []  # Restate rejects one on an empty body.
        async with self.http.request(method, path, json=body, skip_auto_headers=skip) as response:
            if not response.ok:
                raise RuntimeError(f"{path}: {response.status} {await response.text()}")
            return await response.json(content_type=None)

    async def open(self, kind: Reader, key: str, count: int) -> None:
        if kind == "race":
            self.races[key] = (await self.call(f"/race/{key}/run/send", count))["invocationId"]
        else:
            await self.call(f"/mailbox/{key}/total")  # Objects need no start; wake its partition.

    async def send(self, key: str, message: Message) -> None:
        if key in self.races:
            await self.call("/relay/signal", {"invocation": self.races[key], "message": message})
        else:
            await self.call(f"/mailbox/{key}/add/send", message)

    async def result(self, key: str) -> Any:
        if key in self.races:
            return await self.call(f"/restate/workflow/race/{key}/attach", method="GET")
        return await self.call(f"/mailbox/{key}/total")

    async def run(self, kind: Job, key: str, count: int) -> Any:
        return await self.call(f"/{kind}/{key}/run", count)

    async def add(self, key: str, amount: int) -> Any:
        return await self.call(f"/counter/{key}/increase", amount)

    async def relay(self, key: str, text: str) -> Any:
        return await self.call("/relay/carry", text)


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Restate]:
    node, admin, ingress, service = servers.free_ports(4)
    config = setup.workdir / "restate.toml"
    config.write_text(CONFIG.format(host=HOST, node=node, admin=admin, ingress=ingress))
    server = [servers.binary("restate-server", "RESTATE_BIN"), "--no-logo", "-c", str(config)]
    handlers = [sys.executable, "-m", "granian", "--interface=asginl", "--http=2", "--no-log"]
    handlers += [f"--host={HOST}", f"--port={service}", "restate_driver:app"]
    here = {"PYTHONPATH": str(Path(__file__).resolve().parent), "PYTHONDONTWRITEBYTECODE": "1"}
    await asyncio.gather(
        servers.serve(server, ingress, setup.workdir),
        servers.serve(handlers, service, setup.workdir, here),
    )
    async with aiohttp.ClientSession(
        f"http://{HOST}:{ingress}",
        connector=aiohttp.TCPConnector(limit=0),
    ) as http:
        peer = Restate(http)
        await peer.call(f"http://{HOST}:{admin}/deployments", {"uri": f"http://{HOST}:{service}"})
        yield peer


if __name__ == "__main__":
    harness.main("restate", connect)
