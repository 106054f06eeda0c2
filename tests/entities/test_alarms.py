from dataclasses import dataclass, field

import pytest

import perdure
from perdure import Context

pytestmark = pytest.mark.anyio

app = perdure.App()


@app.entity
@dataclass
class Device:
    rung: list[str] = field(default_factory=list)
    broken: bool = False

    def arm(self, ctx: Context, name: str, after: float, label: str) -> None:
        ctx.alarm(name, after, Device.ring, label)

    def disarm(self, ctx: Context, name: str) -> bool:
        return ctx.clear_alarm(name)

    def fumble(self, ctx: Context) -> None:
        ctx.clear_alarm("a")
        ctx.alarm("b", 1, self.ring, "fumbled")
        raise perdure.Fail

    def ring(self, ctx: Context, label: str) -> None:
        self.rung.append(label)
        if self.broken:
            raise ValueError("broken")

    def set_broken(self, ctx: Context, broken: bool) -> None:
        self.broken = broken

    async def beat(self, ctx: Context) -> None:
        self.rung.append("beat")
        ctx.alarm("beat", 10, self.beat)

    async def dawdle(self, ctx: Context) -> None:
        await ctx.sleep(100)


async def rung(device):
    return (await device.state()).rung


async def test_alarms_ring_once_in_order_of_time_and_survive_a_restart():
    async with perdure.testing.open(app) as rt:
        device = rt.entity(Device, "a")
        await device.ask(Device.arm, "a", 20, "later")
        await device.ask(Device.arm, "b", 10, "sooner")
        await rt.advance(9.9)
        assert await rung(device) == []
        await rt.restart()
        await rt.advance(1000)
        assert await rung(device) == ["sooner", "later"]


async def test_an_alarm_can_be_replaced_or_cleared():
    async with perdure.testing.open(app) as rt:
        device = rt.entity(Device, "a")
        await device.ask(Device.arm, "a", 10, "replaced")
        await device.ask(Device.arm, "b", 10, "cleared")
        await device.ask(Device.arm, "a", 30, "kept")
        assert [await device.ask(Device.disarm, "b") for _ in "12"] == [True, False]
        await rt.advance(29)
        assert await rung(device) == []
        await rt.advance(1)
        assert await rung(device) == ["kept"]


async def test_a_method_that_raises_leaves_the_alarms_as_they_were():
    async with perdure.testing.open(app) as rt:
        device = rt.entity(Device, "a")
        await device.ask(Device.arm, "a", 10, "kept")
        with pytest.raises(perdure.AskFailed):
            await device.ask(Device.fumble)
        await rt.advance(60)
        assert await rung(device) == ["kept"]


async def test_an_alarm_that_raises_is_a_dead_letter_that_can_be_redriven():
    async with perdure.testing.open(app) as rt:
        device = rt.entity(Device, "a")
        await device.ask(Device.set_broken, True)
        await device.ask(Device.arm, "a", 10, "failed")
        await device.ask(Device.arm, "b", 30, "fine")
        await rt.advance(20)
        [letter] = await device.ref.dead_letters()
        assert "the alarm 'a' raised ValueError: broken" in letter.reason

        await device.ask(Device.set_broken, False)
        await rt.advance(20)
        await device.ref.redrive()
        await rt.advance(0)
        assert await rung(device) == ["fine", "failed"]
        assert await device.ref.dead_letters() == []


async def test_a_busy_entity_takes_calls_and_alarms_in_order_of_arrival():
    async with perdure.testing.open(app) as rt:
        device = rt.entity(Device, "a")
        await device.ask(Device.arm, "a", 10, "alarm")
        await device.tell(Device.dawdle)
        await rt.advance(5)
        await device.tell(Device.ring, "before")
        await rt.advance(10)
        await device.tell(Device.ring, "after")
        await rt.advance(100)
        assert await rung(device) == ["before", "alarm", "after"]


class AlwaysRollOver:
    @perdure.hookimpl
    def perdure_should_continue(self):
        return True


async def test_no_alarm_or_call_is_lost_at_a_roll_over():
    async with perdure.testing.open(app, plugins=[AlwaysRollOver()]) as rt:
        device = rt.entity(Device, "a")
        await device.ask(Device.beat)
        await rt.advance(5)
        for _ in range(5):
            await device.tell(Device.ring, "call")
            await rt.advance(10)
        assert await rung(device) == ["beat", *["call", "beat"] * 5]
        assert (await device.ref.info()).incarnation == 12


async def test_a_failed_alarm_becomes_a_dead_letter_once_the_mailbox_has_room(caplog):
    local = perdure.App()

    @local.entity
    @dataclass
    class Bell:
        def arm(self, ctx: Context) -> None:
            ctx.alarm("a", 1, self.crack)
            ctx.alarm("b", 30, self.tidy)

        def crack(self, ctx: Context) -> None:
            raise perdure.Fail("cracked")

        async def tidy(self, ctx: Context) -> None:
            await ctx.receive("elsewhere")

    async with perdure.testing.open(local, limits=perdure.Limits(unread=1)) as rt:
        bell = rt.entity(Bell, "b")
        await bell.ask(Bell.arm)
        await bell.ref.send("elsewhere", "this fills the mailbox")
        await rt.advance(1)
        assert "the failed alarm 'a' of 'Bell:b' waits to be buried" in caplog.text
        assert await bell.ref.dead_letters() == []
        await rt.advance(60)
        [letter] = await bell.ref.dead_letters()
        assert "the alarm 'a' raised Fail: cracked" in letter.reason


async def test_a_failed_alarm_is_buried_even_if_its_error_would_not_fit_in_the_state():
    local = perdure.App()

    @local.entity
    @dataclass
    class Bell:
        def arm(self, ctx: Context) -> None:
            ctx.alarm("a", 1, self.crack)
            ctx.alarm("b", 1, self.crack)

        def crack(self, ctx: Context) -> None:
            raise perdure.Fail("long " * 100)

    async with perdure.testing.open(local, limits=perdure.Limits(payload=400)) as rt:
        bell = rt.entity(Bell, "b")
        await bell.ask(Bell.arm)
        await rt.advance(1)
        assert len(await bell.ref.dead_letters()) == 2
