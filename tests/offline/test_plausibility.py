"""A header is not believed against its own values, and sound files pass."""

import numpy as np
import pytest
import xlsxwriter

from orts_worker.messages.errors import InvalidInput

TRAFFIC = [900, 2400, 1300, 3100, 700, 1800, 2700]


def daily(header, cell, traffic=TRAFFIC):
    rows = [
        f"2025-05-{day:02},{arm},{visitors},{cell(visitors, percent)}\n"
        for day, visitors in enumerate(traffic, 1)
        for arm, percent in (("A", 2), ("B", 3))
    ]
    return f"date,variant,visitors,{header}\n" + "".join(rows)


@pytest.mark.parametrize("header", ["conversions", "success", "converted", "orders"])
def test_a_column_that_does_not_grow_with_traffic_is_a_percentage(write, replay, header):
    name = write("c.csv", daily(header, lambda visitors, percent: percent + 3 + visitors % 200 // 100))
    with pytest.raises(InvalidInput, match=f"percentage.*stays level.*--column conversions={header}"):
        replay(name)
    assert replay(name, "--column", f"conversions={header}").counts == {"A": (12900, 40), "B": (12900, 47)}


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        ("variant,visitors,conversions\nA,48210,5\nB,47950,7\n", "only 0.012% convert"),
        ("variant,visitors,success\nA,12000,5\nB,11900,7\n", "only 0.05% convert"),
        ("metric,A,B\nvisitors,12000,11900\nconversions,5,7\n", "only 0.05% convert"),
        ("variant,visitors,conversions\nA,4500,12\nB,300,14\n", "stays level"),
        ("variant;visitors;conversion\nA;10000;5,125\nB;10000;7,250\n", "decimal mark"),
        ("variant,trials,success,failure\nA,400,35,65\nB,420,41,59\n", "'failure' agrees"),
        ("variant,visitors,orders,conversions\nA,1000,52,5\nB,1000,69,7\n", "'orders' agrees"),
    ],
)
def test_other_signs_of_a_percentage(write, replay, text, sign):
    with pytest.raises(InvalidInput, match=f"percentage.*{sign}"):
        replay(write("c.csv", text))


SHORT = "variant,visitors,conversions\nA,3000,4\nB,3000,5\n"
SHORT_COUNTS = {"A": (3000, 4), "B": (3000, 5)}


@pytest.mark.parametrize("table", [SHORT, "metric,A,B\nvisitors,3000,3000\nconversions,4,5\n"])
@pytest.mark.parametrize(
    "title",
    [
        "Conversions in %, May 2025",
        "All figures are percentages",
        ",,(%)",
        "Visitors and conversion rate (%)",
        "Conversions (%) and lift (%)",
    ],
)
def test_a_title_can_say_that_they_are_percentages(write, replay, title, table):
    name = write("c.csv", f"{title}\n{table}")
    with pytest.raises(InvalidInput, match=r"percentage.*stands above the header"):
        replay(name)
    assert replay(name, "--column", "conversions=conversions").counts == SHORT_COUNTS


@pytest.mark.parametrize(
    "text",
    [
        f"Conversions with 20% off\n{SHORT}",
        f"Conversions at 95 percent confidence\n{SHORT}",
        f"Conversions, 20% holdout\n{SHORT}",
        f"Conversions and rate (%)\n{SHORT}",
        f"Conversions and % change\n{SHORT}",
        f"Conversions with the lift in %\n{SHORT}",
        f"Conversions for the percent-off coupon\n{SHORT}",
        f"From /reports/conversions?shop=caf%C3%A9\n{SHORT}",
        f"Traffic split (%),50\n{SHORT}",
        ",,,%\nvariant,visitors,conversions,lift\nA,3000,4,0\nB,3000,5,25\n",
        "Conversions in %\nvariant,visitors,conversions,conv. rate\nA,3000,4,0.13\nB,3000,5,0.17\n",
    ],
)
def test_a_title_about_another_percentage_stops_nothing(write, replay, text):
    assert replay(write("c.csv", text)).counts == SHORT_COUNTS


@pytest.mark.parametrize("number_format", ['0"%"', "0\\%", '0.0" %"'])
def test_a_number_format_can_say_that_they_are_percentages(tmp_path, replay, number_format):
    with xlsxwriter.Workbook(path := tmp_path / "c.xlsx") as book:
        for name, style in (("counts", None), ("rates", book.add_format({"num_format": number_format}))):
            sheet = book.add_worksheet(name)
            sheet.write_column("B1", ["variant", "A", "B"])
            sheet.write_column("C1", ["visitors", 3000, 3000])
            sheet.write_column("D1", ["conversions", 4, 5], style)
    with pytest.raises(InvalidInput, match=r"percentage.*shows its numbers with a % sign"):
        replay(path, "--sheet", "rates")
    assert replay(path, "--sheet", "counts").counts == SHORT_COUNTS


