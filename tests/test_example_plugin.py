"""The example plugin, installed by pip and found by its entry point."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from store_tools import open_store

import perdure

PROSE = "all work and no play " * 700  # The store itself compresses values from 16 KiB.

app = perdure.App()


@app.actor
async def echo(ctx):
    while True:
        request = await ctx.receive_request("echo")
        request.reply(request.value)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    # A copy, because building leaves files in the source.
    source = shutil.copytree(Path(__file__).parents[1] / "examples/plugin", folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, source], cwd=folder, check=True
    )
    yield folder / "site"
    sys.modules.pop("perdure_frugal", None)


@pytest.fixture
def install(site, monkeypatch):
    return lambda: monkeypatch.syspath_prepend(site)


def stored_bytes(url):
    with open_store(url) as store:
        cells = (cell for _, rows in store.dump() for row in rows for cell in row)
        return sum(len(cell) for cell in cells if isinstance(cell, bytes))


@pytest.mark.anyio
async def test_it_compresses_what_is_new_and_reads_what_is_old(store_url, install):
    async def stored_after_a_run():
        async with app.open(store_url) as runtime:
            ref = await runtime.spawn(echo, id="echo", exist_ok=True)
            assert [await ref.ask("echo", text) for text in (PROSE, "short")] == [PROSE, "short"]
        return stored_bytes(store_url)

    plain = await stored_after_a_run()
    install()
    assert plain > len(PROSE) > 10 * (await stored_after_a_run() - plain)
    await stored_after_a_run()  # It replays turns of both kinds.


def test_it_refuses_messages_past_the_backlog_and_lets_signals_pass(store_url, install):
    install()
    with perdure.connect_sync(store_url) as client:
        ref = client.spawn(echo)
        ref.send_many("echo", range(999))
        with pytest.raises(perdure.SendRefused, match="999 unread messages and may have 1000"):
            ref.send_many("echo", [1, 2])
        assert ref.send("echo", "the last that fits") and ref.signal("urgent")
        assert ref.info().unread == 1001
