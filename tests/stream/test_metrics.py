"""What a scrape shows of a shard that has no servers."""

import asyncio
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from orts_worker.deciding.actions import Enable
from orts_worker.engine.log.records import Command, Sync
from orts_worker.stream.metrics.scrape import Metrics
from orts_worker.stream.vitals import Vitals
from tests.engine.rig import Rig, visitors
from tests.plain import HOUR, T0, conversion, counts, exposure


class Scraped(Rig):
    """It also stands in for the shard's owner."""

    def __init__(self):
        super().__init__()
        self.allocations = {}
        shards = SimpleNamespace(owners={0: self}, statuses=[0])
        self.status, self._metrics = None, Metrics(SimpleNamespace(sources={}), shards, Vitals())

    def look(self, read):
        return asyncio.ensure_future(asyncio.to_thread(read, self))

    def scrape(self):
        """Each sample's value, by its name and the values of its labels."""
        self.allocations |= self.shard.take_allocations()
        families = text_string_to_metric_families(b"".join(asyncio.run(self._metrics.scrape())).decode())
        samples = [sample for family in families for sample in family.samples]
        return {(each.name.removeprefix("orts_"), *each.labels.values()): each.value for each in samples}


def test_a_late_conversion_counts_as_an_amendment_and_lowers_no_counter():
    rig = Scraped()
    rig.apply("x")
    rig.send([exposure("x", "A", "u", T0), exposure("x", "B", "v", T0)])
    rig.advance(T0 + 26 * HOUR)
    before = rig.scrape()
    assert (before["batches_skipped_total", "x", "no_conversions"], before["batches_amended_total", "x"]) == (
        1,
        0,
    )
    rig.send([conversion("buy", "u", T0 + 1)])
    rig.append(Command("id", "x", Sync()))
    after = rig.scrape()
    assert after["batches_fitted_total", "x"] == after["batches_amended_total", "x"] == 1
    assert after["arm_conversions", "x", "A"] == 1
    assert all(after[series] >= value for series, value in before.items() if series[0].endswith("_total"))


def test_a_breach_shows_before_any_batch_closes_and_until_the_arm_is_enabled():
    rig = Scraped()
    rig.apply("x", metrics={'re"turns': {"goal": "buy", "better": "lower", "guard": 0.1}})
    rig.send(visitors("x", T0, A=(2_000, 20), B=(2_000, 400)))
    rig.advance(T0 + 2 * HOUR)
    shown = rig.scrape()
    assert (shown["batches_fitted_total", "x"], shown["arm_open_conversions", "x", "B"]) == (0, 400)
    assert (shown["guard_breached", "x", 're"turns', "B"], shown["allocation_share", "x", "B"]) == (1, 0)
    assert shown["guard_held", "x", 're"turns', "B"] == 0
    assert shown["guard_margin_ratio", "x", 're"turns'] == 0.1
    rig.append(Command("id", "x", Enable("B")))
    shown = rig.scrape()
    assert (shown["guard_breached", "x", 're"turns', "B"], shown["guard_in_doubt", "x", 're"turns', "B"]) == (
        0,
        1,
    )


@pytest.mark.parametrize(("refunded", "breached"), [(430, 0), (600, 1)], ids=["suspected", "breached"])
def test_a_held_arm_shows_with_or_without_a_breach_until_it_is_let_go(refunded, breached):
    def declare(margin):
        refunds = {"better": "lower", "guard": margin}
        rig.apply("x", input="counts", goal=None, metrics={"refunds": refunds})

    rig = Scraped()
    declare(0.1)
    refunds = counts("x", T0, A=(20_000, 300), B=(20_000, refunded))["arms"]
    rig.send([counts("x", T0, A=(20_000, 1_000), B=(20_000, 2_000)) | {"metrics": {"refunds": refunds}}])
    shown = rig.scrape()
    assert (shown["guard_held", "x", "refunds", "B"], shown["allocation_share", "x", "B"]) == (1, 0.5)
    assert shown["guard_breached", "x", "refunds", "B"] == breached
    assert ("guard_held", "x", "refunds", "A") not in shown
    declare(2.0)
    shown = rig.scrape()
    assert shown["guard_held", "x", "refunds", "B"] == shown["guard_breached", "x", "refunds", "B"] == 0


def test_an_arm_shows_as_excused_while_the_reference_slumps():
    def trade(hours, sold):
        for start in (T0 + hour * HOUR for hour in hours):
            refunds = counts("x", start, A=(20_000, sold // 4), B=(20_000, 250))["arms"]
            goal = counts("x", start, A=(20_000, sold), B=(20_000, 1_000))
            rig.send([goal | {"metrics": {"refunds": refunds}}])
        shown = rig.scrape()
        return shown["guard_excused", "x", "refunds", "B"], shown["guard_held", "x", "refunds", "B"]

    rig = Scraped()
    rig.apply("x", input="counts", goal=None, metrics={"refunds": {"better": "lower", "guard": 0.1}})
    assert trade(range(8), sold=1_000) == (0, 0)
    assert trade(range(8, 16), sold=400) == (1, 0)


def test_segments_add_few_series_however_many_values_they_have():
    rig = Scraped()
    declared = {"input": "counts", "goal": None}
    rig.apply("plain", **declared)
    rig.apply("split", **declared, segments=["city"], per_segment=True)
    # Prometheus comes before the first message does.
    rig.scrape()
    cells = [{"when": {"city": n}, "arms": counts("", 0, A=(50, 5), B=(50, 6))["arms"]} for n in range(200)]
    totals = {"A": (10_000, 1_000), "B": (10_000, 1_200)}
    rig.send([counts("plain", T0, **totals), counts("split", T0, **totals) | {"segments": cells}])
    shown = rig.scrape()
    assert (shown["segment_cells", "split"], shown["segments_differ", "split", "city"]) == (200, 0)
    plain, split = (sum(key in series for series in shown) for key in ("plain", "split"))
    assert split <= plain + 6
