"""Shortening the lease of a worker whose connections the server has seen close.

Each direct connection of a process shares one advisory lock, and each renewal notes that lock's key
in the worker's row. If nobody holds the lock, the process has died or is reconnecting. One that is
alive gets its whole lease back at its next renewal.

The lease stays whole if the worker is behind a pooler, where it holds no lock, or if it has not
renewed since the server last started, as that closed the connections of the living too.
"""

from typing import Final

from perdure.journal.time import SECOND

_KEY: Final = "perdure.lock_key"
_LEAST_LEFT: Final = 2 * SECOND  # Twice the longest time between renewals.

# A server that recovers from the crash of one backend keeps its start time, but not its statistics.
_STARTED: Final = "greatest(pg_postmaster_start_time(), (SELECT stats_reset FROM pg_stat_bgwriter))"

# Takes the key, and the process id that the connection was told. A pooler makes that id up.
HOLD: Final = f"""
    SELECT set_config('{_KEY}', CAST(key AS text), false) FROM CAST(? AS bigint) AS key
    WHERE CASE WHEN pg_backend_pid() = ? THEN pg_try_advisory_lock_shared(key) END"""
# Assignments for the row of a worker that joins or renews.
NOTE: Final = f"""
    lock_key = CAST(nullif(current_setting('{_KEY}', true), '') AS bigint),
    server_started = {_STARTED}"""
# Takes the id of the worker that looks, and needs a relation `clock` with the column `now`.
SHORTEN: Final = f"""
    UPDATE @workers SET lock_key = NULL,
        expires = least(expires, now + greatest((expires - now) / 5, {_LEAST_LEFT}))
    FROM clock WHERE id IN <<
        SELECT id FROM @workers WHERE id <> ? AND lock_key IS NOT NULL
        AND server_started = {_STARTED} AND lock_key NOT IN (
            SELECT CAST(classid AS bigint) * 4294967296 + CAST(objid AS bigint) FROM pg_locks
            WHERE locktype = 'advisory' AND classid < 2147483648
        ) FOR NO KEY UPDATE SKIP LOCKED>>"""
