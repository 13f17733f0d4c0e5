"""Whatever a record holds, decoding returns, and gives for it what it gives for that record alone."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orts_worker.messages import limits
from orts_worker.messages.demand import Demand
from orts_worker.messages.times import EARLIEST
from tests.messages.formats.support import NOW, WHEN, as_bytes, by_row, decode, decoder, outcome
from tests.messages.formats.vendors import SAMPLES

ODD = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2**63,
    10**400,
    0.5,
    1e300,
    "",
    "0",
    "nan",
    "{",
    "\0",
    "\ud800",
    "x" * 201,
]
ODD += [[], {}, [{}], {"a": 1}, WHEN, NOW, "track", "exposure", "$identify"]
values = st.sampled_from(ODD) | st.floats() | st.integers() | st.text(max_size=8)
headers = st.lists(
    st.tuples(
        st.sampled_from(["ce_type", "ce_time", "ce_id", "ce_source"]),
        st.sampled_from([None, b"", b"\xff", b"a.exposure", b"conversion", WHEN.encode()]),
    ),
    max_size=3,
)


def changed(value, path, new):
    """Replace the value that the numbers in `path` lead to, through objects and through JSON in strings."""
    if path and isinstance(value, str) and value.startswith('{"'):
        return json.dumps(changed(json.loads(value), path, new))
    if not path or not isinstance(value, dict) or not value:
        return new
    key = list(value)[path[0] % len(value)]
    return value | {key: changed(value[key], path[1:], new)}


def records(samples):
    sound = st.sampled_from(samples)
    altered = st.builds(changed, sound, st.lists(st.integers(0, 7), min_size=1, max_size=3), values)
    spliced = st.builds(
        lambda text, place, noise: text[:place] + noise + text[place + 1 :],
        sound.map(as_bytes),
        st.integers(0, 200),
        st.binary(max_size=3),
    )
    return st.one_of(sound, altered, altered.map(as_bytes), spliced, st.none() | st.binary())


@pytest.mark.parametrize("name", SAMPLES)
def test_no_record_raises_or_affects_another(name):
    using = decoder(name)

    @settings(max_examples=30)
    @given(st.lists(st.tuples(records(SAMPLES[name]), headers), min_size=4, max_size=12))
    def check(run):
        events = decode([value for value, _ in run], using, headers=[each for _, each in run])
        together = by_row(events)
        for row, (value, own) in enumerate(run):
            alone = outcome(value, using, headers=[own])
            assert together.get(row, []) == alone
            assert len(alone) <= 1 or all(kind != "rejected" for kind, *_ in alone)
        for table in (events.exposures, events.conversions, events.links):
            assert np.all(np.diff(table["row"]) >= 0)
            assert np.all((table["time"] >= EARLIEST) & (table["time"] <= NOW + 3_600_000_000))
        assert np.all((events.conversions["value"] >= 0) & (events.conversions["value"] <= limits.MAX_VALUE))
        assert all(
            0 < len(name) <= limits.MAX_NAME_LENGTH for pair in events.exposure_labels for name in pair
        )
        assert all(len(cause.encode()) < 500 for _, cause in events.rejections)
        assert name != "native" or all(
            row in together or b"link" in as_bytes(run[row][0]) for row in range(len(run))
        )

    check()


def paths_in(value, above=""):
    for key, inner in value.items() if isinstance(value, dict) else ():
        path = above + key.replace(".", r"\.")
        yield from (path, f"{path}.*", f"{path}.0.a", f"{path}.a", *paths_in(inner, f"{path}."))


@pytest.mark.parametrize("name", SAMPLES)
def test_one_experiments_paths_change_nothing_for_another(name):
    plain, asked = decoder(name), decoder(name)
    paths = st.sampled_from(sorted({path for sample in SAMPLES[name] for path in paths_in(sample)}))
    tests = st.sampled_from([">0", "*", "", "u"])

    @settings(max_examples=20)
    @given(st.lists(records(SAMPLES[name]), min_size=4, max_size=12), paths, paths, tests)
    def check(run, attribute, tested, word):
        demand = Demand({"purchase"}, valued={"purchase"})
        before = decode(run, plain, demand=demand)
        demand.attributes["button"], demand.narrowed["purchase"] = [[attribute]], {"met": {tested: word}}
        after = by_row(decode(run, asked, demand=demand))
        for row, events in by_row(before).items():
            # Setting aside the further rows, and what follows the arm.
            kept = [event for event in after.get(row, []) if event[:2] != ("conversion", "met")]
            if events[0][0] != "rejected":
                assert [each[:3] + each[-3:] for each in kept] == [each[:3] + each[-3:] for each in events]

    check()
