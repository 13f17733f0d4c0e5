"""Every shape and kind of file gives the counts that the counting rules say."""

import gzip
import io
import random
import sys
from datetime import UTC, datetime

import polars as pl
import pytest
import xlsxwriter

from orts_worker.messages.errors import Failure, InvalidInput

COUNTS = """experiment,date,variant,visitors,clicks
058875,2024-03-01,B,1000,30
058875,2024-03-01,control,1000,20
058875,2024-03-02,control,500,10
058875,2024-03-02,B,400,11
058875,2024-03-02,B,100,4
"""
TOTALS = {"control": (1500, 30), "B": (1500, 45)}


def exposure(unit, arm, time, experiment="e"):
    return {"type": "exposure", "experiment": experiment, "arm": arm, "unit": unit, "time": time}


def conversion(unit, time, goal="buy", **more):
    return {"type": "conversion", "goal": goal, "unit": unit, "time": time, **more}


def whole_batch(conversions, **keys):
    arms = {'A "1"': {"exposures": 100, "conversions": conversions}, "B": {"exposures": 90, "conversions": 9}}
    return {"experiment": "e", "arms": arms, **keys}


@pytest.mark.parametrize(
    "name", ["c.csv", "c.tsv", "c.jsonl", "c.parquet", "c.xlsx", "c.CSV.gz", "c [1].csv"]
)
def test_every_kind_of_file(write, replay, name):
    table = pl.read_csv(COUNTS.encode(), schema_overrides={"experiment": pl.String, "date": pl.Date})
    writers = {"jsonl": table.write_ndjson, "parquet": table.write_parquet, "xlsx": table.write_excel}
    text = (COUNTS.replace(",", "\t") if name.endswith("tsv") else COUNTS).encode()
    writers.get(name[2:], lambda _: write(name, gzip.compress(text) if name.endswith("gz") else text))(name)
    result = replay(name)
    assert result.counts == TOTALS
    assert (result.only["experiment"], result.only["reference"]) == ("058875", "control")
    assert result.only["batches"]["last"] == "2024-03-02T00:00:00Z"
    assert result.only["gain"] is None
    assert result.only["checks"]["sample_ratio"] == "unknown"


def test_a_workbook_with_a_cover_sheet_and_a_title(write, replay):
    with xlsxwriter.Workbook("c.xlsx") as book:
        book.add_worksheet("About").write_row(0, 0, ["Experiment", "banner"])
        sheet = book.add_worksheet("Data")
        rows = [["Results"], [], ["arm", "users", "orders"], [1, 100, 5], [2, 100, 101], [3, 50, 5]]
        for at, row in enumerate(rows, 2):
            sheet.write_row(at, 1, row)
    result = replay("c.xlsx")
    assert result.counts == {"1": (100, 5), "3": (50, 5)}
    assert "more conversions than exposures (sheet 'Data' of c.xlsx, row 7)" in result.told
    assert "Left out sheet 'About'" in result.told


def test_event_messages_in_any_order(write, replay):
    messages = [
        exposure(42, "A", "2024-03-01T10:00:00Z"),
        exposure("42", "B", "2024-03-01T11:00:00Z"),
        conversion("42", "2024-03-02T10:00:00Z"),
        exposure("late", "B", 1709287200000),
        conversion("late", "2024-03-02T10:00:00.001Z"),
        exposure("early", "B", "2024-03-01 12:00:00+02:00"),
        conversion("early", "2024-03-01T09:59:59Z"),
        exposure("cookie", "B", 1709287200),
        {"type": "link", "unit": "cookie", "other": "member", "time": 1709287300},
        conversion("member", 1709287400.5),
        conversion("stranger", 1709287400),
        conversion("late", 1709287400, goal="like"),
        {"type": "heartbeat", "unit": "late", "time": 1709287400},
    ]
    for seed in range(4):
        random.Random(seed).shuffle(messages)
        result = replay(write("e.jsonl", messages))
        assert result.counts == {"A": (1, 1), "B": (3, 1)}
        assert "Of 5 conversions, 2 fell outside the window (1 before" in result.told
        assert "1 had no exposure to match" in result.told
        assert "the type is missing or unknown" in result.told
    assert replay("e.jsonl", "--window", "2d").counts["B"] == (3, 2)
    assert replay("e.jsonl", "--goal", "like").counts == {"A": (1, 0), "B": (3, 1)}


def test_fields_that_first_appear_late_in_a_long_file(write, replay):
    messages = [exposure(unit, "AB"[unit % 2], 1709287200) for unit in range(10_100)]
    result = replay(write("e.jsonl", [*messages, conversion(7, 1709287201)]), "--goal", "buy")
    assert result.counts == {"A": (5050, 0), "B": (5050, 1)}


