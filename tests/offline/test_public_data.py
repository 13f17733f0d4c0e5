"""Published data sets, where they are at hand, against answers worked out without this project.

They are the ASOS Digital Experiments (Liu et al. 2021, CC BY 4.0), a sample of ZOZO's Open Bandit Dataset
(Apache-2.0) and Optimizely's simulated export (Apache-2.0).
"""

import math
import statistics
from pathlib import Path

import pytest

from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.files import read_files
from orts_worker.offline.reading.options import ReadOptions

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are absent")


def test_asos_counts(replay):
    result = replay(DATA / "asos" / "counts.csv")
    arms = [arm for allocation in result.allocations.values() for arm in allocation["arms"].values()]
    assert len(result.allocations) == 78
    assert "058875" in result.allocations
    assert sum(arm["exposures"] for arm in arms) == 1_644_055_063
    assert sum(arm["conversions"] for arm in arms) == 133_944_303
    # Where a contrast does not move at all the ratio is infinite, which the message gives as null.
    series = [arm for arm in arms if arm["contrast_excess_sd"] is not None]
    ratios = [arm["level_contrast_ratio"] or math.inf for arm in series]
    assert (len(ratios), statistics.median(ratios)) == (98, pytest.approx(24.9, abs=0.05))


def test_asos_running_totals():
    notes = ReadingNotes()
    read_files([DATA / "asos" / "cumulative.csv"], ReadOptions(cumulative=True), notes)
    assert "Left out 413 rows:" in notes.sentences()


def test_open_bandit(replay):
    result = replay(DATA / "open-bandit" / "random_men.csv")
    exposures, clicks = zip(*result.counts.values(), strict=True)
    assert (len(exposures), sum(exposures), sum(clicks), clicks.count(0)) == (34, 10_000, 46, 9)
    assert result.only["batches"]["fitted"] == 7


def test_optimizely(replay):
    result = replay(*sorted((DATA / "optimizely").glob("*.parquet")))
    assert result.counts == {
        "18802093142": (3304, 163),
        "18817551468": (3329, 223),
        "18818611832": (3367, 169),
    }
