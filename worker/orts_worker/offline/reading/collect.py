"""Collects the usable rows of tables of every shape into one recording."""

from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import CONTROL_CHARACTER, MAX_NAME_LENGTH, MAX_VALUE
from orts_worker.messages.phrases import counted, listed
from orts_worker.messages.placeholders import PLACEHOLDERS, UNLINKABLE
from orts_worker.messages.times import DAY, EARLIEST, END_OF_TIME, Dating
from orts_worker.offline.notes import LINE_BITS, ReadingNotes
from orts_worker.offline.reading import batches, counts, plausibility, shapes
from orts_worker.offline.reading.json_lines import JsonTable
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.table import FURTHER, InputTable
from orts_worker.offline.recording import Recording, RecordingBuilder, usual_batch

_time, _outcome = pl.col("time"), pl.col("conversions")


def collect(
    tables: Sequence[InputTable], dating: Dating, options: ReadOptions, notes: ReadingNotes
) -> Recording:
    collector = _RowCollector(options.experiment or tables[0].file.stem, options.keep_ids)
    saved: dict[int, dict[str, Any]] = {}
    for table in tables:
        saved |= (own := table.batches if isinstance(table, JsonTable) else {})
        if table.rows.width:
            collector.add(table)
        elif not own:
            notes.add(f"{table} has no rows.")
    if options.cumulative and not collector.counts:
        raise InvalidInput("--cumulative is for tables with columns of exposures and conversions")
    periods = collector.periods + counts.in_periods(collector.counts, collector.orders)
    messages = batches.as_messages(periods, saved, options, notes)
    # Any table may have the exposures that a table of conversions is checked against.
    so_far = collector.events.build()
    for table in tables:
        if table.shape == "conversions":
            # Through a link, a buyer may have an id that no exposure has.
            if not len(so_far.links):
                plausibility.check_buyers(table, so_far.exposures["unit"])
            collector.add_conversions(_after_exposures_that_day(table, so_far.exposures))
    return collector.events.build(messages, dating)


