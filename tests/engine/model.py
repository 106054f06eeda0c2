"""What the guarantees say that a small program does. It imports nothing of perdure's.

It sees all mail at once, and finds the next input by looking at every open wait. It has no journal,
no turns and no pages, so none of those can change what it predicts.

A program is a tuple of statements:

    ("hold", branch)      keep the branch in a task, in place of any earlier one
    ("drop",)             cancel that task
    ("continue",)         continue as new, at the next statement
    ("timeout", branch)   await the branch under a timeout
    branch                await it

A branch is ("race", *branches), ("gather", *branches), ("then", *statements) for a coroutine,
("held",) for the task, ("signal", name), ("sleep", seconds), ("run",), or a read of a queue:
("receive", q), ("many", q), ("try", q) or ("request", q), which all take whole numbers.
("earlier",) is the task before the held one.
A signal wait may have an option: ("signal", name, "late") or ("signal", name, "fresh").
"""

from collections import deque
from dataclasses import dataclass

READS = ("receive", "many", "try", "request")
BATCH = 2
PATIENCE = 150  # Of a timeout.
CANCELLED, TIMED_OUT, EMPTY = "cancelled", "timed out", "empty"


@dataclass(eq=False)
class Mail:
    time: int
    to: object  # The name of a queue or signal, or the wait for an activity.
    value: object


class Model:
    def __init__(self, program):
        self.program = program
        self.log = []  # Each await's outcome and time, in order.
        self.mail, self.dead = [], []
        self.carried = []  # How many were unread at each continue-as-new.
        self.stale = set()  # The signals whose last wait timed out, with none opened since.
        self.cancels = self.inputs = 0
        self.cancel_before_start = False  # And it has yet to await anything.
        self.ready = deque()
        self.now = self.reached = 0  # The worker's time, and that of the latest input taken.
        self.timer = None  # The deadline of the timer that caused what is happening, if one did.
        self.root, self.resume_at, self.ended = None, 0, False
        self.waits, self.jobs, self.scripts, self.tasks = [], [], [], []

    @property
    def unread(self):
        return [mail.value for mail in self.mail if isinstance(mail.to, str)]

    def work(self, now):
        """A worker runs the actor until it is blocked."""
        self.now = now
        while not self.ended:
            self.timer, self.inputs = None, self.inputs + 1
            self.cancel_before_start = self.root is None and self.cancels > 0
            if self.root is None:
                self.root = Script(self, self.program[self.resume_at :], None)
                self.root.open()
            elif self.cancels and not self.root.cancelled and self.root in self.scripts:
                self.cancels -= 1
                self.root.stop(False)
            elif offers := list(self._offers()):
                min(offers, key=lambda offer: offer[:2])[2]()
            else:
                return
            while self.ready:
                self.ready.popleft()()
            if not self.scripts:
                self._end()

    def _end(self):
        if not self.root.steps:
            self.ended = True
            return
        self.resume_at = len(self.program) - len(self.root.steps) + 1
        self.mail = [mail for mail in self.mail if isinstance(mail.to, str)]
        self.carried.append(len(self.mail))
        self.root, self.waits, self.jobs, self.tasks = None, [], [], []

    def _offers(self):
        """Each input that could come next: its time, its wait's rank, and how to apply it."""
        for rank, wait in enumerate(self.waits):
            if (offer := wait.offer()) is not None:
                yield offer[0], rank, offer[1]
        for name in self.stale:
            if mail := self.first(name):
                yield mail.time, -1, lambda mail=mail: self.dead.append(self.take(mail))

    def first(self, to):
        return next((mail for mail in self.mail if mail.to == to), None)

    def take(self, mail):
        self.mail.remove(mail)
        self.reached = max(self.reached, mail.time)
        return mail.value

    def node(self, branch, parent):
        kind = branch[0]
        if kind == "then":
            return Script(self, branch[1:], parent)
        if kind in ("held", "earlier"):
            return self.tasks[-1 if kind == "held" else -2].waiter(parent)
        return (Read if kind in READS else NODES[kind])(self, branch, parent)


class Wait:
    """`stop` says whether it has stopped. If not, it reports to its parent when it has."""

    def __init__(self, model, branch, parent):
        self.model, self.branch, self.parent = model, branch, parent

    def open(self):
        self.since = self.model.now
        self.model.waits.append(self)

    def stop(self, timed_out):
        self.model.waits.remove(self)
        return True

    def finish(self, outcome):
        self.model.waits.remove(self)
        self.parent.hear(self, outcome)


class Sleep(Wait):
    def offer(self):
        deadline = self.since + self.branch[1]
        return (deadline, lambda: self._fire(deadline)) if deadline <= self.model.now else None

    def _fire(self, deadline):
        self.model.timer, self.model.reached = deadline, max(self.model.reached, deadline)
        self.finish(None)


