import pytest

from orts_worker.batching.clock import Mark
from orts_worker.messages.times import HOUR, MILLISECOND, MINUTE, SECOND
from orts_worker.stream.ingest.pace import Pace
from tests.engine.rig import definition

# Batches close at five past each hour.
CLOSING = 1000 * HOUR + 5 * MINUTE


def new_pace(report_seconds=15.0):
    pace = Pace(report_seconds)
    pace.declare([definition(grace="5m"), definition(input="counts", batch="1s")])
    return pace


def marks(*times, records=10_000, delivered=True):
    return [Mark("events", n, 0, records, delivered, time) for n, time in enumerate(times)]


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ([CLOSING - 5 * MINUTE], 0.15),
        ([CLOSING - 100 * MILLISECOND], 0.05),
        ([CLOSING - MILLISECOND], 0.01),
        ([CLOSING + MILLISECOND], 0.15),
        ([CLOSING + SECOND, CLOSING - 100 * MILLISECOND], 0.05),
    ],
)
def test_rounds_shorten_until_every_partition_is_past_the_close(times, seconds):
    assert new_pace().round_seconds(marks(*times)) == pytest.approx(seconds)


def test_a_silent_partition_just_short_of_the_close_hurries_nothing():
    silent = marks(CLOSING - MILLISECOND, records=0, delivered=False)
    assert new_pace().round_seconds([*silent, *marks(CLOSING + SECOND)]) == 0.15


@pytest.mark.parametrize(("report_seconds", "longest"), [(15.0, 1.0), (0.5, 0.5)])
def test_rounds_lengthen_in_a_trickle_and_shorten_at_a_burst(report_seconds, longest):
    pace = new_pace(report_seconds)
    lengths = [pace.round_seconds(marks(HOUR, records=3)) for _ in range(20)]
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[-1]) == (pytest.approx(0.1875), longest)
    assert pace.round_seconds(marks(HOUR)) == 0.15
