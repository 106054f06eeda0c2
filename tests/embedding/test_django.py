import re
import subprocess
import sys
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

PAGE = Path(__file__).parents[2] / "docs/embedding.md"
SCRIPT = """
import asyncio, django, perdure, psycopg
from django.conf import settings

settings.configure(DATABASES={{"default": {database!r}}})
django.setup()
from django.db import connection, models

class Backend(models.Model):
    pid = models.IntegerField(primary_key=True)

    class Meta:
        app_label, db_table = "shop", "pg_stat_activity"

app = perdure.App()
{recipe}

@app.activity(retry=perdure.Retry(attempts=3))
def count() -> bool:
    if perdure.current_activity().attempt == 1:
        connection.ensure_connection()
        with psycopg.connect({url!r}) as admin:
            pid = connection.connection.info.backend_pid
            admin.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])
    return Backend.objects.count() > 0

@app.activity
async def on_the_loop() -> bool:
    return await Backend.objects.aexists()

@app.actor
async def job(ctx: perdure.Context) -> bool:
    return await ctx.run(on_the_loop) and await ctx.run(count)

async def main():
    for plugins in ([DjangoConnections()], []):
        async with app.open(":memory:", plugins=plugins) as rt:
            try:
                print(await (await rt.spawn(job)).result())
            except perdure.ActorFailed as error:
                print("connection is closed" in str(error) and "closed")

asyncio.run(main())
"""


def test_the_orm_outlasts_a_dropped_connection_only_with_the_recipe(postgres_server, tmp_path):
    [recipe] = re.findall(r"### The Django ORM.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    params = conninfo_to_dict(postgres_server.url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": params.pop("dbname"),
        "OPTIONS": params,
        "CONN_MAX_AGE": None,
    }
    script = SCRIPT.format(database=database, recipe=recipe, url=postgres_server.url)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split() == ["True", "closed"], done.stderr
