"""The statements that a commit puts off until it must read or end, in the order they then run."""

from typing import Any, Final

from perdure.mailbox.envelope import SIGNAL
from perdure.plugins.sql import schema
from perdure.plugins.sql.records import COMMON, HOT, JOB_STATE, RARE, STAMP, USUAL
from perdure.plugins.sql.schema import BASE, CHANGES, HELD, IS_MESSAGE
from perdure.plugins.sql.session import Delete, Insert, Script, Update

ADD_ACTOR: Final = Insert(schema.ACTORS)
ADD_USUAL_ACTOR: Final = Insert(schema.ACTORS, fixed=USUAL)
SAVE_HOT: Final = Update(schema.ACTORS, HOT)
SAVE_STAMP: Final = Update(schema.ACTORS, STAMP + HOT)
SAVE_COMMON: Final = Update(schema.ACTORS, COMMON + HOT)
SAVE_ACTOR: Final = Update(schema.ACTORS, RARE + COMMON + HOT)
ADD_CHUNK: Final = Insert(schema.JOURNAL)
ADD_LOST: Final = Insert(schema.LOST, replace=True)

ADD_MAIL: Final = Insert(schema.MAIL)
TAKE_MAIL: Final = Delete(schema.MAIL, ("uid =", "channel =", "last >", "last <="))
TRIM_MAIL: Final = Update(schema.MAIL, ("count",))
BURY: Final = Insert(schema.DEAD)
BURY_UNREAD: Final = Script(
    f"""INSERT INTO @dead_letters ({", ".join(schema.DEAD.columns)})
    SELECT t.uid, last, channel, count, time, buried,
        CASE WHEN substr(channel, 1, {len(SIGNAL)}) = '{SIGNAL}' THEN v.value ELSE reason END,
        ticket, body, 1
    FROM [uid, buried, reason, value] JOIN @mail AS t ON <<t.uid = v.uid>> WHERE {IS_MESSAGE}"""
)
CLEAR_MAIL: Final = Delete(schema.MAIL, ("uid =",))

_UNTRIED: Final[dict[str, Any]] = {
    "attempt": 1,
    "pin": "",
    "quota": None,
    "declined": "",
    "last_error": b"",
}
_ZEROS: Final = dict.fromkeys(("crashes", "stopped", "started", "survived", "progress", "begun"), 0)
ADD_JOB: Final = Insert(schema.JOBS, fixed=_UNTRIED | _ZEROS)
REUSE_JOB: Final = Update(schema.JOBS, ("op", "route", "body"))
SAVE_JOB: Final = Update(schema.JOBS, JOB_STATE)
SAVE_PROGRESS: Final = Update(schema.JOBS, ("progress", "begun"))
SAVE_ERROR: Final = Update(schema.JOBS, ("last_error",))
DROP_JOB: Final = Delete(schema.JOBS, ("uid =", "incarnation =", "op ="))
# After the statements that end claims. They wait for any commit that is hiding the group's jobs.
RELEASE_JOBS: Final = Script(
    f"""UPDATE @jobs SET pin = ''
    WHERE pin = '{HELD}' AND group_name IN <<SELECT v.group_name FROM [group_name]>>"""
)
USE_AFFINITY: Final = Update(schema.AFFINITIES, ("used",))
SAVE_QUOTA: Final = Update(schema.QUOTAS, schema.QUOTAS.columns[1:])
PUT_GROUP_RATE: Final = Insert(schema.GROUP_RATES, replace=True)

_PUT_KV = Insert(schema.KV, replace=True)
MERGE_KV: Final = Script(
    f"""INSERT INTO @kv (uid, layer, key, updated, value)
    SELECT t.uid, {BASE}, key, updated, value
    FROM [uid] JOIN @kv AS t ON <<t.uid = v.uid AND layer = {CHANGES}>>
    WHERE value IS NOT NULL {_PUT_KV.on_conflict}"""
)
MERGE_KV_DELETIONS: Final = Script(
    f"""DELETE FROM @kv WHERE rowid IN <<
        SELECT (SELECT rowid FROM @kv WHERE uid = t.uid AND layer = {BASE} AND key = t.key)
        FROM [uid] JOIN @kv AS t ON <<t.uid = v.uid AND layer = {CHANGES}>> WHERE value IS NULL>>"""
)
CLEAR_KV_LAYER: Final = Delete(schema.KV, ("uid =", "layer ="))
PUT_KV: Final = Insert(schema.KV, replace=True)
DROP_KV: Final = Delete(schema.KV, ("uid =", "layer =", "key ="))

PUT_KEY: Final = Insert(schema.KEYS, replace=True)
PUT_REQUEST: Final = Insert(schema.REQUESTS, replace=True)
DROP_REQUEST: Final = Delete(schema.REQUESTS, ("uid =", "ticket ="))

ADD_ITEMS: Final = Insert(schema.ITEMS)
PUT_STEP: Final = Insert(schema.STEPS, replace=True)
DROP_JOB_STEPS: Final = Delete(schema.STEPS, ("uid =", "incarnation =", "op ="))
DROP_STEPS: Final = Delete(schema.STEPS, ("uid =",))

DROP_LABEL: Final = Delete(schema.LABELS, ("label =", "label_value =", "uid ="))
ADD_LABEL: Final = Insert(schema.LABELS)
