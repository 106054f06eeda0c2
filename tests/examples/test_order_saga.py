import pytest
from examples.launching import launch, load

import perdure

saga = load("order_saga.py")
BOOK = saga.Order("book", 1500, "Oslo")

OUTPUT = """\
Order(item='book', cents=1500, address='Oslo')
  reserve book
  charge 1500
  ignore a repeat of event-1
  shipped to Oslo
Order(item='piano', cents=900000, address='Lima')
  reserve piano
  charge 900000
  ignore a repeat of event-1
  void 900000
  release piano
  failed: the payment was declined
Order(item='map', cents=700, address='Atlantis')
  reserve map
  charge 700
  ignore a repeat of event-1
  void 700
  release map
  failed: no courier goes to Atlantis
"""


async def quiet_provider(order):
    pass


def test_its_command(tmp_path):
    with launch("order_saga.py", "python order_saga.py", tmp_path) as script:
        assert script.stdout.read() == OUTPUT
        assert script.wait() == 0


@pytest.mark.anyio
@pytest.mark.parametrize("ending", [perdure.ActorFailed, perdure.ActorCancelled])
async def test_an_unpaid_order_is_undone_once_and_ignores_a_late_webhook(ending, capsys):
    async with perdure.testing.open(saga.app, mocks={saga.start_payment: quiet_provider}) as rt:
        ref = await rt.spawn(saga.checkout, BOOK)
        await rt.restart()
        if ending is perdure.ActorCancelled:
            await ref.cancel()
        with pytest.raises(ending):
            await ref.result()
        await saga.webhook(rt, ref.id, "late", paid=True)
    steps = ["reserve book", "void 1500", "release book", "ignore late, as the order is closed"]
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == steps


def test_no_crash_makes_it_undo_a_shipped_order_or_keep_a_failed_one(capsys):
    async def scenario(rt):
        shipped = await rt.spawn(saga.checkout, BOOK)
        lost = await rt.spawn(saga.checkout, saga.Order("map", 700, "Atlantis"))
        assert await shipped.result() == "shipped to Oslo"
        with pytest.raises(perdure.ActorFailed, match="no courier"):
            await lost.result()
        steps = {line.strip() for line in capsys.readouterr().out.splitlines()}
        assert {s for s in steps if s.startswith(("void", "release"))} == {
            "void 700",
            "release map",
        }

    perdure.testing.explore(saga.app, scenario, runs=10)
