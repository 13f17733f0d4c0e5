"""Opening what format 1 stored: a shard's checkpoint, and an export.

Format 1 kept no tallies, so the open batches are counted here. Its closed batches cannot be amended, since
their units were only remembered.
"""

from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np
from msgspec import Struct, field

from orts_worker.counting.attribution import Fate
from orts_worker.counting.counters import Counter
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.identity import as_links
from orts_worker.counting.join import Join
from orts_worker.counting.parts import Stored, dump, under, within
from orts_worker.counting.runs import LARGEST_RUN, Runs
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER, Era
from orts_worker.counting.table import NO_ROWS, Table, distinct, fingerprint, is_among, narrowest
from orts_worker.counting.transfer import compact, export_counting, owned_by
from orts_worker.counting.watermark import Periods, Watermark
from orts_worker.deciding.state import upgrade_format_1
from orts_worker.engine.amending import Audited, Revisions
from orts_worker.engine.experiment_state import PublishedCounts, State
from orts_worker.engine.head import EXPERIMENT, of_kind
from orts_worker.engine.log.records import Declaration
from orts_worker.messages.events import LINK, hash_ids
from orts_worker.messages.outputs import EventCounts
from orts_worker.messages.placeholders import PLACEHOLDERS, UNLINKABLE
from orts_worker.messages.times import SECOND

_GOAL, _LINKS = "goal:", "links"
# Format 1 ignored the links of an id that had more.
_MOST_LINKS = 50

_decode_table = msgspec.msgpack.Decoder(dict[str, tuple[str, memoryview]]).decode


class _OldExperiment(Struct):
    declaration: Declaration
    version: int
    decided_at: int
    last_start: int
    outcomes: dict[str, int]
    previewed: Periods = field(default_factory=Periods)


class _OldSchedule(Struct):
    # The start, the batch length and the window of each.
    eras: list[tuple[int, int, int]]
    closed_until: int


class _OldJoin(Struct):
    schedule: _OldSchedule
    slots: list[str]
    latest_exposure: int
    counts: EventCounts


def upgrade_shard(folders: Mapping[str, Stored], now: int) -> tuple[Join, dict[str, Stored]]:
    """The shard's join, and each experiment's parts."""
    conversions = {goal: stored.values() for goal, stored in of_kind(_GOAL, folders).items()}
    return _upgrade(of_kind(EXPERIMENT, folders), conversions, folders.get(_LINKS, {}).values(), now)


def upgrade_export(key: str, parts: Stored) -> Stored:
    """An export's parts in today's format, which they may already have."""
    if "experiment/join/state" not in parts:
        return parts
    stored = within("experiment", parts)
    goal = msgspec.msgpack.decode(stored["state"], type=_OldExperiment).declaration.definition.goal
    shared = [[parts[name]] if name in parts else [] for name in ("conversions", _LINKS)]
    join, experiments = _upgrade({key: stored}, {goal or "": shared[0]}, shared[1], NEVER)
    counting = export_counting(join, key, Watermark()) if key in join.enrolments else {}
    return under("experiment", experiments[key]) | {name: dump(part) for name, part in counting.items()}


def _upgrade(
    experiments: Mapping[str, Stored],
    conversions: Mapping[str, Iterable[bytes]],
    links: Iterable[bytes],
    now: int,
) -> tuple[Join, dict[str, Stored]]:
    join = Join({}, {})
    old = {key: msgspec.msgpack.decode(own["state"], type=_OldExperiment) for key, own in experiments.items()}
    joins = {
        key: msgspec.msgpack.decode(experiments[key]["join/state"], type=_OldJoin)
        for key, state in old.items()
        if state.declaration.definition.input == "events"
    }
    for key, state in joins.items():
        join.enrol(key, _enrolment(old[key].declaration, state))
    for rows in _links(links) if joins else ():
        _count(join, links=rows)
    latest: dict[str, int] = {}
    for goal, number in join.goals.items():
        for rows in _slices(map(_table, conversions.get(goal, ()))):
            latest[goal] = max(latest.get(goal, -1), int(rows["time"].max()))
            _count(
                join,
                conversions=owned_by(number, rows.with_sparse(value=rows["value"], target=rows["target"])),
            )
    for key, state in joins.items():
        enrolment = join.enrolments[key]
        _add_units(join, enrolment, state, within("join", experiments[key]))
        # Its totals stand for these conversions. A backfill would find those of closed batches late.
        if (goal := enrolment.goals()[0]) in latest:
            enrolment.coverage.uncounted_until = min(latest[goal], now)
    join.take_noticed()
    return join, {key: _experiment(old[key], own, joins.get(key)) for key, own in experiments.items()}


def _enrolment(declaration: Declaration, old: _OldJoin) -> Enrolment:
    enrolment, closed_until = Enrolment(), old.schedule.closed_until
    enrolment.define(declaration.definition, latest_exposure=-1)
    enrolment.add_arms(filter(None, old.slots))
    schedule = enrolment.schedule
    schedule.eras = [Era(start, batch, {GOAL_NUMBER: window}) for start, batch, window in old.schedule.eras]
    schedule.split(closed_until)
    schedule.closed, schedule.final = {GOAL_NUMBER: closed_until}, {GOAL_NUMBER: closed_until}
    return enrolment


