"""Ids that belong to one person, such as a visitor's before and after logging in."""

import numpy as np

from orts_worker.batching.parts import Parts, Stored
from orts_worker.batching.runs import Runs
from orts_worker.batching.schedule import NEVER
from orts_worker.batching.table import Column, Index, Table, equal_pairs, first_of_each
from orts_worker.messages.limits import MAX_LINKS_PER_ID


class Links:
    """Rows have a `unit`, an `other` and a `time`, and are kept in both directions."""

    def __init__(self, stored: Stored) -> None:
        self._runs = Runs(stored)

    def __bool__(self) -> bool:
        return bool(self._runs)

    def parts(self) -> Parts:
        return self._runs.parts()

    def add(self, rows: Table, floor: int) -> None:
        rows = rows.where((rows["unit"] != rows["other"]) & (rows["time"] >= floor))
        both_ways = Table.concatenate([rows, rows.replace(unit=rows["other"], other=rows["unit"])])
        self._runs.add(_latest(both_ways), floor, _latest)

    def expire(self, floor: int, slack: float) -> None:
        self._runs.expire(floor, slack)

    def since(self, time: int) -> Table | None:
        return self._runs.between(time, NEVER)

    def aliases(self, units: Column, since: Column) -> tuple[Index, Column] | None:
        """For sorted units, the ids (sorted) linked to each `since` a time of its own, with the unit's index.

        Two steps reach a second device through the account that both devices logged in to.
        """
        owner, near = self._step(units, since)
        order = near.argsort()
        owner, near = owner[order], near[order]
        via, far = self._step(near, since[owner])
        # Every personal id links back, so the second step also tells which of the first to trust.
        owner = np.tile(owner[via], 2)
        ids = np.concatenate([near[via], far])
        order = np.lexsort((owner, ids))
        owner, ids = owner[order], ids[order]
        keep = first_of_each(ids, owner) & (ids != units[owner])
        return (owner[keep], ids[keep]) if keep.any() else None

    def _step(self, ids: Column, since: Column) -> tuple[Index, Column]:
        """Follow the links of sorted ids, but not of one that is too widely linked to be a person's."""
        found = self._runs.all_matches(ids[first_of_each(ids)])
        if found is None:
            return np.empty(0, np.intp), ids[:0]
        links = _latest(found[1].where(found[1]["time"] >= since.min()))
        group = first_of_each(links["unit"]).cumsum()
        links = links.where(np.bincount(group)[group] <= MAX_LINKS_PER_ID)
        index, link = equal_pairs(ids, links["unit"])
        recent = links["time"][link] >= since[index]
        return index[recent], links["other"][link[recent]]


def _latest(rows: Table) -> Table:
    """One row for each pair, with its latest time, sorted by unit."""
    order = rows["unit"].argsort()
    units, others = rows["unit"][order], rows["other"][order]
    # Sorting by two keys is slow, and needed only for the few ids that have several others.
    first = first_of_each(units)
    group = first.cumsum()
    several = np.zeros(len(units) + 1, np.bool_)
    several[group[first_of_each(others) & ~first]] = True
    (tangled,) = several[group].nonzero()
    order[tangled] = order[tangled[np.lexsort((others[tangled], units[tangled]))]]
    others = rows["other"][order]
    (starts,) = first_of_each(units, others).nonzero()
    return Table(
        unit=units[starts], other=others[starts], time=np.maximum.reduceat(rows["time"][order], starts)
    )
