"""Every small program of a few shapes, and every schedule for one. `model` has the notation."""

from functools import cache
from itertools import combinations_with_replacement, permutations, product

from engine.cases import FINISHES, MODES, Schedule, check, predict, require_no_loss
from engine.model import READS

A, B = ("receive", "a"), ("receive", "b")
MANY, TRY, REQUEST = ("many", "a"), ("try", "a"), ("request", "a")
SIGNAL, SLEEP, NAP, RUN, HELD = ("signal", "s"), ("sleep", 150), ("sleep", 0), ("run",), ("held",)
DROP, CONTINUE, EARLIER = ("drop",), ("continue",), ("earlier",)
LATE, FRESH = (*SIGNAL, "late"), (*SIGNAL, "fresh")
WAITS = (SIGNAL, LATE, FRESH)
LEAVES = (A, B, MANY, TRY, REQUEST, SIGNAL, SLEEP, RUN)
PLAIN = (A, B, SIGNAL, SLEEP, RUN)


def _pairs(leaves):
    return [(kind, *pair) for kind in ("race", "gather") for pair in product(leaves, repeat=2)]


def _follow_up(*steps):
    """A wait that shows what the steps left behind."""
    return SIGNAL if SIGNAL in _parts(steps) else A


def _combined():
    for branch in [*LEAVES, *_pairs(LEAVES)]:
        yield branch, _follow_up(branch)
    for branch in [*LEAVES, *_pairs(PLAIN)]:
        yield ("timeout", branch), _follow_up(branch)
    for x, y in combinations_with_replacement((A, B, TRY, SIGNAL, SLEEP, RUN), 2):
        for inner, z in product(("race", "gather", "then"), (A, SIGNAL, SLEEP)):
            yield ("race", (inner, x, y), z), _follow_up(x, y, z)
    for x, y, z in product((A, SIGNAL, RUN), (A, SLEEP), (A, B, SIGNAL)):
        yield ("gather", ("then", ("race", x, y)), z), _follow_up(x, z)


def _in_a_row():
    steps = [("race", wait, rival) for wait in (A, SIGNAL) for rival in (B, SLEEP, RUN)]
    steps += [("timeout", A), ("timeout", SIGNAL), ("gather", A, A), ("race", NAP, SIGNAL), MANY]
    for first, second in product(steps, repeat=2):
        yield first, second, _follow_up(first, second)


def _held():
    uses = [(HELD,), (("timeout", HELD),), (DROP,)]
    for other in (A, SIGNAL, SLEEP):
        uses += [(("race", HELD, other),), (("race", other, HELD),), (("gather", HELD, other),)]
    for held, use in product((A, MANY, TRY, SIGNAL, SLEEP, RUN, ("then", A, A)), uses):
        yield ("hold", held), *use, _follow_up(held, *use), HELD
    for held, first, other in product((A, SIGNAL, SLEEP, RUN), (B, SLEEP), (A, TRY, SIGNAL, NAP)):
        yield ("hold", held), first, ("race", HELD, other), _follow_up(held, other)
    for other in (A, TRY, SIGNAL, NAP):
        yield ("hold", RUN), HELD, ("race", HELD, other), _follow_up(other)


def _continued():
    firsts = [*LEAVES, *[("race", *pair) for pair in permutations(PLAIN, 2)]]
    firsts += [("timeout", leaf) for leaf in (A, SIGNAL, ("gather", A, B))]
    for first in firsts:
        yield first, CONTINUE, _follow_up(first)
        yield first, CONTINUE, SLEEP, CONTINUE, _follow_up(first)
    for held, first in product((A, SIGNAL, RUN, ("then", A), ("then", RUN)), (A, SIGNAL, SLEEP)):
        yield ("hold", held), first, CONTINUE, _follow_up(held, first)


def _kinds_of_wait():
    """Each kind of signal wait after each other, and beside each other, on one name."""
    gaps = [(), (SLEEP,), (RUN,), (CONTINUE,), (CONTINUE, SLEEP)]
    for first, gap, second in product(WAITS, gaps, WAITS):
        yield ("race", first, SLEEP), *gap, second
    for first, second in product(WAITS, repeat=2):
        yield ("timeout", first), SLEEP, ("timeout", second), SIGNAL
        yield ("race", first, second, SLEEP), SLEEP, SIGNAL
        yield ("hold", first), SLEEP, ("race", second, SLEEP), HELD, SIGNAL
    for wait in WAITS:
        yield wait, FRESH, SIGNAL
        yield ("gather", ("then", B, FRESH), wait), SIGNAL
    for first, gap in product((A, TRY, SLEEP, RUN), ((), (CONTINUE,))):
        yield first, *gap, FRESH
    yield A, ("race", FRESH, A), SIGNAL
    yield MANY, FRESH


def _finished_tasks():
    """A gather in a race, of tasks that may have finished before it."""
    both = ("gather", EARLIER, HELD)
    for first, second in ((RUN, SLEEP), (SLEEP, SIGNAL), (SIGNAL, NAP)):
        holds = ("hold", first), ("hold", second)
        yield *holds, both, ("race", A, both), A
        yield *holds, SLEEP, ("race", both, A), A
    for other in (SIGNAL, TRY, NAP):
        nested = ("gather", ("gather", HELD))
        yield ("hold", RUN), HELD, ("race", nested, other), _follow_up(other)
    yield ("hold", SLEEP), HELD, ("race", ("gather", HELD), SIGNAL), SLEEP, SIGNAL
    yield ("hold", RUN), HELD, ("race", ("gather", HELD, A), A), A


