"""Reading an experiment's batches from the join: those that are open, those that close, and amended ones."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from orts_worker.counting.batch_tallies import BatchTallies
from orts_worker.counting.counters import Counter
from orts_worker.counting.coverage import Coverage
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.join import Join
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER
from orts_worker.counting.table import Column
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import ArmCounts
from orts_worker.messages.times import MILLISECOND

# Up to this share of the units may be dated in the future by bad clocks.
_STRAYS = 0.1


class ExperimentBatches:
    """One experiment's side of the shard's join. It holds no state of its own."""

    def __init__(self, join: Join, key: str) -> None:
        self._join, self._key = join, key

    @classmethod
    def declare(
        cls, join: Join, key: str, definition: Definition, event_time: int | None, audited_until: int
    ) -> "ExperimentBatches":
        """Start an experiment as if it had always been there and had no events.

        If an earlier one with its key has audited batches that could be amended, only a backfill opens those.
        One late event would otherwise replace a whole batch on the audit topic.
        """
        enrolment = Enrolment()
        enrolment.define(definition, latest_exposure=-1)
        join.enrol(key, enrolment)
        batches = cls(join, key)
        if event_time is not None:
            batches.close(event_time)
            batches.finalise(event_time)
            if audited_until >= (schedule := enrolment.schedule).horizon:
                schedule.reopenable, schedule.final = schedule.final, dict(schedule.closed)
                join.time_passed(enrolment)
        return batches

    @staticmethod
    def prefetch(join: Join, experiments: Iterable[tuple["ExperimentBatches", int]]) -> None:
        """Read many experiments' open batches in one pass, each up to a time."""
        join.tallies.prefetch((each.enrolment, each._open_starts(until)) for each, until in experiments)

    @staticmethod
    def open_counts(join: Join, keys: Iterable[str]) -> dict[str, dict[str, ArmCounts]]:
        """For many experiments in one pass, each arm's counts for the goal in the open batches."""
        enrolments = {key: join.enrolments[key] for key in keys if key in join.enrolments}
        totals = join.tallies.totals({e.number: e.schedule.closed[GOAL_NUMBER] for e in enrolments.values()})
        return {
            key: {
                each.arms[arm]: ArmCounts(*counts)
                for arm, counts in sorted(totals[each.number].items())
                if arm in each.arms and arm not in each.retired
            }
            for key, each in enrolments.items()
        }

    @property
    def enrolment(self) -> Enrolment:
        return self._join.enrolments[self._key]

    @property
    def latest_exposure(self) -> int:
        return self._join.latest_exposure(self.enrolment)

    @property
    def next_close(self) -> int:
        """In event time."""
        schedule = self.enrolment.schedule
        return min(schedule.due_at(metric, start) for metric, start in schedule.closed.items())

    @property
    def oldest_due(self) -> int | None:
        """The event time at which the goal's oldest open batch with units closes."""
        schedule = self.enrolment.schedule
        starts = self._join.tallies.starts(self.enrolment.number, schedule.closed[GOAL_NUMBER])
        return schedule.due_at(GOAL_NUMBER, starts[0]) if starts else None

    @property
    def next_final(self) -> int:
        schedule = self.enrolment.schedule
        return (
            min(schedule.due_at(metric, start) for metric, start in schedule.final.items())
            + schedule.lateness
        )

    def open(self, until: int = NEVER) -> list[BatchTallies]:
        """Each metric's open batches that start before a time, as they stand, in time order."""
        closed, metrics = self.enrolment.schedule.closed, self.enrolment.metrics
        return [
            batch
            for by_metric in self._read(self._open_starts(until))
            for name, batch in by_metric.items()
            if batch.arms and batch.start >= closed[metrics[name][0]]
        ]

    def close(self, event_time: int) -> list[BatchTallies]:
        """Close the batches that are due, and return those that have units."""
        schedule = self.enrolment.schedule
        return self._close(
            {m: schedule.due_until(m, start, event_time) for m, start in schedule.closed.items()}
        )

    def finalise(self, event_time: int) -> list[BatchTallies]:
        """End the amending of the batches that are past `lateness`. This may bring amendments forward."""
        enrolment, schedule = self.enrolment, self.enrolment.schedule
        final = {
            metric: min(
                schedule.due_until(metric, start, event_time - schedule.lateness), schedule.closed[metric]
            )
            for metric, start in schedule.final.items()
        }
        if final == schedule.final:
            return []
        last_chance = any(min(starts) < final[metric] for metric, starts in enrolment.amended.items())
        amended = self.take_amended() if last_chance else []
        schedule.final, schedule.reopenable = final, {}
        self._join.time_passed(enrolment)
        return amended

    @property
    def refit_length(self) -> int:
        """About how many batches deciding must fit again to take in the amendments that wait."""
        schedule = self.enrolment.schedule
        return sum(
            len(self._join.tallies.starts(self.enrolment.number, min(starts), schedule.closed[metric]))
            for metric, starts in self.enrolment.amended.items()
        )

    def take_amended(self) -> list[BatchTallies]:
        """The closed batches that late events have changed since they were last handed out."""
        enrolment = self.enrolment
        amended, enrolment.amended = enrolment.amended, {}
        return [
            replace(batch, closed=True, amended=True)
            for by_metric in self._read(sorted(set().union(*amended.values())))
            for name, batch in by_metric.items()
            if batch.start in amended.get(enrolment.metrics[name][0], ())
        ]

    def cut(self, called: int, now: int) -> list[BatchTallies]:
        """Close every open batch now, and make all final. Otherwise a unit could move out of a cut one."""
        if (cut := self._cut_at(called, now)) is None:
            return self.take_amended()
        enrolment, schedule = self.enrolment, self.enrolment.schedule
        # A metric with a short window may have closed later batches. One just added has yet to begin.
        passed = [until for metric, until in schedule.closed.items() if until > schedule.counted_from(metric)]
        cut = max([cut, *passed])
        with self._join.recounting(enrolment, self._join.exposed(enrolment, cut)):
            schedule.split(cut)
        closed = self.take_amended() + self._close(
            {metric: max(cut, until) for metric, until in schedule.closed.items()}
        )
        schedule.final, schedule.reopenable = dict(schedule.closed), {}
        self._join.time_passed(enrolment)
        return closed

    def redefine(self, definition: Definition, event_time: int) -> None:
        """Count by new settings. A new `remember` holds after the latest event, so it changes no count."""
        join, enrolment, latest = self._join, self.enrolment, self.latest_exposure
        earlier, goal = enrolment.remember, join.goals[enrolment.goals()[0]]
        enrolment.define(definition, latest)
        if earlier != enrolment.remember and latest >= 0:
            later = [int(rows["time"].max()) for rows in join.units.conversions.scan(goal, since=latest)]
            enrolment.keep_earlier_remember(earlier, until=max(latest, event_time, *later) + 1)
        join.terms_changed(enrolment)

    def restart(self, arms: Sequence[str]) -> None:
        """Forget every unit. Closed batches become final, since the audit log names them."""
        old = self.enrolment
        schedule, closed = old.schedule, old.schedule.closed
        schedule.closed = {metric: max(until, closed[GOAL_NUMBER]) for metric, until in closed.items()}
        schedule.final, schedule.reopenable = dict(schedule.closed), {}
        new = replace(
            old,
            arms={},
            retired={},
            cells=replace(old.cells, known=[]),
            earlier_remembers=[],
            amended={},
            late_changes=0,
            coverage=Coverage(),
        )
        new.add_arms(arms)
        self._join.enrol(self._key, new)

    def purge(self, arms: Iterable[str]) -> None:
        """Count these arms in no batch that is still open."""
        self.enrolment.retire(arms)
        self._join.tallies.uncache(self.enrolment.number)

    def begin_backfill(self) -> None:
        enrolment, schedule = self.enrolment, self.enrolment.schedule
        self._join.counters.begin_backfill(enrolment.number)
        schedule.final = {
            metric: schedule.reopenable.get(metric, time) for metric, time in schedule.final.items()
        }
        schedule.reopenable = {}
        self._join.time_passed(enrolment)

    def extend_metrics(self, since: int) -> None:
        """Count the metrics that were added later from the first whole batch after `since` on."""
        enrolment, schedule = self.enrolment, self.enrolment.schedule
        start = max(schedule.end_of(since - 1), schedule.final[GOAL_NUMBER])
        young = [metric for metric in schedule.final if start < schedule.counted_from(metric)]
        if not young:
            return
        begun = {metric: schedule.counted_from(metric) for metric in young}
        with self._join.recounting(enrolment, self._join.exposed(enrolment, start)):
            for metric in young:
                # One that has closed nothing yet can close the earlier batches in turn.
                if schedule.closed[metric] == begun[metric]:
                    schedule.closed[metric] = start
                schedule.extend(metric, start)
        for batch in self._join.tallies.starts(enrolment.number, start):
            for metric in young:
                if batch < begun[metric]:
                    enrolment.note_change(metric, batch)

    def _open_starts(self, until: int) -> list[int]:
        enrolment = self.enrolment
        return self._join.tallies.starts(enrolment.number, min(enrolment.schedule.closed.values()), until)

    def _read(self, starts: list[int]) -> list[dict[str, BatchTallies]]:
        return self._join.tallies.read(self.enrolment, starts)

    def _close(self, until: Mapping[int, int]) -> list[BatchTallies]:
        enrolment = self.enrolment
        if until == enrolment.schedule.closed:
            return []
        due = [
            replace(by_metric[name], closed=True)
            for name, (metric, _) in enrolment.metrics.items()
            for by_metric in self._read(
                self._join.tallies.starts(enrolment.number, enrolment.schedule.closed[metric], until[metric])
            )
            if by_metric[name].arms
        ]
        enrolment.schedule.closed = dict(until)
        self._join.time_passed(enrolment)
        return due

    def _cut_at(self, called: int, now: int) -> int | None:
        """Where to end the open batches: when that was called for, unless all are from earlier periods.

        A few exposures dated in the future stay open. A cut after them would make all others late.
        """
        number, schedule, latest = self.enrolment.number, self.enrolment.schedule, self.latest_exposure
        since = min(schedule.closed.values())
        if latest > called:
            ahead = self._first_exposures_after(now)
            if len(ahead) <= _STRAYS * self._join.counters[Counter.UNITS][number]:
                held = [rows["time"] for rows in self._join.units.exposures.scan(number, since)]
                times = np.concatenate([[-1], *held])
                latest = int(times[times <= called].max())
            else:
                latest = int(ahead.max())
        if latest < since:
            return None
        cut = max(called, latest + 1) if called < schedule.end_of(latest) else latest + 1
        return -(-cut // MILLISECOND) * MILLISECOND

    def _first_exposures_after(self, time: int) -> Column:
        """The times of the units that came only later. Their repeats may or may not have been kept."""
        units = self._join.exposed(self.enrolment, time + 1)
        rows = self._join.scope_of(self.enrolment).own(self._join.units.exposures.lookup(units))
        firsts = np.full(len(units), NEVER)
        np.minimum.at(firsts, rows["place"], rows["time"])
        return firsts.compress(firsts > time)
