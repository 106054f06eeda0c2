"""The pool of processes for activities with `process=True`. `child.py` is what they run."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import fields
from functools import partial
from typing import Any, Final, TypeAlias
from weakref import WeakSet

from perdure.definitions.activity import Activity
from perdure.definitions.importing import source_for
from perdure.journal.errors import PayloadError
from perdure.plugins.hookspecs import Attempt
from perdure.runtime.current import current_activity
from perdure.runtime.environment import Environment
from perdure.runtime.link import Call, Load, Raised, Run, Unstorable
from perdure.runtime.running import NeverBegan, Running

Services: TypeAlias = Mapping[str, Callable[[bytes], bytes]]  # What a process may call, by name.

_START: Final = (
    "import sys; sys.path[:] = sys.argv[3:]; from perdure.runtime.child import main; main()"
)
_DYING: Final = 0.1  # Seconds for which the event loop waits for a killed process to go.


class ProcessDied(Exception):
    """An activity's process ended in the middle of an attempt."""


class _Process:
    def __init__(self) -> None:
        from multiprocessing import Pipe  # Here, as most workers have no use for the import.

        self._link, far_link = Pipe()
        far_lifeline, self._lifeline = Pipe(duplex=False)  # When it closes, the process dies.
        _PROCESSES.add(self)
        with far_link, far_lifeline:
            fds = far_link.fileno(), far_lifeline.fileno()
            command = [sys.executable, "-c", _START, *map(str, [*fds, *sys.path])]
            # In a session of its own, so that Ctrl-C misses it and a kill takes what it started.
            self._popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=fds, start_new_session=True
            )
        self._link.send(sys.argv)

    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def run(self, request: Load | Run, services: Services) -> bytes | Raised | Unstorable:
        try:
            self._link.send(request)
            while isinstance(message := self._link.recv(), Call):
                self._link.send(_serve(services, message))
        except (EOFError, OSError):
            self.kill()
            raise ProcessDied(f"the activity's process {_ending(self._popen.wait())}") from None
        answer: bytes | Raised | Unstorable = message
        return answer

    def kill(self) -> None:
        if self._popen.returncode is None and not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):  # It has ended by itself.
                os.killpg(self._popen.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(_DYING)

    def disown(self) -> None:
        self._link.close()
        self._lifeline.close()


class Processes:
    """One for each core at most, started when needed and kept. A thread waits for each attempt."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._changed = threading.Condition()
        self._queue: deque[Running] = deque()
        self._busy: dict[Running, _Process] = {}
        self._idle: list[_Process] = []

    async def reserve(self, running: Running, activity: Activity[..., Any]) -> _Process:
        """Wait until a process is free, and has imported the function."""
        source = source_for(activity.function)

        def in_thread() -> _Process:
            process = self._take(running)
            try:
                _ask(process, running, Load(source, logging.getLogger().level))
            except BaseException:  # The process may hold a module that is half imported.
                self._cancel(running)
                raise
            return process

        running.on_cancel = partial(self._cancel, running)
        return await self._env.in_thread(in_thread)

    async def run(
        self,
        process: _Process,
        running: Running,
        activity: Activity[..., Any],
        arguments: bytes,
        around: AbstractContextManager[None],
    ) -> bytes | PayloadError:
        """The encoded result, or why it cannot be encoded."""
        context = current_activity()
        attempt = Attempt(*(getattr(context, each.name) for each in fields(Attempt)))
        raises = frozenset((cls.__module__, cls.__qualname__) for cls in activity.raises)

        def in_thread() -> bytes | PayloadError:
            with around:
                return _ask(
                    process, running, Run(arguments, attempt, context.around.limits, raises)
                )

        try:
            return await self._env.in_thread(in_thread)
        finally:
            with self._changed:
                if self._busy.pop(running, None):
                    self._idle.append(process)
                self._changed.notify_all()

    def kill_idle(self) -> None:
        with self._changed:
            idle, self._idle = self._idle, []
        for process in idle:
            process.kill()

    def _cancel(self, running: Running) -> None:
        with self._changed:
            if process := self._busy.pop(running, None):
                process.kill()
            self._changed.notify_all()

    def _take(self, running: Running) -> _Process:
        most = cores()
        with self._changed:
            self._queue.append(running)
            self._changed.wait_for(
                lambda: running.cancelled or (self._queue[0] is running and len(self._busy) < most)
            )
            self._queue.remove(running)
            self._changed.notify_all()
            if running.cancelled:
                raise NeverBegan
            self._idle = [process for process in self._idle if process.is_alive()]
            process = self._busy[running] = self._idle.pop() if self._idle else _Process()
            return process


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _ask(process: _Process, running: Running, request: Load | Run) -> bytes | PayloadError:
    answer = process.run(request, {"log": _log, "record": _record})
    if isinstance(answer, Raised):
        running.described = (error := answer.copy()), answer.stored
        raise error
    return PayloadError(answer.message) if isinstance(answer, Unstorable) else answer


def _serve(services: Services, call: Call) -> bytes | Raised:
    try:
        return services[call.name](call.data)
    except Exception as error:
        return Raised.of(error)


def _record(data: bytes) -> bytes:
    context, (method, args) = current_activity(), pickle.loads(data)
    recorder = context.around.recorder(context)
    if method != "add":
        return pickle.dumps(recorder.blocking(method, *args))
    recorder.add(*args)
    return pickle.dumps(None)


def _log(data: bytes) -> bytes:
    record = logging.makeLogRecord(pickle.loads(data))
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)
    return b""


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _close_in_fork() -> None:
    """A fork's copies of the lifelines would keep the processes alive after the worker's death."""
    for process in _PROCESSES:
        process.disown()


_PROCESSES: Final = WeakSet[_Process]()
os.register_at_fork(after_in_child=_close_in_fork)
