"""Running one small program on the engine and on the model, and comparing the two."""

from typing import NamedTuple

from engine.model import BATCH, CANCELLED, EMPTY, PATIENCE, TIMED_OUT, Mail, Model
from engine.rig import NO_ROOM, Rig, rules, seconds, work

from perdure import Cancelled, Request
from perdure.journal import events

GAP, LAG = 100, 10  # Seconds between inputs, and from an input to the worker that follows it.
FINISHES = {"finish oldest": 0, "finish newest": -1}

# Ways to run an actor. None may change what it does.
MODES = {
    "resident": {},
    "paged": {"remote": True, "page": 1, "room": NO_ROOM},
    "evicted": {},
    "fragile": {"hurried": True, "fragile": True},
    "direct": {},  # Results come straight from the worker's own activities, when it runs.
}


class Schedule(NamedTuple):
    inputs: tuple[str, ...]
    turns: tuple[bool, ...]  # Whether a worker runs before each input.


class Player:
    """The actor that plays a program, and notes the outcome of each await."""

    def __init__(self):
        self.program, self.runs = (), []

        async def actor(ctx, first=0):
            log = []
            self.runs.append((ctx.incarnation, log))
            await _play(ctx, self.program, log, [], first)

        self.rules = rules(actor)


async def _play(ctx, steps, log, tasks, first=None):
    outcome = None
    for index in range(first or 0, len(steps)):
        step = steps[index]
        if step[0] == "hold":
            tasks.append(ctx.task(_branch(ctx, step[1], log, tasks)))
        elif step[0] == "drop":
            tasks[-1].cancel()
        elif step[0] == "continue":
            ctx.continue_as_new(index + 1)
        else:
            try:
                if step[0] == "timeout":
                    async with ctx.timeout(PATIENCE):
                        outcome = _plain(await _branch(ctx, step[1], log, tasks))
                else:
                    outcome = _plain(await _branch(ctx, step, log, tasks))
            except TimeoutError:
                outcome = TIMED_OUT
            except Cancelled:
                outcome = CANCELLED
            log.append((outcome, seconds(ctx)))
            if outcome == CANCELLED and first is None:
                raise Cancelled
    return outcome if first is None else None


def _branch(ctx, branch, log, tasks):
    match branch:
        case "receive", queue:
            return ctx.receive(queue, int)
        case "many", queue:
            return ctx.receive_many(queue, int, limit=BATCH)
        case "try", queue:
            return ctx.try_receive(queue, int, default=EMPTY)
        case "request", queue:
            return ctx.receive_request(queue, int)
        case "signal", name, *options:
            return ctx.wait_signal(name, **dict.fromkeys(options, True))
        case "sleep", duration:
            return ctx.sleep(duration)
        case ("run",):
            return ctx.run(work)
        case ("held",):
            return tasks[-1]
        case ("earlier",):
            return tasks[-2]
        case "then", *steps:
            return _play(ctx, steps, log, tasks)
    combine = ctx.race if branch[0] == "race" else ctx.gather
    return combine(*[_branch(ctx, inner, log, tasks) for inner in branch[1:]])


def _plain(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_plain, value))
    return value.value if isinstance(value, Request) else value


_PLAYER = Player()


def predict(program, schedule, direct):
    """The model after the schedule, and its timeline: (time, input or "work", value) triples.

    The timeline goes on until no timer or activity is left. It is None if the schedule finishes an
    activity that is not running, since that would only repeat another case.
    """
    model, timeline, time = Model(program), [], 0

    def happen(what, at):
        value = f"junk {at}" if what == "junk" else at
        timeline.append((at, what, value))
        if what == "work":
            model.work(at)
        elif what in FINISHES:
            model.mail.append(Mail(at, model.jobs.pop(FINISHES[what]), value))
        elif what == "cancel":
            model.cancels += 1
        elif what != "idle":
            model.mail.append(Mail(at, "a" if what == "junk" else what, value))

    for what, turn in zip(*schedule, strict=True):
        if turn:
            happen("work", time + LAG)
        elif direct and timeline and timeline[-1][1] in FINISHES:
            return model, None
        time += GAP
        if what in FINISHES and (model.ended or len(model.jobs) < 1 - FINISHES[what]):
            return model, None
        happen(what, time + LAG * (direct and what in FINISHES))
    happen("work", time + LAG)
    while not model.ended and (model.jobs or any(w.branch[0] == "sleep" for w in model.waits)):
        time += 2 * GAP
        if model.jobs:
            happen("finish oldest", time + LAG * direct)
        happen("work", time + LAG)
    return model, timeline


