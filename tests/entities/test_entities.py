import asyncio
import uuid
from dataclasses import dataclass, field
from typing import Any

import anyio
import pydantic
import pytest
from behaviour.harness import info_when
from entities.bank import Account, Cash, Cheque, Overdrawn, app

import perdure
from perdure import AskFailed, Context, UsageError

pytestmark = pytest.mark.anyio


async def test_an_entity_is_made_by_its_first_message_and_outlives_its_worker(store_url):
    async with perdure.connect(store_url) as client:
        account = client.entity(Account, "ada")
        assert await account.state() == Account()
        assert [info async for info in client.list()] == []
        assert await account.tell(Account.deposit, 5)
        assert await account.state() == Account()
    async with app.open(store_url) as rt:
        assert await rt.entity(Account, "ada").ask(Account.deposit, 10) == 15
        assert await rt.entity(Account, "bob").ask(Account.deposit) == 1
    async with app.open(store_url) as rt, perdure.connect(store_url) as client:
        assert await client.entity(Account, "ada").ask(Account.transfer, "eve", 3) == 3
        assert await client.entity(Account, "ada").state() == Account(12, [5, 10, -3])
        assert [info.id async for info in rt.list(name="Account")] == [
            "Account:ada",
            "Account:bob",
            "Account:eve",
        ]
        assert await rt.check() == []


async def test_methods_run_one_at_a_time_across_workers(store_url):
    balances = []

    async def deposit(rt):
        balances.append(await rt.entity(Account, "ada").ask(Account.deposit_slowly, 1))

    async with (
        app.open(store_url) as one,
        app.open(store_url) as two,
        anyio.create_task_group() as group,
    ):
        for rt in (one, two) * 10:
            group.start_soon(deposit, rt)
    assert sorted(balances) == list(range(1, 21))


async def test_a_repeated_key_has_no_effect_and_gets_the_first_answer():
    async with app.open(":memory:") as rt:
        account = rt.entity(Account, "ada")
        assert [await account.tell(Account.deposit, 1, key="a") for _ in "12"] == [True, False]
        assert [await account.ask(Account.deposit, 10, key="b") for _ in "12"] == [11, 11]
        assert (await account.state()).entries == [1, 10]


async def test_actors_ask_and_tell_in_order_and_get_declared_errors():
    local = perdure.App()
    local.include(app)

    @local.actor
    async def customer(ctx: Context) -> list[Any]:
        account = ctx.entity(Account, "ada")
        first = ctx.task(account.ask(Account.deposit, 1))
        told = [await account.tell(Account.deposit, 2, key="a") for _ in "12"]
        try:
            await account.ask(Account.withdraw, 10)
        except Overdrawn as error:
            return [await first, told, error.short]

    async with local.open(":memory:") as rt:
        assert await (await rt.spawn(customer)).result() == [1, [True, False], 7]
        assert await rt.entity(Account, "ada").state() == Account(3, [1, 2])


async def test_arguments_and_results_keep_their_types():
    async with app.open(":memory:") as rt:
        for payment in (Cash(1), Cheque(1)):
            assert await rt.entity(Account, "ada").ask(Account.accept, payment) == payment
        assert await rt.entity("Account", "ada").ask("accept", Cheque(2)) == {"amount": 2}


async def test_a_client_that_has_only_the_name_can_call_and_read():
    async with app.open(":memory:") as rt:
        account = rt.entity("Account", "ada")
        assert await account.state() is None
        assert await account.ask("deposit", 4) == 4
        assert await account.state() == {"balance": 4, "entries": [4]}
        with pytest.raises(AskFailed, match="Overdrawn: 1 short"):
            await account.ask("withdraw", 5)


async def test_a_method_that_raises_is_rolled_back_and_fails_only_its_caller():
    async with app.open(":memory:") as rt:
        account = rt.entity(Account, "ada")
        with pytest.raises(Overdrawn) as raised:
            await account.ask(Account.withdraw, 5)
        assert raised.value.short == 5
        await account.tell(Account.withdraw, 2)
        assert await account.ask(Account.deposit, 3) == 3

        [letter] = await account.ref.dead_letters()
        assert letter.value == {"method": "withdraw", "args": [2]}
        assert letter.reason == "Overdrawn: 2 short"
        assert await account.ref.redrive() == 1
        assert await account.ask(Account.deposit, 0) == 1
        assert (await account.state()).entries == [3, -2, 0]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ({"method": "close"}, "no method 'close'.*It has deposit, "),
        ({"method": "is_rich"}, "no method 'is_rich'"),
        ({"method": "__init__"}, "no method '__init__'"),
        ({"method": "deposit", "args": ["ten"]}, "argument 'amount' of deposit: expected int"),
        ({"method": "deposit", "args": [1, 2]}, "too many"),
        ({"method": "deposit", "args": 1}, "must be a list"),
        ({"method": "deposit", "args": [1], "types": [1]}, "a str for each"),
        ("deposit", "has the form"),
    ],
)
async def test_a_call_that_does_not_fit_fails_alone(message, complaint):
    async with app.open(":memory:") as rt:
        account = rt.entity(Account, "ada")
        await account.tell(Account.deposit, 1)
        with pytest.raises(AskFailed, match=complaint):
            await account.ref.ask("calls", message)
        assert await account.ask(Account.deposit, 1) == 2


