"""Servers on loopback, and worker processes, that last for one run."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

HOST = "127.0.0.1"
DELAY_MS = float(os.environ.get("BENCH_DELAY_MS", "0"))

running = ExitStack()  # Closing it stops them all.


def binary(name: str, variable: str) -> str:
    # Debian keeps PostgreSQL's programs off the PATH.
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    path = os.pathsep.join([os.environ["PATH"], *debian])
    found = shutil.which(os.environ.get(variable, name), path=path)
    if found is None:
        raise FileNotFoundError(f"put {name} on PATH or set {variable}")
    return os.path.abspath(found)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [s.getsockname()[1] for s in sockets]


async def serve(
    command: Sequence[str],
    port: int,
    workdir: Path,
    env: Mapping[str, str] = {},
    user: str | None = None,
) -> None:
    """Start a server, and wait until it listens on `port`."""
    log = workdir / f"server-{port}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=workdir,
            env={"PATH": os.environ["PATH"], "DO_NOT_TRACK": "1", **env},
            stdout=output,
            stderr=output,
            user=user,
            start_new_session=True,
        )
    running.callback(_stop, process)
    while process.poll() is None:
        with suppress(OSError), socket.create_connection((HOST, port)):
            return
        await asyncio.sleep(0.01)
    raise RuntimeError(f"{command[0]} exited: {log.read_text()[-2000:]}")


def worker(*arguments: str) -> None:
    """Run a Python module, in this folder, until the run ends."""
    command = [sys.executable, "-B", "-m", *arguments]
    process = subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True)
    running.callback(_stop, process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


async def postgres(workdir: Path, delay_ms: float = DELAY_MS) -> str:
    """Start a fresh PostgreSQL with its default durability; return its URL.

    With `delay_ms`, the URL leads through a proxy that adds that much to each round trip.
    """
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    if user:
        shutil.chown(workdir, user)
    initdb = [binary("initdb", "INITDB_BIN"), "-D", "pg", "-U", "bench", "-A", "trust", "-N"]
    subprocess.run(initdb, cwd=workdir, user=user, check=True, capture_output=True)
    (port,) = free_ports(1)
    command = [binary("postgres", "POSTGRES_BIN"), "-D", "pg", "-h", HOST, "-p", str(port)]
    await serve([*command, "-k", ""], port, workdir, user=user)
    while "ready" not in (workdir / "pg" / "postmaster.pid").read_text():
        await asyncio.sleep(0.01)
    if delay_ms:
        (front,) = free_ports(1)
        proxy = [sys.executable, "-B", str(Path(__file__).with_name("delay.py"))]
        await serve([*proxy, str(front), str(port), str(delay_ms)], front, workdir)
        port = front
    return f"postgresql://bench@{HOST}:{port}/postgres"
