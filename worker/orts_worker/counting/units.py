"""The rows that a shard keeps about its units, and how they age."""

from typing import NamedTuple

import numpy as np

from orts_worker.counting.attribution import People, as_remembered, first_exposures, is_overdue
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.identity import Identity
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.runs import Runs
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import NO_ROWS, Column, Index, Mask, Table, distinct, fingerprint, is_among
from orts_worker.counting.terms import CountingRules
from orts_worker.messages.times import DAY, SECOND

# The longest that a row stays after it has expired.
_OVERDUE = DAY
_REMEMBERED_OVERDUE_SECONDS = 12 * DAY // SECOND


class Scope(NamedTuple):
    """Some of a shard's experiments, as a mask by number, and the links that hold for them."""

    identity: Identity
    members: Mask

    def own(self, rows: Table) -> Table:
        """Those of its experiments, of rows whose `owner` is an experiment."""
        return rows.where(self.members.take(rows["owner"]))


class Units:
    """Exposures, remembered units, conversions and links, each in one store for all the experiments.

    An exposure is held whole until its batch is final. If it counted, its unit is then only remembered. The
    `unit` of a signed-in event is the account, and it keeps its `device` in case the account is distrusted.
    """

    def __init__(self, stored: Stored) -> None:
        # With a `time`, an `owner`, an `arm` and a `cell`. A `foreign` one came from other topics.
        self.exposures = Runs(within("exposures", stored))
        self.remembered = Runs(within("remembered", stored))
        # With a `time`, an `owner`, a `value`, an `id`, a `generation`, and the `target` that it names.
        # A `copy` is one that a backfill or an import has put in its target's totals alone.
        # One whose `id` may be from other topics has the generation of its import as `foreign`.
        self.conversions = Runs(within("conversions", stored))
        self.identity = Identity(within("identity", stored))
        # What imports have brought from other topics, by origin. The same ids may mean other people there.
        imported = within("imported", stored)
        self.imported = {
            origin: Identity(within(origin, imported), self.identity)
            for origin in {name.partition("/")[0] for name in imported}
        }

    @property
    def identities(self) -> list[Identity]:
        return [self.identity, *(self.imported[origin] for origin in sorted(self.imported))]

    def parts(self) -> Parts:
        parts = under("exposures", self.exposures.parts()) | under("remembered", self.remembered.parts())
        parts |= under("conversions", self.conversions.parts()) | under("identity", self.identity.parts())
        for origin, identity in self.imported.items():
            parts |= under(f"imported/{origin}", identity.parts())
        return parts

    def identity_of(self, origin: str) -> Identity:
        """The shard's own, or for the experiments from an origin that with their links laid over it."""
        if origin and origin not in self.imported:
            self.imported[origin] = Identity({}, self.identity)
        return self.imported[origin] if origin else self.identity

    def scope_of_origin(self, origin: str, terms: CountingRules) -> Scope:
        """An origin's experiments with their links, or with no origin all of them with the shard's own."""
        return Scope(self.identity_of(origin), terms.origins.get(origin, terms.live))

    def scopes(self, terms: CountingRules) -> list[Scope]:
        """The shard's own, and then one for each origin."""
        own, others = terms.live, []
        for origin, members in sorted(terms.origins.items()):
            others.append(Scope(self.identity_of(origin), members))
            own = own & ~members
        return [Scope(self.identity, own), *others]

    def gather(self, ids: Column, scope: Scope, forgotten: Column, *, conversions: bool = True) -> People:
        """The rows of these sorted ids in a scope's experiments, each with its id's `place`."""
        exposures, remembered = self.exposures.lookup(ids), self.remembered.lookup(ids)
        known = remembered["time"] >= forgotten.take(remembered["owner"]) // SECOND
        return People(
            scope.own(exposures),
            remembered.where(scope.members.take(remembered["owner"]) & known),
            self.conversions_of(ids, scope.identity) if conversions else NO_ROWS,
        )

    def conversions_of(self, ids: Column, identity: Identity) -> Table:
        """Those of these sorted ids. All scopes share them, so they are filed by the shard's own trust."""
        if not identity.is_layer or not len(accounts := identity.own_distrusted):
            return self.conversions.lookup(ids)
        rows = identity.keyed(self.conversions.lookup(distinct(np.concatenate([ids, accounts]))))
        rows = rows.where(is_among(rows["unit"], ids))
        return rows.replace(place=ids.searchsorted(rows["unit"]))

    def devices_of(self, accounts: Column) -> Column:
        rows = (runs.lookup(accounts) for runs in (self.exposures, self.remembered, self.conversions))
        devices: Column = np.concatenate([each["device"].astype(np.uint64) for each in rows])
        return devices.compress(devices != 0)

    def distrust(self, ids: Column, scope: Scope) -> None:
        """Give these accounts' rows back to their devices. The shard's own distrust holds in every scope."""
        identity = scope.identity
        identity.own_distrusted = distinct(np.concatenate([identity.own_distrusted, ids]))
        everywhere = not identity.is_layer

        def signed_in(rows: Table) -> Mask:
            chosen: Mask = rows["device"] != 0
            return chosen if everywhere else chosen & scope.members.take(rows["owner"])

        shared = [self.conversions] if everywhere else []
        for runs in [self.exposures, self.remembered, *shared]:
            runs.add(identity.keyed(runs.remove(ids, signed_in)))

    def compact(self) -> int:
        stores: list[Runs | Identity] = [self.exposures, self.conversions, *self.identities, self.remembered]
        return next(filter(None, (store.compact() for store in stores)), 0)

    def age_all(self, owner: int, terms: CountingRules, forgotten: Column) -> None:
        """Age all of an experiment's overdue exposures."""
        floors = np.zeros_like(terms.horizon)
        floors[owner] = terms.horizon[owner]
        while self.exposures.expire(floors, 0, lambda rows: self.remember(rows, terms, forgotten)):
            pass

    def expire(self, terms: CountingRules, goal_floors: Column, forgotten: Column) -> int:
        """Take one step in ageing the rows, and return how many it rewrote. `forgotten` is moved on."""
        if moved := self.exposures.expire(
            terms.horizon, _OVERDUE, lambda r: self.remember(r, terms, forgotten)
        ):
            return moved
        # A repeat that has yet to age would pass for a first exposure if the real one were forgotten.
        earliest = self.exposures.earliest(terms.horizon)
        np.maximum(forgotten, terms.forgotten_by(np.arange(len(earliest)), earliest), out=forgotten)
        floor = int(forgotten[terms.live].min()) if terms.live.any() else 0
        return (
            self.conversions.expire(goal_floors, _OVERDUE)
            or self.remembered.expire(forgotten // SECOND, _REMEMBERED_OVERDUE_SECONDS)
            or next(filter(None, (identity.expire(floor) for identity in self.identities)), 0)
        )

    def outlive_terms(self, enrolment: Enrolment, forgotten: Column) -> bool:
        """Drop the eras and the earlier `remember` that no held row needs, and say whether any went."""
        schedule, earlier, number = enrolment.schedule, enrolment.earlier_remembers, enrolment.number
        # A row looks back by `remember` for its unit's batch, and that batch may be as long again.
        memory = 2 * max([enrolment.remember, *(remember for remember, _ in earlier)])
        # Finding the earliest row visits every run, so first see if anything could go.
        ends = [era.start + memory for era in schedule.eras[1:2]] + [until for _, until in earlier[:1]]
        if schedule.horizon < min(ends, default=NEVER) or enrolment.importing_from < NEVER:
            return False
        earliest = int(self.exposures.earliest(np.full(len(forgotten), schedule.horizon))[number])
        outlived = schedule.forget_before(earliest - memory)
        if earlier and earlier[0][1] <= earliest:
            remember, until = earlier.pop(0)
            # A longer one must not bring back those whom this one has forgotten.
            forgotten[number] = max(forgotten[number], until - remember + SECOND)
            return True
        return outlived

    def remember(self, overdue: Table, terms: CountingRules, forgotten: Column) -> Table:
        """Remember the units of those of these exposures that counted, and return the new rows.

        The exposures then pass for repeats, so they may stay until they age.
        """
        added = []
        for scope in self.scopes(terms):
            if own := scope.own(overdue):
                graph = scope.identity.graph(distinct(own["unit"]))
                people = as_people(self.gather(graph.ids, scope, forgotten, conversions=False), graph.after)
                counted = first_exposures(people.exposures, people.remembered, terms)
                counted = counted.where(is_among(_exposure_key(counted), np.sort(_exposure_key(own))))
                added.append(as_remembered(counted))
        self.remembered.add(rows := Table.concatenate(added).by_unit())
        return rows

    def age_now(self, ids: Column, scope: Scope, terms: CountingRules, forgotten: Column) -> None:
        """Age the overdue exposures of these sorted ids, whose people are about to be parted."""
        rows = scope.own(self.exposures.lookup(ids))
        self.remember(rows.where(is_overdue(rows, terms)), terms, forgotten)
        self.drop_overdue(ids, scope, terms)

    def drop_overdue(self, ids: Column, scope: Scope, terms: CountingRules) -> None:
        """Rewrite runs without them. Once its person is parted, a repeat would pass for a first exposure."""
        self.exposures.remove(ids, lambda rows: is_overdue(rows, terms) & scope.members.take(rows["owner"]))


def as_people(rows: People, person: Index) -> People:
    """Say whose each row is, given the person of each id."""
    return People(*(each.replace(person=person.take(each["place"])) for each in rows))


def _exposure_key(rows: Table) -> Column:
    return fingerprint(rows["unit"], rows["time"], rows["owner"])
