"""Evidence on fencing that does not rest on the store's own checks.

Each worker signs all that it writes with the id of its lease. Triggers in the database then record,
in one sequence, each signature that is stored and each lease that ends.
"""

import os
import signal

from postgres_server import schema_of
from workers import inside

import perdure
from perdure.journal import writes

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


class Witness(Signatures):
    """A worker's plugin, which also stands between it and its store."""

    lease = "-" * _ID

    @perdure.hookimpl
    def perdure_encode_payload(self, data):
        return self.lease.encode() + data

    @perdure.hookimpl(wrapper=True)
    def perdure_open_store(self):
        store = yield
        commit = store.commit
        store.commit = lambda worker, batch: self._commit(commit, worker, batch)
        return store

    def _commit(self, commit, worker, batch):
        if any(isinstance(write, writes.Join) for write in batch):
            self.lease = worker
            inside.note("joining", lease=worker)
        turns = [i for i, write in enumerate(batch) if getattr(write, "chunk", None)]
        ambush = inside.folder / "gate-ambush"
        if turns and ambush.exists() and self._wins(ambush):
            # The worst moment: its turns are made, and it is sure of its lease.
            inside.note("ambushed", lease=worker)
            os.kill(os.getpid(), signal.SIGSTOP)
        receipt = commit(worker, batch)
        if fenced := sum(receipt.outcomes[i] == writes.FENCED for i in turns):
            inside.note("fenced", lease=worker, turns=fenced)
        return receipt

    def _wins(self, ambush):
        try:
            ambush.unlink()
        except FileNotFoundError:
            return False
        return True
