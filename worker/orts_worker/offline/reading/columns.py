"""Gives each column its role, and stops where two choices would give different results."""

import re
from collections.abc import Sequence

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.reading.cells import are_times
from orts_worker.offline.reading.fields import field_columns
from orts_worker.offline.reading.headers import RATE, goal_word, plain, recognise, same_word
from orts_worker.offline.reading.plausibility import check_same_ids
from orts_worker.offline.reading.table import FURTHER, InputTable, as_text

_ROUNDED = re.compile(r"(?i)[(\[](in )?(k|m|'?000'?s?|1,?000s?|thousands|millions)[)\]]")


def choose_columns(tables: Sequence[InputTable]) -> None:
    for table in tables:
        table.columns = table.candidates()
        if not table.columns:
            raise InvalidInput(
                f"{table} has no header that I know among {listed(table.headers, 30)}; "
                "name them like --column arm=HEADER"
            )
        if _is_native(table):
            # As in the worker, a key means itself. So `id` is a conversion's own, and `amount` is no value.
            for key in ("unit", "value", "id", "other"):
                if key in table.headers and key not in table.named:
                    table.columns[key] = [table.headers.index(key)]
        else:
            _choose_goals(table)
        _check_goal(table)
        _choose_units_or_counts(table)
        _choose_times(table, alone=len(tables) == 1)
    _prefer_shared_unit([table for table in tables if table.has("unit")])
    check_same_ids(tables)
    # Orders beside visits are counted, so the lines of one order must be known.
    counted = any(table.has("exposures") and not table.has("conversions") for table in tables)
    for table in tables:
        if not (_is_native(table) or table.options.valued or counted or "id" in table.named):
            table.columns.pop("id", None)
        _check_rivals(table)
        _check_untimed(table, alone=len(tables) == 1)
        table.columns |= field_columns(table)


def _is_native(table: InputTable) -> bool:
    return {"type", "unit"} <= set(table.headers)


def _all_cells(table: InputTable, at: int) -> pl.Series:
    """Outcomes are rare, and files are often sorted by them, so the first rows may show nothing."""
    return as_text(table.whole([at]))[str(at)]


def _choose_goals(table: InputTable) -> None:
    """A column may be called after a goal or a metric, or may list the goals under a header of its own."""
    columns, headers, options = table.columns, table.headers, table.options
    if table.has("arm") or table.has("exposures"):
        outcomes = columns.pop("conversions", [])
        spare = [
            at for at in table.unused() if [at] not in table.named.values() and not RATE.search(headers[at])
        ]
        own = [at for at in spare if any(same_word(headers[at], goal) for goal in options.goals)]
        if len(own) == 1 and "conversions" not in table.named:
            outcomes = own
        for name, goal in options.further_goals.items():
            for at in (at for at in spare if same_word(headers[at], name) and at not in own):
                columns[FURTHER + goal] = [at]
                outcomes = [other for other in outcomes if other != at]
        if outcomes:
            columns["conversions"] = outcomes
    if options.goals and not {"goal", "type"} & {*columns, *table.named}:
        for at in table.unused():
            if table.sample[:, at].is_in(list(options.goals)).any():
                columns.setdefault("goal", [at])


def _check_goal(table: InputTable) -> None:
    """A column of signups does not answer `--goal purchase`. To `send`, that flag gives a name instead."""
    if table.options.partial or not table.has("conversions") or table.has("goal") or table.has("type"):
        return
    names = table.header("conversions"), table.options.goal or ""
    words = {goal_word(name) for name in names if "conver" not in plain(name)}
    if len(words - {""}) > 1 and "conversions" not in table.named:
        raise InvalidInput(
            f"{table} has {names[0]!r}, and no column for the goal {names[1]!r}; if they are the "
            f"same, give {table.flags('conversions')}"
        )


def _choose_units_or_counts(table: InputTable) -> None:
    if not table.has("exposures"):
        return
    for role in filter(table.has, ("exposures", "conversions")):
        if RATE.search(header := table.header(role)) or _ROUNDED.search(header):
            fault = "a rate, and rounded rates do not give the counts" if RATE.search(header) else "rounded"
            raise InvalidInput(f"{table}: {header!r} is {fault}; export the exact number of {role}")
    has_units = table.has("unit") and ("unit" in table.named or plain(table.header("unit")) != "id")
    if not has_units or "exposures" in table.named:
        for role in ("unit", "value", "id"):
            table.columns.pop(role, None)
        return
    units = table.sample_of("unit").drop_nulls()
    if "unit" not in table.named and units.n_unique() == 1 < len(units):
        raise InvalidInput(
            f"{table}: {table.header('unit')!r} is the same in every row, so it is hardly the "
            f"unit; if the rows are counts, give {table.flags('exposures', table.columns['exposures'])}"
        )
    table.note(f"a unit counts once, whatever {table.header('exposures')!r} says.")
    del table.columns["exposures"]


