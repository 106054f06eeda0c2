import math
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest

from perdure.journal import writes
from perdure.journal.errors import MailboxFull, RetryAfter, SendRefused, StoreError, UsageError
from perdure.journal.limits import MIB, Limits
from perdure.plugins.hookspecs import Attempt, hookimpl
from perdure.plugins.manager import Plugins
from perdure.plugins.policies import Defaults
from perdure.plugins.retry import Retry

ROW = SimpleNamespace(id="a")


def manager(*extra, retention=None, random=1.0, **limits):
    return Plugins(extra, Defaults(Limits(**limits), retention, lambda: random))


def plugin(**hooks):
    return SimpleNamespace(**{f"perdure_{name}": hookimpl(hook) for name, hook in hooks.items()})


def attempt(number=1, retry=None):
    return Attempt("charge", "a", number, "key", retry, "")


def broken():
    raise RuntimeError("broken")


async def asynchronous(): ...


def generator():
    yield


@asynccontextmanager
async def asynchronous_manager():
    yield


class Observer:
    @hookimpl
    def perdure_committed(self, turns):
        turns.append(self)

    @property
    def perdure_lazy(self):
        raise AssertionError("registration must not run a property")


def test_with_no_plugins_the_hot_paths_can_skip_every_hook():
    plugins = manager()
    flags = (plugins.traces, plugins.observes, plugins.wraps_activities, plugins.retains)
    assert flags == (False, False, False, False)


