import logging
import os
import subprocess
import sys
import traceback

import pytest
from postgres_server import free_port, schema_of
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import perdure


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def spawn(address):
    with perdure.connect_sync(address) as client:
        client.spawn("actor", id="x")


def ids(address):
    with perdure.connect_sync(address, create=False) as client:
        return [info.id for info in client.list()]


def command(*words):
    line = [sys.executable, "-P", "-m", "perdure", *words]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("~/x.db", "x.db"),
        ("sqlite:///x.db", "x.db"),
        ("sqlite:///./x.db", "x.db"),
        ("sqlite:///~/x.db", "x.db"),
        ("sqlite:///HERE/x.db", "x.db"),
        ("SQLite+aiosqlite:///x.db", "x.db"),
        ("sqlite:///%24x%20y", "$x y"),
        ("file:x.db", "x.db"),
        ("file://HERE/x.db", "x.db"),
        ("file://localhostHERE/x.db", "x.db"),
        (' "x.db"\r\n', "x.db"),
        ("'sqlite:///x.db'", "x.db"),
        *[(name, name) for name in ("shop", "ada@example.com.db", "10:30.db", "day=1.db", "5%.db")],
        ("./a=b", "a=b"),
    ],
)
def test_an_address_names_a_file(address, name, tmp_path):
    spawn(address.replace("HERE", str(tmp_path)))
    assert sorted(os.listdir()) == [name, f"{name}-lock"]
    assert ids(tmp_path / name) == ["x"]


@pytest.mark.parametrize("address", ["sqlite:///:memory:", "sqlite://:memory:", "file::memory:"])
def test_an_address_names_memory_which_the_command_line_refuses(address):
    spawn(address)
    assert "would be lost" in command("spawn", address, "actor").stderr
    assert os.listdir() == []


def test_addresses_name_one_postgresql_store(postgres_server, postgres_url, tmp_path, monkeypatch):
    schema, params = schema_of(postgres_url), conninfo_to_dict(postgres_server.url)
    services = tmp_path / "services"
    services.write_text("[shop]\n" + "".join(f"{key}={value}\n" for key, value in params.items()))
    monkeypatch.setenv("PGSERVICEFILE", str(services))
    rest = postgres_url.partition("://")[2]
    keywords = f"{make_conninfo(**params)} schema={schema}"
    spawn(postgres_url)
    for address in [
        f"postgresql+psycopg://{rest}",
        f"postgresql+asyncpg://{rest}&ssl=prefer",
        f"POSTGRES://{rest}",
        f' "{postgres_url}"\r\n',
        keywords,
        rf"application_name = 'Ada\'s @ a/b & c' {keywords}",
        f"service=shop schema={schema}",
    ]:
        assert ids(address) == ["x"], address
    assert '"x"' in command("list", keywords, "--json").stdout
    assert os.listdir() == ["services"]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        *[
            (text, "not expanded")
            for text in (
                "$DATABASE_URL",
                "${X}",
                '"$(cat url)"',
                "%X%",
                "./$TENANT.db",
                "{{ store }}",
                "sqlite:///${NAME}.db",
            )
        ],
        *[
            (text, "no postgresql://")
            for text in (
                "ada@SERVER/db",
                "ada:s3cret@SERVER/db",
                "ada:s3cret@SERVER/shop.db",
                "//ada:s3cret@SERVER/db",
                "postgresql:/ada:s3cret@SERVER",
                "SERVER/db",
                "SERVER",
                "localhost",
            )
        ],
        ("jdbc:postgresql://SERVER/db?password=s3cret", "JDBC"),
        ("jdbc:sqlite:x.db", "JDBC"),
        ("DATABASE_URL=postgresql://ada:s3cret@SERVER/db", "address"),
        ("Server=h;Uid=ada;Pwd=s3cret", "settings"),
        ("host=127.0.0.1;password=s3cret", "well-formed"),
        ("host=127.0.0.1 password='s3cret", "well-formed"),
        ("host=127.0.0.1 port=PORT password=s3cret oops=1", "unknown parameter"),
        ("host=127.0.0.1 port=PORT password=s3cret", "refused"),
        ("postgresql+psycopg://ada:s3cret@SERVER/db", "refused"),
        ('"postgresql://ada:s3cret@SERVER/db', "quote"),
        ("x.db # the store", "comment"),
        ("file:x.db?mode=ro", "options"),
        ("sqlite://x.db", "slashes"),
        ("sqlite://", "slashes"),
        (":memory", "misspelling"),
        ("None", "not read"),
        ("DATABASE_URL", "not read"),
    ],
)
def test_a_mistake_is_named_and_makes_no_file_and_shows_no_password(address, cause, caplog):
    caplog.set_level(logging.DEBUG)
    address = address.replace("SERVER", "127.0.0.1:PORT").replace("PORT", str(free_port()))
    with pytest.raises(perdure.StoreError, match=cause) as caught:
        spawn(address)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert os.listdir() == []


def test_the_command_line_hides_the_password_of_an_address_with_no_scheme():
    complaint = command("list", "x.db", "ada:s3cret@127.0.0.1/db").stderr
    assert "ada:***@" in complaint


@pytest.mark.parametrize("name", ["$DATABASE_URL", "service=shop", "file:x.db", '"x.db"', "x.db "])
def test_a_store_that_has_an_odd_name_keeps_opening(name):
    spawn("plain.db")
    os.rename("plain.db", name)
    assert ids(name) == ["x"]
