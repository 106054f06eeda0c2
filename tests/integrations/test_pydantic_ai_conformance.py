"""pydantic-ai's own suite for durable engines, with each run in an activity of a real runtime."""

from dataclasses import dataclass, field
from itertools import count

import anyio
import pytest
from pydantic_ai import Agent
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import perdure
from perdure.integrations.pydantic_ai import Durability
from perdure.runtime.progress import Recording


@dataclass
class Job:
    agent: Agent
    prompt: str
    most: int | None = None  # The number of steps after which its first attempt stops.
    stored: list[str] = field(default_factory=list)
    found: int = 0  # How many of those an earlier attempt had stored.
    output: object = None


class Engine:
    """A recovery is the activity's next attempt, on a new worker. It finds only what is stored."""

    name = "perdure"
    durability = Durability

    def __init__(self, monkeypatch, folder):
        self.folder = folder
        self.app, self.jobs, self.ids = perdure.App(), {}, map(str, count())
        self.app.activity(self.attempt)
        find, save = Recording.find, Recording.save

        def passed(key):
            job = self.jobs[perdure.current_activity().actor_id]
            job.stored.append(key.partition("/")[2] or "run")
            return len(job.stored) == job.most

        async def watched_find(recording, key, path):
            if (found := await find(recording, key, path)) is not None:
                passed(key)
                self.jobs[perdure.current_activity().actor_id].found += 1
            return found

        async def watched_save(recording, key, path, body):
            await save(recording, key, path, body)
            if passed(key):
                await self.stop()

        monkeypatch.setattr(Recording, "find", watched_find)
        monkeypatch.setattr(Recording, "save", watched_save)

    async def attempt(self) -> None:
        job = self.jobs[perdure.current_activity().actor_id]
        try:
            job.output = (await job.agent.run(job.prompt)).output
        except Exception as error:
            job.output = error
        await self.stop()

    async def stop(self):
        self.stopped.set()
        await anyio.sleep_forever()

    async def work(self, id):
        job, self.stopped = self.jobs[id], anyio.Event()
        job.stored = []
        async with self.app.open(self.folder / f"{id}.db", grace=0.05) as rt:
            await rt.spawn("attempt", id=id, exist_ok=True)
            await self.stopped.wait()
        job.most = None
        return EngineRun(id, job.output, job.stored)

    async def run(self, agent, prompt, most=None):
        self.jobs[id := next(self.ids)] = Job(agent, prompt, most)
        return await self.work(id)

    async def recover(self, run, *, after=None):
        if after is not None:
            run = await self.run(self.jobs[run.id].agent, self.jobs[run.id].prompt, most=after)
            assert len(run.units) == after
        recovered = await self.work(run.id)
        assert self.jobs[run.id].found == len(run.units) > 0
        return recovered


class TestPerdure(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, monkeypatch, tmp_path):
        return Engine(monkeypatch, tmp_path)
