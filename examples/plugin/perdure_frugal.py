"""An example plugin that keeps a store small: it compresses payloads, and bounds backlogs.

Install it with `pip install ./examples/plugin`. perdure then finds it by its entry point.
"""

import zlib

import perdure
from perdure.journal.rows import ActorRow
from perdure.mailbox.envelope import Envelope

SMALLEST = 256  # Bytes. Below this, compression saves too little to pay for its time.
MOST_UNREAD = 1000

# Decoders see what any plugin has encoded, so each must recognise its own work.
_MARK = b"\0zlib\0"


@perdure.hookimpl(tryfirst=True)  # Before any encryption, whose output would not shrink.
def perdure_encode_payload(data: bytes) -> bytes | None:
    if len(data) < SMALLEST:
        return None
    packed = _MARK + zlib.compress(data, level=1)
    return packed if len(packed) < len(data) else None


@perdure.hookimpl
def perdure_decode_payload(data: bytes) -> bytes | None:
    return zlib.decompress(data[len(_MARK) :]) if data.startswith(_MARK) else None


@perdure.hookimpl
def perdure_admit(actor: ActorRow, envelope: Envelope) -> None:
    """Push back on senders. Signals still pass, so that a swamped actor can be steered."""
    if not envelope.is_signal and actor.unread + envelope.count > MOST_UNREAD:
        raise perdure.SendRefused(
            f"it has {actor.unread} unread messages and may have {MOST_UNREAD}; try again later"
        )