class Run(Wait):
    stopping = False

    def open(self):
        super().open()
        self.model.jobs.append(self)

    def stop(self, timed_out):
        self.stopping = True
        return False

    def offer(self):
        if mail := self.model.first(self):
            return mail.time, lambda: self._end(self.model.take(mail))

    def _end(self, value):
        self.finish(CANCELLED if self.stopping else value)


class Signal(Wait):
    def open(self):
        super().open()
        self.model.stale.discard(self.branch[1])
        self.opened_by = self.model.inputs
        self.deaf_until = self.model.reached if "fresh" in self.branch else 0

    def stop(self, timed_out):
        super().stop(timed_out)
        waited = self.opened_by < self.model.inputs
        if timed_out and waited and "late" not in self.branch and not self._fellows():
            self.model.stale.add(self.branch[1])
        return True

    def offer(self):
        if mail := self.model.first(self.branch[1]):
            return mail.time, lambda: self._deliver(mail)

    def _fellows(self):
        return [wait for wait in self.model.waits if wait.branch[:2] == self.branch[:2]]

    def _deliver(self, mail):
        value = self.model.take(mail)
        hearers = [wait for wait in self._fellows() if mail.time > wait.deaf_until]
        if not hearers:
            self.model.dead.append(value)
        for wait in hearers:
            if wait in self.model.waits:
                wait.finish(value)


class Read(Wait):
    task = None  # That it reads for.

    def fits(self, mail):
        return isinstance(mail.value, int)

    def offer(self):
        model = self.model
        if (mail := model.first(self.branch[1])) is None:
            return (self.since, lambda: self.finish(EMPTY)) if self.branch[0] == "try" else None
        if self.fits(mail):
            return mail.time, lambda: self.finish(self.take(mail))
        return mail.time, lambda: model.dead.append(model.take(mail))

    def take(self, mail):
        values = [self.model.take(mail)]
        if self.branch[0] != "many":
            return values[0]
        while len(values) < BATCH and (mail := self.model.first(mail.to)) and self.fits(mail):
            self.model.mail.remove(mail)
            values.append(mail.value)
        return values

    def finish(self, outcome):
        if self.task is not None:
            self.task.hear(self, outcome)
        super().finish(outcome)


class Together(Wait):
    """The bare reads of a gather."""

    def __init__(self, model, reads, parent):
        super().__init__(model, ("together",), parent)
        self.reads = reads

    def offer(self):
        plan, time = [], 0
        for queue in dict.fromkeys(read.branch[1] for read in self.reads):
            reads = [read for read in self.reads if read.branch[1] == queue]
            if reads[0].branch[0] == "try":
                time = max(time, self.since)
            for mail in self.model.mail:
                if reads and mail.to == queue:
                    reader = next((read for read in reads if read.fits(mail)), None)
                    plan.append((reader, mail))
                    reads = [read for read in reads if read is not reader]
                    time = time if reads else max(time, mail.time)
            if reads and reads[0].branch[0] != "try":
                return None
        return time, lambda: self._take(plan)

    def _take(self, plan):
        outcomes = dict.fromkeys(self.reads, EMPTY)
        for reader, mail in plan:
            if reader is None:
                self.model.dead.append(self.model.take(mail))
            else:
                outcomes[reader] = reader.take(mail)
        for read, outcome in outcomes.items():
            if read.task is not None:
                read.task.hear(read, outcome)
        self.finish(outcomes)


class Task:
    def __init__(self, model, branch):
        self.model, self.branch = model, branch
        self.done, self.cancelled, self.node, self.joins = False, False, None, []
        if model.cancel_before_start:
            self.cancel()
        elif branch[0] in ("signal", "sleep", "run"):
            self._open()
        elif branch[0] not in READS:
            model.ready.append(self._open)

    def _open(self):
        if not self.cancelled:
            self.node = self.model.node(self.branch, self)
            self.node.open()

    def waiter(self, parent):
        if self.done or self.branch[0] not in READS:
            return Join(self, parent)
        read = Read(self.model, self.branch, parent)
        read.task = self
        return read

    def cancel(self):
        if not self.done and not self.cancelled:
            self.cancelled = True
            if self.node is None or self.node.stop(False):
                self.hear(None, CANCELLED)

    def hear(self, node, outcome):
        self.done, self.time, self.timer = True, self.model.reached, self.model.timer
        self.outcome = CANCELLED if self.cancelled and self.branch[0] != "then" else outcome
        while self.joins:
            join = self.joins.pop(0)
            join.parent.hear(join, self.outcome)


class Join(Wait):
    def __init__(self, task, parent):
        super().__init__(task.model, ("held",), parent)
        self.task = task

    def open(self):
        if not self.task.done:
            self.task.joins.append(self)
        elif self._racing():  # Something else may have been ready before it.
            super().open()
        else:
            self.parent.hear(self, self.task.outcome)

    def _racing(self):
        parent = self.parent
        while type(parent) is Gather:
            parent = parent.parent
        return type(parent) is Race

    def stop(self, timed_out):
        (self.task.joins if self in self.task.joins else self.model.waits).remove(self)
        return True

    def offer(self):
        return self.task.time, self._win

    def _win(self):
        self.model.timer = self.task.timer
        self.finish(self.task.outcome)


