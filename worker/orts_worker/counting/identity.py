"""Which ids belong to one person, such as a visitor's before and after logging in.

A link with no direction joins its two ids. A login joins a device to an account only if it is the device's
earliest, so accounts that share a device stay apart. A person is all the ids that are joined, by any path.
"""

from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

import numpy as np

from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.runs import Runs
from orts_worker.counting.table import (
    NO_ROWS,
    Column,
    Index,
    Mask,
    Table,
    distinct,
    fingerprint,
    first_of_each,
    hash_order,
    is_among,
    matching,
    places_among,
)
from orts_worker.messages.events import Rows
from orts_worker.messages.times import DAY, SECOND

# What `other` is to `unit`.
_ALIAS, _ACCOUNT, _DEVICE = range(3)
_REVERSED = np.array([_ALIAS, _DEVICE, _ACCOUNT], np.uint8)

# A link in use is dated anew when it is this many days older than its use.
_RENEWAL_DAYS = 7
_OVERDUE_DAYS = 12

# A person with more ids than this is looked at closely: see `suspects.py`.
MOST_EXPOSED_IDS = 50
_SAMPLED_LINKS = 2_000


class Graph(NamedTuple):
    """Sorted ids, and a number for the person that each belongs to, without the new links and with them."""

    ids: Column
    before: Index
    after: Index
    # Every link of those ids, with its unit's `place` among them, whether it `joins` its ends, and
    # whether it had `joined_before` the new links came.
    links: Table