async def test_a_caller_that_has_the_class_is_refused_before_anything_is_written():
    async with app.open(":memory:") as rt:
        account = rt.entity(Account, "ada")
        with pytest.raises(perdure.PayloadError, match="expected int"):
            await account.tell(Account.deposit, "ten")
        with pytest.raises(UsageError, match=r"takes \(self, ctx, ...\)"):
            await account.ask(Account.is_rich)
        with pytest.raises(UsageError, match="must be a str"):
            rt.entity(Account, 7)
        assert [info async for info in rt.list()] == []


trouble = perdure.App()


@trouble.entity
@dataclass
class Clumsy:
    count: int = 0

    def bump(self, ctx: Context) -> int:
        self.count += 1
        ctx.kv.update(kept=self.count, doomed=True)
        return self.count

    async def slip(self, ctx: Context, how: str) -> int:
        self.count += 100
        ctx.kv.update(kept="changed", added=1, fleeting=1)
        del ctx.kv["doomed"], ctx.kv["fleeting"]
        await ctx.sleep(0)
        match how:
            case "result":
                return "text"
            case "state":
                self.count = "text"
            case "self":
                await ctx.entity(Clumsy, ctx.key).ask(Clumsy.bump)
            case "restart":
                ctx.continue_as_new()
            case "asyncio":
                await asyncio.sleep(1)
            case "task":
                task = ctx.task(ctx.sleep(60))
                task.cancel()
                await task
            case "unawaited":
                answer = ctx.ask("other", "q", 1)
                return answer + 1
            case "bug":
                raise KeyError(how)
        return 0

    async def bump_later(self, ctx: Context) -> None:
        await ctx.entity(Clumsy, ctx.key).tell(Clumsy.bump)


@pytest.mark.parametrize(
    ("how", "complaint"),
    [
        ("bug", "KeyError"),
        ("unawaited", "Put `await` before"),
        ("result", "the result of slip: expected int"),
        ("state", "'state' of Clumsy.*count"),
        ("self", "cannot ask itself"),
        ("restart", "starts afresh by itself"),
        ("asyncio", r"Use await ctx\.sleep"),
        ("task", "Cancelled"),
    ],
)
async def test_any_failure_undoes_the_state_and_the_kv(how, complaint):
    async with trouble.open(":memory:") as rt:
        clumsy = rt.entity(Clumsy, "a:b")
        await clumsy.tell(Clumsy.bump)
        with pytest.raises(AskFailed, match=complaint):
            await clumsy.ask(Clumsy.slip, how)
        assert await clumsy.ref.kv() == {"doomed": True, "kept": 1}
        assert await clumsy.ask(Clumsy.bump) == 2


async def test_state_past_the_payload_limit_fails_the_call_that_grew_it():
    async with app.open(":memory:", limits=perdure.Limits(payload=60)) as rt:
        account = rt.entity(Account, "ada")
        assert await account.ask(Account.deposit, 10**12) == 10**12
        with pytest.raises(AskFailed, match=r"the entity's state takes \d+ bytes"):
            await account.ask(Account.deposit, 10**12)
        assert await account.ask(Account.deposit, 1) == 10**12 + 1


async def test_an_entity_may_tell_itself():
    async with trouble.open(":memory:") as rt:
        await rt.entity(Clumsy, "a").ask(Clumsy.bump_later)
        assert await rt.entity(Clumsy, "a").ask(Clumsy.bump) == 2


async def status_of(ref):
    return (await info_when(ref, lambda info: info.custom_status)).custom_status


async def test_a_method_in_progress_goes_on_after_a_restart(tmp_path):
    async with app.open(tmp_path / "store.db") as rt:
        account = rt.entity(Account, "ada")
        await account.tell(Account.hold)
        await status_of(account.ref)
        assert await account.state() == Account()
    async with app.open(tmp_path / "store.db") as rt:
        account = rt.entity(Account, "ada")
        await account.ref.signal("release")
        assert await account.ask(Account.deposit, 2) == 1


async def test_cancel_undoes_the_method_in_progress_and_loses_no_call():
    async with app.open(":memory:") as rt:
        account = rt.entity(Account, "ada")
        await account.tell(Account.deposit, 5)
        await account.tell(Account.hold)
        await account.tell(Account.deposit, 6)
        await status_of(account.ref)
        await account.ref.cancel("closed")
        with pytest.raises(perdure.ActorCancelled, match="closed"):
            await account.ref.result()

        assert await account.state() == Account(5, [5])
        assert await account.ref.kv() == {}
        letters = await account.ref.dead_letters()
        assert [letter.value["method"] for letter in letters] == ["hold", "deposit"]
        with pytest.raises(perdure.ActorEnded):
            await account.ask(Account.deposit, 1)
        await rt.delete(account.id)
        assert await account.ask(Account.deposit, 1) == 1


