"""What a process of the pool runs: one attempt after another, until its worker is gone."""

import fcntl
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from dataclasses import fields
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Self

from perdure.definitions.importing import Source, load
from perdure.journal.errors import PayloadError, UsageError
from perdure.journal.failures import decisive
from perdure.journal.limits import Limits
from perdure.journal.signature import Signature
from perdure.plugins.hookspecs import Attempt
from perdure.runtime.current import CURRENT, ActivityContext
from perdure.runtime.link import Call, Load, Raised, Run, Unstorable
from perdure.runtime.progress import DONE, Done


class Worker:
    """The worker, as its process sees it."""

    def __init__(self, link: Connection) -> None:
        self._link = link
        self._lock = threading.RLock()  # The activity may have threads of its own.
        self._listening = False

    def call(self, name: str, data: bytes = b"") -> bytes:
        """Call one of the services that `processes.py` offers, and wait for its answer."""
        with self._lock:
            if not self._listening:
                raise UsageError("the worker can be called only by a running attempt's own process")
            self._link.send(Call(name, data))
            answer: bytes | Raised = self._link.recv()
        if isinstance(answer, Raised):
            raise answer.copy()
        return answer

    def serve(self) -> NoReturn:
        answer: bytes | Raised | Unstorable
        while True:
            request = self._link.recv()
            self._listening = True
            if isinstance(request, Load):
                source, answer = request.source, _load(request)
            else:
                answer = Context().run(_run, self, source, request)
            for stream in (sys.stdout, sys.stderr):  # The process will end by being killed.
                with suppress(OSError, ValueError):
                    stream.flush()
            with self._lock:
                self._listening = False
                self._link.send(answer)

    def forget(self) -> None:
        """In a fork, whose copy of the link would hide this process's death from the worker."""
        self._lock, self._listening = threading.RLock(), False
        self._link.close()


class _Unavailable:
    def __init__(self, name: str, remedy: str) -> None:
        self._message = (
            f"current_activity().{name} is an object of the worker's, which an activity with "
            f"process=True cannot reach. {remedy}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(self._message)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise UsageError(self._message)

    __getitem__ = __call__ = __bool__ = __iter__ = _refuse


_NO_CLIENT = _Unavailable("client", "Use perdure.connect_sync")
_NO_DEPS = _Unavailable("deps", "Pass what it needs as arguments")


class _Around:
    """An attempt's `Surroundings` and its `Recorder`."""

    deps: Any = _NO_DEPS

    def __init__(self, worker: Worker, limits: Limits) -> None:
        self._worker, self.limits = worker, limits

    def client(self, blocking: bool) -> Any:
        return _NO_CLIENT

    def now(self) -> int:
        return time.time_ns() // 1000

    async def in_thread(self, function: Callable[[], Any]) -> Any:
        return function()

    def recorder(self, context: ActivityContext) -> Self:
        context.recording = self
        return self

    def is_on_loop(self) -> bool:
        return False

    def add(self, stream: str, path: str, payload: bytes) -> Done:
        self.blocking("add", stream, path, payload)
        return DONE

    def blocking(self, method: str, *args: Any) -> Any:
        return pickle.loads(self._worker.call("record", pickle.dumps((method, args))))


class _Forwarding(logging.Handler):
    """Gives the worker the records for which importing the user's code set up no handler here."""

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(not isinstance(h, _Forwarding | logging.NullHandler) for h in logger.handlers):
                return
            logger = logger.parent
        try:
            text = self.format(record)
            plain = {k: v for k, v in vars(record).items() if type(v) in (str, int, float, bool)}
            self._worker.call("log", pickle.dumps(plain | {"msg": text, "exc_text": None}))
        except UsageError:  # From a fork, or from a thread that has outlived its attempt.
            print(text, file=sys.stderr)
        except Exception:
            self.handleError(record)


def main() -> None:
    link, lifeline = map(int, sys.argv[1:3])
    os.set_inheritable(link, False)
    os.set_inheritable(lifeline, False)
    _die_with_worker(lifeline)
    worker = Worker(connection := Connection(link))
    os.register_at_fork(after_in_child=worker.forget)
    logging.getLogger().addHandler(_Forwarding(worker))
    with suppress(EOFError, ConnectionError):
        sys.argv = connection.recv()
        worker.serve()


def _die_with_worker(lifeline: int) -> None:
    """Kill this process, and those that it starts, when the pipe's other end closes."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":  # The kernel does it, even while C code keeps the GIL from `watch`.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="perdure-lifeline", daemon=True).start()


def _load(request: Load) -> bytes | Raised:
    logging.getLogger().setLevel(request.log_level)
    try:
        _loaded(request.source)
    except BaseException as error:
        return Raised.of(error)
    return b""


def _run(worker: Worker, source: Source, request: Run) -> bytes | Raised | Unstorable:
    function, signature = _loaded(source)
    try:
        args, kwargs = signature.decode(request.arguments)
        attempt: Any = [getattr(request.attempt, each.name) for each in fields(Attempt)]
        attempt += _Around(worker, request.limits), True
        CURRENT.set(ActivityContext(*attempt))
        value = function(*args, **kwargs)
    except BaseException as error:
        classes = _family(Exception)
        declared = tuple({c for c in classes if (c.__module__, c.__qualname__) in request.raises})
        return Raised.of(decisive(error, declared), declared)
    try:
        return signature.encode_result(value)
    except PayloadError as error:
        return Unstorable(str(error))


@cache
def _loaded(source: Source) -> tuple[Callable[..., Any], Signature]:
    function = load(source)
    return function, Signature(function)


def _family(cls: type[Exception]) -> Iterator[type[Exception]]:
    yield cls
    for subclass in type.__subclasses__(cls):
        yield from _family(subclass)