def _disturbed(extra):
    """Programs whose inputs include a cancellation, or a message of the wrong type."""
    reads = (A, MANY, TRY, REQUEST) if extra == "junk" else (A, SIGNAL, RUN)
    for branch in [*reads, *_pairs(reads), *[("timeout", read) for read in reads]]:
        yield branch, _follow_up(branch)
    for read in reads:
        yield read, CONTINUE, read
        yield ("hold", ("then", read)), ("race", HELD, SLEEP), CONTINUE, A


@cache
def programs():
    """Each program, with the inputs that it could notice."""
    shapes = (_combined, _in_a_row, _held, _continued, _kinds_of_wait, _finished_tasks)
    found = {program: alphabet(program) for shape in shapes for program in shape()}
    for extra in ("cancel", "junk"):
        for program in dict.fromkeys(_disturbed(extra)):
            found[program] = (*found.get(program, alphabet(program)), extra)
    return [(program, inputs) for program, inputs in found.items() if allowed(program)]


def _parts(steps):
    found = []
    for step in steps:
        found += [step, *_parts([part for part in step[1:] if isinstance(part, tuple)])]
    return found


def alphabet(program):
    parts = _parts(program)
    names = sorted({part[1] for part in parts if part[0] in (*READS, "signal")})
    return (*names, *list(FINISHES)[: parts.count(RUN)], "idle")


def _gathered_reads(program):
    """The bare reads of each gather, counting one that a task holds."""
    held = HELD
    for step in program:
        held = step[1] if step[0] == "hold" else held
        for part in _parts([step]):
            if part[0] == "gather":
                branches = [held if branch == HELD else branch for branch in part[1:]]
                yield [branch for branch in branches if branch[0] in READS]


def allowed(program):
    """A coroutine is always a branch. In a gather, "try" or "many" has its queue to itself."""
    bodies = [program, *[part[1:] for part in _parts(program) if part[0] in ("then", "timeout")]]
    if any(step[0] == "then" for body in bodies for step in body):
        return False
    for reads in _gathered_reads(program):
        queues = [queue for _, queue in reads]
        if any(kind in ("try", "many") and queues.count(queue) > 1 for kind, queue in reads):
            return False
    return True


def modes(program):
    # In a gather, `receive_many` takes what is in memory, so its batches depend on the paging.
    batches = any(kind == "many" for reads in _gathered_reads(program) for kind, _ in reads)
    skipped = {"paged": batches, "direct": RUN not in _parts(program)}
    return [mode for mode in MODES if not skipped.get(mode)]


@cache
def schedules(inputs):
    """Every sequence of inputs, with every choice of where a worker runs between them."""
    length = 4 if len(inputs) <= 3 else 3
    turns = list(product((True, False), repeat=length))
    return [Schedule(*pair) for pair in product(product(inputs, repeat=length), turns)]


def check_schedule(program, schedule, ways):
    """Check it in each of these modes, and say how many cases that made."""
    count = 0
    for direct in sorted({mode == "direct" for mode in ways}):
        model, timeline = predict(program, schedule, direct)
        if timeline is None:
            continue
        require_no_loss(model.log, model.unread, model.dead, timeline)
        for mode in ways:
            if (mode == "direct") == direct:
                check(program, model, timeline, mode)
                count += 1
    return count


def random_case(random):
    """A deeper program than `programs` has, and a longer schedule."""
    while True:
        steps, held = [], False
        for _ in range(random.randint(2, 6)):
            kind = random.choices(("await", "hold", "drop", "continue"), (7, 2, held / 2, 1))[0]
            if kind == "await":
                steps.append(_random_await(random, 2, [HELD] * held))
            else:
                steps.append(
                    ("hold", _random_branch(random, 2, [], False)) if kind == "hold" else (kind,)
                )
            held = kind != "continue" and (held or kind == "hold")
        program = tuple(steps)
        if allowed(program):
            inputs = random.choices(alphabet(program) * 3 + ("cancel", "junk"), k=7)
            return program, Schedule(tuple(inputs), tuple(random.choices((True, False), k=7)))


def _random_await(random, depth, tasks):
    branch = _random_branch(random, depth, tasks, True)
    return ("timeout", branch) if random.random() < 0.2 else branch


def _random_branch(random, depth, tasks, may_combine):
    """A task, or a gather, can hold a race or gather of bare reads only through a coroutine."""
    kind = random.choice(("leaf", "race", "race", "gather", "then")) if depth else "leaf"
    if kind == "leaf":
        leaves = (*LEAVES, NAP, LATE, FRESH)
        return tasks.pop() if tasks and random.random() < 0.4 else random.choice(leaves)
    if kind == "then":
        return kind, *[_random_await(random, depth - 1, []) for _ in range(random.randint(1, 2))]
    width = random.randint(2, 3)
    branch = kind, *[_random_branch(random, depth - 1, tasks, kind == "race") for _ in range(width)]
    return branch if may_combine else ("then", branch)
