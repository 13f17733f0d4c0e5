"""Which rows are one and the same conversion, even if an import brought one of them from other topics."""

import numpy as np

from orts_worker.counting.table import Column, Table, distinct, fingerprint, is_among, matching


def conversion_keys(rows: Table) -> Column:
    """A hash that the exact copies of a conversion share, whichever experiment each is meant for."""
    value = rows["value"].astype(np.float64).view(np.uint64)
    return fingerprint(*(rows[name] for name in ("unit", "id", "time", "owner")), value)


def distinct_conversions(rows: Table) -> int:
    """How many there are among rows that are all meant for one experiment."""
    rows = rows.without("target")
    return len(distinct(conversion_keys(with_local_ids(rows, rows))))


def with_local_ids(rows: Table, among: Table) -> Table:
    """Make each `foreign` conversion a copy of its twin here, if any. `among` has all of their units'.

    One that came with no id is known by its record, so it has another in a mirrored topic. Twins are the same
    in all else. They are paired one to one, and for each import apart.
    """
    if "foreign" not in rows or not rows["foreign"].any():
        return rows
    theirs = among.where(among["foreign"] != 0)
    ours = _possible_twins(theirs, among.where(among["foreign"] == 0))
    (theirs, their_keys), (ours, our_keys) = _unpaired(theirs, ours), _unpaired(ours, theirs)
    _, their, our = np.intersect1d(their_keys, our_keys, return_indices=True)
    order = (keys := _keys_by_import(theirs)[their]).argsort()
    row, found = matching(_keys_by_import(rows), keys[order])
    ids, foreign = rows["id"].astype(np.uint64), rows["foreign"].copy()
    ids[row], foreign[row] = ours["id"][our[order[found]]], 0
    return rows.replace(id=ids, foreign=foreign)


def _keys_by_import(conversions: Table) -> Column:
    return fingerprint(conversion_keys(conversions), conversions["foreign"])


def _possible_twins(foreign: Table, local: Table) -> Table:
    """Each local conversion once for every import that has one like it, and for which it is meant."""
    foreign = foreign.take(np.unique(_keys_by_import(foreign.without("id")), return_index=True)[1])
    order = (keys := conversion_keys(local.without("id"))).argsort()
    row, found = matching(conversion_keys(foreign.without("id")), keys[order])
    twins = local.take(order[found]).replace(foreign=foreign["foreign"][row])
    return twins.where((twins["target"] == 0) | (twins["target"] == foreign["target"][row]))


def _unpaired(rows: Table, others: Table) -> tuple[Table, Column]:
    """Those whose ids the others lack, each once, with a key that the nth of any alike ones shares."""
    keys, first = np.unique(_keys_by_import(rows), return_index=True)
    rows = rows.take(first[~is_among(keys, np.sort(_keys_by_import(others)))])
    order = np.lexsort((rows["id"], alike := _keys_by_import(rows.without("id"))))
    alike = alike[order]
    return rows.take(order), fingerprint(alike, np.arange(len(alike)) - alike.searchsorted(alike))
