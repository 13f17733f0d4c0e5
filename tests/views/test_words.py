"""What the page, the report and `status` say. Each test reads both the HTML and the terminal."""

import html as entities
import io
import re
import shlex
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace
from rich.console import Console

from orts_worker.counting.watermark import Watermark
from orts_worker.deciding.actions import Disable, Exclude
from orts_worker.messages.outputs import Advice, ArmFigures, Checks, EventCounts, Forecast, Interval
from orts_worker.messages.times import SECOND, from_datetime
from orts_worker.views import formats, html, terminal
from orts_worker.views.findings import findings
from orts_worker.views.overview import Listing, OverviewRow
from orts_worker.views.progress import next_close
from orts_worker.views.verdict import verdict
from tests.plain import T0, counts
from tests.views.shop import CHECKOUT, allocation_of, checkout_hour, run, steady

HOUR, DAY = 3_600, 86_400


def told(allocation, *sentences, width=1_000):
    page = html.experiment_page(allocation, None, "orts", None, "../").decode()
    console = Console(file=io.StringIO(), width=width, markup=False, emoji=False)
    console.print(terminal.in_full(allocation), crop=False)
    for text in entities.unescape(re.sub("<[^>]*>", "", page)), console.file.getvalue().replace("`", ""):
        for sentence in sentences:
            assert sentence in text


@pytest.fixture(scope="module")
def leading():
    return allocation_of(run("e", steady("e", range(3), 5_000, A=0.04, B=0.043)), "e")


@pytest.fixture(scope="module")
def won():
    return allocation_of(run("it's $on", steady("it's $on", range(14), A=0.04, B=0.06)), "it's $on")


def test_a_winner_comes_with_its_command_and_no_certainty(won):
    assert won.arms["B"].p_best > 0.99999
    told(
        won,
        "“B” has won.",
        "is the best arm is >99.9%",
        f"Its conversion rate is {won.arms['B'].lift.estimate:.1%} above that of “A”",
        "orts-worker conclude 'it'\"'\"'s $on' --winner B",
    )


@pytest.mark.parametrize(
    ("rates", "settings", "leader", "other", "why"),
    [
        ({"A": 0.04, "B": 0.054}, {}, "B", "A", "That range includes 0, so it may be no better."),
        ({"A": 0.054, "B": 0.04}, {"better": "lower"}, "B", "A", "lower is better. That range includes 0"),
        ({"A": 0.054, "B": 0.04}, {}, "A", "B", "The likely range of the lift includes 0 for “B”."),
    ],
)
def test_a_high_chance_is_no_proof_while_the_range_includes_zero(rates, settings, leader, other, why):
    allocation = allocation_of(run("e", steady("e", range(4), 1_000, **rates), **settings), "e")
    assert allocation.arms[leader].p_best > 0.998
    headline = f"“{leader}” leads, but is not shown to be better than “{other}”."
    told(allocation, headline, why, "The range is the stricter test")


@pytest.mark.parametrize(("rates", "leader"), [({"A": 0.04, "B": 0.06}, "B"), ({"A": 0.06, "B": 0.04}, "A")])
def test_a_lead_that_the_lifts_bear_out_is_not_doubted(rates, leader):
    said = verdict(allocation_of(run("e", steady("e", range(3), **rates)), "e"))
    assert said.headline == f"“{leader}” is well ahead, but has not won yet."
    assert not re.search("includes 0|stricter|favour", " ".join(said.reasons))


def test_a_winner_whose_range_includes_zero_is_no_proof():
    told(
        allocation_of(run("e", steady("e", range(4), 1_000, A=0.04, B=0.054), rules={"hold": 1}), "e"),
        "“B” has won by the stop rule, but is not shown to be better than “A”.",
        "If you need no proof that it is better, you can stop",
        "orts-worker conclude e --winner B",
    )


def test_a_leader_that_only_got_the_good_hours_is_set_against_the_best_lift():
    hours = [
        counts("e", T0, A=(9_000, 180), B=(1_000, 20), C=(9_000, 270)),
        counts("e", T0 + 1_000 * HOUR, A=(1_000, 100), B=(9_000, 900), C=(1_000, 150)),
    ]
    allocation = allocation_of(run("e", hours, arms=list("ABC"), policy="beta-ts"), "e")
    best = f"Its conversion rate is {allocation.arms['C'].lift.estimate:.1%} above"
    told(allocation, f"“B” does not have the best lift: “C” does. {best}", "trust the lifts")


