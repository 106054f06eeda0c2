"""The public names that only the author of a plugin needs."""

from perdure.client.delivery import StaleBatch, deliver
from perdure.client.outbox import Call, Outbox, Payloads, ResultCodec
from perdure.client.retirement import retired_keys
from perdure.journal.signature import signature_of
from perdure.journal.time import Duration, seconds
from perdure.plugins.address import parse as parse_address

__all__ = [
    "Call",
    "Duration",
    "Outbox",
    "Payloads",
    "ResultCodec",
    "StaleBatch",
    "deliver",
    "parse_address",
    "retired_keys",
    "seconds",
    "signature_of",
]