def check(program, model, timeline, mode):
    """Run the timeline on the engine, and require exactly what the model did."""
    rig = _rig(program, MODES[mode])
    try:
        for time, what, value in timeline:
            rig.at(time)
            if what != "work":
                _give(rig, what, value, mode == "direct")
            elif mode == "evicted":
                rig.work().evict()
            else:
                rig.work()
        _same("outcomes", _replayed_log(rig), model.log)
        _same("unread", rig.unread, model.unread)
        _same("dead letters", rig.dead, model.dead)
        _same("status", rig.status, "completed" if model.ended else "running")
        if model.carried:
            _same("carried", [end.detail for end in rig.events(events.CONTINUED)], model.carried)
    except Exception as error:
        error.add_note(f"program {program}\ntimeline {timeline}\nmode {mode}")
        raise


def check_interleaved(program, inputs, random):
    """Let inputs and crashes fall between any two turns, and at equal times.

    The model cannot say who wins then, but nothing may be lost, reordered or replayed differently.
    """
    switches = ("remote", "hurried", "fragile", "crowded")
    settings = {name: random.random() < 0.5 for name in switches}
    settings |= random.choice(({}, {"page": 1, "room": NO_ROOM}))
    rig, timeline, time = _rig(program, settings), [], 0
    try:
        for number, what in enumerate(inputs, 1000):
            time += random.choice((0, 0, GAP))
            rig.at(time).work(turns=random.randrange(4))
            if random.random() < 0.2:
                rig.flush().crash()
            if what not in FINISHES or rig.running:
                timeline.append((time, what, f"junk {number}" if what == "junk" else number))
                _give(rig, *timeline[-1][1:], direct=random.random() < 0.5)
        rig.flush().crowded = False
        while rig.work().status == "running" and (rig.running or rig.stored.row.wake):
            time += 2 * GAP
            _give(rig.at(time).evict(), "finish oldest" if rig.running else "idle", 0, False)
        require_no_loss(_replayed_log(rig), rig.unread, rig.dead, timeline)
    except Exception as error:
        error.add_note(f"program {program}\ntimeline {timeline}\nsettings {settings}")
        raise


def _rig(program, settings):
    _PLAYER.program, _PLAYER.runs = program, []
    rig = Rig(_PLAYER.rules)
    vars(rig).update(settings)
    return rig


def _give(rig, what, value, direct):
    if what in FINISHES:
        rig.finish(value, op=rig.running[FINISHES[what]], direct=direct)
    elif what == "cancel":
        rig.cancel()
    elif what == "s":
        rig.signal(what, value)
    elif what != "idle":
        rig.send("a" if what == "junk" else what, value)


def _replayed_log(rig):
    """What the actor saw, having checked that every activation and a last replay saw the same."""
    if rig.crash().fault is not None:
        raise rig.fault
    live = dict(_PLAYER.runs)
    for incarnation in live:
        rig.replay(incarnation)
    _same("replay", dict(_PLAYER.runs), live)
    for incarnation, log in _PLAYER.runs:
        _same("an earlier activation", log, live[incarnation][: len(log)])
    return [entry for log in live.values() for entry in log]


def require_no_loss(log, unread, dead, timeline):
    """Each queue's unread messages are its last, and each other one was returned or else buried."""
    returned = set(_leaves([outcome for outcome, _ in log]))
    for queue in (("a", "junk"), ("b",)):
        sent = [value for _, what, value in timeline if what in queue]
        left = [value for value in unread if value in sent]
        gone = sent[: len(sent) - len(left)]
        _same("what is unread of a queue", left, sent[len(gone) :])
        _same("lost", [value for value in gone if (value in returned) == (value in dead)], [])


def _leaves(outcome):
    if isinstance(outcome, tuple):
        yield from _leaves(outcome[1])
    elif isinstance(outcome, list):
        for inner in outcome:
            yield from _leaves(inner)
    else:
        yield outcome


def _same(what, actual, expected):
    if actual != expected:
        raise AssertionError(f"{what}: got {actual}, expected {expected}")
