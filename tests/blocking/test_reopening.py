import pytest

import perdure


class Refusing:
    @perdure.hookimpl
    def perdure_admit(self):
        return False


def test_plugins_given_as_an_iterator_serve_every_opening(tmp_path):
    path = tmp_path / "store.db"
    client = perdure.connect_sync(path, plugins=iter([Refusing()]), create=False)
    with pytest.raises(perdure.StoreError):
        client.stats()
    with perdure.connect_sync(path) as other:
        other.spawn("absent", id="x")
    with client, pytest.raises(perdure.SendRefused):
        client.ref("x").send("inbox", 1)
