"""Reshapes counts that have a column for each arm, or a row for each measure, into a row for each arm."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.reading.headers import RATE, TOTAL, candidates, plain
from orts_worker.offline.reading.table import OVERFLOW, InputTable

_BOUNDARY = re.compile(r"[\s_.:/|()\[\]-]+|(?<=[a-z0-9])(?=[A-Z])")
_AMOUNTS = ("value", "count", "total", "number", "amount", "events", "eventcount")
_MOST_MEASURES = 50


def reshaped(table: InputTable) -> InputTable:
    roles = table.candidates()
    if "arm" not in roles and (arms := _arms_in_headers(table)):
        return _by_arm(table, arms)
    if "unit" not in roles and not {"exposures", "conversions"} <= roles.keys():
        for at in range(len(table.headers)):
            words = table.sample[:, at].drop_nulls().unique().to_list()
            words = words if 1 < len(words) <= _MOST_MEASURES else []
            found = [each for each in words if "exposures" in candidates([each, each + "s"], table.given)]
            if len(found) == 1:
                return _by_measure(table, at, found[0])
    return table


def _arms_in_headers(table: InputTable) -> list[str]:
    """Headers such as control_visitors and Conversions (green) hold an arm and a measure."""
    arms_with: dict[str, list[str]] = {"exposures": [], "conversions": []}
    for header in table.headers:
        splits = [] if RATE.search(header) else sorted(_splits(header), key=lambda split: len(split[0]))
        found = ((arm, role) for arm, measure in splits for role in candidates([measure], table.given))
        arm, role = next((each for each in found if each[1] in arms_with), ("", ""))
        if arm and not re.match(TOTAL, arm):
            arms_with[role].append(arm)
    arms = list(dict.fromkeys(arm for arm in arms_with["exposures"] if arm in arms_with["conversions"]))
    if len(arms) > 1 and (halves := sorted(set(arms_with["exposures"]) ^ set(arms_with["conversions"]))):
        raise InvalidInput(
            f"{table} has columns for each arm, but {listed(halves)} lacks its exposures or its conversions; "
            "add that column, or remove the other"
        )
    return arms if len(arms) > 1 else []


def _by_arm(table: InputTable, arms: Sequence[str]) -> InputTable:
    own: dict[tuple[str, str], int] = {}
    for at, header in enumerate(table.headers):
        if splits := [split for split in _splits(header) if split[0] in arms]:
            arm, measure = max(splits, key=lambda split: len(split[0]))
            if own.setdefault((arm, measure.casefold()), at) != at:
                raise InvalidInput(f"{table} has two columns called {header!r}")
    measures = list(dict.fromkeys(measure for _, measure in own))
    totals = [at for role in ("exposures", "conversions") for at in table.candidates().get(role, ())]
    shared = [at for at in range(len(table.headers)) if at not in (*own.values(), *totals)]
    rows = []
    for row, arm in product(_rows(table), arms):
        cells = [row[str(own[arm, each])] if (arm, each) in own else None for each in measures]
        rows.append((row["row"], *(row[str(at)] for at in shared), arm, *cells))
    table.notes.add(f"{table} has columns for each of the arms {listed(arms)}.")
    return _rebuilt(table, [*(table.headers[at] for at in shared), "arm", *measures], rows)


def _by_measure(table: InputTable, measure: int, exposures: str) -> InputTable:
    """One column says what each row counts, as in visitors or orders, and the others how many."""
    roles, sample = table.candidates(), table.sample.filter(pl.col(str(measure)) == exposures)
    numeric = [
        at
        for at in range(len(table.headers))
        if sample[:, at].str.contains(r"^[0-9][0-9.,\s]*$").all(ignore_nulls=False)
        and not sample[:, at].is_in(["0", "1", "0.0", "1.0"]).all()
    ]
    amounts = [
        at for at in numeric if plain(table.headers[at]) in _AMOUNTS or at in roles.get("exposures", ())
    ]
    arms = [at for at in numeric if not any(at in positions for positions in roles.values())]
    # Beside a column for each arm, one called Total is their sum.
    beside_total = [plain(table.headers[at]) for at in amounts] == ["total"] and len(arms) > 2
    if "arm" not in roles and len(arms) > 1 and (len(amounts) != 1 or beside_total):
        amounts = arms
    elif len(amounts) != 1:
        return table
    shared = [at for at in range(len(table.headers)) if at not in (measure, *amounts)]
    headers = [table.headers[at] for at in shared] + ["arm"] * (len(amounts) > 1)
    merged: dict[tuple[object, ...], dict[str, object]] = {}
    for row in _rows(table):
        for at in amounts if (name := (row[str(measure)] or "").strip()) else ():
            key = (*(row[str(each)] for each in shared), table.headers[at])[: len(headers)]
            if name in (cells := merged.setdefault(key, {"": row["row"]})):
                raise InvalidInput(f"{table.notes.place(row['row'])}: {name!r} is given twice for one arm")
            cells[name] = row[str(at)]
    measures = list({name: None for cells in merged.values() for name in cells if name})
    table.notes.add(f"{table} has a row for each of {listed(measures)}, and {exposures!r} are the exposures.")
    headers += ["exposures" if name == exposures else name for name in measures]
    return _rebuilt(
        table, headers, [(cells[""], *key, *map(cells.get, measures)) for key, cells in merged.items()]
    )


def _splits(header: str) -> Iterator[tuple[str, str]]:
    """Each way to part a header into an arm and a measure, in either order."""
    text = header.strip(" ()[]")
    for boundary in _BOUNDARY.finditer(text):
        before, after = text[: boundary.start()], text[boundary.end() :]
        if before and after:
            yield from ((before, after), (after, before))


def _rows(table: InputTable) -> Iterator[dict[str, Any]]:
    cells = table.whole(range(len(table.headers)))
    if OVERFLOW in cells and cells[OVERFLOW].str.contains(r"\S").any():
        raise InvalidInput(f"{table} has a row with more cells than the header")
    return cells.iter_rows(named=True)


def _rebuilt(table: InputTable, headers: list[str], rows: Sequence[tuple[object, ...]]) -> InputTable:
    cells = pl.LazyFrame(
        rows, ["row", *map(str, range(len(headers)))], orient="row", infer_schema_length=None
    )
    return InputTable(
        table.file, table.options, table.notes, headers, cells, table.sheet, table.separator, table.titles
    )
