"""OpenTelemetry traces and metrics: `app.open(store, plugins=[OpenTelemetry()])`.

A client's span travels in the store with its spawn or message, so the spans that follow join its
trace in whichever process they happen. Replay calls no hook, and so makes no span.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Final

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.metrics import MeterProvider, get_meter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.journal import codec, events
from perdure.plugins.hookspecs import Attempt, CommittedTurn, hookimpl

__all__ = ["OpenTelemetry"]

_W3C: Final = TraceContextTextMapPropagator()
_HEADERS: Final = ("traceparent", "tracestate")
_READS: Final = frozenset({events.MESSAGE, events.MESSAGES, events.SIGNAL})
_LINKS: Final = 128  # The SDK's own default limit.
_SECONDS: Final = [step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5)]
_DEPTHS: Final = [0, *(10**power for power in range(8))]


class OpenTelemetry:
    """Metrics are labelled only with registered names and fixed words, never with an id."""

    def __init__(
        self,
        *,
        tracer_provider: otel.TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        self._tracer = otel.get_tracer("perdure", tracer_provider=tracer_provider)
        meter = get_meter("perdure", meter_provider=meter_provider)
        self._depth, self._turn, self._commit, self._attempt = (
            meter.create_histogram(name, unit, text, explicit_bucket_boundaries_advisory=buckets)
            for name, unit, buckets, text in (
                ("perdure.mailbox.depth", "{message}", _DEPTHS, "Unread messages after a turn"),
                ("perdure.turn.duration", "s", _SECONDS, "Time that a turn ran for"),
                ("perdure.commit.duration", "s", _SECONDS, "Time that a group commit took"),
                ("perdure.activity.duration", "s", _SECONDS, "Time that an attempt took"),
            )
        )
        self._stalls = meter.create_counter("perdure.actor.stalls", "{stall}", "Actors stalled")
        self._endings = meter.create_counter("perdure.actor.endings", "{actor}", "Actors ended")

    @hookimpl
    def perdure_trace(self, action: str, actor_id: str) -> str | None:
        attributes = {"perdure.actor.id": actor_id}
        span = self._tracer.start_span(action, kind=otel.SpanKind.PRODUCER, attributes=attributes)
        span.end()
        headers: dict[str, str] = {}
        _W3C.inject(headers, otel.set_span_in_context(span))
        return " ".join(headers[name] for name in _HEADERS if name in headers) or None

    @hookimpl
    @contextmanager
    def perdure_around_activity(self, activity: Attempt) -> Iterator[None]:
        labels = {"perdure.activity.name": activity.name}
        attributes: dict[str, str | int] = {
            **labels,
            "perdure.actor.id": activity.actor_id,
            "perdure.activity.attempt": activity.attempt,
        }
        outcome, began = "cancelled", time.perf_counter()
        with self._tracer.start_as_current_span(
            f"activity {activity.name}",
            _context_of(activity.trace),
            otel.SpanKind.CONSUMER,
            attributes,
        ) as span:
            try:
                yield
                outcome = "ok"
            except Exception:
                outcome = "error"
                raise
            finally:
                labels["perdure.activity.outcome"] = outcome
                span.set_attributes(labels)
                self._attempt.record(time.perf_counter() - began, labels)

    @hookimpl
    def perdure_committed(self, turns: Sequence[CommittedTurn]) -> None:
        now = time.time_ns()
        self._commit.record(turns[0].commit_seconds)
        for turn in turns:
            labels = {"perdure.actor.name": turn.name}
            self._turn.record(turn.step_seconds, labels)
            self._depth.record(turn.unread, labels)
            if turn.status == "stalled":
                self._stalls.add(1, labels)
            elif turn.status != "running":
                self._endings.add(1, {**labels, "perdure.actor.status": turn.status})
            self._trace_turn(turn, now)

    def _trace_turn(self, turn: CommittedTurn, now: int) -> None:
        """Made afterwards, so that work which is never committed leaves no span."""
        span = self._tracer.start_span(
            f"turn {turn.name}",
            _context_of(turn.trace),
            otel.SpanKind.CONSUMER,
            attributes={
                "perdure.actor.id": turn.actor_id,
                "perdure.actor.name": turn.name,
                "perdure.actor.incarnation": turn.incarnation,
                "perdure.actor.status": turn.status,
                "perdure.turn.events": len(turn.events),
            },
            links=list(islice(_other_senders(turn), _LINKS)),
            start_time=now - int((turn.step_seconds + turn.commit_seconds) * 1e9),
        )
        if turn.status in ("stalled", "failed"):
            span.set_status(otel.StatusCode.ERROR, f"the actor {turn.status}")
        span.end(now)


def _other_senders(turn: CommittedTurn) -> Iterator[otel.Link]:
    """A turn may read many messages, and a span has only one parent."""
    seen = {"", turn.trace}
    for event in turn.events:
        if event.kind in _READS:
            for trace in map(codec.trace_of, event.payload.split(codec.SEPARATOR)):
                if trace not in seen:
                    seen.add(trace)
                    yield otel.Link(otel.get_current_span(_context_of(trace)).get_span_context())


@lru_cache(1024)
def _context_of(trace: str) -> Context:
    """Empty, rather than the current one, if the trace is missing or is not ours."""
    return _W3C.extract(dict(zip(_HEADERS, trace.split(" ", 1), strict=False)), Context())
