"""The rules of counting, written once: what a set of people contributes to their experiments' batches.

Every function here takes rows that have a `person`, and needs all the rows of each person that it is given.

No rule looks back further than a window, or than `remember` for a unit that counted. That much is held for
any event within `lateness`, so the totals do not depend on which batches are final when it comes.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from orts_worker.counting.cells import MOST_CELLS
from orts_worker.counting.sameness import conversion_keys, with_local_ids
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER
from orts_worker.counting.table import (
    NO_ROWS,
    Column,
    Index,
    Mask,
    Table,
    fingerprint,
    first_of_each,
    grouping_order,
    matching,
    shared_places,
)
from orts_worker.counting.terms import CountingRules
from orts_worker.messages.times import SECOND

_METRIC_BITS = 16
_FEWEST_TO_LUMP = 2_000


class Fate(IntEnum):
    """What became of a conversion by someone who was exposed. Of several exposures, the best case stands."""

    COUNTED = 0
    LATE = 1
    AFTER_WINDOW = 2
    BEFORE_EXPOSURE = 3


class People(NamedTuple):
    """All that is known of some people. The `owner` of an exposure or a remembered row is its experiment."""

    exposures: Table
    # Units that counted in a batch which is now final. Their `time` is its start, in seconds.
    remembered: Table
    # Their `owner` is the goal.
    conversions: Table


class Contribution(NamedTuple):
    """What some people add to their batches: the units, their rewards, and their conversions' fates."""

    # The exposures that count, each with its `era`, its batch's `start`, and whether it was in `two_arms`.
    counted: Table
    # Those of them that converted, once for each `metric`, with the reward's `value`.
    rewards: Table
    # For each conversion of an experiment's own goal: that `owner`, and its `fate`.
    fates: Table


def attribute(people: People, terms: CountingRules) -> Contribution:
    counted = first_exposures(people.exposures, people.remembered, terms)
    if not people.conversions or not (counted or people.remembered):
        return Contribution(counted, NO_ROWS, NO_ROWS)
    conversions = people.conversions.take(grouping_order(people.conversions["person"]))
    conversions = with_local_ids(conversions, conversions)
    converts = np.zeros(conversions["person"][-1] + 2, np.bool_)
    converts[conversions["person"]] = True
    held, past = (
        rows.where(converts.take(rows["person"], mode="clip")) for rows in (counted, people.remembered)
    )
    if (overdue := is_overdue(held, terms)).any():
        # No fate may depend on whether a row has aged yet.
        early, held = held.where(overdue), held.where(~overdue)
        past = Table.concatenate([past, as_remembered(early).replace(person=early["person"])])
    enrolled = Table.concatenate([held, _as_exposures(past, terms)])
    if not enrolled:
        return Contribution(counted, NO_ROWS, NO_ROWS)
    row, conversion = matching(enrolled["person"], conversions["person"])
    if "target" in conversions:
        target = conversions["target"].take(conversion)
        meant = (target == 0) | (target == terms.target.take(enrolled["owner"].take(row)))
        row, conversion = row[meant], conversion[meant]
    pair, measure = terms.measures_of(enrolled["era"].take(row), conversions["owner"].take(conversion))
    row, conversion = row.take(pair), conversion.take(pair)

    delay = conversions["time"].take(conversion) - enrolled["time"].take(row)
    window = terms.measures["window"].take(measure)
    # Of a remembered unit only the batch is known, so its window may have begun anywhere in that.
    remembered = row >= len(held)
    window += remembered * (terms.length_of(enrolled["era"], enrolled["start"]).take(row) - 1)
    inside = (delay >= 0) & (delay <= window)
    (counts,) = (inside & ~remembered).nonzero()
    rewards = _rewards(held, row[counts], conversions.take(conversion[counts]), measure[counts], terms)

    owner = enrolled["owner"].take(row)
    final = enrolled["start"].take(row) < terms.final.take(owner)
    fate = np.where(inside, final, np.where(delay < 0, Fate.BEFORE_EXPOSURE, Fate.AFTER_WINDOW))
    own = (terms.measures["metric"].take(measure) == GOAL_NUMBER) & (terms.measures["sign"].take(measure) > 0)
    own &= _has_a_fate(conversions, conversion, owner, terms)
    forgotten = terms.forgotten_at(enrolled["owner"], enrolled["start"]).take(row)
    # Nor on whether the row of a forgotten unit has gone.
    own &= forgotten > terms.horizon.take(owner)
    own &= inside | ((delay >= -window) & (conversions["time"].take(conversion) < forgotten))
    if conversions["copy"].any():
        # An experiment's copy and the shared row are one conversion.
        _, first, same = np.unique(conversion_keys(conversions), return_index=True, return_inverse=True)
        conversion = first.take(same).take(conversion)
    return Contribution(
        counted, rewards, _best_fates(conversions["unit"], conversion[own], owner[own], fate[own], terms)
    )


