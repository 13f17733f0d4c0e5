"""The rows that a shard keeps about its units, and how they age."""

from itertools import chain, cycle

import numpy as np

from orts_worker.counting.attribution import People, first_exposures
from orts_worker.counting.identity import Graph, Identity
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.runs import Runs
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import NO_ROWS, Column, Index, Mask, Table, distinct, fingerprint, is_among
from orts_worker.counting.terms import CountingRules
from orts_worker.messages.times import DAY, SECOND

# The longest that a row stays after it has expired.
_OVERDUE = DAY
_REMEMBERED_OVERDUE_SECONDS = 12 * DAY // SECOND
_ALL = ~np.uint64(0)


class Units:
    """Exposures, remembered units, conversions and links, each in one store for all the experiments.

    An exposure is held whole until its batch is final. If it counted, its unit is then only remembered. The
    `unit` of a signed-in event is the account, and it keeps its `device` in case the account is distrusted.
    """

    def __init__(self, stored: Stored) -> None:
        # With a `time`, an `owner`, an `arm` and a `cell`.
        self.exposures = Runs(within("exposures", stored))
        self.remembered = Runs(within("remembered", stored))
        # With a `time`, an `owner`, a `value`, an `id`, a `generation`, and the `target` that it names.
        # A `copy` is one that a backfill or an import has put in its target's totals alone.
        # One whose `id` may be from other topics has the generation of its import as `foreign`.
        self.conversions = Runs(within("conversions", stored))
        self.identity = Identity(within("identity", stored))

    def parts(self) -> Parts:
        return (
            under("exposures", self.exposures.parts())
            | under("remembered", self.remembered.parts())
            | under("conversions", self.conversions.parts())
            | under("identity", self.identity.parts())
        )

    def gather(self, ids: Column, wanted: Mask, forgotten: Column, *, conversions: bool = True) -> People:
        """The rows of these sorted ids in the `wanted` experiments, each with its id's `place`."""
        exposures, remembered = self.exposures.lookup(ids), self.remembered.lookup(ids)
        known = remembered["time"] >= forgotten.take(remembered["owner"]) // SECOND
        return People(
            exposures.where(wanted.take(exposures["owner"])),
            remembered.where(wanted.take(remembered["owner"]) & known),
            self.conversions.lookup(ids) if conversions else NO_ROWS,
        )

    def keyed(self, rows: Table) -> Table:
        """Give the events of a distrusted account back to their devices, and sort by unit."""
        if "device" in rows and len(self.identity.distrusted):
            back = (rows["device"] != 0) & is_among(rows["unit"], self.identity.distrusted)
            rows = rows.replace(unit=np.where(back, rows["device"], rows["unit"]))
            rows = rows.with_sparse(device=rows["device"] * ~back)
        return rows.by_unit()

    def devices_of(self, accounts: Column) -> Column:
        rows = self.exposures.lookup(accounts), self.conversions.lookup(accounts)
        devices: Column = np.concatenate([each["device"].astype(np.uint64) for each in rows])
        return devices.compress(devices != 0)

    def distrust(self, ids: Column) -> None:
        self.identity.distrusted = distinct(np.concatenate([self.identity.distrusted, ids]))
        for runs in (self.exposures, self.conversions):
            runs.add(self.keyed(runs.remove(ids, lambda rows: rows["device"] != 0)))

    def compact(self) -> int:
        stores = self.exposures, self.conversions, self.identity, self.remembered
        return next(filter(None, (store.compact() for store in stores)), 0)

    def expire(self, terms: CountingRules, goal_floors: Column, forgotten: Column) -> int:
        """Take one step in ageing the rows, and return how many it rewrote. `forgotten` is moved on."""
        if moved := self.exposures.expire(
            terms.horizon, _OVERDUE, lambda r: self._remember(r, terms, forgotten)
        ):
            return moved
        # A repeat that has yet to age would pass for a first exposure if the real one were forgotten.
        np.maximum(forgotten, self.exposures.earliest(terms.horizon) - terms.remember, out=forgotten)
        return (
            self.conversions.expire(goal_floors, _OVERDUE)
            or self.remembered.expire(forgotten // SECOND, _REMEMBERED_OVERDUE_SECONDS)
            or (self.identity.expire(int(forgotten[terms.live].min())) if terms.live.any() else 0)
        )

    def _remember(self, final: Table, terms: CountingRules, forgotten: Column) -> None:
        if not (final := final.where(terms.live.take(final["owner"]))):
            return
        graph = self.identity.graph(distinct(final["unit"]))
        people = as_people(self.gather(graph.ids, terms.live, forgotten, conversions=False), graph.after)
        counted = first_exposures(people.exposures, people.remembered, terms)
        counted = counted.where(is_among(_exposure_key(counted), np.sort(_exposure_key(final))))
        starts = (counted["start"].astype(np.int64) // SECOND).astype(np.uint32)
        self.remembered.add(
            Table(unit=counted["unit"], time=starts).with_sparse(owner=counted["owner"]).by_unit()
        )


def as_people(rows: People, person: Index) -> People:
    """Say whose each row is, given the person of each id."""
    return People(*(each.replace(person=person.take(each["place"])) for each in rows))


def touched(held: People, graph: Graph, new: People, linked: Index, terms: CountingRules) -> People:
    """The held rows whose contribution may change, given new rows and the places of newly linked ids.

    An exposure touches its person in one experiment, and a conversion or a link touches them in all.
    """
    if not any(held):
        return held
    if graph.links and (graph.links["joined_before"] & ~graph.links["joins"]).any():
        # A device has passed from one account to another, whose ids are not among the new rows'.
        return held

    def person(rows: Table) -> Index:
        return graph.after.take(rows["place"])

    def bit(rows: Table) -> Column:
        return np.uint64(1) << (rows["owner"] & 63).astype(np.uint64)

    experiments = np.zeros(len(graph.ids), np.uint64)
    np.bitwise_or.at(experiments, person(new.exposures), bit(new.exposures))
    experiments[graph.after.take(linked)] = _ALL
    # A new conversion moves no exposure, so the only old ones that matter to it are those in a window.
    # That keeps the cost down for an id with a great many.
    until = np.where(experiments, NEVER, 0)
    experiments[person(new.conversions)] = _ALL
    exposures, remembered = (rows.where(experiments.take(person(rows)) & bit(rows) != 0) for rows in held[:2])
    np.maximum.at(until, person(exposures), exposures["time"] + terms.longest_window)
    conversions = held.conversions
    if "foreign" in conversions or "foreign" in new.conversions:
        # A new conversion may be an old one under another id.
        np.maximum.at(until, person(new.conversions), new.conversions["time"])
    return People(
        exposures, remembered, conversions.where(conversions["time"] <= until.take(person(conversions)))
    )


def last_used(graph: Graph, *rows: People) -> Column:
    """The time of each id's latest row, or 0."""
    latest = np.zeros(len(graph.ids), np.int64)
    for each, scale in zip(chain(*rows), cycle((1, SECOND, 1))):
        np.maximum.at(latest, each["place"], each["time"].astype(np.int64, copy=False) * scale)
    return latest


def _exposure_key(rows: Table) -> Column:
    return fingerprint(rows["unit"], rows["time"], rows["owner"])
