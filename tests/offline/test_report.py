"""The report, read back as a browser would parse it."""

import json
import re
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path

import pytest

from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Allocation, ArmCounts, ArmFigures, Change, Checks, ClosedBatch
from orts_worker.views import formats, html
from orts_worker.views.charts import Charts
from orts_worker.views.subject import Past, Subject
from tests.plain import HOUR, T0, conversion, exposure
from tests.views.shop import CHECKOUT, allocation_of, checkout_hour, run

HEADER = "experiment,period,arm,exposures,conversions\n"
INLINE = {"bdi", "code"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.text += "" if tag in INLINE else " "

    def handle_data(self, data):
        self.text += "" if self.cdata_elem else data

    def paths(self, kind):
        """The points of each path of a class."""
        paths = [found["d"] for tag, found in self.tags if tag == "path" and found["class"] == kind]
        assert not any(re.search("nan|inf", path) for path in paths)
        return [[(float(x), float(y)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path)] for path in paths]


@pytest.fixture
def report(write, replay):
    def report(text, *arguments):
        replay(write("c.csv", text), "--report", "r.html", *arguments)
        return Page("r.html")

    return report


def test_a_clear_winner_under_a_moving_level(report):
    rows = "".join(
        f"e,{day},control,20000,{level}\ne,{day},green,20000,{level * 6 // 5}\n"
        for day, level in enumerate([200, 600] * 10)
    )
    page = report(f"{HEADER}{rows}e,20,control,5,0\ne,20,green,5,0\ne,21,green,5,9\n")
    for said in (
        "“green” has won",
        "above that of “control” (likely +",
        "hold steady",
        "not checked",
        "1 of 21",
        "period 20 nobody converted",
    ):
        assert said in page.text
    assert "impossible: more conversions than exposures" in page.text
    assert "orts-worker conclude" not in page.text
    control, green, contrast = ([y for _, y in path] for path in page.paths("curve"))
    # Higher is nearer the top. The rates swing together, and the contrast does not.
    assert all(high < low for high, low in zip(green[:20], control[:20], strict=True))
    assert max(control) - min(control) > 80
    assert max(contrast) - min(contrast) < 5


def test_a_replay_draws_the_shares_that_its_guards_and_segments_would_give():
    definition = CHECKOUT | {"per_segment": True}
    rig = run("shop", [checkout_hour("shop", hour) for hour in range(5)], **definition)
    allocation = allocation_of(rig, "shop")
    charts = Charts(Subject(allocation, Past(rig.declared["shop"].definition, rig.audit, live=False)))
    *_, last = charts.shares().readings.points[-1]
    assert last == [formats.share(share) for share in allocation.shares.values()]
    assert last[2] == "0%"


def test_a_replay_draws_a_breach_where_it_began_though_the_guard_has_a_longer_window(write, replay):
    refunds = {"goal": "refund", "better": "lower", "guard": 0.1, "window": "14d"}
    declared = {"e": {"arms": ["a", "b"], "goal": "buy", "metrics": {"refunds": refunds}}}
    events = []
    for n in range(12_000):
        arm, unit, time = "ab"[n % 2], f"u{n}", T0 + n // 4_000 * 24 * HOUR
        events += [exposure("e", arm, unit, time)]
        events += [conversion("buy", unit, time)] * (n % 20 < 2)
        events += [conversion("refund", unit, time)] * (n % (20 if arm == "b" else 200) < 2)
    experiments = write("e.yaml", [{"experiments": declared}])
    replay(write("e.jsonl", events), "--experiments", experiments, "--report", "r.html")
    _, points = json.loads(re.search("data-readings='(.*?)'", Path("r.html").read_text())[1])
    assert [shares for *_, shares in points] == [["100%", "0%"]] * 3


def test_a_switch_is_called_drift(report):
    rows = "".join(f"e,{day},A,20000,400\ne,{day},B,20000,{600 if day < 10 else 250}\n" for day in range(20))
    assert "drifting over time" in report(HEADER + rows).text


def test_names_stay_text_and_nothing_is_fetched(report):
    name = "</title><script>alert(1)</script><img src=x onerror='y'>{{7*7}}&amp;"
    page = report(HEADER + "".join(f"{key},1,{arm},100,5\n" for key in (name, "e") for arm in (name, "B")))
    assert page.text.count(name) > 3
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("script"), tags.count("img")) == (1, 0)
    addresses = [found[name] for _, found in page.tags for name in ("href", "src") if name in found]
    assert sorted(a for a in addresses if not a.startswith("data:")) == ["#experiment-1", "#experiment-2"]


@pytest.mark.parametrize(
    "text",
    [
        "arm,exposures,conversions\nA,10,0\nB,10,0\n",
        "arm,exposures,conversions\nA,10,10\n",
        "user,arm,converted\n1,A,1\n2,B,0\n",
        "arm,exposures,conversions,value_sum,value_sum_squares\nA,90,2,30,500\nB,90,0,0,0\n",
        HEADER + "".join(f"e,{day},{arm},50,{(arm + day) % 3}\n" for day in range(5) for arm in range(40)),
        HEADER + "e,1,A,100,5\ne,2,B,100,9\ne,2,C,100,9\n",
    ],
    ids=["no conversions", "one arm", "two units", "values", "forty arms", "arms that never meet"],
)
def test_scant_data_still_makes_a_page(report, text):
    page = report(text)
    assert not re.search(r"\b(nan|inf|None)\b", page.text)
    assert page.paths("share")
    assert all(y >= 0 for path in page.paths("band") for _, y in path)


def test_a_live_report_draws_the_shares_that_were_served(tmp_path):
    start = datetime(2027, 1, 4, tzinfo=UTC)
    counts = {"A": ArmCounts(100, 50), "B": ArmCounts(100, 5)}
    batches = [
        ClosedBatch(
            experiment="e",
            start=start + timedelta(hours=hour),
            outcome="fitted",
            arms=counts,
            shares={"A": share, "B": 1 - share},
        )
        for hour, share in ((1, 0.25), (0, 0.5), (1, 0.25))
    ]
    allocation = Allocation(
        experiment="e",
        version=1,
        time=start,
        shares={"A": 0.5, "B": 0.5},
        arms={"A": ArmFigures(), "B": ArmFigures()},
        checks=Checks(sample_ratio="mismatch", mismatched_arms=["B"]),
        history=[Change(start, "paused by hand")],
    )
    subject = Subject(allocation, Past(Definition(arms=("A", "B"), goal="buy"), batches))
    (tmp_path / "r.html").write_bytes(html.report([subject]))
    page = Page(tmp_path / "r.html")
    for said in (
        "2 batches",
        "Check the traffic split",
        "The traffic to “B” does not follow",
        "4 Jan 2027 00:00 paused by hand",
    ):
        assert said in page.text
    (_, first), _, (_, second), *_, (_, bottom) = page.paths("share")[0]
    assert (bottom - first) / (bottom - second) == pytest.approx(2, abs=0.01)
