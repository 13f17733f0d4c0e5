"""Where two readings of a file would differ, replay stops, and the flag that it names settles it."""

import pytest
import xlsxwriter

from orts_worker.messages.errors import InvalidInput

HEAD = ["date", "variant", "visitors", "conversions"]
MAY = [HEAD, ["2025-05-31", "old", 300, 30], ["2025-05-31", "new", 310, 20]]
JUNE = [[*HEAD, "remark"], ["2025-06-01", "old", 700, 10, "sale"], ["2025-06-01", "new", 690, 60]]
SEEN = "user_id,variant,timestamp\n" + "".join(f"{n},{'AB'[n % 2]},2025-05-01 09:00\n" for n in range(1, 7))


def workbook(**sheets):
    with xlsxwriter.Workbook("book.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at, 0, row)
    return "book.xlsx"


@pytest.fixture
def refusal(replay):
    def refusal(*arguments):
        with pytest.raises(InvalidInput) as raised:
            replay(*arguments)
        return str(raised.value)

    return refusal


def test_every_sheet_of_data_is_read(write, replay):
    result = replay(workbook(May=MAY, Notes=[["Ask Kim"]], June=JUNE))
    assert result.counts == {"new": (1000, 80), "old": (1000, 40)}
    assert "Left out sheet 'Notes'" in result.told


@pytest.mark.parametrize(
    "other",
    [
        MAY,
        [HEAD, ["2025-05-31", "old", 100, 3], ["2025-05-31", "new", 110, 2]],
        [HEAD[1:], ["old", 300, 30], ["new", 310, 20]],
        [["date", "variant", "visitors", "won"], ["2025-06-01", "old", 700, 10]],
    ],
)
def test_a_sheet_that_may_repeat_or_change_the_counts_is_not_guessed_at(write, replay, refusal, other):
    name = workbook(May=MAY, Other=other)
    assert "--sheet" in refusal(name)
    assert replay(name, "--sheet", "May").counts == {"new": (310, 20), "old": (300, 30)}


def test_sheets_named_after_months_are_not_arms(write, refusal):
    head = ["date", "visitors", "orders"]
    assert "hardly arms" in refusal(
        workbook(May=[head, ["2025-05-31", 9, 1]], June=[head, ["2025-06-01", 9, 2]])
    )


@pytest.mark.parametrize("header", ["goal", "metric", "event", "step"])
def test_goals_are_never_summed(write, replay, refusal, header):
    rows = "A,cart,500,90\nB,cart,400,50\nA,paid,500,10\nB,paid,400,30\n"
    name = write("c.csv", f"arm,{header},users,conversions\n{rows}")
    assert "--goal" in refusal(name)
    assert replay(name, "--goal", "paid").counts == {"A": (500, 10), "B": (400, 30)}
    assert "--goal" in refusal(name, "--goal", "other")


def test_goals_are_known_by_their_names_too(write, refusal):
    name = write("c.csv", "arm,page,users,conversions\nA,signup,500,90\nA,purchase,480,10\n")
    assert "--column goal=page" in refusal(name)


def test_an_orders_id_beside_an_arm_is_not_the_buyer(write, refusal):
    orders = write("orders.csv", "id,who,variant,time\n1,2,A,2025-05-01 10:00\n")
    assert "'who'" in refusal(write("seen.csv", SEEN), orders)


def test_goals_in_columns_or_in_rows_of_units_are_chosen(write, replay, refusal):
    name = write("c.csv", "arm,users,signups,purchases\nA,500,90,10\n")
    assert "--column conversions=purchases or --column conversions=signups" in refusal(name)
    assert replay(name, "--goal", "signup").counts == {"A": (500, 90)}
    name = write("u.csv", "user,arm,goal,converted\n1,A,cart,1\n1,A,paid,0\n2,A,cart,1\n2,A,paid,1\n")
    assert "--goal" in refusal(name)
    assert replay(name, "--goal", "paid").counts == {"A": (2, 1)}


def test_files_of_different_goals_are_not_merged(write, replay, refusal):
    names = [write("seen.csv", SEEN)]
    for name, unit in ("orders.csv", 1), ("orders_app.csv", 3), ("signups.csv", 2):
        names.append(write(name, f"user_id,time\n{unit},2025-05-01 10:00\n"))
    assert "--goal" in refusal(*names)
    assert replay(*names, "--goal", "purchase").counts == {"A": (3, 0), "B": (3, 2)}
    assert replay(*names, "--goal", "signups").counts == {"A": (3, 1), "B": (3, 0)}
    assert replay(*names, "--sum").counts == {"A": (3, 1), "B": (3, 2)}


def test_segments_add_up_and_their_totals_do_not(write, replay, refusal):
    text = "arm,device,users,orders\nA,phone,100,4\nA,desk,100,9\n"
    assert replay(write("c.csv", text + "A,All devices,200,13\n")).counts == {"A": (200, 13)}
    assert "looks like a total" in refusal(write("c.csv", text + "A,Total,260,15\n"))


def test_an_export_given_twice_is_not_doubled(write, replay, refusal):
    names = [write(name, "arm,users,orders\nA,100,4\n") for name in ("c.csv", "c (1).csv")]
    assert "--sum" in refusal(*names)
    assert replay(*names, "--sum").counts == {"A": (200, 8)}


@pytest.mark.parametrize("header", ["buyer", "customer_id"])
def test_an_orders_own_id_is_not_the_buyer(write, replay, header):
    orders = write("orders.csv", f"id,{header},created_at\n1,2,2025-05-01 10:00\n3,4,2025-05-01 10:00\n")
    assert replay(write("seen.csv", SEEN), orders).counts == {"A": (3, 2), "B": (3, 0)}


@pytest.mark.parametrize("own", ["user_id", "id"])
@pytest.mark.parametrize("header", ["id", "session_id"])
def test_an_id_that_may_not_be_the_units_is_not_joined_on(write, replay, refusal, own, header):
    seen = write("seen.csv", SEEN.replace("user_id", own))
    names = seen, write("orders.csv", f"{header},who,created_at\n1,2,2025-05-01 10:00\n")
    assert "'who'" in refusal(*names)
    assert replay(*names, "--column", "unit=who").counts == {"A": (3, 1), "B": (3, 0)}
    assert replay(*names, "--column", f"orders:unit={header}").counts == {"A": (3, 0), "B": (3, 1)}


def test_files_are_joined_on_the_id_that_they_share(write, replay):
    seen = write("seen.csv", SEEN.replace("user_id", "visitor_id"))
    orders = write("orders.csv", "user_id,visitor_id,time\n1,2,2025-05-01 10:00\n")
    assert replay(seen, orders).counts == {"A": (3, 1), "B": (3, 0)}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Conversions (%)", (5, 7)),
        ("conversion %", (5, 7)),
        ("conversions [rate]", (5, 7)),
        ("conversion", (5, 7.5)),
        ("conversion", (5.0, 7.0)),
        ("conversionRate", (5, 7)),
        ("conversion", (0.05, 0.07)),
        ("conversions", ("5%", "7%")),
    ],
)
def test_a_percentage_is_not_a_count(write, replay, refusal, header, cells):
    said = refusal(write("c.csv", "arm,users,{}\nA,200,{}\nB,200,{}\n".format(header, *cells)))
    assert header in said
    assert "--skip-unreadable" not in said


