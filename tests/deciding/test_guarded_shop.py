"""Guards and limits from events to published allocations, through the whole engine."""

import random

import pytest

from orts_worker.deciding.actions import Enable
from tests.engine.rig import Rig
from tests.plain import HOUR, T0, conversion, counts, exposure

REFUNDS = {"refunds": {"goal": "refund", "window": "14d", "better": "lower", "guard": 0.1}}


def trade(rig, rng, hours, refunded):
    """Route visitors by the published shares. B sells twice as much as A."""
    for _ in range(hours):
        shares, events = rig.allocation("x")["shares"], []
        for number, arm in enumerate(rng.choices(list(shares), list(shares.values()), k=1500)):
            unit = f"{rig.now}-{number}"
            events.append(exposure("x", arm, unit, rig.now + number))
            if rng.random() < {"A": 0.1, "B": 0.2}[arm]:
                events.append(conversion("buy", unit, rig.now + 10_000))
            if rng.random() < refunded[arm]:
                events.append(conversion("refund", unit, rig.now + 20_000))
        rig.send(events)
        rig.advance(rig.now + HOUR)
    rig.advance(rig.now + HOUR // 2)


def test_the_arm_that_sells_most_is_disabled_for_its_refunds_before_any_batch_closes():
    rig, rng = Rig(), random.Random(1)
    rig.apply("x", metrics=REFUNDS)
    trade(rig, rng, 3, {"A": 0.02, "B": 0.1})
    rig.restart()
    allocation = rig.allocation("x")
    assert (allocation["shares"], allocation["batches"]["fitted"]) == ({"A": 1, "B": 0}, 0)
    assert allocation["metrics"]["refunds"]["breached"] == ["B"]
    assert allocation["history"][-1]["what"] == "the guard on refunds disabled B: it is more than 10% above A"

    rig.command("x", Enable("B"))
    trade(rig, rng, 6, {"A": 0.02, "B": 0.02})
    rig.advance(rig.now + 15 * 24 * HOUR)
    allocation = rig.allocation("x")
    assert allocation["metrics"]["refunds"]["breached"] == []
    assert allocation["shares"] == {"A": 0.05, "B": 0.95}


def test_a_guard_reads_counts_messages():
    rig = Rig(now=T0 + HOUR)
    rig.apply("x", input="counts", metrics={"refunds": {"better": "lower", "guard": 0.1}})
    refunds = counts("x", T0, A=(5000, 50), B=(5000, 250))["arms"]
    rig.send([counts("x", T0, A=(5000, 500), B=(5000, 900)) | {"metrics": {"refunds": refunds}}])
    allocation = rig.allocation("x")
    assert allocation["shares"] == {"A": 1, "B": 0}
    assert allocation["metrics"]["refunds"]["arms"]["B"]["lift"]["low"] > 2


def trade_by_device(rig, rng, hours, sells, refunded):
    """Phones buy half as much, a third of all sales come back, and a tenth are reported hours late."""
    late = []
    for _ in range(hours):
        allocation, events = rig.allocation("x"), late.pop(0) if len(late) > 2 else []
        late.append([])
        for device, rate in ("desk", 0.3), ("phone", 0.15):
            rows = [row for row in allocation.get("segments", []) if row["when"] == {"device": device}]
            shares = (rows[0] if rows else allocation)["shares"]
            for number, arm in enumerate(rng.choices(list(shares), list(shares.values()), k=1000)):
                unit, time = f"{rig.now}-{device}-{number}", rig.now + number
                events.append(exposure("x", arm, unit, time, segment={"device": device}))
                if rng.random() < rate * sells.get(arm, 1):
                    goals = ["buy", "refund"][: 1 + (rng.random() < refunded.get(arm, 1) / 3)]
                    sent = late[-1] if rng.random() < 0.1 else events
                    sent += [conversion(goal, unit, time + 10_000) for goal in goals]
        rig.send(events)
        rig.advance(rig.now + HOUR)
    rig.send([event for events in late for event in events])
    rig.advance(rig.now + HOUR // 2)
    rig.restart()
    return rig.allocation("x")


@pytest.mark.parametrize("windows", [("1h", "14d"), ("24h", "1h")], ids=str)
def test_a_slump_disables_no_healthy_arm_and_hides_no_harm_with_segments_and_late_events(windows):
    rig, rng = Rig(), random.Random(2)
    metrics = {"refunds": REFUNDS["refunds"] | {"window": windows[1]}}
    settings = {"segments": ["device"], "per_segment": True, "shares": {"A": {"min": 0.2}}}
    rig.apply("x", window=windows[0], metrics=metrics, **settings)
    trade_by_device(rig, rng, 2, {}, {})
    figures = trade_by_device(rig, rng, 8, {"A": 0.4}, {})["metrics"]["refunds"]
    assert (figures["breached"], figures["held"], figures["excused"]) == ([], [], ["B"])
    assert any(batch.revision for batch in rig.audit) == (windows[0] == "1h")
    assert trade_by_device(rig, rng, 8, {"A": 0.4}, {"B": 2.5})["shares"] == {"A": 1, "B": 0}
