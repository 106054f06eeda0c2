import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import perdure

SITE = """
import asyncio, perdure

client = perdure.connect_sync({url!r})
other = perdure.connect_sync({url!r})
ref = client.spawn("absent", id="x", exist_ok=True)

def application(environ, start_response):
    if environ["PATH_INFO"] == "/wait":
        next(info for info in ref.watch(timeout=30) if info.unread == 8)
    else:
        other.ref("x").send("inbox", 1)
    assert asyncio._get_running_loop() is None  # Or Django would refuse to use its database.
    start_response("200 OK", [])
    return []
"""


@pytest.mark.parametrize("preload", [["--preload"], []])
def test_gunicorns_gevent_worker_serves_requests_side_by_side(store_url, tmp_path, preload):
    (tmp_path / "web.py").write_text(SITE.format(url=store_url))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "-b", f"fd://{fd}", *preload]
        command += ["--graceful-timeout=5", "--no-control-socket", "web"]
        server = subprocess.Popen(
            command, cwd=tmp_path, pass_fds=[fd], stderr=subprocess.PIPE, text=True
        )
    try:
        with ThreadPoolExecutor(9) as pool, httpx.Client(timeout=20, trust_env=False) as http:
            answers = pool.map(http.get, [f"{base}/wait", *[f"{base}/send"] * 8])
            assert [answer.status_code for answer in answers] == [200] * 9
    finally:
        server.terminate()
        log = server.communicate()[1]
    assert "Traceback" not in log and "SIGKILL" not in log, log
    with perdure.connect_sync(store_url) as client:
        assert client.ref("x").info().unread == 8


@pytest.mark.parametrize("imports", ["monkey.patch_all(); import perdure", "import perdure"])
def test_greenlets_share_clients_and_close_them(store_url, tmp_path, imports):
    script = f"""
import gevent, os
from gevent import monkey
{imports}
client = perdure.connect_sync({store_url!r})
monkey.is_module_patched("threading") or monkey.patch_all()
ref = client.spawn("absent", id="x")
with perdure.connect_sync({store_url!r}) as other:
    waiter = gevent.spawn(next, (info for info in ref.watch() if info.unread == 20))
    sends = [gevent.spawn(other.ref("x").send, "inbox", n) for n in range(20)]
    gevent.joinall([waiter, *sends], raise_error=True)
if not os.fork():
    ref.send("inbox", 0)
    os._exit(0)
os.wait()
print(ref.info().unread)
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert (done.stdout, done.stderr) == ("21\n", ""), done.stderr