def test_another_column_of_percentages_may_have_the_same_numbers(tmp_path, replay):
    with xlsxwriter.Workbook(path := tmp_path / "c.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["variant", *"ABC"])
        sheet.write_column("B1", ["visitors", 1000, 1000, 1000])
        sheet.write_column("C1", ["conversions", 41, 41, 52])
        sheet.write_column("D1", ["bounce", 52, 41, 60], book.add_format({"num_format": '0"%"'}))
    assert replay(path).counts == {"A": (1000, 41), "B": (1000, 41), "C": (1000, 52)}


def test_a_cell_with_a_percent_sign_is_called_a_percentage(write, replay):
    with pytest.raises(InvalidInput, match=r"line 2.*is a percentage, where a count is needed: '4%'"):
        replay(write("c.csv", "variant,visitors,conversions\nA,3000,4%\nB,3000,5%\n"))


def test_percentages_in_a_file_of_their_own(write, replay):
    rows = [line.split(",") for line in daily("conversions", lambda _, percent: percent + 4).split()]
    visits = write("visits.csv", "\n".join(",".join(row[:3]) for row in rows))
    with pytest.raises(InvalidInput, match="percentage"):
        replay(visits, write("results.csv", "\n".join(",".join(row[:2] + row[3:]) for row in rows)))


@pytest.mark.parametrize("header", ["success", "converted", "outcome", "conversion"])
def test_a_word_for_both_a_count_and_a_rate_stops_if_the_values_fit_both(write, replay, header):
    name = write("c.csv", f"variant,visitors,{header}\nA,1000,5\nB,1000,7\n")
    with pytest.raises(InvalidInput, match=f"percentage.*fit both.*--column conversions={header}"):
        replay(name)
    assert replay(name, "--column", f"conversions={header}").counts == {"A": (1000, 5), "B": (1000, 7)}


def test_percentages_of_a_further_metric(write, replay):
    text = daily("orders,refunds", lambda visitors, percent: f"{visitors // 10},{percent + 4}")
    declared = "experiments: {e: {arms: [A, B], goal: orders, metrics: {refunds: {goal: refunds}}}}"
    with pytest.raises(InvalidInput, match="'refunds' may be a percentage"):
        replay(write("c.csv", text), "--experiments", write("e.yaml", declared))


def test_counts_that_keep_rising_may_be_running_totals(write, replay):
    name = write("c.csv", daily("orders", lambda visitors, _: visitors // 10, [1000, 2100, 2900]))
    with pytest.raises(InvalidInput, match=r"running totals.*--cumulative.*--no-cumulative"):
        replay(name)
    assert replay(name, "--cumulative").counts["A"] == (2900, 290)
    assert replay(name, "--no-cumulative").counts["A"] == (6000, 600)
    growing = write("c.csv", daily("orders", lambda visitors, _: visitors // 10, [300, 1000, 1100, 1200]))
    assert replay(growing).counts["A"] == (3600, 360)


def test_two_running_totals_of_one_day_are_not_added_unasked(write, replay):
    rows = "".join(f"2025-05-01,{arm},{n},{n // 5}\n" for arm in "AB" for n in (600, 1000))
    name = write("c.csv", "date,variant,visitors,orders\n" + rows)
    with pytest.raises(InvalidInput, match=r"several running totals.*--sum"):
        replay(name, "--cumulative")
    assert replay(name, "--cumulative", "--sum").counts["A"] == (1600, 320)


@pytest.mark.parametrize(
    "text",
    [
        daily("conversions", lambda visitors, percent: visitors * percent // 100),
        "variant,trials,success,failure\nA,40000,5,39995\nB,40000,7,39993\n",
        "variant,visitors,conversions,rate\nA,20000,5,0.025%\nB,20000,7,0.035%\n",
        "variant,visitors,orders\nA,48210,5\nB,47950,7\n",
        "variant,visitors,conversions\nA,1000,5\nB,1000,7\n",
        "variant,sent,clicked\nA,1000,5\nB,1000,7\n",
        "variant,visitors,# converted\nA,1000,5\nB,1000,7\n",
        "variant,users,converted\nA,1000,50\nB,1000,70\n",
        "variant,users,purchased\nA,500,20\nB,480,31\nC,510,25\n",
        "variant,visitors,converted\nA,40,4\nB,40,9\n",
        "variant,visitors,converted\nA,9000,90\nB,1000,11\n",
        daily("success", lambda visitors, percent: visitors * percent // 100),
    ],
)
def test_counts_that_show_what_they_are_pass_without_a_word(write, replay, text):
    assert "percentage" not in replay(write("c.csv", text)).told


@pytest.mark.parametrize("rate", [0.0002, 0.002, 0.02])
def test_drawn_counts_pass_even_with_a_day_of_bots(write, replay, rate):
    draw = np.random.default_rng(0).binomial
    people = dict(zip([*TRAFFIC, 30_000], [*TRAFFIC, 1500], strict=True))
    text = daily("conversions", lambda visitors, _: draw(people[visitors], rate), [*people] * 2)
    assert replay(write("c.csv", text)).counts["A"][0] == 2 * sum(people)


@pytest.mark.parametrize(
    ("third", "cause", "settings", "counts"),
    [
        ("GREEN", "may be one arm", "arms: [control, green], aliases: {GREEN: green}", (300, 30)),
        ("NA", "may mean no arm", "arms: [control, green, NA]", (200, 20)),
    ],
)
def test_a_name_that_may_be_no_arm_of_its_own(write, replay, third, cause, settings, counts):
    name = write("c.csv", f"variant,visitors,orders\ncontrol,200,10\ngreen,200,20\n{third},100,10\n")
    with pytest.raises(InvalidInput, match=f"{third}.*{cause}.*--experiments"):
        replay(name)
    declared = write("e.yaml", f"experiments: {{e: {{goal: orders, {settings}}}}}")
    assert replay(name, "--experiments", declared).counts["green"] == counts


def seen(header):
    return f"{header},variant,time\n" + "".join(
        f"{n},{'AB'[n % 2]},2025-05-01 09:00\n" for n in range(1, 101)
    )


def orders(header, rows):
    return f"{header},time\n" + "".join(f"{row},2025-05-01 10:{at:02}\n" for at, row in enumerate(rows))


@pytest.mark.parametrize(("own", "buyer"), [("uid", "customer_id"), ("uid", "account"), ("user_id", "who")])
@pytest.mark.parametrize("first", [1, 5001])
def test_an_orders_uid_beside_the_buyer(write, replay, own, buyer, first):
    rows = [f"{first + 2 * at},{unit}" for at, unit in enumerate((40, 12, 78))]
    names = write("seen.csv", seen(own)), write("orders.csv", orders(f"uid,{buyer}", rows))
    with pytest.raises(InvalidInput, match=f"unit={buyer}"):
        replay(*names)
    assert replay(*names, "--column", f"orders:unit={buyer}").counts == {"A": (50, 3), "B": (50, 0)}


@pytest.mark.parametrize(
    ("ids", "sign"),
    [
        (range(1, 21), "consecutive numbers"),
        (range(4, 84, 4), "rise in turn"),
        ([1, 2, 3], "rise in turn"),
        ([f"o{n}" for n in range(20)], "no exposed unit"),
        (["o1", "o2"], "no exposed unit"),
    ],
)
def test_an_orders_uid_with_no_buyer(write, replay, ids, sign):
    names = write("seen.csv", seen("uid")), write("orders.csv", orders("uid", ids))
    with pytest.raises(InvalidInput, match=f"order's id.*{sign}.*--column orders:unit=uid"):
        replay(*names)
    assert replay(*names, "--column", "orders:unit=uid").counts["A"][0] == 50


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("uid", [4 * (n * 8 % 21) for n in range(1, 21)]),
        ("uid,order_id,quantity,product_id", [f"{4 * n},{n},{1 + n % 3},{n + 7}" for n in range(1, 21)]),
        ("uid,referrer", [f"{4 * (n % 20 + 1)},{n + 1}" for n in range(25)]),
    ],
)
def test_a_buyers_uid_is_joined_on(write, replay, header, rows):
    result = replay(write("seen.csv", seen("uid")), write("orders.csv", orders(header, rows)))
    assert result.counts == {"A": (50, 20), "B": (50, 0)}


@pytest.mark.parametrize("ids", [["u1", "u2", "u3"], [10_432, 58_875, 91_004]])
def test_a_uid_that_cannot_match_by_chance_is_the_buyers(write, replay, ids):
    rows = "".join(f"{unit},{arm},2025-05-01 09:00\n" for unit, arm in zip(ids, "AAB", strict=True))
    names = write("seen.csv", "uid,variant,time\n" + rows), write("orders.csv", orders("uid", ids[1:]))
    assert replay(*names).counts == {"A": (2, 1), "B": (1, 1)}


def test_a_few_numbered_orders_beside_a_few_numbered_units(write, replay):
    few = write("seen.csv", "".join(seen("uid").splitlines(keepends=True)[:5]))
    with pytest.raises(InvalidInput, match="rise in turn"):
        replay(few, write("orders.csv", orders("uid", [1, 2, 3])))


def test_buyers_of_whom_none_was_exposed_are_spelled_otherwise(write, replay):
    padded = write("orders.csv", orders("user_id", [f"{n:04}" for n in range(1, 60, 5)]))
    with pytest.raises(InvalidInput, match=r"no exposed unit.*0042 is not 42.*orders:unit=user_id"):
        replay(write("seen.csv", seen("user_id")), padded)


def test_a_logs_uid_that_never_repeats_is_the_rows(write, replay):
    rows = "".join(f"e{n},{'AB'[n % 2]},{'view' if n % 3 else 'buy'}\n" for n in range(30))
    with pytest.raises(InvalidInput, match=r"the row's id.*--column unit=HEADER"):
        replay(write("log.csv", "uid,variant,action\n" + rows))
