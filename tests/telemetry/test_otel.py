"""The OpenTelemetry plugin, against the real SDK."""

import subprocess
import sys

import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    StatusCode,
    TraceFlags,
    TraceState,
    use_span,
)

import perdure
from perdure import Context
from perdure.plugins.otel import OpenTelemetry

pytestmark = pytest.mark.anyio
app = perdure.App()


class Telemetry:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.tracer = traces.get_tracer("test")
        self.plugin = OpenTelemetry(tracer_provider=traces, meter_provider=meters)

    def open(self, store=":memory:"):
        return app.open(store, plugins=[self.plugin], deps=self.tracer)

    def spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [metric for metric in scope.metrics if metric.name == name]
        return {tuple(point.attributes.values()): point for point in metric.data.data_points}


@pytest.fixture
def otel():
    return Telemetry()


@app.activity
async def on_loop() -> None:
    perdure.current_activity().deps.start_span("inside on_loop").end()


@app.activity
def in_thread() -> None:
    perdure.current_activity().deps.start_span("inside in_thread").end()


@app.activity(retry=perdure.Retry(2, delay=0))
async def flaky() -> None:
    if perdure.current_activity().attempt == 1:
        raise OSError("not yet")


@app.activity(timeout=0.01)
async def hanging() -> None:
    await anyio.sleep_forever()


@app.actor
async def child(ctx: Context) -> None:
    await ctx.run(in_thread)


@app.actor
async def parent(ctx: Context) -> None:
    await ctx.run(on_loop)
    await ctx.call(child)


@app.actor
async def server(ctx: Context) -> None:
    while True:
        request = await ctx.receive_request("in", int)
        await ctx.run(on_loop)
        request.reply(1 / request.value)


@app.actor
async def batcher(ctx: Context) -> int:
    return len(await ctx.receive_many("in", limit=1000))


def is_child(span, of):
    return span.parent is not None and (span.context.trace_id, span.parent.span_id) == (
        of.context.trace_id,
        of.context.span_id,
    )


async def test_a_spawn_links_the_callers_span_to_activities_and_children(otel, store_url):
    async with otel.open(store_url) as rt:
        with otel.tracer.start_as_current_span("request"):
            ref = await rt.spawn(parent, id="p")
        await ref.result()
    [spawn] = otel.spans("spawn")
    assert is_child(spawn, *otel.spans("request"))
    assert spawn.attributes["perdure.actor.id"] == "p"
    for name in ("on_loop", "in_thread"):
        [attempt] = otel.spans(f"activity {name}")
        assert is_child(attempt, spawn)
        assert is_child(*otel.spans(f"inside {name}"), attempt)
    for name in ("parent", "child"):
        turns = otel.spans(f"turn {name}")
        assert all(is_child(turn, spawn) for turn in turns)
        assert turns[-1].attributes["perdure.actor.status"] == "completed"


async def test_each_message_brings_its_own_trace(otel):
    async with otel.open() as rt:
        ref = await rt.spawn(server)
        await ref.send("in", 1)
        await ref.send_many("in", [1])
        assert await ref.ask("in", 2) == 0.5
    senders = otel.spans("send") + otel.spans("ask")
    assert len({span.context.trace_id for span in senders}) == 3
    for attempt, sender in zip(otel.spans("activity on_loop"), senders, strict=True):
        assert is_child(attempt, sender)


async def test_a_turn_links_to_the_senders_that_are_not_its_parent(otel, tmp_path):
    async with perdure.connect(tmp_path / "store.db", plugins=[otel.plugin]) as client:
        ref = await client.spawn(batcher, id="b")
        for number in range(3):
            await ref.send("in", number)
    async with otel.open(tmp_path / "store.db") as rt:
        assert await rt.ref("b").result() == 3
    *others, last = otel.spans("send")
    turn = otel.spans("turn batcher")[-1]
    assert is_child(turn, last)
    assert [link.context.span_id for link in turn.links] == [s.context.span_id for s in others]