def _choose_times(table: InputTable, alone: bool) -> None:
    """A column such as converted_at is the time of an order, but beside an exposure it is the outcome."""
    columns = table.columns
    if "date" in columns and "time" not in columns:
        columns["time"] = columns.pop("date")
    when = columns.pop("converted_at", [])
    if "exposures" in columns:
        if when and "time" not in (*columns, *table.named):
            columns["time"] = when
    elif "conversions" in columns and _holds_times(table, columns["conversions"][0]):
        columns["converted_at"] = columns.pop("conversions")
    elif not when:
        return
    elif "conversions" in columns and "arm" in columns:
        table.note(
            f"{table.header('conversions')!r} counts however late it came. "
            f"To apply the window, give {table.flags('conversions', when[:1])}."
        )
    elif (signs := {"arm", "time"} & columns.keys()) and (
        (alone and len(signs) == 2) or _all_cells(table, when[0]).has_nulls()
    ):
        columns["converted_at"] = when
    elif "time" not in table.named:
        # A column of dates alone says less than any other time.
        exact = "arm" not in columns and "date" not in plain(table.headers[when[0]])
        columns["time"] = when + columns.get("time", []) if exact else columns.get("time", []) + when


def _holds_times(table: InputTable, at: int) -> bool:
    return are_times(
        table.sample[:, at] if table.sample[:, at].count() else _all_cells(table, at), numbers=True
    )


def _prefer_shared_unit(tables: Sequence[InputTable]) -> None:
    """Join on the id that the files share, unless every one of them has others too."""
    ids = [{plain(table.headers[at]): at for at in table.columns["unit"]} for table in tables]
    if len(ids) > 1 and min(map(len, ids)) == 1:
        for name in set(ids[0]).intersection(*ids) - {"id"}:
            for table in tables:
                table.columns["unit"] = [
                    at for at in table.columns["unit"] if plain(table.headers[at]) == name
                ]


def _check_rivals(table: InputTable) -> None:
    readings = []
    for role, (best, *others) in sorted(table.columns.items(), key=lambda item: item[1][0]):
        header, *passed_over = (table.headers[at] for at in (best, *others))
        if header in passed_over:
            raise InvalidInput(f"{table} has two columns called {header!r}")
        matters = role in ("arm", "unit", "experiment", "exposures", "conversions")
        matters |= role == "value" and table.options.valued
        if matters and (rivals := [at for at in others if _is_rival(table, role, best, at)]):
            raise InvalidInput(
                f"{table}: several columns could be the {role}, and they differ; "
                f"choose with {table.flags(role, [best, *rivals])}"
            )
        if others or plain(header) != plain(role):
            what = role.replace(FURTHER, "the goal ").replace("converted_at", "conversions and their times")
            readings.append(f"{what} from {header!r}" + (f" (not {listed(passed_over)})" if others else ""))
    if readings:
        table.note(f"took {', '.join(readings)}.")


def _is_rival(table: InputTable, role: str, best: int, other: int) -> bool:
    ours, theirs = table.sample[:, best], table.sample[:, other]
    tiers = {usual.tier for at in (best, other) if (usual := recognise(table.headers[at]))}
    if role in ("arm", "unit") and (ours.is_null() & theirs.is_not_null()).any():
        return role == "unit" or len(tiers) == 1 or ours.is_null().all()
    if len(tiers) > 1:
        return False
    if role in ("arm", "unit", "experiment"):
        # An id and a name for the same things part the rows alike.
        alike = pl.DataFrame([ours, theirs]).n_unique() == ours.n_unique() == theirs.n_unique()
        return not (alike or theirs.is_null().all())
    if theirs.is_null().all() or ours.equals(theirs):
        ours, theirs = _all_cells(table, best), _all_cells(table, other)
    return not (theirs.is_null().all() or ours.equals(theirs))


def _check_untimed(table: InputTable, alone: bool) -> None:
    if table.has("time") or "time" in table.named:
        return
    # A column with blanks would drop their rows.
    filled = [at for at in table.unused() if table.sample[:, at].null_count() * 20 <= len(table.sample)]
    times = [
        at for at in filled if are_times(table.sample[:, at], numbers="id" not in plain(table.headers[at]))
    ]
    if not times:
        return
    advice = f"give {table.flags('time', times)} if that is when each row happened"
    if table.has("converted_at") or not (alone or table.has("exposures")):
        raise InvalidInput(
            f"{table} has no time under a header that I know, so no window can be applied; {advice}, "
            "or --column time= to count every conversion whenever it came"
        )
    table.note(f"to have a batch for each period, {advice}.")
