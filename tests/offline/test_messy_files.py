"""A messy file reads right, or the error names the line and the cause."""

import gzip

import pytest
import xlsxwriter

from orts_worker.messages.errors import InvalidInput

CLEAN = "date,arm,exposures,conversions\n2024-03-14,A,12000,1300\n2024-03-14,B,900,14\n"
HEADER = "date,arm,exposures,conversions\n"
DAMAGED_GZIP = gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n") + "   \n,,,\n",
        'Results for 5" screens\nExperiment,banner\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("date,arm,exposures", "Date (UTC), Variant ,Total Visitors"),
        CLEAN.replace("12000,1300", '"12,000","1,300"'),
        CLEAN.replace("12000,1300", "1.2e4,1300.0"),
        CLEAN.replace("12000,1300", "1.200E+04,1.300E+03"),
        CLEAN.replace(",", ";").replace("12000;1300", "12.000;1.300"),
        CLEAN.replace(",", ";").replace("12000;1300", "12\u00a0000;1'300,00"),
    ],
)
def test_the_same_table_saved_another_way(write, replay, text):
    result = replay(write("c.csv", text))
    assert result.counts == {"A": (12000, 1300), "B": (900, 14)}
    assert "Left out" not in result.told


@pytest.mark.parametrize(
    ("cell", "time"),
    [
        *(
            (cell, "2024-03-14T00:00:00Z")
            for cell in ("14.03.2024", "14/3/24", "3/14/2024", "2024/03/14", "20240314")
        ),
        *(
            (cell, "2024-03-14T00:00:00Z")
            for cell in ("14 Mar 2024", '"March 14, 2024"', "45365", "1710374400")
        ),
        ("1.08.2019", "2019-08-01T00:00:00Z"),
        ("2024-03", "2024-03-01T00:00:00Z"),
        ("2024-W11", "2024-03-11T00:00:00Z"),
        ("45365.5", "2024-03-14T12:00:00Z"),
        ("3/14/2024 12:05 AM", "2024-03-14T00:05:00Z"),
        ("3/14/2024 1:05:07 PM", "2024-03-14T13:05:07Z"),
        ("2024-03-14 10:00:00 UTC", "2024-03-14T10:00:00Z"),
        ("2024-03-14T10:00:00-00:30", "2024-03-14T10:30:00Z"),
        ("2024-03-14T10:00:00+0530", "2024-03-14T04:30:00Z"),
        ("2024-03-14 10:00:00+02", "2024-03-14T08:00:00Z"),
        ("2024-03-14T10:00:59.999999999Z", "2024-03-14T10:00:59.999999Z"),
        ("2024-03-14T10:00:08.123457Z", "2024-03-14T10:00:08.123457Z"),
        ("1710374400123456789", "2024-03-14T00:00:00.123456Z"),
    ],
)
def test_spellings_of_a_time(write, replay, cell, time):
    assert replay(write("c.csv", f"{HEADER}{cell},A,10,1\n")).only["batches"]["last"] == time


def test_ids_that_a_spreadsheet_rounded_are_not_merged(write, replay):
    name = write("c.csv", "user_id,arm,converted\n12E345,A,1\n1.23457E+18,A,0\n1.23457E+18,B,1\n")
    with pytest.raises(InvalidInput, match=r"line 3: a spreadsheet has rounded.*1 more row"):
        replay(name)
    assert replay(name, "--skip-unreadable").counts == {"A": (1, 1)}


def test_no_name_brings_terminal_codes(write, replay):
    result = replay(write("c.csv", f"{CLEAN}2024-03-14,\x1b[32mA,9,1\n"))
    assert list(result.counts) == ["A", "B"]
    assert "control character, such as a line break (c.csv, line 4)" in result.told
    event = {"type": "exposure", "experiment": "\x1b[2J", "arm": "A", "unit": 1, "time": "2024-03-14"}
    with pytest.raises(InvalidInput, match=r"'\\x1b\[2J' has a control character"):
        replay(write("e.jsonl", [event]), "--format", "native")


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_json_lines_with_other_line_ends(write, replay, line_end):
    text = '\ufeff{"arm": "A", "converted": true}\r\n\r\n{"arm": 7, "converted": 0}\r\n'
    assert replay(write("c.jsonl", text.replace("\r\n", line_end))).counts == {"7": (1, 0), "A": (1, 1)}


def test_a_change_of_zone_within_a_file(write, replay):
    cells = ("01:00:00+01:00,A", "03:00:00+02:00,A", "01:00:00,B")
    text = HEADER + "".join(f"2024-03-31T{cell},10,1\n" for cell in cells)
    batches = replay(write("c.csv", text)).only["batches"]
    assert (batches["fitted"], batches["last"]) == (2, "2024-03-31T01:00:00Z")


def test_a_date_column_beside_a_time_column(write, replay):
    name = write("c.csv", "date,time,arm,exposures,conversions\n14.03.2024,9:30,A,10,1\n")
    assert replay(name).only["batches"]["last"] == "2024-03-14T09:30:00Z"