@pytest.mark.parametrize("keys", [{"type": "counts", "time": 1709287200}, {"start": "2024-03-01T10:00:00Z"}])
def test_a_repeated_message_of_counts_or_of_the_audit_log_counts_once(write, replay, keys):
    result = replay(write("b.jsonl", [whole_batch(number, **keys) for number in (5, 5, 6, 101)]))
    assert result.counts == {'A "1"': (100, 5), "B": (90, 9)}
    assert "with other counts (b.jsonl, line 3)" in result.told
    assert "more conversions (101) than exposures (100) (b.jsonl, line 4)" in result.told


def test_numbered_periods_are_in_the_order_of_their_numbers(write, replay):
    rows = [
        f"week {week},{arm},{100 * week},{week}" for week in (10, 9, 8, 7, 6, 5, 4, 3, 2, 1) for arm in "AB"
    ]
    name = write("c.csv", "\n".join(["period,arm,exposures,events", *rows]))
    result = replay(name, "--cumulative")
    assert result.counts == {"A": (1000, 10), "B": (1000, 10)}
    assert result.only["batches"]["fitted"] == 10


def test_counts_can_be_summed_into_longer_batches(write, replay):
    result = replay(write("c.csv", COUNTS), "--batch", "7d")
    assert (result.counts, result.only["batches"]["fitted"]) == (TOTALS, 1)


def test_one_row_per_unit_with_no_times_is_one_batch(write, replay):
    text = "userid,version,kept\n007,a,True\n7,a,False\n8,b,TRUE\n 8 ,b,no\n9,b,\n"
    result = replay(write("cats.csv", text), "--column", "conversions=kept", "--blank", "skip")
    assert result.counts == {"a": (2, 1), "b": (1, 1)}
    assert (result.only["experiment"], result.only["batches"]["fitted"]) == ("cats", 1)
    assert "the outcome is blank (cats.csv, line 6)" in result.told


def test_a_unit_counts_once_however_many_visits_it_made(write, replay):
    name = write("u.csv", "user_id,arm,visits,orders\n1,A,7,2\n2,A,3,0\n")
    assert replay(name).counts == {"A": (2, 1)}
    assert replay(name, "--column", "exposures=visits").counts == {"A": (10, 2)}


def test_arms_stamped_with_times_of_their_own_are_pointed_out(write, replay):
    name = write("c.csv", "created_at,arm,views,clicks\n2024-03-01 10:00,A,90,2\n2024-03-01 10:01,B,90,9\n")
    assert "only one arm" in replay(name).told
    assert replay(name, "--column", "time=").only["arms"]["B"]["contrast"] > 1


def test_a_named_header_has_no_other_role(write, replay):
    name = write("ad.csv", "auction,experiment,date,yes\n1,exposed,2020-07-10,1\n2,control,2020-07-10,0\n")
    result = replay(name, "--column", "arm=experiment", "--column", "conversions=yes")
    assert result.counts == {"control": (1, 0), "exposed": (1, 1)}


@pytest.mark.parametrize("unit", ["id", "note"])
def test_a_log_of_views_and_clicks(write, replay, unit):
    rows = ["1,control,view", "2,experiment,view", "2,experiment,click", "3,experiment,View"]
    lines = [f"2024-03-01 10:00:0{at},{row}" for at, row in enumerate(rows)]
    result = replay(write("log.csv", "\n".join([f"timestamp,{unit},group,action", *lines])))
    assert result.counts == {"control": (1, 0), "experiment": (2, 1)}


def test_a_log_whose_exposure_has_an_unusual_name(write, replay):
    name = write("log.csv", "user,arm,event\n1,A,banner_seen\n2,B,banner_seen\n2,,paid\n")
    with pytest.raises(InvalidInput, match=r"'banner_seen', 'paid'.*--exposure"):
        replay(name)
    assert replay(name, "--exposure", "banner_seen").counts == {"A": (1, 0), "B": (1, 1)}


@pytest.mark.parametrize("extra", [("", ""), (",variant", ",A")])
def test_exposures_beside_conversions(write, replay, extra):
    write("seen.csv", "visitor_id,variation,timestamp\n1,A,2024-03-01 10:00\n2,B,2024-03-01 10:00\n")
    write(
        "orders.csv",
        f"buyer;when;amount{extra[0]}\n1;01.03.2024 10:05;12,50{extra[1]}\n".replace(",v", ";v").replace(
            ",A", ";A"
        ),
    )
    result = replay("orders.csv", "seen.csv", "--column", "unit=buyer", "--column", "time=when")
    assert result.counts == {"A": (1, 1), "B": (1, 0)}


