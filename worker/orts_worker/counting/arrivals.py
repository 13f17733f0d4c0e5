"""From decoded events to the rows that a shard keeps: numbers in place of names, and no repeats."""

from collections.abc import Mapping, Sequence

import numpy as np

from orts_worker.counting.attribution import People, could_matter, is_overdue, is_remembered
from orts_worker.counting.batch_tallies import Cell
from orts_worker.counting.cells import Cells
from orts_worker.counting.counters import Counter, Counters
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.sameness import conversion_keys
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import (
    NO_ROWS,
    Column,
    Mask,
    Table,
    fingerprint,
    first_of_each,
    grouping_order,
    is_among,
    matching,
    narrowest,
    shared_places,
)
from orts_worker.counting.terms import CountingRules
from orts_worker.messages.events import Events, Rows, hash_ids

_NOBODYS = (-1, 0, 0, 0)


def exposure_rows(
    events: Events, enrolments: Mapping[str, Enrolment], terms: CountingRules, counters: Counters
) -> Table:
    """The exposures that enrol and are not late. All are noted in the counters."""
    if not len(rows := events.exposures):
        return NO_ROWS
    admitted = [
        enrolments[key].admit(arm) if key in enrolments else _NOBODYS for key, arm in events.exposure_labels
    ]
    owners, arms, starts, ends = np.array(admitted, np.int64).T
    if (owners < 0).any():
        rows = rows.compress(owners.take(rows["label"]) >= 0)
    label, time = rows["label"].astype(np.intp), rows["time"].copy()
    owner = narrowest(np.maximum(owners, 0)).take(label)
    unenrolled = (time < starts.take(label)) | (time >= ends.take(label))
    late = time < terms.final.take(owner)
    counters.receive(owner, time, late & ~unenrolled, unenrolled)
    table = _identified(rows).replace(time=time)
    table = table.with_sparse(owner=owner, arm=narrowest(arms).take(label))
    exposed = (enrolments[key] for key in {key for key, _ in events.exposure_labels} if key in enrolments)
    if not (segmented := {each.number: each.cells for each in exposed if each.cells.attributes}):
        return table.where(~(late | unenrolled))
    table = table.replace(cell=rows["cell"]).where(~(late | unenrolled))
    return table.with_sparse(cell=_cell_numbers(table, events.cells, segmented))


def conversion_rows(events: Events, goals: Mapping[str, int], generation: int) -> Table:
    """The conversions of the goals that some experiment has."""
    if not len(rows := events.conversions):
        return NO_ROWS
    names, experiments = zip(*events.conversion_labels, strict=True)
    numbers = np.array([goals.get(name, -1) for name in names])
    targets = hash_ids(experiments) * np.array(list(map(bool, experiments)))
    label = rows["label"].astype(np.intp)
    table = _identified(rows).replace(
        time=rows["time"], id=rows["id"], generation=narrowest([generation]).repeat(len(rows))
    )
    table = table.with_sparse(
        owner=narrowest(np.maximum(numbers, 0)).take(label), value=rows["value"], target=targets.take(label)
    )
    return table.take((numbers.take(label) >= 0).nonzero()[0])


def unseen(conversions: Table, held: Table) -> Table:
    """Drop the exact copies, of a held conversion or of another new one. Each import's `foreign` stay apart.

    Otherwise a row whose own copy was dropped would pass for the twin of another.
    """
    if not conversions:
        return conversions
    held = held.where(held["time"] >= conversions["time"].min())
    rows = Table.concatenate([held, conversions])
    key = conversion_keys(rows) ^ rows["target"]
    if "foreign" in rows:
        key ^= rows["foreign"]
    order = key.argsort(kind="stable")
    first = np.zeros(len(rows), np.bool_)
    first[order] = first_of_each(key.take(order))
    return conversions.where(first[len(held) :])