def test_a_date_that_could_be_either_is_not_guessed(write, replay):
    name = write("c.csv", f"{HEADER}01/02/2024,A,10,1\n")
    with pytest.raises(InvalidInput, match=r"line 2.*--day-first or --month-first.*'01/02/2024'"):
        replay(name)
    assert replay(name, "--day-first").only["batches"]["last"] == "2024-02-01T00:00:00Z"
    assert replay(name, "--month-first").only["batches"]["last"] == "2024-01-02T00:00:00Z"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2024-03-15,A,about 9,1", "'exposures' is not a number: 'about 9'"),
        ("2024-03-15,A,inf,1", "'exposures' is not a number"),
        ("2024-03-15,A,1.500,1", "thousands separator or a decimal mark"),
        ("2024-03-15,A,1,500,1", "more cells than the header"),
        ("2024-02-30,A,9,1", "'date' is not a time"),
        ("2024-03-15,A,5.5,1", "not a whole number"),
        ("7,A,9,1", "'date' is not a"),
    ],
)
def test_an_unreadable_row_stops_the_run_unless_skipped(write, replay, line, cause):
    name = write("c.csv", f"Title\n{CLEAN}\n{line}\n")
    with pytest.raises(InvalidInput, match=f"c.csv, line 6: .*{cause}"):
        replay(name)
    result = replay(name, "--skip-unreadable")
    assert result.counts["A"] == (12000, 1300)
    assert "(c.csv, line 6)" in result.told


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2024-03-14,A,5,6", "impossible: more conversions than exposures"),
        ("2024-03-14,A,5,-1", "impossible: a count is negative"),
        ("2024-03-14,A,n/a,", "a count is missing"),
        (",,12900,1314", "a row of totals"),
        ("2024-03-14,Total,12900,1314", "a row of totals"),
        ("1970-01-01,A,5,1", "the time is before 2000"),
        ("9999-12-31,A,5,1", "the time is after 2999"),
    ],
)
def test_an_impossible_row_is_reported_and_not_mended(write, replay, line, cause):
    result = replay(write("c.csv", CLEAN + line))
    assert result.counts == {"A": (12000, 1300), "B": (900, 14)}
    assert f"1 row: {cause} (c.csv, line 4)" in result.told


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"time": "1970-01-02"}, "before 2000"),
        ({"time": "9999-12-31"}, "after 2999"),
        ({"experiment": ""}, "$.experiment"),
    ],
)
def test_an_impossible_counts_message_is_left_out(write, replay, change, cause):
    arms = {"A": {"exposures": 9, "conversions": 1}}
    sound = {"type": "counts", "experiment": "e", "time": "2024-03-14", "arms": arms}
    result = replay(write("c.jsonl", [sound, sound | change]), "--report", "r.html")
    assert result.counts == {"A": (9, 1)}
    assert cause in result.told


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.csv", "", "is empty"),
        ("c.csv", HEADER, "no rows that can be used"),
        ("c.csv", "x,y\n1,2\n", "no header that I know among 'x', 'y'"),
        ("c.csv", "arm,clicks\nA,7\n", "line 2: one impression cannot have 7"),
        ("c.csv", "arm,exposures,won\nA,7,1\n", "--column conversions=HEADER"),
        ("c.csv", "arm,arm,users,orders\nA,B,7,1\n", "two columns called 'arm'"),
        ("c.csv", CLEAN + '2024-03-15,5" A,9,1\n2024-03-15,B,9,1\n', "line 4 has a stray quote"),
        ("c.csv", CLEAN.replace("A", "é").encode("latin-1"), "not UTF-8"),
        ("c.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("c.jsonl", '{"arm": "A", "converted": true}\n\n{"arm": \n', "line 3: not a JSON object"),
        ("c.jsonl", '{"arm": "A", "users": "12.000", "orders": 1}', "thousands separator or a decimal"),
        ("c.jsonl", '{"arm": "A", "converted": 1}\n{"arm": ["B"]}', "'arm' is nested"),
        ("c.json", '[\n{"arm": "A"}\n', "neither JSON Lines nor one JSON array"),
        ("c.parquet", CLEAN, "cannot read c.parquet"),
        ("c.xlsx", CLEAN, "not an xlsx workbook"),
        ("c.csv.gz", CLEAN, "cannot read c.csv.gz"),
        ("c.csv.gz", DAMAGED_GZIP, "cannot read c.csv.gz"),
        ("c.jsonl.gz", DAMAGED_GZIP, "cannot read c.jsonl.gz"),
        ("c.pdf", CLEAN, "must end in .csv"),
    ],
)
def test_a_file_that_cannot_be_used(write, replay, name, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        replay(write(name, content))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--column", "arm=nope"], "no such header"),
        (["--column", "colour=arm"], "the names are experiment, arm"),
        (["--batch", "soon"], "not a duration"),
        (["./c.csv"], "given twice"),
        (["gone.csv"], "no file gone.csv"),
        (["--report", "c.csv"], "must end in .html"),
    ],
)
def test_a_wrong_call(write, replay, arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        replay(write("c.csv", CLEAN), *arguments)


def workbook_with_a_far_cell(path, value):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet("test")
        for row, cells in enumerate([("variant", "visitors", "orders"), ("A", 1000, 41), ("B", 1000, 52)]):
            sheet.write_row(row, 0, cells)
        sheet.write("XFD1048576", value, book.add_format({"bold": True}))
    return path


def test_a_stray_cell_at_a_sheets_far_end_is_named_and_a_stray_format_is_no_matter(tmp_path, replay):
    with pytest.raises(InvalidInput, match="'test' reaches to column XFD and row 1,048,576"):
        replay(workbook_with_a_far_cell(tmp_path / "cell.xlsx", " "))
    formatted = workbook_with_a_far_cell(tmp_path / "format.xlsx", None)
    assert replay(formatted).counts == {"A": (1000, 41), "B": (1000, 52)}
