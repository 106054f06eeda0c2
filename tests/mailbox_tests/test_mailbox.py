"""The paged view of a mailbox, against a plain list of what is stored."""

from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.mailbox.envelope import (
    CANCEL,
    RESULTS,
    ROW_BYTES,
    ROW_PAYLOADS,
    Envelope,
    counts_as_unread,
    in_rows,
)
from perdure.mailbox.groups import Group, Groups
from perdure.mailbox.mailbox import Mailbox
from perdure.mailbox.waits import CARRIED_TIMEOUTS, Waits, first_fit

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
QUEUES = ("q:a", "q:b", "q:c")
PLENTY, NO_ROOM = 1 << 30, -(1 << 30)


class Reader:
    """Takes payloads that end in one of `digits`."""

    def __init__(self, channel, digits=b"0123456789", optional=False):
        self.channel, self.digits, self.optional = channel, digits, optional
        self.looks = 0

    def fits(self, payload):
        self.looks += 1
        return payload[-1] in self.digits


class Owner:
    """A mailbox and its store. Each payload is its position, and comes at ten times that."""

    def __init__(self):
        self.mailbox = Mailbox()
        self.waits = Waits(self.mailbox, ())
        self.envelopes, self.unread = [], {}
        self.last = self.fetches = 0
        self.room_ahead = NO_ROOM

    def store(self, channel, count=1):
        positions = range(self.last + 1, self.last + count + 1)
        self.last += count
        self.unread |= dict.fromkeys(positions, channel)
        body = b"\n".join(b"%d" % position for position in positions)
        self.envelopes.append(Envelope(channel, self.last, count, 10 * self.last, body))
        return self.envelopes[-1]

    def deliver(self, channel, count=1, room=PLENTY):
        self.announce()
        self.mailbox.deliver(self.store(channel, count), room)

    def announce(self):
        self.mailbox.announce(self.last, {name: at for at, name in self.unread.items()})

    def fetch(self, size=PLENTY):
        """Fill each missing channel with up to `size` envelopes. Says whether there were any."""
        missing = list(self.mailbox.missing)
        missing += self.mailbox.read_ahead(self.room_ahead) if missing else []
        self.mailbox.missing.clear()
        for channel in missing:
            self.fetches += 1
            wanted = range(channel.loaded + 1, channel.known + 1)
            page = [e for e in self.envelopes if e.channel == channel.name and e.last in wanted]
            assert page, "it fetched a channel that has nothing more"
            self.mailbox.fill(channel, channel.known, page[:size])
        return bool(missing)

    def read(self, size=PLENTY):
        channel = self.mailbox.earliest()
        while self.fetch(size):
            channel = self.mailbox.earliest()
        if channel is None:
            return None
        position = int(self.mailbox.take(channel))
        assert self.mailbox.taken[-1][:2] == (self.unread.pop(position), position)
        return position


channels, counts = st.sampled_from((*QUEUES, RESULTS)), st.integers(1, 3)
actions = st.one_of(
    st.tuples(st.just("deliver"), channels, counts, st.sampled_from((NO_ROOM, 0, PLENTY))),
    st.tuples(st.just("store"), channels, counts),
    st.tuples(st.just("announce")),
    st.tuples(st.just("toggle"), st.sampled_from(QUEUES)),
    st.tuples(st.just("read"), counts),
)


@seeded
@given(st.lists(actions, min_size=10, max_size=40), st.sampled_from((NO_ROOM, PLENTY)))
def test_the_earliest_wanted_message_comes_next_however_mail_is_paged(script, room_ahead):
    owner, readers = Owner(), {}
    owner.room_ahead = room_ahead
    for action, *arguments in script:
        if action == "toggle" and arguments[0] in readers:
            owner.waits.close(readers.pop(arguments[0]))
        elif action == "toggle":
            owner.waits.open(readers.setdefault(arguments[0], Reader(arguments[0])))
        elif action == "read":
            known = [at for at in owner.unread if at <= owner.mailbox.last]
            wanted = [at for at in known if owner.unread[at] in (*readers, RESULTS)]
            assert owner.read(*arguments) == min(wanted, default=None)
        else:
            getattr(owner, action)(*arguments)

    owner.announce()
    for queue in QUEUES:
        assert bool(owner.mailbox.unread(queue)) == (queue in owner.unread.values())
        owner.waits.open(Reader(queue))
    assert sorted(owner.unread) == list(iter(owner.read, None))
    assert (owner.mailbox.size, owner.mailbox.channels) == (0, {})


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from(QUEUES), st.sampled_from((b"02468", b"0123456789"))),
        min_size=1,
        max_size=4,
    ),
    st.lists(
        st.tuples(st.sampled_from(QUEUES), counts, st.sampled_from((NO_ROOM, PLENTY))), max_size=10
    ),
    counts,
)
def test_a_group_completes_with_the_last_message_that_it_needs(reads, arrivals, page):
    owner, group = Owner(), Group(1)
    readers = [Reader(*read) for read in reads]
    for reader in readers:
        group.add(reader, 0)
    for arrival in arrivals:
        owner.deliver(*arrival)
        waiting, expected = list(readers), None
        for envelope in owner.envelopes:
            for at in map(int, envelope.payloads()):
                able = [r for r in waiting if r.channel == envelope.channel and r.fits(b"%d" % at)]
                if able:
                    waiting.remove(able[0])
                    expected = None if waiting else (envelope.time, at)
        completed = group.completed_at(owner.mailbox)
        while owner.fetch(page):
            completed = group.completed_at(owner.mailbox)
        assert completed == expected
    assert owner.mailbox.taken == []