def first_exposures(exposures: Table, remembered: Table, terms: CountingRules) -> Table:
    """Each person's earliest exposure in each experiment, and the next after `remember`, and so on."""
    rows = exposures.where(~is_remembered(exposures, remembered, terms))
    if not rows:
        return NO_ROWS
    era = terms.era_of(rows["owner"], rows["time"])
    counts, two_arms = np.ones(len(rows), np.bool_), np.zeros(len(rows), np.bool_)
    rows = rows.replace(era=era, start=terms.start_of(era, rows["time"]))
    # Most people have one row. The others are taken in rounds, one for each time that they count.
    undecided, groups = _rivals(rows, terms)
    while len(undecided):
        first = first_of_each(groups)
        head = undecided[first][first.cumsum() - 1]
        time = rows["time"][undecided]
        repeat = ~first & (time < terms.forgotten_at(rows["owner"][head], rows["start"][head]))
        counts[undecided[repeat]] = False
        (other,) = (repeat & (rows["arm"][undecided] != rows["arm"][head])).nonzero()
        head = head[other]
        two_arms[head[time[other] - rows["time"][head] <= terms.goal_window[era[head]]]] = True
        undecided, groups = undecided[later := ~(first | repeat)], groups[later]
    return rows.replace(two_arms=two_arms).where(counts)


def is_overdue(exposures: Table, terms: CountingRules) -> Mask:
    """Whether each is in a batch that is final for every metric, and so only waits to be aged."""
    overdue: Mask = exposures["time"] < terms.horizon.take(exposures["owner"])
    return overdue


