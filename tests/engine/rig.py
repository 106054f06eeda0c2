"""One actor, driven by hand over a stand-in for its stored mailbox and journal.

There is no event loop, and time moves only when a test says so. Whatever the engine tests know of
`Activation` is in this file.
"""

from dataclasses import replace

from perdure import Activity, Actor, Limits
from perdure.definitions.catalog import Catalog
from perdure.engine.activation import Activation
from perdure.engine.effects import opening_chunk
from perdure.engine.incarnation import EngineConfig
from perdure.journal import codec, events, writes
from perdure.journal.failures import read_error
from perdure.journal.notices import Claimed
from perdure.journal.rows import ActorRow, Address, Chunk
from perdure.journal.time import SECOND
from perdure.mailbox.envelope import CANCEL, QUEUE, RESULTS, SIGNAL, Envelope, counts_as_unread

UID = 7
EPOCH = 1_000 * SECOND
PLENTY, NO_ROOM = 1 << 30, -(1 << 30)
NO_LIMITS = Limits()


def rules(*definitions, limits=NO_LIMITS, should_continue=lambda name, events, size: False):
    """A worker's code. A plain `async def` is an actor named "actor"."""
    marked = [d if isinstance(d, Actor | Activity) else Actor(d, "actor") for d in definitions]
    return EngineConfig(Catalog(marked), limits, should_continue)


class Stored:
    """What a store keeps of the actor. Unlike a store, it leaves unread mail alone at the end."""

    def __init__(self, name, chunk, start):
        self.row = ActorRow(
            *(UID, "ada", name, name, 0, "running", 1, 0, 0, 0, 0, 0, None, 0, start or 0, None),
            *(EPOCH, EPOCH, b"", b"", b""),
        )
        self.chunks = [Chunk(0, 1, chunk)]
        self.arguments = self.chunks[0]  # The latest chunk that has the actor's arguments.
        self.mail = {}
        self.base_kv, self.changed_kv = {}, {}
        self.jobs = {}  # By operation, oldest first. A stopped one stays until it is finished.
        self.dead = []
        self.turns = []

    def post(self, channel, payloads, time, ticket="", outcome=""):
        row, count = self.row, len(payloads)
        row.last += count
        row.unread += count * counts_as_unread(channel)
        row.wake = time
        envelope = Envelope(channel, row.last, count, time, b"\n".join(payloads), ticket, outcome)
        self.mail.setdefault(channel, []).append(envelope)
        return envelope

    def newest(self):
        return {channel: mail[-1].last for channel, mail in self.mail.items() if mail}

    def claim(self):
        kv = [entry for entry in self.base_kv.values() if entry.value is not None]
        earlier = self.arguments if self.arguments.turn < self.row.base else None
        return Claimed(replace(self.row), self.chunks[self.row.base :], kv, self.newest(), earlier)

    def fetch(self, channel, after, until, size):
        page = []
        for envelope in self.mail.get(channel, ()):
            if after < envelope.last <= until and size > 0:
                page.append(envelope)
                size -= len(envelope.body) or 1
        return page

    def commit(self, turn, now):
        row = self.row
        assert (turn.uid, turn.after) == (UID, row.turn), "the turn would be fenced"
        self.turns.append(replace(turn, taken=dict(turn.taken)))  # A copy that can be pickled.
        row.wake = now if turn.seen < row.last else turn.wake
        row.crashes *= turn.probing
        if turn.chunk:
            self._append(turn.chunk)
        if turn.chunk or turn.waiting:
            row.waiting = turn.waiting
        read = sum([self._take(channel, *where) for channel, where in turn.taken.items()])
        assert read == turn.read, "the unread count would drift"
        row.unread -= read
        for address, _ in turn.finished:
            del self.jobs[address.op]
        for effect in turn.effects:
            if type(effect) is writes.Schedule:
                self.jobs[effect.op] = effect
            elif type(effect) is writes.Bury:
                self.dead.append(effect)
        self._keep_state(turn)
        if type(turn.ending) is writes.Continue:
            self._continue(turn.ending.chunk, now)
        elif turn.ending is not None:
            row.status, row.result = turn.ending.status, turn.ending.result

    def _append(self, chunk):
        self.row.turn += 1
        self.chunks.append(Chunk(self.row.turn, self.row.incarnation, chunk))

    def _take(self, channel, position, left):
        mail, taken = self.mail.get(channel, []), 0
        while mail and mail[0].last <= position:
            taken += mail.pop(0).count
        if left:
            assert mail[0].last == position + left
            taken += mail[0].count - left
            mail[0] = replace(mail[0], count=left)
        return taken * counts_as_unread(channel)

    def _keep_state(self, turn):
        row = self.row
        if turn.new_base is not None:
            self.base_kv |= self.changed_kv | {entry.key: entry for entry in turn.new_base}
            self.changed_kv, row.base = {}, row.turn
            if not turn.keeps_arguments:
                self.arguments = self.chunks[-1]
        for entry in turn.changes or ():
            self.changed_kv[entry.key] = entry
        if turn.custom_status is not None:
            row.custom_status = turn.custom_status
        if turn.stamp is not None:
            row.route, row.version = turn.stamp

    def _continue(self, chunk, now):
        row = self.row
        row.incarnation += 1
        self._append(chunk)
        self.arguments = self.chunks[-1]
        row.base, row.route, row.version, row.wake = row.turn, row.name, 0, now
        self.base_kv |= self.changed_kv
        self.changed_kv, self.jobs = {}, {}
        self.mail.pop(RESULTS, None)