def test_an_optional_read_holds_its_group_back_only_until_it_opened():
    owner, group = Owner(), Group(1)
    group.add(Reader("q:a"), 25)
    group.add(Reader("q:b", b"3", optional=True), 25)
    owner.deliver("q:a")
    assert group.completed_at(owner.mailbox) == (25, 0)
    owner.deliver("q:b")
    owner.deliver("q:b", room=NO_ROOM)
    assert group.completed_at(owner.mailbox) is None
    assert owner.fetch()
    assert group.completed_at(owner.mailbox) == (30, 3)


def test_a_wide_group_is_matched_once_and_not_at_each_arrival():
    owner, group = Owner(), Group(1)
    readers = [Reader("q:a") for _ in range(50)]
    for reader in readers:
        group.add(reader, 0)
    for _ in readers:
        assert group.completed_at(owner.mailbox) is None
        owner.deliver("q:a")
    assert group.completed_at(owner.mailbox) == (500, 50)
    assert sum(reader.looks for reader in readers) == 50


def test_a_group_fetches_the_queues_that_it_lacks_together():
    owner, group = Owner(), Group(1)
    for queue in QUEUES:
        group.add(Reader(queue), 0)
    owner.deliver("q:a")
    for queue in QUEUES:
        owner.deliver(queue, room=NO_ROOM)
    assert group.completed_at(owner.mailbox) is None
    assert sorted(channel.name for channel in owner.mailbox.missing) == ["q:b", "q:c"]


def test_mail_beyond_the_room_stays_in_the_store_unless_it_is_awaited():
    owner = Owner()
    owner.waits.open(Reader("q:b"))
    owner.deliver("q:a")
    for channel in ("q:a", "q:b", "q:b", "q:c", RESULTS):
        owner.deliver(channel, room=NO_ROOM)
    loaded = {name: channel.count for name, channel in owner.mailbox.channels.items()}
    assert loaded == {"q:a": 1, "q:b": 1, "q:c": 0, RESULTS: 1}


def test_a_channel_that_nobody_reads_is_never_fetched():
    owner = Owner()
    owner.store("q:a", 3)
    owner.announce()
    assert (owner.read(), owner.fetches) == (None, 0)


def test_many_queues_that_are_read_in_turn_are_fetched_many_at_a_time():
    owner, rounds = Owner(), 0
    owner.room_ahead = 0
    queues = [f"q:{number}" for number in range(100)]
    for queue in queues:
        owner.store(queue)
    owner.announce()
    for queue in queues:
        owner.waits.open(Reader(queue))
        owner.mailbox.earliest()
        rounds += owner.fetch()
        assert owner.read() is not None
    assert (rounds, owner.fetches) == (4, 100)


def test_reading_ahead_passes_over_what_is_loaded_and_stops_when_there_is_no_room():
    for room, ahead in ((PLENTY, ["q:b", "q:c"]), (NO_ROOM, [])):
        owner = Owner()
        for queue in ("q:a", "q:a", "q:b", "q:c"):
            owner.store(queue)
        owner.announce()
        owner.mailbox.fill(owner.mailbox.unread("q:a"), 2, owner.envelopes[:1])
        assert [channel.name for channel in owner.mailbox.read_ahead(room)] == ahead


def test_a_very_wide_group_fetches_a_bounded_number_of_queues_at_once():
    owner, group = Owner(), Group(1)
    for number in range(1100):
        owner.store(f"q:{number}")
        group.add(Reader(f"q:{number}"), 0)
    owner.announce()
    assert (group.completed_at(owner.mailbox), len(owner.mailbox.missing)) == (None, 1000)


