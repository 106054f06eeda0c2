"""Who the inspector answers, where it can be mounted, and what `serve` refuses."""

import socket
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from fastapi import FastAPI
from inspector.inspector_cast import Page, app, idle

import perdure
from perdure.inspector import create_app, serve

TOKEN = "0123456789abcdef"
ELSEWHERE = "192.0.2.1"  # Only ever a field of an in-process request.


@pytest.fixture
async def client():
    async with perdure.connect(":memory:") as client:
        yield client


async def request(asgi, method="GET", path="/", peer="127.0.0.1", **options):
    transport = httpx.ASGITransport(asgi, client=(peer, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        return await http.request(method, path, follow_redirects=True, **options)


@pytest.mark.anyio
async def test_without_a_token_only_this_machine_is_answered(client):
    asgi = create_app(client)
    for host in ("localhost", "LOCALHOST:8642", "127.0.0.1:80", "[::1]:8642"):
        assert (await request(asgi, headers={"host": host})).status_code == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", "", "["):
        assert (await request(asgi, headers={"host": host})).status_code == 403
    assert (await request(asgi, peer=ELSEWHERE)).status_code == 403
    assert (await request(asgi, headers={"x-forwarded-for": ELSEWHERE})).status_code == 403


@pytest.mark.anyio
async def test_with_a_token_everyone_must_give_it(client):
    asgi, away = create_app(client, token=TOKEN), {"host": "example.test"}
    for given in (
        "",
        "Bearer ",
        f"Bearer {TOKEN}0",
        "Basic !",
        b"Basic \xff",
        b"Bearer \xff",
        TOKEN,
    ):
        assert (await request(asgi, headers={"authorization": given})).status_code == 401
    assert (await request(asgi, auth=(TOKEN, "wrong"))).status_code == 401
    assert (await request(asgi, peer=ELSEWHERE, headers=away, auth=("", TOKEN))).is_success
    assert (await request(asgi, headers={"authorization": f"Bearer {TOKEN}"})).is_success


@pytest.mark.anyio
async def test_the_host_application_can_do_the_guarding(client):
    assert (await request(create_app(client, guarded=False), peer=ELSEWHERE)).is_success
    with pytest.raises(perdure.UsageError, match="would not be checked"):
        create_app(client, token=TOKEN, guarded=False)


@pytest.mark.anyio
async def test_it_allows_no_script_but_its_own(client):
    asgi = create_app(client)
    for method in ("POST", "PUT", "DELETE"):
        assert (await request(asgi, method, "/actor?id=a")).status_code == 405
    for path in ("/", "/actor?id=a", "/nowhere"):
        policy = (await request(asgi, path=path)).headers["content-security-policy"]
        assert policy.startswith("default-src 'none';")
        assert "script-src 'self';" in policy and "unsafe" not in policy


@pytest.mark.anyio
async def test_a_change_needs_permission_a_post_and_the_same_origin(client):
    ref = await client.spawn(idle, id="a")
    path, own = "/repair?do=terminate&id=a", {"origin": "http://localhost"}
    for method in ("GET", "POST"):
        refusal = await request(create_app(client), method, path, headers=own)
        assert refusal.status_code == 403 and "--allow-changes" in refusal.text
    assert "repair?" not in (await request(create_app(client), path="/actor?id=a")).text
    asgi = create_app(client, allow_changes=True, guarded=False)
    assert "cannot be undone" in (await request(asgi, "GET", path, headers=own)).text
    for headers in (
        {},
        {"origin": "null"},
        {"origin": "http://example.test"},
        {"origin": "http://localhost:8000"},
        {"sec-fetch-site": "same-site", **own},
        {"sec-fetch-site": "cross-site"},
    ):
        assert (await request(asgi, "POST", path, headers=headers)).status_code == 403
    assert (await ref.info()).status == "running"
    assert (await request(asgi, "POST", path, headers=own)).is_success
    assert (await ref.info()).status == "cancelled"


@pytest.mark.anyio
async def test_it_mounts_under_a_prefix_in_fastapi():
    @asynccontextmanager
    async def lifespan(api):
        async with app.open(":memory:") as api.state.rt:
            yield

    api = FastAPI(lifespan=lifespan)
    api.mount("/ops/perdure", create_app(lambda: api.state.rt))
    async with api.router.lifespan_context(api):
        await api.state.rt.spawn(idle, id="a/b")
        url = "/ops/perdure"
        for label in ("Actors", "a/b", "idle", "Overview"):
            page = Page(await request(api, path=url))
            url = page.link(label)
            assert url.startswith("http://localhost/ops/perdure/")
            assert (await request(api, path=page.resolve("style.css"))).is_success
    assert (await request(api, path=url)).status_code == 503  # Its runtime has closed.


def test_a_store_is_not_a_client():
    with pytest.raises(perdure.UsageError, match="takes an open Client"):
        create_app("store.db")


def test_serving_a_mistyped_store_creates_none(store_url, tmp_path):
    for _ in range(2):
        with pytest.raises(perdure.StoreError, match="no perdure store"):
            serve(store_url, port=0)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"host": "0.0.0.0"}, "set a token"),
        ({"host": ""}, "set a token"),
        ({"token": ""}, "at least 16"),
        ({"token": "short"}, "at least 16"),
    ],
)
def test_serve_refuses_to_be_open_to_all(tmp_path, options, remedy):
    with pytest.raises(perdure.UsageError, match=remedy):
        serve(tmp_path / "missing.db", port=0, **options)


def test_a_bad_port_is_a_plain_error(tmp_path):
    async def create():
        async with perdure.connect(tmp_path / "store.db"):
            pass

    anyio.run(create)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, remedy in ((taken.getsockname()[1], "another port"), (65536, "0 to 65535")):
            with pytest.raises(perdure.UsageError, match=remedy):
                serve(tmp_path / "store.db", port=port)
