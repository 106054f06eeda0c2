"""Evidence on fencing that does not rest on the store's own checks.

Each worker signs all that it writes with the id of its lease. Triggers in the database then record,
in one sequence, each signature that is stored and each lease that ends.
"""

import signal
from functools import partial

from postgres_server import schema_of
from workers import inside

import perdure
from perdure.journal import writes
from perdure.journal.store import LocalStore, Unfinished
from perdure.plugins.sealing import Sealer

_ID = 32  # The length of a lease's id.
_SIGNATURE = f"substr(NEW.body, 3, {_ID})"  # After the two bytes that mark a payload as encoded.
_TRIGGERS = {
    "ended": ("DELETE ON workers", "OLD.id", "OLD.id"),
    **{
        f"wrote_{table}": (
            f"INSERT ON {table}",
            f"CAST({_SIGNATURE} AS text)",
            f"encode({_SIGNATURE}, 'escape')",
        )
        for table in ("journal", "mail", "jobs")
    },
}


def install(fleet):
    serial = "integer" if fleet.is_sqlite else "bigserial"
    with fleet.connect() as db:
        db.execute(f"CREATE TABLE audit (number {serial} PRIMARY KEY, what text, lease text)")
        for what, (event, sqlite, postgres) in _TRIGGERS.items():
            trigger = f"CREATE TRIGGER {what} AFTER {event} FOR EACH ROW"
            row = (
                f"audit (what, lease) VALUES ('{what}', {sqlite if fleet.is_sqlite else postgres})"
            )
            if fleet.is_sqlite:
                db.execute(f"{trigger} BEGIN INSERT INTO {row}; END")
            else:
                body = f"BEGIN INSERT INTO {schema_of(fleet.url)}.{row}; RETURN NULL; END"
                db.execute(
                    f"CREATE FUNCTION {what}() RETURNS trigger LANGUAGE plpgsql AS $${body}$$"
                )
                db.execute(f"{trigger} EXECUTE FUNCTION {what}()")


def findings(fleet):
    """Counts of the leases that ended, the rows that workers wrote, and those written too late."""
    leases = {note["lease"] for note in fleet.notes("joining")}
    ended, signed, late = set(), 0, 0
    for what, lease in fleet.sql("SELECT what, lease FROM audit ORDER BY number"):
        if what == "ended":
            ended.add(lease)
        elif lease in leases:
            signed += 1
            late += lease in ended
    return {"leases ended": len(ended), "signed rows": signed, "rows after their lease": late}


class Signatures:
    """The plugin with which anyone can read what workers have signed."""

    @perdure.hookimpl
    def perdure_decode_payload(self, data):
        return data[_ID:]


class Witness:
    """A worker's plugin, which stands between it and its store."""

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self):
        store = yield
        store.commit = partial(_witness, store.commit)
        if isinstance(store, LocalStore):
            store.commit_now = partial(_witness, store.commit_now)
        return store


def _witness(commit, lease, batch):
    if any(isinstance(write, writes.Join) for write in batch):
        inside.note("joining", lease=lease)
    turns = [i for i, write in enumerate(batch) if isinstance(write, writes.Turn) and write.chunk]
    if turns and _walks_into_ambush():
        # The worst moment: its turns are made, and it is sure of its lease.
        inside.note("ambushed", lease=lease)
        signal.raise_signal(signal.SIGSTOP)
    sealer = Sealer([lambda data: lease.encode() + data], [Signatures().perdure_decode_payload])

    def finish(rest):
        try:
            receipt = sealer.unseal(rest())
        except Unfinished as unfinished:
            raise Unfinished(partial(finish, unfinished.finish)) from None
        if receipt and (fenced := sum(receipt.outcomes[i] == writes.FENCED for i in turns)):
            inside.note("fenced", turns=fenced)
        return receipt

    return finish(partial(commit, lease, sealer.seal(list(batch))))


def _walks_into_ambush():
    """True for one worker, each time that the test opens this gate."""
    try:
        (inside.folder / "gate-ambush").unlink()
    except FileNotFoundError:
        return False
    return True