class Identity:
    """A shard's links, and the ids that it distrusts because no person could have their links.

    Rows have a `unit`, an `other`, its `kind`, the second `since` which the link is known, and as `time` the
    last day on which it was seen or needed. Each is kept in both directions.

    With a `base` it is a layer: all of the base holds in it, and nothing of it holds in the base.
    """

    def __init__(self, stored: Stored, base: "Identity | None" = None) -> None:
        self._runs = Runs(within("links", stored))
        self._base = base
        # The day before which links have expired. A layer goes by its base's, and leaves this at 0.
        self._own_floor = int(stored.get("floor", 0))
        self.own_distrusted: Column = np.frombuffer(stored.get("distrusted", b""), "<u8").copy()
        # The `sample_of` the links with which a layer began, if nothing else names its site.
        self.sample: Column = np.frombuffer(stored.get("sample", b""), "<u8").copy()

    @property
    def distrusted(self) -> Column:
        own = self.own_distrusted
        return distinct(np.concatenate([self._base.distrusted, own])) if self._base else own

    @property
    def is_layer(self) -> bool:
        return self._base is not None

    @property
    def _floor(self) -> int:
        return (self._base or self)._own_floor

    @property
    def _stores(self) -> list[Runs]:
        return [each._runs for each in (self._base, self) if each and each._runs]

    def parts(self) -> Parts:
        floor = b"" if self._base else b"%d" % self._floor
        own: Parts = {
            "floor": floor,
            "distrusted": self.own_distrusted.tobytes(),
            "sample": self.sample.tobytes(),
        }
        return {name: part for name, part in own.items() if part} | under("links", self._runs.parts())

    def export(self) -> list[Table]:
        """Every link that holds, in one direction, as `news` takes them."""
        return [
            rows.where(_is_forward(rows)) for runs in self._stores for rows in runs.scan(since=self._floor)
        ]

    def revived(self, links: Table) -> Table:
        """Another shard's links, dated so that they hold here too."""
        return links.replace(time=np.maximum(links["time"], np.uint16(self._floor)))

    def keyed(self, events: Table) -> Table:
        """Give the events of a distrusted account back to their devices, and sort by unit."""
        if "device" in events and len(distrusted := self.distrusted):
            back = (events["device"] != 0) & is_among(events["unit"], distrusted)
            events = events.replace(unit=np.where(back, events["device"], events["unit"]))
            events = events.with_sparse(device=events["device"] * ~back)
        return events.by_unit()

    def news(self, links: Table) -> Table:
        """Of links from `as_links`, those that say something new, in both directions."""
        links = each_link_once(self._trusted(links))
        if links and (known := self._lookup(distinct(links["unit"]))):
            known = each_link_once(known)
            new, old = matching(_key(links), _key(known))
            since, day = links["since"].copy(), links["time"].copy()
            stale = np.zeros(len(links), np.bool_)
            earlier = (since[new] < known["since"][old]) & (links["kind"][new] == _ACCOUNT)
            stale[new] = ~earlier & (day[new] <= known["time"][old] + _RENEWAL_DAYS)
            since[new] = np.minimum(since[new], known["since"][old])
            day[new] = np.maximum(day[new], known["time"][old])
            links = links.replace(since=since, time=day).where(~stale)
        return _both_ways(links)

    def graph(self, seeds: Column, news: Table = NO_ROWS) -> Graph:
        """The whole of each person that has one of these sorted ids, among which are the ends of the news."""
        ids, frontier, found = seeds, seeds, list[Table]()
        while len(frontier):
            known = self._lookup(frontier)
            known = known.replace(old=np.ones(len(known), np.bool_))
            links = Table.concatenate([known] if found else [known, news])
            if not links:
                break
            links = links.replace(joined_before=_joins(links, links["old"] > 0), joins=_joins(links, None))
            found.append(links)
            reached = distinct(
                links["other"][links["joined_before"] | links["joins"] | (links["kind"] == _DEVICE)]
            )
            frontier = reached[~is_among(reached, ids)]
            ids = np.sort(np.concatenate([ids, frontier]))
        alone = np.arange(len(ids))
        if not found:
            return Graph(ids, alone, alone, NO_ROWS)
        links = Table.concatenate(found)
        links = links.replace(place=ids.searchsorted(links["unit"]))
        (joining,) = (links["joins"] | links["joined_before"]).nonzero()
        left, right = links["place"].take(joining), places_among(links["other"].take(joining), ids)

        def people(column: str) -> Index:
            used = links[column].take(joining)
            return _components(len(ids), left.compress(used), right.compress(used))

        after = people("joins")
        before = people("joined_before") if news else after
        return Graph(ids, before, after, links)

    def add(self, news: Table, graph: Graph, last_used: Column) -> None:
        """Keep the news, and renew the links of people whose ids were last used at these times, or at 0."""
        needed = np.zeros(len(graph.ids), np.int64)
        np.maximum.at(needed, graph.after, last_used // DAY)
        needed, links = needed.take(graph.after), graph.links
        aged = (links["time"] + _RENEWAL_DAYS < needed.take(links["place"])).any()
        renewed = _renewed(graph, needed, last_used) if aged else NO_ROWS
        self._runs.add(Table.concatenate([news, renewed]).by_unit())

    def affected_by_distrust(self, ids: Column, devices: Column) -> Column:
        """The whole of each person whom it may change to distrust these sorted ids, which have `devices`."""
        # Without them, a device may pass to another account.
        after = copy(self)
        after.own_distrusted = distinct(np.concatenate([self.own_distrusted, ids]))
        parted = after.graph(self.graph(ids).ids).ids
        return after.graph(distinct(np.concatenate([parted, devices]))).ids

    def expire(self, floor: int) -> int:
        """Take a step towards dropping the links that nobody enrolled since `floor` has used."""
        if not self._base:
            self._own_floor = max(self._own_floor, floor // DAY - _RENEWAL_DAYS)
        return self._runs.expire(np.array([self._floor]), _OVERDUE_DAYS)

    def compact(self) -> int:
        return self._runs.compact()

    def _lookup(self, ids: Column) -> Table:
        if not (stores := self._stores):
            return NO_ROWS
        ids = ids[~is_among(ids, self.distrusted)]
        return self._trusted(Table.concatenate([runs.lookup(ids).without("place") for runs in stores]))

    def _trusted(self, links: Table) -> Table:
        ids = self.distrusted
        distrusted = is_among(links["unit"], ids) | is_among(links["other"], ids)
        return links.where(~distrusted & (links["time"] >= self._floor))


def as_links(events: Rows) -> Table:
    """From decoded events."""
    unit, other, login = events["unit"], events["other"], events["login"]
    swapped = ~login & (unit > other)
    return Table(
        unit=np.where(swapped, other, unit),
        other=np.where(swapped, unit, other),
        kind=login.astype(np.uint8),
        since=(events["time"] // SECOND).astype(np.uint32),
        time=(events["time"] // DAY).astype(np.uint16),
    ).where(unit != other)


def sample_of(links: Iterable[Table]) -> Column:
    """The lowest hashes of some links with their times. Sets of links that overlap give samples that do."""
    lowest = NO_ROWS["unit"]
    for rows in links:
        lowest = distinct(np.concatenate([lowest, fingerprint(_key(rows), rows["since"])]))[:_SAMPLED_LINKS]
    return lowest.copy()


def _key(links: Table) -> Column:
    return fingerprint(links["unit"] + links["kind"], links["other"])


def _is_forward(links: Table) -> Mask:
    forward: Mask = np.where(
        links["kind"] == _ALIAS, links["unit"] < links["other"], links["kind"] == _ACCOUNT
    )
    return forward


def _both_ways(links: Table) -> Table:
    back = links.replace(unit=links["other"], other=links["unit"], kind=_REVERSED.take(links["kind"]))
    return Table.concatenate([links, back])


def each_link_once(links: Table) -> Table:
    """One row for each link, with its earliest `since` and its latest day, in the order of their keys."""
    if not links:
        return links
    key = _key(links)
    order = hash_order(key)
    (starts,) = first_of_each(key.take(order)).nonzero()
    if len(starts) == len(links):
        return links.take(order)
    return links.take(order.take(starts)).replace(
        since=np.minimum.reduceat(links["since"].take(order), starts),
        time=np.maximum.reduceat(links["time"].take(order), starts),
    )


def _joins(links: Table, among: Mask | None) -> Mask:
    """Which links join their ends, of all that some ids have. A login is judged from the device's side."""
    alias, login = links["kind"] == _ALIAS, links["kind"] == _ACCOUNT
    joins: Mask = alias if among is None else alias & among
    (logins,) = (login if among is None else login & among).nonzero()
    joins[logins] = True
    devices = links["unit"].take(logins)
    ordered = np.sort(devices)
    if len(rivals := logins[is_among(devices, ordered[~first_of_each(ordered)])]):
        rivals = rivals.take(np.lexsort([links[name].take(rivals) for name in ("other", "since", "unit")]))
        joins[rivals] = first_of_each(links["unit"].take(rivals))
    return joins


def _components(size: int, left: Index, right: Index) -> Index:
    """For each place, the lowest that these pairs of places connect it to."""
    person = np.arange(size)
    while (apart := left != right).any():
        left, right = left[apart], right[apart]
        np.minimum.at(person, np.maximum(left, right), np.minimum(left, right))
        while ((above := person.take(person)) != person).any():
            person = above
        left, right = person.take(left), person.take(right)
    return person


def _renewed(graph: Graph, needed: Column, last_used: Column) -> Table:
    """The links that are older than their person's use. A busy account lets go of ids that it never used."""
    links = each_link_once(graph.links)
    degree = np.bincount(links["place"], minlength=len(graph.ids))
    joining = is_among(_key(links), np.sort(_key(graph.links)[graph.links["joins"]]))
    day = needed.take(links["place"])
    links = links.replace(day=day).where(joining & _is_forward(links) & (links["time"] + _RENEWAL_DAYS < day))
    ends = links["place"], places_among(links["other"], graph.ids)
    unused = (degree == 1) & (last_used == 0)
    idle = [unused[leaf] & (degree[hub] > MOST_EXPOSED_IDS) for leaf, hub in (ends, ends[::-1])]
    columns = {name: links[name] for name in ("unit", "other", "kind", "since")}
    return _both_ways(Table(**columns, time=links["day"].astype(np.uint16)).where(~(idle[0] | idle[1])))
