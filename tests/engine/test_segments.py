"""Segments through the decoder, the router and the shard, with the other ways in and out."""

from itertools import permutations

import msgspec
import numpy as np
import pytest

from orts_worker.client.assignment import assign, shares_for
from orts_worker.deciding.actions import Exclude, Reset
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.segments import SegmentShares
from tests.engine.rig import Rig
from tests.messages.test_flags import flagd, growthbook
from tests.plain import HOUR, T0, conversion, counts, exposure, link

QUICK = {"window": "10m", "grace": "10m", "segments": ["device"], "per_segment": True}


def shares(message, **attributes):
    return shares_for(message["shares"], [SegmentShares(**row) for row in message["segments"]], attributes)


def orders(hour):
    """Both arms convert alike, but each gets the larger orders on one device."""
    rng, events = np.random.default_rng(hour), []
    for number in range(1200):
        arm, device, unit = "AB"[number % 2], ("mobile", "desktop")[number // 2 % 2], f"{hour}-{number}"
        events.append(exposure("e", arm, unit, T0 + hour * HOUR, device=device, country="DE"))
        if rng.random() < 0.3:
            value = rng.exponential(80 if (arm == "B") == (device == "mobile") else 40)
            events.append(conversion("buy", unit, T0 + hour * HOUR + 1, value=value))
    return events


def shop(hours=3):
    rig = Rig()
    rig.apply("e", reward="value", **QUICK)
    for hour in range(hours):
        rig.send(orders(hour))
        rig.advance(T0 + (hour + 1) * HOUR + HOUR // 2)
    return rig


def test_values_are_routed_by_segment_and_survive_a_restart_and_an_export():
    rig = shop()
    message = rig.allocation("e")
    assert min(shares(message, device="mobile")["B"], shares(message, device="desktop")["A"]) > 0.95
    mobile = message["breakdown"]["device"]["mobile"]["arms"]["B"]
    assert mobile["lift"]["low"] < 1 < mobile["lift"]["high"]
    assert mobile["adjusted_rate"] == pytest.approx(24, rel=0.2)
    other = Rig(now=rig.now)
    other.import_(rig.export("e"))
    rig.restart()
    for each in (rig, other):
        each.send(orders(3))
        each.advance(T0 + 5 * HOUR)
    for name in ("segments", "breakdown", "segmentation"):
        assert rig.allocation("e")[name] == other.allocation("e")[name] == shop(4).allocation("e")[name]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("second_id", ["u", "linked"])
def test_a_tie_between_segments_goes_to_the_first_by_name_in_any_order(together, second_id):
    seen = [("u", "tablet"), ("u", "mobile"), (second_id, "desktop")]
    for order in permutations(seen):
        rig = Rig()
        rig.apply("e", **QUICK)
        events = [link("u", "linked", T0), *(exposure("e", "A", unit, T0, device=on) for unit, on in order)]
        for chunk in [events] if together else [[each] for each in events]:
            rig.send(chunk)
            rig.events("e")
        rig.advance(T0 + 2 * HOUR)
        [segment] = rig.latest("e")[T0].segments
        assert (segment.when, segment.arms["A"].exposures) == ({"device": "desktop"}, 1)


def test_other_attributes_start_afresh_and_none_leave_no_trace():
    rig = shop(1)
    rig.apply("e", reward="value", **QUICK | {"segments": ["country", "device"]})
    rig.command("e", Reset(None))
    rig.restart()
    rig.send(orders(2))
    rig.advance(T0 + 4 * HOUR)
    assert list(rig.allocation("e")["breakdown"]) == ["country", "device"]
    rig.apply("e", reward="value")
    rig.restart()
    message = rig.allocation("e")
    assert (message["segments"], message["breakdown"], message["segmentation"]) == ([], {}, None)


def test_counts_messages_carry_segments():
    rig = Rig()
    rig.apply("e", input="counts", segments=["device"], per_segment=True)
    cells = {"mobile": {"A": (3000, 60), "B": (3000, 120)}, "desktop": {"A": (1000, 150), "B": (1000, 90)}}
    rows = [
        {"when": {"device": name}, "arms": counts("e", 0, **arms)["arms"]} for name, arms in cells.items()
    ]
    rig.send([counts("e", T0, A=(4010, 211), B=(4010, 211)) | {"segments": rows}])
    message = rig.allocation("e")
    assert min(shares(message, device="mobile")["B"], shares(message, device="desktop")["A"]) > 0.95
    assert list(message["breakdown"]["device"]) == ["mobile", "desktop", ""]
    assert message["arms"]["B"]["lift"]["estimate"] == pytest.approx(0, abs=0.05)


def mixed_batch(hour):
    """B has most of the phones, where refunds are five times as common in either arm."""
    refunds = {"phone": {"A": (1000, 50), "B": (9000, 450)}, "desk": {"A": (9000, 90), "B": (1000, 10)}}
    rows = []
    for device, arms in refunds.items():
        orders = counts("e", 0, **{arm: (units, units // 10) for arm, (units, _) in arms.items()})["arms"]
        rows.append(
            {
                "when": {"device": device},
                "arms": orders,
                "metrics": {"refunds": counts("e", 0, **arms)["arms"]},
            }
        )
    pooled = counts("e", 0, A=(10_000, 140), B=(10_000, 460))["arms"]
    whole = counts("e", T0 + hour * HOUR, A=(10_000, 1000), B=(10_000, 1000))
    return whole | {"segments": rows, "metrics": {"refunds": pooled}}


def guarded_by_device():
    rig, refunds = Rig(), {"better": "lower", "guard": 0.1}
    rig.apply("e", input="counts", segments=["device"], per_segment=True, metrics={"refunds": refunds})
    return rig


def test_a_metric_in_counts_messages_is_compared_within_each_segment():
    rig = guarded_by_device()
    rig.send([mixed_batch(hour) for hour in range(5)])
    refunds = rig.allocation("e")["metrics"]["refunds"]
    assert refunds["breached"] == []
    assert refunds["arms"]["B"]["lift"]["estimate"] == pytest.approx(0, abs=0.01)
    assert refunds["arms"]["B"]["conversions"] == 5 * 460
    assert [row.metrics["refunds"]["B"].conversions for row in rig.latest("e")[T0].segments] == [10, 450]


def test_with_shares_by_segment_a_metric_that_comes_only_pooled_is_refused():
    rig, batch = guarded_by_device(), mixed_batch(0)
    for row in batch["segments"]:
        del row["metrics"]
    rig.send([batch])
    assert rig.allocation("e")["shares"] == {"A": 0.5, "B": 0.5}
    assert "'refunds' is not in the segments' `metrics`" in rig.rejected[0].cause


def test_every_router_follows_rows_made_with_delay_limits_a_guard_and_changing_arms():
    settings = QUICK | {
        "window": "3h",
        "shares": {"B": {"max": 0.7}},
        "metrics": {"refund": {"goal": "refund", "better": "lower", "guard": 0.2}},
    }
    best, rig, rng, coming = {"mobile": "B", "desktop": "A", None: "D"}, Rig(), np.random.default_rng(0), []
    for hour in range(12):
        rig.apply("e", arms=list("ABC" if hour < 3 else "ABCD" if hour < 6 else "ABD"), **settings)
        message = rig.allocation("e")
        rows = {device: shares(message, device=device) for device in best}
        for number, device in enumerate([*best] * 300):
            unit, time = f"{hour}-{number}", T0 + hour * HOUR + number
            arm = assign("e", unit, rows[device])
            coming.append(exposure("e", arm, unit, time, device=device))
            if rng.random() < (0.5 if arm == best[device] else 0.2):
                coming.append(conversion("buy", unit, time + int(rng.uniform(1, 2 * HOUR))))
            if rng.random() < (0.2 if device == "mobile" else 0.02):
                coming.append(conversion("refund", unit, time + 1))
        end = T0 + (hour + 1) * HOUR
        rig.send([event for event in coming if event["time"] < end])
        coming = [event for event in coming if event["time"] >= end]
        rig.advance(end)
        if hour == 8:
            rig.command("e", Exclude(T0 * 1000, (T0 + HOUR) * 1000, None))
            rig.restart()
    published = msgspec.convert(rig.allocation("e"), Allocation)
    assert published.provisional
    assert (published.checks.sample_ratio, published.metrics["refund"].breached) == ("ok", [])
    for router in (flagd(published), growthbook(published)):
        served = [np.mean([router(str(n), device=d) == arm for n in range(200)]) for d, arm in best.items()]
        # The guard keeps 5% on the reference.
        assert served == pytest.approx([0.7, 0.98, 0.94], abs=0.07)