def test_a_winner_is_set_against_a_better_lift_from_other_hours():
    hours = steady("e", range(4), A=0.04, C=0.08) + steady("e", range(4, 8), A=0.04, B=0.048)
    hours += steady("e", range(8, 40), B=0.06, C=0.04)
    allocation = allocation_of(run("e", hours, arms=list("ABC"), decay=0), "e")
    told(
        allocation,
        "“B” has won by the stop rule, but the lifts favour “C”.",
        "“B” did better head to head",
        "Find out why the lifts favour “C”. Then you can stop",
    )
    told(replace(allocation, advice=Advice()), "the lifts or the chance may be out of date")
    # The drift verdict lapses, while a lift from the first hours stays as it was.
    calm = replace(allocation, drift=replace(allocation.drift, verdict="steady"))
    told(calm, "“B” did better head to head")
    told(replace(calm, advice=Advice(drop=["A", "C"])), "head to head", "You can drop “A”, which")


def test_a_disabled_reference_is_no_rival():
    rig = run("e", steady("e", range(8), A=0.07, B=0.05, C=0.04), arms=list("ABC"))
    rig.command("e", Disable("A"))
    told(allocation_of(rig, "e"), "“B” is well ahead, but has not won yet.", "below that of “A”")


@pytest.mark.parametrize(
    ("own", "rival", "changes", "ending"),
    [
        (0.2, {"lift": 0.3}, {}, "leads, but the lifts favour “C”."),
        (-0.2, {"lift": -0.3}, {}, "leads, but the lifts favour “A”."),
        (-0.2, {"lift": -0.3}, {"better": "lower"}, "leads, but the lifts favour “C”."),
        (-0.2, {"lift": 0.3}, {"better": "lower"}, "has not won yet."),
        (0.2, {"lift": 0.2001}, {}, "has not won yet."),
        (0.2, {"lift": 0.3, "state": "disabled"}, {}, "has not won yet."),
        (0.2, {"lift": 0.3}, {"checks": Checks(stalled_arms=["C"])}, "has not won yet."),
    ],
)
def test_which_lifts_count_against_the_leader(leading, own, rival, changes, ending):
    def arm(lift, **figures):
        return ArmFigures(lift=Interval(lift, lift - 0.05, lift + 0.05), **figures)

    arms = leading.arms | {"B": arm(own, p_best=0.9), "C": arm(**rival)}
    assert verdict(replace(leading, arms=arms, **changes)).headline.endswith(ending)


def test_shares_by_segment_are_not_told_as_one_arms_lead():
    hours = [checkout_hour("c", hour) for hour in range(6)]
    allocation = allocation_of(run("c", hours, **CHECKOUT | {"metrics": {}, "per_segment": True}), "c")
    told(allocation, "No one arm is best for everyone, so each segment gets its own.", "one-page for mobile")


def test_a_narrow_terminal_does_not_break_a_command(won):
    told(won, verdict(won).step.commands[0], width=30)


def test_a_wrong_split_holds_the_winner_back(won):
    skewed = replace(won, checks=Checks(sample_ratio="mismatch", mismatched_arms=["B"]))
    told(skewed, "Check the traffic split", "The traffic to “B” does not follow the published shares")
    assert (verdict(skewed).step, OverviewRow.of(skewed).need) == (None, "look")


@pytest.mark.parametrize(
    ("waits", "said"),
    [
        ((20 * HOUR, 3 * DAY, 30 * DAY), "expect a verdict in about 3 days (likely 20 hours to 4 weeks)."),
        ((5 * DAY, 42 * DAY, None), "in about 6 weeks (likely 5 days to more than 3 months)."),
        ((4 * HOUR, 4 * HOUR, 4 * HOUR), "expect a verdict in about 4 hours."),
        ((9 * DAY, None, None), "too close to expect a verdict within 3 months."),
    ],
)
def test_the_time_left(leading, waits, said):
    low, median, high = waits
    forecast = Forecast(low=low, median=median, high=high, horizon=90 * DAY, too_close=median is None)
    told(replace(leading, forecast=forecast), said)


@pytest.mark.parametrize(
    ("gain", "changes", "said"),
    [
        ((120, 80, 160), {}, "about 120 more conversions than an even split would have (likely 80 to 160)"),
        ((-36, -60, -12), {}, "about 36 fewer conversions than an even split would have (likely 12 to 60)"),
        ((-36, -90, 20), {}, "no clear difference so far"),
        ((120, 80, 160), {"better": "lower"}, "about 120 fewer conversions"),
        ((1_200, 80, 1_600), {"reward": "value"}, "about 1,200 more in value"),
    ],
)
def test_a_gain_has_a_direction_and_no_sign(leading, gain, changes, said):
    told(replace(leading, gain=Interval(*gain), **changes), said)