class RollOver:
    @perdure.hookimpl
    def perdure_should_continue(self, events):
        return events >= 20


async def test_it_continues_as_new_by_itself_and_loses_no_message(store_url):
    async with app.open(store_url, plugins=[RollOver()]) as rt:
        account = rt.entity(Account, "ada")
        async with anyio.create_task_group() as group:
            for amount in range(50):
                group.start_soon(account.tell, Account.deposit, amount)
        assert await account.ask(Account.deposit, 50) == sum(range(51))
        assert (await account.ref.info()).incarnation > 5
        assert await rt.prune() > 0
        assert sorted((await account.state()).entries) == list(range(51))


def counter_app(step=1, **fields):
    """One release of an entity: what its method adds, and its further fields."""
    release, calls = perdure.App(), []

    def add(self, ctx: Context) -> dict[str, Any]:
        calls.append(self.count)
        self.count += step
        return vars(self)

    fields = {"count": 0} | fields
    hints = {name: type(value) for name, value in fields.items()}
    release.entity(dataclass(type("Counter", (), {"__annotations__": hints, "add": add, **fields})))
    return release, calls


async def test_new_code_runs_no_old_call_again_and_may_add_a_field(tmp_path):
    async with counter_app()[0].open(tmp_path / "store.db") as rt:
        for _ in range(3):
            await rt.entity("Counter", "a").ask("add")
    release, calls = counter_app(step=10, label="new")
    async with release.open(tmp_path / "store.db") as rt:
        assert await rt.entity("Counter", "a").ask("add") == {"count": 13, "label": "new"}
    assert calls == [3]


async def test_state_that_cannot_load_stalls_and_is_kept(tmp_path):
    async with counter_app(label="old")[0].open(tmp_path / "store.db") as rt:
        await rt.entity("Counter", "a").ask("add")
    async with counter_app(label=0)[0].open(tmp_path / "store.db") as rt:
        counter = rt.entity("Counter", "a")
        await counter.tell("add")
        with pytest.raises(perdure.ActorStalled, match=r"'state' of Counter.*value\.label"):
            await counter.ref.result()
        assert await counter.state() == {"count": 1, "label": "old"}
    async with counter_app(label="")[0].open(tmp_path / "store.db") as rt:
        assert await rt.entity("Counter", "a").ask("add") == {"count": 3, "label": "old"}


async def test_a_random_default_is_drawn_once(tmp_path):
    local = perdure.App()

    @local.entity(name="ticket")
    class Ticket(pydantic.BaseModel):
        code: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

        async def show(self, ctx: Context) -> uuid.UUID:
            ctx.set_status(str(self.code))
            await ctx.wait_signal("go")
            return self.code

    async with local.open(tmp_path / "store.db") as rt:
        await rt.entity(Ticket, "a").tell(Ticket.show)
        code = uuid.UUID(await status_of(rt.ref("ticket:a")))
    async with local.open(tmp_path / "store.db") as rt:
        for _ in "12":
            await rt.ref("ticket:a").signal("go")
        assert await rt.entity(Ticket, "a").ask(Ticket.show) == code


def test_a_class_that_cannot_be_an_entity_is_refused():
    class Plain: ...

    @dataclass
    class Needy:
        owner: str

    @dataclass
    class Idle:
        items: list[int] = field(default_factory=list)

    for cls, remedy in [
        (Plain, "Put @dataclass below"),
        (Needy, "give every field a default"),
        (Idle, "no method to call"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            perdure.App().entity(cls)
    with pytest.raises(UsageError, match="cannot hold ':'"):
        perdure.App().entity(name="a:b")(Account)
    with pytest.raises(UsageError, match="already the entity 'Account'"):
        perdure.App().entity(name="Other")(Account)


async def test_a_misspelled_field_of_a_message_is_refused_and_not_left_to_a_default():
    async with app.open(":memory:") as rt:
        account = rt.entity(Account, "ada")
        await account.ask(Account.deposit, 5)
        with pytest.raises(AskFailed, match="with no 'arg'"):
            await account.ref.ask("calls", {"method": "deposit", "arg": [10]})
        assert (await account.state()).balance == 5


async def test_another_classs_method_does_not_call_its_namesake():
    local = perdure.App()

    class Jar:
        def deposit(self, ctx: Context, amount: int) -> None: ...

    @local.entity
    class Savings(Account):
        async def deposit(self, ctx: Context, amount: int = 1) -> int:
            return await super().deposit(ctx, 2 * amount)

    async with local.open(":memory:") as rt:
        savings = rt.entity(Savings, "ada")
        with pytest.raises(UsageError, match=r"Jar\.deposit is not a method of the entity Savings"):
            await savings.tell(Jar.deposit, 1)
        assert await savings.ask(Account.deposit, 5) == 10
