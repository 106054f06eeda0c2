"""An application's database, as the tests of the SQLAlchemy integration set one up."""

import base64
from contextlib import contextmanager

import anyio
import sqlalchemy as sa
from sqlalchemy.orm import Session

import perdure
from perdure.integrations.sqlalchemy import Database

METADATA = sa.MetaData()
LEDGER = sa.Table("ledger", METADATA, sa.Column("entry", sa.Text))


def driven_by(driver, url):
    return url.replace("://", f"+{driver}://", 1)


class Rig:
    """`engine` is the test's own, and always blocks."""

    def __init__(self, url):
        self.url = url
        self.is_postgres = url.startswith("postgres")
        self.engine = sa.create_engine(driven_by("psycopg", url) if self.is_postgres else url)
        METADATA.create_all(self.engine)
        Database.metadata.create_all(self.engine)

    def sql(self, statement):
        with self.engine.begin() as connection:
            rows = connection.exec_driver_sql(statement)
            return rows.scalars().all() if rows.returns_rows else None

    def entries(self):
        return self.sql("SELECT entry FROM ledger ORDER BY entry")

    @contextmanager
    def outbox(self, db):
        with Session(self.engine) as session, session.begin():
            yield db.outbox(session)

    async def relayed(self):
        await until(lambda: not self.sql("SELECT id FROM perdure_outbox WHERE reason IS NULL"))


async def until(condition):
    with anyio.fail_after(30):
        while not (value := condition()):
            await anyio.sleep(0.005)
    return value


async def inbox(client, id):
    return [message.value for message in await client.ref(id).peek(10_000)]


class Masked:
    """A payload plugin, which cannot encode anything that mentions `poison`."""

    def __init__(self, poison=b"\xff\xff\xff\xff\xff\xff"):
        self.poison = poison

    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        if self.poison in data:
            raise ValueError("not this one")
        return b"m" + base64.b85encode(data)

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return base64.b85decode(data[1:])