def test_an_incident_stays_after_disable_until_its_command_is_run():
    healthy, broken = {"A": 0.05, "B": 0.05, "C": 0.07}, {"A": 0.05, "B": 0.05, "C": 0}
    rig = run("e", steady("e", range(10), **healthy) + steady("e", range(10, 16), **broken), arms=list("ABC"))
    told(
        allocation_of(rig, "e"), "No verdict yet: C has stopped converting.", "orts-worker disable e --arm C"
    )
    rig.command("e", Disable("C"))
    exclude = "orts-worker exclude e --from 2026-01-05T10:00:00Z --to 2026-01-05T16:00:00Z --arm C"
    told(allocation_of(rig, "e"), "from 5 Jan 2026 10:00 to 5 Jan 2026 16:00 UTC", exclude)
    start, end = (from_datetime(datetime.fromisoformat(word)) for word in shlex.split(exclude)[4:7:2])
    rig.command("e", Exclude(start, end, "C"))
    assert not [each for each in findings(allocation_of(rig, "e")) if each.level == "warning"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "The shares follow by themselves"),
        ({"decay": 0}, "decay: auto"),
        ({"policy": "beta-ts"}, "such as 0.05"),
    ],
)
def test_drift_comes_with_advice_that_fits(settings, advice):
    switch = steady("e", range(10), A=0.02, B=0.03) + steady("e", range(10, 20), A=0.02, B=0.012)
    told(allocation_of(run("e", switch, **settings), "e"), "drifting over time", advice)


def test_guards_metrics_and_segments():
    shop = allocation_of(run("shop", [checkout_hour("shop", hour) for hour in range(30)], **CHECKOUT), "shop")
    refunds, phones = (
        shop.metrics["refunds"].arms["express"],
        shop.breakdown["device"]["mobile"].arms["one-page"],
    )
    told(
        shop,
        "No verdict yet: one-page is the best arm overall, but not in every segment.",
        "The best arm differs by device",
        "per_segment: true",
        "The guard on “refunds” disabled “express”: it is more than 10% above “control”.",
        "orts-worker enable shop --arm express",
        *(formats.lift_range(each.lift) for each in (refunds, phones)),
        *(f"{each.conversions:,}" for each in (refunds, phones)),
    )


def test_a_guard_in_doubt_says_what_is_awaited():
    rig = run(
        "e", steady("e", range(14), A=0.04, B=0.06), metrics={"refunds": {"better": "lower", "guard": 0.1}}
    )
    told(
        allocation_of(rig, "e"),
        "No verdict yet: B leads, but",
        "The guard on “refunds” needs more data on “B”.",
    )


def test_arms_to_drop_and_units_in_two_arms(leading):
    events = EventCounts(exposures=30_000, units_in_two_arms=4_000)
    told(
        replace(leading, advice=Advice(drop=["A"]), events=events),
        "You can drop “A”",
        "orts-worker disable e --arm A",
        "4,000 units have met two arms",
    )


def test_a_long_list_is_paged_with_the_winner_first(leading, won):
    summaries = [OverviewRow.of(replace(leading, experiment=f"e{number:03}")) for number in range(120)]
    summaries.append(OverviewRow.of(won))
    pages = [Listing.of(summaries, page=page).rows for page in (1, 2, 999)]
    keys = [row.allocation.experiment for rows in pages for row in rows]
    assert keys == [won.experiment, *(f"e{number:03}" for number in range(120))]
    assert len(Listing.of(summaries, "E11").rows) == 10


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (formats.chance(1.0), ">99.9%"),
        (formats.share(1.0), "100%"),
        (formats.share(0.0002), "<0.1%"),
        (formats.rate(0.0000123, "conversion"), "0.00123%"),
        (formats.rate(12_345_678.9, "value"), "12,345,679"),
        (formats.rate(12.5, "value"), "12.50"),
        (formats.lift(-0.00001), "+0.0%"),
        (formats.lift(1e9), ">+9,999%"),
        (formats.lift_range(Interval(0.0205, 0.0201, 0.0209)), "+2.01% to +2.09%"),
        (formats.when(datetime(2027, 1, 4, 9, 0, 30, tzinfo=UTC)), "4 Jan 2027 09:00:30"),
        (formats.names(list("abc")), "“a”, “b” and “c”"),
    ],
)
def test_formats(written, expected):
    assert written == expected


@pytest.mark.parametrize(("seconds_past", "level"), [(4, "note"), (600, "warning")])
def test_a_partition_is_blamed_only_when_the_others_are_well_past_the_deadline(seconds_past, level):
    due = 10**9 * SECOND
    watermark = Watermark(time=due - SECOND, holder=("clicks", 3), front=due + seconds_past * SECOND)
    finding = next_close(due, 10, watermark)
    assert (finding.level, "clicks partition 3" in finding.text) == (level, level == "warning")
