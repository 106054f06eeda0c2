import re
import subprocess
import sys
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

PAGE = Path(__file__).parents[2] / "docs/database.md"
SCRIPT = """
import asyncio, contextlib, django, perdure
from django.conf import settings

settings.configure(DATABASES={{"default": {database!r}}}, DATABASE_URL={url!r})
django.setup()
from django.db import connection, models

class Order(models.Model):
    class Meta:
        app_label = "shop"

class Payment(models.Model):
    key = models.TextField(unique=True)
    order = models.ForeignKey(Order, models.CASCADE)

    class Meta:
        app_label = "shop"

app = perdure.App()

@app.actor
async def checkout(ctx, order_id: int):
    return await ctx.run(pay, order_id)

{recipe}

class LosesFirstAttempt:
    @perdure.hookimpl
    @contextlib.contextmanager
    def perdure_around_activity(self, activity):
        yield
        if activity.attempt == 1:
            raise perdure.RetryAfter(0)

db.metadata.drop_all(db.engine)
with connection.schema_editor() as editor:
    editor.create_model(Order)
    editor.create_model(Payment)
create_tables(None, None)
with contextlib.suppress(KeyError), transaction.atomic():
    place_order()
    raise KeyError
order = place_order()

async def main():
    async with app.open(":memory:", plugins=[db, LosesFirstAttempt()]) as rt:
        while not (found := [info.id async for info in rt.list()]):
            await asyncio.sleep(0.01)
        print(found == [f"order-{{order.id}}"], await rt.ref(found[0]).result())

asyncio.run(main())
print(Payment.objects.count())
"""


def test_the_recipe_starts_only_committed_orders_and_pays_once(rig, tmp_path):
    recipe = re.findall(r"```python\n(.*?)```", PAGE.read_text().partition("## Django")[2], re.S)
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": rig.engine.url.database}
    if rig.is_postgres:
        options = conninfo_to_dict(rig.url)
        del options["dbname"]
        database |= {"ENGINE": "django.db.backends.postgresql", "OPTIONS": options}
    script = SCRIPT.format(database=database, url=str(rig.engine.url), recipe="\n".join(recipe))
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split() == ["True", "1", "1"], done.stderr