def test_a_count_beats_a_percentage_beside_it(write, replay):
    assert replay(write("c.csv", "arm,users,Conversions (%),orders\nA,200,5,10\n")).counts == {"A": (200, 10)}


def test_a_key_that_first_appears_late_is_read(write, replay):
    early = [{"user_id": unit, "variant": "AB"[unit % 2], "note": "x" * 20} for unit in range(12_000)]
    name = write("u.jsonl", [*early, {"user_id": "last", "variant": "A", "converted": True}])
    assert replay(name).counts == {"A": (6001, 1), "B": (6000, 0)}


@pytest.mark.parametrize(
    "texts",
    [
        ["user_id,variant,converted,revenue\n1,A,1,10\n2,B,1,\n3,B,0,\n"],
        ["user_id,variant\n1,A\n2,B\n", "user_id,goal,revenue\n1,buy,10\n2,buy,\n1,signup,\n"],
        ["variant,visitors\nA,500\nB,500\n", "user_id,variant,revenue\n1,A,10\n2,B,\n"],
    ],
)
def test_a_conversion_with_a_blank_value_is_reported_where_values_count(write, replay, texts):
    names = [write(name, text) for name, text in zip(("visits.csv", "orders.csv"), texts, strict=False)]
    note = f"{names[-1]}, line 3: 'revenue' is blank in 1 conversion, and was taken as 0."
    assert note in replay(*names, "--reward", "value", "--goal", "buy").told
    assert "is blank" not in replay(*names, "--goal", "buy").told