class _RowCollector:
    """Turns rows into events and counts. It lives for one reading of the files."""

    def __init__(self, default_experiment: str, keep_ids: bool) -> None:
        self._default_experiment = default_experiment
        self.events = RecordingBuilder(keep_ids)
        # Tables of counts, the orders beside them, and rows of counts that need no more checks.
        self.counts: list[InputTable] = []
        self.orders: list[InputTable] = []
        self.periods: list[pl.DataFrame] = []

    def add(self, table: InputTable) -> None:
        if table.shape == "counts":
            self._add_counts(table)
            return
        if table.shape == "orders" and table.has("unit"):
            _name_guests(table)
        _leave_out_unusable(table)
        if table.shape == "log":
            self._add_log(table)
        elif table.shape == "outcomes":
            self._add_outcomes(table)
        elif table.shape == "exposures":
            self._add_exposures(table)
        elif table.shape == "orders":
            self._add_orders(table)

    def add_conversions(self, table: InputTable) -> None:
        if table.has("id") and not table.has("other"):
            _check_repeated_orders(table)
        labels = [(shapes.goal_of(names), names.experiment) for names in table.names]
        _note_blank_values(table, [goal for goal, _ in labels])
        self.events.add_conversions(table.rows, labels)

    def _add_exposures(self, table: InputTable) -> None:
        _leave_out_nameless(table)
        self.events.add_exposures(table.rows, self._arms(table))

    def _arms(self, table: InputTable) -> list[tuple[str, str]]:
        return [(names.experiment or self._default_experiment, names.arm) for names in table.names]

    def _spell_out(self, table: InputTable, goals: Sequence[str]) -> None:
        """Give the rows the columns by which counts are summed."""
        names = pl.DataFrame(self._arms(table), ["experiment", "arm"], orient="row")
        table.rows = table.rows.hstack(names.with_columns(goal=pl.Series(goals))[table.rows["label"]])
        if "fields" not in table.rows:
            table.assign(fields=pl.lit(None, pl.String))

    def _add_counts(self, table: InputTable) -> None:
        self._spell_out(table, shapes.goals_of_outcomes(table))
        table.rows = counts.without_blanks(table, table.rows)
        _leave_out_unusable(table)
        _leave_out_nameless(table)
        self.counts.append(table)
        if not table.has("conversions"):
            table.assign(conversions=0.0, goal=pl.lit(None, pl.String))
            return
        plausibility.check_not_percentages(table, table.rows)
        frames = [table.rows]
        for role, goal in _further_goals(table):
            own = table.rows.drop(counts.SUMS[1:], strict=False)
            own = own.with_columns(conversions=role, goal=pl.lit(goal))
            frames.append(counts.without_blanks(table, own, role))
            plausibility.check_not_percentages(table, frames[-1], role)
        table.rows = pl.concat(frames, how="diagonal")

    def _add_orders(self, table: InputTable) -> None:
        _leave_out_nameless(table)
        self._spell_out(table, shapes.goals_of_outcomes(table))
        if table.has("conversions"):
            _check_outcomes(table)
        else:
            table.assign(conversions=1.0)
        if table.has("id") and table.options.valued:
            _check_repeated_orders(table)
        # The lines of an order are one order. With a unit and no word on their ids, their values add up.
        if table.has("id") and (not table.has("unit") or "id" in table.named):
            first = pl.col("id").is_null() | pl.col("id").is_first_distinct().over("experiment", "goal")
            table.leave_out(~first, "its order has been counted")
        if table.has("unit"):
            _note_blank_values(table.only(_outcome > 0), shapes.goals_of_outcomes(table))
        self.orders.append(table)

    def _add_log(self, table: InputTable) -> None:
        exposure, kinds = shapes.exposure_action(table), pl.Series(shapes.kinds_in_log(table))
        if exposure not in (None, "exposure") and not table.options.exposure:
            table.note(f"took the action {exposure!r} as the exposure.")
        table.leave_out(list(kinds == ""), "the type is missing or unknown")
        exposed, converted, linked = (
            table.where(kinds == each) for each in ("exposure", "conversion", "link")
        )
        if not table.has("unit"):
            # Nothing joins a click to its view, so each is counted in the period that it falls in.
            table.notes.add(f"{table} has no unit, so its actions are counted per period.")
            _leave_out_nameless(table)
            self._spell_out(table, list(map(shapes.goal_of, table.names)))
            self.periods.append(counts.of_actions(table.rows, exposed, table.options.batch))
            return
        if "conversion" in kinds and "exposure" in kinds:
            plausibility.check_log_units(table)
        self._add_exposures(table.only(exposed, without=("value", "id", "other")))
        self.add_conversions(table.only(converted))
        if "link" in kinds:
            links = table.only(linked)
            links.leave_out(pl.col("other").is_null(), "the link has no other id")
            for end in ("unit", "other"):
                _leave_out_placeholders(links, end, PLACEHOLDERS | UNLINKABLE)
            self.events.add_links(links.rows)

    def _add_outcomes(self, table: InputTable) -> None:
        """Each row is an exposure, and perhaps a conversion too."""
        if not table.has("conversions"):
            table.note("a row with a value other than 0 has converted.")
            table.assign(conversions=(pl.col("value").fill_null(0) != 0).cast(pl.Float64))
        _check_outcomes(table)
        plausibility.check_not_totals(table)
        if not table.has("unit"):
            table.notes.add(f"{table} has no unit, so each row is an impression of its own.")
            # Sending the same file twice must give the same ids.
            text = pl.format("{}:{}:{}", pl.lit(str(table)), pl.col("row") % (1 << LINE_BITS), _time)
            table.assign(unit=text if table.options.keep_ids else pl.col("row").hash())
        self._add_exposures(table)
        keys, goals = [key for key, _ in self._arms(table)], shapes.goals_of_outcomes(table)
        if len(several := sorted(set(goals) - {""})) > 1 and not table.options.goals:
            raise InvalidInput(f"{table} has outcomes for the goals {listed(several)}; choose with --goal")
        converted = table.only(_outcome > 0)
        if "converted_at" in table.rows:
            when = pl.col("converted_at")
            # A date alone, beside an exposure of that day, means later that day.
            same_day = (when % DAY == 0).all() & (when == _time // DAY * DAY)
            converted.assign(time=pl.when(same_day).then(_time).otherwise(when))
            cause = "the conversion's time is before 2000 or after 2999, so the unit has not converted"
            converted.leave_out(~_time.is_between(EARLIEST, END_OF_TIME), cause)
        _note_blank_values(converted, goals)
        self.events.add_conversions(converted.rows, list(zip(goals, keys, strict=True)))
        for role, goal in _further_goals(table):
            # The cell is the value too, so that a column of amounts serves a metric of values.
            own = table.rows.filter(pl.col(role) > 0).with_columns(value=role).drop("id", strict=False)
            self.events.add_conversions(own, [(goal, key) for key in keys])


def _further_goals(table: InputTable) -> list[tuple[str, str]]:
    return [(role, role.removeprefix(FURTHER)) for role in table.columns if role.startswith(FURTHER)]


def _leave_out_unusable(table: InputTable) -> None:
    long = [max(map(len, names)) > MAX_NAME_LENGTH for names in table.names]
    table.leave_out(long, f"a name is longer than {MAX_NAME_LENGTH} characters")
    unprintable = [bool(CONTROL_CHARACTER.search("".join(names))) for names in table.names]
    table.leave_out(unprintable, "a name has a control character, such as a line break")
    table.leave_out(_time.is_null(), "the time is missing")
    table.leave_out(_time < EARLIEST, "the time is before 2000")
    table.leave_out(_time >= END_OF_TIME, "the time is after 2999")
    if table.has("unit"):
        table.leave_out(pl.col("unit").is_null(), "the unit is missing")
        _leave_out_placeholders(table, "unit", PLACEHOLDERS)
    if table.has("value"):
        odd = ~pl.col("value").is_between(0, MAX_VALUE)
        if table.options.valued or not (table.has("conversions") or table.shape == "log"):
            table.leave_out(odd, f"the value is negative or over {MAX_VALUE:g}")
        table.assign(value=pl.when(~odd).then("value"))


def _leave_out_nameless(table: InputTable) -> None:
    table.leave_out([not names.arm for names in table.names], "the arm is missing")
    if any(names.experiment for names in table.names):
        table.leave_out([not names.experiment for names in table.names], "the experiment is missing")


def _leave_out_placeholders(table: InputTable, column: str, placeholders: Collection[str]) -> None:
    texts = pl.Series(sorted(placeholders))
    ids = table.options.as_ids(texts)
    # A join is twice as fast as `is_in`.
    met = (
        table.rows.lazy().join(pl.LazyFrame({column: ids, "text": texts}), on=column).select("text").collect()
    )
    if len(met):
        table.notes.placeholders.update(met["text"].sort())
        table.leave_out(pl.col(column).is_in(ids.implode()), "the id is a placeholder")


def _name_guests(table: InputTable) -> None:
    """An order that is only counted needs no buyer, so one that has none stands for its own."""
    as_ids = table.options.as_ids
    own = pl.format("order {}", pl.coalesce(pl.col("^id$").cast(pl.String), pl.col("row").cast(pl.String)))
    known = ~pl.col("unit").is_in(as_ids(pl.Series(sorted(PLACEHOLDERS))).implode())
    table.assign(unit=pl.when(known).then("unit").otherwise(as_ids(own)))


def _check_outcomes(table: InputTable) -> None:
    if table.options.blank == "skip":
        table.leave_out(_outcome.is_null(), "the outcome is blank")
    elif table.rows["conversions"].has_nulls():
        if table.options.blank is None and (table.rows["conversions"] == 0).any():
            raise counts.blank_cells(table, "conversions", table.rows.filter(_outcome.is_null()))
        table.note(f"a blank {table.header('conversions')!r} is no conversion.")
        table.assign(conversions=_outcome.fill_null(0))
    table.leave_out(_outcome < 0, "impossible: the outcome is negative")


def _note_blank_values(converted: InputTable, goals: Sequence[str]) -> None:
    """A goal that never has a value, such as a sign-up beside orders, needs no word."""
    if not (converted.options.valued and "value" in converted.rows and converted.rows["value"].has_nulls()):
        return
    blank, goal = pl.col("value").is_null(), pl.lit(pl.Series(goals)).gather(pl.col("label"))
    rows = converted.rows.select("row", "value", goal=goal).filter(blank & ~blank.all().over("goal"))["row"]
    if len(rows):
        converted.notes.add(
            f"{converted.notes.place(rows[0])}: {converted.header('value')!r} is blank in "
            f"{counted(len(rows), 'conversion')}, and was taken as 0."
        )


def _check_repeated_orders(table: InputTable) -> None:
    meant = table.header("id") == "id" or "id" in table.named
    if not meant and table.rows["id"].drop_nulls().is_duplicated().any():
        raise InvalidInput(
            f"{table} has several rows with one {table.header('id')!r}. If each has the whole order's "
            f"value, give {table.flags('id')}; if they add up to it, --column id="
        )


def _after_exposures_that_day(table: InputTable, exposures: pl.DataFrame) -> InputTable:
    """The rows that did convert. One with a date alone follows its unit's exposure of that day."""
    if "converted_at" in table.rows:
        table.assign(time="converted_at")
    table = table.only(_outcome > 0) if table.has("conversions") else table
    if usual_batch(table.rows["time"]) == DAY != usual_batch(exposures["time"]):
        table.notes.add(
            "The conversions have dates alone. One on the day of its exposure counts as after it."
        )
        seen = exposures.join(table.rows, on="unit", how="semi")
        first = seen.group_by("unit", "label", day=_time // DAY * DAY).agg(_time.min())
        last = first.group_by("unit", time="day").agg(seen=_time.max())
        joined = table.rows.join(last, on=["unit", "time"], how="left", maintain_order="left")
        table.rows = joined.with_columns(time=pl.coalesce("seen", "time"))
    return table
