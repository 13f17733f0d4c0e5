"""The incremental join of exposures, conversions and links, for all of a shard's experiments at once."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from orts_worker.counting import runs
from orts_worker.counting.arrivals import (
    conversion_rows,
    copies_of,
    count_conversions,
    exposure_rows,
    unseen,
    useful,
)
from orts_worker.counting.attribution import Contribution, People, attribute, lumped
from orts_worker.counting.counters import Counter, Counters
from orts_worker.counting.coverage import Ranges
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.identity import as_links
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.reach import Reach
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import NO_ROWS, Column, Table, distinct, is_among
from orts_worker.counting.tallies import Tallies, as_changes, metrics_in, net
from orts_worker.counting.terms import CountingRules
from orts_worker.counting.units import Scope, Units, as_people
from orts_worker.messages.events import Events
from orts_worker.turns import give_way


class _State(Struct):
    # The `owner` of each goal's conversions. No number is used twice.
    goals: dict[str, int] = {}
    goals_declared: int = 0
    # Stamped on new conversions, and raised whenever an experiment begins to count them.
    generation: int = 0
    # The numbers of removed experiments: those whose rows are still being dropped, and those that are free.
    draining: list[int] = []
    free: list[int] = []
    # Whether `tidy` may have runs to split, and rows to age.
    crowded: bool = False
    ageing: bool = False


class Join:
    """Keeps every batch's tallies true to the events so far, in whatever order those come.

    New rows change the tallies by what the people whom they touch contribute now, less what those
    contributed before. So the work follows the new events, and a late event is no special case.
    """

    def __init__(self, stored: Stored, enrolments: dict[str, Enrolment]) -> None:
        self.enrolments = enrolments
        self.units = Units(stored)
        self.tallies = Tallies(within("tallies", stored))
        self.counters = Counters(stored.get("counters", b""))
        self._state = msgspec.msgpack.decode(stored["state"], type=_State) if stored else _State()
        self._postponed = {name: Table.load(data) for name, data in within("postponed", stored).items()}
        self._keys = {enrolment.number: key for key, enrolment in enrolments.items()}
        self._terms: CountingRules | None = None
        # The numbers of the experiments that `take_noticed` has yet to name.
        self.noticed: set[int] = set()
        # The imported experiments to which ingest may yet bring records that their export had.
        self.catching_up = {key for key, each in enrolments.items() if each.coverage.inherited is not None}

    @property
    def goals(self) -> dict[str, int]:
        return self._state.goals

    @property
    def generation(self) -> int:
        return self._state.generation

    @property
    def terms(self) -> CountingRules:
        if self._terms is None:
            self._terms = CountingRules(self.enrolments, self.goals, len(self.counters))
        return self._terms

    def parts(self) -> Parts:
        own: Parts = {"state": msgspec.msgpack.encode(self._state), "counters": self.counters.table.tobytes()}
        own = {name: part for name, part in own.items() if part} | under("postponed", self._postponed)
        return own | self.units.parts() | under("tallies", self.tallies.parts())

    def latest_exposure(self, enrolment: Enrolment) -> int:
        return int(self.counters[Counter.LATEST_EXPOSURE][enrolment.number])

    def scope_of(self, enrolment: Enrolment) -> Scope:
        """This experiment alone, with the links that hold for it."""
        return Scope(
            self.units.identity_of(enrolment.origin), np.arange(len(self.counters)) == enrolment.number
        )

    def enrol(self, key: str, enrolment: Enrolment) -> None:
        """Count for an experiment from now on, in place of any with its key. This gives it its number."""
        state = self._state
        state.generation += 1
        enrolment.number = state.free.pop() if state.free else len(self.counters)
        enrolment.generation = enrolment.shares_from = state.generation
        enrolment.importing_from = NEVER
        self.counters.start(enrolment.number)
        self._drain(key)
        self.enrolments[key], self._keys[enrolment.number] = enrolment, key
        self._drop_unused_origins()
        self.terms_changed(enrolment)

    def end_catch_up(self, key: str, read: Ranges) -> None:
        """Count for an imported experiment as for any other, now that the shard has read these records."""
        enrolment = self.enrolments[key]
        enrolment.coverage.end_catch_up(read)
        self.catching_up.remove(key)
        if enrolment.shares_from == NEVER:
            enrolment.shares_from = self._state.generation = self._state.generation + 1
            self.terms_changed(enrolment)

    def remove(self, key: str) -> None:
        self._drain(key)
        self._drop_unused_origins()
        if not self.enrolments:
            self.units, self.tallies, self.counters = Units({}), Tallies({}), Counters(b"")
            self._state = _State()

    def terms_changed(self, enrolment: Enrolment) -> None:
        """Call this after any change to an enrolment that moves no unit."""
        state = self._state
        for goal in enrolment.goals():
            if goal not in state.goals:
                state.goals[goal] = state.goals_declared
                state.goals_declared += 1
        self._terms, state.ageing = None, True
        self.tallies.uncache(enrolment.number)

    def time_passed(self, enrolment: Enrolment) -> None:
        """Call this after batches have closed or become final."""
        schedule = enrolment.schedule
        self._state.ageing = True
        self.tallies.uncache(enrolment.number, before=min(schedule.closed.values()))
        self.tallies.forget(enrolment.number, before=schedule.horizon)
        enrolment.forget_retired()
        enrolment.coverage.expire(schedule.horizon)
        if self.units.outlive_terms(enrolment, self.counters[Counter.FORGOTTEN_UNTIL]):
            self._terms = None
        elif self._terms:
            self._terms.follow(enrolment)

    def add(self, events: Events, *, shared: bool = True) -> None:
        """Count events. Conversions that are not `shared` count for the arms, but in nobody's totals."""
        if not self.enrolments:
            return
        before = self.counters.table.copy()
        exposures = exposure_rows(events, self.enrolments, self.terms, self.counters)
        conversions = conversion_rows(events, self.goals, self._state.generation if shared else 0)
        self.absorb(exposures, conversions if shared else self._timely(conversions), as_links(events.links))
        self.noticed.update((before != self.counters.table).any(axis=1).nonzero()[0].tolist())

    def postpone(self, enrolment: Enrolment, exposures: Table) -> None:
        """Hold exposures for an import's next step, since they must be counted after its own rows."""
        self._postponed[f"{enrolment.number}/{xxh3_64_hexdigest(exposures.dump())}"] = exposures

    def take_postponed(self, enrolment: Enrolment) -> dict[str, Table]:
        names = [name for name in self._postponed if name.startswith(f"{enrolment.number}/")]
        return {name: self._postponed.pop(name) for name in names}

    def take_noticed(self) -> list[str]:
        """The experiments whose counts or counters have changed since the last call."""
        noticed, self.noticed = self.noticed, set()
        return sorted(self._keys[number] for number in noticed if number in self._keys)

    def absorb(self, exposures: Table, conversions: Table, links: Table) -> None:
        """Keep new rows, and change the tallies by what they change.

        An exposure that is marked `reread` is added to the totals if it counts, since then it must be new.
        """
        give_way()
        own, *others = self.units.scopes(self.terms)
        # Every experiment's exposures bear on which of the shard's own ids to trust.
        reach = self._reach(self.units.scope_of_origin("", self.terms), exposures, conversions, links)
        if "copy" not in conversions:
            conversions = unseen(reach.new.conversions, reach.held.conversions)
            reach = reach._replace(new=reach.new._replace(conversions=conversions))
        # The others go first, since they must not yet find these links among the shard's own.
        for scope in others:
            self._count(self._reach(scope, scope.own(exposures), reach.new.conversions, links), NO_ROWS)
        self._count(reach.within(own) if others else reach, reach.news)
        if conversions := reach.new.conversions:
            self.units.conversions.add(self._timely(conversions).without("place"))

    def distrust_imported(self, origin: str, ids: Column) -> None:
        """Distrust an export's sorted ids for the experiments of its origin, or with none for all."""
        scope = self.units.scope_of_origin(origin, self.terms)
        if len(ids := ids[~is_among(ids, scope.identity.distrusted)]):
            self._distrust(ids, scope)

    def link_imported(self, origin: str, links: Table) -> None:
        """Take an export's links for the experiments of its origin, or with none for all."""
        scope = self.units.scope_of_origin(origin, self.terms)
        links = scope.identity.revived(links)
        if origin:
            reach = self._reach(scope, NO_ROWS, NO_ROWS, links)
            self._count(reach, reach.news)
        else:
            self.absorb(NO_ROWS, NO_ROWS, links)

    @contextmanager
    def recounting(self, enrolment: Enrolment, units: Column) -> Iterator[None]:
        """Wrap a change of terms that may alter what these sorted units contribute."""
        scope = self.scope_of(enrolment)
        before = self.contributions(units, -1, scope)
        yield
        self.terms_changed(enrolment)
        self.change(net([before, self.contributions(units, 1, scope)]))

    def exposed(self, enrolment: Enrolment, since: int = 0) -> Column:
        """The units whose exposures are held, sorted."""
        found = [rows["unit"] for rows in self.units.exposures.scan(enrolment.number, since)]
        return distinct(np.concatenate([NO_ROWS["unit"], *found]))

    def contributions(self, units: Column, sign: int, scope: Scope) -> Table:
        """What the rows of these sorted units add to the tallies, as changes. The counters take it."""
        if not len(units):
            # Building the terms takes as long as there are experiments, and all may be closing in turn.
            return NO_ROWS
        terms, changes = self.terms, NO_ROWS
        for start in range(0, len(units), runs.LARGEST_RUN):
            own = units[start : start + runs.LARGEST_RUN]
            graph = scope.identity.graph(own)
            rows = self.units.gather(graph.ids, scope, self.counters[Counter.FORGOTTEN_UNTIL])
            whole = attribute(as_people(rows, graph.after), terms)
            part = Contribution(*(each.where(is_among(each["unit"], own)) for each in whole))
            changes = net([changes, self._counted(part, sign)])
        return changes

    def change(self, changes: Table) -> None:
        """Apply changes to the batches that are not final, and mark those that had closed as amended."""
        if not changes:
            return
        terms = self.terms
        changes = changes.where(changes["time"] >= terms.horizon.take(changes["owner"]))
        self.tallies.add(changes)
        self.noticed.update(distinct(changes["owner"]).tolist())
        closed = changes.where(changes["time"] < terms.latest_closed.take(changes["owner"]))
        for number, metric, batch in metrics_in(closed):
            self.enrolments[self._keys[number]].note_change(metric, batch)

    def tidy(self, rows: int, *, may_age: bool) -> None:
        """Split crowded runs and age rows, until about so many have been rewritten. No count changes."""
        state = self._state
        while rows > 0 and (state.crowded or (state.ageing and may_age)):
            if state.crowded:
                moved = self.units.compact() or self.tallies.compact()
                state.crowded = moved > 0
            else:
                moved = self._age()
                state.crowded = state.ageing = moved > 0
            rows -= moved

    def _reach(self, scope: Scope, exposures: Table, conversions: Table, links: Table) -> Reach:
        """Find the people whom new rows touch, once any id that would join too many is distrusted."""
        rows, forgotten = People(exposures, NO_ROWS, conversions), self.counters[Counter.FORGOTTEN_UNTIL]
        while True:
            reach = Reach.of(self.units, scope, rows, links, forgotten)
            if not len(suspects := reach.suspects(self.terms)):
                return reach
            self._distrust(suspects, scope)

    def _count(self, reach: Reach, links_to_keep: Table) -> None:
        """Change one scope's tallies, and keep its new exposures."""
        reach = reach.age_relinked(self.units, self.terms, self.counters[Counter.FORGOTTEN_UNTIL])
        terms, held, graph, conversions = self.terms, reach.held, reach.graph, reach.new.conversions
        exposures, copies = useful(reach.new.exposures, held, terms, self.counters), NO_ROWS
        if "copy" not in conversions:
            copies = copies_of(conversions, held.conversions)
            count_conversions(conversions, copies, terms, self.counters, reach.scope.members)
        if not (exposures or conversions or reach.news):
            return
        reach = reach._replace(new=People(exposures, NO_ROWS, conversions))
        before, after = reach.before_and_after(copies, terms)
        with self.counters.keeping_late():
            self.change(net([self._counted(before, -1), self._counted(after, 1)]))
        if "reread" in after.counted:
            owners = after.counted["owner"][after.counted["reread"] != 0]
            self.counters.table[:, Counter.EXPOSURES] += np.bincount(owners, minlength=len(self.counters))
        self.units.exposures.add(exposures.without("place", "reread"))
        if graph.links:
            reach.scope.identity.add(links_to_keep, graph, reach.last_used())
        self._state.crowded = True

    def _distrust(self, ids: Column, scope: Scope) -> None:
        """Stop following the links of these sorted ids, and part the people that they had joined."""
        units, devices = self.units, self.units.devices_of(ids)
        scopes = [scope] if scope.identity.is_layer else units.scopes(self.terms)
        affected = [(each.identity.affected_by_distrust(ids, devices), each) for each in scopes]
        for own, each in affected:
            units.age_now(own, each, self.terms, self.counters[Counter.FORGOTTEN_UNTIL])
        with self.counters.keeping_late():
            before = [self.contributions(own, -1, each) for own, each in affected]
            units.distrust(ids, scope)
            self.change(net(before + [self.contributions(own, 1, each) for own, each in affected]))

    def _drop_unused_origins(self) -> None:
        for origin in list(self.units.imported):
            if all(each.origin != origin for each in self.enrolments.values()):
                del self.units.imported[origin]

    def _age(self) -> int:
        state, terms = self._state, self.terms
        floors = terms.goal_floors(state.goals_declared)
        forgotten = self.counters[Counter.FORGOTTEN_UNTIL]
        if moved := self.units.expire(terms, floors, forgotten) or self.tallies.expire(terms.horizon):
            return moved
        state.free, state.draining = state.free + state.draining, []
        state.goals = {goal: number for goal, number in state.goals.items() if terms.needs(number)}
        return 0

    def _drain(self, key: str) -> None:
        if enrolment := self.enrolments.pop(key, None):
            del self._keys[enrolment.number]
            self.catching_up.discard(key)
            self.take_postponed(enrolment)
            self._state.draining.append(enrolment.number)
            self._terms, self._state.ageing = None, True
            self.tallies.uncache(enrolment.number)
            self.tallies.forget(enrolment.number, before=NEVER)

    def _counted(self, contribution: Contribution, sign: int) -> Table:
        contribution = contribution._replace(counted=lumped(contribution.counted, self.terms))
        self.counters.tally(contribution, sign, self.terms)
        return as_changes(contribution, sign)

    def _timely(self, conversions: Table) -> Table:
        """Those that can change a batch. An import keeps all, since their exposures may be yet to come."""
        if self.catching_up and self.terms.importing_from.min() < NEVER:
            return conversions
        floors = self.terms.goal_floors(self._state.goals_declared)
        return conversions.where(conversions["time"] >= floors.take(conversions["owner"]))
