import numpy as np
import pytest
from aiokafka import TopicPartition

from orts_worker.counting.watermark import IdleLimits, ProgressReport, Watermark
from orts_worker.messages.times import HOUR, MILLISECOND, MINUTE, SECOND
from orts_worker.stream.ingest.pace import ChunkSchedule, Pace
from orts_worker.stream.ingest.partitions import PartitionReader
from tests.engine.rig import definition

# Batches close at five past each hour.
CLOSING = 1000 * HOUR + 5 * MINUTE
NOW = 2000 * HOUR


def new_pace(longest_round=15 * SECOND):
    pace = Pace(longest_round)
    pace.declare([definition(grace="5m"), definition(input="counts", batch="1s")])
    return pace


def marks(*times, records=10_000, delivered=True, age=0):
    return [
        ProgressReport("events", n, 0, records, delivered, time, NOW - age) for n, time in enumerate(times)
    ]


def rest_ms(pace, marks, spent=0):
    return pace.rest(marks, NOW, NOW + spent) / MILLISECOND


@pytest.mark.parametrize(
    ("heard", "expected"),
    [
        (marks(CLOSING - 5 * MINUTE), 150),
        (marks(CLOSING - 100 * MILLISECOND), 50),
        (marks(CLOSING - 100 * MILLISECOND, age=60 * MILLISECOND), 20),
        (marks(CLOSING - 100 * MILLISECOND, age=150 * MILLISECOND), 10),
        (marks(CLOSING + MILLISECOND), 150),
        (marks(CLOSING + SECOND, age=300 * MILLISECOND), 0),
        (marks(CLOSING + SECOND, CLOSING - 100 * MILLISECOND), 50),
        (marks(CLOSING - MILLISECOND, records=0, delivered=False) + marks(CLOSING + SECOND), 150),
    ],
)
def test_rounds_shorten_until_every_partition_that_delivers_is_past_the_close(heard, expected):
    assert rest_ms(new_pace(), heard) == expected


@pytest.mark.parametrize(("spent", "expected"), [(40 * MILLISECOND, 110), (SECOND, 0), (-HOUR, 150)])
def test_the_rest_is_what_the_round_left_even_if_the_clock_steps_back(spent, expected):
    assert rest_ms(new_pace(), marks(HOUR), spent) == expected


@pytest.mark.parametrize(("longest_round", "longest"), [(15 * SECOND, 1000), (SECOND // 2, 500)])
def test_rounds_lengthen_in_a_trickle_and_shorten_at_a_burst(longest_round, longest):
    pace = new_pace(longest_round)
    lengths = [rest_ms(pace, marks(HOUR, records=3)) for _ in range(20)]
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[-1]) == (187.5, longest)
    assert rest_ms(pace, marks(HOUR)) == 150


def report_times(arrivals, until):
    """The seconds at which ingest reports, if so many records come in each second."""
    reports, held, times = ChunkSchedule(15 * SECOND), 0, []
    for second in range(until):
        held += arrivals(second)
        if reports.is_due(held, NOW + second * SECOND):
            reports.sent(held, NOW + second * SECOND)
            held = 0
            times.append(second)
    return times


def test_a_trickle_is_reported_at_once_at_first_and_in_the_long_run_every_ten_seconds():
    times = report_times(lambda _: 5, 3_600)
    assert times[:60] == list(range(60))
    assert set(np.diff(times[100:])) == {10}


def test_a_burst_does_not_wait_and_a_silence_is_reported_soon_and_then_regularly():
    assert report_times(lambda _: 500, 600) == list(range(600))
    assert report_times(lambda second: second == 5, 40) == [0, 5, 8, 11, 26]


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        (CLOSING - 1, CLOSING, True),
        (CLOSING, CLOSING + 50 * MINUTE, False),
        (CLOSING, CLOSING + 55 * MINUTE, True),
        (None, CLOSING, True),
    ],
)
def test_the_end_of_a_period_and_a_close_are_deadlines(before, after, passes):
    assert new_pace().passes_a_deadline(before, after) == passes


def reader(number, event_time, lag):
    return PartitionReader(TopicPartition("events", number), 0, 0, lag=lag, event_time=event_time)


def others_report(*reports):
    watermark = Watermark()
    watermark.observe({"events": 3}, reports, NOW, IdleLimits(HOUR, HOUR))
    return watermark


@pytest.mark.parametrize(
    ("slowest", "elsewhere", "paused"),
    [
        (reader(0, HOUR, 10**6), [], {1}),
        (reader(0, 5 * HOUR - 10 * MINUTE, 10**6), [], set()),
        # Waiting for a partition that has been read to its end would be for ever.
        (reader(0, HOUR, 0), [], set()),
        (reader(0, 5 * HOUR, 10**6), [ProgressReport("events", 2, 0, 9, True, HOUR, behind=True)], {0, 1}),
        (reader(0, 5 * HOUR, 10**6), [ProgressReport("events", 2, 0, 9, True, HOUR)], set()),
    ],
)
def test_a_partition_waits_while_it_is_far_ahead_of_one_with_a_backlog(slowest, elsewhere, paused):
    pace = Pace(SECOND)
    pace.declare([definition(batch="1h", window="1h")])
    waiting = pace.far_ahead([slowest, reader(1, 5 * HOUR, 10**6)], others_report(*elsewhere))
    assert {partition.partition for partition in waiting} == paused


@pytest.mark.parametrize(
    ("records", "milliseconds", "gathers"),
    [(50_000, 1900, True), (50_000, 2000, False), (400_000, 100, False)],
)
def test_a_backlog_is_sent_after_two_seconds_or_once_there_is_much_of_it(records, milliseconds, gathers):
    reports = ChunkSchedule(15 * SECOND)
    reports.sent(records, NOW)
    read = [ProgressReport("events", 0, 0, records, behind=True)]
    assert reports.gathers_backlog(read, NOW + milliseconds * MILLISECOND) == gathers
