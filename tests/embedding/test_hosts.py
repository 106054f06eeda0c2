"""Real hosts: a terminal's Ctrl-C, FastAPI, a trio nursery, and pytest's two async plugins."""

import shlex
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx
import pytest
import trio
import uvicorn
from embedding.guest import PATIENCE, app, collect, until
from fastapi import FastAPI, Request

import perdure

HERE = Path(__file__).parent


@pytest.mark.parametrize("moment", ["any", "after a commit"])
@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])
def test_ctrl_c_ends_a_host_whose_work_never_would(store, loop, moment):
    command = [sys.executable, "-W", "error", HERE / "stubborn_host.py", store, loop, moment]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as host:
        try:
            assert host.stdout.readline() == "ready\n"
            if moment == "any":
                host.send_signal(signal.SIGINT)
            _, complaints = host.communicate(timeout=PATIENCE)
        finally:
            host.kill()
    assert (host.returncode, complaints) == (130, ""), complaints
    with perdure.connect_sync(store) as client:
        stats = client.stats()
    assert (stats.workers, stats.activities, stats.actors["stalled"]) == (0, 2, 0)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True})])
async def test_a_fastapi_lifespan_under_uvicorn(store):
    @asynccontextmanager
    async def lifespan(api):
        async with app.open(store) as rt:
            yield {"rt": rt}

    api = FastAPI(lifespan=lifespan)

    @api.post("/{text}")
    async def post(request: Request, text: str) -> list[str]:
        ref = await request.state.rt.spawn(collect, id="notes", exist_ok=True)
        return await ref.ask("inbox", text)

    for texts in (["one"], ["one", "two"]):
        server = uvicorn.Server(uvicorn.Config(api, port=0, log_config=None))
        async with anyio.create_task_group() as group, httpx.AsyncClient(trust_env=False) as web:
            group.start_soon(server.serve)
            await until(lambda server=server: server.started)
            _, port = server.servers[0].sockets[0].getsockname()
            answer = await web.post(f"http://127.0.0.1:{port}/{texts[-1]}", timeout=PATIENCE)
            assert answer.json() == texts
            server.should_exit = True


def test_a_service_in_a_trio_nursery_ends_with_its_failing_sibling(store):
    async def service(task_status):
        async with app.open(store) as rt:
            task_status.started(rt)
            await rt.serve()

    async def main():
        async with trio.open_nursery() as nursery:
            rt = await nursery.start(service)
            ref = await rt.spawn(collect)
            raise LookupError(await ref.ask("inbox", "hello"))

    with pytest.RaisesGroup(pytest.RaisesExc(LookupError, match="hello")):
        trio.run(main)
    with perdure.connect_sync(store) as client:
        assert client.stats().workers == 0


@pytest.mark.parametrize(
    ("plugin", "other", "count"), [("anyio", "asyncio", 6), ("asyncio", "anyio", 3)]
)
def test_fixtures_of_an_async_pytest_plugin(tmp_path, plugin, other, count):
    settings = [f"pythonpath = {shlex.quote(str(HERE.parent))}"]
    if plugin == "asyncio":
        settings.append("asyncio_default_fixture_loop_scope = function")
    (tmp_path / "pytest.ini").write_text("\n".join(["[pytest]", *settings]))
    (tmp_path / "test_it.py").write_text((HERE / f"{plugin}_fixtures.py").read_text())
    command = [sys.executable, "-I", "-m", "pytest", "-p", f"no:{other}", "-W", "error", "-q"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"{count} passed" in ran.stdout and ran.returncode == 0, ran.stdout + ran.stderr
