"""Filling a store with a great many orders in seconds, by copying a few real ones with SQL.

Order number i, from 1, has the id `order_id(i)` and the labels `labels_of(i)`. The oldest hundredth
are running. Of the rest, one in 101 has failed at `ship`, one in 10,007 is cancelled, and the
others are completed. Every third completed one is a child of the first order.

Completed orders have no journal, but for the newest thousand, so `check` does not pass.
"""

import perdure
from perdure.client.client import host_of
from perdure.plugins.sql.schema import ACTORS
from perdure.plugins.sql.session import Session

CUSTOMERS = 9973
_SPARE = 100  # The uids up to this are left to the samples.


def build(fixed: bool) -> perdure.App:
    app = perdure.App()

    @app.activity
    async def charge() -> None: ...

    @app.activity
    async def ship(kind: str) -> None:
        if kind == "failed" and not fixed:
            raise KeyError("adress")

    @app.actor
    async def order(ctx: perdure.Context, kind: str) -> None:
        await ctx.run(charge)
        await ctx.run(ship, kind)
        if kind in ("running", "cancelled"):
            await ctx.wait_signal("delivered")

    return app


def order_id(i: int) -> str:
    return f"order-{i:08}"


def labels_of(i: int) -> dict[str, str]:
    plan, region = {"plan": "pro"} if i % 7 == 0 else {}, {"region": "eu"} if i % 4 == 0 else {}
    return {"customer": str(i % CUSTOMERS)} | plan | region


def status_of(i: int, n: int) -> str:
    if i <= n // 100 + 1:
        return "running"
    return "failed" if i % 101 == 0 else "cancelled" if i % 10_007 == 0 else "completed"


async def fill(store: str, n: int) -> None:
    """Nothing may be at `store` yet. It also gets a real order "sample-STATUS" of each status."""
    async with build(fixed=False).open(store) as rt:
        for kind in ("running", "failed", "cancelled", "completed"):
            ref = await rt.spawn("order", kind, id=f"sample-{kind}")
            async for info in ref.watch():
                if any(wait.kind == "signal" for wait in info.waiting_for):
                    break
        await rt.ref("sample-cancelled").terminate()
    async with perdure.connect(store, durability="process") as client:
        database = host_of(client).store.database  # type: ignore[attr-defined]
        database.loading(lambda db: _copy_samples(db, n))


def _copy_samples(db: Session, n: int) -> None:
    numbers = f"""WITH RECURSIVE numbers (i) AS (
        SELECT 1 UNION ALL SELECT i + 1 FROM numbers WHERE i < {n})"""
    id = "'order-' || substr(CAST(100000000 + i AS text), 2)"
    status = f"""CASE WHEN i <= {n // 100 + 1} THEN 'running' WHEN i % 101 = 0 THEN 'failed'
        WHEN i % 10007 = 0 THEN 'cancelled' ELSE 'completed' END"""
    customer = f"CAST(i % {CUSTOMERS} AS text)"
    of_child = "CASE WHEN i % 3 = 0 AND s.status = 'completed' THEN {} END".format
    own = {
        "uid": f"{_SPARE} + i",
        "id": id,
        "parent_uid": of_child(_SPARE + 1),
        "parent_incarnation": of_child(1),
        "parent_op": of_child("i"),
        "labels": f"""? || {customer} || '"'
            || CASE WHEN i % 7 = 0 THEN ',"plan":"pro"' ELSE '' END
            || CASE WHEN i % 4 = 0 THEN ',"region":"eu"' ELSE '' END || ?""",
    }
    db.execute(
        f"""{numbers} INSERT INTO @actors ({", ".join(ACTORS.columns)})
        SELECT {", ".join(own.get(column, f"s.{column}") for column in ACTORS.columns)}
        FROM numbers CROSS JOIN @actors AS s WHERE s.uid < {_SPARE} AND s.status = {status}""",
        '{"customer":"',
        "}",
    )
    for label, value, every in (
        ("customer", customer, 1),
        ("plan", "'pro'", 7),
        ("region", "'eu'", 4),
    ):
        db.execute(
            f"""{numbers} INSERT INTO @labels (label, label_value, uid, id)
            SELECT '{label}', {value}, {_SPARE} + i, {id} FROM numbers WHERE i % {every} = 0
            ORDER BY 2, 3"""
        )
    db.execute(
        f"""{numbers} INSERT INTO @journal (uid, incarnation, turn, time, body)
        SELECT {_SPARE} + i, j.incarnation, j.turn, j.time, j.body
        FROM numbers CROSS JOIN @actors AS s CROSS JOIN @journal AS j
        WHERE (i > {n - 1000} OR {status} <> 'completed')
            AND s.uid < {_SPARE} AND s.status = {status} AND j.uid = s.uid AND j.uid < {_SPARE}"""
    )
