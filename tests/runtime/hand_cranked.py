"""A real worker on a real file, which commits only when told to, and whose clock stands still."""

import anyio.lowlevel
import orjson

from perdure.engine.effects import opening_chunk
from perdure.journal import writes
from perdure.journal.limits import Limits
from perdure.journal.rows import Filter
from perdure.journal.signature import encode_arguments
from perdure.journal.time import SECOND
from perdure.plugins.manager import Plugins
from perdure.plugins.policies import Defaults
from perdure.runtime.committer import GroupCommitter
from perdure.runtime.environment import Environment
from perdure.runtime.waiters import Waiters
from perdure.runtime.worker import Settings, Worker

CROWD = [writes.Forget("nobody", f"t{n}") for n in range(16)]  # Writes that change nothing.


def send(id, value, queue="in"):
    return writes.Send(id, f"q:{queue}", [(1, orjson.dumps(value))])


def spawn(actor, id, *args):
    chunk = opening_chunk(actor.name, 0, id, "", {}, encode_arguments(args))
    return writes.Spawn(id, actor.name, chunk)


class StillWorld(Environment):
    def __init__(self, time):
        super().__init__()
        self.time = time
        self.hops = 0  # Commits that were left to the store's thread.
        self.before_hop = lambda: None

    def now(self):
        return self.time

    elapsed = now

    async def write(self, function):
        self.hops += 1
        self.before_hop()
        return function()


class Machine:
    def __init__(self, app, path, time, max_resident=100, plugins=(), limits=None):
        self.env = env = StillWorld(time)
        self.path, limits = path, limits or Limits()
        plugins = Plugins(plugins, Defaults(limits, None, env.random))
        self.store = plugins.open_store(
            path, durability="full", create=True, read_only=False, clock=env.now
        )
        self.committer = GroupCommitter(self.store, env, Waiters(self.store, env), plugins.admits)
        settings = Settings(app._catalog, None, max_resident, 100, (), 3600 * SECOND)
        self.worker = self.committer.worker = Worker(
            settings, self.store, env, plugins, limits, self.committer.wake, lambda: None
        )
        self.cache = self.worker.cache

    def close(self):
        """As a crash does: nothing more is committed."""
        self.worker.abandon()
        self.store.close()

    async def commit(self, *client_writes):
        """One round of the pump. Returns the outcomes of these writes."""
        commits = [self.committer.submit(write) for write in client_writes]
        await self.committer.commit_once()
        await anyio.lowlevel.checkpoint()  # Activities run.
        return [*map(commits[0].result, client_writes)] if commits else []

    async def settle(self, *client_writes):
        """Commit these, and go on until there is nothing to do. Returns the number of commits."""
        before = self.committer.commits
        if not self.worker.lease.held:
            await self.commit()
        await self.commit(*client_writes)
        for _ in range(1000):
            if not self.worker.has_work():
                return self.committer.commits - before
            await self.commit()
        raise AssertionError("the worker never comes to rest")

    def advance(self, microseconds):
        self.env.time += microseconds
        self.env.ring()

    def row(self, id):
        [row] = self.store.actors(Filter(ids=[id]))
        return row

    def result(self, id):
        row = self.row(id)
        assert row.status == "completed", row
        return orjson.loads(row.result)

    def held(self):
        return [actor.id for actor in self.cache.deferred]