def test_a_blank_count_is_zero_or_unknown_as_the_user_says(write, replay, refusal):
    name = write("c.csv", "day,arm,views,clicks\n1,A,50,2\n1,B,50,3\n2,A,60,2\n2,B,60,\n")
    assert "line 5: 'clicks' is blank" in refusal(name)
    assert replay(name, "--blank", "zero").counts == {"A": (110, 4), "B": (110, 3)}
    assert replay(name, "--blank", "skip").counts == {"A": (110, 4), "B": (50, 3)}


@pytest.mark.parametrize("line", [",B,50,3", "1,,51,3", "1,B,,3"])
def test_no_other_blank_drops_counts_unasked(write, refusal, line):
    assert "is blank" in refusal(
        write("c.csv", f"day,arm,views,clicks\n1,A,50,2\n{line}\n"), "--blank", "zero"
    )


def test_a_window_is_applied_or_said_not_to_be(write, replay, refusal):
    groups = write("groups.csv", "user_id,group,since\n1,A,2025-05-01\n2,B,2025-05-09\n")
    orders = write("orders.csv", "user_id,date\n1,2025-05-09\n2,2025-05-09\n")
    assert "--column time=since" in refusal(groups, orders)
    assert replay(groups, orders, "--column", "time=since").counts == {"A": (1, 0), "B": (1, 1)}
    result = replay(write("groups.csv", "user_id,group\n1,A\n2,B\n"), orders)
    assert result.counts == {"A": (1, 1), "B": (1, 1)}
    assert "no window applies" in result.told
    assert "24h" not in result.told
    assert "--window needs times" in refusal(groups, orders, "--window", "2d")


def test_dates_with_no_year_get_a_flag_that_keeps_every_row(write, replay, refusal):
    name = write("c.csv", "date,arm,users,orders\n3 May,A,80,4\n4 May,A,80,5\n")
    assert refusal(name).endswith("--column time=")
    assert replay(name, "--column", "time=").counts == {"A": (160, 9)}


def test_values_are_pointed_out_and_can_be_the_reward(write, replay):
    rows = [f"{arm},{base + step}" for arm, base in (("A", 10), ("B", 30)) for step in range(6)]
    name = write("c.csv", "\n".join(["variant,revenue", *rows]))
    assert "--reward value" in replay(name).told
    result = replay(name, "--reward", "value").only
    assert (result["reward"], result["leader"]) == ("value", "B")


def test_a_value_that_nothing_needs_loses_no_row(write, replay, refusal):
    name = write("u.csv", "user,arm,converted,revenue\n1,A,1,n.a.\n2,A,0,-5\n3,A,1,9\n")
    assert replay(name).counts == {"A": (3, 2)}
    assert "'revenue' is not a number" in refusal(name, "--reward", "value")


def test_an_order_on_several_rows_is_summed_or_counted_once_as_the_user_says(write, replay, refusal):
    rows = "7,1,2025-05-01 10:00,20\n7,1,2025-05-01 10:00,20\n8,2,2025-05-01 10:00,30\n"
    call = (
        write("seen.csv", SEEN),
        write("orders.csv", f"order_id,user_id,time,amount\n{rows}"),
        "--reward",
        "value",
    )
    assert "--column id=order_id" in refusal(*call)
    assert replay(*call, "--column", "id=order_id").only["arms"]["B"]["contrast"] < 0
    assert replay(*call, "--column", "id=").only["arms"]["B"]["contrast"] > 0


@pytest.mark.parametrize(
    "text", ["arm,Visitor,Click\nA,900,40\nB,800,50\n", "client_id,arm,views,clicks\n7,A,9,1\n7,B,8,0\n"]
)
def test_counts_are_not_taken_for_units(write, refusal, text):
    assert "--column exposures=" in refusal(write("c.csv", text))