def as_remembered(counted: Table) -> Table:
    starts = (counted["start"].astype(np.int64) // SECOND).astype(np.uint32)
    rows = Table(unit=counted["unit"], time=starts)
    return rows.with_sparse(owner=counted["owner"], device=counted["device"])


def is_remembered(exposures: Table, remembered: Table, terms: CountingRules) -> Mask:
    """Whether each exposure repeats one of its person's that counted in a final batch."""
    repeat = np.zeros(len(exposures), np.bool_)
    if exposures and remembered:
        groups = _groups(remembered, terms)
        order = groups.argsort()
        row, found = matching(_groups(exposures, terms), groups.take(order))
        start = remembered["time"].take(order.take(found)).astype(np.int64) * SECOND
        time = exposures["time"].take(row)
        repeat[row[(time >= start) & (time < terms.forgotten_at(exposures["owner"].take(row), start))]] = True
    return repeat


def could_matter(new: Table, held: Table, terms: CountingRules, none_forgotten: Column) -> Mask:
    """Which new exposures might ever count or show a second arm, whatever comes later. Others need no room.

    One cannot if its own id has an earlier one in the same arm, and nobody can be forgotten between the two.
    Until the time in `none_forgotten`, an experiment forgets nobody. Later it may at any batch's start.
    """
    rows = Table.concatenate([held, new])
    owner, time = rows["owner"], rows["time"]
    keys = [rows["unit"] ^ rows["device"] >> 1, owner.astype(np.int64) << 32 | rows["arm"]]
    if (ahead := time >= none_forgotten.take(owner)).any():
        back = terms.forgotten_by(owner, time) // SECOND * SECOND + SECOND - 1
        keys.append(np.where(ahead, terms.start_of(terms.era_of(owner, back), back), -1))
    key = fingerprint(*keys)
    order = grouping_order(key)
    first, time = first_of_each(key.take(order)), time.take(order)
    group = first.cumsum()
    least = np.full(len(rows) + 1, NEVER)
    np.minimum.at(least, group, time)
    # On a tie the held row comes first, and the new one is its repeat, unless it is in another cell.
    (tied,) = (time == least.take(group)).nonzero()
    group, tied = group.take(tied), order.take(tied)
    if "cell" in rows:
        group = group * (MOST_CELLS + 1) + rows["cell"].take(tied)
        order = grouping_order(group)
        group, tied = group.take(order), tied.take(order)
    earliest = np.zeros(len(rows), np.bool_)
    earliest[tied.compress(first_of_each(group))] = True
    return earliest[len(held) :]


def lumped(counted: Table, terms: CountingRules) -> Table:
    """Keep one of the counted units that no tally tells apart, with the number of the `others`.

    It is done only where they are of few kinds, which can then be counted with no sort.
    """
    if len(counted) < _FEWEST_TO_LUMP:
        return counted
    batch = terms.batch_of(counted["era"], counted["start"])
    kind = batch - batch.min()
    kinds = int(kind.max()) + 1
    for name in filter(counted.__contains__, ("era", "cell", "arm", "two_arms")):
        kinds *= (size := int(counted[name].max()) + 1)
        if kinds > 2 * len(counted):
            return counted
        kind *= size
        kind += counted[name]
    units, example = np.bincount(kind), np.empty(kinds, np.intp)
    example[kind] = np.arange(len(kind))
    (met,) = units.nonzero()
    return counted.take(example.take(met)).replace(others=units.take(met) - 1)


def _groups(rows: Table, terms: CountingRules) -> Column:
    groups: Column = rows["person"] * len(terms.live) + rows["owner"]
    return groups


def _rivals(rows: Table, terms: CountingRules) -> tuple[Index, Column]:
    """The places of the rows that share a person and an experiment, and a number for that pair.

    They are in order of that number, and then of time, arm and cell.
    """
    places = shared_places(rows["person"])
    if not len(places):
        return places, places
    groups = _groups(rows, terms).take(places)
    order = grouping_order(groups)
    first = first_of_each(groups.take(order))
    order = order.compress(~(first & np.append(first[1:], True)))
    order = order.take(rows["time"].take(places.take(order)).argsort())
    order = order.take(grouping_order(groups.take(order)))
    places, groups = places.take(order), groups.take(order)
    same_time = ~first_of_each(rows["time"].take(places), groups)
    if same_time.any():
        # Ties are broken in full, or two evaluations of one person could choose different rows.
        (tied,) = (same_time | np.append(same_time[1:], False)).nonzero()
        own = rows.take(places[tied])
        keys = [own["device"], own["unit"], terms.cell_ranks(own["owner"], own["cell"]), own["arm"]]
        places[tied] = places[tied[np.lexsort([*keys, (~same_time).cumsum()[tied]])]]
    return places, groups


def _as_exposures(remembered: Table, terms: CountingRules) -> Table:
    start = remembered["time"].astype(np.int64) * SECOND
    return remembered.replace(time=start, start=start, era=terms.era_of(remembered["owner"], start))


def _rewards(counted: Table, row: Index, conversions: Table, measure: Index, terms: CountingRules) -> Table:
    """From each conversion within a window, beside its exposure's row and its measure."""
    if not len(row):
        return NO_ROWS
    measures = terms.measures
    keys, first, reward = np.unique(
        row << _METRIC_BITS | measures["metric"].take(measure), return_index=True, return_inverse=True
    )
    sign = measures["sign"].take(measure)
    converted = np.bincount(reward[sign > 0], minlength=len(keys)) > 0
    values = np.zeros(len(keys))
    if len(valued := measures["valued"].take(measure).nonzero()[0]):
        reward, sign, rows = reward[valued], sign[valued], conversions.take(valued)
        # Of the conversions that share an id, the earliest counts.
        order = np.lexsort((rows["value"], rows["time"], rows["id"], sign, reward))
        order = order[first_of_each(reward[order], sign[order], rows["id"][order])]
        reward, amount = reward[order], (sign * rows["value"].astype(np.float64))[order]
        # Added in order of size, a unit's values give one sum in whatever order they came.
        order = amount.argsort()
        sums = np.bincount(reward[order], amount[order], len(keys))
        values = np.clip(sums, 0, measures["cap"].take(measure.take(first)))
    metric = keys & ((1 << _METRIC_BITS) - 1)
    return counted.take(keys >> _METRIC_BITS).replace(metric=metric, value=values).where(converted)


def _has_a_fate(conversions: Table, conversion: Index, owner: Column, terms: CountingRules) -> Mask:
    """Whether each conversion is in its experiment's totals, and may still move from one to another.

    One that is too old for any batch gets its fate on `arriving` and keeps it. Otherwise the totals would
    depend on when its row expires, and an export would have to hold such rows.
    """
    generation, since = conversions["generation"].take(conversion), terms.shares_from.take(owner)
    if "copy" in conversions:
        since = np.where(conversions["copy"].take(conversion), terms.generation.take(owner), since)
    amendable = conversions["time"].take(conversion) >= terms.horizon.take(owner)
    if not amendable.all():
        amendable |= conversions["arriving"].take(conversion) != 0
        amendable |= generation >= terms.importing_from.take(owner)
    has_one: Mask = amendable & (generation >= since)
    return has_one


def _best_fates(units: Column, conversion: Index, owner: Column, fate: Column, terms: CountingRules) -> Table:
    keys = np.sort((conversion * len(terms.live) + owner) * len(Fate) + fate)
    pair, fate = np.divmod(keys, len(Fate))
    conversion, owner = np.divmod(pair, len(terms.live))
    return Table(unit=units.take(conversion), owner=owner, fate=fate).where(first_of_each(pair))
