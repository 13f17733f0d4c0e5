"""The terms of all of a shard's experiments as arrays, so that one pass over the rows serves them all."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER, Era
from orts_worker.counting.table import Column, Index, Mask, first_of_each, matching
from orts_worker.messages.events import hash_ids
from orts_worker.messages.times import DAY, MILLISECOND, SECOND

_TIME_BITS = 44
_MEASURE = np.dtype(
    [
        ("key", "<i8"),
        ("metric", "<i8"),
        ("window", "<i8"),
        ("sign", "<i8"),
        ("valued", "?"),
        ("cap", "<f8"),
    ]
)


class CountingRules:
    """Every experiment's windows, goals and caps, laid out so that one pass counts them all.

    Arrays by experiment number, by era, and by measure: one goal's part in one metric in one era.

    It is built anew when a definition or an era changes. `follow` keeps it up with the passing of time.
    """

    def __init__(self, enrolments: Mapping[str, Enrolment], goals: Mapping[str, int], size: int) -> None:
        self.live = np.zeros(size, np.bool_)
        self.generation = np.zeros(size, np.int64)
        # Each `remember` in turn, and the time until which it holds. Most experiments have only one.
        depth = 1 + max((len(each.earlier_remembers) for each in enrolments.values()), default=0)
        self._remember, self._until = np.zeros((depth, size), np.int64), np.full((depth, size), NEVER)
        self.shares_from, self.importing_from = np.full(size, NEVER), np.full(size, NEVER)
        # Up to where the goal's batches are final, every metric's are final, and some metric's have closed.
        self.final, self.horizon, self.latest_closed = (np.full(size, NEVER) for _ in range(3))
        self.longest_batch = np.zeros(size, np.int64)
        self.target = np.zeros(size, np.uint64)
        self.goal = np.full(size, -1)
        # Which experiments have each origin. Most have none.
        self.origins: dict[str, Mask] = defaultdict(lambda: np.zeros(size, np.bool_))
        self._goals = 1 << 32
        # Each goal's number, beside that of an experiment which needs it.
        users: list[tuple[int, int]] = []
        by_number = {enrolment.number: enrolment for enrolment in enrolments.values()}
        self._cells = {number: enrolment.cells for number, enrolment in by_number.items()}
        self.target[list(by_number)] = hash_ids(list(enrolments))
        eras: list[tuple[int, int, int, int]] = []
        measures: list[tuple[float, ...]] = []
        for number in range(size):
            enrolment = by_number.get(number)
            parts = _parts_of(enrolment, goals) if enrolment else []
            users += [(goal, number) for goal, *_ in parts]
            for place, era in enumerate(enrolment.schedule.eras if enrolment else [Era(0, DAY, {})]):
                measures += [
                    (len(eras) * self._goals + goal, metric, era.windows[metric], *rest)
                    for goal, metric, *rest in parts
                    if metric in era.windows
                ]
                since = era.start // MILLISECOND if place else 0
                window = era.windows.get(GOAL_NUMBER, 0)
                eras.append((number << _TIME_BITS | since, era.start, window, era.batch))
            if enrolment:
                self.live[number], self.goal[number] = True, parts[0][0]
                if enrolment.origin:
                    self.origins[enrolment.origin][number] = True
                self._remember[:, number] = enrolment.remember
                for turn, earlier in enumerate(enrolment.earlier_remembers):
                    self._remember[turn, number], self._until[turn, number] = earlier
                self.generation[number] = enrolment.generation
                self.shares_from[number] = enrolment.shares_from
                self.importing_from[number] = enrolment.importing_from
                self.longest_batch[number] = max(era.batch for era in enrolment.schedule.eras)
                self.follow(enrolment)
        by_era = np.array(eras, np.int64).reshape(-1, 4).T.copy()
        self._era_keys, self._era_starts, self.goal_window, self._batch = by_era
        self._only_batch = eras[0][-1] if len({batch for *_, batch in eras}) == 1 else 0
        last = np.append(first_of_each(self._era_keys >> _TIME_BITS)[1:], True)[: len(eras)]
        self._era_ends = np.where(last, NEVER, np.roll(self._era_starts, -1))
        self._users = np.array(users, np.intp).reshape(-1, 2).T
        table = np.array(sorted(measures), _MEASURE)
        self.longest_window = int(table["window"].max(initial=0))
        self.measures = {name: table[name].copy() for name in _MEASURE.names or ()}

    def follow(self, enrolment: Enrolment) -> None:
        schedule, number = enrolment.schedule, enrolment.number
        self.final[number], self.horizon[number] = schedule.final[GOAL_NUMBER], schedule.horizon
        self.latest_closed[number] = max(schedule.closed.values())

    def era_of(self, owner: Column, time: Column) -> Index:
        numbers = owner.astype(np.intp)
        if len(self._era_keys) == len(self.live):
            return numbers
        keys = numbers << _TIME_BITS | np.clip(time // MILLISECOND, 0, (1 << _TIME_BITS) - 1)
        eras: Index = self._era_keys.searchsorted(keys, "right") - 1
        return eras

    def batch_of(self, era: Index, time: Column) -> Column:
        """A number that tells each time's batch from the others of its era."""
        numbers: Column = time // self._batch_length(era)
        return numbers

    def start_of(self, era: Index, time: Column) -> Column:
        """The start of each time's batch."""
        batch = self._batch_length(era)
        starts: Column = np.maximum(time // batch * batch, self._era_starts.take(era))
        return starts

    def length_of(self, era: Index, start: Column) -> Column:
        """Of the batches with these starts."""
        batch = self._batch_length(era)
        lengths: Column = np.minimum(batch - start % batch, self._era_ends.take(era) - start)
        return lengths

    def forgotten_at(self, owner: Column, start: Column) -> Column:
        """When a unit that counted in a batch can count again. Starts are remembered to the second."""
        start = start // SECOND * SECOND
        times: Column = start + self._remember[0].take(owner)
        for until, remember in zip(self._until, self._remember[1:], strict=False):
            since = until.take(owner)
            times = np.where(times <= since, times, np.maximum(start + remember.take(owner), since))
        return times

    def forgotten_by(self, owner: Column, time: Column) -> Column:
        """The latest start whose units can count again at each time."""
        starts: Column = np.minimum(time, self._until[0].take(owner)) - self._remember[0].take(owner)
        for since, until, remember in zip(self._until, self._until[1:], self._remember[1:], strict=False):
            later = np.minimum(time, until.take(owner)) - remember.take(owner)
            starts = np.where(time < since.take(owner), starts, np.maximum(starts, later))
        return starts

    def cell_ranks(self, owner: Column, cell: Column) -> Column:
        """Ranks that order each experiment's cells by their values, since their numbers go by arrival."""
        if not cell.any():
            return cell
        pairs, pair = np.unique(owner.astype(np.int64) << 32 | cell, return_inverse=True)
        owners, cells = (part.tolist() for part in np.divmod(pairs, 1 << 32))
        # An experiment with no attributes knows no cell.
        values = [self._cells[own].known[at : at + 1] for own, at in zip(owners, cells, strict=True)]
        ranks: Column = np.argsort(sorted(range(len(values)), key=values.__getitem__)).take(pair)
        return ranks

    def measures_of(self, era: Index, goal: Column) -> tuple[Index, Index]:
        """Each measure that a goal has in an era, beside the place of that pair."""
        return matching(era * self._goals + goal.astype(np.int64), self.measures["key"])

    def needs(self, goal: int) -> bool:
        return goal in self._users[0]

    def goal_floors(self, goals: int) -> Column:
        """For each goal, the time before which its conversions can change no batch."""
        floors = np.full(goals, NEVER)
        np.minimum.at(floors, self._users[0], self.horizon[self._users[1]])
        return floors

    def _batch_length(self, era: Index) -> Column | int:
        # numpy divides by one number many times faster than by a column.
        return self._only_batch or self._batch.take(era)


def _parts_of(enrolment: Enrolment, goals: Mapping[str, int]) -> list[tuple[int, int, int, bool, float]]:
    """Each goal that adds to a metric or is taken from it. The experiment's own comes first."""
    return [
        (goals[goal], metric, sign, measure.valued, measure.cap or math.inf)
        for metric, measure in enrolment.metrics.values()
        for goal, sign in ((measure.goal, 1), (measure.subtract, -1))
        if goal
    ]
