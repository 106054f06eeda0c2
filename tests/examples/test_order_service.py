from contextlib import contextmanager

import httpx
from cli.running import read_until
from examples.launching import launch
from postgres_server import wait_until

import perdure


@contextmanager
def server(folder):
    with launch("order_service.py", "uvicorn order_service:api", folder, "--port", "0") as uvicorn:
        url = read_until(uvicorn.stdout, "running on").split("running on ")[1].split()[0]
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as web:
            yield web


def test_orders_are_paid_for_once_across_a_kill(tmp_path):
    def becomes(id, status):
        wait_until(lambda: web.get(f"/orders/{id}").json() == status, f"order {id} is {status}")

    with server(tmp_path) as web:
        assert web.post("/accounts/ada/deposits", json=1000).json() == 1000
        for customer, express in (("ada", True), ("ada", False), ("bob", False)):
            order = {"customer": customer, "cents": 300, "express": express}
            assert web.post("/orders", json=order).status_code == 201
    with server(tmp_path) as web:
        for id, status in ((1, "paid"), (2, "paid"), (3, "declined")):
            becomes(id, status)
        codes = [web.post(f"/orders/{id}/delivery").status_code for id in (1, 3, 4)]
        assert codes == [202, 409, 404]
        becomes(1, "delivered")
        assert web.post("/accounts/ada/deposits", json=1).json() == 401
    with perdure.connect_sync(tmp_path / "actors.db") as client:
        found = [(info.id, info.priority) for info in client.list(labels={"customer": "ada"})]
    assert found == [("order-1", 1), ("order-2", 0)]
