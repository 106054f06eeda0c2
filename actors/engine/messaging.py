"""The part of `ctx` that reaches other actors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from typing_extensions import TypeForm

from perdure.definitions.definition import ContextBase, Raises, Spawnable, exception_classes
from perdure.definitions.spawning import Labels, SpawnRequest, spawn_request
from perdure.engine.checks import check_automatic_id, check_name, check_payload, require_no_namesake
from perdure.engine.op import Op
from perdure.engine.work import Remote, Run
from perdure.journal import codec, events
from perdure.journal.details import Target
from perdure.journal.errors import UsageError
from perdure.journal.generics import ANY, Ts, V
from perdure.journal.time import Duration, micros
from perdure.mailbox.envelope import QUEUE, SIGNAL

if TYPE_CHECKING:
    from perdure.engine.incarnation import Incarnation

_NEW_CHILD = {"id": None}  # Shared until a call opens, as a wide gather holds many that have not.


class Messaging(ContextBase):
    _engine: Incarnation

    def call(
        self,
        actor: Spawnable[*Ts, V] | str,
        /,
        *args: *Ts,
        id: str | None = None,
        group: str | None = None,
        priority: int | None = None,
        labels: Labels | None = None,
    ) -> Op[V]:
        """Spawn a child and wait for its result. Cancelling this cancels the child."""
        op = self._spawn(
            events.CALL, actor, spawn_request(actor, args, group, priority, labels), id
        )
        return op.made()

    def spawn(
        self,
        actor: Spawnable[*Ts, Any] | str,
        /,
        *args: *Ts,
        id: str | None = None,
        exist_ok: bool = False,
        send: tuple[str, Any] | None = None,
        delay: Duration | None = None,
        key: str | None = None,
        group: str | None = None,
        priority: int | None = None,
        labels: Labels | None = None,
        timeout: Duration | None = None,
    ) -> Op[str]:
        """Spawn an actor that lives on its own, and give its id."""
        request = spawn_request(actor, args, group, priority, labels, timeout)
        op = self._spawn(events.SPAWN, actor, request, id)
        if exist_ok:
            op.detail["exist_ok"] = True
        if delay is not None:
            op.detail["start"] = self._engine.now + micros(delay)
        if send is not None or key is not None:
            queue, value = first_message(send)
            op.hold(op.release() + codec.SEPARATOR + _message(self._engine, queue, value))
            op.detail["send"] = queue
            if key is not None:
                check_name(self._engine, key, "a key")
                op.detail["key"] = key
        return op.made()

    def _spawn(self, kind: str, actor: Any, request: SpawnRequest, id: str | None) -> Remote[Any]:
        engine = self._engine
        name, arguments, detail, signature = request
        require_no_namesake(engine, actor)
        check_payload(engine, "an actor's argument", arguments)
        check_name(engine, name, "a name")
        if id is None:
            check_automatic_id(engine, name)
        else:
            check_name(engine, id, "an id")
        is_plain_call = kind == events.CALL and id is None and not detail
        target: Any = _NEW_CHILD if is_plain_call else {"id": id, **detail}
        op: Remote[Any] = Remote(engine, kind, name, target, arguments)
        op.decode = codec.untyped if signature is None else signature.result_decoder
        return op

    def send(self, id: str, queue: str, value: Any, *, key: str | None = None) -> Op[bool]:
        """Send a message. It gives False if the actor had already accepted this `key`."""
        return post(self._engine, events.SEND, id, QUEUE, queue, value, key).made()

    def signal(self, id: str, name: str, value: Any = None, *, key: str | None = None) -> Op[bool]:
        return post(self._engine, events.SEND, id, SIGNAL, name, value, key).made()

    def ask(
        self, id: str, queue: str, value: Any, type: TypeForm[V] = ANY, *, raises: Raises = ()
    ) -> Op[V]:
        """Send a message, and wait for the reply of whoever reads it with `receive_request`."""
        op = post(self._engine, events.ASK, id, QUEUE, queue, value, None)
        op.decode, op.raises = codec.decoder(type), exception_classes(raises)
        return op.made()

    def cancel(self, id: str, reason: str = "") -> Op[bool]:
        """Cancel any actor. It gives False if that actor had ended."""
        engine, payload = self._engine, codec.encode(reason, str)
        check_name(engine, id, "an id")
        check_payload(engine, "the reason", payload)
        op: Remote[bool] = Remote(engine, events.CANCEL, "", Target(id=id), payload)
        return op.made()

    def result_of(self, id: str, type: TypeForm[V] = ANY) -> Op[V]:
        """Wait for any actor to end, and give its result. Cancelling this leaves it running."""
        check_name(self._engine, id, "an id")
        if id == self._engine.id:
            raise UsageError(f"actor {id!r} cannot wait for its own result")
        op: Remote[V] = Remote(self._engine, events.AWAIT, "", Target(id=id), b"")
        op.decode = codec.decoder(type)
        return op.made()

    def kv_of(self, id: str) -> Op[dict[str, Any]]:
        """Another actor's KV, as it was when this was first run."""
        check_name(self._engine, id, "an id")
        activity = self._engine.config.catalog.activities["perdure.kv_of"]
        run: Run[dict[str, Any]] = Run(self._engine, activity, activity.signature.encode((id,), {}))
        return run.made()


def post(
    engine: Incarnation,
    kind: str,
    id: str,
    prefix: str,
    name: str,
    value: Any,
    key: str | None,
    encode: codec.Encoder = codec.encode,
) -> Remote[Any]:
    if kind == events.ASK and id == engine.id and engine.method is not None:
        raise UsageError(
            f"the entity {id!r} cannot ask itself, because its methods run one at a time. "
            "Call the method on self, or use tell"
        )
    check_name(engine, id, "an id")
    payload = _message(engine, name, value, encode)
    detail: Target = {"id": id}
    if key is not None:
        check_name(engine, key, "a key")
        detail["key"] = key
    return Remote(engine, kind, prefix + name, detail, payload)


def _message(
    engine: Incarnation, name: str, value: Any, encode: codec.Encoder = codec.encode
) -> bytes:
    check_name(engine, name, "a queue or signal name")
    payload = encode(value)
    check_payload(engine, "a message", payload)
    return payload


def first_message(send: tuple[str, Any] | None) -> tuple[str, Any]:
    if send is None:
        raise UsageError(
            "key= is the key of the message in send=. To spawn only once, give an id and "
            "exist_ok=True"
        )
    if not isinstance(send, tuple | list) or len(send) != 2:
        raise UsageError(f"send takes a pair (queue, value), not {type(send).__name__}")
    return send
