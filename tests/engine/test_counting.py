"""The router and a shard against the plain join, however the events arrive and wherever restarts fall."""

import math
import random
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from orts_worker.counting import runs
from orts_worker.deciding.actions import Close
from orts_worker.engine import scheduler
from tests.engine.rig import Rig, statistics
from tests.plain import HOUR, MINUTE, T0, conversion, exposure, link, plain_join, plain_rewards, untidy_stream

ARMS = ["A", "B", "C"]
KEYS = ["one", "two"]
PARTITIONS = {"left": 2, "right": 1}
SOURCES = [("left", 0), ("left", 1), ("right", 0)]
END = T0 + 100 * HOUR
SEEDS = st.integers(0, 2**32).map(random.Random)
SUMS = ("exposures", "conversions", "value_sum", "value_sum_squares")


@pytest.fixture(autouse=True, scope="module")
def tiny_runs():
    """So that a few dozen events meet every kind of merge and search, and runs too large to merge."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "_SMALL_RUN", 1)
        patch.setattr(runs, "_FILTERED_RUN", 4)
        patch.setattr(runs, "LARGEST_RUN", 8)
        patch.setattr(scheduler, "_INBOX_ROWS", 8)
        yield


def moment(rng):
    """On a coarse grid, so that ties and the ends of windows and batches are common."""
    return T0 + rng.randrange(20) * 30 * MINUTE + rng.choice([0, 0, 0, -1, 1])


def random_events(rng, units):
    events = []
    for _ in range(rng.randrange(20, 120)):
        unit = f"u{rng.randrange(units)}"
        if rng.random() < 0.6:
            events.append(exposure(rng.choice(KEYS), rng.choice(ARMS), unit, moment(rng)))
        else:
            more = {
                "value": rng.choice([0, 1, 4, 16]),
                "id": rng.choice("xy"),
                "experiment": rng.choice(KEYS),
            }
            more = {name: value for name, value in more.items() if rng.random() < 0.5}
            new = conversion(rng.choice(["buy", "buy", "other"]), unit, moment(rng), **more)
            is_a_copy = "id" in new and any({"value": 0} | new == {"value": 0} | old for old in events)
            events += [new] * (not is_a_copy)
    disorder = rng.choice([1, 2 * HOUR, 50 * HOUR])
    return sorted(events, key=lambda e: e["time"] + rng.randrange(disorder))


def upset(rig, rng):
    rng.choice([rig.checkpoint, rig.crash, rig.restart, *[lambda: None] * 2])()


def scatter(rig, rng, events, progress):
    """Deliver events in chunks over the partitions, with repeats. `progress(rest)` gives event time."""
    while events:
        size = rng.randrange(1, 12)
        now, events = events[:size], events[size:]
        messages = {source: [] for source in rng.sample(SOURCES, rng.randint(1, 3))}
        for event in now:
            messages[rng.choice(list(messages))].append(event)
        times = {source: progress(events) for source in messages}
        rig.deliver(messages, times, again=rng.choice([0, 0, 1, 5]))
        upset(rig, rng)
        yield now, times


def in_time(rest):
    return min((event["time"] for event in rest), default=None)


def sums(rewards):
    return {
        start: {
            arm: pytest.approx(
                (
                    len(own),
                    sum(v is not None for v in own),
                    *(sum((v or 0) ** n for v in own) for n in (1, 2)),
                )
            )
            for arm, own in arms.items()
        }
        for start, arms in rewards.items()
    }


def grid(batch, window):
    return lambda time: (time // batch * batch, window)


def random_terms(rng):
    batch, window, grace = rng.choice([1, 2]) * HOUR, rng.choice([0, 1, 3]) * HOUR, rng.choice([0, HOUR])
    remember = batch + window + grace + rng.choice([0, 30 * MINUTE, HOUR, 1000 * HOUR])
    lateness = min(rng.choice([0, HOUR, 3 * HOUR, 168 * HOUR]), remember - batch - window - grace)
    return {"batch": batch, "window": window, "grace": grace, "remember": remember, "lateness": lateness}


def declare(rig, key, terms, **more):
    rig.apply(key, arms=ARMS, reward="value", **{name: f"{ms}ms" for name, ms in terms.items()}, **more)


def seeded(examples):
    def decorate(test):
        return settings(max_examples=examples, phases=[Phase.generate])(given(SEEDS)(test))

    return decorate


@seeded(80)
def test_every_event_that_is_not_late_counts_as_in_the_plain_join(rng):
    rig, terms, cap = Rig(PARTITIONS), {key: random_terms(rng) for key in KEYS}, rng.choice([None, 5])
    for key in KEYS:
        declare(rig, key, terms[key], cap=cap)
    events, arrived = random_events(rng, rng.choice([3, 12])), {key: [] for key in KEYS}
    lead, reached = rng.choice([-20 * HOUR, 0, 4 * HOUR]), dict.fromkeys(SOURCES, 0)
    for chunk, times in scatter(rig, rng, events, lambda rest: in_time(rest) + lead if rest else None):
        for key, t in terms.items():
            ripe = min(reached.values()) - t["window"] - t["grace"] - t["lateness"]
            arrived[key] += [event | {"final": ripe // t["batch"] * t["batch"]} for event in chunk]
        reached |= {source: max(reached[source], time or 0) for source, time in times.items()}
    rig.advance(END)

    for key, t in terms.items():
        terms_of = grid(t["batch"], t["window"])
        expected = plain_rewards(arrived[key], key, ARMS, "buy", terms_of, t["remember"], cap or math.inf)
        assert rig.batches(key, SUMS) == sums(expected)
        seen = [e for e in arrived[key] if e["type"] == "exposure" and e["experiment"] == key]
        late = sum(e["time"] < e["final"] for e in seen)
        counted = sum(len(units) for arms in expected.values() for units in arms.values())
        counters = rig.events(key)
        assert (counters.exposures, counters.late_exposures) == (len(seen), late)
        assert counters.repeated_exposures == len(seen) - late - counted


@seeded(40)
def test_units_in_two_arms_and_why_conversions_did_not_count(rng):
    rig, events = Rig(PARTITIONS), random_events(rng, 15)
    rig.apply("one", arms=ARMS, window="3h")
    for _ in scatter(rig, rng, events, in_time):
        pass
    for hour in sorted(rng.sample(range(12, 30), 3)):
        rig.advance(T0 + hour * HOUR)
    rig.advance(END)

    seen = [e for e in events if e["type"] == "exposure" and e["experiment"] == "one"]
    began = {e["unit"]: e["time"] for e in sorted(seen, key=lambda e: -e["time"])}
    in_window = {(e["unit"], e["arm"]) for e in seen if e["time"] <= began[e["unit"]] + 3 * HOUR}
    arms = Counter(unit for unit, _ in in_window)
    bought = [e for e in events if e.get("goal") == "buy" and e.get("experiment", "one") == "one"]
    delays = [e["time"] - began[e["unit"]] for e in bought if e["unit"] in began]
    delays = [delay for delay in delays if delay >= -3 * HOUR]
    counters = rig.events("one")
    assert counters.units_in_two_arms == sum(count > 1 for count in arms.values())
    assert counters.conversions == len(bought)
    assert counters.conversions_without_exposure == len(bought) - len(delays)
    assert counters.conversions_before_exposure == sum(delay < 0 for delay in delays)
    assert counters.conversions_after_window == sum(delay > 3 * HOUR for delay in delays)


def with_identities(rng, events):
    """Some ids are linked in chains, and some events are signed in, on devices that accounts share."""
    signed_in = [e | {"account": f"a{rng.randrange(5)}"} if rng.random() < 0.15 else e for e in events]
    ids = [*(f"u{n}" for n in range(20)), "a0", "a1"]
    return signed_in, [link(*rng.sample(ids, 2), moment(rng)) for _ in range(rng.randrange(6))]


METRICS = {
    "large": {"goal": "buy", "where": {"value": ">2"}, "window": "30m"},
    "net": {"goal": "buy", "reward": "value", "subtract": "other", "window": "5h", "cap": 18},
}


@seeded(60)
def test_in_any_order_every_metric_and_cell_equals_the_plain_join_and_a_punctual_run(rng):
    """Event time runs up to 30 hours ahead of the events, which is within the default `lateness`."""
    fields = {"arms": ARMS, "reward": "value", "window": "2h", "metrics": METRICS, "segments": ["device"]}
    events, links = with_identities(rng, random_events(rng, 20))
    events = [e | {"device": rng.choice("xyz")} for e in events] + links
    late, punctual, lead = Rig(PARTITIONS), Rig(), rng.choice([0, 4 * HOUR, 30 * HOUR])
    for rig in (late, punctual):
        rig.apply("one", **fields)
        rig.apply("two", arms=ARMS)
    punctual.send(sorted(events, key=lambda e: e["time"]))
    rng.shuffle(events)
    for _ in scatter(late, rng, events, lambda _: moment(rng) + lead):
        late.now += rng.choice([0, 0, 10_000])
    for rig in (late, punctual):
        rig.send([])
        rig.deliver(*[dict.fromkeys(SOURCES if rig is late else [("events", 0)], each) for each in ((), END)])

    def plain(events, window, **more):
        return plain_rewards(events, "one", ARMS, "buy", grid(HOUR, window), math.inf, **more)

    assert late.batches("one", SUMS) == sums(plain(events, 2 * HOUR))
    assert late.batches("one", SUMS, "net") == sums(plain(events, 5 * HOUR, cap=18, subtract="other"))
    large = [
        e if e["type"] != "conversion" or e.get("value", 0) > 2 else e | {"goal": "small"} for e in events
    ]
    assert late.batches("one", SUMS[:2], "large") == {
        start: {arm: (len(own), len(own) - own.count(None)) for arm, own in arms.items()}
        for start, arms in plain(large, 30 * MINUTE).items()
    }
    cells = {
        start: {
            (segment.when["device"], arm): tuple(getattr(counts, name) for name in SUMS)
            for segment in batch.segments
            for arm, counts in segment.arms.items()
        }
        for start, batch in late.latest("one").items()
        if batch.arms
    }
    assert cells == sums(plain(events, 2 * HOUR, cell=lambda e: e["device"]))
    for key in KEYS:
        assert late.batches(key, SUMS) == punctual.batches(key, SUMS)
        figures = [statistics(rig.allocation(key)) for rig in (late, punctual)]
        assert figures[0]["arms"] == figures[1]["arms"]
        assert figures[0]["shares"] == figures[1]["shares"]
        assert late.events(key) == punctual.events(key)


@seeded(50)
def test_linked_people_are_remembered_and_forgotten_as_one(rng):
    rig, terms = Rig(PARTITIONS), random_terms(rng)
    declare(rig, "one", terms)
    events, links = with_identities(rng, random_events(rng, 20))
    logins = [
        conversion("login", e["unit"], T0 - HOUR, account=e["account"]) for e in events if "account" in e
    ]
    for _ in scatter(rig, rng, links + logins, lambda _: None):
        pass
    for _ in scatter(rig, rng, events, lambda rest: in_time(rest) + terms["lateness"] if rest else None):
        pass
    rig.advance(END)

    terms_of = grid(terms["batch"], terms["window"])
    expected = plain_rewards(events + links + logins, "one", ARMS, "buy", terms_of, terms["remember"])
    assert rig.batches("one", SUMS) == sums(expected)


@pytest.mark.parametrize("scale", [1e-300, 0.01, 1e12])
def test_sums_of_values_are_exact_whatever_was_added_and_taken_back(scale):
    rig, values = Rig(), [n * scale / 7 for n in range(1, 50)]
    rig.apply("one", reward="value")
    for n, value in enumerate(values):
        rig.send([exposure("one", "A", n + 1, T0 + 1), conversion("buy", n + 1, T0 + 1, value=value)])
    rig.send([exposure("one", "A", "whale", T0 + 1), conversion("buy", "whale", T0 + 1, value=1e15)])
    rig.events("one")
    rig.send([exposure("one", "B", "whale", T0)], END)
    assert rig.batches("one", ["value_sum"]) == {T0: {"A": (math.fsum(values),), "B": (1e15,)}}


@seeded(50)
def test_a_new_batch_length_or_window_starts_at_the_next_boundary(rng):
    rig, events = Rig(PARTITIONS), [exposure("one", "A", "first", T0), *random_events(rng, 12)]
    eras, remember = [], rng.choice([7, 1000]) * HOUR

    def terms_of(time):
        start, batch, window = next(era for era in reversed(eras) if era[0] <= time)
        return max(start, time // batch * batch), window

    def boundary_after(time):
        batch = next(era[1] for era in reversed(eras) if era[0] <= time)
        return min([(time // batch + 1) * batch, *(era[0] for era in eras if era[0] > time)])

    sent = 0
    for upto in (*sorted(rng.sample(range(1, 20), 2)), len(events)):
        batch, window = rng.choice([30, 60, 90, 180]) * MINUTE, rng.choice([0, 1, 3]) * HOUR
        times = [e["time"] for e in events[:sent] if e["type"] == "exposure" and e["experiment"] == "one"]
        start = boundary_after(max(times)) if times else 0
        eras = [era for era in eras if era[0] < start]
        if not eras or eras[-1][1:] != (batch, window):
            eras.append((start, batch, window))
        declare(rig, "one", {"batch": batch, "window": window, "grace": 0, "remember": remember})
        for _ in scatter(rig, rng, events[sent:upto], in_time if upto == len(events) else lambda _: None):
            pass
        sent = upto
    rig.advance(END)
    assert rig.batches("one", SUMS) == sums(plain_rewards(events, "one", ARMS, "buy", terms_of, remember))


@seeded(40)
def test_after_a_cut_a_unit_is_remembered_from_the_cut(rng):
    rig, cut, remember = Rig(PARTITIONS), T0 + 30 * MINUTE + rng.choice([0, 1]), 2 * HOUR
    declare(rig, "one", {"batch": HOUR, "window": HOUR, "grace": 0, "remember": remember})
    rig.send([exposure("one", "A", "first", T0)])
    rig.now = cut
    rig.command("one", Close())
    events = [event | {"final": cut} for event in random_events(rng, 3)]
    for _ in scatter(rig, rng, events, lambda _: None):
        pass
    rig.advance(END)

    def terms_of(time):
        return max(cut // 1000 * 1000, time // HOUR * HOUR), HOUR

    events = [e | {"final": 0} if e["type"] == "conversion" else e for e in events]
    expected = sums(plain_rewards(events, "one", ARMS, "buy", terms_of, remember))
    assert list(rig.batches("one", SUMS).values())[1:] == [expected[start] for start in sorted(expected)]


def test_a_long_untidy_stream(monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", 2_000)
    events, rig = untidy_stream(30_000, KEYS, ARMS, "buy", hours=24, window=2 * HOUR), Rig()
    for key in KEYS:
        rig.apply(key, arms=ARMS, window="2h", grace="30m")
    for start in range(0, len(events), 1_000):
        rig.send(events[start : start + 1_000], events[start]["time"])
        rig.restart()
    rig.advance(END)
    for key in KEYS:
        assert rig.batches(key) == plain_join(events, key, ARMS, "buy", HOUR, 2 * HOUR)
