"""`show` names the limit that an actor or its activity waits for."""

import anyio
import pytest
from cli.running import text
from postgres_server import wait_until

import perdure

app = perdure.App()


@app.activity(concurrency=1)
async def endless() -> None:
    await anyio.sleep_forever()


@app.actor(group_concurrency=1)
async def report(ctx: perdure.Context) -> None:
    await ctx.gather(ctx.run(endless), ctx.run(endless))


@pytest.fixture
def store(tmp_path, serving):
    with serving(app, path := tmp_path / "store.db"):
        yield path


def test_it_names_the_limit_and_the_group(store):
    with perdure.connect_sync(store) as client:
        first, _ = [client.spawn(report, id=id, group="acme") for id in ("first", "second")]
        wait_until(lambda: any(each.running for each in first.activities()), "it runs")
        shown = [" ".join(text("show", store, id).split()) for id in ("first", "second")]
        first.terminate()
        client.ref("second").terminate()
    assert "concurrency=1" in shown[0] and "group_concurrency" not in shown[0]
    assert "group_concurrency=1" in shown[1] and "'acme'" in shown[1]