class Rig:
    """A worker that has one actor. It does nothing but in `work`, and then only what is due."""

    room = PLENTY  # Bytes of unwanted mail that the activation may keep.
    page = PLENTY  # Bytes to a fetch, at most.
    remote = False  # Mail comes from other processes: the worker hears of it late, and fetches it.
    hurried = False  # A turn ends as soon as it can.
    crowded = False  # A turn that can wait is held back until `flush`.
    replays = True  # Whether to replay it once its test is over.
    fragile = False  # The worker dies after each turn that adds to the journal.

    def __init__(self, code, *args, detail=None, trace="", **options):
        self.deploy(code, **options)
        definition = self.rules.catalog.definitions[0]
        arguments, detail = definition.signature.encode(args, {}), detail or {}
        chunk = opening_chunk(definition.name, EPOCH, "seed", trace, detail, arguments)
        self.stored = Stored(definition.name, chunk, detail.get("start"))
        self.now = EPOCH
        self.fault = None
        self.steps = self.fetches = 0
        self._activation = None
        self._ready = False

    def deploy(self, code, **options):
        """The code that the next activation runs: the actor, or a list that begins with it."""
        if not isinstance(code, EngineConfig):
            code = rules(*(code if isinstance(code, list) else [code]), **options)
        self.rules = code
        return self

    # Inputs

    def at(self, seconds):
        self.now = EPOCH + round(seconds * SECOND)
        return self

    def send(self, queue, *values, ticket=""):
        return self.post(QUEUE + queue, [codec.encode(value) for value in values], ticket)

    def signal(self, name, value=None):
        return self.post(SIGNAL + name, [codec.encode(value)])

    def cancel(self, reason=""):
        return self.post(CANCEL, [codec.encode(reason)])

    def finish(self, value=None, *, op=None, outcome=writes.OK, direct=False, incarnation=None):
        """End an operation, by default the oldest activity. A `direct` result is not yet stored."""
        op = op or self.running[0]
        address = Address(UID, incarnation or self.stored.row.incarnation, op)
        body = value if isinstance(value, bytes) else codec.encode(value)
        result = writes.Finish(address, 1, outcome, body)
        if direct and self._activation is not None:
            self._activation.results.offered.append(result)
            self._ready = True
        else:
            self._store_result(result)
        return self

    def post(self, channel, payloads, ticket="", outcome=""):
        envelope = self.stored.post(channel, payloads, self.now, ticket, outcome)
        if self._activation is not None and not self.remote:
            self._hear(until=envelope.last - envelope.count)
            self._activation.deliver(envelope, self.room)
            self._ready = True
        return self

    def _store_result(self, result):
        if result.address.incarnation == self.stored.row.incarnation:
            self.stored.jobs.pop(result.address.op, None)
        self.post(RESULTS, [result.body], result.address.ticket, result.outcome)

    def _hear(self, until):
        """Tell the activation of stored mail that it has missed, and say if there was any."""
        activation, stored = self._activation, self.stored
        if activation is None or activation.mailbox.last >= until:
            return False
        assert until == stored.row.last, "call work() before making the rig local again"
        activation.unread, activation.dirty = stored.row.unread, True
        activation.mailbox.announce(stored.row.last, stored.newest())
        self._ready = True
        return True

    # The worker

    def work(self, turns=None):
        """Take turns until nothing is due at the present time, or so many at most."""
        for taken in range(2000):
            if taken == turns or not (self._due() or self._hear(self.stored.row.last)):
                return self
            self.turn()
        raise AssertionError("the actor never comes to rest")

    def _due(self):
        if self._activation is not None:
            wake = self._activation.chooser.wake
            return self._ready or (wake is not None and wake <= self.now)
        row = self.stored.row
        runnable = row.status == "running" and row.route in self.rules.catalog.actor_routes()
        return runnable and row.wake is not None and row.wake <= self.now

    def turn(self, force=False):
        """One step and its commit."""
        stored, now = self.stored, self.now
        if self._activation is None:
            self._activation = Activation(stored.claim(), self.rules)
        activation = self._activation
        self.steps += 1
        activation.step(lambda: now, now - self.hurried)
        if self.crowded and not force and activation.can_defer(now):
            self._ready = False
            return None
        turn = activation.turn(now, force)
        activation.results.take_in_turn()
        results_to_store = activation.results.take_queued()
        missing = list(activation.mailbox.missing)
        missing += activation.mailbox.read_ahead(self.room) if missing else []
        activation.mailbox.missing.clear()
        self._ready = activation.busy or bool(missing)
        if turn is not None or missing or results_to_store:
            self._hear(stored.row.last)
        for result in results_to_store:
            self._store_result(result)
        if turn is not None:
            self._commit(activation, turn)
        for channel in missing:
            self.fetches += 1
            size = min(self.page, channel.page)
            page = stored.fetch(channel.name, channel.loaded, channel.known, size)
            activation.mailbox.fill(channel, channel.known, page)
        if turn is not None and self._lets_go(turn):
            self.crash()
        return turn

    def _commit(self, activation, turn):
        self.stored.commit(turn, self.now)
        self._hear(self.stored.row.last)
        self.fault = activation.fault
        activation.committed(turn, self.now)
        self._ready |= activation.busy

    def _lets_go(self, turn):
        for_newer_code = turn.stamp is not None and not turn.stamp[1]
        return type(turn.ending) is writes.End or for_newer_code or (self.fragile and turn.chunk)

    def flush(self):
        """Commit what has been held back."""
        if self._activation is not None and self._activation.buffer.fresh:
            self.turn(force=True)
        return self

    def evict(self):
        """Let go of an idle actor, telling the store that its mail has been seen."""
        activation = self._activation
        if activation is not None and activation.dirty and not self._ready:
            self._commit(activation, activation.turn(self.now, force=True))
        return self.crash()

    def crash(self):
        """Forget the activation."""
        activation, self._activation = self._activation, None
        if activation is not None:
            for result in activation.results.take_all():
                self._store_result(result)
            activation.close()
        return self

    def restart(self):
        """Replay the actor in a new activation, stalled or not, and go on."""
        self.crash()
        self.stored.row.status, self.stored.row.wake = "running", self.now
        return self.work()

    def go_back(self, kind, keep, ops=0):
        """Append a repair's event, which keeps so many events after the first, and go on."""
        run = self.crash().events()[1:]
        ops = max(ops, *(event.op for event in run))
        cut = {"to": keep + 1, "keep": keep, "until": len(run), "ops": ops, "started": keep > 0}
        self.stored._append(events.pack([events.Event(kind, at=self.now, detail=cut)]))
        return self.restart()

    def replay(self, incarnation=None):
        """Run the code against one incarnation's journal, which must match, and store nothing."""
        stored = self.stored
        claimed = stored.claim()
        row, claimed.channels = claimed.actor, {}
        if incarnation not in (None, row.incarnation):  # Its KV is gone, so it must not need one.
            claimed.chunks = [chunk for chunk in stored.chunks if chunk.incarnation == incarnation]
            row.base, row.turn = claimed.chunks[0].turn, claimed.chunks[-1].turn
            row.incarnation, row.version = incarnation, 1
        activation = Activation(claimed, self.rules)
        activation.step(lambda: self.now, self.now)
        activation.close()
        if activation.fault is not None:
            raise activation.fault
        assert not activation.buffer.fresh, "replay added to the journal"

    # What became of it

    @property
    def running(self):
        """The operations of the activities that have no result yet, oldest first."""
        results = self._activation.results.offered if self._activation else ()
        ended = [result.address.op for result in results]
        return [op for op in self.stored.jobs if op not in ended]

    @property
    def status(self):
        return self.stored.row.status

    @property
    def result(self):
        assert self.status == "completed", self.fault or self.status
        return codec.plain(self.stored.row.result)

    @property
    def error(self):
        assert self.status in ("failed", "stalled")
        return read_error(self.stored.row.result)

    @property
    def kv(self):
        entries = (self.stored.base_kv | self.stored.changed_kv).values()
        return {key: codec.plain(value) for key, value, _ in entries if value is not None}

    @property
    def waiting(self):
        """The kind and name of each open operation."""
        return [(kind, name) for kind, name, *_ in codec.plain(self.stored.row.waiting)]

    @property
    def dead(self):
        return [codec.plain(letter.envelope.body) for letter in self.stored.dead]

    @property
    def unread(self):
        """Messages and signals, in order of arrival."""
        mail = [e for name, es in self.stored.mail.items() if counts_as_unread(name) for e in es]
        mail.sort(key=lambda envelope: envelope.last)
        return [codec.plain(payload) for envelope in mail for payload in envelope.payloads()]

    def events(self, *kinds):
        journal = [event for chunk in self.stored.chunks for event in events.unpack(chunk.body)]
        return [event for event in journal if not kinds or event.kind in kinds]

    def kinds(self):
        """Of the events after the first two, which are always the same."""
        return [event.kind for event in self.events()[2:]]

    def effects(self, kind):
        return [e for turn in self.stored.turns for e in turn.effects if isinstance(e, kind)]

    def weight(self):
        """The bytes that a new actor's first step says that it has added to its turn."""
        activation = Activation(self.stored.claim(), self.rules)
        size = activation.step(lambda: self.now, self.now)
        activation.close()
        return size

    def sizes(self):
        """How much the activation holds of what could pile up."""
        engine, mailbox = self._activation.engine, self._activation.mailbox
        piles = [engine.deadlines, engine.finished, engine.open, engine.tasks, engine.fibers]
        piles += [engine.requests, engine.waits.readers, mailbox.channels]
        if groups := engine.groups:
            piles += [groups.open, groups.types, groups._lacking]
        return sum(map(len, piles))


def start(code, *args, **options):
    """A rig whose actor has run until it blocked."""
    return Rig(code, *args, **options).work()


def seconds(ctx):
    """The actor's time, as `Rig.at` counts it."""
    return round(ctx.now().timestamp() - EPOCH / SECOND, 6)


@Activity
def work(value=None):
    raise AssertionError("the rig runs no activity; a test gives its result with `finish`")