CLIENT = """
import sys, anyio, perdure
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from perdure.plugins.otel import OpenTelemetry

async def main():
    async with perdure.connect(sys.argv[1], plugins=[OpenTelemetry()]) as client:
        trace.set_tracer_provider(TracerProvider())
        with trace.get_tracer("shop").start_as_current_span("request") as span:
            await client.spawn("parent", id="p")
        print(span.get_span_context().trace_id)

anyio.run(main)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_trace_crosses_processes(otel, store_url):
    trace_id = int(subprocess.check_output([sys.executable, "-I", "-c", CLIENT, store_url]))
    async with otel.open(store_url) as rt:
        await rt.ref("p").result()
    assert otel.spans("activity in_thread")
    assert {span.context.trace_id for span in otel.exporter.get_finished_spans()} == {trace_id}


async def test_replay_makes_no_span(otel, tmp_path):
    async with otel.open(tmp_path / "store.db") as rt:
        ref = await rt.spawn(server, id="s")
        for _ in range(3):
            await ref.ask("in", 1)
        recorded = len(await ref.history())
    otel.exporter.clear()
    async with otel.open(tmp_path / "store.db") as rt:
        await rt.ref("s").ask("in", 1)
        new = len(await rt.ref("s").history()) - recorded
    [ask] = otel.spans("ask")
    assert len(otel.spans("activity on_loop")) == 1
    assert sum(turn.attributes["perdure.turn.events"] for turn in otel.spans("turn server")) == new
    assert {span.context.trace_id for span in otel.exporter.get_finished_spans()} == {
        ask.context.trace_id
    }


@pytest.mark.parametrize("sampled", [True, False])
async def test_the_callers_sampling_decision_and_state_are_kept(otel, sampled):
    state = TraceState([("vendor", "a b"), ("other", "c")])
    caller = NonRecordingSpan(SpanContext(1, 2, True, TraceFlags(sampled), state))
    async with otel.open() as rt:
        with use_span(caller):
            await (await rt.spawn(parent)).result()
    spans = otel.exporter.get_finished_spans()
    assert bool(spans) == sampled
    assert all(dict(span.context.trace_state) == dict(state) for span in spans)


async def test_an_untraced_spawn_does_not_join_the_span_that_opened_the_runtime(otel, tmp_path):
    async with perdure.connect(tmp_path / "store.db") as client:
        await client.spawn(child, id="c")
    with otel.tracer.start_as_current_span("start-up"):
        async with otel.open(tmp_path / "store.db") as rt:
            await rt.ref("c").result()
    assert [span.parent for span in otel.spans("activity in_thread")] == [None]


async def test_each_attempt_has_a_span_with_its_outcome(otel):
    async with otel.open() as rt:
        await (await rt.spawn(flaky)).result()
        with pytest.raises(perdure.ActorFailed):
            await (await rt.spawn(hanging)).result()
    failed, passed = otel.spans("activity flaky")
    assert failed.status.status_code == StatusCode.ERROR
    assert failed.events[0].attributes["exception.message"] == "not yet"
    assert passed.status.is_ok and passed.attributes["perdure.activity.attempt"] == 2
    counts = {key: point.count for key, point in otel.points("perdure.activity.duration").items()}
    assert counts == {("flaky", "error"): 1, ("flaky", "ok"): 1, ("hanging", "cancelled"): 1}


async def test_metrics_have_one_series_for_a_name_however_many_actors(otel):
    async with otel.open() as rt:
        for number in range(20):
            await (await rt.spawn(child, id=f"c{number}")).result()
        ref = await rt.spawn(server)
        await ref.send_many("in", [0] * 41)
        with pytest.raises(perdure.ActorStalled):
            await ref.result()
    depth, turns = otel.points("perdure.mailbox.depth"), otel.points("perdure.turn.duration")
    assert set(depth) == set(turns) == {("child",), ("server",)}
    assert depth["child",].max == 0 and depth["server",].max in (40, 41)  # Before or after a read.
    assert turns["child",].count == len(otel.spans("turn child")) and turns["child",].sum > 0
    [commits] = otel.points("perdure.commit.duration").values()
    assert 0 < commits.count <= sum(point.count for point in turns.values()) and commits.sum > 0
    for name, expected in (("stalls", {("server",): 1}), ("endings", {("child", "completed"): 20})):
        points = otel.points(f"perdure.actor.{name}")
        assert {key: point.value for key, point in points.items()} == expected
    assert otel.spans("turn server")[-1].status.status_code == StatusCode.ERROR
