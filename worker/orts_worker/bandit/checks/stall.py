"""Has an arm stopped converting while the others go on?

Given a batch's conversions, each falls to an arm in proportion to its exposures and its rate relative to
the others. That holds at any level, and in a batch whose window is still open. Page's CUSUM weighs "next to
none" against a pessimistic reading of the arm's record. The record is kept here, and not read from a policy,
since a policy soon learns that a broken arm is bad, and one for values does not know conversion rates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orts_worker.bandit.tally import Tally

# A working arm keeps at least this part of its usual rate, which leaves room for drift and a longer delay.
_WORKING = 0.4
# A stalled arm's rate, as a part of that.
_STALLED = 0.02
# Log odds against chance. benchmarks/calibration.py measures the false alarms that it gives.
_THRESHOLD = 9.0
# Evidence is capped, so that a few conversions end the alarm.
_MOST_EVIDENCE = 20.0


class Record(NamedTuple):
    """`par` is what an arm of relative rate 1 would have converted, up to this arm's last conversion."""

    conversions: float = 0.0
    par: float = 0.0
    par_since: float = 0.0
    evidence: float = 0.0

    @property
    def relative_rate(self) -> float:
        return (self.conversions + 1) / (self.par + 1)


@dataclass
class StallWatch:
    records: dict[str, Record] = field(default_factory=dict)

    @property
    def stalled(self) -> list[str]:
        return [arm for arm, record in self.records.items() if record.evidence > _THRESHOLD]

    def update(self, batch: Mapping[str, Tally]) -> None:
        """Add the next batch, open or closed."""
        conversions = sum(tally.conversions for tally in batch.values())
        if not conversions or len(batch) < 2:
            return
        records = {arm: self.records.get(arm) or Record() for arm in batch}
        level = conversions / sum(batch[arm].exposures * old.relative_rate for arm, old in records.items())
        for arm, (seen, par, since, evidence) in records.items():
            exposures, hits = batch[arm][:2]
            since += exposures * level
            records[arm] = (
                Record(seen + hits, par + since, 0.0, evidence)
                if hits
                else Record(seen, par, since, evidence)
            )
        sizes = {arm: batch[arm].exposures * record.relative_rate for arm, record in records.items()}
        size = sum(sizes.values())
        all_seen = sum(record.conversions for record in records.values())
        for arm, (seen, par, since, evidence) in records.items():
            doubt = math.sqrt(1 / (seen + 1) + 1 / (all_seen - seen + 1))
            working = sizes[arm] * _WORKING * math.exp(-2 * doubt)
            others = max(size - sizes[arm], 0.0)
            evidence += batch[arm].conversions * math.log(_STALLED)
            evidence += conversions * math.log((others + working) / (others + working * _STALLED))
            self.records[arm] = Record(seen, par, since, min(max(evidence, 0.0), _MOST_EVIDENCE))

    def copy(self) -> "StallWatch":
        return StallWatch(dict(self.records))

    def forget(self, arm: str) -> None:
        self.records.pop(arm, None)