def test_a_timeout_that_is_carried_over_finds_the_signals_that_are_already_there():
    owner = Owner()
    owner.deliver("s:go")
    assert owner.read() is None
    Waits(owner.mailbox, ["s:go"])
    assert owner.read() == 1


def test_old_news_does_not_bring_back_what_was_read():
    owner = Owner()
    owner.deliver(RESULTS)
    assert list(iter(owner.read, None)) == [1]
    owner.mailbox.announce(1, {RESULTS: 1})
    assert owner.mailbox.channels == {}


def test_a_page_that_comes_back_empty_ends_the_fetching():
    mailbox = Mailbox()
    mailbox.announce(5, {RESULTS: 5})
    assert mailbox.earliest() is None
    channel, _ = mailbox.missing.popitem()
    mailbox.fill(channel, 5, [])
    assert (mailbox.earliest(), mailbox.missing, mailbox.channels) == (None, {}, {})


def test_a_partly_read_envelope_offers_only_its_last_lines():
    mailbox = Mailbox()
    mailbox.deliver(Envelope("q:a", 4, 3, 9, b"1\n2\n3\n4"), PLENTY)
    channel = mailbox.unread("q:a")
    assert mailbox.take(channel) == b"2"
    assert mailbox.taken == [("q:a", 2, 2)]
    assert list(channel.peek()) == [(9, 3, b"3"), (9, 4, b"4")]


def test_an_emptied_channel_that_nobody_wants_is_forgotten_at_once():
    owner = Owner()
    owner.deliver(CANCEL)
    assert owner.mailbox.earliest() is None
    owner.mailbox.take(owner.mailbox.unread(CANCEL))
    assert owner.mailbox.channels == {}


def test_a_message_goes_to_the_oldest_read_that_it_fits():
    readers = [Reader("q:a", b"1"), Reader("q:a", b"12"), Reader("q:a", b"12")]
    assert [first_fit(readers, payload) for payload in (b"1", b"2", b"3")] == [*readers[:2], None]


def test_a_signal_is_timed_out_from_its_last_wait_s_timeout_until_the_next_opens():
    waits = Waits(Mailbox(), ())
    first, second = Reader("s:go"), Reader("s:go")
    waits.open(first)
    waits.open(second)
    waits.close(first, timed_out=True)
    assert waits.timed_out() == []
    waits.close(second, timed_out=True)
    assert waits.timed_out() == ["s:go"]
    waits.open(first)
    waits.close(first)
    assert waits.timed_out() == []


def test_many_readers_of_one_channel_are_kept_so_that_the_oldest_is_quick_to_find():
    waits = Waits(Mailbox(), ())
    for _ in range(2):
        waits.open(Reader("q:a"))
    assert type(waits.readers["q:a"]) is OrderedDict  # A dict scans past what it has lost.


def test_only_the_newest_timeouts_are_carried():
    names = [f"s:{number}" for number in range(CARRIED_TIMEOUTS + 5)]
    assert Waits(Mailbox(), names).timed_out() == names[5:]


def test_what_an_envelope_is():
    message, signal = (Envelope(channel, 1, 1, 0, b"1") for channel in ("q:s:x", "s:q:x"))
    assert (message.name, message.is_signal) == ("s:x", False)
    assert (signal.name, signal.is_signal) == ("q:x", True)
    counted = [name for name in ("q:a", "s:a", RESULTS, CANCEL) if counts_as_unread(name)]
    assert counted == ["q:a", "s:a"]


def test_reading_ahead_takes_32_queues_at_most():
    owner = Owner()
    for number in range(40):
        owner.store(f"q:{number}")
    owner.announce()
    assert len(owner.mailbox.read_ahead(PLENTY)) == 32


def test_groups_that_close_leave_nothing_beside_one_that_stays():
    groups = Groups(Mailbox())
    for number in range(1, 10):
        group, reader = Group(number), Reader("q:a")
        reader.decode = int
        groups.add(group, reader, 0)
        assert groups.earliest() is None
        if number > 1:
            groups.remove(group, reader)
    assert groups._lacking == {"q:a": {1}}


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([], []),
        ([1] * ROW_PAYLOADS, [ROW_PAYLOADS]),
        ([1] * (2 * ROW_PAYLOADS + 2), [ROW_PAYLOADS, ROW_PAYLOADS, 2]),
        ([ROW_BYTES - 1, 1, 1, 1, 1], [3, 2]),
    ],
)
def test_a_row_ends_with_the_payload_that_fills_it(sizes, counts):
    payloads = [b"%d" % (index % 10) * size for index, size in enumerate(sizes)]
    rows = in_rows(payloads)
    assert [count for count, _ in rows] == counts
    assert [line for _, body in rows for line in body.split(b"\n")] == payloads
