"""What is left of a quota, for the whole and for each group, and which work waits for one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from perdure.journal.rows import Holdup
from perdure.journal.time import SECOND, micros
from perdure.journal.writes import Quota
from perdure.plugins.sql import changes
from perdure.plugins.sql.session import Session, scalar
from perdure.plugins.sql.transaction import Transaction

# Claims that a rate would space more closely than this may come together, as polls cannot.
_BURST: Final = 20_000
_ALL: Final = 2**31

_NEW: Final = """
    INSERT INTO @quotas (name, next_claim) VALUES (?, 0) ON CONFLICT DO NOTHING"""
_QUOTA: Final = """
    SELECT next_claim, concurrency, spacing, group_concurrency, group_spacing
    FROM @quotas WHERE name = ?"""
_COUNT: Final = "SELECT count(*) FROM @{} WHERE quota = ?"
_GROUP_COUNTS: Final = """
    SELECT v.group_name, (
        SELECT count(*) FROM @{} WHERE quota = v.name AND group_name = v.group_name
    ) FROM [name, group_name]"""
_HOLDERS: Final = "SELECT uid FROM @{} WHERE quota = ? AND group_name = ? {{skip}}"
_GROUP_RATES: Final = """
    SELECT t.group_name, next_claim FROM [name, group_name] JOIN @group_rates AS t
    ON <<t.name = v.name AND t.group_name = v.group_name>>"""
_FORGET_RATES: Final = """
    DELETE FROM @group_rates WHERE rowid IN <<
        SELECT rowid FROM @group_rates WHERE name = ? AND next_claim < ?
        ORDER BY next_claim LIMIT 500>>"""


@dataclass(slots=True)
class _Meter:
    places: int  # How many more may run at once.
    spacing: int  # Between claims.
    next_claim: int

    def room(self, now: int) -> int:
        by_rate = (now - self.next_claim) // self.spacing + 1 if self.spacing else _ALL
        return max(0, min(self.places, by_rate))


class Allowance:
    """It locks the quota's row, so that no other worker counts on the same places."""

    def __init__(self, tx: Transaction, table: str, quota: Quota) -> None:
        self._tx, self._table, self.name = tx, table, quota.name
        tx.save()
        while not (rows := [*tx.db.query(_QUOTA + " {lock}", quota.name)]):
            tx.db.execute(_NEW, quota.name)
        [self._stored] = rows
        # The limits are stored so that a client can tell what holds work up.
        self._limits = concurrency, spacing, _, group_spacing = (
            min(quota.concurrency or 0, _ALL),
            micros(1 / quota.rate) if quota.rate else 0,
            min(quota.group_concurrency or 0, _ALL),
            micros(1 / quota.group_rate) if quota.group_rate else 0,
        )
        running = scalar(tx.db.query(_COUNT.format(table), quota.name)) if concurrency else 0
        self._whole = self._meter(concurrency, running, spacing, self._stored[0])
        self._groups: dict[str, _Meter] = {}
        self._spent: dict[str, int] = {}
        self._unsaved = self._limits != self._stored[1:] or self._is_far(self._stored[0], spacing)
        if group_spacing:
            tx.db.execute(_FORGET_RATES, quota.name, tx.now - _BURST)

    def _is_far(self, next_claim: int, spacing: int) -> bool:
        """No claim is further off than one spacing, unless the clock or the rate has changed."""
        return next_claim > self._tx.now + spacing

    def _meter(self, concurrency: int, running: int, spacing: int, next_claim: int) -> _Meter:
        now = self._tx.now
        next_claim = min(max(next_claim, now - max(0, _BURST - spacing)), now + spacing)
        return _Meter(concurrency - running if concurrency else _ALL, spacing, next_claim)

    def load(self, groups: Iterable[str]) -> None:
        """It must come before any other mention of these groups."""
        *_, concurrency, spacing = self._limits
        rows = [(self.name, group) for group in groups if group not in self._groups]
        db, counting = self._tx.db, _GROUP_COUNTS.format(self._table)
        count_rows = db.query(counting, rows=rows) if rows and concurrency else ()
        times: dict[str, int] = dict(db.query(_GROUP_RATES, rows=rows) if rows and spacing else ())
        counts: dict[str, int] = dict(count_rows)
        for _, group in rows:
            running, time = counts.get(group, 0), times.get(group, 0)
            self._groups[group] = self._meter(concurrency, running, spacing, time)
            if self._is_far(time, spacing):
                self._spent[group] = 0

    def _meters(self, group: str | None) -> list[_Meter]:
        return [self._whole] if group is None else [self._whole, self._groups[group]]

    def room(self, group: str | None = None) -> int:
        return min(meter.room(self._tx.now) for meter in self._meters(group))

    def next_time(self, group: str | None = None) -> int | None:
        """When there will be room. None if some work must end first."""
        meters = self._meters(group)
        return max(m.next_claim for m in meters) if all(m.places > 0 for m in meters) else None

    def spend(self, group: str, claims: int = 1) -> None:
        self._spent[group] = self._spent.get(group, 0) + claims
        self._unsaved |= bool(self._whole.spacing)
        for meter in self._meters(group):
            meter.places -= claims
            meter.next_claim += meter.spacing * claims

    def lock_full(self, groups: Iterable[str]) -> list[str]:
        """Those in which no holder can end before this commit does, and so miss what it hides."""
        holders = _HOLDERS.format(self._table)
        asked = {group: self._tx.db.query(holders, self.name, group) for group in groups}
        return [group for group, rows in asked.items() if len([*rows]) >= self._limits[2] > 0]

    def save(self) -> None:
        pending, name = self._tx.pending, self.name
        if self._unsaved:
            pending[changes.SAVE_QUOTA][name] = (self._whole.next_claim, *self._limits, name)
        for group in self._spent if self._limits[-1] else ():
            row = (name, group, self._groups[group].next_claim)
            pending[changes.PUT_GROUP_RATE][name, group] = row


def holdups(db: Session, table: str, name: str, group: str) -> list[Holdup]:
    """The limits that keep work of this name and group from being claimed now."""
    found, now = [], db.now()
    for time, most, spacing, most_each, spacing_each in list(db.query(_QUOTA, name)):
        [(_, running)] = db.query(_GROUP_COUNTS.format(table), rows=[(name, group)])
        rates = db.query(_GROUP_RATES, rows=[(name, group)])
        if most and most <= scalar(db.query(_COUNT.format(table), name)):
            found.append(Holdup(name, "concurrency", most, None))
        if spacing and time > now - _BURST:
            found.append(Holdup(name, "rate", SECOND / spacing, None))
        if 0 < most_each <= running:
            found.append(Holdup(name, "group_concurrency", most_each, group))
        if spacing_each and (scalar(row[1:] for row in rates) or 0) > now - _BURST:
            found.append(Holdup(name, "group_rate", SECOND / spacing_each, group))
    return found
