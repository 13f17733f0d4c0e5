from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats import parse_time, parse_times
from orts_worker.messages.formats.event_times import UNREADABLE
from tests.messages.formats.support import THEN

SPELLINGS = {
    "2027-01-04T10:02:11Z": THEN,
    "2027-01-04t10:02:11z": THEN,
    "2027-01-04 10:02:11": THEN,
    "2027-01-04 10:02:11 UTC": THEN,
    "2027-01-04T11:32:11+01:30": THEN,
    "2027-01-03T23:02:11-11:00": THEN,
    "2027-01-04T11:02:11.5+0100": THEN + 500_000,
    "2027-01-04T04:32:11-0530": THEN,
    "2027-01-04 10:02:11.25+00": THEN + 250_000,
    "2027-01-04T10:02:11.123456789Z": THEN + 123_456,
    "2027-01-04T10:02:11.123456789012Z": THEN + 123_456,
    "2016-12-31T23:59:60Z": 1_483_228_799_999_999,
    "2027-01-04": 1_799_020_800_000_000,
    1_799_056_931: THEN,
    1_799_056_931_123: THEN + 123_000,
    1_799_056_931_123_457: THEN + 123_457,
    1_799_056_931_123_457_999: THEN + 123_457,
    1_799_056_931.123457: THEN + 123_457,
    1_799_056_931.9999998: THEN + 1_000_000,
    1_799_056_931_123.457: THEN + 123_457,
    1_799_056_931_123_457.75: THEN + 123_458,
    1.799056931123457e18: THEN + 123_457,
    "1799056931123": THEN + 123_000,
    "1799056931.5": THEN + 500_000,
}
NO_TIMES = [
    "",
    "2027-02-29T00:00:00Z",
    "2027-01-04T24:00:01Z",
    "2027-01-04T10:02:11+25:00",
    "2027-01-04T10:02:11+2500",
    "04/01/2027",
    "١٢",
]
NO_TIMES += [-5, 2**64, float("nan"), float("inf"), None, True, [1]]


def microseconds(moment):
    return (
        moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    ) // timedelta.resolution


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_kept_to_the_microsecond(spelling):
    assert parse_time(spelling) == SPELLINGS[spelling]


@pytest.mark.parametrize("value", NO_TIMES)
def test_what_is_no_time_is_refused(value):
    with pytest.raises(InvalidInput, match="not a time"):
        parse_time(value)


def test_spellings_mix_in_one_column():
    expected = [*SPELLINGS.values(), *[UNREADABLE] * len(NO_TIMES)]
    assert parse_times([*SPELLINGS, *NO_TIMES]).tolist() == expected
    assert parse_times([*SPELLINGS, *NO_TIMES][::-1]).tolist() == expected[::-1]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64, np.float64, str, object])
def test_arrays_are_read(dtype):
    assert parse_times(np.array([1_799_056_931]).astype(dtype)).tolist() == [THEN]


zones = st.none() | st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
texts = st.builds(
    datetime.isoformat,
    st.datetimes(datetime(1998, 1, 1), datetime(2102, 1, 1), timezones=zones),
    st.sampled_from("T "),
    st.sampled_from(["seconds", "milliseconds", "microseconds"]),
)


@settings(max_examples=150)
@given(st.lists(texts, min_size=1), st.integers(0, 31), st.sampled_from("0123569:-+.Zé"))
def test_sound_and_damaged_texts_are_read_as_datetime_reads_them(sound, place, character):
    def reference(text):
        try:
            return microseconds(datetime.fromisoformat(text))
        except ValueError:
            return UNREADABLE

    damaged = [text[:place] + character + text[place + 1 :] for text in sound]
    column = sound + [text for text in damaged if ":60" not in text]
    assert parse_times(column).tolist() == list(map(reference, column))