class Race:
    def __init__(self, model, branch, parent):
        self.model, self.parent = model, parent
        self.nodes = [model.node(inner, self) for inner in branch[1:]]
        self.running, self.over, self.owed = [], False, False

    def open(self):
        for node in self.nodes:
            self._start(node)

    def _start(self, node):
        if not self.over:
            self.running.append(node)
            node.open()

    def stop(self, timed_out):
        self.owed = not self._stop_all(timed_out)
        return not self.owed

    def _stop_all(self, timed_out):
        if not self.over:
            self.over = True
            self.running = [node for node in self.running if not node.stop(timed_out)]
        return not self.running

    def hear(self, node, outcome):
        self.running.remove(node)
        if not self.over:
            self._branch_ended(node, outcome)
        elif self.owed and not self.running:
            self.parent.hear(self, CANCELLED)

    def _branch_ended(self, node, outcome):
        self._stop_all(self.model.timer is not None)
        won = outcome if outcome == CANCELLED else (self.nodes.index(node), outcome)
        self.parent.hear(self, won)


class Gather(Race):
    def open(self):
        self.outcomes, self.opening = {}, True
        for node in self.nodes:
            if not isinstance(node, Read):
                self._start(node)
        self.opening = False
        self._go_on()

    def _branch_ended(self, node, outcome):
        if outcome == CANCELLED:
            if self.stop(False):
                self.parent.hear(self, CANCELLED)
            return
        self.outcomes |= outcome if isinstance(node, Together) else {node: outcome}
        if self.opening or self.running:
            return
        if len(self.outcomes) == len(self.nodes):
            self._go_on()
        else:
            self.model.ready.append(self._go_on)

    def _go_on(self):
        if self.over or self.running:
            return
        if reads := [node for node in self.nodes if node not in self.outcomes]:
            self._start(Together(self.model, reads, self))
        else:
            self.over = True
            self.parent.hear(self, [self.outcomes[node] for node in self.nodes])


class Script:
    """A coroutine. The root notes a cancellation and goes on; any other ends there."""

    def __init__(self, model, steps, parent):
        self.model, self.steps, self.parent = model, list(steps), parent
        self.cancelled, self.interruption = False, None
        self.awaited = self.alarm = None

    def open(self):
        self.model.scripts.append(self)
        self._go_on(None)

    def _go_on(self, last):
        model = self.model
        while self.steps and self.steps[0] != ("continue",):
            step = self.steps.pop(0)
            if step[0] == "hold":
                model.tasks.append(Task(model, step[1]))
            elif step[0] == "drop":
                model.tasks[-1].cancel()
            else:
                return self._await(step)
        self._end(last)

    def _await(self, step):
        if (model := self.model).cancel_before_start:
            model.cancels, model.inputs, self.cancelled = model.cancels - 1, model.inputs + 1, True
            model.cancel_before_start = False
            return self._wake(CANCELLED)
        if self.interruption:
            self.interruption = None
            return self._wake(CANCELLED)
        if step[0] == "timeout":
            self.alarm, step = Sleep(self.model, ("sleep", PATIENCE), self), step[1]
            self.alarm.open()
        self.awaited = self.model.node(step, self)
        self.awaited.open()

    def _wake(self, outcome):
        if self.alarm is not None:
            self.alarm.stop(False)
            self.alarm = None
        self.model.log.append((outcome, self.model.now))
        if outcome == CANCELLED and self.parent is not None:
            self._end(CANCELLED)
        else:
            self._go_on(outcome)

    def _end(self, outcome):
        self.model.scripts.remove(self)
        if self.parent is not None:
            self.parent.hear(self, outcome)
        else:
            self.model.ready.append(lambda: [task.cancel() for task in self.model.tasks])

    def hear(self, node, outcome):
        if node is self.alarm:
            self.alarm = None
            return self._interrupt(TIMED_OUT, True)
        outcome, self.awaited, self.interruption = self.interruption or outcome, None, None
        self.model.ready.append(lambda: self._wake(outcome))

    def stop(self, timed_out):
        if not self.cancelled:
            self.cancelled = True
            self._interrupt(CANCELLED, timed_out)
        return False

    def _interrupt(self, interruption, timed_out):
        if self.interruption:
            self.interruption = CANCELLED
            return
        self.interruption = interruption
        if self.awaited is not None and self.awaited.stop(timed_out):
            self.hear(self.awaited, None)


NODES = {"signal": Signal, "sleep": Sleep, "run": Run, "race": Race, "gather": Gather}