def copies_of(conversions: Table, held: Table) -> Table:
    """The held rows that are some experiment's own copies of new conversions."""
    if not held["copy"].any():
        return NO_ROWS
    new, copies = conversions.where(conversions["generation"] > 0), held.where(held["copy"])
    known, keys = np.sort(conversion_keys(new) ^ new["target"]), conversion_keys(copies)
    return copies.where(is_among(keys, known) | is_among(keys ^ copies["target"], known))


def count_conversions(
    conversions: Table, copies: Table, terms: CountingRules, counters: Counters, among: Mask
) -> None:
    """Add new conversions to the total of each experiment `among` these with that goal and no `copies`."""
    totals = _by_experiment(conversions.where(conversions["generation"] > 0), terms)
    if copies:
        totals -= _by_experiment(unseen(copies.without("foreign"), NO_ROWS), terms)
    counters.table[:, Counter.CONVERSIONS] += totals * (among & (terms.shares_from < NEVER))


def _by_experiment(conversions: Table, terms: CountingRules) -> Column:
    named = conversions["target"] != 0
    by_goal = np.bincount(conversions["owner"][~named], minlength=terms.goal.max(initial=0) + 1)
    totals: Column = by_goal.take(terms.goal) * terms.live
    if named.any():
        order = terms.target.argsort()
        row, found = matching(conversions["target"][named], terms.target.take(order))
        owner = order.take(found)
        own = terms.goal[owner] == conversions["owner"][named][row]
        own &= terms.generation[owner] <= conversions["generation"][named][row]
        totals += np.bincount(owner[own], minlength=len(totals))
    return totals


def _cell_numbers(rows: Table, cells: Sequence[Cell], segmented: Mapping[int, Cells]) -> Column:
    """The number that each row's experiment has for its cell."""
    pairs = rows["cell"].astype(np.int64) << 32 | rows["owner"]
    order = grouping_order(fingerprint(pairs))
    first = first_of_each(pairs.take(order))
    found = pairs.take(order[first])
    numbers = np.zeros(len(found), np.int64)
    # In the order of their coming, since it is the later ones that pool.
    arrival = order[first].argsort()
    numbers[arrival] = [
        segmented[owner].number(cells[pair >> 32]) if (owner := pair & 0xFFFF_FFFF) in segmented else 0
        for pair in found.take(arrival).tolist()
    ]
    each = np.empty(len(rows), narrowest(numbers).dtype)
    each[order] = numbers.take(first.cumsum() - 1)
    return each


def _identified(rows: Rows) -> Table:
    """A signed-in event is filed under its account."""
    unit, account = rows["unit"], rows["account"]
    if not np.count_nonzero(account):
        return Table(unit=unit.copy())
    signed_in = (account != 0) & (account != unit)
    return Table(unit=np.where(signed_in, account, unit), device=unit * signed_in)


def useful(exposures: Table, held: People, terms: CountingRules, counters: Counters) -> Table:
    """Drop the exposures that are repeats whatever comes later."""
    if held.remembered:
        by_id = (rows.replace(person=rows["place"]) for rows in (exposures, held.remembered))
        # A signed-in one is kept, since its account may turn out to be many people's.
        known = is_remembered(next(by_id), next(by_id), terms) & (exposures["device"] == 0)
        exposures = exposures.where(~known)
    rivals = shared_places(np.concatenate([exposures["place"], held.exposures["place"]]))
    if not len(rivals := rivals[: rivals.searchsorted(len(exposures))]):
        return exposures
    # A batch starts less than its length before its earliest exposure.
    earliest = counters[Counter.EARLIEST_EXPOSURE] - terms.longest_batch
    none_forgotten = terms.forgotten_at(np.arange(len(earliest)), np.minimum(earliest, terms.final))
    kept = np.ones(len(exposures), np.bool_)
    # An overdue row may go at any moment, so it makes no other needless.
    lasting = held.exposures.where(~is_overdue(held.exposures, terms))
    kept[rivals] = could_matter(exposures.take(rivals), lasting, terms, none_forgotten)
    return exposures.where(kept)
