import pytest
from engine.rig import Rig


@pytest.fixture(autouse=True)
def replay_at_the_end(monkeypatch):
    """Whatever else a test checks, each of its actors that has started must replay."""
    rigs, make = [], Rig.__init__

    def make_and_note(rig, *args, **options):
        make(rig, *args, **options)
        rigs.append(rig)

    monkeypatch.setattr(Rig, "__init__", make_and_note)
    yield
    for rig in rigs:
        row = rig.crash().stored.row
        if rig.replays and row.version and row.status != "stalled" and not row.crashes:
            rig.replay()
