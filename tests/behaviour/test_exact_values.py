"""G14 on each road that a value takes, and in each view of it."""

from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pydantic
import pytest
from behaviour.harness import briefly, once, recorded, until

import perdure
import perdure.testing

pytestmark = pytest.mark.anyio

VALUE = {1: Decimal("1.10"), "at": datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Oslo"))}
SHOWN = {"1": "1.10", "at": "2027-03-27T09:00:00+01:00"}


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None


@briefly
async def test_g14_code_gets_exact_values_and_views_show_json(rig, app):
    @app.activity
    def echo(value) -> dict:
        return value

    @app.actor
    async def relay(ctx):
        request = await ctx.receive_request("in")
        ctx.kv["it"] = await ctx.run(echo, request.value)
        ctx.set_status(ctx.kv["it"])
        request.reply(ctx.kv["it"])
        return (await ctx.kv_of(ctx.id))["it"]

    async with rig.open(app) as rt, rig.connect() as client:
        ref = await rt.spawn(relay)
        await ref.send("unread", VALUE)
        assert [message.value for message in await ref.peek()] == [SHOWN]
        given = await ref.ask("in", VALUE), await client.ref(ref.id).result()
        assert repr([*given, await ref.wait_for_kv("it")]) == repr([VALUE] * 3)
        assert await ref.kv() == {"it": SHOWN}
        assert (await ref.info()).custom_status == SHOWN
        assert (await recorded(ref, "activity"))[0].value == [SHOWN]


@once
async def test_g14_in_an_entitys_fields_calls_and_alarms(rig, app):
    @app.entity
    @dataclass
    class Recent:
        seen: deque[str] = field(default_factory=lambda: deque(maxlen=2))

        def note(self, ctx, patch: Patch, value, again: bool) -> None:
            self.seen.append(repr((patch.model_dump(exclude_unset=True), value)))
            if again:
                ctx.alarm("again", 0, Recent.note, patch, value, False)

    async with rig.open(app) as rt:
        recent = rt.entity(Recent, "k")
        await recent.ask(Recent.note, Patch(), None, False)
        await recent.ask(Recent.note, Patch(name="Bob"), VALUE, True)

        async def rung():
            return [*(await recent.state()).seen] == [repr(({"name": "Bob"}, VALUE))] * 2

        await until(rung)


@once
async def test_g14_an_entitys_field_that_cannot_be_stored_is_refused_at_first_use(rig, app):
    @app.entity
    class Vault(pydantic.BaseModel):
        key: pydantic.SecretStr | None = None

        def open(self, ctx) -> None: ...

    async with rig.open(app) as rt:
        with pytest.raises(perdure.UsageError, match=r"Vault cannot be stored: .* field key"):
            await rt.entity(Vault, "k").tell(Vault.open)
        assert [info async for info in rt.list()] == []


@once
async def test_g14_in_a_schedules_arguments(app):
    ran = []

    @app.activity
    def job(patch: Patch, value) -> None:
        ran.append((patch.model_fields_set, repr(value)))

    async with perdure.testing.open(app) as rt:
        arguments = "s", job, Patch(name="Bob"), VALUE
        assert [await rt.schedule(*arguments, cron="* * * * *") for _ in "12"] == [True, False]
        assert [each.args async for each in rt.schedules()] == [
            [{"name": "Bob", "email": None}, SHOWN]
        ]
        await rt.advance(61)
    assert ran[0] == ({"name"}, repr(VALUE))
