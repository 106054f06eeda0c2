"""What `show` says of entities, schedules and the work of other actors."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest
from cli import shop
from cli.running import data, text
from postgres_server import wait_until

import perdure
from perdure import Context

app = perdure.App()
app.include(shop.app)


@app.entity
@dataclass
class Lamp:
    colour: str = "white"

    def paint(self, ctx: Context, colour: str, until: float = 0) -> None:
        self.colour = colour
        if until:
            ctx.alarm("fade", until, self.paint, "grey")


@app.actor
async def both(ctx: Context, troubled: str) -> None:
    await ctx.gather(ctx.call(troubled, id="troubled"), ctx.call("approval", id="patient"))


@pytest.fixture
def store(tmp_path, serving):
    with serving(app, path := tmp_path / "store.db"):
        yield path


def shown(store, id):
    return " ".join(text("show", store, id).split())


def test_it_shows_an_entitys_state_and_alarms(store):
    text("spawn", store, "Lamp", "--id", "Lamp:hall")
    text("ask", store, "Lamp:hall", "calls", '{"method": "paint", "args": ["red"]}')
    assert 'State colour "red" Waiting for' in shown(store, "Lamp:hall")
    text("ask", store, "Lamp:hall", "calls", '{"method": "paint", "args": ["blue", 3600]}')
    assert 'State colour "blue" Alarms fade' in shown(store, "Lamp:hall")
    text("terminate", store, "Lamp:hall")
    lamp = data("show", store, "Lamp:hall")
    [alarm] = lamp["alarms"]
    left = datetime.fromisoformat(alarm.pop("due")) - datetime.fromisoformat(lamp["created"])
    assert timedelta(hours=1) <= left < timedelta(hours=2)
    assert alarm == {"name": "fade", "method": "paint", "args": ["grey"]}
    assert (lamp["state"], lamp["arguments"]) == ({"colour": "blue"}, None)


def test_another_actor_with_such_an_id_has_arguments_and_no_state(store):
    text("spawn", store, "echo", '{"a": 1}', "--id", "echo:x")
    assert 'arguments [{"a":1}]' in shown(store, "echo:x")
    assert data("show", store, "echo:x")["state"] is None


@pytest.mark.parametrize(
    ("child", "matter"), [("payment", "is retrying an activity"), ("absent", "waits for a worker")]
)
def test_it_points_to_the_child_that_is_in_trouble(store, child, matter):
    text("spawn", store, "both", f'"{child}"', "--id", "parent")
    wait_until(lambda: f"held up by troubled, which {matter}" in shown(store, "parent"), matter)


def test_it_points_to_the_run_that_holds_up_a_schedule(store):
    with perdure.connect_sync(store) as client:
        client.schedule("s", "approval", cron="* * * * * *")
    held = "Its next run is held up by schedule:s/"
    wait_until(lambda: held in shown(store, "schedule:s"), "its first run has begun")


@pytest.mark.parametrize("arguments", [(), ("5",)])
def test_it_does_not_blame_the_code_for_the_arguments_of_a_spawn(store, arguments):
    text("spawn", store, "doomed", *arguments, "--id", "misfit")
    wait_until(lambda: "is stalled" in shown(store, "misfit"), "it stalls")
    assert "If the arguments of its spawn are at fault" in shown(store, "misfit")
