"""The example that adds storage through `Database` alone."""

import runpy
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import sqlcipher3
from format import frozen
from store_tools import open_store as open_builtin

import perdure
from perdure.journal.store import StoreOptions
from perdure.plugins.sqlite.files import APPLICATION_ID
from perdure.testing.conformance import StoreConformance

EXAMPLE = Path(__file__).parents[2] / "examples/encrypted_store.py"
EncryptedFiles = runpy.run_path(str(EXAMPLE))["EncryptedFiles"]
KEY = f"x'{'5e' * 32}'"  # A raw key, which spares each connection the slow derivation.

app = perdure.App()


@app.actor
async def greeter(ctx):
    return f"hello {await ctx.receive('name')}"


def open_encrypted(path, options):
    return EncryptedFiles(KEY).perdure_open_store(f"sqlcipher://{path}", options)


class TestSqlCipher(StoreConformance):
    test_a_commit_is_hinted_to_others = None  # Hints are optional.

    @pytest.fixture
    def open_store(self, tmp_path):
        return lambda name, options: open_encrypted(tmp_path / name, options)


def test_a_store_of_format_1_is_upgraded_as_the_built_in_store_upgrades_it(tmp_path):
    plain, encrypted = shutil.copy(frozen.SQLITE, tmp_path / "plain"), tmp_path / "encrypted"
    with closing(sqlcipher3.connect(str(plain))) as db:
        db.execute("ATTACH ? AS copy KEY ?", (str(encrypted), KEY))
        db.execute("SELECT sqlcipher_export('copy')")
        db.execute(f"PRAGMA copy.application_id = {APPLICATION_ID}")
        db.execute("PRAGMA copy.user_version = 1")
    with open_builtin(plain) as built_in, closing(open_encrypted(encrypted, StoreOptions())) as new:
        assert new.check() == [] and new.stats().actors["running"]
        assert list(new.dump()) == list(built_in.dump())


@pytest.mark.anyio
async def test_actors_run_and_only_the_passphrase_shows_their_ids(tmp_path):
    url = f"sqlcipher://{tmp_path}/shop.db"
    async with app.open(url, plugins=[EncryptedFiles("it's long")]) as runtime:
        ref = await runtime.spawn(greeter, id="customer-4711")
        await ref.send("name", "Ada")
        assert await ref.result() == "hello Ada"
    assert b"customer-4711" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())
    with pytest.raises(perdure.StoreError, match="passphrase"):
        async with app.open(url, plugins=[EncryptedFiles("another")]):
            pass
