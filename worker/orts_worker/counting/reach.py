"""The people whom new rows touch: finding them, and what they contribute before and after."""

from itertools import chain, cycle
from typing import NamedTuple

import numpy as np

from orts_worker.counting.attribution import Contribution, People, attribute, is_overdue
from orts_worker.counting.identity import Graph
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.suspects import implausible
from orts_worker.counting.table import NO_ROWS, Column, Index, Table, places_in_union
from orts_worker.counting.terms import CountingRules
from orts_worker.counting.units import Scope, Units, as_people
from orts_worker.messages.times import SECOND

_ALL = ~np.uint64(0)


class Reach(NamedTuple):
    """New rows, and the held rows of their people in one scope. Each has its unit's `place` in the graph."""

    scope: Scope
    new: People
    # The links that say something new, and the places of their ends.
    news: Table
    linked: Index
    graph: Graph
    held: People

    @classmethod
    def of(cls, units: Units, scope: Scope, rows: People, links: Table, forgotten: Column) -> "Reach":
        identity = scope.identity
        exposures, conversions = identity.keyed(rows.exposures), identity.keyed(rows.conversions)
        news = identity.news(links).by_unit()
        seeds, places = places_in_union([each["unit"] for each in (exposures, conversions, news)])
        graph = identity.graph(seeds, news)
        if len(graph.ids) > len(seeds):
            places = list(map(graph.ids.searchsorted(seeds).take, places))
        new = People(exposures.replace(place=places[0]), NO_ROWS, conversions.replace(place=places[1]))
        return cls(scope, new, news, places[2], graph, units.gather(graph.ids, scope, forgotten))

    def suspects(self, terms: CountingRules) -> Column:
        """The ids that would join more than a person can have. Only a layer goes by `foreign` exposures."""
        exposed = Table.concatenate([self.held.exposures, self.new.exposures] if self.graph.links else [])
        if "foreign" in exposed and not self.scope.identity.is_layer:
            exposed = exposed.where(exposed["foreign"] == 0)
        return implausible(self.graph, exposed.where(~is_overdue(exposed, terms)))

    def within(self, scope: Scope) -> "Reach":
        """The same for fewer experiments."""
        new, held = (
            People(scope.own(rows.exposures), scope.own(rows.remembered), rows.conversions)
            for rows in (self.new, self.held)
        )
        return self._replace(scope=scope, new=new, held=held)

    def age_relinked(self, units: Units, terms: CountingRules, forgotten: Column) -> "Reach":
        """Have `units` remember who counted in final batches, of the people whom the news joins or parts.

        Those batches stay as they are, so the new links must not choose their units again.
        """
        graph, held = self.graph, self.held
        if not self.news or not (overdue := is_overdue(held.exposures, terms)).any():
            return self
        # A person's number is their lowest place.
        before, after = graph.before, graph.after
        moved, changed = before != after, np.zeros(len(graph.ids), np.bool_)
        changed[before[moved]] = changed[after[moved]] = True
        if not (overdue := overdue & changed.take(before.take(held.exposures["place"]))).any():
            return self
        added = units.remember(held.exposures.where(overdue), terms, forgotten)
        added = added.replace(place=graph.ids.searchsorted(added["unit"]))
        if len(parted := before[after != after.take(before)]):
            units.drop_overdue(graph.ids[np.isin(before, parted)], self.scope, terms)
        remembered = Table.concatenate([held.remembered, added])
        return self._replace(held=People(held.exposures.where(~overdue), remembered, held.conversions))

    def before_and_after(self, copies: Table, terms: CountingRules) -> tuple[Contribution, Contribution]:
        """What the people contribute without the new rows and with them. `copies` are held ones of those."""
        old, new = self._touched(terms), self.new
        old = old._replace(conversions=Table.concatenate([old.conversions, copies]))
        arriving = new.conversions.replace(arriving=np.ones(len(new.conversions), np.bool_))
        whole = People(
            Table.concatenate([old.exposures, new.exposures]),
            old.remembered,
            Table.concatenate([old.conversions, arriving]),
        )
        before = attribute(as_people(old, self.graph.before), terms)
        return before, attribute(as_people(whole, self.graph.after), terms)

    def last_used(self) -> Column:
        """The time of each id's latest row, or 0."""
        latest = np.zeros(len(self.graph.ids), np.int64)
        for each, scale in zip(chain(self.held, self.new), cycle((1, SECOND, 1))):
            np.maximum.at(latest, each["place"], each["time"].astype(np.int64, copy=False) * scale)
        return latest

    def _touched(self, terms: CountingRules) -> People:
        """The held rows whose contribution may change.

        An exposure touches its person in one experiment, and a conversion or a link touches them in all.
        """
        held, graph, new, linked = self.held, self.graph, self.new, self.linked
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
        exposures, remembered = (
            rows.where(experiments.take(person(rows)) & bit(rows) != 0) for rows in held[:2]
        )
        np.maximum.at(until, person(exposures), exposures["time"] + terms.longest_window)
        conversions = held.conversions
        if "foreign" in conversions or "foreign" in new.conversions:
            # A new conversion may be an old one under another id.
            np.maximum.at(until, person(new.conversions), new.conversions["time"])
        return People(
            exposures, remembered, conversions.where(conversions["time"] <= until.take(person(conversions)))
        )