def _add_units(join: Join, enrolment: Enrolment, old: _OldJoin, stored: Stored) -> None:
    numbers = {arm: number for number, arm in enrolment.arms.items()}
    arms, known = narrowest([numbers.get(arm, 0) for arm in old.slots]), np.array(list(map(bool, old.slots)))
    for rows in map(_table, within("remembered", stored).values()):
        join.units.remembered.add(owned_by(enrolment.number, rows))
        compact(join)
    counts, row = old.counts, join.counters.table[enrolment.number]
    row[Counter.EARLIEST_EXPOSURE] = _earliest(join, enrolment)
    row[Counter.LATEST_EXPOSURE] = old.latest_exposure
    open_rows, in_two_arms = 0, [NO_ROWS["unit"]]
    for rows in _slices(map(_table, within("open", stored).values())):
        rows = rows.where((rows["time"] >= old.schedule.closed_until) & known.take(rows["arm"]))
        exposures = Table(unit=rows["unit"], time=rows["time"], arm=arms.take(rows["arm"]))
        _count(join, exposures=owned_by(enrolment.number, exposures))
        open_rows += len(rows)
        in_two_arms.append(rows["unit"][rows["mixed"]])

    received = counts.exposures, counts.late_exposures, counts.unenrolled_exposures
    row[[Counter.EXPOSURES, Counter.LATE, Counter.UNENROLLED]] = received
    # Format 1 had yet to find the repeats among its open rows.
    closed_units = received[0] - sum(received[1:]) - counts.repeated_exposures - open_rows
    row[Counter.UNITS] += closed_units
    row[Counter.IN_TWO_ARMS] = counts.units_in_two_arms + len(distinct(np.concatenate(in_two_arms)))
    row[Fate.LATE] = counts.late_conversions
    row[Counter.CONVERSIONS] = counts.late_conversions + counts.conversions_without_exposure


def _count(
    join: Join, exposures: Table = NO_ROWS, conversions: Table = NO_ROWS, links: Table = NO_ROWS
) -> None:
    join.absorb(exposures, conversions, links)
    compact(join)


def _earliest(join: Join, enrolment: Enrolment) -> int:
    ceilings = np.full(len(join.counters), NEVER // SECOND)
    remembered = int(join.units.remembered.earliest(ceilings)[enrolment.number]) * SECOND
    return min(remembered, enrolment.schedule.horizon)


def _experiment(old: _OldExperiment, stored: Stored, join: _OldJoin | None) -> Stored:
    published = PublishedCounts(old.version, old.decided_at, events=join.counts if join else EventCounts())
    # It is published again at once, with its open counts.
    state = State(old.declaration, old.previewed, published, refresh_at=0 if join else NEVER)
    revisions = Revisions(own=Audited(old.last_start, 0) if old.outcomes else Audited())
    counted = Runs({})
    for rows in map(_table, within("counted/runs", stored).values()):
        counted.add(rows.replace(unit=rows["unit"].view(np.uint64)))
    parts = {"state": msgspec.msgpack.encode(state), "revisions": msgspec.msgpack.encode(revisions)}
    parts |= under("counted/runs", {name: dump(rows) for name, rows in counted.parts().items()})
    return parts | {"counted/floor": stored["counted/floor"]} | under("decider", upgrade_format_1(stored))


def _links(runs: Iterable[bytes]) -> Iterator[Table]:
    """The links that format 1 followed, in slices."""
    if not (rows := Table.concatenate(list(map(_table, runs)))):
        return
    units = np.sort(rows["unit"])
    busy = rows.where(
        is_among(rows["unit"], units[_MOST_LINKS:][units[_MOST_LINKS:] == units[:-_MOST_LINKS]])
    )
    # A link may be in several runs.
    _, once = np.unique(fingerprint(busy["unit"], busy["other"]), return_index=True)
    ids, links = np.unique(busy["unit"].take(once), return_counts=True)
    ignored = distinct(
        np.concatenate([ids[links > _MOST_LINKS], hash_ids(sorted(PLACEHOLDERS | UNLINKABLE))])
    )
    followed = ~is_among(rows["unit"], ignored) & ~is_among(rows["other"], ignored)
    rows = rows.where(followed & (rows["unit"] < rows["other"]))
    for own in _slices([rows]):
        events = np.zeros(len(own), LINK)
        for name in ("unit", "other", "time"):
            events[name] = own[name]
        yield as_links(events)


def _slices(tables: Iterable[Table]) -> Iterator[Table]:
    """Counting takes several times the memory of the rows that it is given at once."""
    return (rows.span(at, at + LARGEST_RUN) for rows in tables for at in range(0, len(rows), LARGEST_RUN))


def _table(data: bytes) -> Table:
    columns = _decode_table(data).items()
    return Table(**{name: np.frombuffer(raw, dtype).copy() for name, (dtype, raw) in columns})