@pytest.mark.parametrize(
    ("hook", "flag"),
    [
        ("trace", "traces"),
        ("committed", "observes"),
        ("around_activity", "wraps_activities"),
        ("retention", "retains"),
    ],
)
def test_a_flag_shows_that_its_hook_is_implemented(hook, flag):
    assert getattr(manager(plugin(**{hook: lambda: None})), flag) is True


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (Observer, r"pass an instance, Observer\(\)"),
        (object(), "not a plugin"),
        ("otel", "not a plugin"),
        (plugin(commited=lambda: None), "the nearest is perdure_committed"),
        (SimpleNamespace(perdure_committed=lambda: None), "mark it with @perdure.hookimpl"),
        (plugin(committed=lambda turn: None), "turn"),
        (plugin(committed=asynchronous), "async def"),
        (plugin(around_activity=asynchronous_manager), "async def"),
        (plugin(around_activity=generator), "@contextmanager"),
        (SimpleNamespace(perdure_committed=hookimpl(wrapper=True)(lambda: (yield))), "wrapper"),
        (plugin(encode_payload=lambda data: data), "perdure_decode_payload too"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_plugin_is_refused_at_registration(bad, complaint):
    with pytest.raises(UsageError, match=complaint):
        manager(bad)


def test_plugins_must_come_in_a_list():
    with pytest.raises(UsageError, match="must be a list"):
        Plugins(Observer(), Defaults(Limits(), None, float))


@pytest.fixture
def installed_module(tmp_path, monkeypatch):
    info = tmp_path / "sample_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: sample-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[perdure]\nsample = sample_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "sample_plugin.py"
    sys.modules.pop("sample_plugin", None)


def test_an_installed_plugin_is_found_and_may_also_be_listed(installed_module):
    source = """
from perdure.plugins.hookspecs import hookimpl
@hookimpl
def perdure_committed(turns):
    turns.append("seen")
"""
    installed_module.write_text(source)
    for plugins in (manager(), manager(sys.modules["sample_plugin"])):
        turns = []
        plugins.committed(turns)
        assert turns == ["seen"]


def test_an_installed_plugin_that_cannot_load_is_named(installed_module):
    installed_module.write_text("raise ImportError('no key library')")
    with pytest.raises(UsageError, match=r"installed plugin sample .*no key library"):
        manager()


def test_an_observer_that_raises_is_logged_and_the_others_still_run(caplog):
    first, last, turns = Observer(), Observer(), []
    manager(first, plugin(committed=broken), last).committed(turns)
    assert turns == [last, first]
    assert [(record.name, str(record.exc_info[1])) for record in caplog.records] == [
        ("perdure", "broken")
    ]


@pytest.mark.parametrize(
    ("number", "retry", "error", "delay"),
    [
        (1, None, OSError(), None),
        (1, Retry(3), OSError(), 0.1),
        (2, Retry(3), OSError(), 0.2),
        (3, Retry(3), OSError(), None),
        (5000, Retry(9999), OSError(), 60),
        (1, Retry(3), RetryAfter(90), 90),
        (3, Retry(3), RetryAfter(90), None),
        (7, None, RetryAfter(timedelta(seconds=2)), 2),
        (1, None, RetryAfter(-1), 0),
        (1, Retry(3), RetryAfter("soon"), 0.1),
    ],
)
def test_the_default_retry_policy(number, retry, error, delay):
    assert manager().retry_delay(attempt(number, retry), error) == delay


def test_jitter_takes_up_to_half_off():
    assert manager(random=0.0).retry_delay(attempt(1, Retry(2, delay=8)), OSError()) == 4


@pytest.mark.parametrize(
    ("answer", "delay", "logged"),
    [
        (5, 5, False),
        (0, 0, False),
        (False, None, False),
        (None, 0.1, False),
        (True, 0.1, True),
        (-1, 0.1, True),
        (math.nan, 0.1, True),
        ("5", 0.1, True),
    ],
)
def test_a_plugin_sets_the_retry_delay_unless_it_talks_nonsense(answer, delay, logged, caplog):
    plugins = manager(plugin(retry_delay=lambda: answer))
    assert plugins.retry_delay(attempt(1, Retry(2)), OSError()) == delay
    assert bool(caplog.records) == logged


def test_a_policy_that_raises_is_logged_and_the_safe_answer_stands(caplog):
    plugins = manager(
        plugin(retry_delay=broken, should_continue=broken, retention=broken, trace=broken),
        retention=5,
    )
    assert plugins.retry_delay(attempt(1, Retry(2)), OSError()) == 0.1
    assert plugins.should_continue("chat", 10_000, 0) is True
    assert plugins.retention(ROW) is None
    assert plugins.trace("send", "a") == ""
    assert len(caplog.records) == 4


def test_should_continue_turns_true_at_either_threshold():
    ask = manager().should_continue
    assert not ask("chat", 9_999, 16 * MIB - 1)
    assert ask("chat", 10_000, 0)
    assert ask("chat", 0, 16 * MIB)


def test_even_a_trylast_plugin_is_asked_before_the_defaults():
    hook = hookimpl(trylast=True)(lambda actor: {"short": True, "long": False}.get(actor))
    ask = manager(SimpleNamespace(perdure_should_continue=hook)).should_continue
    assert (ask("short", 1, 1), ask("long", 10**6, 1), ask("other", 10**6, 1)) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize(
    ("answer", "kept"), [(None, 5), (0, 0), (9, 9), (math.inf, None), (-1, None), (False, None)]
)
def test_a_plugin_overrules_the_retention_setting(answer, kept):
    assert manager(plugin(retention=lambda: answer), retention=5).retention(ROW) == kept


def test_history_is_kept_for_ever_unless_a_retention_is_set():
    assert manager().retention(ROW) is None
    assert manager(retention=0).retains


@pytest.mark.parametrize(
    ("answer", "trace"), [("00-ab", "00-ab"), (None, ""), ("a\tb", ""), (5, "")]
)
def test_a_trace_is_printable_ascii_or_nothing(answer, trace):
    assert manager(plugin(trace=lambda: answer)).trace("send", "a") == trace


def spans(seen, name):
    @contextmanager
    def around(activity):
        seen.append(f"{name} {activity.name}")
        try:
            yield
        except OSError:
            seen.append(f"{name} failed")
            raise

    return plugin(around_activity=around)


def test_every_plugin_surrounds_the_attempt_and_none_can_swallow_its_error():
    seen = []
    swallowing = plugin(around_activity=lambda: suppress(OSError))
    around = manager(spans(seen, "inner"), swallowing, spans(seen, "outer")).around_activity
    with pytest.raises(OSError), around(attempt()):
        raise OSError
    assert seen == ["outer charge", "inner charge", "inner failed", "outer failed"]


def test_a_plugin_that_cannot_enter_fails_the_attempt_and_unwinds_the_others():
    @contextmanager
    def refusing():
        raise OSError
        yield

    seen = []
    around = manager(plugin(around_activity=refusing), spans(seen, "outer")).around_activity
    with pytest.raises(OSError), around(attempt()):
        seen.append("ran")
    assert seen == ["outer charge", "outer failed"]


def test_an_unknown_scheme_is_named_without_the_password():
    with pytest.raises(StoreError, match="no plugin opens mysql:// URLs") as raised:
        manager().open_store("mysql://ada:hunter2@localhost/db")
    assert "hunter2" not in str(raised.value)


def test_a_plugin_opens_its_own_urls_with_the_options():
    plugins = manager(plugin(open_store=lambda url, options: options if url == "my://" else None))
    options = plugins.open_store("my://", durability="process", create=False, read_only=True)
    assert (options.durability, options.create, options.read_only) == ("process", False, True)
    with pytest.raises(UsageError, match="durability"):
        plugins.open_store("my://", durability="normal")
    with pytest.raises(StoreError, match="raised RuntimeError"):
        manager(plugin(open_store=broken)).open_store("my://")


def outcomes_of_sends(plugins, *counts):
    store = plugins.open_store(":memory:")
    try:
        sends = [writes.Send("a", "q:in", [(n, b"\n".join([b"1"] * n))]) for n in counts]
        return store.commit(None, [writes.Spawn("a", "chat", b"chunk"), *sends]).outcomes[1:]
    finally:
        store.close()


@pytest.mark.parametrize("extra", [[], [plugin(admit=lambda: None)]])
def test_a_mailbox_fills_to_its_limit_and_no_further(extra):
    outcomes = outcomes_of_sends(manager(*extra, unread=3), 2, 2, 1, 1)
    assert outcomes == [writes.OK, writes.FULL, writes.OK, writes.FULL]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (MailboxFull(), writes.FULL),
        (SendRefused("no\0\ud800"), writes.Refusal(rb'"no\u0000\\ud800"')),
        (KeyError("k"), writes.Refusal(b"\"perdure_admit raised KeyError('k')\"")),
    ],
    ids=["full", "refused", "bug"],
)
def test_an_admission_policy_refuses_only_its_own_send(error, outcome):
    def admit(envelope):
        if envelope.count == 2:
            raise error

    assert outcomes_of_sends(manager(plugin(admit=admit)), 2, 1) == [outcome, writes.OK]