def test_ids_match_across_kinds_of_file(write, replay):
    moment = datetime(2024, 3, 1, 10, tzinfo=UTC)
    pl.DataFrame({"user_id": [1, 2], "arm": [0, 1], "time": [moment] * 2}).write_parquet("seen.parquet")
    pl.DataFrame({"user_id": [2.0], "time": [1709287201]}).write_parquet("a.parquet")
    write("b.csv", "user_id,time\n1.0,1709287201000\n")
    assert replay("seen.parquet", "a.parquet", "b.csv").counts == {"0": (1, 1), "1": (1, 1)}


def test_one_file_per_arm(write, replay):
    header = "Campaign Name;Date;Spend [USD];# of Impressions;# of Website Clicks;# of Purchase\n"
    write("a_group.csv", header + "Test;1.08.2019;3008;39550;3038;255\n")
    write("control_group.csv", header + "Control;1.08.2019;2280;82702;7016;618\nControl;5.08.2019;1835;;;\n")
    result = replay("a_group.csv", "control_group.csv", "--column", "conversions=# of Purchase")
    assert result.counts == {"control_group": (82702, 618), "a_group": (39550, 255)}
    assert result.only["reference"] == "control_group"
    assert result.only["batches"]["last"] == "2019-08-01T00:00:00Z"
    assert "a count is missing (control_group.csv, line 3)" in result.told


def test_declared_experiments_give_the_name_goal_aliases_and_reward(write, replay):
    write("x.yaml", "experiments:\n  shop: {arms: [new, old], goal: buy, reward: value, aliases: {0: old}}\n")
    write("u.csv", "user,arm,revenue\n1,0,10\n2,old,0\n3,new,30\n4,new,\n5,odd,1\n")
    result = replay("u.csv", "--experiments", "x.yaml")
    assert result.counts == {"new": (2, 1), "old": (2, 1)}
    assert (result.only["experiment"], result.only["reward"], result.only["leader"]) == (
        "shop",
        "value",
        "new",
    )
    assert "unknown arm 'odd' in the experiment 'shop' (u.csv, line 6)" in result.told


def test_a_long_unsorted_file_agrees_with_a_plain_count(write, replay):
    """It spans several chunks and slices, and batches close along the way."""
    row = pl.int_range(600_000, dtype=pl.UInt64)
    events = pl.select(
        type=pl.when(row.hash(1) % 5 == 0).then(pl.lit("conversion")).otherwise(pl.lit("exposure")),
        unit=row.hash(2) % 200_000,
        arm=row.hash(3) % 3,
        time=1_709_251_200_000 + row.shuffle(4) * 700,
    )
    events.write_csv(buffer := io.BytesIO())
    first = events.filter(type="exposure").sort("time").unique("unit", keep="first")
    delay = pl.col("time_right") - pl.col("time")
    converted = first.join(events.filter(type="conversion"), on="unit").filter(
        delay.is_between(0, 86_400_000)
    )
    expected = {
        str(arm): (len(first.filter(arm=arm)), converted.filter(arm=arm)["unit"].n_unique())
        for arm in range(3)
    }
    assert replay(write("e.csv", buffer.getvalue())).counts == expected


def test_a_missing_extra_is_named(write, replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(Failure, match=r"orts-worker\[files\]"):
        replay(write("c.csv", COUNTS))


@pytest.mark.parametrize(
    ("arm", "order", "words"),
    [
        ("B", "42,2024-03-01T11:00:00Z", "0042 is not 42"),
        ("B", "0042,2024-03-01", "The conversions have dates alone"),
    ],
)
def test_a_likely_misreading_is_pointed_out(write, replay, arm, order, words):
    seen = f"user_id,variant,time\n0042,A,2024-03-01T10:00:00Z\n0043,{arm},2024-03-01T10:00:00Z\n"
    assert words in replay(write("seen.csv", seen), write("orders.csv", f"user_id,time\n{order}\n")).told


@pytest.mark.parametrize(
    ("buyer", "hour", "linked", "blamed"),
    [
        ("u", 5, False, {"time zone"}),
        ("member", 5, True, {"time zone", "0042"}),
        ("stranger", 5, False, {"0042"}),
        ("u", 10, False, set()),
    ],
)
def test_conversions_that_are_dated_too_early_are_not_blamed_on_ids(
    write, replay, buyer, hour, linked, blamed
):
    seen, bought = "2024-03-01T10:00:00Z", f"2024-03-01T{hour:02}:10:00Z"
    messages = [exposure("u", "A", seen), exposure("v", "B", seen), conversion(buyer, bought)]
    messages += [{"type": "link", "unit": "u", "other": "member", "time": seen}] * linked
    told = replay(write("e.jsonl", messages), "--window", "1h").told
    assert {cause for cause in ("time zone", "0042") if cause in told} == blamed
